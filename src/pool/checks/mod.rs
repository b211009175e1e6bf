//! Whether the pool is there, has room, and holds sound volumes.

mod examiner;
mod mounts;
mod probes;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

pub use examiner::Examiner;
use probes::Chown;
pub use probes::Ownership;

use super::account::Room;
use super::open::{NEARLY_FULL, RESCUED};
use super::stats::{EntryStats, PoolStats};
use super::{EntryKind, Pool};
use crate::doctor::{self, Check, Finding, MOUNTS_NOTHING, Timeout, TimeoutError, bytes, skip_all};
use crate::host::container::Container;
use crate::host::mount::Mount;
use crate::host::space::{Space, Usage};
use crate::host::tree::Method;
use crate::host::{self, Context, privileges};
use crate::volume::{Error, Result, VolumeType};

const MOUNTED: Check = Check("pool.mounted");
const LASTS: Check = Check("pool.lasts");
const SPACE: Check = Check("pool.space");
const INODES: Check = Check("pool.inodes");
const WRITABLE: Check = Check("pool.writable");
const OWNERS: Check = Check("pool.owners");
const REFLINKS: Check = Check("pool.reflinks");
const OVERCOMMIT: Check = Check("pool.overcommit");
const HEADROOM: Check = Check("pool.headroom");
const DAMAGE: Check = Check("pool.damage");
const CONFLICTS: Check = Check("pool.conflicts");
const STORE: Check = Check("pool.store");
const FROZEN: Check = Check("pool.frozen");

const CHECK_THE_DISK: &str = "check the pool's disk or file server, and mount it anew";

/// Each pool has its own, so that one that hangs does not make the others look hung.
pub struct Timeouts {
    opening: Timeout,
    writing: Timeout,
    reading: Timeout,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { opening: Timeout::of_seconds(5), writing: Timeout::of_seconds(10), reading: Timeout::of_seconds(20) }
    }
}

#[derive(Clone)]
pub struct Use {
    pub timeouts: Arc<Timeouts>,
    pub may_be_served: bool,
    /// To a process that cannot see the node's mounts, every loop device looks unused.
    pub mounts_in_sight: bool,
}

/// `open` gives `None` if there is no pool at `path` yet.
pub async fn check(
    path: PathBuf,
    open: impl FnOnce() -> Result<Option<Pool>> + Send + 'static,
    container: Option<Container>,
    pool_use: Use,
) -> Vec<Finding> {
    let folder = path.clone();
    let opening = pool_use.timeouts.opening.run(move || {
        let pool = open()?;
        // Before there is a pool, the filesystem that would get it is worth a look.
        let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
        let open = File::open(existing).doing(|| format!("open {existing:?}"))?;
        let lasting = lasts(&folder, &Mount::holding(open.as_fd())?, container.as_ref())?;
        let space = pool.as_ref().map_or_else(|| Ok(Space::at(existing)?), |pool| pool.as_it_is()?.space())?;
        Ok((pool, space, lasting))
    });
    let (pool, space, lasting) = match opening.await {
        Ok(found) => found,
        Err(error) => return vec![unusable(&path, error).about(path.display())],
    };
    let mounted = match pool {
        Some(_) => MOUNTED.ok(format!("{path:?} holds a pool, and answers")),
        None => MOUNTED.warning(
            format!("{path:?} holds no pool: none has been made yet, or its disk is not mounted"),
            "mount its disk, name another folder with --pool, or have `stowage serve` make the pool",
        ),
    };
    let mut findings = vec![mounted.about(path.display()), lasting, free_bytes(space.bytes), free_inodes(space.inodes)];
    if let Some(pool) = pool {
        let (written, read) =
            tokio::join!(write(pool.clone(), &pool_use.timeouts), read(pool, space.bytes.available, pool_use.clone()));
        findings.extend(written.into_iter().chain(read));
    }
    findings
}

fn unusable(path: &Path, error: TimeoutError) -> Finding {
    match error {
        TimeoutError::Late(_) => MOUNTED.failure(format!("the pool {path:?} does not answer"), CHECK_THE_DISK),
        TimeoutError::Failed(Error::Host(cause)) if lacks_rights(&cause) => MOUNTED.cannot_tell(cause),
        TimeoutError::Failed(error @ Error::NoPool { .. }) => MOUNTED.skipped(error.to_string()),
        TimeoutError::Failed(error) => MOUNTED.failed_with(error, CHECK_THE_DISK),
    }
}

