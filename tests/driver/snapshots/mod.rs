//! Snapshots, restores and clones.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::harness::proto::*;
use crate::harness::{Volume, *};

fn restore(driver: &Driver, name: &str, kind: Kind, snapshot: &Snapshot) -> Reply<Volume> {
    driver.create_with(NewVolume::new(name, kind).restoring(snapshot))
}

/// All are mounted at once, although the copies carry their source's filesystem UUID.
fn copies_hold_the_data_of_their_instant_and_outlive_their_source(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    write_payload(&target, "first")?;
    let snapshot = driver.snapshot("copy", &source)?;
    assert!(snapshot.ready_to_use && snapshot.creation_time.is_some());
    assert_eq!((&snapshot.source_volume_id, snapshot.size_bytes), (&source.id, kind.small_size()));
    write_payload(&target, "second")?;
    let cloning = NewVolume::new("clone", kind).cloning(&source);
    let clone = driver.create_with(cloning.clone())?;
    assert_eq!(clone.created.content_source, cloning.request.volume_content_source);
    write_payload(&target, "third")?;

    assert_eq!(driver.snapshot("copy", &source)?, snapshot);
    let restored = restore(&driver, "restored", kind, &snapshot)?;
    expect_payload(&driver.mount(&restored)?, "first")?;
    write_payload(&driver.target(&restored, "pod"), "changed")?;
    expect_payload(&driver.mount(&clone)?, "second")?;
    expect_payload(&target, "third")?;

    driver.unmount(&source)?;
    driver.delete(&source)?;
    assert_eq!(driver.snapshot("copy", &source)?, snapshot);
    assert_eq!(driver.create_with(cloning)?, clone);
    let late = restore(&driver, "late", kind, &snapshot)?;
    driver.delete_snapshot(&snapshot)?;
    assert_eq!(restore(&driver, "late", kind, &snapshot)?, late);
    expect_payload(&driver.mount(&late)?, "first")
}
test_each_kind!(copies_hold_the_data_of_their_instant_and_outlive_their_source: Directory, Ext4, Xfs, Btrfs, Block);

fn usable_size(target: &Path) -> Result<i64> {
    if !target.is_dir() {
        return Ok(File::open(target)?.seek(SeekFrom::End(0))?.try_into()?);
    }
    let filesystem = rustix::fs::statvfs(target)?;
    Ok((filesystem.f_blocks * filesystem.f_frsize).try_into()?)
}

fn a_copy_may_be_larger_than_its_source_but_not_smaller(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    write_payload(&driver.mount(&source)?, "kept")?;
    let snapshot = driver.snapshot("copy", &source)?;
    let size = kind.small_size();

    for copy in [NewVolume::new("restored", kind).restoring(&snapshot), NewVolume::new("clone", kind).cloning(&source)]
    {
        driver.create_with(copy.clone().range(0, size - MIB)).assert_fails(Code::OutOfRange, "limit");
        let target = driver.mount(&driver.create_with(copy.size(3 * size))?)?;
        expect_payload(&target, "kept")?;
        assert!(usable_size(&target)? > 2 * size);
    }
    Ok(())
}
test_each_kind!(a_copy_may_be_larger_than_its_source_but_not_smaller: Ext4, Xfs, Btrfs, Block);

fn a_restore_keeps_owners_modes_times_links_and_holes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let in_folder = |folder: &Path, script: &str| cmd!("sh", "-ec", format!(r#"cd "$0"; {script}"#), folder);
    let driver = sandbox.driver().start()?;
    let source = driver.create_with(NewVolume::new("source", kind).parameter("uid", "5"))?;
    let original = driver.mount(&source)?;
    let fill = "mkdir a; echo old > a/old; ln a/old hard; ln -s /etc link; mkfifo fifo; truncate -s 20M sparse
        chown -h 12:34 . a/old link; chmod 4750 a/old; setfacl -m d:u:56:rx a; touch -h -d @1000000000 . a a/old link";
    in_folder(&original, fill)?;

    let restored = driver.mount(&restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?)?;

    let describe = r"find . -printf '%p %y %m %U:%G %n %T@ %l\n' | sort; getfacl -n a; stat -c %s,%b sparse; cat hard";
    assert_eq!(in_folder(&restored, describe)?, in_folder(&original, describe)?);
    assert_eq!(fs::metadata(restored.join("a/old"))?.mtime(), 1_000_000_000);
    Ok(())
}
test_each_kind!(a_restore_keeps_owners_modes_times_links_and_holes: Directory, Ext4);

#[test]
fn a_copy_of_a_volume_that_was_never_mounted_is_usable() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let snapshot = driver.snapshot("copy", &driver.create("source", Kind::Ext4)?)?;
        write_payload(&driver.mount(&restore(&driver, "restored", Kind::Ext4, &snapshot)?)?, "new")
    })
}

