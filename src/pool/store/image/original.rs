//! The ways to hold an image at one instant, for a copy or a backup.

use std::cell::Cell;
use std::fs::File;

use super::mapping::Devices;
use crate::host::files::nameless_file;
use crate::host::filesystem::FsType;
use crate::host::image::DataMap;
use crate::host::lock::Sharing;
use crate::host::loop_device::{LoopDevice, SECTOR_BYTES};
use crate::host::tree::{self, Method, Mirror};
use crate::host::{BlockDevice, Context, space};
use crate::node::{Freeze, is_unwritten_during, prepare_snapshot, snapshot_budget};
use crate::pool::account::Purpose;
use crate::pool::{Entry, Lock, OpenPool};
use crate::volume::{Error, Result, Size, ThinDisk};

pub(super) struct Original<'a> {
    pool: &'a OpenPool<'a>,
    source: &'a Entry,
    pub from: File,
    /// `None` while the source can be mounted.
    lock: Cell<Option<Lock>>,
}

impl<'a> Original<'a> {
    pub fn new(pool: &'a OpenPool<'a>, source: &'a Entry, from: File, lock: Lock) -> Self {
        Self { pool, source, from, lock: Some(lock).into() }
    }

    /// Runs `read` without the lock. Says whether the image stayed unused and unchanged.
    pub fn while_idle(&self, read: impl FnOnce() -> Result<()>) -> Result<bool> {
        let (before, lag) = (tree::fingerprint_of_file(&self.from)?, self.pool.lag_of(self.source));
        self.unlock();
        read().or_else(|error| self.source.unless_deleted(&self.from, lag, Err(error)))?;
        std::thread::sleep(lag);
        self.lock()?;
        let is_idle =
            self.pool.own_loop_device(&self.source.key)?.is_none() && self.pool.sole_user(self.source).is_ok();
        Ok(is_idle && tree::fingerprint_of_file(&self.source.open_image()?)? == before)
    }

    /// Runs `read` on a passing snapshot, without the lock. False if the kernel cannot take one of the device.
    pub fn through_snapshot(
        &self,
        devices: &Devices,
        overflow: impl FnOnce(Size) -> Error,
        read: impl FnOnce(&BlockDevice) -> Result<()>,
    ) -> Result<bool> {
        let Some(mapping) = &devices.mapping else { return Ok(false) };
        let data_bytes = DataMap::of(&self.from)?.data_bytes;
        let budget = snapshot_budget(data_bytes, devices.top().size()?, self.pool.room()?.grantable().0);
        let sector_bytes = self.source.record.sector_bytes.unwrap_or(SECTOR_BYTES);
        let reserve = || LoopDevice::for_snapshot(&self.pool.folder, budget.0, sector_bytes);
        let store = self.pool.grant(budget, Purpose::Copy)?.spend(reserve)?;
        let Some(mut snapshot) = prepare_snapshot(mapping, devices.base.device(), &store)? else { return Ok(false) };
        self.while_still(devices, || Ok(()), |_| Ok(snapshot.take()?))?;
        self.unlock();
        let outcome = read(snapshot.device()?);
        let has_overflowed = snapshot.has_overflowed();
        drop(snapshot);
        // Changing the mapping takes the lock. Without that, the volume's next mount or copy does it.
        let locked = self.lock().and_then(|()| Ok(mapping.reload(devices.base.device())?));
        if has_overflowed? { Err(overflow(budget)) } else { outcome.and(locked).map(|()| true) }
    }

    /// It has no name, so a kill leaves none.
    pub fn file_for_clone(&self) -> Result<File> {
        let clone = nameless_file(&self.pool.folder)?;
        if space::has_no_cow(&self.from) {
            space::set_no_cow(&clone).doing(|| "set up a clone of the image".into())?;
        }
        Ok(clone)
    }

    /// Makes `to` share the image's blocks. Says whether it is of one instant, as a clone of a whole file always is.
    pub fn reflink(&self, devices: Option<&Devices>, to: &File) -> Result<bool> {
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
    pub fn while_still(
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

    pub fn lock(&self) -> Result<()> {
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

    pub fn unlock(&self) {
        self.lock.take();
    }
}
