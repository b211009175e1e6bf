//! The bytes of one file: copying them and testing them for zeros, without reading holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;

use crate::host::{Context, Result};

/// The smallest hole worth making.
const BLOCK: usize = 4096;
pub const BUFFER: usize = 64 * BLOCK;

/// A copy stops short of filling its filesystem, which would fail the writes of every volume on it. It leaves a tenth
/// free, or this much if that is less.
const MAX_RESERVE_BYTES: u64 = 512 << 20;
const BYTES_BETWEEN_CHECKS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The copy shares the source's blocks, and shows it at one instant.
    Reflink,
    /// The source was read piece by piece, so a writer may have torn the copy.
    Bytes,
}

/// Gives zeros if the file has shrunk since it was measured.
pub fn read_padded<'a>(file: &File, offset: u64, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    match file.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && file.metadata()?.is_file() => buffer.fill(0),
        outcome => outcome?,
    }
    Ok(buffer)
}

/// Replaces the contents of `destination`, keeping holes and length. Does not sync. May move `source`'s file offset.
pub fn copy_file(source: &File, destination: &File) -> Result<Method> {
    let copy = || {
        let (from, to) = (source.metadata()?, destination.metadata()?);
        if (from.dev(), from.ino()) == (to.dev(), to.ino()) {
            return Err(io::Error::other("it would overwrite itself"));
        }
        destination.set_len(0)?;
        Copier::new().fill(source, destination, fs::seek(source, SeekFrom::End(0))?)
    };
    copy().doing(|| "copy the file's contents".to_owned())
}

/// Whether every byte of a file or a block device is proven to be zero. May move the file offset.
pub fn is_blank(file: &File) -> Result<bool> {
    is_blank_from(file, 0)
}

pub fn is_blank_from(file: &File, start: u64) -> Result<bool> {
    let scan = || {
        let length = fs::seek(file, SeekFrom::End(0))?;
        if length == 0 && !file.metadata()?.is_file() {
            // A device whose disk is missing has no size, which proves nothing about the disk.
            return Err(io::Error::from(Errno::NOMEDIUM));
        }
        let mut buffer = vec![0; BUFFER];
        let mut pieces = Pieces::within(file, start..length);
        while let Some((offset, size)) = pieces.advance()? {
            file.read_exact_at(&mut buffer[..size], offset)?;
            if !buffer[..size].chunks(BLOCK).all(is_zero) {
                return Ok(false);
            }
        }
        Ok(true)
    };
    scan().doing(|| "check whether the volume is blank".to_owned())
}

/// Makes the start of a device all zeros. It writes only where it must, so a thin device stays thin. That takes long,
/// and ends early if `may_go_on` fails.
pub fn clear(device: &File, length: u64, may_go_on: impl Fn() -> io::Result<()>) -> Result<()> {
    clear_range(device, 0..length, may_go_on).doing(|| "clear the new disk".to_owned())
}

pub fn clear_range(device: &File, range: Range<u64>, may_go_on: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let (mut buffer, zeros) = (vec![0; BUFFER], vec![0; BUFFER]);
    steps(range).try_for_each(|(offset, size)| {
        may_go_on()?;
        device.read_exact_at(&mut buffer[..size], offset)?;
        let runs = nonzero_runs(&buffer[..size]);
        runs.into_iter().try_for_each(|run| device.write_all_at(&zeros[..run.len()], offset + run.start as u64))
    })
}

/// Whether other volumes lie on the filesystem that is written to, and must not be left without space.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Neighbours {
    Some,
    None,
}

/// Fails writes that would use up a filesystem's last free space.
#[derive(Default)]
pub struct Reserve {
    unchecked_bytes: usize,
}

