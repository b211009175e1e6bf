//! Reading a volume for a backup, at one instant, whether or not it is in use.

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Capability, Consistency, Context, Error, Format, Result, Volume, VolumeId, Writer};
use crate::host::Progress;
use crate::host::filesystem::FsType;

/// A node's part in backups.
#[async_trait]
pub trait BackupAccess: Send + Sync {
    /// Gives way, with [`BackupError::Interrupted`](super::BackupError::Interrupted), to any call that the read would
    /// hold up.
    async fn capture(&self, target: CaptureTarget, sink: Arc<dyn Sink>) -> Result<Consistency>;

    /// Fills a new disk that the controller has attached here. A pool makes its volumes through a
    /// [`Restorer`](super::Restorer) instead.
    async fn fill(&self, _disk: NewDisk, _format: Format, _writer: Writer) -> Result<()> {
        Err(Error::NotOffered("disks"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaptureTarget {
    pub id: VolumeId,
    /// The orchestrator gives it out as a raw device.
    pub is_raw: bool,
    /// What attaching a disk returned. With none, the disk is read only if it is mounted.
    pub attachment: Option<Context>,
    /// Earlier tries were interrupted, so a copy is worth its room.
    pub prefers_copy: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewDisk {
    pub volume: Volume,
    pub capability: Capability,
    pub attachment: Context,
}

/// Takes a volume's data, in one pass or several. Only the last counts, and each reads only what has changed since the
/// one before. Both calls block.
pub trait Sink: Send + Sync {
    /// Does all of the next pass that needs no data, so that nothing need be held still for it.
    fn prepare(&self) -> Result<()>;

    /// `None` stands for a volume that has never held anything. The data is closed again on return.
    fn pass(&self, view: Option<View>) -> Result<()>;

    /// Cancelling this ends a pass within moments.
    fn progress(&self) -> &Arc<Progress>;
}

pub struct View<'a> {
    pub format: Format,
    /// The root folder, or a file or a device.
    pub data: &'a File,
    pub filesystem: Option<FsType>,
    /// No later than the instant that the data shows.
    pub instant: SystemTime,
    pub is_decrypted: bool,
}
