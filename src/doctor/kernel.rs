//! Whether the kernel has what the backend uses.

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::{Check, Finding, Status};
use crate::host::filesystem::FsType;
use crate::host::nfs::client;
use crate::host::{Context, machine, mount};
use crate::volume::Features;

pub const SYSCALLS: Check = Check("kernel.syscalls");
const LOOP: Check = Check("kernel.loop");
const FILESYSTEMS: Check = Check("kernel.filesystems");
const DM_CRYPT: Check = Check("kernel.dm_crypt");
const DM_SNAPSHOT: Check = Check("kernel.dm_snapshot");
const NFS: Check = Check("kernel.nfs");
const DRBD: Check = Check("kernel.drbd");

pub fn check(features: Features) -> Vec<Finding> {
    let mut findings = vec![syscalls(), loop_devices()];
    findings.extend(FILESYSTEMS.or_cannot_tell(filesystems()));
    let for_snapshots = "snapshots that hardly pause a volume's writers";
    findings.extend((!features.attaches).then(|| optional_module(DM_SNAPSHOT, "dm-snapshot", for_snapshots)));
    findings.extend(features.exports.then(nfs));
    findings.extend(features.uses_luks.then(dm_crypt));
    findings.extend(features.uses_drbd.then(drbd));
    findings
}

pub fn dm_crypt() -> Finding {
    optional_module(DM_CRYPT, "dm-crypt", "encrypted volumes")
}

/// Distributions backport calls, and seccomp takes them away, so the version alone says little.
fn syscalls() -> Finding {
    let opened = rustix::fs::openat2(CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty());
    let has_openat2 = !matches!(opened, Err(Errno::NOSYS | Errno::PERM));
    let calls = [("mount_setattr", mount::kernel_is_supported()), ("openat2", has_openat2)];
    let missing: Vec<_> = calls.into_iter().filter_map(|(name, is_there)| (!is_there).then_some(name)).collect();
    if missing.is_empty() {
        return SYSCALLS.ok(format!("Linux {} has mount_setattr and openat2", machine::kernel_release()));
    }
    let fix = "use Linux 5.12 or later, and no seccomp profile that forbids these calls";
    SYSCALLS.failure(format!("Linux {} lacks {}", machine::kernel_release(), missing.join(" and ")), fix)
}

fn loop_devices() -> Finding {
    let fix = "run `modprobe loop` on the host, and give a container the host's /dev";
    match File::open("/dev/loop-control").and_then(|control| control.metadata()) {
        Ok(control) if control.file_type().is_char_device() => LOOP.ok("loop devices can be made"),
        Ok(_) => LOOP.failure("/dev/loop-control is not a device", fix),
        Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => LOOP.cannot_tell(format!(
            "cannot open /dev/loop-control: {cause}; run this as root, or in a privileged container"
        )),
        Err(cause) => LOOP.failure(format!("cannot open /dev/loop-control: {cause}"), fix),
    }
}

fn filesystems() -> crate::host::Result<Vec<Finding>> {
    let loaded = fs::read_to_string("/proc/filesystems").doing(|| "read /proc/filesystems".into())?;
    let is_loaded = |kind: &FsType| loaded.split_whitespace().any(|name| name == kind.name());
    let problems = FsType::ALL.into_iter().filter(|kind| !is_loaded(kind)).filter_map(|kind| {
        let problem = unloaded(FILESYSTEMS, kind.name(), &format!("{kind} volumes"))?.about(kind);
        Some(if kind == FsType::default() || problem.fix.is_none() { problem } else { problem.into_warning() })
    });
    Ok(FILESYSTEMS.ok_unless(problems, "the kernel has ext4, xfs and btrfs"))
}

fn optional_module(check: Check, module: &str, users: &str) -> Finding {
    let is_loaded = Path::new("/sys/module").join(module.replace('-', "_")).exists();
    match (!is_loaded).then(|| unloaded(check, module, users)).flatten() {
        None => check.ok(format!("the kernel has {module}")),
        Some(problem) if problem.fix.is_some() => problem.into_warning(),
        Some(unknown) => unknown,
    }
}

/// Only a warning, since most volumes are for one node.
fn nfs() -> Finding {
    let (problem, fix) = ("the kernel has no NFS 4 client", "install the kernel's package of extra modules");
    match optional_module(NFS, "nfsv4", "volumes for many nodes") {
        // Asking loads the module, so it is the last resort.
        unknown if unknown.status == Status::Skipped => match client::is_in_kernel() {
            true => NFS.ok("the kernel has nfsv4"),
            false => NFS.warning(format!("{problem}, so no volume for many nodes can be used here"), fix),
        },
        known => known,
    }
}

/// Only a warning, since a class may leave out the DRBD layer.
fn drbd() -> Finding {
    let status = fs::read_to_string("/proc/drbd").unwrap_or_default();
    let fix = "install DRBD 9 on the host, and run `modprobe drbd`";
    match status.strip_prefix("version:").and_then(|rest| rest.split_whitespace().next()) {
        Some(old) if old.starts_with("8.") => DRBD.warning(format!("DRBD {old} is loaded, and LINSTOR needs 9"), fix),
        Some(version) => DRBD.ok(format!("DRBD {version} is loaded")),
        None => DRBD.warning("DRBD is not loaded, so no replicated volume can be used here", fix),
    }
}

/// What is wrong, if anything, with a module that the kernel would load at its first use.
fn unloaded(check: Check, module: &str, users: &str) -> Option<Finding> {
    // A container has no modules of its own. One that sees the host's init can look at the host's.
    let lists = ["", "/proc/1/root"].into_iter().find_map(|root| {
        let read = |list| fs::read_to_string(format!("{root}/lib/modules/{}/{list}", machine::kernel_release())).ok();
        Some(read("modules.dep")? + &read("modules.builtin").unwrap_or_default())
    });
    match lists {
        Some(lists) if lists.contains(&format!("/{module}.ko")) => None,
        Some(_) => Some(check.failure(
            format!("the kernel has no {module}, which {users} need"),
            format!("install the kernel's package of extra modules, and run `modprobe {module}`"),
        )),
        None => Some(check.skipped(format!(
            "cannot tell: {module} is not loaded, and the kernel's modules are out of sight; if you want {users}, try \
             `modprobe {module}` on the host"
        ))),
    }
}
