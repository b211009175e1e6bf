//! A volume that is a file in the pool, and is used through a loop device.

mod capture;
mod copy;
mod device;
mod file;
mod mapping;
mod original;
mod space;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use super::{Entry, OpenPool, Properties, Record, Source, Store, VolumeOptions};
use crate::host::filesystem::{self, FsType};
use crate::host::image::{DataMap, forget_cache, read_no_further};
use crate::host::mount::{Mount, MountTable};
use crate::host::tree::{self, Neighbours};
use crate::host::{BlockDevice, Context, block_device, discards, loop_device};
use crate::node::fill_filesystem;
use crate::pool::account::Grant;
use crate::pool::encryption::check_is_ciphertext;
use crate::pool::sync::{self, ReceiveOptions, Wire};
use crate::pool::{Key, Lock, Pool};
use crate::volume::{
    Capability, Consistency, Format, OpenVolume, PendingStep, Result, Sink, Size, VolumeType, WriteFn,
};

const CONTENT: &str = "image";

pub struct ImageStore;

/// The image's path within the pool.
pub fn image_path(key: &Key) -> PathBuf {
    key.path().join(CONTENT)
}

pub fn is_mount_of(key: &Key, mount: &Mount) -> bool {
    let image = mount.base_device().and_then(|name| loop_device::backing_file(&name));
    image.is_some_and(|image| image.ends_with(image_path(key)))
}

impl Store for ImageStore {
    fn properties(&self) -> Properties {
        Properties {
            noun: "an image",
            content_name: CONTENT,
            record_format: 1,
            kind: VolumeType::Image,
            allows_many_nodes: false,
            always_reserves: false,
            copies_instantly: false,
        }
    }

    fn size_step(&self) -> Result<u64> {
        Ok(4096)
    }

    /// Direct I/O needs the sectors of the pool's disk. A raw volume keeps the size that disk images assume.
    fn sector_bytes(&self, pool: &OpenPool, mounts: bool) -> Result<Option<u32>> {
        Ok(block_device::sector_bytes_under(&pool.folder).filter(|&bytes| mounts && bytes > loop_device::SECTOR_BYTES))
    }

    fn check_capability(&self, _: &Capability) -> Result<()> {
        Ok(())
    }

    fn space(&self, pool: &OpenPool, record: &Record, _: bool) -> Result<Size> {
        pool.check_images_work().map(|()| record.size)
    }

    fn create(&self, _: &OpenPool, draft: &Entry) -> Result<()> {
        draft.reserve(&draft.create_image()?)
    }

    fn copy(&self, pool: &OpenPool, source: Source, draft: &Entry, grant: Grant) -> Result<()> {
        grant.spend(|| self.create(pool, draft))?;
        pool.copy_image(source, draft)
    }

    fn finish(&self, draft: &Entry, options: &VolumeOptions, is_empty: bool) -> Result<()> {
        let image = draft.open_image()?;
        if options.mounts() && !is_empty {
            match draft.record.encrypted {
                true => draft.set_due(PendingStep::Identity, true)?,
                false => filesystem::renew_identity(&image, &draft.content())?,
            }
        }
        draft.set_owner_due(options, is_empty)?;
        draft.extend(&image)
    }

    fn write(
        &self,
        pool: &OpenPool,
        draft: &Entry,
        options: &VolumeOptions,
        format: Format,
        write: WriteFn,
    ) -> Result<()> {
        let image = draft.open_image()?;
        draft.extend(&image)?;
        match format {
            Format::Files => {
                let disk = pool.decrypt(draft, Box::new(pool.attach(draft.clone(), ())?), None)?;
                fill_filesystem(&draft.volume_id()?, &*disk, draft.record.filesystem, write)?;
                drop(disk);
                discards::remove_free_devices_soon();
                draft.extend(&image)
            }
            Format::Image => {
                write(&image, if draft.record.preallocate { Neighbours::None } else { Neighbours::Some })?;
                read_no_further(&image);
                if draft.record.encrypted {
                    check_is_ciphertext(&image)?;
                }
                self.finish(draft, options, tree::is_blank(&image)?)
            }
        }
    }

    fn capture(
        &self,
        pool: &OpenPool,
        volume: &Entry,
        lock: Lock,
        is_raw: bool,
        sink: &dyn Sink,
    ) -> Result<Option<Consistency>> {
        Ok(pool.capture_image(volume, lock, is_raw, sink)?.then_some(Consistency::OneInstant))
    }