fn lasts(path: &Path, holder: &Mount, container: Option<&Container>) -> Result<Finding> {
    if let Some(container) = container
        && let Some(place) = container.ephemeral_storage(path)?
    {
        let problem = format!("the pool lies {place}, so its volumes would be lost");
        return Ok(LASTS.failure(problem, container.how_to_keep(path)));
    }
    if holder.is_in_memory() {
        let problem = "the pool lies in memory, so a reboot loses its volumes";
        return Ok(LASTS.warning(problem, "give --pool a folder on a disk"));
    }
    Ok(LASTS.ok(format!("it lies on {}, mounted at {:?}", holder.filesystem, holder.point)))
}

fn free_bytes(usage: Usage) -> Finding {
    let message = format!("{} of {} is free", bytes(usage.available), bytes(usage.total));
    let fix = "grow the pool's disk, or delete volumes and snapshots; `stowage volume list` shows what each uses";
    judge(SPACE, usage, 1 << 30, message, fix)
}

fn free_inodes(usage: Usage) -> Finding {
    let message = format!("{} of {} inodes are free", usage.available, usage.total);
    judge(INODES, usage, 100_000, message, "grow the pool's disk, or delete files; `du --inodes` finds the most")
}

/// Under a tenth is low. Under a hundredth is as good as none, unless that is still `plenty`.
fn judge(check: Check, Usage { total, available, .. }: Usage, plenty: u64, message: String, fix: &str) -> Finding {
    if total == 0 {
        check.skipped("the pool's filesystem reports no limit")
    } else if available <= (total / 100).min(plenty) {
        check.failure(format!("only {message}"), fix)
    } else if available < total / 10 {
        check.warning(format!("only {message}"), fix)
    } else {
        check.ok(message)
    }
}

async fn write(pool: Pool, timeouts: &Timeouts) -> Vec<Finding> {
    if pool.stores.of(VolumeType::Image).is_none() {
        return Vec::new();
    }
    let (method, chown) = match timeouts.writing.run(move || Ok((pool.try_copy()?, pool.try_chown()))).await {
        Ok(found) => found,
        Err(error) => {
            let writable = match error {
                TimeoutError::Failed(Error::Host(cause)) if lacks_rights(&cause) => WRITABLE.cannot_tell(cause),
                error => WRITABLE.failed_with(error, CHECK_THE_DISK),
            };
            return [vec![writable], skip_all(&[OWNERS, REFLINKS], "no file can be written")].concat();
        }
    };
    let reflinks = match method {
        Method::Reflink => REFLINKS.ok("copies of directories and sparse images share their source's blocks"),
        Method::Bytes => {
            REFLINKS.ok("the pool's filesystem has no reflinks, so every copy takes the space of its data")
        }
    };
    vec![WRITABLE.ok("a file can be written"), chown.map_or_else(|error| OWNERS.cannot_tell(error), owners), reflinks]
}

/// Whether the error comes from doctor's own lack of privileges, and not from the pool.
fn lacks_rights(cause: &host::Error) -> bool {
    cause.errno() == Some(Errno::ACCESS) && !privileges::missing().is_empty()
}

fn owners(chown: Chown) -> Finding {
    match chown {
        Chown::Works => OWNERS.ok("files can be given to any user"),
        Chown::Refused { .. } if !privileges::missing().is_empty() => OWNERS.skipped("only root can change an owner"),
        Chown::Refused { root_becomes } => OWNERS.warning(
            format!(
                "the pool's server squashes root to user {root_becomes}, so uid, gid and fsGroup cannot be applied, and \
                 a directory with other users' files cannot be copied"
            ),
            "export it with no_root_squash, and without all_squash",
        ),
        Chown::Ignored { owner } => OWNERS.warning(
            format!("the pool's filesystem gives every file to user {owner}, so uid, gid and fsGroup cannot be applied"),
            "on SMB, mount the share with the uid, gid, file_mode and dir_mode that workloads need",
        ),
    }
}

