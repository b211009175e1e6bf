//! Looks at the driver's device-mapper devices from outside. The guest runs one test at a time, so all are that test's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::harness::*;

/// Found in sysfs, because opening a device would delay its removal.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub name: String,
    folder: PathBuf,
}

impl Mapping {
    pub fn all() -> Result<Vec<Self>> {
        let devices = fs::read_dir("/sys/block")?.flatten();
        let mapped = devices.filter(|device| device.file_name().as_encoded_bytes().starts_with(b"dm-"));
        Ok(mapped.filter_map(|device| Self::at(&device.path())).filter(|it| it.name.starts_with("stowage")).collect())
    }

    /// The mapping that a workload reaches through this folder or device file.
    pub fn behind(target: &Path) -> Result<Option<Self>> {
        let device = if target.is_dir() {
            // The device number of a btrfs is not that of its disk.
            fs::metadata(mounts_at(target)?.pop().context("nothing is mounted")?.source)?.rdev()
        } else {
            target.metadata()?.rdev()
        };
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let folder = fs::canonicalize(format!("/sys/dev/block/{major}:{minor}"))?;
        Ok(Self::at(&Path::new("/sys/block").join(folder.file_name().context("the device has no name")?)))
    }

    fn at(folder: &Path) -> Option<Self> {
        Some(Self { name: fs::read_to_string(folder.join("dm/name")).ok()?.trim().into(), folder: folder.into() })
    }

    pub fn is_suspended(&self) -> bool {
        self.attribute("dm/suspended").trim() == "1"
    }

    pub fn has_been_read(&self) -> bool {
        self.attribute("stat").split_whitespace().next().is_some_and(|reads| reads != "0")
    }

    /// Empty once the device is gone.
    fn attribute(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap_or_default()
    }

    /// The kind of its live table, such as `linear`.
    pub fn target_type(&self) -> Result<String> {
        let table = cmd!("dmsetup", "table", self.name)?;
        Ok(table.split_whitespace().nth(2).with_context(|| format!("{} has no table", self.name))?.into())
    }

    pub fn suspend(&self) -> Result<()> {
        cmd!("dmsetup", "suspend", "--nolockfs", self.name).map(drop)
    }

    pub fn resume(&self) -> Result<()> {
        cmd!("dmsetup", "resume", self.name).map(drop)
    }
}