    fn capture_copy(&self, copy: &Entry, is_raw: bool, instant: SystemTime, sink: &dyn Sink) -> Result<()> {
        capture::capture_file(&copy.open_image()?, copy, is_raw, instant, sink)
    }

    /// A loop device writes past the page cache, so nothing that is cached is trusted.
    fn send(&self, entry: &Entry, wire: &mut Wire) -> Result<()> {
        let image = entry.open_image()?;
        forget_cache(&image);
        sync::send_file(wire, &image).inspect(|()| forget_cache(&image))
    }

    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, options: ReceiveOptions) -> Result<()> {
        let image = draft.open_image()?;
        sync::receive_file(wire, &image, is_new, options)?;
        // The next pass then verifies what is on the disk, and leaves it cached for the last.
        if is_new || options.reads_back {
            forget_cache(&image);
        }
        draft.extend(&image)
    }

    fn data_bytes(&self, entry: &Entry) -> Result<u64> {
        let image = entry.open_image()?;
        forget_cache(&image);
        Ok(DataMap::of(&image)?.covered_bytes())
    }

    fn grow(&self, volume: &Entry) -> Result<()> {
        volume.extend(&volume.open_image()?)
    }

    fn inspect(&self, entry: &Entry, found: &Metadata) -> Result<Option<String>> {
        if !found.is_file() {
            return Ok(Some(format!("its {CONTENT} is the wrong kind of file")));
        }
        let is_whole = found.len() >= entry.record.size.0 || entry.reaches_its_size()?;
        Ok((!is_whole).then(|| format!("its image has {} of its {}", Size(found.len()), entry.record.size)))
    }

    fn used(&self, entry: &Entry) -> Result<Size> {
        let path = entry.content();
        Ok(Size(fs::symlink_metadata(&path).doing(|| format!("measure {path:?}"))?.blocks() * 512))
    }

    /// An image that an earlier release reserved may share blocks with its snapshots.
    fn is_reserved(&self, entry: &Entry) -> Result<bool> {
        Ok(entry.record.preallocate && entry.unbacked_bytes(&entry.open_image()?)? == 0)
    }

    fn filesystem(&self, entry: &Entry) -> Result<Option<FsType>> {
        let image = entry.open_image()?;
        read_no_further(&image);
        Ok(if entry.is_due(PendingStep::Format)? { None } else { FsType::detect(&image)? })
    }

    fn open(&self, pool: &OpenPool, volume: Entry, lock: Lock) -> Result<OpenVolume> {
        Ok(OpenVolume::Disk(Box::new(pool.attach(volume, lock)?)))
    }

    fn read(&self, entry: &Entry, format: Format) -> Result<Option<File>> {
        match format {
            Format::Files => Ok(None),
            Format::Image => entry.check_is_settled().and_then(|()| entry.open_image().map(Some)),
        }
    }

    fn mounted(&self, pool: &OpenPool, table: &MountTable) -> Result<BTreeMap<Key, Vec<PathBuf>>> {
        let key_behind = |mount: &Mount| {
            let image = loop_device::backing_file(&mount.base_device()?)?;
            Key::of_volume(image.parent()?.file_name()?.to_str()?)
        };
        let mut mounted = BTreeMap::new();
        for key in table.iter().filter_map(key_behind).collect::<BTreeSet<_>>() {
            // Another pool may have a volume of the same name.
            if let Some(own) = pool.own_loop_device(&key)? {
                let mounts = table.iter().filter(|mount| mount.shows_device(own.device().name()));
                mounted.insert(key, mounts.map(|mount| mount.point.clone()).collect());
            }
        }
        Ok(mounted)
    }

    fn top_device(&self, pool: &OpenPool, key: &Key) -> Result<Option<BlockDevice>> {
        Ok(pool.devices(key)?.map(mapping::Devices::into_top))
    }

    fn place_of_use(&self, pool: &OpenPool, key: &Key) -> Result<Option<String>> {
        pool.place_of_image_use(key)
    }

    fn failure(&self, pool: &OpenPool, key: &Key) -> Result<Option<String>> {
        pool.failure_of_image(key)
    }

    fn release(&self, pool: &Pool, key: &Key) -> Result<()> {
        pool.release_image(key)
    }

    fn recover(&self, pool: &OpenPool) -> Result<()> {
        discards::remove_free_devices_soon();
        let reset = pool.reset_mappings();
        pool.thaw_all().and(reset)
    }
}
