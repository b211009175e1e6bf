//! What a node does for a controller's backups. It never passes a task on.

use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::mpsc;

use crate::host::{Context, Progress};
use crate::node::Node;
use crate::restic::protocol::{Begin, Commit, Pass, Prepare};
use crate::restic::{Lane, Opening, Repository, Worker};
use crate::volume::{
    Backup, BackupAccess, BackupError, BackupId, BackupSource, CancelToken, CaptureTarget, Consistency, Error, Format,
    KeyedLock, Mutex, NewDisk, NodeId, Recipe, Restorer, Result, Sink, Size, Tearing, Topology, TransferError, View,
    VolumeId, Writer, uninterrupted,
};

const BETWEEN_REPORTS: Duration = Duration::from_millis(250);

/// This crosses the peer port, under the same rule as [`crate::peers::protocol`]. Progress goes back as `[done, total]`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Gives a [`NodePlacement`].
    Describe,
    /// Takes or renews the right to schedule, and says whether the controller has it.
    Lead {
        controller: String,
        term: Duration,
    },
    /// Ends the read of a disk that was attached for a backup, and says whether there was one.
    GiveWay(VolumeId),
    /// Gives a [`DiskUse`].
    DescribeUse(VolumeId),
    /// Ends when a workload on the node asks for the volume.
    AwaitDemand(VolumeId),
    /// Gives the backup, or nothing if the order had been met already.
    Store(Box<BackupOrder>),
    Fill(BackupId, Box<NewDisk>),
}

#[derive(Serialize, Deserialize)]
pub struct NodePlacement {
    pub id: NodeId,
    pub topology: Option<Topology>,
}

#[derive(Serialize, Deserialize)]
pub struct DiskUse {
    pub is_mounted: bool,
    /// By a backup that it was attached for.
    pub is_being_read: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BackupOrder {
    /// The id of the repository that the controller has opened.
    pub repository: String,
    pub target: CaptureTarget,
    pub source: BackupSource,
    pub recipe: Recipe,
    pub tearing: Tearing,
    /// By the controller's clock, which the schedule goes by too.
    pub time: Timestamp,
    /// A scheduled backup from this time on meets the order.
    pub due: Option<Timestamp>,
}

pub struct Agent {
    repository: Option<Arc<Repository>>,
    pub(super) node: Arc<Node>,
    access: Arc<dyn BackupAccess>,
    /// Who schedules, and until when.
    lead: Mutex<Option<(String, Instant)>>,
    /// Backups of one volume take turns.
    turns: KeyedLock,
    attached: Mutex<BTreeMap<VolumeId, Arc<Progress>>>,
}

impl Agent {
    pub(super) fn new(repository: Option<Arc<Repository>>, node: Arc<Node>, access: Arc<dyn BackupAccess>) -> Self {
        Self {
            repository,
            node,
            access,
            lead: Mutex::default(),
            turns: KeyedLock::default(),
            attached: Mutex::default(),
        }
    }

    /// Ends soon after `interruption`, once it has cleaned up.
    pub async fn run(
        &self,
        task: Task,
        reports: mpsc::Sender<Vec<u8>>,
        interruption: impl Future<Output = TransferError>,
    ) -> Result<Box<RawValue>> {
        let progress = Arc::<Progress>::default();
        let report = async {
            loop {
                tokio::time::sleep(BETWEEN_REPORTS).await;
                let _ = reports.try_send(serde_json::to_vec(&progress.done_and_total()).unwrap_or_default());
            }
        };
        let mut work = pin!(self.answer(task, &progress));
        let cause = tokio::select! {
            outcome = &mut work => return outcome,
            cause = interruption => cause,
            never = report => never,
        };
        progress.cancel();
        work.await.map_err(|_| cause.into())
    }

    async fn answer(&self, task: Task, progress: &Arc<Progress>) -> Result<Box<RawValue>> {
        let repository = self.repository.clone().ok_or_else(|| BackupError::NodeCannot(self.node.id.label()))?;
        Ok(match task {
            Task::Describe => {
                to_raw_value(&NodePlacement { id: self.node.id.clone(), topology: self.node.topology().await? })
            }
            Task::Lead { controller, term } => {
                let mut lead = self.lead.lock();
                lead.take_if(|(holder, until)| *holder == controller || *until < Instant::now());
                let until = Instant::now().checked_add(term).unwrap_or_else(Instant::now);
                to_raw_value(&(lead.get_or_insert((controller.clone(), until)).0 == controller))
            }
            Task::GiveWay(id) => to_raw_value(&self.attached.lock().get(&id).inspect(|it| it.cancel()).is_some()),
            Task::DescribeUse(id) => {
                let (node, is_being_read) = (self.node.clone(), self.attached.lock().contains_key(&id));
                let is_mounted = !uninterrupted((), move || node.mount_points(&id)).await?.is_empty();
                to_raw_value(&DiskUse { is_mounted, is_being_read })
            }
            Task::AwaitDemand(id) => {
                let mut demand = pin!(self.node.demand_for(id));
                while tokio::time::timeout(BETWEEN_REPORTS, &mut demand).await.is_err() {
                    progress.advance(0).doing(|| "wait for a workload".into())?;
                }
                to_raw_value(&())
            }
            Task::Store(order) => {
                let id = order.target.id.clone();
                let interrupted =
                    |error| if progress.is_cancelled() { BackupError::Interrupted(id).into() } else { error };
                to_raw_value(&self.store(repository, *order, progress).await.map_err(interrupted)?)
            }
            Task::Fill(id, disk) => to_raw_value(&self.fill(repository, id, *disk, progress.clone()).await?),
        }?)
    }

