//! The ways to hold a volume in a pool. The pool keeps the records, the locks and the rename; a store keeps the data.

mod directory;
mod freeze;
pub mod image;
pub(super) mod source;
mod steps;
mod thin;

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use source::Source;
pub use thin::ThinPool;

use super::account::Grant;
use super::sync::{ReceiveOptions, Wire};
use super::{Entry, Key, Lock, OpenPool, Pool, Record, VolumeOptions};
use crate::doctor::Finding;
use crate::host::filesystem::FsType;
use crate::host::mount::{Mount, MountTable};
use crate::host::space::Usage;
use crate::host::{BlockDevice, Progress, files};
use crate::volume::{Capability, Consistency, Error, Format, OpenVolume, Result, Sink, Size, VolumeType, WriteFn};

/// The stores of one pool. A new store is registered here, and nowhere else in the pool.
#[derive(Clone, Copy)]
pub struct Stores {
    directory: Option<&'static dyn Store>,
    device: &'static dyn Store,
}

impl Stores {
    pub const OF_FOLDER: Self = Self { directory: Some(&directory::DirectoryStore), device: &image::ImageStore };

    /// A pool lasts as long as the process.
    pub fn of_lvm(thin_pool: ThinPool) -> Self {
        Self { directory: None, device: Box::leak(Box::new(thin::ThinStore::new(thin_pool))) }
    }

    pub fn all(self) -> impl Iterator<Item = &'static dyn Store> {
        self.directory.into_iter().chain([self.device])
    }

    /// The one whose volumes are block devices.
    pub fn device(self) -> &'static dyn Store {
        self.device
    }

    pub fn of(self, kind: VolumeType) -> Option<&'static dyn Store> {
        self.all().find(|store| store.properties().kind == kind)
    }

    pub fn for_new(self, kind: VolumeType) -> Result<&'static dyn Store> {
        self.of(kind).ok_or_else(|| match kind {
            VolumeType::Thin => {
                Error::Unsupported("only an LVM pool has the type thin; name one with the parameter pool".into())
            }
            VolumeType::Directory => {
                Error::Unsupported("an LVM pool holds no directories; use another pool, or ask for type=thin".into())
            }
            VolumeType::Image | VolumeType::Disk | VolumeType::Unknown => Error::NotOffered("store for this type"),
        })
    }

    /// `None` where the data lies in the pool's own filesystem.
    pub fn supply(self) -> Result<Option<Supply>> {
        self.device.supply()
    }
}

/// Whether the mount is of the volume with this key, in any pool, served or not. It touches no pool's filesystem.
pub fn is_mount_of(key: &Key, mount: &Mount) -> bool {
    [directory::is_mount_of, image::is_mount_of, thin::is_mount_of].iter().any(|is_mount_of| is_mount_of(key, mount))
}

/// Space that a store has apart from the pool's filesystem.
pub struct Supply {
    pub bytes: Usage,
    /// What is left if every volume is written in full.
    pub unpromised: u64,
    /// It is given out in multiples of this many bytes.
    pub step: u64,
    /// Why nothing more is given out.
    pub obstacle: Option<String>,
    /// Why the volumes that exist may fail.
    pub trouble: Option<String>,
}

/// The mode of a new volume's root folder if no owner or mode is given, so that a workload can write as any user. The
/// folder around it keeps the node's own users out.
const OPEN_TO_ALL: u32 = 0o777;

pub struct Properties {
    pub kind: VolumeType,
    /// As in "the source is a directory".
    pub noun: &'static str,
    /// The name of the data, beside the record.
    pub content_name: &'static str,
    /// A new store takes a number that no release has. Earlier releases then refuse its records, and do not take them for damaged.
    pub record_format: u32,
    /// Whether the data survives being mounted on two nodes at once.
    pub allows_many_nodes: bool,
    /// Whether each volume counts at its whole size, whatever it asks for.
    pub always_reserves: bool,
    /// Whether a copy takes the same time whatever the data.
    pub copies_instantly: bool,
}

/// Every method may block. The pool holds the entry's lock during each call that changes or opens it.
///
/// A method that gets no [`Entry`] is called on every store of the pool, because the record is damaged, not yet written, or on a
/// filesystem that has hung. It must pass over entries of other stores.
pub trait Store: Send + Sync {
    fn properties(&self) -> Properties;

    /// Sizes are rounded up to a multiple of this many bytes.
    fn size_step(&self) -> Result<u64>;

    /// The size of a new device's sectors, if that is not 512. `mounts` is false for a raw one.
    fn sector_bytes(&self, _pool: &OpenPool, _mounts: bool) -> Result<Option<u32>> {
        Ok(None)
    }

    fn supply(&self) -> Result<Option<Supply>> {
        Ok(None)
    }

    fn check_capability(&self, capability: &Capability) -> Result<()>;

    /// The free space that a new volume needs. Fails if this pool cannot hold volumes of this store at all.
    fn space(&self, pool: &OpenPool, record: &Record, has_size: bool) -> Result<Size>;

