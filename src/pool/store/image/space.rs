//! Room in the pool for the writes to an image.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::host::space::{self, Overwrite, Space};
use crate::host::{Context, tree};
use crate::pool::open::NEARLY_FULL;
use crate::pool::{Entry, reserve};
use crate::volume::{Error, ErrorKind, Result, Size, ThinDisk};

#[derive(Debug, thiserror::Error)]
#[error(
    "pool {pool:?} is too full for volume {id}: it has {free} free, and needs {wanted} to {purpose}; free some space \
     in the pool, then retry"
)]
struct NoRoom {
    pool: PathBuf,
    id: String,
    free: Size,
    wanted: Size,
    purpose: &'static str,
}

impl Entry {
    fn free(&self) -> Result<Size> {
        Ok(Size(Space::at(&self.folder)?.bytes.available))
    }

    /// Fails unless the pool can give the image `bytes` more, and is not full even then.
    fn demand(&self, bytes: u64, purpose: &'static str) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        if self.free()? < NEARLY_FULL {
            reserve::spend_half(self.pool_path());
        }
        let (free, wanted) = (self.free()?, Size(bytes.saturating_add(NEARLY_FULL.0)));
        if free >= wanted {
            return Ok(());
        }
        let cause = NoRoom { pool: self.pool_path().into(), id: self.id.clone(), free, wanted, purpose };
        Err(Error::Backend { kind: ErrorKind::Exhausted, cause: cause.into() })
    }

    /// The space that the pool would lose if the whole image were written.
    pub(super) fn unbacked_bytes(&self, image: &File) -> Result<u64> {
        let status = image.metadata().doing(|| format!("measure the image of {}", self.id))?;
        let holes = status.len().saturating_sub(status.blocks() * 512);
        Ok(match Overwrite::of(image)? {
            Overwrite::InPlace | Overwrite::Unknown => holes,
            Overwrite::InPlaceUnlessShared => holes + tree::shared_bytes(image)?,
            Overwrite::Elsewhere => status.len(),
        })
    }
}

impl ThinDisk for Entry {
    fn ensure_room(&self, bytes: u64, purpose: &'static str) -> Result<()> {
        if self.free()?.0 >= bytes.saturating_add(NEARLY_FULL.0) {
            return Ok(());
        }
        self.demand(bytes.min(self.unbacked_bytes(&self.open_image()?)?), purpose)
    }

    fn allocate(&self, ranges: &[Range<u64>], purpose: &'static str) -> Result<()> {
        // An allocation that fails halfway would leave the pool full.
        self.ensure_room(ranges.iter().map(|range| range.end - range.start).sum(), purpose)?;
        let image = self.open_image()?;
        for range in if Overwrite::of(&image)?.is_in_place() { ranges } else { &[] } {
            space::allocate(&image, range.clone()).doing(|| format!("find room for {} to {purpose}", self.id))?;
        }
        Ok(())
    }

    fn release_unwritten(&self) -> Result<()> {
        let image = self.open_image()?;
        if self.record.preallocate || !Overwrite::of(&image)?.is_in_place() {
            return Ok(());
        }
        Ok(space::release_unwritten(&image).doing(|| format!("free the unused space of {}", self.id))?)
    }
}
