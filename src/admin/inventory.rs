//! Volumes and snapshots as an operator wants to see them. The names of the fields are those of `--output json`.

use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Admin;
use crate::volume::{
    Condition, Error, ErrorKind, PartialList, Result, Size, Snapshot, SnapshotId, Volume, VolumeId, VolumeType,
    uninterrupted,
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
    /// As `namespace/name`.
    pub claim: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<VolumeType>,
    /// The node that a local volume lies on, or those that a disk is in use on.
    pub nodes: Vec<String>,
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
    pub(super) async fn list_volumes(&self, measure: bool) -> Result<Inventory<VolumeInfo>> {
        let PartialList { items, gaps, .. } = self.backend.controller()?.survey_volumes().await?;
        let described = stream::iter(items).map(|volume| self.describe(volume, measure)).buffered(MEASURED_AT_ONCE);
        let mut items: Vec<_> = described.collect().await;
        items.sort_by(|one, other| (&one.claim, &one.name, &one.id).cmp(&(&other.claim, &other.name, &other.id)));
        Ok(Inventory { items, gaps: gaps.iter().map(Error::to_string).collect() })
    }

    pub(super) async fn list_snapshots(&self) -> Result<Inventory<SnapshotInfo>> {
        let PartialList { items, gaps, .. } = self.backend.controller()?.survey_snapshots().await?;
        let mut items: Vec<_> = items.into_iter().map(SnapshotInfo::from).collect();
        items.sort_by_key(|snapshot| snapshot.created);
        Ok(Inventory { items, gaps: gaps.iter().map(Error::to_string).collect() })
    }

    /// `named` is an id, a name, a claim as `namespace/name`, or a claim's name alone.
    pub async fn find_volume(&self, named: &str, measure: bool) -> Result<VolumeInfo> {
        let (controller, named) = (self.backend.controller()?, named.trim());
        let volume = match self.found(named, async { controller.get(named.parse()?).await }).await? {
            Some(volume) => volume,
            None => {
                let mut all = self.list_volumes(false).await?;
                // An old copy goes only by its id.
                all.items.retain(|one| !one.superseded);
                let claim_name = |one: &VolumeInfo| Some(one.claim.as_ref()?.split_once('/')?.1.to_owned());
                let names = |one: &VolumeInfo| vec![one.name.clone(), one.claim.clone(), claim_name(one)];
                controller.get(all.pick("volume", named, names, |one| one.id.to_string())?.id).await?
            }
        };
        let mut info = self.describe(volume, measure).await;
        if let Some(node) = self.backend.node.clone() {
            let id = info.id.clone();
            info.mounts = Some(uninterrupted((), move || node.mount_points(&id)).await?);
        }
        Ok(info)
    }

    /// `named` is an id or a name.
    pub async fn find_snapshot(&self, named: &str) -> Result<SnapshotInfo> {
        let (controller, named) = (self.backend.controller()?, named.trim());
        match self.found(named, async { controller.get_snapshot(named.parse()?).await }).await? {
            Some(snapshot) => Ok(snapshot.into()),
            None => {
                let all = self.list_snapshots().await?;
                all.pick("snapshot", named, |one| vec![one.name.clone()], |one| one.id.to_string())
            }
        }
    }

    /// Gives `None` if `id` is malformed, or if nothing has that id.
    async fn found<T>(&self, id: &str, lookup: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let error = match lookup.await {
            Err(error @ Error::WentWithNode(_)) => return Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => return Ok(None),
            Err(error) => error,
            Ok(found) => return Ok(Some(found)),
        };
        match self.backend.members.as_ref().zip(self.backend.controller()?.node_of(id)) {
            Some((members, node)) if members.forgotten().await.is_ok_and(|all| all.contains(&node)) => {
                Err(Error::WentWithNode(node))
            }
            _ => Err(error),
        }
    }

    /// A volume that cannot be measured is still shown.
    async fn describe(&self, volume: Volume, measure: bool) -> VolumeInfo {
        let used_bytes = match self.backend.controller.as_ref().filter(|_| measure) {
            Some(controller) => controller.used(volume.id.clone()).await.ok().flatten(),
            None => None,
        };
        VolumeInfo { used_bytes, ..volume.into() }
    }
}

impl<T> Inventory<T> {
    /// The one item that goes by this name. Letter case counts only where it tells two apart.
    fn pick(
        self,
        what: &'static str,
        named: &str,
        names: impl Fn(&T) -> Vec<Option<String>>,
        id: impl Fn(&T) -> String,
    ) -> Result<T> {
        let goes_by = |item: &T, is_same: fn(&str, &str) -> bool| {
            names(item).iter().flatten().any(|name| is_same(name.trim(), named))
        };
        let (exact, others): (Vec<_>, Vec<_>) = self.items.into_iter().partition(|item| goes_by(item, str::eq));
        let loose = || others.into_iter().filter(|item| goes_by(item, str::eq_ignore_ascii_case)).collect();
        let mut matches: Vec<_> = if exact.is_empty() { loose() } else { exact };
        let named = named.to_owned();
        if matches.len() > 1 {
            return Err(Error::Ambiguous { what, named, ids: matches.iter().map(id).collect::<Vec<_>>().join(", ") });
        }
        // A node that is down may hold an item of this name, so neither a match nor a miss is certain.
        match (matches.pop(), self.gaps.into_iter().next()) {
            (Some(item), None) => Ok(item),
            (None, None) => Err(Error::NoneNamed { what, named }),
            (_, Some(gap)) => Err(Error::NameUncertain { named, gap }),
        }
    }
}
