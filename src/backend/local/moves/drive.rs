//! Takes one move through its phases. Each step is safe to repeat, and the source's note says which is due.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::Mover;
use crate::backend::local::naming;
use crate::peers::Remarks;
use crate::peers::protocol::{Arrive, Depart, DropIncoming, Get, Hello, MoveWithin, ReceiveMove};
use crate::peers::stream::Offered;
use crate::pool::{EntryKind, Key, MoveError, Pass};
use crate::volume::{Error, ErrorKind, Move, Mutex, NodeLabel, Phase, Result, Size, Topology, Volume, VolumeId};

/// A pass that sent less than this has left little for the last one.
const LITTLE: Size = Size(16 << 20);
const MAX_LIVE_PASSES: usize = 4;
/// While it waits for a workload to stop, a move catches up this often, and spends at most a tenth of its time so.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(60);
const STOP_INTERVAL: Duration = Duration::from_secs(1);
/// For each move that waits, up to `MAX_WAITING`, since each try reads the node's mounts.
const SEAL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_WAITING: usize = 50;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a workload may be kept waiting for a node or an orchestrator that does not answer.
const OUTAGE: Duration = Duration::from_secs(30);
/// How often a step is tried that fails for another reason.
const TRIES: u32 = 3;
/// Bounds the memory of a node whose workloads are all stopped at once.
const MAX_LAST_PASSES: usize = 2;
/// How long the target may refuse to put its drafts in place, as while a lock is held.
const REFUSAL_TIME: Duration = Duration::from_secs(5);

/// What the moves that leave one node have in common.
pub struct Shared {
    /// They copy one at a time, so that a rate holds for the node, and the first is done early.
    turn: tokio::sync::Mutex<()>,
    last_passes: Semaphore,
    pub remarks: Mutex<Remarks>,
}

impl Shared {
    pub fn new() -> Self {
        Self { turn: Default::default(), last_passes: Semaphore::new(MAX_LAST_PASSES), remarks: Mutex::default() }
    }
}

pub struct Drive {
    mover: Mover,
    shared: Arc<Shared>,
    it: Move,
    /// Since when nothing has worked, and how many of the failures were not of a passing kind.
    trouble: Mutex<Option<(Instant, u32)>>,
}

impl Drive {
    pub fn new(mover: Mover, shared: Arc<Shared>, it: Move) -> Self {
        Self { mover, shared, it, trouble: Mutex::default() }
    }

