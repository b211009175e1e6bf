//! Reads mount tables through `findmnt`, so that the driver's own parser is never the judge.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::process::{Pid, getpid};
use serde::Deserialize;

use super::cmd;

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
