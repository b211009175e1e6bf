//! Backups and restores of disks. The controller attaches one that no workload has, for as long as a node needs it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use super::agent::{BackupOrder, DiskUse, NodePlacement};
use super::nodes::Site;
use super::{Manager, Task};
use crate::host::{self, Progress};
use crate::volume::{
    AccessMode, Backup, BackupError, Capability, Error, ErrorKind, Format, HeldDisks, Holder, NewDisk, NodeId,
    Placement, Release, Result, Topology, TransferError, Volume, VolumeId, VolumeSpec, VolumeType, digest,
};

/// How long a call waits for a backup to let go of its disk.
const GIVING_WAY: Duration = Duration::from_secs(20);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);
/// Starts the name of a backup's holder, which tells it from an export's or a restore's.
const HOLDER_PREFIX: &str = "backup";
/// The pauses between looks for what a killed backup has left attached.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);

impl Manager {
    pub(super) async fn store_disk(
        &self,
        disks: &dyn HeldDisks,
        volume: &Volume,
        mut order: BackupOrder,
        progress: &Progress,
    ) -> Result<Option<Backup>> {
        let (id, placement) = (&volume.id, Placement { requisite: volume.topology.clone(), preferred: Vec::new() });
        // Neither of two writers sees what the other writes. A live migration has two for a short time.
        if volume.attached_to.len() > 1 {
            return Err(BackupError::Interrupted(id.clone()).into());
        }
        let (mut sites, mut refusals) = self.candidates(&placement).await;
        let all: Vec<_> = sites.iter().map(|(site, _)| site.clone()).collect();
        sites.retain(|(_, candidate)| volume.attached_to.iter().all(|node| candidate.is(node)));
        sites.sort_by_cached_key(|(site, _)| digest(&format!("{id} {}", site.node)));
        // LINSTOR counts neither a reader nor a raw device that is closed just now as attached.
        let uses = join_all(sites.iter().map(|(site, _)| site.ask::<DiskUse>(Task::DescribeUse(id.clone())))).await;
        for ((site, _), _) in sites.iter().zip(uses).filter(|(_, it)| it.as_ref().is_ok_and(|it| it.is_mounted)) {
            let mut storing = pin!(site.run(Task::Store(order.clone().into()), progress));
            let outcome = tokio::select! {
                outcome = &mut storing => outcome,
                // Its writes would pass under this node's snapshot.
                () = demand_elsewhere(id, site, &all), if order.target.is_raw => {
                    progress.cancel();
                    storing.await.map_err(|_| BackupError::Interrupted(id.clone()).into())
                }
            };
            match outcome {
                // It has just been unmounted.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                outcome => return outcome,
            }
        }
        // With no mount to go by, a guest's filesystem on a raw disk would be taken for the volume's own.
        let earlier = self.catalog().await?.backups.into_iter().rfind(|it| it.of.series == order.source.series);
        order.target.is_raw |= earlier.is_some_and(|it| it.format == Format::Image);
        for (site, NodePlacement { id: node, .. }) in &sites {
            let (holder, node) = (Holder::Transfer(format!("{HOLDER_PREFIX}{}", host::random_name()?)), node.clone());
            let outcome =
                match disks.attach_for(holder.clone(), id.clone(), node.clone(), Capability::mount(None)).await {
                    Ok(context) => {
                        let mut order = order.clone();
                        order.target.attachment = Some(context);
                        Ok(tokio::select! {
                            outcome = site.run(Task::Store(order.into()), progress) => outcome,
                            never = give_way_on_demand(id, site, &all) => match never {},
                        })
                    }
                    Err(error) => Err(error),
                };
            let was_here = disks.release(holder, id.clone(), node, Release::Detach).await;
            let was_here = was_here
                .inspect_err(|error| tracing::warn!(volume = %id, %error, "cannot detach a disk after its backup"));
            match outcome {
                Ok(Err(_)) if matches!(was_here, Ok(false)) => return Err(BackupError::Interrupted(id.clone()).into()),
                Ok(outcome) => return outcome,
                // A workload has taken it since it was looked at.
                Err(Error::InUse { .. }) => return Err(BackupError::Interrupted(id.clone()).into()),
                Err(error) => refusals.push(error),
            }
        }
        Err(refusals.pop().unwrap_or(BackupError::NoNode.into()))
    }

