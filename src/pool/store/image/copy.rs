//! Copies that show an image as it was at one instant, and hold up its writers as briefly as the node allows.
//!
//! Sparse images may share blocks for good. A reserved one shares none for longer than the copy runs, since a write to a
//! shared block needs room that anything else on the filesystem could have taken.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::freeze::Freeze;
use super::mapping::Devices;
use crate::host::filesystem::{Allocation, FsType};
use crate::host::image::{self, DataMap};
use crate::host::lock::Sharing;
use crate::host::loop_device::{LoopDevice, SECTOR_BYTES};
use crate::host::space::{self, Space};
use crate::host::tree::{self, Method, Mirror};
use crate::host::{BlockDevice, Context, Progress};
use crate::pool::abilities::nameless_file;
use crate::pool::account::{Grant, Purpose};
use crate::pool::open::NEARLY_FULL;
use crate::pool::store::source::{Source, TRIES};
use crate::pool::{Entry, EntryKind, Lock, OpenPool};
use crate::volume::{Error, ErrorKind, PendingStep, Result, Size, Tearing, ThinDisk};

/// The least space for what writers overwrite during a passing snapshot, and what it gets beyond twice the data.
const LEAST_BUDGET: u64 = 4 << 20;
const SPARE_BUDGET: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "volume {0} was written to by more than the {1} that the pool could spare during its copy; make room in the pool, or try when it is less busy"
)]
struct Overflow(String, Size);

struct Copy<'a> {
    pool: &'a OpenPool<'a>,
    source: &'a Entry,
    draft: &'a Entry,
    from: File,
    to: File,
    progress: &'a Progress,
    /// `None` while the source can be mounted.
    lock: Cell<Option<Lock>>,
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
            from,
            to,
            progress,
            lock: Some(lock).into(),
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
        copy.lock.take();
        copy.to.sync_all().doing(|| format!("sync the copy of {}", source.id))?;
        [&copy.from, &copy.to].into_iter().for_each(image::forget_cache);
        Ok(())
    }
}

