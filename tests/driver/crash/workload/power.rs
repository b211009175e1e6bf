//! A pool's disk that can lose its power.
//!
//! The disk is a file on XFS. A reflink of that file holds what had reached the disk at one instant, and none of what
//! the pool's filesystem or the volumes still had in memory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use crate::harness::*;

pub struct PowerSupply<'a> {
    sandbox: &'a Sandbox,
    disk: Disk,
    file: PathBuf,
    remains: PathBuf,
}

impl<'a> PowerSupply<'a> {
    pub fn new(sandbox: &'a Sandbox, filesystem: &str) -> Result<Self> {
        let shelf = sandbox.disk(filesystem, "xfs", 16 * GIB)?;
        let disk = sandbox.disk(&format!("{filesystem}/pool"), filesystem, 4 * GIB)?;
        Ok(Self { sandbox, file: disk.image()?.into(), disk, remains: shelf.path().join("remains") })
    }

    pub fn pool(&self) -> &Path {
        self.disk.path()
    }

    /// The driver is stopped first and killed last, since its death would unmount and flush what it holds.
    pub fn cut(&self, driver: &mut Driver) -> Result<()> {
        let (disk, remains) = (File::open(&self.file)?, File::create(&self.remains)?);
        driver.signal(Signal::STOP)?;
        let status = format!("/proc/{}/stat", driver.pid().as_raw_nonzero());
        wait_until("the driver has stopped", || Ok(fs::read_to_string(&status)?.to_lowercase().contains(") t ")))?;
        rustix::fs::ioctl_ficlone(remains, disk)?;
        driver.kill_with_guardian()
    }

    /// Takes away all mounts and loop devices, and mounts the disk as it was at the cut.
    pub fn reboot(&self, driver: &Driver) -> Result<()> {
        for mount in driver.mounts()?.iter().rev() {
            if mount.is_of_image() {
                let _ = cmd!("fsfreeze", "--unfreeze", mount.target);
            }
            cmd!("umount", mount.target)?;
        }
        self.sandbox.loop_devices()?.iter().rev().for_each(LoopDevice::detach);
        self.sandbox.expect_loop_devices(0)?;
        wait_until("the pool is unmounted", || Ok(cmd!("umount", self.pool()).is_ok()))?;
        fs::rename(&self.remains, &self.file)?;
        self.disk.mount()
    }
}
