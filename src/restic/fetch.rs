//! Fetches blobs ahead of their use, in few requests, and checks each against its id.
//!
//! The library reads one blob at a time, which for small files is a request for each.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, Scope, ScopedJoinHandle};

use bytes::{Buf, Bytes};
use rustic_core::repofile::{ALL_BLOB_TYPES, BlobType, Tree};
use rustic_core::{DataId, Id, IndexedFullStatus, TreeId};

use super::adapter::{Adapter, damaged, explain};
use super::cipher::Cipher;
use super::opening::Opened;
use super::storage::{Kind, id_of};
use crate::volume::{BackupError, Error, Result};

/// A batch is closed at this many bytes of distinct blobs, or at this many pieces.
const BATCH_BYTES: u64 = 4 << 20;
const BATCH_PIECES: usize = 2048;
const BATCHES_AHEAD: usize = 3;
/// Fetching this much in vain costs less than another request.
const WIDEST_GAP: u32 = 64 << 10;

pub struct Blobs {
    adapter: Arc<Adapter>,
    cipher: Arc<Cipher>,
    index: rustic_core::Repository<IndexedFullStatus>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pack: Id,
    offset: u32,
    length: u32,
    is_compressed: bool,
    pub plain_bytes: u32,
    id: Id,
}

impl Place {
    /// Its pack, and how long that must be.
    pub fn end(&self) -> (Id, u32) {
        (self.pack, self.range().end)
    }

    fn range(&self) -> Range<u32> {
        self.offset..self.offset.saturating_add(self.length)
    }
}

impl Blobs {
    pub fn of(repository: &Opened) -> Result<Self> {
        let (adapter, cipher) = (repository.adapter.clone(), repository.cipher.clone());
        Ok(Self { adapter, cipher, index: repository.reopen()?.to_indexed().map_err(explain)? })
    }

    pub fn find(&self, kind: BlobType, id: Id) -> Option<Place> {
        let entry = match kind {
            BlobType::Data => self.index.get_index_entry(&DataId::from(id)).ok()?,
            BlobType::Tree => self.index.get_index_entry(&TreeId::from(id)).ok()?,
        };
        let (at, plain_bytes) = (entry.location, entry.data_length());
        let is_compressed = at.uncompressed_length.is_some();
        Some(Place { pack: *entry.pack, offset: at.offset, length: at.length, is_compressed, plain_bytes, id })
    }

    /// A blob of the other kind will do, since an id is the digest of the bytes.
    pub fn place(&self, kind: BlobType, id: Id) -> Result<Place> {
        let found = [kind].into_iter().chain(ALL_BLOB_TYPES).find_map(|kind| self.find(kind, id));
        Ok(found.ok_or_else(|| BackupError::Damaged(format!("no index lists the blob {id}")))?)
    }

    pub fn read(&self, kind: BlobType, id: Id) -> Result<Bytes> {
        let place = self.place(kind, id)?;
        self.open(&place, &self.adapter.read_part(&place.pack, place.range(), kind == BlobType::Tree)?)
    }

    pub fn tree(&self, id: TreeId) -> Result<Tree> {
        let json = self.read(BlobType::Tree, *id)?;
        Ok(serde_json::from_slice(&json).map_err(|_| BackupError::Damaged(format!("the listing {id} is malformed")))?)
    }

    fn open(&self, place: &Place, sealed: &[u8]) -> Result<Bytes> {
        let unpack = |stored: Vec<u8>| match place.is_compressed {
            true => zstd::bulk::decompress(&stored, place.plain_bytes as usize).ok(),
            false => Some(stored),
        };
        let plain = self.cipher.open(sealed).and_then(unpack);
        let is_right = |plain: &Vec<u8>| plain.len() == place.plain_bytes as usize && id_of(plain) == place.id;
        plain.filter(is_right).map(Bytes::from).ok_or_else(|| damaged(Kind::Pack, &place.pack, "has been changed"))
    }

    fn fetch(&self, places: BTreeSet<Place>) -> Result<BTreeMap<Id, Bytes>> {
        let (places, mut blobs) = (Vec::from_iter(places), BTreeMap::new());
        let are_near = |one: &Place, next: &Place| {
            one.pack == next.pack && next.offset.saturating_sub(one.range().end) <= WIDEST_GAP
        };
        for run in places.chunk_by(are_near) {
            let (start, end) = (run[0].offset, run.iter().map(|place| place.range().end).max().unwrap_or_default());
            let stored = self.adapter.read_part(&run[0].pack, start..end, false)?;
            for place in run {
                let within = (place.offset - start) as usize..(place.range().end - start) as usize;
                blobs.insert(place.id, self.open(place, &stored[within])?);
            }
        }
        Ok(blobs)
    }

