//! The node that a volume leaves. `outgoing/<move id>` in its default pool is the move's note. `outgoing/<key>`, in the
//! pool that has the entry, is a symlink whose text is that id.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::header::Header;
use super::{MoveError, on_own_thread, read_note, remove_if_any};
use crate::host::lock::Sharing;
use crate::host::{Context, files};
use crate::pool::catalog::PoolRef;
use crate::pool::sync::Wire;
use crate::pool::{EntryKind, Key, OpenPool, Pools, reserve};
use crate::volume::{Error, ErrorKind, Move, MoveId, MoveStatus, MovedItem, Phase, Result};

const OUTGOING: &str = "outgoing";
/// How long the reason for an undone move is kept.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// A sync on a busy disk can take many seconds.
const LINK_TIMEOUT: Duration = Duration::from_secs(60);

/// Comes before the parcels of a pass.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub is_final: bool,
    pub is_in_use: bool,
}

impl Pools {
    /// Runs `work` after all earlier changes to the notes, with the default pool open.
    async fn change_notes<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &OpenPool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pools = self.clone();
        self.home.change(OUTGOING.into(), move |home| work(&pools, home)).await
    }

    /// Each item's key, and the pool that it leaves.
    fn sources(&self, it: &Move) -> Result<Vec<(Key, OpenPool<'_>)>> {
        let keyed = it.items.iter().filter_map(|item| Some((Key::in_id(&item.id)?, item)));
        keyed.map(|(key, item)| Ok((key, self.named(&item.pool)?.root()?))).collect()
    }

    /// A repeat changes only the rate.
    pub async fn begin_move(&self, it: Move) -> Result<()> {
        self.change_notes(move |pools, home| {
            if let Some(running) = home.outgoing(&it.id)? {
                if running.rate != it.rate && running.phase == Phase::Copying {
                    home.write_note(&home.outgoing_path(&it.id), &Move { rate: it.rate, ..running })?;
                    home.pool.passes.cancel(&it.id);
                }
                return Ok(());
            }
            let sources = pools.sources(&it)?;
            // An earlier move has ended since this one was planned, and no workload must be stopped for nothing.
            if !sources
                .iter()
                .try_fold(false, |is_any, (key, root)| root.holds(key).map(|is_here| is_any || is_here))?
            {
                return Ok(());
            }
            for (key, root) in &sources {
                match root.move_of(key)? {
                    Some(earlier) if earlier.phase == Phase::Undone => pools.remove_outgoing(home, &earlier)?,
                    Some(other) => {
                        return Err(MoveError::Moving { id: root.pool.id(key), to: other.destination() }.into());
                    }
                    None => {}
                }
                // The node's other moves wait meanwhile. A link that lands late means nothing without the note.
                let (pool, key, id) = (root.pool.clone(), key.clone(), it.id.clone());
                let linked = root.pool.read_watchdog.run(LINK_TIMEOUT, move || pool.root()?.link_to_move(&key, &id))?;
                linked.ok_or_else(|| root.pool.hung())??;
            }
            let (phase, since) = (Phase::Copying, SystemTime::now());
            home.write_note(&home.outgoing_path(&it.id), &Move { phase, since, reason: None, ..it })
        })
        .await
    }

    pub async fn outgoing_moves(&self) -> Result<Vec<MoveStatus>> {
        self.change_notes(|pools, root| {
            let (old, kept): (Vec<_>, _) = root.all_outgoing()?.into_iter().partition(is_old);
            old.iter().try_for_each(|it| pools.remove_outgoing(root, it))?;
            Ok(kept.into_iter().map(|it| root.status_of(it)).collect())
        })
        .await
    }

    /// Changes the phase only if it is `from`, and returns the move as it then is. Sealing fails while a volume is in use.
    pub async fn advance_move(
        &self,
        id: MoveId,
        from: Phase,
        to: Phase,
        reason: Option<String>,
    ) -> Result<Option<Move>> {
        let wanted = id.clone();
        let found = self.home.read(move |root| root.outgoing(&wanted)).await?;
        let Some(it) = found.as_ref().filter(|it| it.phase == from && from != to) else { return Ok(found) };
        let to_seal: Vec<_> = keys_of(it).filter(|key| to == Phase::Sealed && key.kind == EntryKind::Volumes).collect();
        // A snapshot that is being taken must be there when the last pass looks for it.
        let not_read = |key| self.home.try_lock_for_reading(key).ok_or_else(|| Error::Busy(self.home.id(key)));
        let guards = to_seal.iter().map(not_read).collect::<Result<Vec<_>>>()?;
        let it = it.clone();
        self.change_notes(move |pools, root| {
            let _guards = guards;
            // A move is undone even if a pool of it has gone.
            let sources = if to_seal.is_empty() { Vec::new() } else { pools.sources(&it)? };
            let volumes = sources.iter().filter(|(key, _)| to_seal.contains(key));
            let _locks = volumes.map(|(key, source)| source.lock_unused(key)).collect::<Result<Vec<_>>>()?;
            // The arrival deletes the old copies, and must not wait for a restore while the workload is down.
            let entries =
                if sources.is_empty() || !it.stays_on_its_node() { Vec::new() } else { pools.entries_of(&it)? };
            let mut _unread = Vec::new();
            for (key, item) in entries.iter().filter(|(key, _)| key.kind == EntryKind::Snapshots) {
                let lock = pools.named(&item.pool)?.root()?.lock_within(Duration::ZERO, key, Sharing::Exclusive)?;
                _unread.push(lock.ok_or_else(|| Error::Busy(root.pool.id(key)))?);
            }
            match root.outgoing(&id)? {
                Some(it) if it.phase == from => {
                    let it = Move { phase: to, since: SystemTime::now(), reason: reason.or(it.reason), ..it };
                    root.write_note(&root.outgoing_path(&id), &it)?;
                    if to.is_undone() {
                        root.pool.passes.cancel(&id);
                    }
                    Ok(Some(it))
                }
                other => Ok(other),
            }
        })
        .await
    }

    /// Serves one pass.
    pub async fn send_move(&self, id: MoveId, mut wire: Wire) -> Result<()> {
        let pools = self.clone();
        on_own_thread(move || {
            pools.home.passes.begin(&id, wire.progress.clone());
            pools.send_pass(&id, &mut wire).unwrap_or_else(|error| wire.fail(error));
            Ok(())
        })
        .await
    }

    fn send_pass(&self, id: &MoveId, wire: &mut Wire) -> Result<()> {
        let it = self.home.root()?.outgoing(id)?.filter(|it| !it.phase.is_undone()).ok_or(MoveError::OtherPhase)?;
        let (is_final, entries) = (it.phase.is_sealed(), self.entries_of(&it)?);
        wire.rate = it.rate.filter(|_| !is_final);
        let is_in_use =
            |(key, root): &(Key, OpenPool)| key.kind == EntryKind::Volumes && root.lock_unused(key).is_err();
        wire.send_json(&Opening { is_final, is_in_use: !is_final && self.sources(&it)?.iter().any(is_in_use) })?;
        for (key, item) in entries {
            let root = self.named(&item.pool)?.root()?;
            let Some((entry, lock)) = root.lock_entry(&key)? else { continue };
            let mut header = Header::of(&entry)?;
            header.pool = item.target_pool().clone();
            // A volume stays free to be mounted, and a snapshot is kept from being deleted.
            let _kept = (key.kind == EntryKind::Snapshots).then_some(lock);
            header.send(wire, &entry, is_final)?;
        }
        wire.send_json(&None::<Header>)
    }

    /// Each with the item that it belongs to. Snapshots come first, so that the volumes are read as late as possible.
    fn entries_of(&self, it: &Move) -> Result<Vec<(Key, MovedItem)>> {
        let mut entries = Vec::new();
        for pool in it.items.iter().map(|item| &item.pool).collect::<BTreeSet<_>>() {
            let mut snapshots = self.named(pool)?.root()?.snapshots_by_volume()?;
            for item in it.items.iter().filter(|item| item.pool == *pool) {
                entries.extend(snapshots.remove(&item.id).into_iter().flatten().map(|entry| (entry.key, item.clone())));
            }
        }
        entries.extend(it.items.iter().filter_map(|item| Some((Key::in_id(&item.id)?, item.clone()))));
        Ok(entries)
    }

    /// Deletes the entries that `to` has put in place, and ends the move.
    pub async fn depart(&self, id: MoveId, to: PoolRef, arrived: BTreeSet<Key>) -> Result<()> {
        let (pools, wanted) = (self.clone(), id.clone());
        let find = move |home: &OpenPool| match home.outgoing(&wanted)? {
            // The arrival has replaced them.
            Some(it) if it.phase == Phase::HandedOver && it.stays_on_its_node() => Ok(Some((Vec::new(), it))),
            Some(it) if it.phase == Phase::HandedOver => Ok(Some((pools.entries_of(&it)?, it))),
            Some(_) => Err(MoveError::OtherPhase.into()),
            None => Ok(None),
        };
        let Some((entries, it)) = self.home.read(find).await? else { return Ok(()) };
        for (key, item) in entries.into_iter().filter(|(key, _)| arrived.contains(key)) {
            self.home.announce(to.clone(), key.clone()).await?;
            let (home, node) = (self.home.clone(), it.to.clone());
            let depart = self.named(&item.pool)?.change(self.home.id(&key), move |root| {
                let _lock = root.lock(&key, Sharing::Exclusive)?;
                home.root()?.put_signpost(&key, &node)?;
                root.discard(&key)
            });
            depart.await?;
        }
        self.home.passes.cancel(&id);
        self.change_notes(move |pools, home| pools.remove_outgoing(home, &it)).await
    }

    /// The note goes last, so that a kill leaves something to finish. Nothing that the links guarded is left by now, and
    /// one that is out of reach means nothing without the note.
    fn remove_outgoing(&self, home: &OpenPool, it: &Move) -> Result<()> {
        for (key, root) in self.sources(it).unwrap_or_default() {
            let link = root.outgoing_path(&key);
            if link.read_link().is_ok_and(|note| note.as_os_str() == it.id.to_string().as_str()) {
                files::remove(&link)?;
            }
        }
        remove_if_any(&home.outgoing_path(&it.id))
    }
}