    /// Makes empty data in a draft, which nothing else can see yet, and takes any space that the record reserves.
    fn create(&self, pool: &OpenPool, draft: &Entry) -> Result<()>;

    /// In place of [`Store::create`], gives a draft the source's data as it was at one instant. Durable on return. The
    /// grant is for the space that the record reserves.
    fn copy(&self, pool: &OpenPool, source: Source, draft: &Entry, grant: Grant) -> Result<()>;

    /// Gives a created or copied draft the size and owner of its record, durably.
    fn finish(&self, draft: &Entry, options: &VolumeOptions, is_empty: bool) -> Result<()>;

    /// Fills and finishes a created draft, from an import or from another type of volume.
    fn write(
        &self,
        pool: &OpenPool,
        draft: &Entry,
        options: &VolumeOptions,
        format: Format,
        write: WriteFn,
    ) -> Result<()>;

    /// Passes the volume to a backup as it is at one instant, with no full copy. `None` if the store has no way to.
    fn capture(
        &self,
        pool: &OpenPool,
        volume: &Entry,
        lock: Lock,
        is_raw: bool,
        sink: &dyn Sink,
    ) -> Result<Option<Consistency>>;

    /// Passes on a copy that was made at `instant` for this backup alone, and may be written to.
    fn capture_copy(&self, _copy: &Entry, _is_raw: bool, _instant: SystemTime, _sink: &dyn Sink) -> Result<()> {
        Err(Error::NotOffered("backup from a copy"))
    }

    /// Sends the data to another node's [`Store::receive`]. The pool holds no lock, so a workload may be writing.
    fn send(&self, entry: &Entry, wire: &mut Wire) -> Result<()>;

    /// Makes a created draft equal to what is sent, durably. Unless it `is_new`, it holds what earlier calls left.
    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, options: ReceiveOptions) -> Result<()>;

    /// About how much [`Store::send`] reads.
    fn data_bytes(&self, entry: &Entry) -> Result<u64> {
        Ok(self.used(entry)?.0)
    }

    /// Brings the data up to the size in the entry's record, before that record is saved.
    fn grow(&self, _volume: &Entry) -> Result<()> {
        Ok(())
    }

    /// Says how the data is damaged, if it is. `found` describes the entry's content.
    fn inspect(&self, entry: &Entry, found: &Metadata) -> Result<Option<String>>;

    /// Where a person finds the data.
    fn location(&self, entry: &Entry) -> String {
        entry.content().display().to_string()
    }

    /// Whether something keeps the data within its size.
    fn is_limited(&self, _entry: &Entry) -> bool {
        true
    }

    /// The space that the data takes up in the pool.
    fn used(&self, entry: &Entry) -> Result<Size>;

    /// Whether all of the data can be overwritten with no free space in the pool.
    fn is_reserved(&self, _entry: &Entry) -> Result<bool> {
        Ok(false)
    }

    /// The filesystem that the data holds.
    fn filesystem(&self, _entry: &Entry) -> Result<Option<FsType>> {
        Ok(None)
    }

    /// Makes the data ready to be mounted. The result keeps `lock` until it is dropped.
    fn open(&self, pool: &OpenPool, volume: Entry, lock: Lock) -> Result<OpenVolume>;

    /// Opens the data for a reader that holds no lock. `None` if it has to be mounted to be read in this format.
    fn read(&self, entry: &Entry, format: Format) -> Result<Option<File>>;

    /// Whether what [`Store::read`] gave is still the entry's data.
    fn has_content(&self, entry: &Entry, content: &File) -> Result<bool> {
        entry.is_file_of_content(content)
    }

    /// The device that a workload has mounted, or would, if the volume has one now.
    fn top_device(&self, _pool: &OpenPool, _key: &Key) -> Result<Option<BlockDevice>> {
        Ok(None)
    }

    /// The volumes that are mounted on this node, each with the mount points that other nodes must be told of.
    fn mounted(&self, pool: &OpenPool, table: &MountTable) -> Result<BTreeMap<Key, Vec<PathBuf>>>;

    /// Where the volume is in use, other than by a mount of its folder.
    fn place_of_use(&self, _pool: &OpenPool, _key: &Key) -> Result<Option<String>> {
        Ok(None)
    }

    /// Why what `open` set up no longer works on a shared filesystem, if that is so.
    fn failure(&self, _pool: &OpenPool, _key: &Key) -> Result<Option<String>> {
        Ok(None)
    }

    /// Undoes what `open` set up, unless a mount uses it. Must work without the pool's filesystem.
    fn release(&self, _pool: &Pool, _key: &Key) -> Result<()> {
        Ok(())
    }

    /// Undoes what a killed process left, when the driver starts.
    fn recover(&self, _pool: &OpenPool) -> Result<()> {
        Ok(())
    }

    /// For `stowage doctor`.
    fn examine(&self, _pool: &OpenPool) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Frees the data of an entry's folder, which the pool then removes.
    fn destroy(&self, folder: &Path, progress: &Progress) -> Result<()> {
        Ok(files::remove_reporting(&folder.join(self.properties().content_name), progress)?)
    }
}
