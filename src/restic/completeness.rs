//! Whether the repository has all that its backups need, as far as that shows without reading a file's content.

use std::collections::BTreeSet;

use rustic_core::repofile::BlobType;
use rustic_core::{Id, TreeId};

use super::opening::Opened;
use super::packer::{Packer, Stock};
use crate::volume::Result;

impl Opened {
    /// Fails unless each blob under `roots` is indexed, in a pack that is there and long enough. It needs the lock.
    ///
    /// A file can have the same bytes as a folder's listing, as `{"nodes":[]}` has. The library's prune then keeps only one
    /// of the two blobs, and restic needs both, so the other is added again here.
    pub fn ensure_complete(&self, roots: Vec<TreeId>) -> Result<()> {
        let (stock, mut seen) = (Stock::of(self)?, BTreeSet::from_iter(roots));
        let (packer, mut waiting) = (Packer::new(self, &stock), Vec::from_iter(seen.iter().copied()));
        let expect = |kind: BlobType, id: Id| match stock.has(kind, id)? {
            true => Ok(()),
            false => packer.add(kind, &stock.blobs.read(kind, id)?).map(drop),
        };
        while let Some(tree) = waiting.pop() {
            expect(BlobType::Tree, *tree)?;
            for node in stock.blobs.tree(tree)?.nodes {
                node.content.iter().flatten().try_for_each(|id| expect(BlobType::Data, **id))?;
                waiting.extend(node.subtree.filter(|id| seen.insert(*id)));
            }
        }
        packer.finish()
    }
}