impl OpenPool<'_> {
    fn link_to_move(&self, key: &Key, id: &MoveId) -> Result<()> {
        reserve::spend_if_full(&self.folder, || {
            let link = self.outgoing_path(key);
            files::make_lasting_folder(&self.join(OUTGOING))?;
            files::remove(&link)?;
            symlink(id.to_string(), &link).doing(|| format!("create {link:?}"))?;
            Ok(files::sync_parent(&link)?)
        })
    }

    /// As [`Pools::outgoing_moves`], but it takes no lock and changes nothing.
    pub fn peek_at_outgoing(&self) -> Result<Vec<MoveStatus>> {
        Ok(self.all_outgoing()?.into_iter().filter(|it| !is_old(it)).map(|it| self.status_of(it)).collect())
    }

    fn status_of(&self, it: Move) -> MoveStatus {
        let (done, total) = self.pool.passes.done_and_total(&it.id);
        MoveStatus { it, done, total, waiting: None }
    }

    /// Fails if the entry, or the volume of this snapshot, is part of a move in such a phase.
    pub fn check_not_moving(&self, entry: &Key, is_too_far: fn(Phase) -> bool) -> Result<()> {
        if self.pool.owner().is_none() {
            return Ok(());
        }
        let origin = (entry.kind == EntryKind::Snapshots).then(|| self.read(entry).ok()??.record.origin).flatten();
        let volume = origin.and_then(|origin| Key::from_id(EntryKind::Volumes, origin.id())).map(|(key, _)| key);
        for key in volume.iter().chain([entry]) {
            if let Some(it) = self.move_of(key)?.filter(|it| is_too_far(it.phase)) {
                return Err(MoveError::Moving { id: self.pool.id(entry), to: it.destination() }.into());
            }
        }
        Ok(())
    }

    /// Ends any pass that reads an entry which is being deleted. The next pass goes on without it.
    pub fn interrupt_move_of(&self, key: &Key) -> Result<()> {
        self.move_of(key)?.inspect(|it| self.pool.passes.cancel(&it.id));
        Ok(())
    }

    /// A workload that is restarted at once would otherwise never leave a gap to seal its volume in. An orchestrator
    /// keeps its own workloads off, and one that may not be stopped yet must be able to come back after a reboot.
    pub fn check_may_mount(&self, key: &Key) -> Result<()> {
        if self.move_of(key)?.is_some_and(|it| !it.workloads.is_empty()) {
            return Ok(());
        }
        match self.check_not_moving(key, |phase| phase == Phase::Stopping) {
            Err(error) if error.kind() == ErrorKind::Retry && self.place_of_use(key)?.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn has_outgoing(&self) -> bool {
        // A survey must not fail for one note. The controller that then looks for the moves reports it.
        self.all_outgoing().map_or(true, |all| all.iter().any(|it| it.phase != Phase::Undone))
    }

    fn lock_unused(&self, key: &Key) -> Result<crate::pool::Lock> {
        let lock = self.lock(key, Sharing::Exclusive)?;
        match self.holds(key)?.then(|| self.place_of_use(key)).transpose()?.flatten() {
            Some(place) => Err(Error::InUse { id: self.pool.id(key).parse()?, place }),
            None => Ok(lock),
        }
    }

    fn outgoing_path(&self, name: &impl ToString) -> PathBuf {
        self.join(OUTGOING).join(name.to_string())
    }

    fn outgoing(&self, id: &MoveId) -> Result<Option<Move>> {
        read_note(&self.outgoing_path(id))
    }

    /// Nothing leaves a shared pool.
    fn move_of(&self, key: &Key) -> Result<Option<Move>> {
        let link = self.outgoing_path(key);
        let Some(home) = self.pool.home() else {
            return if self.pool.owner().is_some() { read_note(&link) } else { Ok(None) };
        };
        let id = files::absent_as_none(link.read_link()).doing(|| format!("read {link:?}"))?;
        id.map_or(Ok(None), |id| home.root()?.outgoing(&id.display().to_string().try_into()?))
    }

    fn all_outgoing(&self) -> Result<Vec<Move>> {
        let ids = files::names_if_any(&self.join(OUTGOING))?.into_iter().filter_map(|name| name.try_into().ok());
        ids.filter_map(|id| self.outgoing(&id).transpose()).collect()
    }
}

fn is_old(it: &Move) -> bool {
    it.phase == Phase::Undone && it.since.elapsed().is_ok_and(|age| age > MEMORY)
}

pub(super) fn keys_of(it: &Move) -> impl Iterator<Item = Key> {
    it.items.iter().filter_map(|item| Key::in_id(&item.id))
}