    /// Detaches what a killed controller had attached for a backup, and what could not be detached at the time.
    pub(super) async fn detach_leftovers(self: Arc<Self>) {
        let Some(disks) = self.inner.held_disks() else { return };
        let mut pause = FIRST_PAUSE;
        loop {
            let is_done = self.detach_unread(disks).await;
            let is_done = is_done.inspect_err(|error| tracing::warn!(%error, "cannot clear up after backups"));
            tokio::time::sleep(if matches!(is_done, Ok(true)) { LONGEST_PAUSE } else { pause }).await;
            pause = if matches!(is_done, Ok(true)) { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        }
    }

    /// Says whether none is left. Another controller's backup that has yet to begin its read just starts again.
    async fn detach_unread(&self, disks: &dyn HeldDisks) -> Result<bool> {
        let held = held_for_backups(disks).await?;
        if held.is_empty() || !self.backups.running(&self.here).is_empty() {
            return Ok(held.is_empty());
        }
        let ((sites, _), mut left) = (self.candidates(&Placement::default()).await, held.len());
        for (id, node, holder) in held {
            let Some((site, candidate)) = sites.iter().find(|(_, candidate)| candidate.is(&node)) else { continue };
            let how = match site.ask(Task::DescribeUse(id.clone())).await? {
                DiskUse { is_being_read: true, .. } => continue,
                // Another driver has given it to a workload.
                DiskUse { is_mounted: true, .. } => Release::Keep,
                DiskUse { .. } => Release::Detach,
            };
            disks.release(holder, id.clone(), candidate.id.clone(), how).await?;
            tracing::info!(volume = %id, "cleared up after a backup");
            left -= 1;
        }
        Ok(left == 0)
    }

    /// Makes a disk that nothing else can attach until it is filled. A repeat takes the place of what a kill left.
    pub(super) async fn restore_disk(&self, spec: VolumeSpec, backup: Backup, progress: &Progress) -> Result<Volume> {
        let disks = self.inner.held_disks().ok_or(Error::NotOffered("disks"))?;
        let (origin, mut spec) = (spec.origin.clone(), VolumeSpec { origin: None, ..spec });
        // A disk that had never held anything stays blank, so that its first mount can still encrypt it.
        let was_device = matches!(backup.of.kind, VolumeType::Image | VolumeType::Disk);
        if was_device && backup.format == Format::Files && backup.filesystem.is_none() {
            return Ok(Volume { origin, ..self.inner.create(spec).await? });
        }
        if backup.format == Format::Image {
            // LINSTOR would format a volume that is asked for as a filesystem.
            spec.requirements.capabilities = vec![Capability::block()];
        }
        let (sites, mut refusals) = self.candidates(&spec.placement).await;
        let (_, best) = sites.first().ok_or_else(|| refusals.pop().unwrap_or(BackupError::NoNode.into()))?;
        spec.placement.preferred.splice(..0, best.topology.clone());
        let importer = Holder::Transfer(host::random_name()?);
        let Some(volume) = disks.begin_import(importer.clone(), spec.clone()).await? else {
            return Ok(Volume { origin, ..self.inner.create(spec).await? });
        };
        let asked = spec.requirements.capabilities.first().cloned().unwrap_or_else(Capability::block);
        let (id, capability) = (&volume.id, Capability { mode: AccessMode::NodeWriters, ..asked });
        let mut outcome = Err(BackupError::NoNode.into());
        for (site, NodePlacement { id: node, .. }) in sites {
            let attached = disks.attach_for(importer.clone(), id.clone(), node.clone(), capability.clone()).await;
            let is_attached = attached.is_ok();
            let fill = async {
                let disk = NewDisk { volume: volume.clone(), capability: capability.clone(), attachment: attached? };
                site.run::<()>(Task::Fill(backup.id.clone(), disk.into()), progress).await?;
                let is_finished = disks.finish_import(importer.clone(), id.clone(), node.clone()).await?;
                Result::Ok(is_finished.then_some(()).ok_or(TransferError::Superseded(spec.name.clone()))?)
            };
            outcome = fill.await;
            // One that has been used counts as the import's own only while it is still attached.
            if is_attached {
                outcome = discard_if_failed(disks, &importer, id, outcome).await;
            }
            if let Err(error) = disks.release(importer.clone(), id.clone(), node, Release::Detach).await {
                tracing::warn!(volume = %id, %error, "cannot detach a disk after its restore");
            }
            if is_attached {
                return outcome.map(|()| Volume { origin, ..volume });
            }
        }
        discard_if_failed(disks, &importer, id, outcome).await.map(|()| volume)
    }

    /// Makes `call` again if it was refused while a backup had the disk attached, or took up the last slot of `node`.
    pub(super) async fn before_backups<T, F: Future<Output = Result<T>>>(
        &self,
        id: &VolumeId,
        node: Option<&NodeId>,
        call: impl Fn() -> F,
    ) -> Result<T> {
        let is_refused = |outcome: &Result<T>| {
            outcome.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Exhausted))
        };
        let mut outcome = call().await;
        let Some(disks) = self.inner.held_disks().filter(|_| is_refused(&outcome) && self.repository.is_some()) else {
            return outcome;
        };
        let (began, mut read) = (Instant::now(), vec![id.clone()]);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
            let held = held_for_backups(disks).await.unwrap_or_default();
            read.extend(held.into_iter().filter(|(_, its, _)| Some(its) == node).map(|(id, ..)| id));
        }
        let (sites, _) = self.nodes.answering().await;
        let asks = sites.iter().flat_map(|site| read.iter().map(|id| site.ask(Task::GiveWay(id.clone()))));
        let answers = join_all(asks.collect::<Vec<_>>()).await;
        let was_in_the_way = answers.iter().any(|answer| matches!(answer, Ok(true)));
        while was_in_the_way && is_refused(&outcome) && began.elapsed() < GIVING_WAY {
            tokio::time::sleep(BETWEEN_TRIES).await;
            outcome = call().await;
        }
        outcome
    }

    /// The nodes that the placement allows, the preferred ones first, and why others do not answer.
    async fn candidates(&self, placement: &Placement) -> (Vec<(Site, NodePlacement)>, Vec<Error>) {
        let (sites, mut failures) = self.nodes.answering().await;
        let answers = join_all(sites.iter().map(|site| site.ask::<NodePlacement>(Task::Describe))).await;
        let pairs = sites.into_iter().zip(answers);
        let mut found: Vec<_> = pairs
            .filter_map(|(site, answer)| Some((site, answer.map_err(|error| failures.push(error)).ok()?)))
            .collect();
        let lies_in = |candidate: &NodePlacement, place: &Topology| {
            let own = |key: &str| candidate.topology.as_ref()?.get(key);
            place.0.iter().all(|(key, value)| own(key).is_none_or(|own| own.eq_ignore_ascii_case(value.trim())))
        };
        found.retain(|(_, it)| {
            placement.requisite.is_empty() || placement.requisite.iter().any(|place| lies_in(it, place))
        });
        found.sort_by_key(|(_, it)| {
            placement.preferred.iter().position(|place| lies_in(it, place)).unwrap_or(usize::MAX)
        });
        (found, failures)
    }
}