#[test]
fn a_copy_takes_the_type_and_size_of_its_source_and_cannot_change_type() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create("source", Kind::Ext4)?;
        write_payload(&driver.mount(&source)?, "kept")?;
        let snapshot = driver.snapshot("copy", &source)?;
        let unspecified = NewVolume::new("restored", Kind::Directory).restoring(&snapshot).size(0);

        driver
            .create_with(unspecified.clone().parameter("type", "directory"))
            .assert_fails(Code::InvalidArgument, "image");
        restore(&driver, "restored", Kind::Xfs, &snapshot).assert_fails(Code::InvalidArgument, "ext4");

        let restored = driver.create_with(unspecified)?;
        assert_eq!(restored.created.capacity_bytes, source.created.capacity_bytes);
        expect_payload(&driver.mount(&restored)?, "kept")
    })
}

#[test]
fn snapshots_are_found_by_id_by_source_and_by_page() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (a, b) = (driver.create("a", Kind::Directory)?, driver.create("b", Kind::Directory)?);
        let of_a = driver.snapshot("of-a", &a)?;
        for name in ["first", "second", "third"] {
            driver.snapshot(name, &b)?;
        }
        driver.snapshot("of-a", &b).assert_fails(Code::AlreadyExists, "of-a");
        let list = |snapshot_id: &str, source: &str, max_entries, token: &str| -> Result<(Vec<Snapshot>, String)> {
            let page = driver.call(ListSnapshotsRequest {
                snapshot_id: snapshot_id.into(),
                source_volume_id: source.into(),
                max_entries,
                starting_token: token.into(),
                ..Default::default()
            })?;
            Ok((page.entries.into_iter().filter_map(|entry| entry.snapshot).collect(), page.next_token))
        };

        assert_eq!(list("", &a.id, 0, "")?.0, std::slice::from_ref(&of_a));
        assert_eq!(list(&of_a.snapshot_id, "", 0, "")?.0, std::slice::from_ref(&of_a));
        assert_eq!(list(&of_a.snapshot_id, &b.id, 0, "")?.0, []);
        let (first, token) = list("", &b.id, 2, "")?;
        let (second, end) = list("", &b.id, 2, &token)?;
        assert_eq!((first.len(), second.len(), end.as_str()), (2, 1, ""));
        assert_eq!([first, second].concat(), list("", &b.id, 0, "")?.0);

        let get = GetSnapshotRequest { snapshot_id: of_a.snapshot_id.clone(), ..Default::default() };
        assert_eq!(driver.call(get.clone())?.snapshot.as_ref(), Some(&of_a));
        driver.delete_snapshot(&of_a)?;
        driver.delete_snapshot(&of_a)?;
        driver.call(get).assert_fails(Code::NotFound, &of_a.snapshot_id);
        Ok(())
    })
}

fn copies_share_blocks_on_a_pool_with_reflinks(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "xfs", 400 * MIB)?;
    let free = || rustix::fs::statvfs(disk.path()).map(|pool| pool.f_bfree * pool.f_frsize);
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    fs::write(if kind == Kind::Block { target.clone() } else { target.join("bulk") }, vec![1; 16 << 20])?;
    write_payload(&target, "before")?;
    cmd!("sync", "--file-system", target, disk.path())?;
    let free_before = free()?;

    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;

    assert!(free_before.saturating_sub(free()?) < 8 << 20);
    write_payload(&target, "after")?;
    expect_payload(&driver.mount(&restored)?, "before")
}
test_each_kind!(copies_share_blocks_on_a_pool_with_reflinks: Directory, Ext4, Block);

/// Two counters, far apart. A writer raises the first and then the second, so at any one instant they differ by 0 or 1.
struct Counters([(File, u64); 2]);

impl Counters {
    fn open(target: &Path) -> Result<Self> {
        let open = |path: &Path| File::options().read(true).write(true).create(true).truncate(false).open(path);
        Ok(Self(if target.is_dir() {
            [(open(&target.join("first"))?, 0), (open(&target.join("second"))?, 0)]
        } else {
            [(open(target)?, 0), (open(target)?, 24 << 20)]
        }))
    }

