//! Who a disk is attached for. The backend records it with the volume, so it outlasts a kill and every process sees it.

use std::fmt;

use async_trait::async_trait;

use super::{Capability, Context, Error, NodeId, Result, Volume, VolumeId, VolumeSpec};

pub const UNFINISHED_IMPORT: &str = "its import has not finished; wait for it, or import it again, or delete it";

/// An attachment with no record is a workload's.
#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    /// One export or import, with a random name.
    Transfer(String),
    /// `stowage volume mount`.
    Mount,
    /// The node that serves the volume over NFS. It is on record whether or not the node has a replica.
    Export,
    /// An orchestrator. It is recorded only when it takes over from another holder.
    Workload,
}

impl Holder {
    /// A holder that only a later release knows counts as a workload, and so keeps its attachment.
    pub fn parse(text: &str) -> Self {
        match text.split_once('-') {
            Some(("transfer", name)) => Self::Transfer(name.to_owned()),
            None if text == "mount" => Self::Mount,
            None if text == "export" => Self::Export,
            _ => Self::Workload,
        }
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self, Self::Transfer(_))
    }

    /// Whether this holder takes over an attachment that `present` has on the same node.
    pub fn replaces(&self, present: &Self) -> bool {
        self != present && (present.is_transfer() || *self == Self::Workload)
    }

    /// Whether an export of the volume stands in this holder's way. A transfer goes to the serving node, and reads there.
    pub fn minds_exports(&self) -> bool {
        matches!(self, Self::Workload | Self::Mount)
    }

    /// `importer` is the holder whose import of the volume has not finished.
    pub fn check_may_use(&self, id: &VolumeId, importer: Option<Self>) -> Result<()> {
        match importer {
            Some(other) if other != *self => {
                Err(Error::Unsuitable { id: id.clone(), reason: UNFINISHED_IMPORT.into() })
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transfer(name) => write!(f, "transfer-{name}"),
            Self::Mount => f.write_str("mount"),
            Self::Export => f.write_str("export"),
            Self::Workload => f.write_str("workload"),
        }
    }
}

/// What becomes of an attachment when its holder is done.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    Detach,
    /// A workload has taken it over.
    Keep,
}

/// What stowage's own commands need of a backend that attaches disks. Every call is safe to repeat.
#[async_trait]
pub trait HeldDisks: Send + Sync {
    /// Records the holder before it attaches. An attachment that is there already stays with its holder, unless the new
    /// holder [replaces](Holder::replaces) it.
    async fn attach_for(&self, holder: Holder, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context>;

    /// Changes nothing unless the attachment is still this holder's. Says whether the node still had the disk.
    async fn release(&self, holder: Holder, id: VolumeId, node: NodeId, how: Release) -> Result<bool>;

    /// Every holder on record. A node's id may differ from its own in letter case.
    async fn holders(&self) -> Result<Vec<(VolumeId, NodeId, Holder)>>;

    /// The nodes that have the disk for [`Holder::Export`]. There are two only while controllers race. Detaching or
    /// deleting the volume, or attaching it for a workload, fails with [`Error::Exported`] unless there is none.
    async fn exporters(&self, id: VolumeId) -> Result<Vec<NodeId>>;

    /// Makes a volume that only `importer` can attach, in place of any unfinished import of that name. `None` if any
    /// other volume has the name.
    async fn begin_import(&self, importer: Holder, spec: VolumeSpec) -> Result<Option<Volume>>;

    /// Makes the import an ordinary volume. Returns false if another import has taken its place.
    async fn finish_import(&self, importer: Holder, id: VolumeId, node: NodeId) -> Result<bool>;

    /// Deletes the volume if it is an unfinished import of this importer's. Fails if something else may have used it.
    async fn discard_import(&self, importer: Holder, id: VolumeId) -> Result<()>;
}
