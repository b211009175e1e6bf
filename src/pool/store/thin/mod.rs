//! A volume that is a logical volume in an LVM thin pool. Its folder has a file that names it.
//!
//! That file is durable before the logical volume is made, and is removed after it. So whatever a kill leaves is found
//! from `tmp`, and nothing else in the group is ever touched.

mod checks;
mod device;
mod supply;

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};

use device::Devices;
pub use device::is_mount_of;
use supply::Reports;
pub use supply::ThinPool;

use super::{Entry, OpenPool, Properties, Record, Source, Store, Supply, VolumeOptions};
use crate::doctor::Finding;
use crate::host::filesystem::FsType;
use crate::host::lvm::{Changes, LogicalVolume};
use crate::host::mount::MountTable;
use crate::host::tree::Neighbours;
use crate::host::{self, BlockDevice, Context, Progress, block_device, device_mapper, files};
use crate::node::{capture_copy, fill_filesystem};
use crate::pool::account::{Grant, Purpose};
use crate::pool::encryption::check_is_ciphertext;
use crate::pool::sync::{self, ReceiveOptions, Wire};
use crate::pool::{EntryKind, Key, Lock, Pool, reserve};
use crate::volume::{
    Capability, Consistency, Error, Format, OpenVolume, PendingStep, Result, Sink, Size, VolumeType, WriteFn,
};

const CONTENT: &str = "logical-volume";
/// Marks the logical volumes that stowage has made.
const TAG: &str = "stowage";

pub struct ThinStore {
    thin_pool: ThinPool,
    reports: Reports,
}

impl ThinStore {
    pub fn new(thin_pool: ThinPool) -> Self {
        Self { thin_pool, reports: Reports::default() }
    }

    /// Gives the draft a name that no logical volume has had.
    fn name(&self, pool: &OpenPool, draft: &Entry) -> Result<()> {
        let name = format!("{}{}", device::name_prefix(&draft.key), host::random_name()?);
        let volume = LogicalVolume { group: self.thin_pool.volume.group.clone(), name };
        reserve::spend_if_full(&pool.folder, || Ok(files::replace(&draft.content(), volume.to_string().as_bytes())?))?;
        Ok(files::sync_parent(&draft.folder)?)
    }

    /// Waits for any command on the volume that a killed driver has left running.
    fn change(&self, folder: &Path, work: impl FnOnce(&Changes) -> Result<()>) -> Result<()> {
        let path = folder.join(CONTENT);
        let lock = File::open(&path).and_then(|file| file.lock().map(|()| file)).doing(|| format!("lock {path:?}"))?;
        let outcome = work(&Changes { volume: &named_in(folder)?, lock: &lock });
        self.reports.forget();
        outcome
    }

    /// So that a person can tell them apart in `lvs -o +tags`, should the records be lost.
    fn tags(draft: &Entry) -> Vec<String> {
        let label = draft.record.claim.as_deref().unwrap_or(draft.record.name.as_str());
        let label = label.replace(|c: char| !c.is_ascii_alphanumeric() && !"/.-".contains(c), "_");
        vec![TAG.into(), format!("{TAG}.name={label:.200}")]
    }

    fn snapshot_volume(&self, pool: &OpenPool, source: &Source, draft: &Entry) -> Result<()> {
        let (origin, devices) = (named_in(&source.entry.folder)?, Devices::open(source.entry)?);
        let is_raw = devices.mapping.is_pinned()?;
        // A snapshot takes the room of what its origin overwrites, which is at most what the two share.
        let shared = || if is_raw { devices.base.size() } else { Ok(device_mapper::provisioned(&devices.base)?.bytes) };
        let is_snapshot = draft.key.kind == EntryKind::Snapshots;
        // The report is then at hand, and not made while writers wait.
        drop(pool.grant(Size(if is_snapshot { shared()? } else { 0 }), Purpose::Copy)?);
        let take = || {
            let shared = is_snapshot.then(shared).transpose()?;
            let _grant = pool.grant(Size(shared.unwrap_or(0)), Purpose::Copy)?;
            let tags = [Self::tags(draft), shared.map(supply::tag_for_shared).into_iter().collect()].concat();
            self.change(&draft.folder, |changes| Ok(changes.snapshot(&origin, &tags)?))
        };
        if is_raw {
            devices.top().flush()?;
            return take();
        }
        pool.while_frozen(&source.entry.key, devices.top(), || Ok(()), |_| take())
    }
}

fn named_in(folder: &Path) -> Result<LogicalVolume> {
    let path = folder.join(CONTENT);
    let text = files::read_text(&path).doing(|| format!("read {path:?}"))?;
    let volume = text.parse().ok().filter(|it: &LogicalVolume| device::key_in(&it.name).is_some());
    Ok(volume.ok_or(std::io::ErrorKind::InvalidData).doing(|| format!("read {path:?}"))?)
}