    fn set(&self, value: u64) -> Result<()> {
        for (file, offset) in &self.0 {
            file.write_all_at(&value.to_le_bytes(), *offset)?;
            // A raw device promises no order between writes without this.
            if !file.metadata()?.is_file() {
                file.sync_data()?;
            }
        }
        Ok(())
    }

    fn expect_one_instant(&self) -> Result<()> {
        let mut values = [[0; 8]; 2];
        for ((file, offset), value) in self.0.iter().zip(&mut values) {
            file.read_exact_at(value, *offset)?;
        }
        let [first, second] = values.map(u64::from_le_bytes);
        ensure!(second > 0 && (first == second || first == second + 1), "the copy is torn: {first} and {second}");
        Ok(())
    }
}

/// Runs `body` on a mounted volume whose counters are being raised.
fn under_a_writer(driver: &Driver, kind: Kind, body: impl FnOnce(&Volume) -> Result<()>) -> Result<()> {
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    if kind == Kind::Block {
        fs::write(&target, vec![1; 24 << 20])?;
    }
    let counters = Counters::open(&target)?;
    counters.set(1)?;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer =
            scope.spawn(|| (2..).take_while(|_| !done.load(Ordering::Relaxed)).try_for_each(|n| counters.set(n)));
        let outcome = body(&source);
        done.store(true, Ordering::Relaxed);
        outcome.and(writer.join().expect("the writer does not panic"))
    })
}

fn expect_consistent(driver: &Driver, kind: Kind, snapshot: &Snapshot) -> Result<()> {
    let restored = restore(driver, &snapshot.snapshot_id, kind, snapshot)?;
    Counters::open(&driver.mount(&restored)?)?.expect_one_instant()
}

fn a_snapshot_under_a_writer_shows_one_instant(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut settings = sandbox.driver();
    if kind == Kind::Block {
        // A raw device cannot be frozen, so it takes a reflink.
        settings = settings.pool(sandbox.disk("disk", "xfs", 400 * MIB)?.path());
    }
    let driver = settings.start()?;
    under_a_writer(&driver, kind, |source| expect_consistent(&driver, kind, &driver.snapshot("copy", source)?))
}
test_each_kind!(a_snapshot_under_a_writer_shows_one_instant: Ext4, Xfs, Btrfs, Block);

fn a_snapshot_that_is_prepared_before_the_freeze_shows_one_instant(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().pool(sandbox.disk("disk", "xfs", GIB)?.path()).start()?;
    under_a_writer(&driver, kind, |source| {
        for name in ["first", "second", "third"] {
            expect_consistent(&driver, kind, &driver.snapshot(name, source)?)?;
        }
        Ok(())
    })
}
test_each_kind!(a_snapshot_that_is_prepared_before_the_freeze_shows_one_instant: Ext4, Xfs, Btrfs);

fn a_torn_snapshot_is_refused_unless_it_is_allowed(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    under_a_writer(&driver, kind, |source| {
        let mut refusal = None;
        // A snapshot succeeds when the writer happens to be off the processor for the whole copy.
        wait_until("a snapshot is refused", || {
            match driver.snapshot(&format!("copy-{}", driver.list_snapshots()?.len()), source) {
                Ok(snapshot) => expect_consistent(&driver, kind, &snapshot)?,
                Err(status) => refusal = Some(status),
            }
            Ok(refusal.is_some())
        })?;
        ensure!(refusal.as_ref().is_some_and(|status| status.code() == Code::FailedPrecondition), "{refusal:?}");
        ensure!(refusal.is_some_and(|status| status.message().contains("allowTorn")), "the way out is not named");
        ensure!(driver.pool_entries("tmp")?.is_empty(), "the torn copy is left");

        let mut request = snapshot_request("torn", source);
        request.parameters.insert("allowTorn".into(), "true".into());
        ensure!(driver.call(request)?.snapshot.is_some_and(|snapshot| snapshot.ready_to_use));
        Ok(())
    })
}
test_each_kind!(a_torn_snapshot_is_refused_unless_it_is_allowed: Directory, Block);

