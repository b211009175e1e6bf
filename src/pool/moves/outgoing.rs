//! The pool that a volume leaves. `outgoing/<move id>` is the move's note, and `outgoing/<key>` a symlink to it.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::parcel::Parcel;
use super::{MoveError, on_own_thread, read_note, remove_if_any};
use crate::host::lock::Sharing;
use crate::host::{Context, files};
use crate::pool::catalog::PoolRef;
use crate::pool::sync::Wire;
use crate::pool::{Entry, EntryKind, Key, OpenPool, Pool, reserve};
use crate::volume::{Error, ErrorKind, Move, MoveId, MoveStatus, Phase, Result};

const OUTGOING: &str = "outgoing";
/// How long the reason for an undone move is kept.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);

/// Comes before the parcels of a pass.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub is_final: bool,
    pub is_in_use: bool,
}

impl Pool {
    /// A repeat changes only the rate.
    pub async fn begin_move(&self, it: Move) -> Result<()> {
        self.change(OUTGOING.into(), move |root| {
            if let Some(running) = root.outgoing(&it.id)? {
                if running.rate != it.rate && running.phase == Phase::Copying {
                    root.write_note(&root.outgoing_path(&it.id), &Move { rate: it.rate, ..running })?;
                    root.pool.passes.cancel(&it.id);
                }
                return Ok(());
            }
            // An earlier move has ended since this one was planned, and no workload must be stopped for nothing.
            if !keys_of(&it).try_fold(false, |is_any, key| root.holds(&key).map(|is_here| is_any || is_here))? {
                return Ok(());
            }
            for key in keys_of(&it) {
                match root.move_of(&key)? {
                    Some(earlier) if earlier.phase == Phase::Undone => root.remove_outgoing(&earlier)?,
                    Some(other) => return Err(MoveError::Moving { id: root.pool.id(&key), to: other.to }.into()),
                    None => {}
                }
                reserve::spend_if_full(&root.folder, || {
                    let link = root.outgoing_path(&key);
                    files::make_lasting_folder(&root.join(OUTGOING))?;
                    files::remove(&link)?;
                    Ok(symlink(it.id.to_string(), &link).doing(|| format!("create {link:?}"))?)
                })?;
            }
            let (phase, since) = (Phase::Copying, SystemTime::now());
            root.write_note(&root.outgoing_path(&it.id), &Move { phase, since, reason: None, ..it })
        })
        .await
    }

