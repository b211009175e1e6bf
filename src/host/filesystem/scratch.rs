//! A real filesystem for a unit test.

use std::path::PathBuf;
use std::process::Command;

use rustix::thread::UnshareFlags;
use tempfile::TempDir;

/// Mounted from an image, in a mount namespace that only the calling thread has.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn mount(filesystem: &str, size: &str) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        // SAFETY: the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("run the tests as root");
        scratch.run("mount --make-rprivate /; mkdir m");
        scratch.run(&format!("truncate -s {size} i; mkfs.{filesystem} -q i; mount -o loop i m"));
        scratch
    }

    pub fn point(&self) -> PathBuf {
        self.0.path().join("m")
    }

    /// What is open keeps the filesystem alive.
    pub fn detach(&self) {
        self.run("umount --lazy m");
    }

    fn run(&self, script: &str) {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&self.0).status().unwrap().success(), "{script}");
    }
}
