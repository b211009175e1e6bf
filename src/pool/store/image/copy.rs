//! Copies that show an image as it was at one instant, and hold up its writers as briefly as the node allows.
//!
//! Sparse images may share blocks for good. A reserved one shares none for longer than the copy runs, since a write to a
//! shared block needs room that anything else on the filesystem could have taken.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::mapping::Devices;
use super::original::Original;
use crate::host::image::{self, DataMap};
use crate::host::space::{self, Space};
use crate::host::{Context, Progress, tree};
use crate::node::is_unwritten_during;
use crate::pool::account::{Grant, Purpose};
use crate::pool::open::NEARLY_FULL;
use crate::pool::store::source::{Source, TRIES};
use crate::pool::{Entry, EntryKind, OpenPool};
use crate::volume::{Error, ErrorKind, Result, Size, Tearing};

#[derive(Debug, thiserror::Error)]
#[error(
    "volume {0} was written to by more than the {1} that the pool could spare during its copy; make room in the pool, or try when it is less busy"
)]
struct Overflow(String, Size);

struct Copy<'a> {
    pool: &'a OpenPool<'a>,
    source: &'a Entry,
    draft: &'a Entry,
    original: Original<'a>,
    to: File,
    progress: &'a Progress,
    /// Whether nothing has been written to `to` yet.
    is_blank: Cell<bool>,
    grant: Grant<'a>,
}

impl OpenPool<'_> {
    pub(super) fn copy_image(
        &self,
        Source { entry: source, lock, tearing, progress }: Source,
        draft: &Entry,
    ) -> Result<()> {
        // On a full pool, even a flush of the source may fail.
        if !draft.record.preallocate {
            self.ensure_room(NEARLY_FULL)?;
        }
        let (from, to) = (source.open_image()?, draft.open_image()?);
        let may_share = !source.record.preallocate && !draft.record.preallocate && self.has_reflinks();
        let needs_room = !may_share && !draft.record.preallocate;
        if needs_room && let Some(devices) = self.devices(&source.key)? {
            devices.top().flush()?;
        }
        image::forget_cache(&from);
        let wanted = if needs_room { DataMap::of(&from)?.data_bytes } else { 0 };
        let grant = self.grant(Size(wanted), Purpose::Copy)?;
        let copy = Copy {
            pool: self,
            source,
            draft,
            original: Original::new(self, source, from, lock),
            to,
            progress,
            is_blank: true.into(),
            grant,
        };
        tree::while_writing_back(&copy.to.try_clone().doing(|| "open the copy".into())?, || {
            for _ in 0..TRIES {
                if copy.attempt(may_share)? || tearing == Tearing::Allow {
                    return Ok(());
                }
            }
            Err(Error::KeptChanging(source.volume_id()?))
        })?;
        copy.original.unlock();
        copy.to.sync_all().doing(|| format!("sync the copy of {}", source.id))?;
        [&copy.original.from, &copy.to].into_iter().for_each(image::forget_cache);
        Ok(())
    }
}

