//! Writing a stream.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, FileType};
use tar::{EntryType, Header};

use super::pax::Records;
use super::{BLOCK, Checksum, Content, LABEL, Member, check_extension_size, sparse};

pub struct Writer<W> {
    out: W,
    checksum: Checksum,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, label: &str) -> io::Result<Self> {
        let (mut writer, mut records) = (Self { out, checksum: Checksum::new() }, Records::default());
        records.set("comment", format!("{LABEL}{label}"));
        writer.extension(EntryType::XGlobalHeader, &records)?;
        Ok(writer)
    }

    /// For a file, the caller then writes the bytes of its extents.
    pub fn append(&mut self, Member { path, content, attributes }: &Member) -> io::Result<()> {
        let (mut header, mut records, mut map) = (blank_header(), Records::default(), Vec::new());
        let mut name = path.as_os_str().as_bytes().to_vec();
        let kind = match content {
            Content::Directory => {
                name.push(b'/');
                EntryType::Directory
            }
            Content::File(layout) => {
                if layout.stored_bytes() < layout.length {
                    records.set("GNU.sparse.major", "1");
                    records.set("GNU.sparse.minor", "0");
                    records.set("GNU.sparse.name", &name);
                    records.set("GNU.sparse.realsize", layout.length.to_string());
                    // A tar without sparse support must not extract this under the file's real name.
                    name = format!("GNUSparseFile.0/{}", self.checksum.bytes).into_bytes();
                    map = sparse::encode(layout);
                }
                header.set_size(map.len() as u64 + layout.stored_bytes());
                EntryType::Regular
            }
            Content::HardLink(target) | Content::Symlink(target) => {
                set_name(&mut header.as_old_mut().linkname, target.as_os_str().as_bytes(), "linkpath", &mut records);
                if matches!(content, Content::Symlink(_)) { EntryType::Symlink } else { EntryType::Link }
            }
            Content::Special(device) => {
                header.set_device_major(fs::major(*device))?;
                header.set_device_minor(fs::minor(*device))?;
                match attributes.kind {
                    FileType::BlockDevice => EntryType::Block,
                    FileType::CharacterDevice => EntryType::Char,
                    _ => EntryType::Fifo,
                }
            }
        };
        set_name(&mut header.as_old_mut().name, &name, "path", &mut records);
        header.set_mode(attributes.mode.bits());
        header.set_uid(attributes.owner.into());
        header.set_gid(attributes.group.into());
        header.set_mtime(attributes.modified.tv_sec.max(0).unsigned_abs());
        if attributes.modified.tv_sec < 0 || attributes.modified.tv_nsec != 0 {
            records.set_time("mtime", attributes.modified);
        }
        attributes.extended.iter().for_each(|(name, value)| records.set_xattr(name, value));
        self.extension(EntryType::XHeader, &records)?;
        self.header(kind, header)?;
        self.write_all(&map)
    }

    /// Writes the end mark and the seal, without which an import refuses the stream.
    pub fn finish(mut self) -> io::Result<Checksum> {
        self.pad()?;
        // Tar closes its input at the end mark, so the mark and the seal must reach a pipe in one write.
        self.flush()?;
        self.write_all(&[0; 2 * BLOCK])?;
        self.write_all(&self.checksum.seal())?;
        self.flush().map(|()| self.checksum)
    }

    fn extension(&mut self, kind: EntryType, records: &Records) -> io::Result<()> {
        let (mut header, bytes) = (blank_header(), records.encode());
        if bytes.is_empty() {
            return Ok(());
        }
        check_extension_size(bytes.len() as u64)?;
        header.set_path("PaxHeader")?;
        header.set_size(bytes.len() as u64);
        self.header(kind, header)?;
        self.write_all(&bytes)
    }

    fn header(&mut self, kind: EntryType, mut header: Header) -> io::Result<()> {
        header.set_entry_type(kind);
        header.set_cksum();
        self.pad()?;
        self.write_all(header.as_bytes())
    }

    fn pad(&mut self) -> io::Result<()> {
        self.write_all(&[0; BLOCK][..self.checksum.padding()])
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|count| self.checksum.add(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

fn blank_header() -> Header {
    let mut header = Header::new_ustar();
    header.set_size(0);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A name that is too long for its field goes into a record as well.
fn set_name(field: &mut [u8], name: &[u8], key: &str, records: &mut Records) {
    field.iter_mut().zip(name).for_each(|(slot, byte)| *slot = *byte);
    if name.len() > field.len() {
        records.set(key, name);
    }
}
