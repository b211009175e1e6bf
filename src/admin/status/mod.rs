//! The whole of one driver at a glance. The names of the fields are those of `--output json`.

mod attention;
mod audit;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::references::in_time;
use super::{Admin, Inventory, References, VolumeInfo};
use crate::doctor::{Finding, Status as Verdict};
use crate::volume::{JobInfo, MoveStatus, NodeInfo, Phase, PoolUsage, Referent, Result, VolumeId, uninterrupted};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub driver: String,
    /// Failures come first.
    pub attention: Vec<Finding>,
    pub nodes: Vec<NodeInfo>,
    pub pools: Vec<PoolUsage>,
    pub volumes: Vec<VolumeStatus>,
    pub makes_backups: bool,
    pub jobs: Vec<JobInfo>,
    pub moves: Vec<MoveStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct VolumeStatus {
    #[serde(flatten)]
    pub volume: VolumeInfo,
    /// Pods or allocations. With no orchestrator, the paths at which the node that was asked has it mounted.
    pub users: Vec<String>,
    /// The last that is not torn.
    pub last_backup: Option<Timestamp>,
}

impl Admin {
    /// Whatever cannot be found out is among the things that need attention, and the rest is still shown.
    pub(super) async fn status(&self) -> Result<Status> {
        let (controller, mut attention) = (self.backend.controller()?, Vec::new());
        let nodes = OptionFuture::from(self.backend.members.as_ref().map(|members| members.list()));
        let (nodes, storage_nodes, pools, moves, jobs, backups) = tokio::join!(
            nodes,
            controller.storage_nodes(),
            controller.pools(),
            self.list_moves(),
            controller.jobs(),
            self.backups.status()
        );
        let mut nodes = or_note(nodes.transpose(), &mut attention).unwrap_or_default();
        add_storage_nodes(&mut nodes, or_note(storage_nodes, &mut attention));
        let pools = or_note(pools, &mut attention);
        // The volumes are listed before what refers to them, as they are made before it.
        let listed = self.list_volumes(false, &References::default()).await;
        let Inventory { items: mut volumes, gaps } = listed?;
        let moving = self.moving_names(moves.items).await;
        let references = self.references(Referent::Volumes).await.map(Some);
        let references = or_note(references, &mut attention).filter(|_| self.orchestrator.is_some());

        let gaps = attention::gaps(&gaps, &nodes, references.is_some());
        attention.extend(attention::nodes(&nodes).chain(gaps).chain(attention::pools(&pools)));
        let mut users = BTreeMap::new();
        if let Some(references) = &references {
            attention.extend(self.audit_volumes(references, &mut volumes, &moving, &nodes).await);
            references.name_volumes(&mut volumes);
            users = or_note(self.users(references, &volumes).await, &mut attention);
            let snapshots = or_note(self.audit_snapshots(&nodes).await, &mut attention);
            attention.extend(snapshots);
        } else if self.orchestrator.is_none() {
            users = or_note(self.mount_points(&volumes).await, &mut attention);
        }
        volumes.sort_by(|one, other| one.label().cmp(other.label()));
        attention.extend(attention::volumes(&volumes, references.as_ref(), &moving));

        let (makes_backups, mut backups) = (backups.is_some(), backups.unwrap_or_default());
        attention.extend(backups.findings.into_iter().filter(|it| it.fix.is_some()));
        attention.sort_by_key(|it| it.status != Verdict::Failure);
        let volumes = volumes.into_iter().map(|volume| VolumeStatus {
            users: users.remove(&volume.id).unwrap_or_default(),
            last_backup: backups.last_good.remove(&volume.id),
            volume,
        });
        let (driver, moves) = (self.info.driver.clone(), self.list_moves().await.items);
        Ok(Status { driver, attention, nodes, pools, volumes: volumes.collect(), makes_backups, jobs, moves })
    }

    /// The names and ids of what was moving at any time since `earlier`. It may show twice, or seem unknown or lost.
    async fn moving_names(&self, earlier: Vec<MoveStatus>) -> BTreeSet<String> {
        let moves = earlier.into_iter().chain(self.list_moves().await.items).filter(|it| it.it.phase != Phase::Undone);
        moves.flat_map(|it| it.it.items).flat_map(|item| [item.name, item.id]).collect()
    }

    async fn users(&self, references: &References, volumes: &[VolumeInfo]) -> Result<BTreeMap<VolumeId, Vec<String>>> {
        let by_claim = in_time(self.orchestrator()?.users()).await?;
        let of_volume = |id: &VolumeId| {
            let claims = references.to(id.as_str()).iter().filter_map(|it| by_claim.get(it.known_as.as_ref()?));
            claims.flatten().cloned().collect()
        };
        Ok(volumes.iter().map(|volume| (volume.id.clone(), of_volume(&volume.id))).collect())
    }

    async fn mount_points(&self, volumes: &[VolumeInfo]) -> Result<BTreeMap<VolumeId, Vec<String>>> {
        let Some(node) = self.nfs.agent.clone() else { return Ok(BTreeMap::new()) };
        let ids: Vec<_> = volumes.iter().map(|volume| volume.id.clone()).collect();
        let paths = move |id: VolumeId| {
            let paths = node.mount_points(&id)?.iter().map(|path| path.display().to_string()).collect();
            Ok((id, paths))
        };
        uninterrupted((), move || ids.into_iter().map(paths).collect()).await
    }
}

/// A node that runs both stowage and the storage system has one row, which shows a problem of either.
fn add_storage_nodes(nodes: &mut Vec<NodeInfo>, of_storage: Vec<NodeInfo>) {
    for node in of_storage {
        match nodes.iter_mut().find(|known| known.name == node.name) {
            Some(known) if known.problem.is_none() => *known = node,
            Some(_) => {}
            None => nodes.push(node),
        }
    }
}

fn or_note<T: Default>(outcome: Result<T>, attention: &mut Vec<Finding>) -> T {
    outcome.unwrap_or_else(|error| {
        attention.push(attention::INCOMPLETE.cannot_tell(error));
        T::default()
    })
}
