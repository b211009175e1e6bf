//! A scratch filesystem to hold a pool: small enough to fill, able to reflink, or unmounted under the driver.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::cmd;

pub(super) const IMAGE_EXTENSION: &str = "scratch-disk";

/// Stays mounted until the sandbox ends.
#[derive(Debug)]
pub struct Disk {
    path: PathBuf,
    /// None for tmpfs.
    image: Option<PathBuf>,
}

impl Disk {
    pub(super) fn create(path: PathBuf, filesystem: &str, bytes: i64) -> Result<Self> {
        if filesystem == "tmpfs" {
            cmd!("mount", "-t", "tmpfs", "-o", format!("size={bytes},mode=755"), "tmpfs", path)?;
            return Ok(Self { path, image: None });
        }
        let image = path.with_extension(IMAGE_EXTENSION);
        File::create_new(&image)?.set_len(bytes.try_into()?)?;
        cmd!(format!("mkfs.{filesystem}"), "-q", image)?;
        let disk = Self { path, image: Some(image) };
        disk.mount()?;
        Ok(disk)
    }

    pub(super) fn is_image(file: &Path) -> bool {
        file.extension().is_some_and(|extension| extension == IMAGE_EXTENSION)
    }

    /// The bytes that a user other than root can still have.
    pub fn free(&self) -> Result<i64> {
        let filesystem = rustix::fs::statvfs(&self.path)?;
        Ok((filesystem.f_bavail * filesystem.f_frsize).try_into()?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Leaves the bare folder, even while the disk is in use.
    pub fn unmount(&self) -> Result<()> {
        cmd!("umount", "--lazy", self.path).map(drop)
    }

    /// Brings the disk back after [`Self::unmount`].
    pub fn mount(&self) -> Result<()> {
        cmd!("mount", "-o", "loop", self.image()?, self.path).map(drop)
    }

    pub fn image(&self) -> Result<&Path> {
        self.image.as_deref().context("a tmpfs has no image, and is gone once unmounted; use ext4")
    }
}
