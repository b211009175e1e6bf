//! Writing a tree or an image into an archive.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};

use super::holes::find_data;
use super::nesting::Nesting;
use super::{Content, Layout, Member, Writer};
use crate::host::tree::contents::{BUFFER, read_padded, steps};
use crate::host::tree::entry::{self, unless_gone};
use crate::host::tree::{self, Attributes, Digest, Entry, Fingerprint, FirstPaths, Inode, Special, Step, Walk};
use crate::host::{Context, Result};

/// Appends `source` and all below it, except sockets, which tar cannot hold. Mount points are archived empty.
///
/// `source` may be in use. The archive is of one instant if the result equals a later [`tree::fingerprint`].
pub fn pack(source: BorrowedFd, archive: &mut Writer<impl Write>) -> Result<Fingerprint> {
    let mut pack = TreePack::start(source, archive).doing(|| "start exporting the folder".to_owned())?;
    while let Some(step) = pack.walk.step().doing(|| format!("list {:?}", pack.walk.describe(".")))? {
        if let Step::Found(name) = step {
            pack.entry(&name).doing(|| format!("export {:?}", pack.walk.describe(&name)))?;
        }
    }
    Ok(pack.fingerprint)
}

/// Appends `length` bytes of a file or a block device as the member `image`.
pub fn pack_image(image: &File, length: u64, archive: &mut Writer<impl Write>) -> Result<()> {
    let mut pack = || -> io::Result<()> {
        let stat = entry::stat(image.as_fd())?;
        let (kind, mode) = (FileType::RegularFile, Mode::RUSR | Mode::WUSR);
        let attributes = Attributes { kind, mode, owner: 0, group: 0, ..Attributes::basic(stat) };
        append_file(image, (length, stat.stx_blocks), "image".into(), attributes, archive, &mut vec![0; BUFFER], None)
    };
    pack().doing(|| "export the image".to_owned())
}

struct TreePack<'a, W> {
    walk: Walk,
    archive: &'a mut Writer<W>,
    linked: FirstPaths,
    fingerprint: Fingerprint,
    takes_digests: bool,
    nesting: Nesting,
    buffer: Vec<u8>,
}

impl<'a, W: Write> TreePack<'a, W> {
    fn start(source: BorrowedFd, archive: &'a mut Writer<W>) -> io::Result<Self> {
        let (mut top, mut fingerprint) = (Entry::open(source, ".")?, Fingerprint::default());
        fingerprint.add_settled(&mut top)?;
        let attributes = Attributes::read(Inode::Open(source), top.stat)?;
        let mut nesting = Nesting::default();
        nesting.enter(0, &attributes)?;
        archive.append(&Member { path: ".".into(), content: Content::Directory, attributes })?;
        Ok(Self {
            walk: Walk::new(top)?,
            archive,
            linked: FirstPaths::default(),
            fingerprint,
            takes_digests: !tree::times_show_mapped_writes(source)?,
            nesting,
            buffer: vec![0; BUFFER],
        })
    }

    fn entry(&mut self, name: &OsStr) -> io::Result<()> {
        let Some(mut entry) = self.walk.open(name)? else { return Ok(()) };
        let path: PathBuf = [OsStr::new(".")].into_iter().chain(self.walk.trail()).chain([name]).collect();
        let is_directory = entry.is_directory();
        if self.walk.is_mount_point(&entry) {
            let content = if is_directory { Content::Directory } else { Content::File(Layout::dense(0)) };
            return self.archive.append(&Member { path, content, attributes: Attributes::basic(entry.stat) });
        }
        self.fingerprint.add_settled(&mut entry)?;
        if let Some(first) = self.linked.get(&entry) {
            let content = Content::HardLink(Path::new(".").join(first));
            return self.archive.append(&Member { path, content, attributes: Attributes::basic(entry.stat) });
        }
        let attributes = entry.attributes()?;
        let content = match entry.kind() {
            FileType::Socket => return Ok(()),
            FileType::RegularFile => {
                // A network filesystem cannot reopen a file that was deleted after it was pinned.
                let Some(file) = unless_gone(entry.read())?.map(File::from) else { return Ok(()) };
                self.linked.insert(&entry, &self.walk, name);
                tree::expose_mapped_writes(&file)?;
                let size = (entry.stat.stx_size, entry.stat.stx_blocks);
                let mut digest = (self.takes_digests && size.0 > 0).then(|| Digest::new(entry.stat.stx_ino));
                append_file(&file, size, path, attributes, self.archive, &mut self.buffer, digest.as_mut())?;
                self.fingerprint.add_contents(digest.map_or(0, Digest::finish));
                return Ok(());
            }
            FileType::Directory => {
                self.nesting.enter(self.walk.trail().count() + 1, &attributes)?;
                self.walk.enter(name, entry)?;
                return self.archive.append(&Member { path, content: Content::Directory, attributes });
            }
            _ => match Special::of(&entry)? {
                Special::Symlink(target) => Content::Symlink(target.into()),
                Special::Node(device) => Content::Special(device),
            },
        };
        self.linked.insert(&entry, &self.walk, name);
        self.archive.append(&Member { path, content, attributes })
    }
}

/// `size` is the file's length, and the sectors that it takes up.
fn append_file(
    file: &File,
    size: (u64, u64),
    path: PathBuf,
    attributes: Attributes,
    archive: &mut Writer<impl Write>,
    buffer: &mut [u8],
    mut digest: Option<&mut Digest>,
) -> io::Result<()> {
    // Flushing fails once nobody is reading any more.
    let layout = find_data(file, size, buffer, || archive.flush())?;
    let extents = layout.extents.clone();
    archive.append(&Member { path, content: Content::File(layout), attributes })?;
    extents.into_iter().flat_map(steps).try_for_each(|(offset, size)| {
        let piece = read_padded(file, offset, &mut buffer[..size])?;
        digest.iter_mut().for_each(|digest| digest.add(offset, piece));
        archive.write_all(piece)
    })
}
