//! What an operator can ask of a running driver beyond CSI.

mod backups;
mod binding;
mod checkup;
mod inventory;
mod lookup;
mod moves;
pub mod protocol;
mod references;
mod status;

use std::path::PathBuf;
use std::sync::Arc;

pub use backups::BackupList;
pub use checkup::{CheckupOrder, Examiner};
pub use inventory::{Inventory, SnapshotInfo, VolumeInfo};
pub use moves::MoveList;
use protocol::*;
pub use references::References;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
pub use status::{Status, VolumeStatus};

use crate::backend::{Backend, BackendKind};
use crate::backup;
use crate::nfs::Nfs;
use crate::restic::Lane;
use crate::restic::protocol::{Depth, ListFiles, Prune};
use crate::volume::{Error, Members, NodeId, Orchestrator, Referent, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverInfo {
    pub version: String,
    pub driver: String,
    pub backend: BackendKind,
    /// `None` in a process that mounts nothing.
    pub node: Option<NodeId>,
    pub serves_controller: bool,
    /// Whether it is a controller that knows other nodes, and can have them checked.
    #[serde(default)]
    pub has_peers: bool,
    /// Whether it is a controller under Kubernetes or Nomad, and can be asked what they refer to.
    #[serde(default)]
    pub is_orchestrated: bool,
    pub pool: Option<PathBuf>,
    pub kubelet_dir: Option<PathBuf>,
}

pub struct Admin {
    pub info: DriverInfo,
    pub backend: Arc<Backend>,
    pub backups: Arc<backup::Backups>,
    pub nfs: Nfs,
    pub checkup: Box<dyn Examiner>,
    pub orchestrator: Option<Arc<dyn Orchestrator>>,
}

impl Admin {
    pub async fn answer(&self, message: Message) -> Result<Box<RawValue>> {
        if matches!(message, Message::Forget(_) | Message::ForgetLostPool(_) | Message::Release(_)) {
            self.backend.controller()?;
        }
        let manager = || self.backups.manager();
        Ok(match message {
            Message::Describe => reply::<Describe>(self.info.clone()),
            Message::Overview => reply::<Overview>(self.status().await?),
            Message::ListReferences(ListReferences(to)) => {
                reply::<ListReferences>(self.references(to).await?.all().cloned().collect())
            }
            Message::Volumes(it) => {
                let references = self.references_in_sight(Referent::Volumes).await;
                reply::<Volumes>(self.list_volumes(it.measure, &references).await?)
            }
            Message::Volume(it) => reply::<Volume>(self.find_volume(&it.named, it.measure).await?),
            Message::Snapshots => {
                reply::<Snapshots>(self.list_snapshots(&self.references_in_sight(Referent::Snapshots).await).await?)
            }
            Message::Snapshot(it) => reply::<Snapshot>(self.find_snapshot(&it.named).await?),
            Message::Nodes => reply::<Nodes>(self.members()?.list().await?),
            Message::Forget(it) => reply::<Forget>(self.members()?.forget(it.node.label(), it.undo).await?),
            Message::ForgetLostPool(it) => {
                self.members()?.forget_lost_pool(it.node.label()).await?;
                reply::<ForgetLostPool>(vec![it.node.label()])
            }
            Message::Release(it) => {
                let members = self.backend.members.as_ref().ok_or(Error::NothingToRelease)?;
                reply::<Release>(members.release(it.node.label(), it.absence).await?)
            }
            Message::Restore(it) => {
                reply::<Restore>(self.backend.controller()?.restore(it.volume, it.snapshot).await?.into())
            }
            Message::Jobs => reply::<Jobs>(self.backend.controller()?.jobs().await),
            Message::CancelJob(it) => {
                self.backend.controller()?.cancel_job(it.kind, it.subject).await;
                reply::<CancelJob>(())
            }
            Message::Moves => reply::<Moves>(self.list_moves().await),
            Message::PlanMoves(PlanMoves(order)) => reply::<PlanMoves>(self.moves()?.plan(&order).await?),
            Message::BeginMoves(BeginMoves(order)) => reply::<BeginMoves>(self.moves()?.begin(&order).await?),
            Message::CancelMove(CancelMove(it)) => reply::<CancelMove>(self.moves()?.cancel(it).await?),
            Message::ReopenNode(ReopenNode(node)) => reply::<ReopenNode>(self.moves()?.reopen(node).await?),
            Message::HoldClaim(it) => {
                reply::<HoldClaim>(self.orchestrator()?.hold_claim(&it.claim, it.class.as_deref()).await?)
            }
            Message::Bind(it) => reply::<Bind>(self.bind(it.volume, &it.claim).await?),
            Message::Adopt(it) => reply::<Adopt>(self.adopt(it.is_trial).await?),
            Message::Backups(it) => reply::<Backups>(self.list_backups(it.of.as_deref()).await?),
            Message::FindBackup(it) => reply::<FindBackup>(self.find_backup(&it.named).await?),
            Message::BackupRecipe(it) => reply::<BackupRecipe>(manager()?.recipe(it.0).await?),
            Message::BackupFiles(BackupFiles { backup: id, path }) => {
                reply::<BackupFiles>(manager()?.repository()?.ask(Lane::Quick, ListFiles { id, path }).await?)
            }
            Message::BackUp(it) => reply::<BackUp>(manager()?.back_up(it.0).await?),
            Message::DeleteBackups(it) => reply::<DeleteBackups>(manager()?.delete(it.0).await?),
            Message::CheckBackups(it) => reply::<CheckBackups>(
                manager()?.check(if it.reads_data { Depth::AllData } else { Depth::Structure }).await?,
            ),
            Message::PruneBackups => reply::<PruneBackups>(manager()?.repository()?.ask(Lane::Data, Prune).await?),
            Message::RestoreBackup(it) => {
                reply::<RestoreBackup>(manager()?.restore_in_place(it.volume, it.backup, it.parameters).await?.into())
            }
            Message::PlanRecovery(it) => reply::<PlanRecovery>(manager()?.plan_recovery(&it.0).await?),
            Message::Recover(it) => reply::<Recover>(manager()?.recover(*it.0).await?.into()),
            Message::CheckNodes => reply::<CheckNodes>(self.check_nodes().await?),
            Message::Checkup => reply::<Checkup>(self.checkup.run().await),
        }?)
    }

    fn members(&self) -> Result<&dyn Members> {
        let backend = self.info.backend;
        let problem = format!("the {backend} backend keeps no record of nodes; remove the node with its own tools");
        self.backend.members.as_deref().ok_or(Error::Unsupported(problem))
    }
}
