//! Looks at a volume from outside the driver: its size, its soundness, and whether it is there at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use super::{Kind, cmd};

/// The size of the filesystem or device, as the workload sees it.
pub fn visible_size(target: &Path) -> Result<i64> {
    if !target.is_dir() {
        return Ok(File::open(target)?.seek(SeekFrom::End(0))?.try_into()?);
    }
    let filesystem = rustix::fs::statvfs(target)?;
    Ok((filesystem.f_blocks * filesystem.f_frsize).try_into()?)
}

/// The space that a file takes on its disk.
pub fn allocated_bytes(file: &Path) -> Result<i64> {
    Ok((fs::metadata(file)?.blocks() * 512).try_into()?)
}

/// Fails unless the filesystem's own checker finds nothing wrong with an unmounted image.
pub fn check_filesystem(image: &Path, kind: Kind) -> Result<()> {
    match kind {
        Kind::Ext4 | Kind::Reserved => cmd!("e2fsck", "-f", "-n", image).map(drop),
        Kind::Xfs => cmd!("xfs_repair", "-f", "-n", image).map(drop),
        Kind::Btrfs => cmd!("btrfs", "check", "--readonly", image).map(drop),
        _ => anyhow::bail!("a {kind:?} volume has no filesystem to check"),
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
