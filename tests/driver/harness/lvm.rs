//! An LVM thin pool on a scratch disk. Only the guest has the kernel for one.

use std::fs::File;
use std::process::Command;

use anyhow::Result;

use super::disk::IMAGE_EXTENSION;
use super::{MIB, Sandbox, cmd, run};

/// The guest has no udev.
const SETTINGS: &str = "activation { udev_sync=0 udev_rules=0 monitoring=0 } backup { backup=0 archive=0 } \
                        devices { obtain_device_list_from_udev=0 }";

/// Stays until the sandbox ends.
pub struct ThinPool {
    pub group: String,
    device: String,
}

impl ThinPool {
    /// The thin pool `thin`, in a group that is named after the sandbox.
    pub fn create(sandbox: &Sandbox, bytes: i64) -> Result<Self> {
        let file = sandbox.path("lvm").with_extension(IMAGE_EXTENSION);
        File::create_new(&file)?.set_len((bytes + 64 * MIB).try_into()?)?;
        Self::on(sandbox, &cmd!("losetup", "--find", "--show", file)?, bytes)
    }

    pub fn on(sandbox: &Sandbox, device: &str, bytes: i64) -> Result<Self> {
        let this = Self { group: Self::group_of(sandbox), device: device.into() };
        this.lvm("vgcreate", &[&this.group, &this.device])?;
        this.lvm("lvcreate", &["--type=thin-pool", &format!("--size={bytes}b"), &this.path("thin")])?;
        Ok(this)
    }

    fn group_of(sandbox: &Sandbox) -> String {
        format!("vg-{}", sandbox.root().to_string_lossy().rsplit('-').next().unwrap_or_default())
    }

    /// What gives a driver the sandbox's thin pool as its pool `lvm`.
    pub fn flag(sandbox: &Sandbox) -> String {
        format!("--extra-pool=lvm=lvm:{}/thin", Self::group_of(sandbox))
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.group)
    }

    pub fn lvm(&self, command: &str, arguments: &[&str]) -> Result<String> {
        run(Command::new("lvm").args([command, "--config", SETTINGS, "--devices", &self.device]).args(arguments))
    }

    /// The names of its thin volumes.
    pub fn volumes(&self) -> Result<Vec<String>> {
        let listed = self.lvm("lvs", &["--noheadings", "--options=lv_name", "--select=segtype=thin", &self.group])?;
        Ok(listed.split_whitespace().map(Into::into).collect())
    }
}