    /// `plan` lists notes and blobs, on a thread of its own. `take` gets them in that order.
    pub fn stream<N: Send, T>(
        &self,
        plan: impl FnOnce(&mut Plan<N>) -> Result<()> + Send,
        take: impl FnOnce(&mut Stream<N>) -> Result<T>,
    ) -> Result<T> {
        thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(BATCHES_AHEAD);
            let mut planned =
                Planner { blobs: self, scope, sender, pieces: Vec::new(), places: BTreeSet::new(), bytes: 0 };
            let planner = scope.spawn(move || plan(&mut |piece| planned.add(piece)).and_then(|()| planned.send()));
            let mut next = || batches.recv().ok().map(join).transpose();
            let taken = Stream::new(&mut next).run(take);
            drop(batches);
            // A plan that has failed ends the stream early, and a stream that is dropped fails the plan.
            match (taken, join(planner)) {
                (_, Err(error)) if matches!(BackupError::behind(&error), Some(BackupError::Damaged(_))) => Err(error),
                (taken, planned) => taken.and_then(|value| planned.map(|()| value)),
            }
        })
    }
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub enum Piece<N, B> {
    Note(N),
    Blob(B),
}

pub type Plan<'a, N> = dyn FnMut(Piece<N, Place>) -> Result<()> + 'a;
type Batch<N> = Vec<Piece<N, Bytes>>;

struct Planner<'scope, 'env, N> {
    blobs: &'env Blobs,
    scope: &'scope Scope<'scope, 'env>,
    sender: SyncSender<ScopedJoinHandle<'scope, Result<Batch<N>>>>,
    pieces: Vec<Piece<N, Place>>,
    places: BTreeSet<Place>,
    bytes: u64,
}

impl<'scope, N: Send + 'scope> Planner<'scope, '_, N> {
    fn add(&mut self, piece: Piece<N, Place>) -> Result<()> {
        if let Piece::Blob(place) = &piece
            && self.places.insert(*place)
        {
            self.bytes += u64::from(place.plain_bytes);
        }
        self.pieces.push(piece);
        if self.bytes >= BATCH_BYTES || self.pieces.len() >= BATCH_PIECES { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        let (blobs, pieces, places) = (self.blobs, std::mem::take(&mut self.pieces), std::mem::take(&mut self.places));
        self.bytes = 0;
        let fetching = self.scope.spawn(move || {
            let fetched = blobs.fetch(places)?;
            let fill = |piece| match piece {
                Piece::Note(note) => Piece::Note(note),
                Piece::Blob(Place { id, .. }) => Piece::Blob(fetched.get(&id).cloned().unwrap_or_default()),
            };
            Ok(pieces.into_iter().map(fill).collect())
        });
        self.sender.send(fetching).map_err(|_| Error::Cancelled("the restore".into()))
    }
}

pub struct Stream<'a, N> {
    next_batch: &'a mut dyn FnMut() -> Result<Option<Batch<N>>>,
    batch: std::vec::IntoIter<Piece<N, Bytes>>,
    blob: Bytes,
    /// Why [`Self::fill`] failed, which its own result has no room for.
    failure: Option<Error>,
}

impl<'a, N> Stream<'a, N> {
    fn new(next_batch: &'a mut dyn FnMut() -> Result<Option<Batch<N>>>) -> Self {
        Self { next_batch, batch: Vec::new().into_iter(), blob: Bytes::new(), failure: None }
    }

    fn run<T>(mut self, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        take(&mut self).map_err(|error| self.failure.take().unwrap_or(error))
    }

    pub fn next_piece(&mut self) -> Result<Option<Piece<N, Bytes>>> {
        loop {
            if let Some(piece) = self.batch.next() {
                return Ok(Some(piece));
            }
            let Some(batch) = (self.next_batch)()? else { return Ok(None) };
            self.batch = batch.into_iter();
        }
    }

    /// Takes the next bytes of the blobs that follow.
    pub fn fill(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            if self.blob.is_empty() {
                let next = self.next_piece().map_err(|error| self.failure = Some(error));
                let Ok(Some(Piece::Blob(blob))) = next else { return Err(io::ErrorKind::UnexpectedEof.into()) };
                self.blob = blob;
            }
            let (now, rest) = buffer.split_at_mut(self.blob.len().min(buffer.len()));
            self.blob.copy_to_slice(now);
            buffer = rest;
        }
        Ok(())
    }
}
