//! What a backend provides: [`Volumes`] to the controller service, [`Sources`] to the node service.

use std::fs::File;
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::{
    Capability, Capacity, Condition, Expansion, Listing, Owner, Page, Result, Size, SizeRange, Snapshot, SnapshotId,
    SnapshotSpec, Topology, Usage, Volume, VolumeId, VolumeSpec,
};
use crate::host::BlockDevice;
use crate::host::filesystem::{Allocation, FsType};
use crate::host::mount::{Location, Mount};

/// Every change is safe to repeat, and runs to its end even if the future is dropped.
#[async_trait]
pub trait Volumes: Send + Sync {
    /// Whether some volumes can be used from some nodes only.
    fn has_topology(&self) -> bool;

    /// Fails, with the cause, while the backend cannot serve.
    async fn check_health(&self) -> Result<()>;

    /// Returns the volume of that name if there is one and it meets the spec.
    async fn create(&self, spec: VolumeSpec) -> Result<Volume>;

    /// Succeeds for a volume that is known not to exist, and never for one that merely cannot be found now.
    async fn delete(&self, id: VolumeId) -> Result<()>;

    async fn get(&self, id: VolumeId) -> Result<Volume>;

    async fn list(&self, page: Page) -> Result<Listing<Volume>>;

    /// Why the volume cannot be used this way, or `None` if it can.
    async fn objection(&self, id: VolumeId, usage: Usage) -> Result<Option<String>>;

    async fn capacity(&self, usage: Usage, at: Option<Topology>) -> Result<Capacity>;

    /// Never shrinks a volume.
    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion>;

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot>;

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()>;

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot>;

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>>;
}

/// These calls block.
pub trait Sources: Send + Sync {
    fn topology(&self) -> Option<Topology>;

    /// Makes the volume's data available on this node, if it can be used with `capability`. Nothing else changes
    /// the volume while the source is held.
    fn open(&self, id: &VolumeId, capability: Option<&Capability>) -> Result<Source>;

    /// Called, while the source is held, before the volume is mounted at `point`.
    fn announce_mount(&self, _id: &VolumeId, _point: &Path) -> Result<()> {
        Ok(())
    }

    /// Tells this volume's mounts from another's without touching the storage, which may be gone.
    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool;

    /// Gives up whatever this node holds for the volume and no mount uses.
    fn release(&self, id: &VolumeId) -> Result<()>;

    fn condition(&self, id: &VolumeId) -> Result<Condition>;

    /// A new path, on lasting storage, for the files that were found at `stray` instead of in the volume.
    fn shelter(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf>;
}

pub enum Source {
    Directory(Directory),
    Disk(Box<dyn Disk>),
}

pub struct Directory {
    pub folder: File,
    pub size: Size,
    pub _lock: Box<dyn Send>,
}

/// A block device, and what the node must know to put a filesystem on it.
pub trait Disk: Send {
    fn device(&self) -> &BlockDevice;

    /// The filesystem that was asked for when the volume was made.
    fn filesystem(&self) -> Option<FsType>;

    fn owner(&self) -> Owner;

    fn allocation(&self) -> Allocation;

    /// Reserves again any space that formatting or growing gave back.
    fn restore_allocation(&self) -> Result<()>;

    /// True only with proof that the device holds no data.
    fn is_blank(&self) -> Result<bool>;

    fn is_due(&self, chore: Chore) -> Result<bool>;

    /// Durable on return.
    fn set_due(&self, chore: Chore, due: bool) -> Result<()>;

    /// Keeps the device until [`Sources::release`], though nothing holds it open.
    fn keep_attached(&self) -> Result<()>;
}

/// Work on a disk that a kill may interrupt and the next stage must then do.
#[derive(Clone, Copy)]
pub enum Chore {
    /// The disk was proved blank and has held nothing since but what mkfs wrote.
    Format,
    /// The root folder has yet to get its owner.
    Owner,
    /// The filesystem was sound before a resize that may not have finished.
    Repair,
}
