//! Copying the bytes of a disk image, so that the copy shares no block with it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, SeekFrom, fadvise};

use super::tree::contents::{BUFFER, Pieces, nonzero_runs, steps};
use super::{Context, Result};

/// Bounds the memory that a map takes: shorter holes than this share of the file count as data.
const MAX_RANGES: u64 = 1 << 16;
const BLOCK: usize = 4096;

/// Where files may hold data.
pub struct DataMap {
    ranges: Vec<Range<u64>>,
    /// Not counting the short holes within the ranges.
    pub data_bytes: u64,
    pub file_bytes: u64,
}

impl DataMap {
    /// Made before any of the file is read. Reserved blocks count as data once they are cached, so a map that was made
    /// on the way would follow the readahead through the whole file.
    pub fn of(file: &File) -> Result<Self> {
        let survey = || {
            let length = rustix::fs::seek(file, SeekFrom::End(0))?;
            let (mut map, mut pieces) =
                (Self { ranges: Vec::new(), data_bytes: 0, file_bytes: length }, Pieces::new(file, length));
            while let Some((offset, size)) = pieces.advance()? {
                map.data_bytes += size as u64;
                map.add(offset..offset + size as u64, length / MAX_RANGES);
            }
            io::Result::Ok(map)
        };
        survey().doing(|| "find the data in the image".into())
    }

    fn add(&mut self, data: Range<u64>, gap: u64) {
        match self.ranges.last_mut() {
            Some(last) if data.start <= last.end + gap => last.end = last.end.max(data.end),
            _ => self.ranges.push(data),
        }
    }

    /// Where either has data.
    pub fn union(mut self, other: Self) -> Self {
        let mut all = [std::mem::take(&mut self.ranges), other.ranges].concat();
        all.sort_unstable_by_key(|range| range.start);
        all.into_iter().for_each(|range| self.add(range, 0));
        self
    }

    pub fn truncate(&mut self, length: u64) {
        self.ranges.retain_mut(|range| {
            range.end = range.end.min(length);
            !range.is_empty()
        });
    }

    /// How much a pass over the map reads.
    pub fn covered_bytes(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// The offset and size of each buffer's worth.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, usize)> {
        self.ranges.iter().cloned().flat_map(steps)
    }

    /// Makes `to` equal to `from` within the map, writing only the blocks that differ. If `is_blank`, `to` is known to
    /// be zeros there and is not read. `after_each` gets each piece and the bytes written for it. Does not sync.
    pub fn copy(
        &self,
        from: &File,
        to: &File,
        is_blank: bool,
        mut after_each: impl FnMut(Range<u64>, u64) -> io::Result<()>,
    ) -> Result<()> {
        let (mut wanted, mut found) = (vec![0; BUFFER], vec![0; if is_blank { 0 } else { BUFFER }]);
        let copy = |(offset, size): (u64, usize)| {
            let wanted = &mut wanted[..size];
            from.read_exact_at(wanted, offset)?;
            let runs = if is_blank {
                nonzero_runs(wanted)
            } else {
                to.read_exact_at(&mut found[..size], offset)?;
                differing_blocks(wanted, &found)
            };
            runs.iter().try_for_each(|run| to.write_all_at(&wanted[run.clone()], offset + run.start as u64))?;
            after_each(offset..offset + size as u64, runs.iter().map(|run| run.len() as u64).sum())
        };
        self.pieces().try_for_each(copy).doing(|| "copy the image".into())
    }
}

/// Calls `work` for each part of `range` that may hold data.
pub fn for_each_piece(
    file: &File,
    range: Range<u64>,
    mut work: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    let mut pieces = Pieces::within(file, range);
    while let Some((offset, size)) = pieces.advance()? {
        work(offset..offset + size as u64)?;
    }
    Ok(())
}

fn differing_blocks(wanted: &[u8], found: &[u8]) -> Vec<Range<usize>> {
    let blocks = (0..wanted.len()).step_by(BLOCK).map(|start| start..wanted.len().min(start + BLOCK));
    blocks.filter(|block| wanted[block.clone()] != found[block.clone()]).collect()
}

/// Drops the file's clean pages. An image's workload has its own cache of them.
pub fn forget_cache(file: &File) {
    let _ = fadvise(file, 0, None, Advice::DontNeed);
}

/// For a reader that looks at a few places, and must not make reserved blocks look like data.
pub fn read_no_further(file: &File) {
    let _ = fadvise(file, 0, None, Advice::Random);
}