    pub async fn run(mut self) {
        loop {
            let outcome = match self.step().await {
                Err(error) => self.after_failure(error).await,
                outcome => outcome,
            };
            match outcome.map(|next| next.filter(|next| next.phase != Phase::Undone)) {
                // Another controller has ended the move, and this one may have stopped the workload since.
                Ok(None) if self.it.phase == Phase::Stopping && self.mover.resume(&self.it).await.is_err() => {
                    sleep(RETRY_INTERVAL).await;
                }
                Ok(None) => break,
                Ok(Some(next)) if self.differs(&next) => {
                    let Move { id, from, to, phase, reason, .. } = &next;
                    tracing::info!(%id, %from, %to, ?phase, reason, "a move goes on");
                    self.remark(None);
                    self.trouble.lock().take();
                    self.it = next;
                }
                Ok(Some(_)) | Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
        self.remark(None);
    }

    /// Returns the move as it then is, or `None` once it is over.
    async fn step(&self) -> Result<Option<Move>> {
        let Self { mover, it, .. } = self;
        match it.phase {
            Phase::Copying => {
                self.copy_while_in_use().await?;
                mover.advance(it, Phase::Stopping, None).await
            }
            Phase::Stopping => tokio::select! {
                sealed = self.stop_and_seal() => sealed,
                no_room = self.keep_up() => mover.advance(it, Phase::Undoing, Some(no_room.to_string())).await,
            },
            Phase::Sealed => {
                let _slot = self.shared.last_passes.acquire().await;
                let is_final = self.pass().await?.is_final;
                if is_final {
                    mover.advance(it, Phase::HandedOver, None).await
                } else {
                    Err(MoveError::OtherPhase.into())
                }
            }
            Phase::HandedOver => self.finish().await.map(|()| None),
            Phase::Undoing => {
                mover.resume(it).await?;
                // If this fails, the drafts are found later.
                let _ = mover.drop_drafts(it).await;
                mover.advance(it, Phase::Undone, None).await
            }
            Phase::Undone => Ok(None),
        }
    }

    async fn after_failure(&self, error: Error) -> Result<Option<Move>> {
        let Self { mover, it, .. } = self;
        // A cancel or a new rate ends the pass that is running, which is no fault.
        let current = mover.advance(it, it.phase, None).await;
        if current.as_ref().is_ok_and(|current| current.as_ref().is_none_or(|current| self.differs(current))) {
            return current;
        }
        if self.remark(Some(error.to_string())) {
            tracing::warn!(id = %it.id, phase = ?it.phase, %error, "a move is held up");
        }
        let (since, faults) = {
            let mut trouble = self.trouble.lock();
            let (since, faults) = trouble.get_or_insert((Instant::now(), 0));
            *faults += u32::from(!is_passing(&error));
            (since.elapsed(), *faults)
        };
        let is_target_gone = error.kind() == ErrorKind::Unreachable && mover.is_forgotten(&it.to).await;
        let gives_up = match it.phase {
            Phase::Copying => is_target_gone || faults >= TRIES,
            Phase::Stopping | Phase::Sealed => is_target_gone || faults >= TRIES || since > OUTAGE,
            // The copy that was handed over is gone for good, so the old one is the best that there is.
            Phase::HandedOver if is_target_gone || since > REFUSAL_TIME && mover.drop_drafts(it).await.is_ok() => {
                mover.rebind(it, &it.to, &it.from, it.volumes()).await.map(|()| true)?
            }
            Phase::HandedOver | Phase::Undoing | Phase::Undone => false,
        };
        match gives_up {
            true => mover.advance(it, Phase::Undoing, Some(error.to_string())).await,
            false => current,
        }
    }

    fn differs(&self, current: &Move) -> bool {
        (current.phase, current.rate) != (self.it.phase, self.it.rate)
    }

    async fn copy_while_in_use(&self) -> Result<()> {
        let _turn = self.shared.turn.lock().await;
        let mut earlier = u64::MAX;
        for _ in 0..MAX_LIVE_PASSES {
            let Pass { sent, was_in_use, .. } = self.pass().await?;
            if !was_in_use || sent < LITTLE || sent.0 > earlier / 2 {
                break;
            }
            earlier = sent.0;
            self.trouble.lock().take();
        }
        Ok(())
    }

    async fn stop_and_seal(&self) -> Result<Option<Move>> {
        let Self { mover, it, .. } = self;
        loop {
            // No workload is stopped for a move that has been cancelled, or that either node could not go on with.
            let current = mover.advance(it, it.phase, None).await?;
            if current.as_ref().is_none_or(|current| current.phase != it.phase) {
                return Ok(current);
            }
            mover.cluster.ask(&it.to, Hello).await?;
            let obstacle = match &mover.orchestrator {
                Some(orchestrator) => orchestrator.stop(&it.volumes()).await?,
                None => None,
            };
            let (asked, next) = (Instant::now(), if obstacle.is_none() { Phase::Sealed } else { Phase::Stopping });
            while asked.elapsed() < STOP_INTERVAL {
                match mover.advance(it, next, None).await {
                    Ok(Some(same)) if same.phase == Phase::Stopping => self.remark(obstacle.clone()),
                    Err(error) if error.kind() == ErrorKind::Retry => self.remark(Some(error.to_string())),
                    Err(error) if error.kind() == ErrorKind::Blocked => self.remark(Some(self.awaited())),
                    outcome => return outcome,
                };
                self.trouble.lock().take();
                let waiting = self.shared.remarks.lock().len();
                sleep(SEAL_INTERVAL * waiting.clamp(1, MAX_WAITING) as u32).await;
            }
        }
    }

    /// Keeps the last pass short while the workload goes on. It ends only if the target has no room.
    async fn keep_up(&self) -> Error {
        let mut pause = CATCH_UP_INTERVAL;
        loop {
            sleep(pause).await;
            let (_turn, began) = (self.shared.turn.lock().await, Instant::now());
            match self.pass().await {
                Err(error) if error.kind() == ErrorKind::Exhausted => return error,
                _ => pause = CATCH_UP_INTERVAL.max(began.elapsed() * 9),
            }
        }
    }

    fn awaited(&self) -> String {
        match self.it.workloads.iter().map(String::as_str).collect::<Vec<_>>() {
            names if names.is_empty() => format!("it goes on by itself after the unmount on node {}", self.it.from),
            names => format!("{} must let go of it", names.join(" and ")),
        }
    }

    async fn pass(&self) -> Result<Pass> {
        let Self { mover, it, .. } = self;
        let mut receiving = std::pin::pin!(async {
            if it.stays_on_its_node() {
                return mover.cluster.ask(&it.to, MoveWithin(it.clone())).await;
            }
            let pickup = mover.cluster.offer(&it.from, Offered::Move(it.id.clone())).await?;
            mover.cluster.ask(&it.to, ReceiveMove(it.clone(), pickup)).await
        });
        // What held it up has passed if this does not fail at once.
        if let Ok(outcome) = tokio::time::timeout(RETRY_INTERVAL * 6, &mut receiving).await {
            return outcome;
        }
        self.remark(None);
        receiving.await
    }

    async fn finish(&self) -> Result<()> {
        let Self { mover: Mover { cluster, .. }, it, .. } = self;
        let arrived = self.mover.take_over(it).await?;
        // The other nodes must know where the names are now, should the new node go down.
        let mut survey =
            if it.stays_on_its_node() { cluster.survey_pools().await } else { cluster.sync_catalogs().await };
        let to = survey.present.get(&it.to).map(|present| present.pool.clone());
        let to = to.ok_or_else(|| survey.why_absent(&it.to))?;
        cluster.ask(&it.from, Depart { id: it.id.clone(), to, arrived: arrived.clone() }).await?;
        for key in arrived.iter().filter(|_| !it.stays_on_its_node()) {
            naming::withdraw(&survey, key, &it.from).await;
        }
        tracing::info!(id = %it.id, from = %it.from, to = %it.to, "a move is done");
        // If this fails, the rest is found later.
        let _ = cluster.ask(&it.to, DropIncoming { it: it.clone(), is_over: true }).await;
        Ok(())
    }

    /// Says whether it is news.
    fn remark(&self, remark: Option<String>) -> bool {
        let mut remarks = self.shared.remarks.lock();
        match remark.map(|remark| (self.it.phase, remark)) {
            Some(remark) => remarks.insert(self.it.id.clone(), remark.clone()) != Some(remark),
            None => remarks.remove(&self.it.id).is_some(),
        }
    }
}

impl Mover {
    /// Puts the new copies to use, and returns their keys.
    pub(super) async fn take_over(&self, it: &Move) -> Result<BTreeSet<Key>> {
        let arrived = self.cluster.ask(&it.to, Arrive(it.clone())).await?;
        // A node is believed only about the volumes that it was sent.
        let has_arrived = |id: &VolumeId| Key::in_id(id.as_str()).is_some_and(|key| arrived.contains(&key));
        self.rebind(it, &it.from, &it.to, it.volumes().into_iter().filter(has_arrived).collect()).await?;
        self.resume(it).await.map(|()| arrived)
    }

    async fn rebind(&self, it: &Move, from: &NodeLabel, to: &NodeLabel, volumes: Vec<VolumeId>) -> Result<()> {
        let Some(orchestrator) = self.orchestrator.as_ref().filter(|_| from != to) else { return Ok(()) };
        for (key, _) in volumes.iter().filter_map(|id| Key::from_id(EntryKind::Volumes, id.as_str())) {
            let [old, new] = [from, to].map(|node| VolumeId::made(key.id(Some(node))));
            match self.cluster.ask(to, Get(new.clone())).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    tracing::info!(id = %it.id, %old, "deleted meanwhile")
                }
                // A node that has been broken into could name another volume.
                found => {
                    let volume = Volume { id: new, topology: vec![Topology::of_node(to)], ..found? };
                    orchestrator.rebind(&old, &volume).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn resume(&self, it: &Move) -> Result<()> {
        let Some(orchestrator) = &self.orchestrator else { return Ok(()) };
        orchestrator.resume(&it.volumes()).await
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Retry)
}