/// It may have been written to through its mapping, past the cache.
fn activate(entry: &Entry) -> Result<BlockDevice> {
    let device = named_in(&entry.folder)?.activate()?;
    device.forget_cache()?;
    Ok(device)
}

impl Store for ThinStore {
    fn properties(&self) -> Properties {
        Properties {
            kind: VolumeType::Thin,
            noun: "a logical volume",
            content_name: CONTENT,
            record_format: 2,
            allows_many_nodes: false,
            always_reserves: true,
            copies_instantly: true,
        }
    }

    fn size_step(&self) -> Result<u64> {
        Ok(self.report()?.extent_bytes())
    }

    fn supply(&self) -> Result<Option<Supply>> {
        Ok(Some(self.report()?.supply(&self.thin_pool)))
    }

    fn check_capability(&self, _: &Capability) -> Result<()> {
        Ok(())
    }

    fn space(&self, _: &OpenPool, record: &Record, _: bool) -> Result<Size> {
        Ok(record.size)
    }

    fn create(&self, pool: &OpenPool, draft: &Entry) -> Result<()> {
        self.name(pool, draft)?;
        let create =
            |changes: &Changes| changes.create(&self.thin_pool.volume, draft.record.size.0, &Self::tags(draft));
        self.change(&draft.folder, |changes| Ok(create(changes)?))
    }

    fn copy(&self, pool: &OpenPool, source: Source, draft: &Entry, _grant: Grant) -> Result<()> {
        self.name(pool, draft)?;
        draft.take_steps_of(source.entry)?;
        if source.entry.key.kind == EntryKind::Volumes {
            self.snapshot_volume(pool, &source, draft)?;
        } else {
            let origin = named_in(&source.entry.folder)?;
            // It must not be deactivated while LVM has it suspended.
            let _open = origin.activate()?;
            self.change(&draft.folder, |changes| Ok(changes.snapshot(&origin, &Self::tags(draft))?))?;
        }
        if draft.record.size > source.entry.record.size { self.grow(draft) } else { Ok(()) }
    }

    fn finish(&self, draft: &Entry, options: &VolumeOptions, is_empty: bool) -> Result<()> {
        if options.mounts() && !is_empty {
            draft.set_due(PendingStep::Identity, true)?;
        }
        draft.set_owner_due(options, is_empty)
    }

    fn write(
        &self,
        pool: &OpenPool,
        draft: &Entry,
        options: &VolumeOptions,
        format: Format,
        write: WriteFn,
    ) -> Result<()> {
        if format == Format::Files {
            let disk = pool.decrypt(draft, Box::new(device::attach(pool, draft.clone(), Box::new(()))?), None)?;
            return fill_filesystem(&draft.volume_id()?, &*disk, draft.record.filesystem, write);
        }
        let device = activate(draft)?;
        write(device.file(), Neighbours::None)?;
        device.flush()?;
        if draft.record.encrypted {
            check_is_ciphertext(device.file())?;
        }
        self.finish(draft, options, device_mapper::provisioned(&device)?.bytes == 0)
    }

    /// Its copies are instant, so the pool makes one.
    fn capture(&self, _: &OpenPool, _: &Entry, _: Lock, _: bool, _: &dyn Sink) -> Result<Option<Consistency>> {
        Ok(None)
    }

    fn capture_copy(&self, copy: &Entry, is_raw: bool, instant: std::time::SystemTime, sink: &dyn Sink) -> Result<()> {
        if copy.is_due(PendingStep::Repair)? {
            copy.check_is_settled()?;
        }
        let device = activate(copy)?;
        if !is_raw && (copy.is_due(PendingStep::Format)? || device_mapper::provisioned(&device)?.bytes == 0) {
            return sink.pass(None);
        }
        capture_copy(&device, is_raw, instant, sink)
    }

