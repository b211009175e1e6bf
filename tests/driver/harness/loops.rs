//! Finds and frees the loop devices of one sandbox. Loop devices belong to the whole machine, so all others are
//! left alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::sandbox::FOLDER_PREFIX;
use super::{cmd, mounts_under, wait_until};

#[derive(Clone, Debug, PartialEq)]
pub struct LoopDevice {
    pub path: PathBuf,
    pub backing_file: PathBuf,
}

impl LoopDevice {
    /// Reads sysfs, because opening a device would delay its owner's detach.
    fn attached(name: &str) -> Option<Self> {
        let backing_file = fs::read_to_string(format!("/sys/block/{name}/loop/backing_file")).ok()?;
        Some(Self { path: Path::new("/dev").join(name), backing_file: backing_file.trim_end().into() })
    }

    /// A device that is still in use goes when its last user does.
    pub fn detach(&self) {
        // Once free, the number may go to another process at any time.
        if self.path.file_name().and_then(|name| Self::attached(name.to_str()?)).as_ref() == Some(self) {
            self.resume_mappings();
            self.remove_mappings(|_| true);
            let _ = cmd!("losetup", "--detach", self.path);
        }
    }

    pub(super) fn remove_mappings(&self, is_meant: impl Fn(&str) -> bool) {
        for name in self.mappings().iter().rev().filter(|name| is_meant(name)) {
            let _ = cmd!("dmsetup", "remove", "--deferred", "--noudevsync", name);
        }
    }

    pub(super) fn resume_mappings(&self) {
        for name in self.mappings() {
            let _ = cmd!("dmsetup", "resume", "--noudevsync", name);
        }
    }

    /// The mappings over this device, and over those, the lowest first. A kernel with no device-mapper has none.
    pub(super) fn mappings(&self) -> Vec<String> {
        let mut stack = vec![Path::new("/sys/block").join(self.path.file_name().unwrap_or_default())];
        let mut done = 0;
        while let Some(device) = stack.get(done) {
            for holder in fs::read_dir(device.join("holders")).into_iter().flatten().flatten() {
                let holder = Path::new("/sys/block").join(holder.file_name());
                if !stack.contains(&holder) {
                    stack.push(holder);
                }
            }
            done += 1;
        }
        stack.iter().filter_map(|device| Some(fs::read_to_string(device.join("dm/name")).ok()?.trim().into())).collect()
    }

    /// A file that was opened in a mount namespace that has since ended shows only its path within its filesystem.
    fn lost_its_path_on(&self, filesystems: &[String]) -> bool {
        !filesystems.is_empty()
            && !self.backing_file.to_string_lossy().contains(FOLDER_PREFIX)
            && !self.backing_file.exists()
            && cmd!("losetup", "--noheadings", "--output", "BACK-MAJ:MIN", self.path)
                .is_ok_and(|device| filesystems.contains(&device))
    }
}

/// The name of a device such as `dm-0`, if it is one of stowage's mappings.
pub(super) fn mapping_name(device: &str) -> Option<String> {
    let name = fs::read_to_string(format!("/sys/block/{device}/dm/name")).ok()?;
    name.starts_with("stowage-").then(|| name.trim_end().to_owned())
}

/// The devices whose file lies under `root`, followed by the devices stacked on those.
pub fn under(root: &Path) -> Result<Vec<LoopDevice>> {
    let scratch_disks: Vec<_> = mounts_under(root)?
        .into_iter()
        .filter(|mount| mount.root == Path::new("/") && mount.target.parent() == Some(root))
        .map(|mount| mount.device)
        .collect();
    let (mut ours, others): (Vec<_>, Vec<_>) = fs::read_dir("/sys/block")?
        .filter_map(|entry| LoopDevice::attached(entry.ok()?.file_name().to_str()?))
        .partition(|device| device.backing_file.starts_with(root) || device.lost_its_path_on(&scratch_disks));
    let is_stacked =
        |upper: &LoopDevice| ours.iter().any(|lower| lower.path.file_name() == upper.backing_file.file_name());
    let stacked: Vec<_> = others.into_iter().filter(is_stacked).collect();
    ours.extend(stacked);
    Ok(ours)
}

pub fn detach_under(root: &Path) -> Result<()> {
    under(root)?.iter().rev().for_each(LoopDevice::detach);
    Ok(())
}

/// Waits, outside the ended sandbox, until its devices are gone.
pub fn release_after_exit(root: &Path) -> Result<()> {
    let start = std::time::Instant::now();
    wait_until("the test's loop devices are gone", || {
        let devices = under(root)?;
        if start.elapsed().as_secs() >= 2 {
            for device in &devices {
                // A filesystem that was unmounted while frozen holds its device until it is mounted and thawed.
                let thaw = r#"mount "$1" "$2" && fsfreeze --unfreeze "$2""#;
                let _ = cmd!("unshare", "--mount", "sh", "-c", thaw, "sh", device.path, root);
                device.detach();
            }
        }
        Ok(devices.is_empty())
    })
    .with_context(|| format!("left behind: {:?}", under(root)))
}