fn a_freeze_left_by_a_kill_is_thawed_at_the_next_start(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let source = driver.create_with(NewVolume::new("source", kind).size(320 * MIB))?;
    let target = driver.mount(&source)?;
    // Enough data that the copy lasts long enough to aim at.
    fs::write(target.join("bulk"), vec![1; 100 << 20])?;
    write_payload(&target, "kept")?;
    let copy_has_begun = |driver: &Driver| -> Result<bool> {
        let image = |name| fs::metadata(driver.pool().join("tmp").join(name).join("image"));
        Ok(driver.pool_entries("tmp")?.iter().flat_map(image).any(|image| image.len() > 0))
    };

    wait_until("a kill lands during the copy", || {
        driver.restart()?;
        wait_until("tmp is swept", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
        driver.list_snapshots()?.iter().try_for_each(|snapshot| driver.delete_snapshot(snapshot))?;
        let call = driver.spawn(snapshot_request("copy", &source));
        while !copy_has_begun(&driver)? && !call.is_finished() {
            thread::yield_now();
        }
        driver.kill()?;
        is_frozen(&target)
    })?;
    driver.restart()?;
    driver.probe()?;

    assert!(!is_frozen(&target)?);
    assert_eq!(driver.list_snapshots()?, []);
    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;
    expect_payload(&driver.mount(&restored)?, "kept")
}
test_each_kind!(a_freeze_left_by_a_kill_is_thawed_at_the_next_start: Ext4, Xfs);

#[test]
fn a_snapshot_that_fails_leaves_its_source_thawed() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 36 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let source = driver.create("source", Kind::Ext4)?;
        let target = driver.mount(&source)?;
        fs::write(target.join("bulk"), vec![1; 20 << 20])?;

        driver.snapshot("copy", &source).assert_fails(Code::ResourceExhausted, "free");

        assert!(!is_frozen(&target)?);
        assert!(driver.pool_entries("tmp")?.is_empty() && driver.pool_entries("frozen")?.is_empty());
        Ok(())
    })
}

/// Backup tools freeze a volume in a hook, ask for a snapshot, and then thaw it.
fn a_volume_that_its_user_froze_is_copied_and_stays_frozen(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    write_payload(&target, "kept")?;
    cmd!("fsfreeze", "--freeze", target)?;

    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;

    assert!(is_frozen(&target)? && driver.pool_entries("frozen")?.is_empty());
    expect_payload(&driver.mount(&restored)?, "kept")
}
test_each_kind!(a_volume_that_its_user_froze_is_copied_and_stays_frozen: Ext4, Xfs, Btrfs);

test_each_kind!(a_copy_that_does_not_fit_harms_no_running_volume: Directory, Ext4);
fn a_copy_that_does_not_fit_harms_no_running_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 200 * MIB)?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
    let large = driver.create_with(NewVolume::new("large", kind).size(150 * MIB))?;
    let target = driver.mount(&large)?;
    fs::write(target.join("bulk"), vec![7; 100 << 20])?;
    let (_, neighbour) = driver.mounted("neighbour", Kind::Ext4)?;
    let (log, done) = (File::create(neighbour.join("log"))?, AtomicBool::new(false));

    // Each block is new to the sparse image, so a pool that is full for an instant fails the write.
    let append = |block: u64| log.write_all_at(&[1; 4096], block * 4096).and_then(|()| log.sync_all());
    let (refusal, written) = thread::scope(|scope| {
        let writer = scope.spawn(|| (0..2000).take_while(|_| !done.load(Ordering::Relaxed)).try_for_each(append));
        let refusal = driver.snapshot("copy", &large);
        done.store(true, Ordering::Relaxed);
        (refusal, writer.join())
    });

    refusal.assert_fails(Code::ResourceExhausted, "space");
    written.expect("the writer does not panic")?;
    assert_eq!(driver.pool_entries("tmp")?, [""; 0]);
    write_payload(&target, "still writable")?;
    write_payload(&neighbour, "still writable")
}

#[test]
fn a_restore_must_ask_for_the_filesystem_that_the_image_holds() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let unnamed = NewVolume::new("source", Kind::Directory).parameter("type", "image").size(320 * MIB);
        let source = driver.create_with(unnamed)?;
        write_payload(&driver.mount(&source)?, "source")?;
        let snapshot = driver.snapshot("copy", &source)?;

        restore(&driver, "restored", Kind::Xfs, &snapshot).assert_fails(Code::InvalidArgument, "with ext4");

        let restored =
            driver.create_with(NewVolume::new("restored", Kind::Ext4).size(320 * MIB).restoring(&snapshot))?;
        expect_payload(&driver.mount(&restored)?, "source")
    })
}

#[test]
fn a_clone_of_an_image_that_was_never_staged_keeps_its_owner() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create_with(NewVolume::new("source", Kind::Ext4).parameter("uid", "999"))?;
        let clone = driver.create_with(NewVolume::new("clone", Kind::Ext4).cloning(&source))?;
        assert_eq!(fs::metadata(driver.mount(&clone)?)?.uid(), 999);
        Ok(())
    })
}
