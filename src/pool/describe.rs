//! Entries as a controller reports them, one by one and in lists.

use std::collections::BTreeMap;

use super::open::{NAMESPACE_FOLDER, NEARLY_FULL, RECORD};
use super::{Entry, EntryKind, Key, OpenPool, reserve};
use crate::host::space::Space;
use crate::host::{files, filesystem};
use crate::volume::{
    Binding, Birth, CONTESTED_MARK, Condition, ContentSource, Description, Error, ID_MARK, Listing, MANY_NODES,
    OWNER_MARK, Page, Result, Snapshot, Topology, Volume, VolumeId,
};

/// This exceeds the number of inodes that spending the reserve frees for a moment.
const FEW_INODES: u64 = 64;

impl OpenPool<'_> {
    /// A pointer is listed as a volume that is out of reach.
    pub fn list_volumes(&self, page: &Page) -> Result<Listing<Volume>> {
        let keys = self.keys_from(EntryKind::Volumes, page)?;
        page.fill(keys.filter_map(|key| self.inspect_key(&key).transpose()), |volume| volume.id.to_string())
    }

    pub fn volumes_up_to(&self, page: &Page, last: Option<&Key>) -> Result<BTreeMap<VolumeId, Volume>> {
        let keys = self.keys_from(EntryKind::Volumes, page)?.take_while(|key| last.is_none_or(|last| key <= last));
        keys.filter_map(|key| self.inspect_key(&key).transpose())
            .map(|found| found.map(|it| (it.id.clone(), it)))
            .collect()
    }

    pub fn list_snapshots(&self, of: Option<&VolumeId>, page: &Page) -> Result<Listing<Snapshot>> {
        let all = self.keys_from(EntryKind::Snapshots, page)?.filter_map(|key| self.sound_snapshot(&key));
        let wanted = all.filter(|found| !matches!((found, of), (Ok(snapshot), Some(of)) if *of != snapshot.source));
        page.fill(wanted, |snapshot| snapshot.id.to_string())
    }

    /// A damaged volume is still a volume, with an abnormal condition.
    pub fn inspect(&self, id: &VolumeId) -> Result<Volume> {
        if let Some(folder) = self.pool.folder(id) {
            return folder.describe(self.pool);
        }
        let key = self.pool.volume_key(id)?;
        let mut volume = self.inspect_key(&key)?.ok_or_else(|| Error::NoVolume(id.clone()))?;
        if volume.condition == Condition::Healthy {
            let entry = self.volume(id)?;
            volume.condition = self.condition_for(&entry)?;
            volume.description.has_quota = !entry.record.kind.is_device() && entry.store.is_limited(&entry);
            volume.description.binding = binding(entry)?;
            let pool = volume.description.pool.as_ref().map(|name| ("pool".into(), name.to_string()));
            volume.description.binding.parameters.extend(pool);
        }
        volume.is_contested = self.is_contested(&key);
        // Only this call is repeated while a workload frees space, so it refills the reserve.
        reserve::refill(&self.folder);
        Ok(volume)
    }

    fn is_contested(&self, key: &Key) -> bool {
        let folder = self.join(key.path()).join(NAMESPACE_FOLDER);
        files::revalidate(&folder);
        folder.join(CONTESTED_MARK).exists()
    }

    /// What the state of the pool's filesystem means for this volume.
    fn condition_for(&self, volume: &Entry) -> Result<Condition> {
        if let Some(supply) = self.pool.stores.supply()? {
            return Ok(supply.trouble.map_or(Condition::Healthy, Condition::Abnormal));
        }
        let Space { bytes, inodes } = Space::at(self.pool.path())?;
        let problem = if filesystem::recorded_errors(self.pool.path()) > 0 {
            "the pool's filesystem has met errors; look for their cause in the kernel log, then check it with e2fsck"
        } else if bytes.available < NEARLY_FULL.0 && !volume.store.is_reserved(volume)? {
            "the pool is full, so writes may fail; free some space in it"
        } else if !volume.record.kind.is_device() && inodes.total > 0 && inodes.available < FEW_INODES {
            "the pool is out of inodes, so new files may fail; delete some files in it"
        } else {
            return Ok(Condition::Healthy);
        };
        Ok(Condition::Abnormal(problem.into()))
    }

    fn inspect_key(&self, key: &Key) -> Result<Option<Volume>> {
        match self.read(key) {
            Ok(found) => found.map(|entry| self.describe(&entry)).transpose(),
            Err(error) => {
                let mut volume = self.bare_volume(key, Err(error))?;
                if let Some(pointer) = self.pointer(key) {
                    let Description { name, node, pool, .. } = &mut volume.description;
                    (*name, *node, *pool) =
                        (Some(pointer.name.as_str().into()), self.pool.owner().cloned(), Some(pointer.in_pool));
                }
                Ok(Some(volume))
            }
        }
    }

    fn bare_volume(&self, key: &Key, health: Result<()>) -> Result<Volume> {
        let condition = health.map_or_else(|error| Condition::Abnormal(error.to_string()), |()| Condition::Healthy);
        let topology = self.pool.owner().map(Topology::of_node).into_iter().collect();
        Ok(Volume { topology, condition, ..Volume::new(self.pool.id(key).parse()?) })
    }

    pub fn describe(&self, entry: &Entry) -> Result<Volume> {
        let volume = self.bare_volume(&entry.key, entry.check_content())?;
        let (size, origin) = (entry.record.size, entry.record.origin.clone());
        let (condition, is_superseded) = match self.why_superseded(entry)? {
            Some(reason) => (Condition::Abnormal(reason), true),
            None => (volume.condition, false),
        };
        let birth = entry.record.created.try_into().ok().map(Birth::Time);
        let is_exported = self.pool.owner().is_some() && entry.record.kind.is_device() && !entry.record.is_block;
        let (many_nodes, backups) = (entry.record.many_nodes.filter(|_| is_exported), entry.record.backups.clone());
        let context = many_nodes.map(|_| (MANY_NODES.into(), "true".into())).into_iter().collect();
        let description = Description { birth, backups, is_superseded, many_nodes, ..self.description(entry) };
        Ok(Volume { size, origin, condition, context, description, ..volume })
    }

    pub fn as_snapshot(&self, entry: Entry) -> Result<Snapshot> {
        entry.check_content()?;
        let description = self.description(&entry);
        let Entry { id, folder, record, .. } = entry;
        let Some(ContentSource::Volume(source)) = record.origin else {
            return Err(Error::Damaged { id, problem: format!("its {RECORD} names no volume"), folder });
        };
        Ok(Snapshot { id: id.parse()?, source, size: record.size, created: record.created, description })
    }

    fn description(&self, entry: &Entry) -> Description {
        Description {
            name: Some(entry.record.name.as_str().to_owned()),
            claim: entry.record.claim.clone(),
            kind: Some(entry.record.kind),
            node: self.pool.owner().cloned(),
            pool: self.pool.home().map(|_| self.pool.name().clone()),
            is_encrypted: entry.record.encrypted,
            location: Some(entry.store.location(entry)),
            ..Description::default()
        }
    }

    /// CSI has no way to list a snapshot as damaged, so one is logged and left out.
    fn sound_snapshot(&self, key: &Key) -> Option<Result<Snapshot>> {
        match self.read_own(key).transpose()?.and_then(|entry| self.as_snapshot(entry)) {
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!(%error, "left a snapshot out of the list");
                None
            }
            other => Some(other),
        }
    }

    /// A page's token is the last id of the page before.
    fn keys_from(&self, kind: EntryKind, page: &Page) -> Result<impl Iterator<Item = Key>> {
        let last = page.token.as_ref().map(|token| Key::from_id(kind, token).ok_or(Error::BadToken)).transpose()?;
        let owner = self.pool.owner().cloned();
        let is_later = move |key: &Key| last.as_ref().is_none_or(|(last, its_owner)| (key, &owner) > (last, its_owner));
        Ok(self.keys(kind)?.into_iter().filter(is_later))
    }
}

fn binding(Entry { folder, record, .. }: Entry) -> Result<Binding> {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim().to_owned();
    let mark = |name| files::read(&folder.join(NAMESPACE_FOLDER).join(name)).map(|found| found.map(text));
    let (nomad_namespace, nomad_id) = (mark(OWNER_MARK)?, mark(ID_MARK)?);
    Ok(Binding {
        parameters: record.parameters(),
        class: record.class,
        is_block: record.is_block,
        filesystem: record.filesystem,
        nomad_namespace,
        nomad_id,
    })
}
