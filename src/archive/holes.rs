//! Finding where a file has data, since an archive lists the extents before their bytes.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::{BLOCK, Layout};
use crate::host::tree::contents::{BUFFER, Pieces, nonzero_runs, read_padded, steps};

/// Bounds the memory that one map takes. Past this, the smallest holes count as data.
const MAX_EXTENTS: usize = 1 << 17;

/// `sectors` is the space that the file takes up. The whole file may be read, which stops if `may_go_on` fails.
pub fn find_data(
    file: &File,
    (length, sectors): (u64, u64),
    buffer: &mut [u8],
    mut may_go_on: impl FnMut() -> io::Result<()>,
) -> io::Result<Layout> {
    let (mut map, mut pieces) = (Map::new(length), Pieces::new(file, length));
    while let Some((offset, size)) = pieces.advance()? {
        map.add(offset..offset + size as u64);
    }
    // Block devices and some filesystems cannot say where their holes are.
    if map.layout == Layout::dense(length) && length > BUFFER as u64 && sectors < length / 512 {
        map = Map::new(length);
        for (offset, size) in steps(0..length) {
            may_go_on()?;
            for run in nonzero_runs(read_padded(file, offset, &mut buffer[..size])?) {
                map.add(offset + run.start as u64..offset + run.end as u64);
            }
        }
    }
    Ok(map.layout)
}

struct Map {
    layout: Layout,
    /// Holes up to this size are left out.
    ignored_bytes: u64,
}

impl Map {
    fn new(length: u64) -> Self {
        Self { layout: Layout { length, extents: Vec::new() }, ignored_bytes: 0 }
    }

    /// Adds a range that follows all earlier ones, widened to whole blocks.
    fn add(&mut self, data: Range<u64>) {
        let (block, Layout { length, extents }) = (BLOCK as u64, &mut self.layout);
        let data = data.start / block * block..data.end.next_multiple_of(block).min(*length);
        if !extents.last_mut().is_some_and(|last| join(last, &data, self.ignored_bytes)) {
            extents.push(data);
        }
        while extents.len() > MAX_EXTENTS {
            self.ignored_bytes = (self.ignored_bytes * 2).max(block);
            extents.dedup_by(|next, last| join(last, next, self.ignored_bytes));
        }
    }
}

/// Extends `last` over `next` if they are at most `gap` apart, and returns whether it did.
fn join(last: &mut Range<u64>, next: &Range<u64>, gap: u64) -> bool {
    let is_near = next.start <= last.end + gap;
    if is_near {
        last.end = next.end;
    }
    is_near
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_that_overflows_gives_up_its_smallest_holes_and_no_data() {
        let mut map = Map::new(1 << 40);
        for pair in 0..MAX_EXTENTS as u64 {
            map.add(pair << 20..(pair << 20) + 1);
            map.add((pair << 20) + 8192..(pair << 20) + 12_288);
        }

        assert!(map.layout.extents.into_iter().eq((0..MAX_EXTENTS as u64).map(|n| n << 20..(n << 20) + 12_288)));
    }
}
