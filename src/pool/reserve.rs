//! Bytes and inodes that a pool holds back, so that it can still lock, mount and delete once workloads have filled it.
//!
//! The reserve is a folder of equal files. They are given up one at a time, since a workload that is still writing
//! takes whatever comes free.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::host::space::Space;
use crate::host::{self, Context, files};
use crate::volume::{Error, Result};

pub const RESERVE: &str = ".reserve";

const PIECES: u64 = 32;

/// The reserve is a hundredth of the filesystem, or this much if that is less.
const MAX_BYTES: u64 = 16 << 20;

/// The size of a piece where it has to be written out, for want of `fallocate`.
const MAX_WRITTEN_BYTES: u64 = 64 << 10;

/// Xfs frees a removed file in the background.
const FREEING_TIME: Duration = Duration::from_millis(100);

/// Runs `write`, and repeats it with one more piece of the reserve given up for as long as it fails for lack of space.
pub fn spend_if_full<T>(pool: &File, mut write: impl FnMut() -> Result<T>) -> Result<T> {
    let folder = files::path_through(pool).join(RESERVE);
    let is_full = |outcome: &Result<T>| outcome.as_ref().is_err_and(is_lack_of_space);
    let mut outcome = write();
    for _ in 0..PIECES {
        if !is_full(&outcome) || !pieces(&folder).iter().any(|name| give_up(&folder, name)) {
            break;
        }
        host::wait_until(FREEING_TIME, || {
            outcome = write();
            Ok(!is_full(&outcome))
        })?;
    }
    outcome
}

pub fn is_lack_of_space(error: &Error) -> bool {
    matches!(error, Error::Host(cause) if matches!(cause.errno(), Some(Errno::NOSPC | Errno::DQUOT)))
}

/// Makes room for writes that cannot be repeated, such as those of a filesystem in an image. The other half stays for
/// [`spend_if_full`].
pub(super) fn spend_half(pool: &Path) {
    let folder = pool.join(RESERVE);
    let spent = pieces(&folder).iter().skip(PIECES as usize / 2).filter(|name| give_up(&folder, name)).count();
    if spent > 0 {
        // Xfs and btrfs free a file's blocks in the background.
        let _ = File::open(pool).map(files::sync_filesystem);
    }
}

/// Makes the missing pieces. Half are made as soon as there is any room, before a workload takes it, and the rest once
/// there is plenty. A pool works without them, so a failure is only logged.
pub(super) fn refill(pool: &File) {
    let pool = files::path_through(pool);
    let folder = pool.join(RESERVE);
    let present = pieces(&folder);
    let missing: Vec<_> = (0..PIECES).map(|index| index.to_string()).filter(|name| !present.contains(name)).collect();
    let fill = || -> host::Result<()> {
        let Space { bytes, inodes } = Space::at(&pool)?;
        let size = (bytes.total / 100).min(MAX_BYTES);
        let is_tight = bytes.available < 4 * size || inodes.total > 0 && inodes.available < 4 * PIECES;
        let wanted = if is_tight { PIECES / 2 } else { PIECES } as usize;
        files::make_private_folder(&folder)?;
        for piece in missing.iter().take(wanted.saturating_sub(present.len())).map(|name| folder.join(name)) {
            make(&piece, size / PIECES / 4096 * 4096).doing(|| format!("create {piece:?}"))?;
        }
        Ok(())
    };
    if !missing.is_empty()
        && let Err(error) = fill()
    {
        tracing::debug!(%error, "cannot refill the pool's reserve");
    }
}

/// What a [`refill`] will take from a filesystem of this size.
pub(super) fn missing_bytes(pool: &Path, total: u64) -> u64 {
    (total / 100).min(MAX_BYTES) / PIECES * PIECES.saturating_sub(pieces(&pool.join(RESERVE)).len() as u64)
}

fn make(piece: &Path, bytes: u64) -> io::Result<()> {
    let mut file = match File::create_new(piece) {
        // Another call or node is refilling too.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        other => other?,
    };
    if rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes).is_ok() {
        return Ok(());
    }
    // A filesystem that compresses would store zeros in no space.
    let mut noise = vec![0; bytes.min(MAX_WRITTEN_BYTES) as usize];
    fastrand::fill(&mut noise);
    file.write_all(&noise).inspect_err(|_| drop(fs::remove_file(piece)))
}

fn pieces(folder: &Path) -> Vec<String> {
    let mut names = files::names_in(folder).unwrap_or_default();
    names.retain(|name| name.parse().is_ok_and(|index: u64| index < PIECES));
    names
}

fn give_up(folder: &Path, piece: &str) -> bool {
    fs::remove_file(folder.join(piece)).is_ok()
}
