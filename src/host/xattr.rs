//! One extended attribute of a folder.

use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::{Context, Result, files};

/// The other functions refuse a path that ends in a symlink, or in a descriptor's link. This one leads through it.
pub fn followed(folder: &Path) -> PathBuf {
    folder.join(".")
}

/// `None` also on a filesystem that has no such attributes.
pub fn get(folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
    let mut value = [0; 16 << 10];
    match rustix::fs::fgetxattr(files::open_folder(folder)?, name, &mut value[..]) {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        length => Ok(Some(value[..length.doing(|| format!("read {name} of {folder:?}"))?].to_vec())),
    }
}

/// Durable on return.
pub fn set(folder: &Path, name: &str, value: &[u8]) -> Result<()> {
    let open = files::open_folder(folder)?;
    let written = rustix::fs::fsetxattr(&open, name, value, XattrFlags::empty());
    written.and_then(|()| rustix::fs::fsync(&open)).doing(|| format!("set {name} of {folder:?}"))
}

pub fn remove(folder: &Path, name: &str) -> Result<()> {
    match rustix::fs::fremovexattr(files::open_folder(folder)?, name) {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
        other => other.doing(|| format!("remove {name} of {folder:?}")),
    }
}
