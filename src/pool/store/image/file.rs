//! The image file of an entry.

use std::fs::File;
use std::iter::once;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use crate::host::filesystem::Allocation;
use crate::host::{self, Context, space};
use crate::pool::Entry;
use crate::volume::{Error, Result, Size};

const CANNOT_PREALLOCATE: &str = "the pool's filesystem cannot reserve space, as it has no fallocate (NFS has it from \
                                  version 4.2); mount the pool with vers=4.2, or leave out preallocate";

const REFILL_STEP: u64 = 16 << 20;

impl Entry {
    /// For a moment after another node has extended the image, this one may have the old length cached.
    pub(super) fn reaches_its_size(&self) -> Result<bool> {
        let length = || File::open(self.content()).and_then(|image| image.metadata()).map_or(0, |found| found.len());
        Ok(host::wait_briefly(|| Ok(length() >= self.record.size.0))?)
    }

    pub(super) fn open_image(&self) -> Result<File> {
        self.image(false)
    }

    pub(super) fn create_image(&self) -> Result<File> {
        self.image(true)
    }

    fn image(&self, create: bool) -> Result<File> {
        let path = self.content();
        let mut options = File::options();
        options.read(true).write(true).create_new(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        Ok(options.open(&path).doing(|| format!("open {path:?}"))?)
    }

    /// Gives a reserved image all the blocks that it lacks.
    pub(super) fn reserve(&self, image: &File) -> Result<()> {
        if !self.record.preallocate {
            return Ok(());
        }
        let action = || format!("reserve {} for the image of {}", self.record.size, self.id);
        let (found, Size(size)) = (image.metadata().doing(action)?, self.record.size);
        if found.len() == 0 {
            space::set_no_cow(image).doing(action)?;
        }
        // Xfs wants as much free space as it is asked for, even for blocks that the file has. So holes are filled in steps.
        let has_holes = found.blocks() * 512 < found.len();
        let steps = (0..if has_holes { found.len() } else { 0 }).step_by(REFILL_STEP as usize);
        let ranges = steps.map(|start| start..found.len().min(start + REFILL_STEP)).chain(once(found.len()..size));
        for range in ranges.filter(|range| !range.is_empty()) {
            if !space::allocate(image, range).doing(action)? {
                return Err(Error::Unsupported(CANNOT_PREALLOCATE.into()));
            }
        }
        if found.len() < size {
            space::update_free_space(image).doing(action)?;
        }
        self.lengthen(image)
    }

    pub(super) fn allocation(&self) -> Allocation {
        if self.record.preallocate { Allocation::Full } else { Allocation::Sparse }
    }

    /// An image never shrinks.
    pub(super) fn lengthen(&self, image: &File) -> Result<()> {
        let Size(bytes) = self.record.size;
        let lengthen = || if image.metadata()?.len() < bytes { image.set_len(bytes) } else { Ok(()) };
        Ok(lengthen().doing(|| format!("make the image of {} {} large", self.id, self.record.size))?)
    }

    /// Brings the image up to the record's size, durably.
    pub(super) fn extend(&self, image: &File) -> Result<()> {
        self.reserve(image)?;
        self.lengthen(image)?;
        Ok(image.sync_all().doing(|| format!("sync the image of {}", self.id))?)
    }
}
