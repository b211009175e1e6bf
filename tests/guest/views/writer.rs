//! A workload whose data proves whether a copy of it shows one instant.
//!
//! The data is a run of pieces that each begin with a counter. A round raises the counters in order and syncs after
//! each, so at any one instant they fall by at most 1 from the first to the last, and never rise.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::harness::*;

const PIECES: u8 = 4;
const PIECE_BYTES: usize = 4 << 20;

/// The guest has one processor, and the driver needs some of it.
const REST: Duration = Duration::from_millis(25);

fn location(target: &Path) -> PathBuf {
    if target.is_dir() { target.join("data") } else { target.to_owned() }
}

fn open(target: &Path) -> Result<File> {
    Ok(File::options().write(true).create(target.is_dir()).truncate(false).open(location(target))?)
}

fn offset(piece: u8) -> u64 {
    u64::from(piece) * PIECE_BYTES as u64
}

fn content(piece: u8, counter: u64) -> Vec<u8> {
    let mut content = vec![piece + 1; PIECE_BYTES];
    content[..8].copy_from_slice(&counter.to_le_bytes());
    content
}

/// Writes the data with all counters at 0.
pub fn fill(target: &Path) -> Result<()> {
    let file = open(target)?;
    (0..PIECES).try_for_each(|piece| file.write_all_at(&content(piece, 0), offset(piece)))?;
    Ok(file.sync_all()?)
}

/// The last complete round in the data. Fails unless the data is whole and of one instant.
pub fn round_in(target: &Path) -> Result<u64> {
    let (file, mut found, mut counters) = (File::open(location(target))?, vec![0; PIECE_BYTES], [0; PIECES as usize]);
    for (piece, counter) in (0..).zip(&mut counters) {
        file.read_exact_at(&mut found, offset(piece))?;
        *counter = u64::from_le_bytes(found[..8].try_into()?);
        ensure!(found == content(piece, *counter), "piece {piece} of {target:?} is damaged");
    }
    let [first, .., last] = counters;
    ensure!(counters.is_sorted_by(|a, b| a >= b) && first - last <= 1, "{target:?} is torn: {counters:?}");
    Ok(last)
}

#[derive(Default)]
struct State {
    round: AtomicU64,
    should_stop: AtomicBool,
}

pub struct Writer {
    state: Arc<State>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Writer {
    /// Carries on from the data that is there, and returns after its first round.
    pub fn start(target: &Path) -> Result<Self> {
        let (file, state) = (open(target)?, Arc::new(State::default()));
        state.round.store(round_in(target)?, SeqCst);
        let shared = state.clone();
        let thread = thread::spawn(move || {
            while !shared.should_stop.load(SeqCst) {
                let round = shared.round.load(SeqCst) + 1;
                for piece in 0..PIECES {
                    file.write_all_at(&round.to_le_bytes(), offset(piece))?;
                    file.sync_data()?;
                    thread::sleep(REST);
                }
                shared.round.store(round, SeqCst);
            }
            Ok(())
        });
        let writer = Self { state, thread: Some(thread) };
        writer.expect_progress()?;
        Ok(writer)
    }

    /// The last round that is known to be on the disk.
    pub fn round(&self) -> u64 {
        self.state.round.load(SeqCst)
    }

    /// Waits for a whole round that has not begun yet.
    pub fn expect_progress(&self) -> Result<()> {
        let wanted = self.round() + 2;
        wait_until("the writer goes on", || {
            ensure!(self.thread.as_ref().is_some_and(|thread| !thread.is_finished()), "the writer met an error");
            Ok(self.round() >= wanted)
        })
    }

    /// Returns the last round, and fails if any write did.
    pub fn stop(mut self) -> Result<u64> {
        self.state.should_stop.store(true, SeqCst);
        self.thread.take().map_or(Ok(()), |thread| thread.join().expect("the writer does not panic"))?;
        Ok(self.round())
    }
}

impl Drop for Writer {
    /// It does not wait, since a test that fails may have left the volume suspended.
    fn drop(&mut self) {
        self.state.should_stop.store(true, SeqCst);
    }
}