    fn send(&self, entry: &Entry, wire: &mut Wire) -> Result<()> {
        sync::send_file(wire, activate(entry)?.file())
    }

    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, options: ReceiveOptions) -> Result<()> {
        let device = activate(draft)?;
        // A filesystem records the size of the sectors that it was made on.
        let own = block_device::sector_bytes(device.name());
        if own > Some(draft.record.sector_bytes.unwrap_or(host::loop_device::SECTOR_BYTES)) {
            let problem = format!("{} was made on smaller sectors than {} has", draft.id, self.thin_pool.volume);
            return Err(Error::Unsupported(format!("{problem}; export its files, and import those")));
        }
        sync::receive_file(wire, device.file(), is_new, options)
    }

    fn data_bytes(&self, entry: &Entry) -> Result<u64> {
        Ok(entry.record.size.0)
    }

    fn sector_bytes(&self, _: &OpenPool, _mounts: bool) -> Result<Option<u32>> {
        Ok(self.thin_pool.sector_bytes())
    }

    fn grow(&self, volume: &Entry) -> Result<()> {
        self.change(&volume.folder, |changes| {
            self.reports.forget();
            if self.report()?.find(changes.volume).is_some_and(|row| row.bytes >= volume.record.size.0) {
                return Ok(());
            }
            let _open = changes.volume.open_if_active()?;
            Ok(changes.extend(volume.record.size.0)?)
        })
    }

    fn inspect(&self, entry: &Entry, found: &Metadata) -> Result<Option<String>> {
        let Some(volume) = found.is_file().then(|| named_in(&entry.folder).ok()).flatten() else {
            return Ok(Some(format!("its file {CONTENT} names none of stowage's")));
        };
        if volume.group != self.thin_pool.volume.group {
            return Err(self.unusable(format!("it has {volume}, of another group; give that group with --extra-pool")));
        }
        let size = || Result::Ok(self.report()?.find(&volume).map(|row| Size(row.bytes)));
        let active = volume.device_name()?.and_then(|name| block_device::size_of(&name).ok()).map(Size);
        if active >= Some(entry.record.size) || size()? >= Some(entry.record.size) {
            return Ok(None);
        }
        // Another process may have changed it since the last report.
        self.reports.forget();
        Ok(match size()? {
            Some(size) => {
                (size < entry.record.size).then(|| format!("{volume} has {size} of its {}", entry.record.size))
            }
            None => Some(format!("LVM has no {volume}")),
        })
    }

    fn location(&self, entry: &Entry) -> String {
        named_in(&entry.folder).map_or_else(|_| self.thin_pool.volume.to_string(), |volume| volume.to_string())
    }

    /// As the pool counts it.
    fn used(&self, entry: &Entry) -> Result<Size> {
        if entry.key.kind == EntryKind::Volumes {
            return Ok(entry.record.size);
        }
        Ok(Size(self.report()?.find(&named_in(&entry.folder)?).map_or(0, supply::promised_to)))
    }

    fn is_reserved(&self, _: &Entry) -> Result<bool> {
        Ok(true)
    }

    fn filesystem(&self, entry: &Entry) -> Result<Option<FsType>> {
        let is_unreadable = entry.record.encrypted || entry.is_due(PendingStep::Format)?;
        Ok(if is_unreadable { None } else { FsType::detect(activate(entry)?.file())? })
    }

    fn open(&self, pool: &OpenPool, volume: Entry, lock: Lock) -> Result<OpenVolume> {
        Ok(OpenVolume::Disk(Box::new(device::attach(pool, volume, lock)?)))
    }

    fn read(&self, entry: &Entry, format: Format) -> Result<Option<File>> {
        match format {
            Format::Files => Ok(None),
            Format::Image => entry.check_is_settled().and_then(|()| Ok(Some(activate(entry)?.into_file()))),
        }
    }

    fn has_content(&self, entry: &Entry, content: &File) -> Result<bool> {
        let named = files::exists(&entry.content())?.then(|| named_in(&entry.folder)).transpose()?;
        let device = block_device::name_behind(&files::path_through(content));
        Ok(named
            .is_some_and(|volume| device.and_then(|name| device_mapper::name_of(&name)) == Some(volume.mapping_name())))
    }

    /// Only a shared pool asks, and that has no thin pool.
    fn mounted(&self, _: &OpenPool, _: &MountTable) -> Result<BTreeMap<Key, Vec<PathBuf>>> {
        Ok(BTreeMap::new())
    }

    fn top_device(&self, _: &OpenPool, key: &Key) -> Result<Option<BlockDevice>> {
        Ok(Devices::find(&self.thin_pool, key)?.map(Devices::into_top))
    }

    fn place_of_use(&self, pool: &OpenPool, key: &Key) -> Result<Option<String>> {
        device::place_of_use(pool, &self.thin_pool, key)
    }

    fn release(&self, pool: &Pool, key: &Key) -> Result<()> {
        device::release(&self.thin_pool, key, &pool.namespace)
    }

    fn recover(&self, pool: &OpenPool) -> Result<()> {
        // A thaw writes, so it comes after the resume.
        device::resume_all(&self.thin_pool).and_then(|()| pool.thaw_all())
    }

    fn examine(&self, pool: &OpenPool) -> Result<Vec<Finding>> {
        checks::examine(self, pool)
    }

    fn destroy(&self, folder: &Path, _: &Progress) -> Result<()> {
        // A file that names nothing of stowage's is removed with the folder.
        if !files::exists(&folder.join(CONTENT))? || named_in(folder).is_err_and(|error| is_malformed(&error)) {
            return Ok(());
        }
        self.change(folder, |changes| {
            self.reports.forget();
            if !self.report()?.find(changes.volume).is_some_and(|row| row.tags().any(|tag| tag == TAG)) {
                return Ok(());
            }
            device::wait_until_inactive(changes.volume)?;
            Ok(changes.remove()?)
        })
    }
}

fn is_malformed(error: &Error) -> bool {
    matches!(error, Error::Host(host::Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::InvalidData)
}
