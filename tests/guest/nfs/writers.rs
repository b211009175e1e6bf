//! Workloads on several nodes that append to one file under a lock.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::harness::*;

const LOG: &str = "log";
const LINE_BYTES: u64 = 16;

/// A line holds its own number, so two writers at once or a lost line would show.
fn line(number: u64, node: usize) -> String {
    format!("{number:013} {node}\n")
}

pub struct Writer {
    /// The numbers of the lines that fsync has confirmed.
    confirmed: Arc<Mutex<Vec<u64>>>,
    is_done: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

impl Writer {
    pub fn start_all(targets: &[PathBuf]) -> Result<Vec<Self>> {
        targets.iter().enumerate().map(|(node, target)| Self::start(node, target)).collect()
    }

    fn start(node: usize, target: &Path) -> Result<Self> {
        // With pages in the cache, the start of a driver would wait for them as it closed its copy of the descriptor.
        let direct = rustix::fs::OFlags::DIRECT.bits().cast_signed();
        let file =
            File::options().write(true).create(true).truncate(false).custom_flags(direct).open(target.join(LOG))?;
        let (confirmed, is_done) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicBool::new(false)));
        let (notes, end) = (confirmed.clone(), is_done.clone());
        let thread = thread::spawn(move || {
            while !end.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(fastrand::u64(100..300)));
                // A client that waits for a lock asks again after ever longer pauses.
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) => continue,
                    other => other.context("lock")?,
                }
                let number = file.metadata()?.len() / LINE_BYTES;
                file.write_all_at(line(number, node).as_bytes(), number * LINE_BYTES).context("write")?;
                file.sync_all().context("fsync")?;
                notes.lock().expect("no panic").push(number);
                file.unlock()?;
            }
            Ok(())
        });
        Ok(Self { confirmed, is_done, thread })
    }

    fn count(&self) -> usize {
        self.confirmed.lock().expect("no panic").len()
    }

    /// Waits until each has had a line confirmed that it began after this call.
    pub fn expect_progress(all: &[Self]) -> Result<()> {
        let before: Vec<_> = all.iter().map(Self::count).collect();
        wait_until("each writer goes on", || {
            Ok(all
                .iter()
                .zip(&before)
                .all(|(writer, before)| writer.count() > before + 1 || writer.thread.is_finished()))
        })
    }

    /// Fails if a writer has had an error, unless its node was `lost`, or if the log lacks a line that was confirmed.
    pub fn finish(all: Vec<Self>, lost: Option<usize>, target: &Path) -> Result<()> {
        all.iter().for_each(|writer| writer.is_done.store(true, Ordering::Relaxed));
        wait_until("the writers end", || Ok(all.iter().all(|writer| writer.thread.is_finished())))?;
        let log = fs::read_to_string(target.join(LOG))?;
        let lines: Vec<_> = log.split_inclusive('\n').collect();
        for (node, Self { confirmed, thread, .. }) in all.into_iter().enumerate() {
            let outcome = thread.join().expect("no panic");
            ensure!(outcome.is_ok() || lost == Some(node), "writer {node} failed: {outcome:?}");
            for &number in confirmed.lock().expect("no panic").iter() {
                assert_eq!(lines.get(number as usize).copied(), Some(line(number, node).as_str()));
            }
        }
        Ok(())
    }
}

/// A file whose first half lies in a client's cache, with no server's word for it yet.
pub struct Unflushed(Child);

impl Unflushed {
    fn half() -> Vec<u8> {
        (0..1 << 20).map(|offset: u32| (offset % 251) as u8).collect()
    }

    pub fn begin(target: &Path) -> Result<Self> {
        let mut dd = Command::new("dd");
        dd.args(["bs=64k", "conv=fsync", "of=unflushed"])
            .current_dir(target)
            .stdin(Stdio::piped())
            .stderr(Stdio::null());
        let mut this = Self(dd.spawn()?);
        this.write_half().map(|()| this)
    }

    fn write_half(&mut self) -> Result<()> {
        Ok(self.0.stdin.as_mut().context("no pipe")?.write_all(&Self::half())?)
    }

    pub fn expect_whole(mut self, on_another_node: &Path) -> Result<()> {
        self.write_half()?;
        ensure!(self.0.wait()?.success(), "a write or the fsync failed");
        ensure!(fs::read(on_another_node.join("unflushed"))? == Self::half().repeat(2), "the file differs");
        Ok(())
    }
}

/// A lock that one node keeps for a long time.
pub struct HeldLock(File);

impl HeldLock {
    pub fn take(target: &Path) -> Result<Self> {
        let file = File::create(target.join("held"))?;
        file.try_lock()?;
        Ok(Self(file))
    }

    /// Linux fails a write under a lock that was lost.
    pub fn expect_kept(self, on_another_node: &Path) -> Result<()> {
        self.0.write_all_at(b"mine", 0).and_then(|()| self.0.sync_all()).context("the lock was lost")?;
        let rival = File::options().write(true).open(on_another_node.join("held"))?;
        ensure!(matches!(rival.try_lock(), Err(TryLockError::WouldBlock)), "another node has the lock too");
        Ok(())
    }
}
