//! What a backend provides to the node service.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::SecretString;

use super::{AccessMode, Capability, Condition, Context, Result, Size, ThinDisk, Topology, VolumeId};
use crate::host::filesystem::{Allocation, FormatOptions, FsType, XfsCommand};
use crate::host::mount::{Location, Mount, MountTable};
use crate::host::{BlockDevice, Owner};

/// A file in a volume's namespace folder, which says that a second Nomad namespace has asked for the volume.
pub const CONTESTED_MARK: &str = "contested";
/// The file beside it that names the namespace that has the volume.
pub const OWNER_MARK: &str = "owner";
/// Beside it, the id that the owner last mounted the volume by.
pub const ID_MARK: &str = "id";

/// What the orchestrator passes on to a node along with a volume's id.
#[derive(Default)]
pub struct NodeContext {
    pub volume_context: Context,
    pub publish_context: Context,
    pub secrets: BTreeMap<String, SecretString>,
}

/// Every method may block.
pub trait NodeBackend: Send + Sync {
    fn topology(&self) -> Result<Option<Topology>>;

    /// Adds what the backend knows about how the volume must be mounted.
    fn complete(&self, _id: &VolumeId, capability: &Capability, _context: &NodeContext) -> Result<Capability> {
        Ok(capability.clone())
    }

    /// Makes the volume's data available on this node, if it can be used with `capability`. Nothing else changes the
    /// volume until the result is dropped.
    fn open(&self, id: &VolumeId, capability: Option<&Capability>, context: &NodeContext) -> Result<OpenVolume>;

    /// Like [`Self::open`], for growing a volume that is mounted here.
    fn open_mounted(
        &self,
        id: &VolumeId,
        capability: Option<&Capability>,
        context: &NodeContext,
    ) -> Result<OpenVolume> {
        self.open(id, capability, context)
    }

    /// Called while the volume is open, before the volume is mounted at `point`. Fails if another node has it and
    /// `mode` does not allow that. `for_writer` is false for a staging path and for a read-only mount.
    fn announce_mount(&self, _id: &VolumeId, _point: &Path, _mode: AccessMode, _for_writer: bool) -> Result<()> {
        Ok(())
    }

    /// Tells this volume's mounts from another's without touching the storage, which may be gone. The caller has named
    /// the mount's path, so in doubt the answer is true.
    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool;

    /// The mounts that are known to be this volume's. A backend leaves out those that it is in doubt about.
    fn mounts_of<'a>(&self, id: &VolumeId, table: &'a MountTable) -> Vec<&'a Mount> {
        table.iter().filter(|mount| self.is_mount_of(id, mount)).collect()
    }

    /// The result is kept until the unmount ends, so that the backend knows of one that hangs.
    fn begin_unmount(&self, _id: &VolumeId, _mount: &Mount) -> Option<Box<dyn Send>> {
        None
    }

    /// Gives up whatever this node holds for the volume and no mount uses.
    fn release(&self, id: &VolumeId) -> Result<()>;

    fn condition(&self, id: &VolumeId) -> Result<Condition>;

    /// The size of a volume that nothing keeps within it, and that has no filesystem of its own to report its use.
    fn unenforced_size(&self, _id: &VolumeId) -> Option<Size> {
        None
    }

    /// Whether the storage is known to answer, so that a volume that is abnormal can still be measured.
    fn is_responsive(&self, _id: &VolumeId) -> bool {
        false
    }

    /// A new path, on lasting storage, for the files that were found at `stray` instead of in the volume.
    fn rescue_path(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf>;

    /// Calls `work` with the path of a folder beside the volume's record, where its Nomad namespace is noted. Does
    /// nothing if the backend has no such record. If the storage is full, makes room and calls `work` again.
    fn with_namespace_folder(&self, _id: &VolumeId, _work: &mut dyn FnMut(&Path) -> Result<()>) -> Result<()> {
        Ok(())
    }
}

pub enum OpenVolume {
    Directory(Directory),
    Disk(Box<dyn Disk>),
}

pub struct Directory {
    pub folder: File,
    pub size: Size,
    /// Whether the folder was there before stowage. Its files then keep their owners.
    pub is_foreign: bool,
    /// How long another node's write may take to show on this one.
    pub cache_time: Duration,
    pub _lock: Box<dyn Send>,
}

/// A block device, and what the node must know to put a filesystem on it.
pub trait Disk: Send {
    fn device(&self) -> &BlockDevice;

    /// The filesystem that was asked for when the volume was made.
    fn filesystem(&self) -> Option<FsType>;

    fn format_options(&self) -> FormatOptions {
        FormatOptions::default()
    }

    /// What to run on each new mount that is writable.
    fn xfs_command(&self) -> Option<&XfsCommand> {
        None
    }

    /// What the user asked for.
    fn owner(&self) -> Owner;

    /// What the root folder of a new filesystem gets.
    fn owner_of_new_root(&self) -> Owner {
        self.owner()
    }

    fn allocation(&self) -> Allocation;

    /// `None` for a disk whose room, if it can lack any, this node cannot ask about.
    fn thin(&self) -> Option<&dyn ThinDisk> {
        None
    }

    /// Reserves again any space that formatting or growing gave back.
    fn restore_allocation(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the device take up the size that the controller has given the volume.
    fn refresh_size(&self) -> Result<()> {
        Ok(())
    }

    /// The volume's size as the orchestrator counts it, which includes any header in front of the device.
    fn capacity(&self) -> Result<Size>;

    /// True only with proof that the device holds no data.
    fn is_blank(&self) -> Result<bool> {
        self.is_blank_from(0)
    }

    /// The same for all that follows this offset.
    fn is_blank_from(&self, start: u64) -> Result<bool>;

    fn is_due(&self, step: PendingStep) -> Result<bool>;

    /// Whether [`PendingStep::Format`] is due for the decrypted view of this disk.
    fn is_format_due_in(&self, _view: &BlockDevice) -> Result<bool> {
        self.is_due(PendingStep::Format)
    }

    /// Durable on return.
    fn set_due(&self, step: PendingStep, due: bool) -> Result<()>;

    /// The device that [`Self::device`] is the decrypted view of.
    fn encrypted_device(&self) -> Option<&BlockDevice> {
        None
    }

    /// Keeps the device until [`NodeBackend::release`], though nothing holds it open.
    fn keep_attached(&self) -> Result<()> {
        Ok(())
    }
}

/// Work on a disk that a kill may interrupt and the next stage must then do.
#[derive(Clone, Copy, PartialEq)]
pub enum PendingStep {
    /// The disk was proved blank and has held nothing since but what mkfs wrote.
    Format,
    /// The root folder has yet to get its owner.
    Owner,
    /// The filesystem was sound before a resize that may not have finished.
    Repair,
    /// It is a copy, and a btrfs in it has yet to get a UUID of its own.
    Identity,
}
