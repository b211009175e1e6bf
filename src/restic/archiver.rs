//! Turns a volume's entries into restic's trees, and reads only the files that differ from an earlier backup's.
//!
//! `rustic_core` has an archiver too. It passes over what it cannot read, and builds its chunker's tables anew for each
//! file, which made it half as fast as restic on small ones.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use fastcdc::v2020::{Normalization, StreamCDC};
use rayon::prelude::*;
use rustic_core::repofile::{BlobType, Metadata, Node, Tree};
use rustic_core::{DataId, TreeId};

use super::opening::Opened;
use super::packer::{Packer, Stock};
use super::source::{Content, Item, Source};
use crate::host::Context;
use crate::volume::{BackupError, Result, Size};

/// The least, the usual and the greatest length of a chunk. Other values would make every file upload anew.
const CHUNK_BYTES: [usize; 3] = [256 << 10, 1 << 20, 4 << 20];
/// Restic makes holes only in a file that has a chunk of exactly so many zeros.
const ZERO_CHUNK_BYTES: usize = 512 << 10;
/// Each holds a file descriptor, and two batches are in hand at a time.
const BATCH: usize = 200;

/// Gives the top tree, and the size of the files. A file with several names counts once.
pub fn archive(repository: &Opened, stock: &Stock, source: Source, earlier: Option<TreeId>) -> Result<(TreeId, Size)> {
    let packer = Packer::new(repository, stock);
    let mut changes = Changes { source, stock, levels: Vec::new(), linked: BTreeSet::new(), bytes: 0 };
    changes.enter(earlier)?;
    // The repository's polynomial is secret, so the chunks' lengths give no known file away.
    let seed = repository.rustic.config().poly().unwrap_or_default();
    let (mut trees, mut batch) = (Trees { packer: &packer, open: Vec::new(), top: Vec::new() }, changes.next_batch()?);
    while !batch.is_empty() {
        let store = || batch.par_iter_mut().with_max_len(4).try_for_each(|item| store_content(&packer, seed, item));
        let (next, stored) = rayon::join(|| changes.next_batch(), store);
        stored?;
        batch.into_iter().try_for_each(|item| trees.add(item))?;
        batch = next?;
    }
    let top = trees.finish()?;
    packer.finish().map(|()| (top, Size(changes.bytes)))
}

/// Takes from the earlier backup the content of each file that has not changed since.
struct Changes<'a> {
    source: Source,
    stock: &'a Stock,
    /// The earlier entries of each folder that the walk is in.
    levels: Vec<BTreeMap<String, Node>>,
    linked: BTreeSet<(u64, u64)>,
    bytes: u64,
}

impl Changes<'_> {
    /// A listing that a repair has dropped only costs the reading of its files. One that cannot be read is an error,
    /// since the new backup might share it.
    fn enter(&mut self, earlier: Option<TreeId>) -> Result<()> {
        let nodes = match earlier {
            Some(id) if self.stock.has(BlobType::Tree, *id)? => self.stock.blobs.tree(id)?.nodes,
            _ => Vec::new(),
        };
        self.levels.push(nodes.into_iter().map(|node| (node.name.clone(), node)).collect());
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Vec<Item>> {
        let mut batch = Vec::new();
        while batch.len() < BATCH
            && let Some(mut item) = self.source.next()?
        {
            self.levels.truncate(item.depth + 1);
            let earlier = self.levels.last_mut().and_then(|level| level.remove(&item.node.name));
            let Metadata { size, links, device_id, inode, .. } = item.node.meta;
            let counts = !item.is_manifest() && (links < 2 || self.linked.insert((device_id, inode)));
            self.bytes += if counts { size } else { 0 };
            if item.node.is_dir() {
                self.enter(earlier.and_then(|node| node.subtree))?;
            } else if let Some(ids) = earlier.filter(|it| is_unchanged(it, &item.node)).and_then(|it| it.content)
                && ids.iter().try_fold(true, |all, id| self.stock.has(BlobType::Data, **id).map(|has| all && has))?
            {
                (item.node.content, item.content) = (Some(ids), None);
            }
            batch.push(item);
        }
        Ok(batch)
    }
}

