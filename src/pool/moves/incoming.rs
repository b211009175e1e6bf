//! The node that a volume comes to. `incoming/<move id>/` holds the drafts in each pool that gets any, and in the default
//! pool a note.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::header::{Header, record_in};
use super::outgoing::{Opening, keys_of};
use super::{MoveError, on_own_thread, read_note, remove_if_any};
use crate::host::lock::Sharing;
use crate::host::{Progress, files};
use crate::pool::sync::Wire;
use crate::pool::{EntryKind, Key, OpenPool, Pool, Pools, reserve};
use crate::volume::{ContentSource, Error, Move, MoveId, Phase, PoolName, Result, Size, VolumeId};

const INCOMING: &str = "incoming";
const NOTE: &str = "note.json";
/// Marks the draft of a snapshot as verified. A snapshot never changes, so no later pass reads it again.
const WHOLE: &str = "whole";

#[derive(Serialize, Deserialize)]
struct Note {
    /// Here, `Sealed` means that the drafts are verified, and `HandedOver` that they are being put in place.
    #[serde(flatten)]
    it: Move,
    entries: BTreeSet<Key>,
    /// Where the drafts lie that are not in the default pool. Each pool is noted before it gets one.
    #[serde(default)]
    pools: BTreeMap<Key, PoolName>,
}

impl Note {
    fn pool_of(&self, key: &Key) -> PoolName {
        self.pools.get(key).cloned().unwrap_or_default()
    }

