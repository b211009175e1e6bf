//! The pool that a volume comes to. `incoming/<move id>/` holds a note, and a draft of each entry.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::outgoing::{Opening, keys_of};
use super::parcel::{Parcel, record_in};
use super::{MoveError, on_own_thread, read_note, remove_if_any};
use crate::host::lock::Sharing;
use crate::host::{Progress, files};
use crate::pool::sync::Wire;
use crate::pool::{EntryKind, Key, OpenPool, Pool, reserve};
use crate::volume::{ContentSource, Move, MoveId, Phase, Result, Size, VolumeId};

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
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pass {
    pub sent: Size,
    pub was_in_use: bool,
    /// The source was sealed, and the drafts are verified and durable.
    pub is_final: bool,
}

impl Pool {
    /// Brings the drafts up to date over the connection that `connect` makes.
    pub async fn receive_move(
        &self,
        it: Move,
        connect: impl FnOnce(Arc<Progress>) -> Result<Wire> + Send + 'static,
    ) -> Result<Pass> {
        let (pool, progress) = (self.clone(), Arc::<Progress>::default());
        self.passes.begin(&it.id, progress.clone());
        let guard = self.locks.lock(&it.id).await?;
        on_own_thread(move || {
            let _guard = guard;
            pool.root()?.receive_move(it, || connect(progress))
        })
        .await
    }

    pub async fn incoming_moves(&self) -> Result<Vec<Move>> {
        self.read(|root| {
            let notes = root.incoming_ids()?.into_iter().filter_map(|id| root.incoming(&id).transpose());
            notes.map(|note| Ok(note?.it)).collect()
        })
        .await
    }

    /// Puts the drafts in place, where they can be used at once. Only call this once the source has handed over.
    pub async fn arrive(&self, it: Move) -> Result<BTreeSet<Key>> {
        let id = it.id.clone();
        self.change(id.to_string(), move |root| {
            let Some(mut note) = root.incoming(&id)?.filter(|note| note.it.phase.is_sealed()) else {
                return Ok(Some(root.arrived(&it)?).filter(|keys| !keys.is_empty()).ok_or(MoveError::OtherPhase)?);
            };
            let folder = root.incoming_folder(&id);
            if note.it.phase == Phase::Sealed {
                note.entries.iter().try_for_each(|key| root.check_is_free(key))?;
                note.it.phase = Phase::HandedOver;
                root.write_note(&folder.join(NOTE), &note)?;
            }
            for key in note.entries.iter().rev() {
                let (_lock, draft) = (root.lock(key, Sharing::Exclusive)?, folder.join(key.to_string()));
                if files::exists(&draft)? {
                    reserve::spend_if_full(&root.folder, || Ok(files::rename(&draft, &root.join(key.path()))?))?;
                }
                files::sync_parent(&root.join(key.path()))?;
                root.remove_signpost(key)?;
            }
            files::sync(&folder)?;
            Ok(note.entries)
        })
        .await
    }

    /// Removes all that is left of a move. Unless it `is_over`, this fails once the drafts are being put in place, and
    /// on success they never will be.
    pub async fn drop_incoming(&self, it: Move, is_over: bool) -> Result<()> {
        let id = it.id.clone();
        self.passes.cancel(&id);
        let (pool, guard) = (self.clone(), self.locks.lock(&id).await?);
        on_own_thread(move || {
            let (_guard, root) = (guard, pool.root()?);
            let folder = root.incoming_folder(&id);
            let too_late = || MoveError::TooLate(pool.node().clone()).into();
            match root.incoming(&id)? {
                Some(note) if note.it.phase == Phase::HandedOver && !is_over => return Err(too_late()),
                None if it.phase == Phase::HandedOver && !is_over && !root.arrived(&it)?.is_empty() => {
                    return Err(too_late());
                }
                Some(mut note) if note.it.phase == Phase::Sealed => {
                    note.it.phase = Phase::Undoing;
                    root.write_note(&folder.join(NOTE), &note)?;
                }
                _ => {}
            }
            let drafts = files::names_if_any(&folder)?.into_iter().filter(|name| name != NOTE);
            drafts.into_iter().try_for_each(|name| files::remove(&folder.join(name)))?;
            remove_if_any(&folder)
        })
        .await
    }
}

