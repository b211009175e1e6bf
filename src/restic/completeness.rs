//! Whether the repository has all that a backup needs, as far as that shows without reading a file's content.
//!
//! `rustic_core` builds on an earlier backup without looking, so damage would pass from one backup to the next unseen.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rustic_core::repofile::BlobType;
use rustic_core::{Id, TreeId};
use serde_json::json;

use super::adapter::damaged;
use super::fetch::Blobs;
use super::opening::Opened;
use super::storage::{Kind, id_of};
use crate::volume::Result;

impl Opened {
    /// Fails unless each blob under `roots` is indexed, in a pack that is there and long enough. It needs the lock.
    ///
    /// A file can have the same bytes as a folder's listing, as `{"nodes":[]}` has. The library then stores or keeps only
    /// one of the two blobs, and restic needs both, so the other is added here.
    pub fn ensure_complete(&self, roots: impl IntoIterator<Item = TreeId>) -> Result<()> {
        // In this order, since a pack is written before its index.
        let (blobs, packs) = (Blobs::of(self)?, BTreeMap::from_iter(self.adapter.storage.list(Kind::Pack)?));
        let (mut seen, mut twins) = (BTreeSet::from_iter(roots), BTreeSet::new());
        let mut waiting = Vec::from_iter(seen.iter().copied());
        let mut expect = |kind: BlobType, id: Id| {
            let (pack, end) = blobs.place(kind, id)?.end();
            match packs.get(&pack) {
                None => return Err(damaged(Kind::Pack, &pack, "is missing")),
                Some(size) if *size < end => return Err(damaged(Kind::Pack, &pack, "has been cut")),
                Some(_) => {}
            }
            if blobs.find(kind, id).is_none() && twins.insert(id) {
                self.add_blob(kind, &blobs.read(kind, id)?)?;
            }
            Ok(())
        };
        while let Some(tree) = waiting.pop() {
            expect(BlobType::Tree, *tree)?;
            for node in blobs.tree(tree)?.nodes {
                node.content.iter().flatten().try_for_each(|id| expect(BlobType::Data, **id))?;
                waiting.extend(node.subtree.filter(|id| seen.insert(*id)));
            }
        }
        Ok(())
    }

    /// In a pack of its own. See <https://restic.readthedocs.io/en/stable/100_references.html#pack-format>.
    fn add_blob(&self, kind: BlobType, plain: &[u8]) -> Result<()> {
        let (id, sealed, is_tree) = (id_of(plain), self.cipher.seal_bytes(plain)?, kind == BlobType::Tree);
        let (length, digest) = (|bytes: &Bytes| (bytes.len() as u32).to_le_bytes(), hex::decode(id.to_hex().as_str()));
        let entry = [&[u8::from(is_tree)][..], &length(&sealed), &digest.unwrap_or_default()].concat();
        let header = self.cipher.seal_bytes(&entry)?;
        let pack = Bytes::from([&sealed[..], &header, &length(&header)].concat());
        let blob = json!({ "id": id, "type": kind, "offset": 0, "length": sealed.len() });
        let index = self.cipher.seal(&json!({ "packs": [{ "id": id_of(&pack), "blobs": [blob] }] }))?;
        self.adapter.write(Kind::Pack, &id_of(&pack), pack, is_tree)?;
        self.adapter.write(Kind::Index, &id_of(&index), index, true)
    }
}