impl Copy<'_> {
    /// Says whether the copy is of one instant.
    fn attempt(&self, may_share: bool) -> Result<bool> {
        self.lock_source()?;
        for step in [PendingStep::Format, PendingStep::Owner, PendingStep::Repair] {
            let is_due = self.source.is_due(step)?;
            if is_due != self.draft.is_due(step)? {
                self.draft.set_due(step, is_due)?;
            }
        }
        let devices = self.pool.devices(&self.source.key)?;
        // Any number of restores may read a snapshot at once.
        let is_idle_volume = devices.is_none() && self.source.key.kind == EntryKind::Volumes;
        let sole_user = is_idle_volume.then(|| self.pool.sole_user(self.source)).transpose()?;
        if may_share {
            return self.reflink(devices.as_ref(), &self.to);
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
        if self.source.key.kind == EntryKind::Snapshots {
            return self.copy_bytes(&self.from, |_| Ok(())).map(|()| true);
        }
        let before = tree::fingerprint_of_file(&self.from)?;
        self.lock.take();
        let lag = self.pool.lag_of(self.source);
        self.source.unless_deleted(&self.from, lag, self.copy_bytes(&self.from, |_| Ok(())))?;
        std::thread::sleep(lag);
        self.lock_source()?;
        let is_idle =
            self.pool.own_loop_device(&self.source.key)?.is_none() && self.pool.sole_user(self.source).is_ok();
        Ok(is_idle && tree::fingerprint_of_file(&self.source.open_image()?)? == before)
    }

    /// False if the kernel cannot take a snapshot of the device.
    fn through_mapping(&self, devices: &Devices) -> Result<bool> {
        let Some(mapping) = &devices.mapping else { return Ok(false) };
        let (store, budget) = self.snapshot_store(devices.top().size()?)?;
        let mut snapshot = match mapping.prepare_snapshot(devices.base.device(), store.device()) {
            Err(error) if error.errno() == Some(Errno::INVAL) => {
                tracing::warn!(%error, "copying without a passing snapshot; load the module dm_snapshot");
                return Ok(false);
            }
            other => other?,
        };
        let mut view = None;
        self.while_still(devices, || Ok(()), |_| Ok(snapshot.take().map(|file| view = Some(file))?))?;
        self.lock.take();
        let copied = view.into_iter().try_for_each(|view| self.copy_bytes(&view, |_| Ok(())));
        let has_overflowed = snapshot.has_overflowed();
        drop(snapshot);
        // Changing the mapping takes the lock. Without that, the volume's next mount or copy does it.
        let locked = self.lock_source().and_then(|()| Ok(mapping.reload(devices.base.device())?));
        if has_overflowed? {
            return Err(Error::Backend {
                kind: ErrorKind::Exhausted,
                cause: Overflow(self.source.id.clone(), budget).into(),
            });
        }
        copied.and(locked).map(|()| true)
    }

    /// A device for what writers overwrite during the copy. Its file has no name, so a kill leaves none.
    fn snapshot_store(&self, device_bytes: u64) -> Result<(LoopDevice, Size)> {
        let enough = (2 * DataMap::of(&self.from)?.data_bytes + SPARE_BUDGET).min(device_bytes + LEAST_BUDGET);
        let budget = Size(enough.min(self.pool.room()?.grantable().0 / 2).max(LEAST_BUDGET) / 4096 * 4096);
        let file = nameless_file(&self.pool.folder)?;
        let reserve = || space::set_no_cow(&file).and_then(|()| space::allocate(&file, 0..budget.0));
        let action = || "reserve space for a passing snapshot".to_owned();
        self.pool.grant(budget, Purpose::Copy)?.spend(reserve).doing(action)?;
        file.set_len(budget.0).doing(action)?;
        let sector_bytes = self.source.record.sector_bytes.unwrap_or(SECTOR_BYTES);
        Ok((LoopDevice::attach(&file, "stowage:snapshot", sector_bytes, Allocation::Sparse)?, budget))
    }

    /// Copies from a clone of the image, and gives up the clone's blocks on the way.
    fn through_reflink(&self, devices: &Devices) -> Result<bool> {
        // Writers need a new block for each shared one. Into a sparse copy, that comes out of the copy's own grant,
        // since the old block is freed once it has been copied.
        let overwrites = if self.draft.record.preallocate { DataMap::of(&self.from)?.data_bytes } else { 0 };
        let _grant = self.pool.grant(Size(overwrites), Purpose::Copy)?;
        let (clone, action) = (nameless_file(&self.pool.folder)?, || "set up a clone of the image".to_owned());
        if space::has_no_cow(&self.from) {
            space::set_no_cow(&clone).doing(action)?;
        }
        let copy = || {
            let is_whole = self.reflink(Some(devices), &clone)?;
            self.lock.take();
            self.copy_bytes(&clone, |piece| Ok(space::punch_hole(&clone, piece)?)).map(|()| is_whole)
        };
        let outcome = copy();
        // The filesystem would free a closed file's blocks only later.
        clone.set_len(0).doing(action)?;
        outcome
    }

    /// With nothing to hold an instant, writers wait while the copy is compared with the image.
    fn copy_and_catch_up(&self, devices: &Devices) -> Result<bool> {
        let (device, copy) = (devices.top(), || self.copy_bytes(&self.from, |_| Ok(())));
        self.lock.take();
        if devices.base.is_pinned()? {
            return is_unwritten_during(device, copy);
        }
        copy()?;
        self.lock_source()?;
        // It may have been mounted anew meanwhile, through a mapping.
        let Some(devices) = &self.pool.devices(&self.source.key)? else { return Ok(false) };
        let (device, mut is_whole) = (devices.top(), true);
        self.while_still(devices, || Ok(()), |_| is_unwritten_during(device, copy).map(|found| is_whole = found))?;
        Ok(is_whole)
    }

    /// Makes `to` share the image's blocks. Says whether it is of one instant, as a clone of a whole file always is.
    fn reflink(&self, devices: Option<&Devices>, to: &File) -> Result<bool> {
        let Some(devices) = devices else { return Ok(tree::copy_file(&self.from, to).map(|_| true)?) };
        let (device, mirror, is_whole) = (devices.top(), Mirror::new(&self.from, to), Cell::new(true));
        let clone = || {
            let is_unwritten = is_unwritten_during(device, || {
                is_whole.set(tree::copy_file(&self.from, to)? == Method::Reflink);
                Ok(())
            })?;
            is_whole.set(is_whole.get() || is_unwritten);
            Ok(())
        };
        let catch_up = || Ok(mirror.iter().try_for_each(Mirror::catch_up)?);
        self.while_still(devices, catch_up, |freeze| match freeze {
            // Someone may have thawed it by hand.
            Freeze::Certain if mirror.is_some() && is_unwritten_during(device, catch_up)? => Ok(()),
            Freeze::Certain | Freeze::Uncertain => clone(),
        })?;
        Ok(is_whole.get())
    }

    /// Freezes the image's filesystem for `work`. A raw device has none that is stowage's to freeze.
    fn while_still(
        &self,
        devices: &Devices,
        prepare: impl Fn() -> Result<()>,
        work: impl FnOnce(Freeze) -> Result<()>,
    ) -> Result<()> {
        let device = devices.top();
        if devices.base.is_pinned()? {
            device.flush()?;
            return work(Freeze::Uncertain);
        }
        // A freeze empties the journal into the image. Without room, ext4 fails and xfs waits for it.
        let journal = FsType::detect(device.file())?.map_or(Ok(0), |kind| kind.replay_bytes(device))?;
        let ensure_room = || self.source.ensure_room(journal, "be frozen for a copy");
        ensure_room()?;
        // The flush ahead of the freeze takes room too.
        self.pool.while_frozen(&self.source.key, device, || prepare().and_then(|()| ensure_room()), work)
    }

    /// Makes the copy equal to `data`, which is the image or a view of it. The image has data wherever a view has.
    fn copy_bytes(&self, data: &File, after_each: impl Fn(Range<u64>) -> std::io::Result<()>) -> Result<()> {
        let is_file = data.metadata().is_ok_and(|found| found.is_file());
        let (mut map, is_blank) = (DataMap::of(if is_file { data } else { &self.from })?, self.is_blank.replace(false));
        self.draft.lengthen(&self.to)?;
        if !is_blank {
            map = map.union(DataMap::of(&self.to)?);
        }
        // After an expansion the image is longer than its device, until the node grows that.
        map.truncate(rustix::fs::seek(data, SeekFrom::End(0)).doing(|| "measure the image".into())?);
        self.progress.begin(map.covered_bytes());
        // Others may take what was granted. The copy then fails before any writer does.
        let floor = (self.pool.room()?.headroom / 2).max(NEARLY_FULL.0);
        let takes_room = !self.draft.record.preallocate || is_file && !std::ptr::eq(data, &self.from);
        Ok(map.copy(data, &self.to, is_blank, |piece, written| {
            self.grant.spent(written);
            self.progress.advance(piece.end - piece.start)?;
            after_each(piece)?;
            let is_full = || Space::at(&self.draft.folder).is_ok_and(|space| space.bytes.available < floor);
            if takes_room && written > 0 && is_full() { Err(Errno::NOSPC.into()) } else { Ok(()) }
        })?)
    }

    fn lock_source(&self) -> Result<()> {
        let lock = match self.lock.take() {
            Some(lock) => lock,
            None => {
                let lock = self.pool.lock(&self.source.key, Sharing::Exclusive)?;
                self.source.check_still_has(&self.from).map(|()| lock)?
            }
        };
        self.lock.set(Some(lock));
        Ok(())
    }
}

fn is_unwritten_during(device: &BlockDevice, work: impl FnOnce() -> Result<()>) -> Result<bool> {
    device.flush()?;
    let before = device.changes()?;
    work()?;
    // A write is counted when it completes, so one that is under way must be waited for.
    device.flush()?;
    Ok(device.changes()? == before)
}