async fn held_for_backups(disks: &dyn HeldDisks) -> Result<Vec<(VolumeId, NodeId, Holder)>> {
    let mut held = disks.holders().await?;
    held.retain(|(.., holder)| matches!(holder, Holder::Transfer(name) if name.starts_with(HOLDER_PREFIX)));
    Ok(held)
}

impl NodePlacement {
    fn is(&self, node: &NodeId) -> bool {
        self.id.as_str().eq_ignore_ascii_case(node.as_str())
    }
}

/// LINSTOR keeps no record of an attachment to a node with a replica, so the orchestrator may have given the volume to
/// any node. A mount there cannot open it while `reader` has it open, and no controller hears of that mount.
async fn give_way_on_demand(id: &VolumeId, reader: &Site, sites: &[Site]) -> Infallible {
    demand_elsewhere(id, reader, sites).await;
    // The read may not have begun yet.
    while !matches!(reader.ask(Task::GiveWay(id.clone())).await, Ok(true)) {
        tokio::time::sleep(BETWEEN_TRIES).await;
    }
    std::future::pending().await
}

/// Ends when a workload on another node than `reader` asks for the volume.
async fn demand_elsewhere(id: &VolumeId, reader: &Site, sites: &[Site]) {
    let others = sites.iter().filter(|site| site.node != reader.node);
    let mut demands: FuturesUnordered<_> = others.map(|site| site.ask::<()>(Task::AwaitDemand(id.clone()))).collect();
    while let Some(demand) = demands.next().await {
        if demand.is_ok() {
            return;
        }
    }
    std::future::pending().await
}

async fn discard_if_failed(disks: &dyn HeldDisks, importer: &Holder, id: &VolumeId, outcome: Result<()>) -> Result<()> {
    let Err(cause) = outcome else { return Ok(()) };
    Err(match disks.discard_import(importer.clone(), id.clone()).await {
        Ok(()) => cause,
        Err(removal) => {
            TransferError::LeftBehind { id: id.clone(), cause: cause.into(), removal: removal.into() }.into()
        }
    })
}
