//! What stowage asks of Kubernetes or Nomad, so that their records follow the volumes.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{AccessMode, NodeLabel, Policy, Reference, Referent, Result, Volume, VolumeId};
use crate::host::filesystem::FsType;

/// Every method is safe to repeat, also from another process after a kill at any point: what a later call must know is
/// kept in the orchestrator. A volume that the orchestrator does not know is passed over.
#[async_trait]
pub trait Orchestrator: Send + Sync {
    /// Sorts volumes of one node into those that must stay together, with any others that they are used with. It fails
    /// if this process lacks a right that a move needs, since finding that out later would cost downtime.
    async fn workloads(&self, volumes: &[VolumeId]) -> Result<Vec<Workload>>;

    /// Asks what uses the volumes to stop, and keeps it from starting again on their node. Returns what is in the way,
    /// such as a disruption budget. It is called again and again, until it returns `None` and nothing is mounted.
    async fn stop(&self, volumes: &[VolumeId]) -> Result<Option<String>>;

    /// Makes all that referred to `from` refer to `to`.
    async fn rebind(&self, from: &VolumeId, to: &Volume) -> Result<()>;

    /// Ends what `stop` began, for these ids. A volume that has not been rebound is put back as it was.
    async fn resume(&self, volumes: &[VolumeId]) -> Result<()>;

    /// Fails unless `claim`, as `namespace/name`, could be bound to a new volume of `class`. Until `bind`, this driver
    /// provisions no other for it.
    async fn hold_claim(&self, claim: &str, class: Option<&str>) -> Result<()>;

    /// Leaves `claim` bound to the volume, and makes it if need be.
    async fn bind(&self, volume: &Volume, claim: &str) -> Result<()>;

    /// Makes known those of the volumes that are not. With `is_trial` it only says what it would do.
    async fn adopt(&self, volumes: &[Volume], is_trial: bool) -> Result<Vec<Adoption>>;

    /// All that refers to this driver's volumes or snapshots. It fails if this process may not see that.
    async fn references(&self, to: Referent) -> Result<Vec<Reference>>;

    /// The pods or allocations that use each claim or Nomad volume, by its `namespace/name`.
    async fn users(&self) -> Result<BTreeMap<String, Vec<String>>>;

    /// Whether a workload on the node has the volume. Where each node is a controller, its own word is enough.
    async fn is_used_on(&self, _volume: &VolumeId, _node: &NodeLabel) -> Result<bool> {
        Ok(true)
    }

    /// Each volume that it knows, with what its owner has asked of its backups. `None` if this process may not see that.
    async fn policies(&self) -> Result<Option<BTreeMap<VolumeId, Policy>>>;

    /// `None` if it does not know the volume, or this process may not see it.
    async fn claim(&self, volume: &VolumeId) -> Result<Option<Claim>>;

    /// Comes before the volume `lost` is restored, under whatever id. It fails if the claim has another volume by now,
    /// and keeps the claim from getting an empty one. With no claim it changes nothing, and only checks the rights.
    async fn prepare_recovery(&self, lost: &VolumeId, claim: Option<&Claim>) -> Result<()>;

    /// Makes all that referred to `lost` refer to `to`, and ends what ran on its node. If the orchestrator does not know
    /// `lost`, it makes `claim` again.
    async fn recover(&self, lost: &VolumeId, to: &Volume, claim: Option<&Claim>) -> Result<()>;

    /// Tells the volume's owner how a scheduled backup went, where there is a way to.
    async fn report_backup(&self, _claim: &Claim, _outcome: std::result::Result<&str, &str>) {}
}

/// All that an orchestrator knows of a volume. Backups store it, so a field may be added, with a default, and none
/// renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// As `namespace/name`. A PersistentVolume may have no claim.
    pub known_as: Option<String>,
    pub is_block: bool,
    pub filesystem: Option<FsType>,
    /// The widest access mode for many nodes that it has.
    #[serde(default)]
    pub many_nodes: Option<AccessMode>,
    /// Those of its class or its specification that are for the driver.
    pub parameters: BTreeMap<String, String>,
    pub objects: ClaimObjects,
}

/// In the orchestrator's own form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimObjects {
    Kubernetes { volume: serde_json::Value, claim: serde_json::Value },
    Nomad(serde_json::Value),
}

#[derive(Default)]
pub struct Workload {
    pub volumes: BTreeSet<VolumeId>,
    /// For people, such as `pod shop/postgres-0`.
    pub names: BTreeSet<String>,
    /// Where it could run if its volumes were there. `None` allows any node.
    pub nodes: Option<BTreeSet<NodeLabel>>,
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adoption {
    pub volume: VolumeId,
    pub name: Option<String>,
    /// What the orchestrator knows it by: a claim or a Nomad volume, as `namespace/name`.
    pub known_as: Option<String>,
    /// Why it was left out.
    pub problem: Option<String>,
}
