//! Details that help a person recognise a volume or snapshot. CSI has no fields for them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{AccessMode, NodeLabel, Policy, PoolName};
use crate::host::filesystem::FsType;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: Option<String>,
    /// The Kubernetes claim that it was made for, as `namespace/name`.
    pub claim: Option<String>,
    #[serde(rename = "form")]
    pub kind: Option<VolumeType>,
    /// The only node that has its data.
    pub node: Option<NodeLabel>,
    /// Its pool on that node, unless that is the default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    /// Whether its pool has encrypted it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_encrypted: bool,
    /// Whether a quota keeps a directory within its size. Only a pool's `get` can tell.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_quota: bool,
    /// The widest access mode for many nodes that its filesystem was made for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub many_nodes: Option<AccessMode>,
    /// Where the data lies, in the backend's own terms.
    pub location: Option<String>,
    /// Tells it from any other that has had its name, and stays the same when it moves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub birth: Option<Birth>,
    /// What it was made with, if the backend records that.
    #[serde(skip_serializing_if = "Policy::is_empty")]
    pub backups: Policy,
    /// Its node was given up as lost, and it has been restored from a backup on another.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_superseded: bool,
    #[serde(skip_serializing_if = "Binding::is_empty")]
    pub binding: Binding,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Birth {
    Time(jiff::Timestamp),
    Id(String),
}

/// What an orchestrator that has lost a volume needs to take it up again. Only a pool's `get` can tell, and a volume
/// of an earlier release has no `class` or `is_block`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    pub class: Option<String>,
    /// Whether it was made as a raw device.
    pub is_block: bool,
    pub filesystem: Option<FsType>,
    /// Known once Nomad has mounted it.
    pub nomad_namespace: Option<String>,
    /// What Nomad's jobs ask for it by, which need not be its name.
    pub nomad_id: Option<String>,
    /// Those that would make another like it.
    pub parameters: BTreeMap<String, String>,
}

impl Binding {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Description {
    pub fn claim_of(namespace: Option<&str>, name: Option<&str>) -> Option<String> {
        Some(format!("{}/{}", namespace?, name?))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// How a volume is held. Users can ask for those that a pool has a store for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum VolumeType {
    Directory,
    Image,
    /// A logical volume in an LVM thin pool.
    Thin,
    /// A device that the backend attaches.
    #[value(skip)]
    Disk,
    /// A type that only a later release knows.
    #[value(skip)]
    #[serde(other)]
    Unknown,
}

impl VolumeType {
    /// Whether the volume is a block device, which gives it a hard size limit and a filesystem of its own.
    pub fn is_device(self) -> bool {
        match self {
            Self::Directory => false,
            Self::Image | Self::Thin | Self::Disk | Self::Unknown => true,
        }
    }
}

impl fmt::Display for VolumeType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