impl Copy<'_> {
    /// Says whether the copy is of one instant.
    fn attempt(&self, may_share: bool) -> Result<bool> {
        self.original.lock()?;
        self.draft.take_steps_of(self.source)?;
        let devices = self.pool.devices(&self.source.key)?;
        // Any number of restores may read a snapshot at once.
        let is_idle_volume = devices.is_none() && self.source.key.kind == EntryKind::Volumes;
        let sole_user = is_idle_volume.then(|| self.pool.sole_user(self.source)).transpose()?;
        if may_share {
            return self.original.reflink(devices.as_ref(), &self.to);
        }
        drop(sole_user);
        let Some(devices) = devices else { return self.copy_idle() };
        if self.through_mapping(&devices)? {
            Ok(true)
        } else if self.pool.has_reflinks() {
            self.through_reflink(&devices)
        } else {
            self.copy_and_catch_up(&devices)
        }
    }

    fn copy_idle(&self) -> Result<bool> {
        let copy = || self.copy_bytes(&self.original.from, |_| Ok(()));
        if self.source.key.kind == EntryKind::Snapshots {
            copy().map(|()| true)
        } else {
            self.original.while_idle(copy)
        }
    }

    /// False if the kernel cannot take a snapshot of the device.
    fn through_mapping(&self, devices: &Devices) -> Result<bool> {
        let overflow = |budget| Error::Backend {
            kind: ErrorKind::Exhausted,
            cause: Overflow(self.source.id.clone(), budget).into(),
        };
        self.original.through_snapshot(devices, overflow, |view| self.copy_bytes(view.file(), |_| Ok(())))
    }

    /// Copies from a clone of the image, and gives up the clone's blocks on the way.
    fn through_reflink(&self, devices: &Devices) -> Result<bool> {
        // Writers need a new block for each shared one. Into a sparse copy, that comes out of the copy's own grant,
        // since the old block is freed once it has been copied.
        let overwrites = if self.draft.record.preallocate { DataMap::of(&self.original.from)?.data_bytes } else { 0 };
        let _grant = self.pool.grant(Size(overwrites), Purpose::Copy)?;
        let clone = self.original.file_for_clone()?;
        let copy = || {
            let is_whole = self.original.reflink(Some(devices), &clone)?;
            self.original.unlock();
            self.copy_bytes(&clone, |piece| Ok(space::punch_hole(&clone, piece)?)).map(|()| is_whole)
        };
        let outcome = copy();
        // The filesystem would free a closed file's blocks only later.
        clone.set_len(0).doing(|| "free a clone of the image".into())?;
        outcome
    }

    /// With nothing to hold an instant, writers wait while the copy is compared with the image.
    fn copy_and_catch_up(&self, devices: &Devices) -> Result<bool> {
        let (device, copy) = (devices.top(), || self.copy_bytes(&self.original.from, |_| Ok(())));
        self.original.unlock();
        if devices.base.is_pinned()? {
            return is_unwritten_during(device, copy);
        }
        copy()?;
        self.original.lock()?;
        // It may have been mounted anew meanwhile, through a mapping.
        let Some(devices) = &self.pool.devices(&self.source.key)? else { return Ok(false) };
        let (device, mut is_whole) = (devices.top(), true);
        self.original.while_still(
            devices,
            || Ok(()),
            |_| is_unwritten_during(device, copy).map(|found| is_whole = found),
        )?;
        Ok(is_whole)
    }

    /// Makes the copy equal to `data`, which is the image or a view of it. The image has data wherever a view has.
    fn copy_bytes(&self, data: &File, after_each: impl Fn(Range<u64>) -> std::io::Result<()>) -> Result<()> {
        let is_file = data.metadata().is_ok_and(|found| found.is_file());
        let (mut map, is_blank) =
            (DataMap::of(if is_file { data } else { &self.original.from })?, self.is_blank.replace(false));
        self.draft.lengthen(&self.to)?;
        if !is_blank {
            map = map.union(DataMap::of(&self.to)?);
        }
        // After an expansion the image is longer than its device, until the node grows that.
        map.truncate(rustix::fs::seek(data, SeekFrom::End(0)).doing(|| "measure the image".into())?);
        self.progress.begin(map.covered_bytes());
        // Others may take what was granted. The copy then fails before any writer does.
        let floor = (self.pool.room()?.headroom / 2).max(NEARLY_FULL.0);
        let takes_room = !self.draft.record.preallocate || is_file && !std::ptr::eq(data, &self.original.from);
        Ok(map.copy(data, &self.to, is_blank, |piece, written| {
            self.grant.spent(written);
            self.progress.advance(piece.end - piece.start)?;
            after_each(piece)?;
            let is_full = || Space::at(&self.draft.folder).is_ok_and(|space| space.bytes.available < floor);
            if takes_room && written > 0 && is_full() { Err(Errno::NOSPC.into()) } else { Ok(()) }
        })?)
    }
}
