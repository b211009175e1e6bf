//! A controller's part in making a backup: it gathers what is known of the volume, and has a node store it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Task;
use super::agent::BackupOrder;
use super::nodes::Nodes;
use super::subjects::State;
use crate::backend::BackendKind;
use crate::host::Progress;
use crate::restic::Repository;
use crate::volume::{
    Backup, BackupError, BackupSource, CaptureTarget, Claim, ControllerBackend, Error, ErrorKind, Job, JobKind, Jobs,
    Members, Mutex, NodeLabel, Orchestrator, Recipe, Result, Retention, Schedule, Tearing, Volume, VolumeId,
    VolumeType, digest,
};

/// How often a backup starts again after it has given way, and the pause before each try.
const RETRIES: u32 = 4;
const PAUSE: Duration = Duration::from_secs(3);
/// From this retry on, a pool's image is read from a copy.
const RETRY_WITH_COPY: u32 = 2;

pub struct Manager {
    pub(super) repository: Option<Arc<Repository>>,
    pub(super) driver: String,
    pub(super) kind: BackendKind,
    pub(super) here: NodeLabel,
    /// For volumes that do not choose their own.
    pub(super) schedule: Schedule,
    pub(super) retention: Retention,
    /// The backend's own controller.
    pub(super) inner: Arc<dyn ControllerBackend>,
    pub(super) members: Option<Arc<dyn Members>>,
    pub(super) orchestrator: Option<Arc<dyn Orchestrator>>,
    pub(super) nodes: Nodes,
    pub(super) backups: Arc<Jobs<Option<Backup>>>,
    /// The restores onto attached disks. A pool runs its own.
    pub(super) restores: Arc<Jobs<Volume>>,
    pub(super) state: Mutex<State>,
}

#[derive(Clone)]
pub(super) enum Occasion {
    Scheduled { due: Timestamp, next: Option<Timestamp> },
    Requested { name: String, tearing: Tearing },
}

impl Manager {
    pub fn repository(&self) -> Result<&Arc<Repository>> {
        Ok(self.repository.as_ref().ok_or(BackupError::NotSet)?)
    }

    /// Backs the volume up now, or waits for the backup that an earlier such call began.
    pub async fn back_up(self: &Arc<Self>, id: VolumeId) -> Result<Backup> {
        let occasion = Occasion::Requested { name: format!("manual-{:.0}", Timestamp::now()), tearing: Tearing::Allow };
        let (this, job) = (self.clone(), Job::new(JobKind::Backup, id.as_str(), String::new()));
        let (subject, progress) = (id.to_string(), job.progress.clone());
        let work = async move { this.store(&id, occasion, &progress).await };
        self.backups.run(Self::job_id(JobKind::Backup, &subject), job, work).await?.ok_or(Error::Busy(subject))
    }

    pub(super) fn job_id(kind: JobKind, subject: &str) -> String {
        format!("the backup {} {subject}", if kind == JobKind::Snapshot { "named" } else { "of" })
    }

    pub(super) fn series(&self, volume: &Volume) -> String {
        let (name, birth) = (&volume.description.name, &volume.description.birth);
        digest(&serde_json::json!([self.driver, name, birth, birth.is_none().then_some(&volume.id)]).to_string())
    }

    pub(super) async fn claim(&self, id: &VolumeId) -> Result<Option<Claim>> {
        let Some(orchestrator) = &self.orchestrator else { return Ok(None) };
        orchestrator.claim(id).await
    }

