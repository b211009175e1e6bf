//! Reads mount tables through `findmnt`, so that the driver's own parser is never the judge.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::{Pid, getpid};
use serde::Deserialize;

use super::{cmd, loops};

#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Mount {
    pub target: PathBuf,
    pub source: String,
    #[serde(rename = "fstype")]
    pub filesystem: String,
    /// The folder of the filesystem that is mounted.
    #[serde(rename = "fsroot")]
    pub root: PathBuf,
    #[serde(rename = "maj:min")]
    pub device: String,
    options: String,
}

impl Mount {
    /// Looks among the options of both the mount and its filesystem.
    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|present| present == option)
    }

    /// The kernel's name for the device, such as `loop3` or `dm-0`.
    pub fn device_name(&self) -> Result<String> {
        let source = Path::new(&self.source);
        let device = source.canonicalize().unwrap_or_else(|_| source.into());
        Ok(device.file_name().context("the mount has no device")?.to_string_lossy().into_owned())
    }

    /// Whether a loop device is behind it, directly or under one of stowage's mappings.
    pub fn is_of_image(&self) -> bool {
        self.device_name().is_ok_and(|name| name.starts_with("loop") || loops::mapping_name(&name).is_some())
    }
}

/// The mounts at or below `folder` in the namespace of process `pid`, oldest first.
pub fn mounts_seen_by(pid: Pid, folder: &Path) -> Result<Vec<Mount>> {
    #[derive(Deserialize)]
    struct Table {
        filesystems: Vec<Mount>,
    }
    let file = format!("/proc/{}/mountinfo", pid.as_raw_nonzero());
    let columns = "TARGET,SOURCE,FSTYPE,FSROOT,MAJ:MIN,OPTIONS";
    let json = cmd!("findmnt", "--tab-file", file, "--list", "--json", "--nofsroot", "--output", columns)?;
    let table: Table = serde_json::from_str(&json)?;
    Ok(table.filesystems.into_iter().filter(|mount| mount.target.starts_with(folder)).collect())
}

/// The mounts at or below `folder`, as the test sees them.
pub fn mounts_under(folder: &Path) -> Result<Vec<Mount>> {
    mounts_seen_by(getpid(), folder)
}

/// The mounts stacked exactly at `path`, as the test sees them.
pub fn mounts_at(path: &Path) -> Result<Vec<Mount>> {
    Ok(mounts_under(path)?.into_iter().filter(|mount| mount.target == path).collect())
}
