//! Measures a writer's longest pause during a snapshot on an ext4 pool, for little data and for much. It needs
//! device-mapper. As root, on a kernel that has it: `cargo bench --bench pause`. In the guest, on one line:
//!
//! ```text
//! cargo bench --bench pause --profile dev
//!     --config "target.'cfg(all())'.runner = ['tests/lab/guest', '--program', 'target/debug/stowage']"
//! ```

#[path = "../tests/driver/harness/mod.rs"]
mod harness;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use harness::*;

const DATA_MIB: [i64; 2] = [64, 2048];
const ROUNDS: usize = 3;

/// The guest has one processor, and the driver needs some of it.
const REST: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    sandbox(|sandbox| {
        let filesystem = cmd!("findmnt", "--noheadings", "--output=FSTYPE", "--target", sandbox.root())?;
        ensure!(filesystem == "ext4", "the pool would be on {filesystem}; set TMPDIR to a folder on ext4");
        let driver = sandbox.driver().start()?;
        let mut volumes = Vec::new();
        for mib in DATA_MIB {
            let size = (mib + mib / 8 + 32) * MIB;
            let volume = driver.create_with(NewVolume::by_default(&format!("data-{mib}")).size(size))?;
            let target = driver.mount(&volume)?;
            ensure!(
                mounts_at(&target)?[0].device_name()?.starts_with("dm-"),
                "there is no device-mapper; run this in the guest"
            );
            volumes.push((mib, volume, fill(&target, mib)?, Vec::new()));
        }

        println!("    data  snapshot   writes  longest write  the same with no snapshot");
        for _ in 0..ROUNDS {
            for (mib, volume, file, pauses) in &mut volumes {
                let start = Instant::now();
                let idle = longest(&write_until(file, || start.elapsed().as_secs() >= 2)?);
                let start = Instant::now();
                let (writes, snapshot) = thread::scope(|scope| {
                    let call = scope.spawn(|| take_snapshot(&driver, volume));
                    anyhow::Ok((
                        write_until(file, || call.is_finished())?,
                        call.join().expect("a call does not panic")?,
                    ))
                })?;
                let (took, count, pause) = (start.elapsed(), writes.len(), longest(&writes));
                println!("{mib:4} MiB {took:>9.1?} {count:8} {pause:>14.0?} {idle:>26.0?}");
                pauses.push(pause);
                driver.delete_snapshot(&snapshot)?;
                wait_until("the snapshot's space is free", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
            }
        }

        let mut medians = Vec::new();
        for (_, volume, file, mut pauses) in volumes {
            pauses.sort();
            medians.push(pauses[ROUNDS / 2]);
            drop(file);
            driver.unmount(&volume)?;
        }
        let ratio = medians[1].div_duration_f64(medians[0]);
        println!("medians of the longest writes: {medians:.0?}, a ratio of {ratio:.2}");
        Ok(())
    })
}

/// A call that runs out of time is repeated, which joins the copy.
fn take_snapshot(driver: &Client, volume: &Volume) -> Reply<proto::Snapshot> {
    loop {
        match driver.snapshot("snapshot", volume) {
            Err(status) if matches!(status.code(), Code::Cancelled | Code::DeadlineExceeded | Code::Aborted) => {}
            Ok(snapshot) if !snapshot.ready_to_use => {}
            other => return other,
        }
    }
}

fn fill(target: &Path, mib: i64) -> Result<File> {
    let (mut file, piece) = (File::create(target.join("data"))?, vec![1; MIB as usize]);
    (0..mib).try_for_each(|_| file.write_all(&piece))?;
    file.sync_all()?;
    Ok(file)
}

/// Writes and syncs one block after another, as a database does with its log, and returns how long each took.
fn write_until(file: &File, is_over: impl Fn() -> bool) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for block in (0..4096).cycle().take_while(|_| !is_over()) {
        let start = Instant::now();
        file.write_all_at(&[2; 4096], block * 4096)?;
        file.sync_data()?;
        times.push(start.elapsed());
        thread::sleep(REST);
    }
    Ok(times)
}

fn longest(times: &[Duration]) -> Duration {
    times.iter().max().copied().unwrap_or_default()
}
