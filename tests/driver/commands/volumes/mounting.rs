//! Mounting by hand, beside an orchestrator and on paths that people choose.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::process::Stdio;

use serde_json::json;

use super::*;

test_each_kind!(each_mount_has_its_own_flags_and_goes_alone_or_with_the_rest: Directory, Ext4);
fn each_mount_has_its_own_flags_and_goes_alone_or_with_the_rest(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let run = |line: &str| typed(sandbox, &driver, line);
    let volume = driver.create("data", kind)?;
    let [reader, writer, nested] = ["reader", "writer", "writer/nested"].map(|name| sandbox.path(name));

    run("volume mount data reader --read-only --flags noexec,nosuid").text()?;
    for path in ["writer", "writer", "writer/nested"] {
        run(&format!("volume mount data {path}")).text()?;
    }
    run("volume mount data writer --read-only").assert_exits(4, "other flags");

    write_payload(&writer, "kept")?;
    assert!(write_payload(&reader, "lost").is_err());
    expect_payload(&reader, "kept")?;
    let forbids_exec =
        |path| Ok::<_, anyhow::Error>(mounts_at(path)?.iter().map(|one| one.has_option("noexec")).collect::<Vec<_>>());
    assert_eq!((forbids_exec(&reader)?, forbids_exec(&writer)?), (vec![true], vec![false]));
    assert_eq!(run("volume unmount reader/").json()?, json!({ "id": volume.id, "unmounted": [reader] }));
    expect_payload(&writer, "kept")?;
    assert_eq!(run("volume umount data").json()?["unmounted"], json!([nested, writer]));
    assert_eq!(run("volume unmount data").json()?["unmounted"], json!([]));
    run("volume unmount ./writer").assert_exits(3, "nothing is mounted");
    expect_no_trace(sandbox, &driver)
}

#[test]
fn a_mount_that_would_hide_files_or_cannot_work_is_refused_and_leaves_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        driver.create("data", Kind::Directory)?;
        write_payload(&sandbox.folder("full")?, "mine")?;
        let cases = [
            ("full", 4, "would hide"),
            ("full/payload", 4, "would hide"),
            ("node-a/pool/tmp", 4, "stowage's own files"),
            ("new/deep", 4, "make it first"),
            ("''", 2, "cannot be used"),
            ("new --flags noexce", 2, "\"noexce\" is unknown"),
            ("new --block", 4, "no block device"),
        ];

        for (words, code, fragment) in cases {
            run(&format!("volume mount data {words}")).assert_exits(code, fragment);
        }
        run("volume mount data .").current_dir(sandbox.folder("empty")?).assert_exits(4, "leave it first");
        run("volume mount nothing new").assert_exits(3, "stowage volume list");

        expect_payload(&sandbox.path("full"), "mine")?;
        assert!(!sandbox.path("new").exists());
        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn a_mount_that_a_driver_in_a_container_puts_elsewhere_is_taken_back() -> Result<()> {
    sandbox(|sandbox| {
        let (outer, inner) = (sandbox.folder("outer")?, sandbox.folder("inner")?);
        cmd!("mount", "--bind", "--make-shared", outer, outer)?;
        let container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation", "unchanged"];
        let bind = format!(r#"mount --bind '{}' '{}' && exec "$0" "$@""#, outer.display(), inner.display());
        let driver = sandbox.driver().wrapper(container).wrapper(["sh", "-c", &bind]).start()?;
        driver.create("data", Kind::Directory)?;

        typed(sandbox, &driver, "volume mount data inner/data").assert_exits(4, "where the driver runs");

        assert!(is_bare(&outer)?);
        cmd!("umount", outer)?;
        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn a_folder_that_was_there_before_the_mount_is_there_after_it() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        driver.create("data", Kind::Directory)?;
        let folder = sandbox.folder("my folder")?;
        chown(&folder, Some(12), Some(34))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o2751))?;
        symlink(&folder, sandbox.path("link"))?;

        assert_eq!(run("volume mount data 'node-a/../link/\n'").json()?["path"], json!(folder));
        run("volume unmount .").current_dir(&folder).assert_exits(4, "leave it first");
        run("volume unmount ./link").text()?;

        let found = fs::metadata(&folder)?;
        assert_eq!((found.uid(), found.gid(), found.mode() & 0o7777), (12, 34, 0o2751));
        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn an_orchestrators_mount_is_never_taken_away() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let (_, target) = driver.mounted("data", Kind::Ext4)?;
        let before = sandbox.mounts()?;

        run("volume unmount data").assert_exits(4, "stop the workload");
        run("volume unmount").arg(&target).assert_exits(4, "stop the workload");
        run("volume mount data").arg(&target).assert_exits(4, "has something mounted");
        run("volume mount data peek --read-only").text()?;
        expect_payload(&sandbox.path("peek"), "data")?;
        run("volume unmount data").text()?;

        assert_eq!(sandbox.mounts()?, before);
        write_payload(&target, "still writable")
    })
}