    /// `None` if another scheduler has made the backup that was due.
    pub(super) async fn store(&self, id: &VolumeId, occasion: Occasion, progress: &Progress) -> Result<Option<Backup>> {
        let repository = self.repository()?.ensure().await?;
        let mut retry = 0;
        loop {
            let volume = self.inner.get(id.clone()).await?;
            let mut order = self.order(&volume, repository.clone(), occasion.clone()).await?;
            order.target.prefers_copy = retry >= RETRY_WITH_COPY;
            let outcome = match self.inner.held_disks() {
                Some(disks) => self.store_disk(disks, &volume, order, progress).await,
                None => self.store_from_pool(&volume, order, progress).await,
            };
            match outcome {
                Err(error) if error.kind() == ErrorKind::Retry && retry < RETRIES && !progress.is_cancelled() => {
                    tracing::info!(volume = %id, %error, "a backup starts again");
                    retry += 1;
                    tokio::time::sleep(PAUSE * retry).await;
                }
                Ok(Some(backup)) => {
                    let (uploaded, torn) = (backup.uploaded_bytes.0, backup.torn);
                    tracing::info!(volume = %id, backup = %backup.id, uploaded, torn, "backed up a volume");
                    self.state.lock().note(&backup);
                    return Ok(Some(backup));
                }
                outcome => return outcome,
            }
        }
    }

    async fn order(&self, volume: &Volume, repository: String, occasion: Occasion) -> Result<BackupOrder> {
        let (Volume { id, description, .. }, claim) = (volume, self.claim(&volume.id).await?);
        if description.is_superseded {
            let reason = "it is an old copy, which must not become the latest backup of the volume that replaced it";
            return Err(Error::Unsuitable { id: id.clone(), reason: reason.into() });
        }
        // The record's claim may have been deleted, and its name given to another volume.
        let known_as = match &claim {
            Some(claim) => claim.known_as.clone(),
            None if self.policies().await?.is_some() => None,
            None => description.claim.clone(),
        };
        let (name, tearing, due, next_due) = match occasion {
            Occasion::Scheduled { due, next } => (None, Tearing::Allow, Some(due), next),
            Occasion::Requested { name, tearing } => (Some(name), tearing, None, None),
        };
        let source = BackupSource {
            series: self.series(volume),
            driver: self.driver.clone(),
            volume: id.clone(),
            volume_name: description.name.clone().unwrap_or_else(|| id.to_string()),
            claim: known_as,
            node: description.node.clone(),
            kind: description.kind.unwrap_or(VolumeType::Disk),
            size_bytes: volume.size,
            encrypted: description.is_encrypted,
            name,
            next_due,
        };
        // What the volume is counts for more than what was asked for. Names match in any letter case.
        let asked = claim.iter().flat_map(|claim| &claim.parameters);
        let all = asked.chain(&description.binding.parameters).map(|pair| (pair.0.to_lowercase(), pair));
        let parameters =
            BTreeMap::from_iter(all).into_values().map(|(name, value)| (name.clone(), value.clone())).collect();
        let is_raw = claim.as_ref().is_some_and(|claim| claim.is_block);
        let target = CaptureTarget { id: id.clone(), is_raw, attachment: None, prefers_copy: false };
        let recipe = Recipe { backend: self.kind.to_string(), parameters, claim };
        Ok(BackupOrder { repository, target, source, recipe, tearing, time: Timestamp::now(), due })
    }

    /// In a shared pool any node will do, except that only the one which has an image mounted can hold it still.
    async fn store_from_pool(
        &self,
        volume: &Volume,
        order: BackupOrder,
        progress: &Progress,
    ) -> Result<Option<Backup>> {
        if volume.description.birth.is_none() {
            return Err(BackupError::NodeCannot(volume.node().unwrap_or_else(|| self.here.clone())).into());
        }
        let ((mut sites, mut refusals), owner) = (self.nodes.answering().await, volume.description.node.as_ref());
        sites.retain(|site| owner.is_none_or(|owner| *owner == site.node));
        refusals.retain(|error| owner.is_none() || error.unreachable_node() == owner);
        // The same node each time has the volume's part of the repository in its cache.
        sites.sort_by_cached_key(|site| digest(&format!("{} {}", volume.id, site.node)));
        for site in sites {
            match site.run(Task::Store(order.clone().into()), progress).await {
                Err(error) if matches!(error.kind(), ErrorKind::Blocked) => refusals.push(error),
                outcome => return outcome,
            }
        }
        Err(refusals.pop().unwrap_or(BackupError::NoNode.into()))
    }
}