    /// The default pool comes last, since it has the note.
    fn all_pools(&self) -> Vec<PoolName> {
        self.pools.values().cloned().collect::<BTreeSet<_>>().into_iter().chain([PoolName::default()]).collect()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pass {
    pub sent: Size,
    pub was_in_use: bool,
    /// The source was sealed, and the drafts are verified and durable.
    pub is_final: bool,
}

impl Pools {
    /// Brings the drafts up to date over the connection that `connect` makes.
    pub async fn receive_move(
        &self,
        it: Move,
        connect: impl FnOnce(Arc<Progress>) -> Result<Wire> + Send + 'static,
    ) -> Result<Pass> {
        let progress = Arc::<Progress>::default();
        self.home.passes.begin(&it.id, progress.clone());
        self.receive_alone(it, move || connect(progress)).await
    }

    /// The same for a move between this node's own pools. The sending end stands for the pass.
    pub async fn move_within(&self, it: Move) -> Result<Pass> {
        let (pools, id, runtime) = (self.clone(), it.id.clone(), tokio::runtime::Handle::current());
        self.home.passes.cancel(&id);
        self.receive_alone(it, move || {
            let (sending, receiving) = Wire::pair(Arc::default(), Arc::default())?;
            runtime.spawn(async move { pools.send_move(id, sending).await });
            Ok(receiving)
        })
        .await
    }

    async fn receive_alone(&self, it: Move, connect: impl FnOnce() -> Result<Wire> + Send + 'static) -> Result<Pass> {
        let (pools, guard) = (self.clone(), self.home.locks.lock(&it.id).await?);
        on_own_thread(move || {
            let _guard = guard;
            pools.receive_pass(it, connect)
        })
        .await
    }

    pub async fn incoming_moves(&self) -> Result<Vec<Move>> {
        let list = |home: &OpenPool| {
            let notes = home.incoming_ids()?.into_iter().filter_map(|id| home.incoming(&id).transpose());
            notes.map(|note| Ok(note?.it)).collect()
        };
        self.home.read(list).await
    }

    /// Puts the drafts in place, where they can be used at once. Only call this once the source has handed over.
    pub async fn arrive(&self, it: Move) -> Result<BTreeSet<Key>> {
        let (pools, id) = (self.clone(), it.id.clone());
        let arrive = move |home: &OpenPool| {
            let Some(mut note) = home.incoming(&it.id)?.filter(|note| note.it.phase.is_sealed()) else {
                return Ok(Some(pools.arrived(&it)?).filter(|keys| !keys.is_empty()).ok_or(MoveError::OtherPhase)?);
            };
            if note.it.phase == Phase::Sealed {
                for key in &note.entries {
                    let target = pools.named(&note.pool_of(key))?.root()?;
                    pools.check_is_free(&note.it, &target, key)?;
                    // Its pool has been started afresh since.
                    record_in(&target.draft(&it.id, key))?.ok_or(MoveError::OtherPhase)?;
                }
                note.it.phase = Phase::HandedOver;
                home.write_note(&home.incoming_folder(&it.id).join(NOTE), &note)?;
            }
            for key in note.entries.iter().rev() {
                pools.install(&note, key)?;
                home.remove_signpost(key)?;
            }
            Ok(note.entries)
        };
        self.home.change(id.to_string(), arrive).await
    }

    /// Safe to repeat. The old copy goes only once the new one is in place, and the default pool leads to that.
    fn install(&self, note: &Note, key: &Key) -> Result<()> {
        let target = self.named(&note.pool_of(key))?.root()?;
        let (lock, draft) = (target.lock(key, Sharing::Exclusive)?, target.draft(&note.it.id, key));
        if files::exists(&draft)? {
            if !note.it.stays_on_its_node() && target.read_own(key)?.is_some() {
                return Err(Error::Busy(target.pool.id(key)));
            }
            reserve::spend_if_full(&target.folder, || target.put_in_place(key, &draft))?;
        }
        files::sync_parent(&target.join(key.path()))?;
        files::sync_parent(&draft)?;
        target.clear_scratch(key)?;
        let Some(entry) = target.read_own(key)? else { return Ok(()) };
        let volume = entry.record.origin.as_ref().filter(|_| key.kind == EntryKind::Snapshots).map(ContentSource::id);
        let item = note.it.items.iter().find(|item| item.id == entry.id || Some(&*item.id) == volume);
        let source = item.filter(|_| note.it.stays_on_its_node()).map(|item| self.named(&item.pool)).transpose()?;
        target.in_home(key, |home| match home.pointer(key) {
            Some(pointer) if pointer.in_pool == *target.pool.name() => Ok(()),
            None if home.holds(key)? && source.is_none_or(|source| source.home().is_some()) => {
                Err(MoveError::Namesake { node: home.pool.node().clone(), name: entry.record.name.clone() }.into())
            }
            _ => home.point_to(target.pool, key, &entry.record),
        })?;
        let old = source.filter(|source| source.home().is_some() && source.name() != target.pool.name());
        let Some(old) = old.map(Pool::root).transpose()? else { return Ok(()) };
        drop(lock);
        let _lock = old.lock(key, Sharing::Exclusive)?;
        old.discard(key)
    }

    /// Removes all that is left of a move. Unless it `is_over`, this fails once the drafts are being put in place, and
    /// on success they never will be.
    pub async fn drop_incoming(&self, it: Move, is_over: bool) -> Result<()> {
        let id = it.id.clone();
        self.home.passes.cancel(&id);
        let (pools, guard) = (self.clone(), self.home.locks.lock(&id).await?);
        on_own_thread(move || {
            let (_guard, home) = (guard, pools.home.root()?);
            let too_late = || MoveError::TooLate(home.pool.node().clone()).into();
            let mut note = home.incoming(&id)?;
            match &mut note {
                Some(note) if note.it.phase == Phase::HandedOver && !is_over => return Err(too_late()),
                None if it.phase == Phase::HandedOver && !is_over && !pools.arrived(&it)?.is_empty() => {
                    return Err(too_late());
                }
                Some(note) if note.it.phase == Phase::Sealed => {
                    note.it.phase = Phase::Undoing;
                    home.write_note(&home.incoming_folder(&id).join(NOTE), note)?;
                }
                _ => {}
            }
            // A pool that is out of reach clears its own when it is next recovered.
            let names = note.map_or_else(|| vec![PoolName::default()], |note| note.all_pools());
            names
                .iter()
                .filter_map(|name| pools.named(name).ok()?.root().ok())
                .try_for_each(|root| root.remove_drafts(&id))
        })
        .await
    }

    fn receive_pass(&self, it: Move, connect: impl FnOnce() -> Result<Wire>) -> Result<Pass> {
        let home = self.home.root()?;
        let (path, earlier) = (home.incoming_folder(&it.id).join(NOTE), home.incoming(&it.id)?);
        let (phase, pools) = earlier.map(|note| (note.it.phase, note.pools)).unzip();
        let (it, entries) = (Move { phase: Phase::Copying, ..it }, BTreeSet::new());
        let mut note = Note { it, entries, pools: pools.unwrap_or_default() };
        match phase {
            Some(phase) if phase.is_sealed() => return Ok(Pass { is_final: true, ..Pass::default() }),
            Some(phase) if phase.is_undone() => return Err(MoveError::OtherPhase.into()),
            Some(_) => {}
            None => {
                reserve::spend_if_full(&home.folder, || Ok(files::make_lasting_folder(&home.join(INCOMING))?))?;
                home.write_note(&path, &note)?;
            }
        }
        home.check_takes_volumes()?;
        let mut wire = connect()?;
        let Opening { is_final, is_in_use } = wire.receive_json()?;
        while let Some(header) = wire.receive_json::<Option<Header>>()? {
            let (target, is_new_pool) = (self.named(&header.pool)?.root()?, !note.all_pools().contains(&header.pool));
            note.entries.insert(header.key.clone());
            note.pools.extend((!header.pool.is_default()).then(|| (header.key.clone(), header.pool.clone())));
            if is_new_pool {
                home.write_note(&path, &note)?;
            }
            self.check_is_free(&note.it, &target, &header.key)?;
            target.receive_entry(&note.it, header, &mut wire, is_final)?;
        }
        for name in note.all_pools() {
            self.named(&name)?.root()?.remove_drafts_but(&note.it.id, |key| note.entries.contains(key))?;
        }
        if is_final {
            note.it.phase = Phase::Sealed;
            home.write_note(&path, &note)?;
        }
        Ok(Pass { sent: Size(wire.data_bytes), was_in_use: is_in_use, is_final })
    }

    /// The entries of the move that are in place. The note is gone if that was done while the source was forgotten.
    fn arrived(&self, it: &Move) -> Result<BTreeSet<Key>> {
        let mut entries = Vec::new();
        for (key, item) in it.items.iter().filter_map(|item| Some((Key::in_id(&item.id)?, item))) {
            let root = self.named(item.target_pool())?.root()?;
            let snapshots = root.snapshots_by_volume()?.remove(&root.pool.id(&key)).unwrap_or_default();
            entries.extend(root.read_own(&key)?.into_iter().chain(snapshots));
        }
        entries.retain(|entry| it.stays_on_its_node() || entry.record.former_nodes.last() == Some(&it.from));
        Ok(entries.into_iter().map(|entry| entry.key).collect())
    }

    fn check_is_free(&self, it: &Move, target: &OpenPool, key: &Key) -> Result<()> {
        let other = if it.stays_on_its_node() { target.read_own(key)? } else { self.holder(key).root()?.read(key)? };
        let namesake = |name| Err(MoveError::Namesake { node: self.home.node().clone(), name }.into());
        other.map_or(Ok(()), |other| namesake(other.record.name))
    }
}

impl OpenPool<'_> {
    pub fn has_incoming(&self) -> Result<bool> {
        Ok(!self.incoming_ids()?.is_empty())
    }

    /// Whether it is being put in place in another of the node's pools, so that its old copy may still be there.
    pub(in crate::pool) fn is_changing_pools(&self, key: &Key) -> Result<bool> {
        let mut notes = self.incoming_ids()?.into_iter().filter_map(|id| self.incoming(&id).ok()?);
        Ok(notes.any(|Note { it, entries, .. }| {
            it.stays_on_its_node() && it.phase == Phase::HandedOver && entries.contains(key)
        }))
    }

    /// Removes the folders that a kill left before they got their notes, or after they lost them.
    pub fn sweep_incoming(&self) -> Result<()> {
        for id in self.incoming_ids()? {
            if let Some(_guard) = self.pool.locks.try_lock(&id)
                && self.pool.home().unwrap_or(self.pool).root()?.incoming(&id)?.is_none()
            {
                self.remove_drafts(&id)?;
            }
        }
        Ok(())
    }

    fn receive_entry(&self, it: &Move, mut header: Header, wire: &mut Wire, is_final: bool) -> Result<()> {
        let (key, record) = (header.key.clone(), &mut header.record);
        let is_part = |key: &Key| keys_of(it).any(|own| own == *key);
        let volume = record.origin.as_ref().and_then(|origin| Key::in_id(origin.id()));
        match volume.filter(|volume| key.kind == EntryKind::Snapshots && is_part(volume)) {
            Some(volume) => record.origin = Some(ContentSource::Volume(VolumeId::made(self.pool.id(&volume)))),
            None if is_part(&key) => {}
            None => return Err(MoveError::OtherPhase.into()),
        }
        record.former_nodes.retain(|node| node != self.pool.node() && *node != it.from);
        record.former_nodes.extend((!it.stays_on_its_node()).then(|| it.from.clone()));

        [self.join(INCOMING), self.incoming_folder(&it.id)]
            .iter()
            .try_for_each(|level| files::make_lasting_folder(level))?;
        let draft = self.draft(&it.id, &key);
        let (whole, created) = (draft.with_added_extension(WHOLE), record.created);
        if key.kind == EntryKind::Volumes {
            return header.receive(self, wire, draft, is_final).map(drop);
        }
        if files::exists(&whole)? && record_in(&draft)?.is_some_and(|earlier| earlier.created == created) {
            return Header::decline(wire);
        }
        remove_if_any(&whole)?;
        header.receive(self, wire, draft, true)?;
        Ok(files::write(&whole, b"")?)
    }

    /// Removes the drafts of entries that were deleted since an earlier pass.
    fn remove_drafts_but(&self, id: &MoveId, is_kept: impl Fn(&Key) -> bool) -> Result<()> {
        let folder = self.incoming_folder(id);
        let is_unwanted =
            |name: &&String| name.split('.').next().and_then(Key::parse_any).is_some_and(|key| !is_kept(&key));
        files::names_if_any(&folder)?
            .iter()
            .filter(is_unwanted)
            .try_for_each(|name| self.remove_draft(&folder.join(name)))
    }

    fn remove_drafts(&self, id: &MoveId) -> Result<()> {
        self.remove_drafts_but(id, |_| false).and_then(|()| remove_if_any(&self.incoming_folder(id)))
    }

    fn incoming_folder(&self, id: &MoveId) -> PathBuf {
        self.join(INCOMING).join(id.to_string())
    }

    fn draft(&self, id: &MoveId, key: &Key) -> PathBuf {
        self.incoming_folder(id).join(key.to_string())
    }

    fn incoming(&self, id: &MoveId) -> Result<Option<Note>> {
        read_note(&self.incoming_folder(id).join(NOTE))
    }

    fn incoming_ids(&self) -> Result<Vec<MoveId>> {
        Ok(files::names_if_any(&self.join(INCOMING))?.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }
}