#[test]
fn what_has_come_to_a_path_since_a_reboot_took_its_mount_is_left_alone() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        driver.create("data", Kind::Ext4)?;
        for name in ["files", "tmpfs", "again"] {
            run(&format!("volume mount data {name}")).text()?;
            cmd!("umount", sandbox.path(name))?;
        }
        cmd!("mount", "-t", "tmpfs", "tmpfs", sandbox.path("tmpfs"))?;
        ["files", "tmpfs"].into_iter().try_for_each(|name| write_payload(&sandbox.path(name), "mine"))?;

        run("volume mount data again").text()?;
        assert_eq!(run("volume unmount data").json()?["unmounted"], json!([sandbox.path("again")]));

        ["files", "tmpfs"].into_iter().try_for_each(|name| expect_payload(&sandbox.path(name), "mine"))?;
        cmd!("umount", sandbox.path("tmpfs"))?;
        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn a_busy_mount_stays_and_can_be_unmounted_later_even_without_its_pool() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let volume = driver.create("data", Kind::Directory)?;
        run("volume mount data one").text()?;
        let user = fs::File::create(sandbox.path("one/file"))?;

        run("volume unmount data").assert_exits(4, "stop whatever is using it");
        drop(user);
        run(&format!("volume mount {} other", volume.id)).text()?;
        fs::rename(driver.pool(), sandbox.path("away"))?;
        run("volume unmount ./one").text()?;
        assert_eq!(run("volume unmount data").json()?["unmounted"], json!([sandbox.path("other")]));

        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn unmount_clears_what_an_interrupted_mount_left() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        driver.create("data", Kind::Ext4)?;
        let mkfs = driver.hold_tool("mkfs.ext4")?;
        let mount = Process::spawn(run("volume mount data data").stdout(Stdio::null()))?;
        mkfs.wait_until_held()?;
        let mut unmount = Process::spawn(run("volume unmount data").stderr(fs::File::create(sandbox.path("said"))?))?;
        wait_until("unmount waits its turn", || Ok(fs::read_to_string(sandbox.path("said"))?.contains("waiting")))?;

        drop(mount);
        mkfs.release()?;

        assert!(unmount.wait()?.success());
        expect_no_trace(sandbox, &driver)
    })
}

#[test]
fn a_mount_inside_a_volume_keeps_it_from_being_unmounted_by_hand() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.create("data", Kind::Directory)?;
        let (point, inner) = (sandbox.path("data"), sandbox.path("data/log"));
        stowage(&driver, ["volume", "mount", "data", &point.to_string_lossy()]).text()?;
        std::fs::create_dir(&inner)?;
        cmd!("mount", "-t", "tmpfs", "tmpfs", inner)?;
        std::fs::write(inner.join("kept"), "")?;

        stowage(&driver, ["volume", "unmount", "data"]).assert_exits(4, "mounted inside");

        assert!(inner.join("kept").exists());
        Ok(())
    })
}