async fn read(pool: Pool, free: u64, pool_use: Use) -> Vec<Finding> {
    let timeouts = pool_use.timeouts.clone();
    let reading = timeouts.reading.run(move || {
        let contents =
            contents(&pool, free).unwrap_or_else(|error| [OVERCOMMIT, DAMAGE].map(|it| it.cannot_tell(&error)).into());
        let frozen = FROZEN.or_cannot_tell(frozen(&pool, pool_use.may_be_served));
        let errors = mounts::ERRORS.or_cannot_tell(mounts::errors(&pool));
        let leaks = match pool_use.mounts_in_sight {
            true => mounts::leaks(&pool),
            false => skip_all(&[mounts::POOL_MOUNTS, mounts::LOOP_DEVICES], MOUNTS_NOTHING),
        };
        let conflicts = CONFLICTS.or_cannot_tell(conflicts(&pool));
        let rescued = vec![doctor::rescued(&pool.path().join(RESCUED))];
        let of_stores = pool
            .stores
            .all()
            .flat_map(|store| STORE.or_cannot_tell(pool.as_it_is().and_then(|root| store.examine(&root))));
        Ok([contents, of_stores.collect(), errors, frozen, conflicts, rescued, leaks].concat())
    });
    reading.await.unwrap_or_else(|error| {
        let others = [OVERCOMMIT, mounts::ERRORS, FROZEN, doctor::RESCUED, mounts::POOL_MOUNTS, mounts::LOOP_DEVICES];
        [vec![DAMAGE.cannot_tell(error)], skip_all(&others, "the pool's volumes cannot be read")].concat()
    })
}

fn conflicts(pool: &Pool) -> Result<Vec<Finding>> {
    let Some(conflicts) = pool.scope().conflicts(&pool.as_it_is()?.folder)? else { return Ok(Vec::new()) };
    let findings = conflicts.into_iter().map(|error| CONFLICTS.failed_with(error, CHECK_THE_DISK));
    Ok(CONFLICTS.ok_unless(findings, "no other machine has this node's id, or a volume that this one must have alone"))
}

fn contents(pool: &Pool, free: u64) -> Result<Vec<Finding>> {
    let root = pool.as_it_is()?;
    let (volumes, snapshots) = (root.stats(EntryKind::Volumes)?, root.stats(EntryKind::Snapshots)?);
    let (overcommit, sound) = (overcommit(&volumes, free), volumes.sound.len() + snapshots.sound.len());
    let damage = volumes.failures.into_iter().chain(snapshots.failures).map(|error| match &error {
        Error::Damaged { id, .. } => Ok(DAMAGE.failed_with(&error, "restore it from a backup, or delete it").about(id)),
        _ => Err(error),
    });
    let summary = format!("volumes and snapshots with their record and their data: {sound}");
    Ok([vec![overcommit, headroom(root.room()?)], DAMAGE.ok_unless(damage.collect::<Result<Vec<_>>>()?, summary)]
        .concat())
}

fn headroom(room: Room) -> Finding {
    let message = format!("{} can be granted, leaving {} of headroom", bytes(room.grantable().0), bytes(room.headroom));
    if room.grantable().0 > 0 {
        return HEADROOM.ok(message);
    }
    let otherwise = if room.free < NEARLY_FULL.0 { "delete volumes and snapshots" } else { "lower --headroom" };
    HEADROOM.warning(
        format!("{message}, so reservations and copies are refused"),
        format!("grow the pool's disk, or {otherwise}"),
    )
}

fn overcommit(volumes: &PoolStats, free: u64) -> Finding {
    let holes = |volume: &EntryStats| Some(volume.size.0.saturating_sub(volume.used?.0));
    let unwritten = volumes.sound.iter().filter_map(holes).fold(0, u64::saturating_add);
    let message = format!("sparse images can take {} more, and {} is free", bytes(unwritten), bytes(free));
    if unwritten <= free {
        return OVERCOMMIT.ok(message);
    }
    let fix = "grow the pool's disk before it fills, and do not give new volumes preallocate=false";
    OVERCOMMIT.warning(format!("{message}, so writes may fail in volumes that seem to have room"), fix)
}

/// A running copy and a killed one look alike on disk, but a starting driver thaws what a killed copy left.
fn frozen(pool: &Pool, may_be_served: bool) -> Result<Vec<Finding>> {
    let may_be_copying = may_be_served || matches!(pool.ownership()?, Some(Ownership::Shared));
    let findings = pool.frozen()?.into_iter().map(|(id, time)| {
        let problem = format!("{id} was frozen for a copy {} s ago, and its writers still wait", time.as_secs());
        let finding = match may_be_copying {
            true => FROZEN.warning(problem, "wait for the snapshot or clone; if none runs, restart its node's driver"),
            false => FROZEN.failure(problem, "start the driver, which thaws it, or run `fsfreeze -u` on its mount"),
        };
        finding.about(id)
    });
    Ok(FROZEN.ok_unless(findings, "no image is frozen"))
}
