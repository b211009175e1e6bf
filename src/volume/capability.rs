//! One way of using a volume.

use crate::host::filesystem::FsType;
use crate::host::mount::MountFlags;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Capability {
    pub access: Access,
    pub mode: AccessMode,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Block,
    Mount { filesystem: Option<FsType>, flags: MountFlags },
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessMode {
    /// Any number of workloads on one node write.
    NodeWriters,
    /// One workload writes.
    SoleWriter,
    NodeReaders,
    ClusterReaders,
    /// Workloads on several nodes read, and some of them write.
    ClusterWriters,
}

impl AccessMode {
    pub fn spans_nodes(self) -> bool {
        matches!(self, Self::ClusterReaders | Self::ClusterWriters)
    }

    /// The widest of those that span nodes.
    pub fn widest(capabilities: &[Capability]) -> Option<Self> {
        [Self::ClusterWriters, Self::ClusterReaders]
            .into_iter()
            .find(|mode| capabilities.iter().any(|it| it.mode == *mode))
    }

    pub fn only_reads(self) -> bool {
        matches!(self, Self::NodeReaders | Self::ClusterReaders)
    }
}

impl Capability {
    pub fn block() -> Self {
        Self { access: Access::Block, mode: AccessMode::NodeWriters }
    }

    pub fn mount(filesystem: Option<FsType>) -> Self {
        Self { access: Access::Mount { filesystem, flags: MountFlags::default() }, mode: AccessMode::NodeWriters }
    }

    pub fn is_block(&self) -> bool {
        self.access == Access::Block
    }

    pub fn spans_nodes_with_files(&self) -> bool {
        self.mode.spans_nodes() && !self.is_block()
    }

    pub fn filesystem(&self) -> Option<FsType> {
        match self.access {
            Access::Block => None,
            Access::Mount { filesystem, .. } => filesystem,
        }
    }

    /// The flags to mount with. A reader's mount is read-only, whatever its flags say.
    pub fn flags(&self) -> MountFlags {
        let given = match &self.access {
            Access::Block => MountFlags::default(),
            Access::Mount { flags, .. } => flags.clone(),
        };
        given.read_only_if(self.mode.only_reads())
    }
}