impl OpenPool<'_> {
    pub(super) fn has_incoming(&self) -> Result<bool> {
        Ok(!self.incoming_ids()?.is_empty())
    }

    /// Removes the folders that a kill left before they got their notes, or after they lost them.
    pub fn sweep_incoming(&self) -> Result<()> {
        for id in self.incoming_ids()? {
            if let Some(_guard) = self.pool.locks.try_lock(&id)
                && self.incoming(&id)?.is_none()
            {
                remove_if_any(&self.incoming_folder(&id))?;
            }
        }
        Ok(())
    }

    fn receive_move(&self, it: Move, connect: impl FnOnce() -> Result<Wire>) -> Result<Pass> {
        let (folder, earlier) = (self.incoming_folder(&it.id), self.incoming(&it.id)?.map(|note| note.it.phase));
        let mut note = Note { it: Move { phase: Phase::Copying, ..it }, entries: BTreeSet::new() };
        match earlier {
            Some(phase) if phase.is_sealed() => return Ok(Pass { is_final: true, ..Pass::default() }),
            Some(phase) if phase.is_undone() => return Err(MoveError::OtherPhase.into()),
            Some(_) => {}
            None => {
                files::make_lasting_folder(&self.join(INCOMING))?;
                self.write_note(&folder.join(NOTE), &note)?;
            }
        }
        self.check_takes_volumes()?;
        let mut wire = connect()?;
        let Opening { is_final, is_in_use } = wire.hear()?;
        while let Some(parcel) = wire.hear::<Option<Parcel>>()? {
            note.entries.insert(parcel.key.clone());
            self.receive_entry(&note.it, parcel, &mut wire, is_final)?;
        }
        // What was deleted since an earlier pass.
        for name in files::names_in(&folder)? {
            if name.split('.').next().and_then(Key::parse_any).is_some_and(|key| !note.entries.contains(&key)) {
                files::remove(&folder.join(name))?;
            }
        }
        if is_final {
            note.it.phase = Phase::Sealed;
            self.write_note(&folder.join(NOTE), &note)?;
        }
        Ok(Pass { sent: Size(wire.data_bytes), was_in_use: is_in_use, is_final })
    }

    fn receive_entry(&self, it: &Move, mut parcel: Parcel, wire: &mut Wire, is_final: bool) -> Result<()> {
        let (key, record) = (parcel.key.clone(), &mut parcel.record);
        let is_part = |key: &Key| keys_of(it).any(|own| own == *key);
        let volume = record.origin.as_ref().and_then(|origin| Key::in_id(origin.id()));
        match volume.filter(|volume| key.kind == EntryKind::Snapshots && is_part(volume)) {
            Some(volume) => record.origin = Some(ContentSource::Volume(VolumeId::made(self.pool.id(&volume)))),
            None if is_part(&key) => {}
            None => return Err(MoveError::OtherPhase.into()),
        }
        record.former_nodes.retain(|node| node != self.pool.node() && *node != it.from);
        record.former_nodes.push(it.from.clone());
        self.check_is_free(&key)?;

        let draft = self.incoming_folder(&it.id).join(key.to_string());
        let (whole, created) = (draft.with_added_extension(WHOLE), record.created);
        if key.kind == EntryKind::Volumes {
            return parcel.receive(self, wire, draft, is_final).map(drop);
        }
        if files::exists(&whole)? && record_in(&draft)?.is_some_and(|earlier| earlier.created == created) {
            return Parcel::decline(wire);
        }
        remove_if_any(&whole)?;
        parcel.receive(self, wire, draft, true)?;
        Ok(files::write(&whole, b"")?)
    }

    /// The entries of the move that are in place. The note is gone if that was done while the source was forgotten.
    fn arrived(&self, it: &Move) -> Result<BTreeSet<Key>> {
        let (mut snapshots, mut entries) = (self.snapshots_by_volume()?, Vec::new());
        for key in keys_of(it) {
            entries
                .extend(self.read(&key)?.into_iter().chain(snapshots.remove(&self.pool.id(&key)).unwrap_or_default()));
        }
        Ok(entries
            .into_iter()
            .filter(|entry| entry.record.former_nodes.last() == Some(&it.from))
            .map(|entry| entry.key)
            .collect())
    }

    fn check_is_free(&self, key: &Key) -> Result<()> {
        let namesake = |name| Err(MoveError::Namesake { node: self.pool.node().clone(), name }.into());
        self.read(key)?.map_or(Ok(()), |other| namesake(other.record.name))
    }

    fn incoming_folder(&self, id: &MoveId) -> PathBuf {
        self.join(INCOMING).join(id.to_string())
    }

    fn incoming(&self, id: &MoveId) -> Result<Option<Note>> {
        read_note(&self.incoming_folder(id).join(NOTE))
    }

    fn incoming_ids(&self) -> Result<Vec<MoveId>> {
        Ok(files::names_if_any(&self.join(INCOMING))?.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }
}
