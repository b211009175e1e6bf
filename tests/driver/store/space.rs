//! The room that a copy takes in the pool.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::harness::*;
use crate::snapshots::restore;

fn copies_share_blocks_on_a_pool_with_reflinks_unless_they_are_reserved(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "xfs", 400 * MIB)?;
    let free = || rustix::fs::statvfs(disk.path()).map(|pool| pool.f_bfree * pool.f_frsize);
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    fs::write(if kind.has_files() { target.join("bulk") } else { target.clone() }, vec![1; 16 << 20])?;
    write_payload(&target, "before")?;
    cmd!("sync", "--file-system", target, disk.path())?;
    let free_before = free()?;

    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;

    let taken = free_before.saturating_sub(free()?);
    // The snapshot of a reserved image takes the room of its data, and the restored one that of its size.
    assert!(if kind.is_reserved() { taken >= (16 + 32) << 20 } else { taken < 8 << 20 }, "{taken}");
    write_payload(&target, "after")?;
    expect_payload(&driver.mount(&restored)?, "before")
}
test_each_store!(copies_share_blocks_on_a_pool_with_reflinks_unless_they_are_reserved);

test_each_store!(a_copy_that_does_not_fit_harms_no_running_volume if files);
fn a_copy_that_does_not_fit_harms_no_running_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 200 * MIB)?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
    let (_, neighbour) = driver.mounted("neighbour", Kind::Ext4)?;
    let large = driver.create_with(NewVolume::new("large", kind).size(150 * MIB))?;
    let target = driver.mount(&large)?;
    fs::write(target.join("bulk"), vec![7; 100 << 20])?;
    let (log, done) = (File::create(neighbour.join("log"))?, AtomicBool::new(false));

    // Each block is new to the sparse image, so a pool that is full for an instant fails the write.
    let append = |block: u64| log.write_all_at(&[1; 4096], block * 4096).and_then(|()| log.sync_all());
    let (refusal, written) = thread::scope(|scope| {
        let writer = scope.spawn(|| (0..2000).take_while(|_| !done.load(Ordering::Relaxed)).try_for_each(append));
        let refusal = driver.snapshot("copy", &large);
        done.store(true, Ordering::Relaxed);
        (refusal, writer.join())
    });

    refusal.assert_fails(Code::ResourceExhausted, "free");
    written.expect("the writer does not panic")?;
    assert_eq!(driver.pool_entries("tmp")?, [""; 0]);
    write_payload(&target, "still writable")?;
    write_payload(&neighbour, "still writable")
}
