//! A repository's files as `rustic_core` sees them.
//!
//! That library logs many a failure and goes on, which would pass damage for health. So every failure here also
//! raises the alarm, which ends the worker.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use rustic_core::{BytesList, ErrorKind, FileType, Id, ReadBackend, RusticError, RusticResult, WriteBackend};

use super::cache::Cache;
use super::lock::Lock;
use super::storage::{Kind, Storage, id_of};
use crate::host::Progress;
use crate::volume::{BackupError, Error, Mutex, Result};

/// What a worker's threads share with the one that answers the driver.
pub struct Watch {
    pub alarm: Box<dyn Fn(Error) + Send + Sync>,
    pub progress: Progress,
    pub lock: OnceLock<Arc<Lock>>,
}

impl Watch {
    fn raise(&self, error: Error) -> Box<RusticError> {
        let echo = RusticError::new(ErrorKind::Backend, error.to_string());
        (self.alarm)(error);
        echo
    }
}

pub struct Adapter {
    pub storage: Arc<dyn Storage>,
    pub watch: Arc<Watch>,
    cache: Option<Cache>,
    /// A check must see what the storage has.
    pub distrusts_cache: AtomicBool,
    /// As the library sees it. What it writes there reaches the storage only by our own hand.
    pub config: Mutex<Option<Bytes>>,
    pub uploaded: AtomicU64,
}

impl Adapter {
    pub fn new(storage: Arc<dyn Storage>, cache: Option<Cache>, watch: Arc<Watch>) -> Self {
        Self { storage, watch, cache, distrusts_cache: false.into(), config: Mutex::default(), uploaded: 0.into() }
    }

    fn cached(&self, id: &Id, range: Option<Range<u32>>) -> Option<Bytes> {
        self.cache.as_ref()?.get(id, range, self.distrusts_cache.load(Relaxed))
    }

    /// `None` if there is no such file. One that is there has been checked against its name.
    pub fn find(&self, kind: Kind, id: &Id, is_metadata: bool) -> Result<Option<Bytes>> {
        if let Some(content) = self.cached(id, None).filter(|_| is_metadata) {
            return Ok(Some(content));
        }
        let Some(content) = self.storage.read(kind, id, None)? else { return Ok(None) };
        if id_of(&content) != *id {
            return Err(damaged(kind, id, "has been changed or cut"));
        }
        self.cache.iter().filter(|_| is_metadata).for_each(|cache| cache.put(id, &content));
        Ok(Some(content))
    }

    pub fn read(&self, kind: Kind, id: &Id, is_metadata: bool) -> Result<Bytes> {
        self.find(kind, id, is_metadata)?.ok_or_else(|| damaged(kind, id, "is missing"))
    }

    /// A pack of metadata is fetched whole, since one part of it is seldom wanted alone.
    pub fn read_part(&self, pack: &Id, range: Range<u32>, is_metadata: bool) -> Result<Bytes> {
        let mut found = None;
        if is_metadata && self.cache.is_some() {
            found = self.cached(pack, Some(range.clone()));
            if found.is_none() {
                let whole = self.read(Kind::Pack, pack, true)?;
                found = whole.get(range.start as usize..range.end as usize).map(Bytes::copy_from_slice);
            }
        }
        let found =
            found.map_or_else(|| self.storage.read(Kind::Pack, pack, Some(range.clone())), |it| Ok(Some(it)))?;
        match found {
            Some(part) if part.len() == range.len() => Ok(part),
            Some(_) => Err(damaged(Kind::Pack, pack, "has been cut")),
            None => Err(damaged(Kind::Pack, pack, "is missing")),
        }
    }

    pub fn lock(&self) -> Result<&Lock> {
        Ok(self.watch.lock.get().ok_or(BackupError::LockLost)?)
    }

    pub fn write(&self, kind: Kind, id: &Id, content: Bytes, is_metadata: bool) -> Result<()> {
        self.lock()?.check()?;
        self.storage.write(kind, id, content.clone())?;
        self.uploaded.fetch_add(content.len() as u64, Relaxed);
        self.cache.iter().filter(|_| is_metadata).for_each(|cache| cache.put(id, &content));
        Ok(())
    }

    fn watched<T>(&self, outcome: Result<T>) -> RusticResult<T> {
        outcome.map_err(|error| self.watch.raise(error))
    }
}

pub fn damaged(kind: Kind, id: &Id, how: &str) -> Error {
    BackupError::Damaged(format!("its file {} {how}", kind.path(id))).into()
}

/// For a failure that the library finds by itself. Those of the storage have raised the alarm already.
pub fn explain(error: impl AsRef<RusticError>) -> Error {
    let text = error.as_ref().display_log().replace('\n', " ");
    BackupError::Damaged(format!("{:.500}", text.trim_start_matches("Error: "))).into()
}

fn kind_of(file: FileType) -> Kind {
    match file {
        FileType::Config => Kind::Config,
        FileType::Index => Kind::Index,
        FileType::Key => Kind::Key,
        FileType::Snapshot => Kind::Snapshot,
        FileType::Pack => Kind::Pack,
    }
}

impl ReadBackend for Adapter {
    fn location(&self) -> String {
        "the repository".into()
    }

    fn list_with_size(&self, file: FileType) -> RusticResult<Vec<(Id, u32)>> {
        match kind_of(file) {
            Kind::Config => Ok(self.config.lock().as_ref().map(|_| (Id::default(), 0)).into_iter().collect()),
            kind => self.watched(self.storage.list(kind)),
        }
    }

    fn read_full(&self, file: FileType, id: &Id) -> RusticResult<Bytes> {
        match kind_of(file) {
            Kind::Config => Ok(self.config.lock().clone().unwrap_or_default()),
            kind => self.watched(self.read(kind, id, matches!(kind, Kind::Index | Kind::Snapshot))),
        }
    }

    fn read_partial(&self, _: FileType, id: &Id, is_metadata: bool, offset: u32, length: u32) -> RusticResult<Bytes> {
        self.watched(self.read_part(id, offset..offset.saturating_add(length), is_metadata))
    }

    fn warmup_path(&self, file: FileType, id: &Id) -> String {
        kind_of(file).path(id)
    }
}

impl WriteBackend for Adapter {
    fn write_bytes(&self, file: FileType, id: &Id, is_metadata: bool, content: BytesList) -> RusticResult<()> {
        let mut joined = Vec::with_capacity(content.size());
        content.into_vec().into_iter().for_each(|part| joined.extend_from_slice(&part));
        match kind_of(file) {
            Kind::Config => *self.config.lock() = Some(joined.into()),
            kind => self.watched(self.write(kind, id, joined.into(), is_metadata || kind == Kind::Index))?,
        }
        Ok(())
    }

    fn remove(&self, file: FileType, id: &Id, _: bool) -> RusticResult<()> {
        self.watched(self.lock().and_then(Lock::check).and_then(|()| self.storage.remove(kind_of(file), id)))
    }
}