impl Reserve {
    pub fn check(&mut self, destination: impl AsFd, bytes: usize) -> io::Result<()> {
        self.unchecked_bytes += bytes.max(BLOCK);
        if self.unchecked_bytes < BYTES_BETWEEN_CHECKS {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        let stats = fs::fstatvfs(destination)?;
        let reserve = (stats.f_blocks / 10).min(MAX_RESERVE_BYTES / stats.f_frsize.max(1));
        if stats.f_bavail < reserve { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }
}

/// Copies one file after another between the same two filesystems.
pub struct Copier {
    buffer: Vec<u8>,
    may_reflink: bool,
    reserve: Option<Reserve>,
}

impl Copier {
    pub fn new() -> Self {
        Self::with(Neighbours::Some)
    }

    pub fn with(neighbours: Neighbours) -> Self {
        let reserve = (neighbours == Neighbours::Some).then(Reserve::default);
        Self { buffer: vec![0; BUFFER], may_reflink: true, reserve }
    }

    /// Fills an empty `destination`. Plain reads and writes stand in for `copy_file_range`, which would write out the
    /// holes of a filesystem that cannot report them.
    pub fn fill(&mut self, source: &File, destination: &File, length: u64) -> io::Result<Method> {
        self.fill_reporting(source, destination, length, |_| Ok(()))
    }

    /// Like [`Self::fill`]. It tells `report` the size of each piece that it reads, and stops if that fails.
    pub fn fill_reporting(
        &mut self,
        source: &File,
        destination: &File,
        length: u64,
        mut report: impl FnMut(u64) -> io::Result<()>,
    ) -> io::Result<Method> {
        if self.may_reflink {
            match fs::ioctl_ficlone(destination, source) {
                Ok(()) => return Ok(Method::Reflink),
                Err(Errno::NOTSUP | Errno::NOTTY | Errno::NOSYS | Errno::XDEV) => self.may_reflink = false,
                // This pair cannot share blocks, as when only one is `nodatacow` on btrfs. A real fault recurs below.
                Err(_) => destination.set_len(0)?,
            }
        }
        let mut written = 0;
        let mut pieces = Pieces::new(source, length);
        while let Some((offset, size)) = pieces.advance()? {
            report(size as u64)?;
            self.reserve.as_mut().map_or(Ok(()), |reserve| reserve.check(destination, size))?;
            let piece = &mut self.buffer[..size];
            match source.read_exact_at(piece, offset) {
                // The source was truncated meanwhile.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                result => result?,
            }
            for run in nonzero_runs(piece) {
                destination.write_all_at(&piece[run.clone()], offset + run.start as u64)?;
                written = offset + run.end as u64;
            }
        }
        if written < length {
            destination.set_len(length)?;
        }
        Ok(Method::Bytes)
    }
}

/// Steps through the parts of a file that may hold data, a buffer at a time.
pub struct Pieces<'file> {
    file: &'file File,
    length: u64,
    extent: Range<u64>,
}

impl<'file> Pieces<'file> {
    pub fn new(file: &'file File, length: u64) -> Self {
        // Reading a small file costs less than asking where its holes are.
        let extent = if length <= BUFFER as u64 { 0..length } else { 0..0 };
        Self { file, length, extent }
    }

    pub fn within(file: &'file File, range: Range<u64>) -> Self {
        Self { file, length: range.end, extent: range.start..range.start }
    }

    /// The offset and size of the next piece.
    pub fn advance(&mut self) -> io::Result<Option<(u64, usize)>> {
        while self.extent.is_empty() {
            let from = self.extent.end;
            if from >= self.length {
                return Ok(None);
            }
            self.extent = match self.extent_after(from) {
                Err(Errno::NXIO) => return Ok(None),
                // Block devices and some filesystems cannot say.
                Err(Errno::INVAL | Errno::NOTSUP | Errno::NOSYS) => from..self.length,
                extent => extent?,
            };
        }
        let offset = self.extent.start;
        let size = (self.extent.end - offset).min(BUFFER as u64);
        self.extent.start += size;
        Ok(Some((offset, size as usize)))
    }

    fn extent_after(&self, offset: u64) -> rustix::io::Result<Range<u64>> {
        let start = fs::seek(self.file, SeekFrom::Data(offset))?;
        let end = fs::seek(self.file, SeekFrom::Hole(start))?;
        // The extent is never empty, so the scan moves on even while a writer punches holes.
        Ok(start..end.max(start + 1).min(self.length))
    }
}

/// The offset and size of each buffer's worth of a range.
pub fn steps(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    range.clone().step_by(BUFFER).map(move |offset| (offset, (range.end - offset).min(BUFFER as u64) as usize))
}

/// Takes at most 4096 bytes.
pub fn is_zero(block: &[u8]) -> bool {
    block == &[0; BLOCK][..block.len()]
}

pub fn nonzero_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for (index, block) in bytes.chunks(BLOCK).enumerate().filter(|(_, block)| !is_zero(block)) {
        let start = index * BLOCK;
        match runs.last_mut() {
            Some(run) if run.end == start => run.end += block.len(),
            _ => runs.push(start..start + block.len()),
        }
    }
    runs
}
