//! The kernel, the tools and the privileges.

use std::fs;

use super::{Report, checkup, doctor, doctor_through};
use crate::commands::Outcome;
use crate::harness::*;

#[test]
fn a_machine_with_no_driver_passes_and_gets_no_pool() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", GIB)?;
        let pool = disk.path().join("pool");

        let report = Report::of(doctor(sandbox)?.env("STOWAGE_POOL", &pool))?;

        assert_eq!(report.failures(), [""; 0], "{report:#?}");
        report.expect_ok(&["kernel.syscalls", "kernel.loop", "pool.lasts"]);
        report.expect_tools();
        report.expect("driver.answers", "warning", &["no driver answers", "stowage serve"]);
        report.expect("pool.mounted", "warning", &["holds no pool"]);
        report.expect("pods.mounts", "skipped", &["no kubelet"]);
        assert!(!pool.exists());
        let table = doctor(sandbox)?.env("STOWAGE_POOL", &pool).text()?;
        assert!(table.contains("\nwarning  driver.answers ") && table.contains("  fix: start one"), "{table}");
        Ok(())
    })
}

#[test]
fn a_missing_tool_is_named_with_its_package() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let hide = |tool: &str| cmd!("mount", "--bind", "/dev/null", format!("/usr/sbin/{tool}"));

        hide("mkfs.xfs")?;
        checkup(sandbox, &driver)?.expect("process.tools", "warning", &["mkfs.xfs", "xfsprogs"]);

        hide("e2fsck")?;
        checkup(sandbox, &driver)?.expect("process.tools", "failure", &["e2fsck", "e2fsprogs"]);
        Ok(())
    })
}

#[test]
fn a_missing_capability_is_named_with_the_orchestrators_setting() -> Result<()> {
    sandbox(|sandbox| {
        let without = |capability| doctor_through(sandbox, &["setpriv", "--bounding-set", capability]);

        Report::of(&mut without("-chown")?)?.expect("process.privileges", "failure", &["CAP_CHOWN", "sudo"]);
        Report::of(&mut without("-sys_resource")?)?.expect("process.privileges", "warning", &["CAP_SYS_RESOURCE"]);
        let in_task = Report::of(without("-sys_admin")?.env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", "1"))?;
        in_task.expect("process.privileges", "failure", &["CAP_SYS_ADMIN", "allow_privileged = true"]);
        Ok(())
    })
}

#[test]
fn calls_that_the_kernel_refuses_are_named() -> Result<()> {
    const REFUSE_CALLS: &str = r#"
import ctypes, os, struct, sys
LOAD, IF_EQUAL, RETURN, ALLOW, ENOSYS, OPENAT2, MOUNT_SETATTR = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50026, 437, 442
steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 2, 0, OPENAT2), (IF_EQUAL, 1, 0, MOUNT_SETATTR), (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, ENOSYS)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
PR_SET_SECCOMP, FILTER = 22, 2
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"#;
    sandbox(|sandbox| {
        let report = Report::of(&mut doctor_through(sandbox, &["/usr/bin/python3", "-c", REFUSE_CALLS])?)?;

        report.expect("kernel.syscalls", "failure", &["lacks mount_setattr and openat2", "5.12"]);
        Ok(())
    })
}

/// The kernel's lists are stood in for: its modules cannot be taken from a machine that other tests use.
#[test]
fn a_module_is_missing_only_if_it_is_neither_loaded_nor_installed() -> Result<()> {
    sandbox(|sandbox| {
        let cover = |path: &str, text: &str| {
            let file = sandbox.path(path.replace('/', "-"));
            fs::write(&file, text)?;
            cmd!("mount", "--bind", file, path)
        };
        cover("/proc/filesystems", "nodev\ttmpfs\n")?;
        cover("/dev/loop-control", "")?;
        let (upper, work) =
            (sandbox.disk("layers", "tmpfs", MIB)?.path().join("upper"), sandbox.folder("layers/work")?);
        fs::create_dir_all(upper.join("modules"))?;
        let layers = format!("lowerdir=/usr/lib,upperdir={},workdir={}", upper.display(), work.display());
        cmd!("mount", "-t", "overlay", "-o", layers, "overlay", "/usr/lib")?;
        cmd!("mount", "-t", "tmpfs", "tmpfs", "/lib/modules")?;

        let unknown = Report::of(&mut doctor(sandbox)?)?;

        assert_eq!(unknown.statuses("kernel.filesystems"), ["skipped"; 3]);
        unknown.expect("kernel.loop", "failure", &["modprobe loop"]);

        let modules = format!("/lib/modules/{}", cmd!("uname", "-r")?);
        fs::create_dir(&modules)?;
        fs::write(format!("{modules}/modules.dep"), "kernel/fs/xfs/xfs.ko.xz: kernel/lib/libcrc32c.ko.xz\n")?;
        cmd!("mount", "-t", "tmpfs", "tmpfs", "/sys/module")?;

        let known = Report::of(doctor(sandbox)?.args(["--backend", " HCloud"]))?;

        assert_eq!(known.statuses("kernel.filesystems"), ["failure", "warning"]);
        known.expect("kernel.filesystems", "failure", &["modprobe ext4"]);
        known.expect("kernel.filesystems", "warning", &["modprobe btrfs"]);
        known.expect("kernel.dm_crypt", "warning", &["modprobe dm-crypt"]);
        Ok(())
    })
}
