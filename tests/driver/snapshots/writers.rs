//! A snapshot of a volume that is being written shows one instant, or is refused.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::restore;
use crate::harness::proto::Snapshot;
use crate::harness::*;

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
test_each_kind!(a_snapshot_under_a_writer_shows_one_instant: Reserved, Ext4, Xfs, Btrfs, Block);

fn a_snapshot_that_is_prepared_before_the_freeze_shows_one_instant(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().pool(sandbox.disk("disk", "xfs", GIB)?.path()).start()?;
    under_a_writer(&driver, kind, |source| {
        for name in ["first", "second", "third"] {
            expect_consistent(&driver, kind, &driver.snapshot(name, source)?)?;
        }
        Ok(())
    })
}
test_each_kind!(a_snapshot_that_is_prepared_before_the_freeze_shows_one_instant: Reserved, Ext4, Xfs, Btrfs);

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
