//! What a workload does with a published volume, whether that is a folder or a block device.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Kind, cmd};

const NOTE_BYTES: usize = 512;

fn note_path(target: &Path) -> PathBuf {
    if target.is_dir() { target.join("note") } else { target.into() }
}

/// Durably stores a short text: in a file of a folder, or in the first sector of a device.
pub fn write_note(target: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).create(target.is_dir()).truncate(false).open(note_path(target))?;
    file.write_all(format!("{text:NOTE_BYTES$}").as_bytes())?;
    file.sync_all()
}

pub fn read_note(target: &Path) -> io::Result<String> {
    let mut note = [0; NOTE_BYTES];
    File::open(note_path(target))?.read_exact(&mut note)?;
    Ok(String::from_utf8_lossy(&note).trim_end().to_owned())
}

/// The size of the filesystem or device, as the workload sees it.
pub fn visible_size(target: &Path) -> Result<i64> {
    if !target.is_dir() {
        return Ok(File::open(target)?.seek(SeekFrom::End(0))?.try_into()?);
    }
    let filesystem = rustix::fs::statvfs(target)?;
    Ok((filesystem.f_blocks * filesystem.f_frsize).try_into()?)
}

/// Fails unless the filesystem's own checker finds nothing wrong with an unmounted image.
pub fn check_filesystem(image: &Path, kind: Kind) -> Result<()> {
    match kind {
        Kind::Ext4 => cmd!("e2fsck", "-f", "-n", image).map(drop),
        Kind::Xfs => cmd!("xfs_repair", "-f", "-n", image).map(drop),
        Kind::Btrfs => cmd!("btrfs", "check", "--readonly", image).map(drop),
        Kind::Directory | Kind::Block => anyhow::bail!("a {kind:?} volume has no filesystem to check"),
    }
}

/// Whether a path is absent, an empty folder or an empty file: all that a bare mount point may be.
pub fn is_bare(path: &Path) -> Result<bool> {
    Ok(match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        Ok(folder) if folder.is_dir() => fs::read_dir(path)?.next().is_none(),
        file => file.map(|file| file.is_file() && file.len() == 0)?,
    })
}
