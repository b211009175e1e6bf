//! The commands of hetznercloud/csi-driver 2.22.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::harness::*;
use crate::server::CloudVolume;

fn cryptsetup(volume: &CloudVolume, arguments: &str) -> Result<()> {
    let passphrase = volume.passphrase.as_deref().unwrap_or_default();
    cmd!("sh", "-c", format!(r#"printf %s "$0" | cryptsetup {arguments}"#), passphrase).map(drop)
}

pub fn format(volume: &CloudVolume) -> Result<()> {
    cryptsetup(volume, &format!("luksFormat --type luks1 {}", volume.link().display()))
}

pub fn open(volume: &CloudVolume) -> Result<PathBuf> {
    cryptsetup(volume, &format!("luksOpen --allow-discards {} {}", volume.link().display(), volume.name()))?;
    Ok(Path::new("/dev/mapper").join(volume.name()))
}

pub fn mount(mapping: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    cmd!("mount", "-t", "ext4", "-o", "defaults", mapping, target).map(drop)
}

pub fn bind(mapping: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target.with_file_name(""))?;
    File::create(target)?;
    cmd!("mount", "-o", "bind", mapping, target).map(drop)
}

/// It closes the mapping that the mount's source names.
pub fn unpublish(target: &Path) -> Result<()> {
    let table = fs::read_to_string("/proc/mounts")?;
    let line = table.lines().find(|line| line.split(' ').nth(1) == target.to_str()).context("not mounted")?;
    let name = line.split(' ').next().and_then(|source| source.rsplit('/').next()).context("no source")?;
    cmd!("umount", target)?;
    if cmd!("cryptsetup", "status", name).is_ok() {
        cmd!("cryptsetup", "luksClose", name)?;
    }
    Ok(())
}