/// The inode counts, since renaming a folder leaves its files' times as they were.
fn is_unchanged(earlier: &Node, now: &Node) -> bool {
    let marks = |Node { meta, .. }: &Node| (meta.size, meta.mtime, meta.ctime, meta.inode);
    earlier.is_file() && now.is_file() && now.meta.ctime.is_some() && marks(earlier) == marks(now)
}

fn store_content(packer: &Packer, seed: u64, item: &mut Item) -> Result<()> {
    let Some(content) = item.content.take() else { return Ok(()) };
    let (shown, [least, usual, most]) = (content.shown.clone(), CHUNK_BYTES);
    let store = |chunk: io::Result<Vec<u8>>| {
        let chunk = chunk.doing(|| format!("read {shown:?}"))?;
        Result::Ok((chunk.len() as u64, store_chunk(packer, &chunk)?))
    };
    let chunks = if item.node.meta.size <= least as u64 {
        vec![store(read_whole(content, item.node.meta.size))?]
    } else {
        let cut = StreamCDC::with_level_and_seed(content, least, usual, most, Normalization::Level1, seed);
        let numbered = cut.map(|chunk| Ok(chunk?.data)).enumerate().par_bridge();
        let stored = numbered.map(|(number, chunk)| Ok((number, store(chunk)?)));
        stored.collect::<Result<BTreeMap<_, _>>>()?.into_values().collect()
    };
    // A workload may have cut the file meanwhile.
    item.node.meta.size = chunks.iter().map(|(length, _)| length).sum();
    item.node.content = Some(chunks.into_iter().flat_map(|(_, ids)| ids).collect());
    Ok(())
}

fn read_whole(mut content: Content, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize + 1);
    content.read_to_end(&mut bytes).map(|_| bytes)
}

/// Most of a raw volume may be zeros, whose digest need not be worked out again and again.
fn store_chunk(packer: &Packer, chunk: &[u8]) -> Result<Vec<DataId>> {
    let is_zeros = chunk.first() == Some(&0) && chunk[1..] == chunk[..chunk.len() - 1];
    let (zeros, rest) = chunk.split_at(if is_zeros { chunk.len() / ZERO_CHUNK_BYTES * ZERO_CHUNK_BYTES } else { 0 });
    let mut ids = Vec::new();
    for (blob, count) in
        [(zeros.get(..ZERO_CHUNK_BYTES).unwrap_or_default(), zeros.len() / ZERO_CHUNK_BYTES), (rest, 1)]
    {
        if !blob.is_empty() {
            ids.extend(std::iter::repeat_n(DataId::from(packer.add(BlobType::Data, blob)?), count));
        }
    }
    Ok(ids)
}

/// Stores each folder's listing once its last entry has come.
struct Trees<'a> {
    packer: &'a Packer<'a>,
    /// The folders that the walk is in, each with its entries so far.
    open: Vec<(Node, Vec<Node>)>,
    top: Vec<Node>,
}

impl Trees<'_> {
    fn add(&mut self, Item { depth, node, .. }: Item) -> Result<()> {
        self.close_to(depth)?;
        if node.is_dir() {
            self.open.push((node, Vec::new()))
        } else {
            self.innermost().push(node)
        }
        Ok(())
    }

    fn finish(mut self) -> Result<TreeId> {
        self.close_to(0)?;
        let top = std::mem::take(&mut self.top);
        self.store(top)
    }

    fn close_to(&mut self, depth: usize) -> Result<()> {
        while self.open.len() > depth
            && let Some((mut folder, entries)) = self.open.pop()
        {
            folder.subtree = Some(self.store(entries)?);
            self.innermost().push(folder);
        }
        Ok(())
    }

    fn innermost(&mut self) -> &mut Vec<Node> {
        self.open.last_mut().map_or(&mut self.top, |(_, entries)| entries)
    }

    fn store(&self, nodes: Vec<Node>) -> Result<TreeId> {
        let (json, _) = Tree { nodes }.serialize().map_err(|error| BackupError::WorkerFailed(error.to_string()))?;
        self.packer.add(BlobType::Tree, &json).map(TreeId::from)
    }
}