    async fn store(
        &self,
        repository: Arc<Repository>,
        order: BackupOrder,
        progress: &Arc<Progress>,
    ) -> Result<Option<Backup>> {
        let (received, id) = (Instant::now(), order.target.id.clone());
        let _turn = loop {
            progress.advance(0).doing(|| "wait for another backup".into())?;
            match self.turns.try_lock(&id) {
                Some(turn) => break turn,
                None => tokio::time::sleep(BETWEEN_REPORTS).await,
            }
        };
        self.attached.lock().extend(order.target.attachment.as_ref().map(|_| (id.clone(), progress.clone())));
        let (target, progress) = (order.target.clone(), progress.clone());
        let outcome = async {
            let Some(sink) = uninterrupted((), move || Storing::begin(&repository, order, received, progress)).await?
            else {
                return Ok(None);
            };
            let consistency = self.access.capture(target, sink.clone()).await;
            // Ending the worker blocks too.
            uninterrupted((), move || sink.commit(consistency?).map(Some)).await
        };
        let outcome = outcome.await;
        self.attached.lock().remove(&id);
        outcome
    }

    async fn fill(
        &self,
        repository: Arc<Repository>,
        id: BackupId,
        disk: NewDisk,
        progress: Arc<Progress>,
    ) -> Result<()> {
        let watched = progress.clone();
        let (backup, write) = uninterrupted((), move || repository.open(&id, &progress)).await?;
        let cancel = CancelToken::default();
        let writer = Writer { write, size: backup.of.size_bytes, cancel: cancel.clone() };
        let mut work = pin!(self.access.fill(disk, backup.format, writer));
        // Zeroing the disk comes before the worker's part, and may take long.
        loop {
            match tokio::time::timeout(BETWEEN_REPORTS, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) if watched.is_cancelled() => cancel.cancel(),
                Err(_) => {}
            }
        }
    }
}

/// One backup on its way into the repository.
struct Storing {
    worker: Mutex<Worker>,
    order: BackupOrder,
    received: Instant,
    progress: Arc<Progress>,
    /// As the last pass has left it.
    backup: Mutex<Option<Backup>>,
}

impl Storing {
    fn begin(
        repository: &Repository,
        order: BackupOrder,
        received: Instant,
        progress: Arc<Progress>,
    ) -> Result<Option<Arc<Self>>> {
        let mut worker = repository.start(Lane::Data, Opening::Only(order.repository.clone()), progress.clone())?;
        let last = worker.ask(Begin { series: order.source.series.clone() })?;
        if order.due.is_some() && last >= order.due {
            return Ok(None);
        }
        worker.ask(Prepare)?;
        Ok(Some(Self { worker: Mutex::new(worker), order, received, progress, backup: Mutex::default() }.into()))
    }

    fn commit(&self, consistency: Consistency) -> Result<Backup> {
        let (torn, id) = (consistency == Consistency::Torn, &self.order.target.id);
        let backup = self.backup.lock().take().filter(|_| !torn || self.order.tearing == Tearing::Allow);
        let backup = backup.ok_or_else(|| Error::KeptChanging(id.clone()))?;
        self.worker.lock().ask(Commit(Backup { torn, ..backup }.into()))
    }
}

impl Sink for Storing {
    fn prepare(&self) -> Result<()> {
        self.worker.lock().ask(Prepare)
    }

    fn pass(&self, view: Option<View>) -> Result<()> {
        let (BackupOrder { source, recipe, time, .. }, format) = (&self.order, view.as_ref().map(|view| view.format));
        let mut backup = Backup {
            id: BackupId(String::new()),
            of: source.clone(),
            created: time.checked_add(self.received.elapsed()).unwrap_or(*time),
            format: format.unwrap_or(Format::Files),
            filesystem: view.as_ref().and_then(|view| view.filesystem),
            torn: false,
            decrypted: view.as_ref().is_some_and(|view| view.is_decrypted),
            data_bytes: Size(0),
            uploaded_bytes: Size(0),
        };
        // A device may be larger than was asked for, or have yet to grow.
        if let Some(View { format: Format::Image, mut data, .. }) = view {
            backup.of.size_bytes = Size(data.seek(SeekFrom::End(0)).doing(|| "measure the device".into())?);
        }
        let instant = view.as_ref().map_or_else(std::time::SystemTime::now, |view| view.instant);
        let pass = Pass { format, instant, recipe: recipe.clone().into() };
        self.worker.lock().ask_with(pass, view.map(|view| view.data.as_fd()))?;
        *self.backup.lock() = Some(backup);
        Ok(())
    }

    fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }
}
