//! One entry on the wire: its record and marks, and then its data.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::files;
use crate::host::tree::Neighbours;
use crate::pool::account::Purpose;
use crate::pool::open::RECORD;
use crate::pool::record::{self, NEWEST_FORMAT, Record};
use crate::pool::store::Store;
use crate::pool::sync::{ReceiveOptions, Wire};
use crate::pool::{Entry, EntryKind, Key, OpenPool};
use crate::volume::{Error, PoolName, Result, Size, VolumeType};

/// The small files beside an entry's data, by their paths within its folder.
type Marks = BTreeMap<PathBuf, Vec<u8>>;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub key: Key,
    pub record: Record,
    marks: Marks,
    /// The pool that a move puts it in.
    #[serde(default, skip_serializing_if = "PoolName::is_default")]
    pub pool: PoolName,
}

impl Header {
    pub fn of(entry: &Entry) -> Result<Self> {
        Ok(Self {
            key: entry.key.clone(),
            record: entry.record.clone(),
            marks: marks_of(entry)?,
            pool: PoolName::default(),
        })
    }

    /// `entry` is the one that this was made of. With `is_hurried` its data is not measured first.
    pub fn send(self, wire: &mut Wire, entry: &Entry, is_hurried: bool) -> Result<()> {
        wire.send_json(&Some(self))?;
        if !wire.receive_json::<bool>()? {
            return Ok(());
        }
        let bytes = if is_hurried { 0 } else { entry.store.data_bytes(entry)? };
        wire.progress.begin(bytes);
        wire.send_json(&bytes)?;
        entry.store.send(entry, wire)
    }

    pub fn decline(wire: &mut Wire) -> Result<()> {
        wire.send_json(&false)
    }

    /// Makes its record one of this pool's. An image and a logical volume hold the same bytes.
    pub fn fit(&mut self, root: &OpenPool) -> Result<&'static dyn Store> {
        let (stores, record) = (root.pool.stores, &mut self.record);
        if record.format > NEWEST_FORMAT || matches!(record.kind, VolumeType::Disk | VolumeType::Unknown) {
            return Err(super::MoveError::NewerFormat.into());
        }
        let store = if record.kind.is_device() { stores.device() } else { stores.for_new(record.kind)? };
        record.size = Size(record.size.0.next_multiple_of(store.size_step()?));
        let is_volume = self.key.kind == EntryKind::Volumes;
        record.preallocate = store.properties().always_reserves || record.preallocate && is_volume;
        *record = record.clone().for_store(store.properties());
        Ok(store)
    }

    /// Makes `folder` a durable entry, and uses what an earlier call left there.
    pub fn receive(mut self, root: &OpenPool, wire: &mut Wire, folder: PathBuf, reads_back: bool) -> Result<Entry> {
        let store = self.fit(root)?;
        let draft = Entry { id: root.pool.id(&self.key), key: self.key, folder, record: self.record, store };
        wire.send_json(&true)?;
        let bytes = wire.receive_json()?;
        wire.progress.begin(bytes);

        let earlier = record_in(&draft.folder)?.filter(|earlier| earlier.created == draft.record.created);
        let reserved = earlier.as_ref().map_or(0, |earlier| earlier.size.0);
        let wanted = Size(if draft.record.preallocate { draft.record.size.0.saturating_sub(reserved) } else { 0 });
        let _for_data = match earlier {
            Some(_) => root.grant(wanted, Purpose::Move)?.spend(|| store.grow(&draft)).map(|()| None)?,
            None => {
                root.remove_draft(&draft.folder)?;
                store.space(root, &draft.record, false)?;
                // Another copy's room is counted twice while it is written, which errs on the safe side.
                let for_data = root.grant(Size(if draft.record.preallocate { 0 } else { bytes }), Purpose::Move)?;
                files::make_lasting_folder(&draft.folder)?;
                root.grant(wanted, Purpose::Move)?.spend(|| store.create(root, &draft))?;
                Some(for_data)
            }
        };
        let json = record::encode(&draft.record)?;
        if files::read(&draft.folder.join(RECORD))?.as_ref() != Some(&json) {
            files::replace(&draft.folder.join(RECORD), &json)?;
        }
        let neighbours = if draft.record.preallocate { Neighbours::None } else { Neighbours::Some };
        let received = store.receive(&draft, wire, earlier.is_none(), ReceiveOptions { neighbours, reads_back });
        match received.and_then(|()| set_marks(&draft, &self.marks)).and_then(|()| Ok(files::sync(&draft.folder)?)) {
            // After a failed write the cache shows data that the disk lacks, and the next pass would believe it.
            Err(error @ Error::Host(_)) => {
                files::remove(&draft.folder.join(RECORD))?;
                Err(error)
            }
            outcome => outcome.map(|()| draft),
        }
    }
}

/// `None` if there is none that can be read.
pub fn record_in(folder: &Path) -> Result<Option<Record>> {
    Ok(files::read(&folder.join(RECORD))?.and_then(|json| serde_json::from_slice(&json).ok()))
}

fn is_mark(entry: &Entry, name: &str) -> bool {
    !name.starts_with(RECORD) && name != entry.store.properties().content_name
}

fn marks_of(entry: &Entry) -> Result<Marks> {
    let mut marks = Marks::new();
    for name in files::names_in(&entry.folder)?.into_iter().filter(|name| is_mark(entry, name)) {
        let paths = match entry.folder.join(&name).is_dir() {
            true => files::names_in(&entry.folder.join(&name))?.iter().map(|it| Path::new(&name).join(it)).collect(),
            false => vec![name.into()],
        };
        for path in paths {
            marks.extend(files::read(&entry.folder.join(&path))?.map(|content| (path, content)));
        }
    }
    Ok(marks)
}

fn set_marks(draft: &Entry, marks: &Marks) -> Result<()> {
    if marks_of(draft)? == *marks {
        return Ok(());
    }
    for name in files::names_in(&draft.folder)?.iter().filter(|name| is_mark(draft, name)) {
        files::remove(&draft.folder.join(name))?;
    }
    for (path, content) in marks {
        match path.components().collect::<Vec<_>>()[..] {
            [Component::Normal(top)] if is_mark(draft, &top.to_string_lossy()) => {}
            [Component::Normal(top), Component::Normal(_)] if is_mark(draft, &top.to_string_lossy()) => {
                files::make_lasting_folder(&draft.folder.join(top))?;
            }
            _ => return Err(Error::BadField { field: "a file of the volume", problem: "leads out of it".into() }),
        }
        files::replace(&draft.folder.join(path), content)?;
    }
    Ok(())
}
