//! Puts blobs into packs, and packs into the index, from any number of threads.
//!
//! See <https://restic.readthedocs.io/en/stable/100_references.html#pack-format>.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use bytes::Bytes;
use rustic_core::Id;
use rustic_core::repofile::BlobType;
use serde::Serialize;
use zstd::bulk::{Compressor, Decompressor};

use super::adapter::damaged;
use super::fetch::Blobs;
use super::opening::Opened;
use super::storage::{Kind, id_of};
use crate::host::Context;
use crate::volume::{BackupError, Mutex, Result};

/// It is small, since each thread may hold a pack while it uploads.
pub const PACK_BYTES: usize = 8 << 20;
/// The index is written as a backup goes, so that the next try after a kill need not upload everything again.
const PACKS_IN_INDEX: usize = 64;
const BLOBS_IN_INDEX: usize = 20_000;
const COMPRESSION_LEVEL: i32 = 2;

pub struct Packer<'a> {
    repository: &'a Opened,
    stock: &'a Stock,
    added: Mutex<BTreeSet<(BlobType, Id)>>,
    /// One for files' contents and one for folders' listings, which restic keeps apart.
    open: [Mutex<Pack>; 2],
    unindexed: Mutex<Vec<Pack>>,
}

/// What the repository had at one moment. It stays there for as long as the lock is held.
pub struct Stock {
    pub blobs: Blobs,
    packs: BTreeMap<Id, u32>,
}

#[derive(Default, Serialize)]
struct Pack {
    id: Id,
    blobs: Vec<Blob>,
    #[serde(skip)]
    content: Vec<u8>,
}

#[derive(Serialize)]
struct Blob {
    id: Id,
    #[serde(rename = "type")]
    kind: BlobType,
    offset: usize,
    length: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    uncompressed_length: Option<u32>,
}

impl Stock {
    pub fn of(repository: &Opened) -> Result<Self> {
        // In this order, since a pack is written before its index.
        Ok(Self {
            blobs: Blobs::of(repository)?,
            packs: repository.adapter.storage.list(Kind::Pack)?.into_iter().collect(),
        })
    }

    /// Fails if the index promises what no pack has, since a backup that counted on it could not be restored.
    pub fn has(&self, kind: BlobType, id: Id) -> Result<bool> {
        let Some((pack, end)) = self.blobs.find(kind, id).map(|place| place.end()) else { return Ok(false) };
        match self.packs.get(&pack) {
            None => Err(damaged(Kind::Pack, &pack, "is missing")),
            Some(size) if *size < end => Err(damaged(Kind::Pack, &pack, "has been cut")),
            Some(_) => Ok(true),
        }
    }
}

impl<'a> Packer<'a> {
    pub fn new(repository: &'a Opened, stock: &'a Stock) -> Self {
        Self { repository, stock, added: Mutex::default(), open: Default::default(), unindexed: Mutex::default() }
    }

    /// The blob is in the repository once [`Self::finish`] has returned, unless any call has failed.
    pub fn add(&self, kind: BlobType, plain: &[u8]) -> Result<Id> {
        let id = id_of(plain);
        if self.stock.has(kind, id)? || !self.added.lock().insert((kind, id)) {
            return Ok(id);
        }
        let (sealed, uncompressed_length) = self.seal(plain)?;
        let mut pack = self.open[usize::from(kind == BlobType::Tree)].lock();
        let (offset, length) = (pack.content.len(), length_of(&sealed)?);
        pack.blobs.push(Blob { id, kind, offset, length, uncompressed_length });
        pack.content.extend_from_slice(&sealed);
        let full = (pack.content.len() >= PACK_BYTES).then(|| mem::take(&mut *pack));
        drop((pack, sealed));
        full.map_or(Ok(()), |pack| self.upload(pack)).map(|()| id)
    }

    pub fn finish(self) -> Result<()> {
        let rest = self.open.iter().map(|pack| mem::take(&mut *pack.lock()));
        rest.filter(|pack| !pack.blobs.is_empty()).try_for_each(|pack| self.upload(pack))?;
        let packs = mem::take(&mut *self.unindexed.lock());
        self.index(&packs)
    }

    /// Gives the length before compression, if that has helped. Like restic it reads the result back, since a blob that
    /// bad memory has spoilt would pass into every later backup.
    fn seal(&self, plain: &[u8]) -> Result<(Bytes, Option<u32>)> {
        thread_local!(static ZSTD: RefCell<(Compressor<'static>, Decompressor<'static>)> = RefCell::default());
        ZSTD.with_borrow_mut(|(compressor, decompressor)| {
            let compress =
                || compressor.set_compression_level(COMPRESSION_LEVEL).and_then(|()| compressor.compress(plain));
            let compressed =
                self.repository.compresses().then(compress).transpose().doing(|| "compress a blob".into())?;
            let compressed = compressed.filter(|it| it.len() < plain.len());
            let (cipher, is_compressed) = (&self.repository.cipher, compressed.is_some());
            let sealed = cipher.seal_bytes(compressed.as_deref().unwrap_or(plain))?;
            drop(compressed);
            let unpack = |stored: Vec<u8>| match is_compressed {
                true => decompressor.decompress(&stored, plain.len()).ok(),
                false => Some(stored),
            };
            if cipher.open(&sealed).and_then(unpack).as_deref() != Some(plain) {
                return Err(
                    BackupError::WorkerFailed("a blob did not read back; test this node's memory".into()).into()
                );
            }
            Ok((sealed, is_compressed.then(|| length_of(plain)).transpose()?))
        })
    }

    fn upload(&self, Pack { blobs, mut content, .. }: Pack) -> Result<()> {
        let mut header = Vec::new();
        for Blob { id, kind, length, uncompressed_length, .. } in &blobs {
            header.push(u8::from(*kind == BlobType::Tree) + 2 * u8::from(uncompressed_length.is_some()));
            header.extend([length].into_iter().chain(uncompressed_length).flat_map(|it| it.to_le_bytes()));
            header.extend(hex::decode(id.to_hex().as_str()).unwrap_or_default());
        }
        let header = self.repository.cipher.seal_bytes(&header)?;
        content.extend_from_slice(&[&header[..], &length_of(&header)?.to_le_bytes()].concat());
        let (id, is_metadata) = (id_of(&content), blobs.iter().any(|blob| blob.kind == BlobType::Tree));
        self.repository.adapter.write(Kind::Pack, &id, content.into(), is_metadata)?;

        let mut packs = self.unindexed.lock();
        packs.push(Pack { id, blobs, content: Vec::new() });
        let is_due =
            packs.len() >= PACKS_IN_INDEX || packs.iter().map(|pack| pack.blobs.len()).sum::<usize>() >= BLOBS_IN_INDEX;
        let due = if is_due { mem::take(&mut *packs) } else { Vec::new() };
        drop(packs);
        self.index(&due)
    }

    fn index(&self, packs: &[Pack]) -> Result<()> {
        if packs.is_empty() {
            return Ok(());
        }
        let (cipher, index) = (&self.repository.cipher, BTreeMap::from([("packs", packs)]));
        let sealed = if self.repository.compresses() { cipher.seal_compressed(&index) } else { cipher.seal(&index) }?;
        self.repository.adapter.write(Kind::Index, &id_of(&sealed), sealed, true)
    }
}

fn length_of(bytes: &[u8]) -> Result<u32> {
    let too_long = |_| BackupError::WorkerFailed("a folder has more entries than restic's format can list".into());
    Ok(bytes.len().try_into().map_err(too_long)?)
}
