//! The ways to hold a volume in a pool. The pool keeps the records, the locks and the rename; a store keeps the data.

mod directory;
pub mod image;
pub(super) mod source;

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};

use clap::ValueEnum;
pub use source::Source;

use super::sync::{Care, Wire};
use super::{Entry, Key, Lock, OpenPool, Pool, Record, VolumeOptions};
use crate::host::filesystem::FsType;
use crate::host::mount::{Mount, MountTable};
use crate::host::{self, Progress, files};
use crate::volume::{Capability, Consistency, Format, OpenVolume, Result, Sink, Size, VolumeType, WriteFn};

/// The store for each type. A new store is registered here, and nowhere else in the pool.
pub fn of(kind: VolumeType) -> Option<&'static dyn Store> {
    match kind {
        VolumeType::Directory => Some(&directory::DirectoryStore),
        VolumeType::Image => Some(&image::ImageStore),
        VolumeType::Disk | VolumeType::Unknown => None,
    }
}

pub fn all() -> impl Iterator<Item = &'static dyn Store> {
    VolumeType::value_variants().iter().copied().filter_map(of)
}

/// The mode of a new volume's root folder if no owner or mode is given, so that a workload can write as any user. The
/// folder around it keeps the node's own users out.
const OPEN_TO_ALL: u32 = 0o777;

pub struct Properties {
    /// As in "the source is a directory".
    pub noun: &'static str,
    /// The name of the data, beside the record.
    pub content_name: &'static str,
    /// A new store takes the next number. Earlier releases then refuse its records, and do not take them for damaged.
    pub record_format: u32,
    /// Sizes are rounded up to a multiple of this many bytes.
    pub size_step: u64,
    /// Whether the data survives being mounted on two nodes at once.
    pub allows_many_nodes: bool,
}

/// Every method may block. The pool holds the entry's lock during each call that changes or opens it.
///
/// A method that gets no [`Entry`] is called on every store, because the record is damaged, not yet written, or on a
/// filesystem that has hung. It must pass over entries of other stores.
pub trait Store: Send + Sync {
    fn properties(&self) -> Properties;

    fn check_capability(&self, capability: &Capability) -> Result<()>;

    /// The free space that a new volume needs. Fails if this pool cannot hold volumes of this store at all.
    fn space(&self, pool: &OpenPool, record: &Record, has_size: bool) -> Result<Size>;

    /// Makes empty data in a draft, which nothing else can see yet, and takes any space that the record reserves.
    fn create(&self, draft: &Entry) -> Result<()>;

    /// Fills a created draft with the source as it was at one instant. Durable on return.
    fn copy(&self, pool: &OpenPool, source: Source, draft: &Entry) -> Result<()>;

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

    /// Sends the data to another node's [`Store::receive`]. The pool holds no lock, so a workload may be writing.
    fn send(&self, entry: &Entry, wire: &mut Wire) -> Result<()>;

    /// Makes a created draft equal to what is sent, durably. Unless it `is_new`, it holds what earlier calls left.
    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, care: Care) -> Result<()>;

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

    /// Must not touch the pool's filesystem.
    fn is_mount_of(&self, key: &Key, mount: &Mount) -> bool;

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

    /// Frees the data of an entry's folder, which the pool then removes.
    fn destroy(&self, folder: &Path, progress: &Progress) -> host::Result<()> {
        files::remove_reporting(&folder.join(self.properties().content_name), progress)
    }
}
