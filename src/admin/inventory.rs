//! Volumes and snapshots as an operator wants to see them. The names of the fields are those of `--output json`.

use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Admin, References};
use crate::volume::{
    Condition, Error, PartialList, PoolName, Result, Size, Snapshot, SnapshotId, Volume, VolumeId, VolumeType,
};

const MEASURED_AT_ONCE: usize = 4;

/// Unlike a CSI list, this shows what it can while a node is down.
#[derive(Debug, Serialize, Deserialize)]
pub struct Inventory<T> {
    pub items: Vec<T>,
    /// Why items may be missing.
    pub gaps: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeInfo {
    pub id: VolumeId,
    pub name: Option<String>,
    /// Its claim or Nomad volume, as `namespace/name`, or else the last that it had.
    pub claim: Option<String>,
    /// That claim has another volume now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub displaced: bool,
    #[serde(rename = "type")]
    pub kind: Option<VolumeType>,
    /// The node that a local volume lies on, or those that a disk is in use on.
    pub nodes: Vec<String>,
    /// Its pool on that node, unless that is the default one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
    /// A quota keeps this directory within its size. Lists leave this out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quota: bool,
    /// It was made for many nodes, and is served to them over NFS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub many_nodes: bool,
    pub size_bytes: Size,
    /// What it takes up in its pool.
    pub used_bytes: Option<Size>,
    pub location: Option<String>,
    /// The id of the volume or snapshot that it was copied from.
    pub source: Option<String>,
    pub problem: Option<String>,
    /// A volume that was restored from a backup has taken its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
    /// Its mount points on the node that was asked. Lists leave this out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mounts: Option<Vec<PathBuf>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub id: SnapshotId,
    pub name: Option<String>,
    /// Its VolumeSnapshot, as `namespace/name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_as: Option<String>,
    pub volume: VolumeId,
    /// The claim of that volume.
    pub claim: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<VolumeType>,
    pub node: Option<String>,
    pub size_bytes: Size,
    pub location: Option<String>,
    pub created: Timestamp,
}

impl VolumeInfo {
    /// What a person knows it by. Every command takes it.
    pub fn label(&self) -> &str {
        let name = self.claim.as_deref().filter(|_| !self.displaced).or(self.name.as_deref());
        name.filter(|_| !self.superseded).unwrap_or(self.id.as_str())
    }

    /// Whether it is known to have no device of its own.
    pub fn is_directory(&self) -> bool {
        self.kind.is_some_and(|kind| !kind.is_device())
    }
}

impl From<Volume> for VolumeInfo {
    fn from(Volume { id, size, origin, condition, attached_to, description, .. }: Volume) -> Self {
        let owner = description.node.iter().map(ToString::to_string);
        Self {
            id,
            nodes: owner.chain(attached_to.iter().map(ToString::to_string)).collect(),
            name: description.name,
            claim: description.claim,
            kind: description.kind,
            size_bytes: size,
            pool: description.pool,
            encrypted: description.is_encrypted,
            quota: description.has_quota,
            many_nodes: description.many_nodes.is_some(),
            displaced: false,
            used_bytes: None,
            location: description.location,
            source: origin.map(|origin| origin.id().into()),
            problem: if let Condition::Abnormal(problem) = condition { Some(problem) } else { None },
            superseded: description.is_superseded,
            mounts: None,
        }
    }
}

impl From<Snapshot> for SnapshotInfo {
    fn from(Snapshot { id, source, size, created, description }: Snapshot) -> Self {
        Self {
            id,
            name: description.name,
            known_as: None,
            volume: source,
            claim: description.claim,
            kind: description.kind,
            node: description.node.map(|node| node.to_string()),
            size_bytes: size,
            location: description.location,
            created: created.try_into().unwrap_or_default(),
        }
    }
}

impl Admin {
    pub(super) async fn list_volumes(&self, measure: bool, references: &References) -> Result<Inventory<VolumeInfo>> {
        let PartialList { items, gaps, .. } = self.backend.controller()?.survey_volumes().await?;
        let described = stream::iter(items).map(|volume| self.describe(volume, measure)).buffered(MEASURED_AT_ONCE);
        let mut items: Vec<_> = described.collect().await;
        references.name_volumes(&mut items);
        items.sort_by(|one, other| (&one.claim, &one.name, &one.id).cmp(&(&other.claim, &other.name, &other.id)));
        Ok(Inventory { items, gaps: gaps.iter().map(Error::to_string).collect() })
    }

    pub(super) async fn list_snapshots(&self, references: &References) -> Result<Inventory<SnapshotInfo>> {
        let controller = self.backend.controller()?;
        let PartialList { items, gaps, .. } = controller.survey_snapshots().await?;
        let pools = if self.backend.features.is_node_local { controller.pools().await } else { Ok(Vec::new()) };
        let unread = pools.unwrap_or_default().into_iter().filter_map(|pool| pool.problem);
        let mut items: Vec<_> = items.into_iter().map(|it| references.name_snapshot(it.into())).collect();
        items.sort_by_key(|snapshot| snapshot.created);
        Ok(Inventory { items, gaps: gaps.iter().map(Error::to_string).chain(unread).collect() })
    }

    /// A volume that cannot be measured is still shown.
    pub(super) async fn describe(&self, volume: Volume, measure: bool) -> VolumeInfo {
        let used_bytes = match self.backend.controller.as_ref().filter(|_| measure) {
            Some(controller) => controller.used(volume.id.clone()).await.ok().flatten(),
            None => None,
        };
        VolumeInfo { used_bytes, ..volume.into() }
    }
}
