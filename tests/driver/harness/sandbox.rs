//! Gives each test its own folder and its own mount, network and process namespaces, and clears up after it.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::driver::LOG_FILE;
use super::{Disk, DriverBuilder, LoopDevice, Mount, Variant, cmd, loops, mounts_under, wait_until};

/// Set in the copy of the test binary that runs inside the namespaces.
const ROOT_VARIABLE: &str = "TEST_SANDBOX_ROOT";
pub(super) const FOLDER_PREFIX: &str = "stowage-test-";
/// Proves that the body ran: the test runner also exits with success when no test matches.
const PASSED_FILE: &str = "passed";
const TEST_TIME_LIMIT: Duration = Duration::from_secs(600);
const LOG_LINES_SHOWN: usize = 100;

/// Runs `body` in new namespaces, by starting this binary again for the calling test alone.
///
/// Make it the whole of a test, or of a benchmark's `main`: code around it runs twice.
pub fn sandbox(body: impl FnOnce(&Sandbox) -> Result<()>) -> Result<()> {
    thread_local!(static USED: Cell<bool> = const { Cell::new(false) });
    ensure!(!USED.replace(true), "a test has one sandbox; loop inside it, or use test_each_kind!");
    let test = thread::current().name().filter(|name| *name != "main").map(str::to_owned);
    let Some(root) = env::var_os(ROOT_VARIABLE).map(PathBuf::from) else {
        return start_again_in_namespaces(test.as_deref());
    };
    if test.is_some() {
        limit_time(root.clone());
    }
    cmd!("ip", "link", "set", "lo", "up")?;
    let sandbox = Sandbox { root };
    Variant::choose_by_variable(&sandbox)?;
    body(&sandbox)?;
    Ok(fs::write(sandbox.path(PASSED_FILE), "")?)
}

fn start_again_in_namespaces(test: Option<&str>) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "these tests mount filesystems; run them as root");
    let folder = tempfile::Builder::new().prefix(FOLDER_PREFIX).permissions(Permissions::from_mode(0o755)).tempdir()?;
    let root = folder.path().canonicalize()?;

    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    // The shell is process 1: it reaps orphans, and its exit ends whatever the test left running.
    command.args(["sh", "-c", r#""$@"; exit $?"#, "sh"]).arg(env::current_exe()?).env(ROOT_VARIABLE, &root);
    let cannot_start = "cannot run unshare; install util-linux";
    if let Some(test) = test {
        let output = command.args([test, "--exact", "--include-ignored", "--nocapture"]).output();
        let output = output.context(cannot_start)?;
        print!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    } else {
        command.args(env::args_os().skip(1)).status().context(cannot_start)?;
    }

    let passed = root.join(PASSED_FILE).exists();
    if !passed {
        show_logs(&root)?;
    }
    loops::release_after_exit(&root)?;
    ensure!(passed, "failed in its sandbox; the output above says why");
    Ok(folder.close()?)
}

fn show_logs(root: &Path) -> Result<()> {
    for entry in fs::read_dir(root)? {
        let path = entry?.path().join(LOG_FILE);
        if let Ok(log) = fs::read_to_string(&path) {
            let lines: Vec<_> = log.lines().collect();
            println!("---- {}\n{}", path.display(), lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"));
        }
    }
    Ok(())
}

fn limit_time(root: PathBuf) {
    thread::spawn(move || {
        thread::sleep(TEST_TIME_LIMIT);
        eprintln!("the test hung: it is still running after {TEST_TIME_LIMIT:?}");
        drop(Sandbox { root });
        std::process::exit(1);
    });
}

/// The folder of one test, seen from inside its namespaces. Every mount starts out private.
#[derive(Debug)]
pub struct Sandbox {
    root: PathBuf,
}

impl Sandbox {
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Like [`Self::path`], and makes the folder.
    pub fn folder(&self, relative: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.path(relative);
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// A driver for the node `node-a`.
    pub fn driver(&self) -> DriverBuilder {
        self.node("node-a")
    }

    /// A driver with this node id. Its pool, socket, log and kubelet folder are in a folder of the same name.
    pub fn node(&self, node_id: &str) -> DriverBuilder {
        Variant::current().equip(self, DriverBuilder::new(node_id, self.path(node_id)))
    }

    /// A loopback address that no earlier call returned. The network is the test's own, so it is free.
    pub fn free_address(&self) -> SocketAddr {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(7000);
        (Ipv4Addr::LOCALHOST, NEXT_PORT.fetch_add(1, Ordering::Relaxed)).into()
    }

    /// Mounts a new `ext4`, `xfs`, `btrfs` or `tmpfs` filesystem at the folder `name`.
    pub fn disk(&self, name: &str, filesystem: &str, bytes: i64) -> Result<Disk> {
        Disk::create(self.folder(name)?, filesystem, bytes)
    }

    /// The loop devices behind this test's volumes. Those of scratch disks are left out.
    pub fn loop_devices(&self) -> Result<Vec<LoopDevice>> {
        let mut devices = loops::under(&self.root)?;
        devices.retain(|device| !Disk::is_image(&device.backing_file));
        Ok(devices)
    }

    /// The active logical volumes that stowage has made, by the names of their mappings.
    fn logical_volumes(&self) -> Result<Vec<String>> {
        let mappings = loops::under(&self.root)?.into_iter().flat_map(|device| device.mappings());
        Ok(mappings.filter(|name| name.contains("-stowage_")).collect())
    }

    /// Leaves none of the volumes' devices, as a reboot does.
    pub fn detach_volumes(&self) -> Result<()> {
        self.loop_devices()?.iter().rev().for_each(LoopDevice::detach);
        for device in loops::under(&self.root)? {
            device.remove_mappings(|name| name.contains("stowage"));
        }
        self.expect_loop_devices(0)
    }

    /// Waits for exactly `count` loop devices, since the kernel detaches them in the background. An active logical volume
    /// counts as one.
    pub fn expect_loop_devices(&self, count: usize) -> Result<()> {
        wait_until(&format!("there are {count} loop devices"), || Ok(self.count_devices()? == count))
            .with_context(|| format!("found {:?} and {:?}", self.loop_devices(), self.logical_volumes()))
    }

    pub fn count_devices(&self) -> Result<usize> {
        Ok(self.loop_devices()?.len() + self.logical_volumes()?.len())
    }

    pub fn mounts(&self) -> Result<Vec<Mount>> {
        mounts_under(&self.root)
    }
}

impl Drop for Sandbox {
    /// The namespaces take mounts and processes with them. Freezes and loop devices would outlive them.
    fn drop(&mut self) {
        // A thaw writes, and so would wait for ever on a suspended mapping.
        loops::under(&self.root).unwrap_or_default().iter().for_each(LoopDevice::resume_mappings);
        // Outer filesystems come first: thawing an image writes to the disk that holds it.
        for mount in self.mounts().unwrap_or_default() {
            if mount.is_of_image() {
                let _ = cmd!("fsfreeze", "--unfreeze", mount.target);
            }
        }
        if let Err(error) = loops::detach_under(&self.root) {
            eprintln!("cannot detach the test's loop devices: {error:#}");
        }
    }
}
