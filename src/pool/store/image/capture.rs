//! An image as a backup reads it: through a reflink or a passing snapshot, or as it is while nothing uses it.

use std::fs::File;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use super::mapping::Devices;
use super::original::Original;
use crate::host::filesystem::{Allocation, FsType};
use crate::host::image::{self, DataMap};
use crate::host::loop_device::{LoopDevice, SECTOR_BYTES};
use crate::host::space::Space;
use crate::host::{Context, tree};
use crate::node::capture_copy;
use crate::pool::account::Purpose;
use crate::pool::open::NEARLY_FULL;
use crate::pool::{Entry, EntryKind, Lock, OpenPool};
use crate::volume::{BackupError, Error, Format, PendingStep, Result, Sink, Size, View};

/// Writers need a new block for each that they share with a clone. They take less than this between two looks.
const MARGIN_BYTES: u64 = 256 << 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

struct Capture<'a> {
    pool: &'a OpenPool<'a>,
    volume: &'a Entry,
    original: Original<'a>,
    is_raw: bool,
    instant: SystemTime,
    sink: &'a dyn Sink,
}

impl OpenPool<'_> {
    /// False if nothing here can hold the image still.
    pub(super) fn capture_image(&self, volume: &Entry, lock: Lock, is_raw: bool, sink: &dyn Sink) -> Result<bool> {
        let (from, devices) = (volume.open_image()?, self.devices(&volume.key)?);
        let is_raw =
            is_raw || volume.record.is_block || devices.as_ref().map_or(Ok(false), |it| it.base.is_pinned())?;
        if volume.is_due(PendingStep::Repair)? {
            let reason = "a resize of it was interrupted; mount it once, which finishes that".into();
            return Err(Error::Unsuitable { id: volume.volume_id()?, reason });
        }
        if devices.is_none() && volume.key.kind == EntryKind::Volumes {
            drop(self.sole_user(volume)?);
        }
        image::forget_cache(&from);
        if !is_raw && devices.is_none() && (volume.is_due(PendingStep::Format)? || tree::is_blank(&from)?) {
            return sink.pass(None).map(|()| true);
        }
        let is_raw = is_raw || devices.is_none() && FsType::detect(&from)?.is_none();
        let original = Original::new(self, volume, from, lock);
        Capture { pool: self, volume, original, is_raw, instant: SystemTime::now(), sink }.run(devices)
    }
}

impl Capture<'_> {
    fn run(&self, devices: Option<Devices>) -> Result<bool> {
        let (id, has_reflinks) = (self.volume.volume_id()?, self.pool.has_reflinks());
        match &devices {
            None if self.is_raw => {
                let Self { original: Original { from: data, .. }, instant, .. } = self;
                let view =
                    View { format: Format::Image, data, filesystem: None, instant: *instant, is_decrypted: false };
                let is_whole = self.original.while_idle(|| self.sink.pass(Some(view)))?;
                return if is_whole { Ok(true) } else { Err(BackupError::Interrupted(id).into()) };
            }
            // A snapshot has a store of its own, whereas a clone makes a reserved image's writers need free space.
            Some(devices) if self.volume.record.preallocate || !has_reflinks => {
                let read = |view: &_| capture_copy(view, self.is_raw, self.instant, self.sink);
                if self.original.through_snapshot(devices, |_| BackupError::Overflow(id).into(), read)? {
                    return Ok(true);
                }
            }
            _ => {}
        }
        if has_reflinks { self.through_clone(devices) } else { Ok(false) }
    }

    fn through_clone(&self, devices: Option<Devices>) -> Result<bool> {
        let margin = DataMap::of(&self.original.from)?.data_bytes.min(MARGIN_BYTES);
        let _grant = self.pool.grant(Size(margin), Purpose::Copy)?;
        let (clone, floor) =
            (&self.original.file_for_clone()?, (self.pool.room()?.headroom / 2).max(NEARLY_FULL.0) + margin);
        // The filesystem would free a closed file's blocks only later.
        let free = || clone.set_len(0).doing(|| "free a clone of the image".into());
        let is_whole = self.original.reflink(devices.as_ref(), clone);
        drop(devices);
        self.original.unlock();
        if !matches!(is_whole, Ok(true)) {
            return is_whole.and_then(|_| Ok(free().map(|()| false)?));
        }
        let (path, (reading, ended)) = (self.pool.pool.path(), mpsc::channel::<()>());
        let (outcome, has_overflowed) = std::thread::scope(|scope| {
            let watcher = scope.spawn(move || {
                while ended.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
                    if Space::at(path).is_ok_and(|space| space.bytes.available < floor) {
                        let _ = free();
                        return true;
                    }
                }
                false
            });
            let outcome = capture_file(clone, self.volume, self.is_raw, self.instant, self.sink);
            drop(reading);
            (outcome, watcher.join().unwrap_or(true))
        });
        free()?;
        if has_overflowed {
            Err(BackupError::Overflow(self.volume.volume_id()?).into())
        } else {
            outcome.map(|()| true)
        }
    }
}

pub(super) fn capture_file(image: &File, of: &Entry, is_raw: bool, instant: SystemTime, sink: &dyn Sink) -> Result<()> {
    let sector_bytes = of.record.sector_bytes.unwrap_or(SECTOR_BYTES);
    let attached = LoopDevice::attach(image, "stowage:backup", sector_bytes, Allocation::Sparse)?;
    capture_copy(attached.device(), is_raw, instant, sink)
}