    pub async fn outgoing_moves(&self) -> Result<Vec<MoveStatus>> {
        self.change(OUTGOING.into(), |root| {
            let (old, kept): (Vec<_>, _) = root.all_outgoing()?.into_iter().partition(is_old);
            old.iter().try_for_each(|it| root.remove_outgoing(it))?;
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
        let found = self.read(move |root| root.outgoing(&wanted)).await?;
        let Some(it) = found.as_ref().filter(|it| it.phase == from && from != to) else { return Ok(found) };
        let to_seal: Vec<_> = keys_of(it).filter(|key| to == Phase::Sealed && key.kind == EntryKind::Volumes).collect();
        // A snapshot that is being taken must be there when the last pass looks for it.
        let not_read = |key| self.try_lock_for_reading(key).ok_or_else(|| Error::Busy(self.id(key)));
        let guards = to_seal.iter().map(not_read).collect::<Result<Vec<_>>>()?;
        self.change(OUTGOING.into(), move |root| {
            let _guards = guards;
            let _locks = to_seal.iter().map(|key| root.lock_unused(key)).collect::<Result<Vec<_>>>()?;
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
        let pool = self.clone();
        on_own_thread(move || {
            pool.passes.begin(&id, wire.progress.clone());
            pool.root().and_then(|root| root.send_move(&id, &mut wire)).unwrap_or_else(|error| wire.fail(error));
            Ok(())
        })
        .await
    }

    /// Deletes the entries that `to` has put in place, and ends the move.
    pub async fn depart(&self, id: MoveId, to: PoolRef, arrived: BTreeSet<Key>) -> Result<()> {
        let wanted = id.clone();
        let find = move |root: &OpenPool| match root.outgoing(&wanted)? {
            Some(it) if it.phase == Phase::HandedOver => Ok(Some((root.entries_of(&it)?, it))),
            Some(_) => Err(MoveError::OtherPhase.into()),
            None => Ok(None),
        };
        let Some((entries, it)) = self.read(find).await? else { return Ok(()) };
        for key in entries.into_iter().filter(|key| arrived.contains(key)) {
            self.announce(to.clone(), key.clone()).await?;
            let node = it.to.clone();
            self.change(self.id(&key), move |root| {
                let _lock = root.lock(&key, Sharing::Exclusive)?;
                root.put_signpost(&key, &node)?;
                root.discard(&key)
            })
            .await?;
        }
        self.passes.cancel(&id);
        self.change(OUTGOING.into(), move |root| root.remove_outgoing(&it)).await
    }
}

impl OpenPool<'_> {
    /// As [`Pool::outgoing_moves`], but it takes no lock and changes nothing.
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
                return Err(MoveError::Moving { id: self.pool.id(entry), to: it.to }.into());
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

    fn send_move(&self, id: &MoveId, wire: &mut Wire) -> Result<()> {
        let it = self.outgoing(id)?.filter(|it| !it.phase.is_undone()).ok_or(MoveError::OtherPhase)?;
        let (is_final, keys) = (it.phase.is_sealed(), self.entries_of(&it)?);
        wire.rate = it.rate.filter(|_| !is_final);
        let mut volumes = keys.iter().filter(|key| key.kind == EntryKind::Volumes);
        wire.say(&Opening { is_final, is_in_use: !is_final && volumes.any(|key| self.lock_unused(key).is_err()) })?;
        for key in keys {
            let Some((entry, lock)) = self.lock_entry(&key)? else { continue };
            let parcel = Parcel::of(&entry)?;
            // A volume stays free to be mounted, and a snapshot is kept from being deleted.
            let _kept = (key.kind == EntryKind::Snapshots).then_some(lock);
            parcel.send(wire, &entry, is_final)?;
        }
        wire.say(&None::<Parcel>)
    }

    fn lock_unused(&self, key: &Key) -> Result<crate::pool::Lock> {
        let lock = self.lock(key, Sharing::Exclusive)?;
        match self.holds(key)?.then(|| self.place_of_use(key)).transpose()?.flatten() {
            Some(place) => Err(Error::InUse { id: self.pool.id(key).parse()?, place }),
            None => Ok(lock),
        }
    }

    /// Snapshots come first, so that the volumes are read as late as possible.
    fn entries_of(&self, it: &Move) -> Result<Vec<Key>> {
        let mut snapshots = self.snapshots_by_volume()?;
        let own = it.items.iter().flat_map(|item| snapshots.remove(&item.id).unwrap_or_default());
        Ok(own.map(|Entry { key, .. }| key).chain(keys_of(it)).collect())
    }

    fn outgoing_path(&self, name: &impl ToString) -> PathBuf {
        self.join(OUTGOING).join(name.to_string())
    }

    fn outgoing(&self, id: &MoveId) -> Result<Option<Move>> {
        read_note(&self.outgoing_path(id))
    }

    /// Nothing leaves a shared pool.
    fn move_of(&self, key: &Key) -> Result<Option<Move>> {
        if self.pool.owner().is_some() { read_note(&self.outgoing_path(key)) } else { Ok(None) }
    }

    fn all_outgoing(&self) -> Result<Vec<Move>> {
        let ids = files::names_if_any(&self.join(OUTGOING))?.into_iter().filter_map(|name| name.try_into().ok());
        ids.filter_map(|id| self.outgoing(&id).transpose()).collect()
    }

    /// The note goes last, so that a kill leaves something to finish. Nothing that the links guarded is left by now.
    fn remove_outgoing(&self, it: &Move) -> Result<()> {
        for link in keys_of(it).map(|key| self.outgoing_path(&key)) {
            if link.read_link().is_ok_and(|note| note.as_os_str() == it.id.to_string().as_str()) {
                files::remove(&link)?;
            }
        }
        remove_if_any(&self.outgoing_path(&it.id))
    }
}

fn is_old(it: &Move) -> bool {
    it.phase == Phase::Undone && it.since.elapsed().is_ok_and(|age| age > MEMORY)
}

pub(super) fn keys_of(it: &Move) -> impl Iterator<Item = Key> {
    it.items.iter().filter_map(|item| Key::in_id(&item.id))
}
