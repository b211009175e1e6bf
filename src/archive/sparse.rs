//! The map of a file with holes, in GNU tar's old format and in its pax formats.
//!
//! See <https://www.gnu.org/software/tar/manual/html_node/Sparse-Formats.html>.

use std::io;

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::{BLOCK, Block, Fault, Layout, pax};

/// A map is held in memory, where this many take 16 MiB.
const MAX_EXTENTS: usize = 1 << 20;

const BAD_MAP: Fault = Fault::Corrupt("the map of a file's holes is malformed");

/// Decimal lines, in whole blocks. GNU tar takes the file's length from an empty extent at its end.
pub fn encode(layout: &Layout) -> Vec<u8> {
    let extents = layout.extents.iter().map(|extent| (extent.start, extent.end - extent.start));
    let lines = extents.chain([(layout.length, 0)]).map(|(offset, size)| format!("{offset}\n{size}\n"));
    let mut map = lines.fold(format!("{}\n", layout.extents.len() + 1), |map, line| map + &line).into_bytes();
    map.resize(map.len().next_multiple_of(BLOCK), 0);
    map
}

/// Reads the map from the start of a member of `size` bytes.
pub fn read(length: u64, mut size: u64, mut next: impl FnMut() -> io::Result<Block>) -> io::Result<Layout> {
    let mut unread = Vec::new();
    let mut number = || -> io::Result<u64> {
        loop {
            match unread.iter().position(|byte| *byte == b'\n') {
                Some(end) => return Ok(pax::number(&unread.drain(..=end).as_slice()[..end]).ok_or(BAD_MAP)?),
                None if unread.len() > BLOCK => return Err(BAD_MAP.into()),
                None => size = size.checked_sub(BLOCK as u64).ok_or(BAD_MAP)?,
            }
            unread.extend(next()?);
        }
    };
    let mut layout = Layout { length, extents: Vec::new() };
    for _ in 0..number()? {
        add(&mut layout, number()?, number()?)?;
    }
    Ok(sized(layout, size)?)
}

/// Takes the map from a record, with commas between its numbers.
pub fn parse(length: u64, size: u64, map: &[u8]) -> Result<Layout, Fault> {
    let mut numbers = map.split(|byte| *byte == b',').filter(|digits| !digits.is_empty()).map(pax::number);
    let mut layout = Layout { length, extents: Vec::new() };
    while let Some(offset) = numbers.next() {
        add(&mut layout, offset.ok_or(BAD_MAP)?, numbers.next().flatten().ok_or(BAD_MAP)?)?;
    }
    sized(layout, size)
}

/// Reads the map from the header, and from the blocks that extend it.
pub fn read_old(header: &GnuHeader, size: u64, mut next: impl FnMut() -> io::Result<Block>) -> io::Result<Layout> {
    let mut layout = Layout { length: header.real_size().map_err(|_| BAD_MAP)?, extents: Vec::new() };
    let mut add_all = |slots: &[GnuSparseHeader]| {
        slots.iter().filter(|slot| !slot.is_empty()).try_for_each(|slot| {
            let (offset, size) = slot.offset().ok().zip(slot.length().ok()).ok_or(BAD_MAP)?;
            add(&mut layout, offset, size)
        })
    };
    add_all(&header.sparse)?;
    let (mut extension, mut goes_on) = (GnuExtSparseHeader::new(), header.is_extended());
    while goes_on {
        *extension.as_mut_bytes() = next()?;
        add_all(extension.sparse())?;
        goes_on = extension.is_extended();
    }
    Ok(sized(layout, size)?)
}

fn add(layout: &mut Layout, offset: u64, size: u64) -> Result<(), Fault> {
    let end = offset.checked_add(size).filter(|end| *end <= layout.length).ok_or(BAD_MAP)?;
    match layout.extents.last() {
        _ if size == 0 => return Ok(()),
        Some(last) if offset < last.end || !(last.end - last.start).is_multiple_of(BLOCK as u64) => {
            return Err(BAD_MAP);
        }
        _ if layout.extents.len() == MAX_EXTENTS => return Err(Fault::Unsupported("a file with over a million holes")),
        _ => layout.extents.push(offset..end),
    }
    Ok(())
}

fn sized(layout: Layout, stored_bytes: u64) -> Result<Layout, Fault> {
    if layout.stored_bytes() == stored_bytes { Ok(layout) } else { Err(BAD_MAP) }
}
