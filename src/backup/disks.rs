//! Backups and restores of disks. The controller attaches one that no workload has, for as long as a node needs it.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::agent::{Order, Profile};
use super::nodes::Site;
use super::{Manager, Task};
use crate::host::{self, Progress};
use crate::volume::{
    Backup, BackupError, Capability, Error, ErrorKind, Format, HeldDisks, Holder, NewDisk, Placement, Release, Result,
    Topology, TransferError, Volume, VolumeId, VolumeSpec, digest,
};

/// How long a call waits for a backup to let go of its disk.
const GIVING_WAY: Duration = Duration::from_secs(20);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);

impl Manager {
    pub(super) async fn store_disk(
        &self,
        disks: &dyn HeldDisks,
        volume: &Volume,
        order: Order,
        progress: &Progress,
    ) -> Result<Option<Backup>> {
        let (mut sites, mut refusals) =
            self.profiles(&Placement { requisite: volume.topology.clone(), preferred: Vec::new() }).await;
        if !volume.attached_to.is_empty() {
            let has_it =
                |it: &Profile| volume.attached_to.iter().any(|node| node.as_str().eq_ignore_ascii_case(it.id.as_str()));
            sites.retain(|(_, profile)| has_it(profile));
            for (site, _) in &sites {
                match site.run(Task::Store(order.clone().into()), progress).await {
                    // It is attached, and not mounted.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    outcome => return outcome,
                }
            }
        }
        sites.sort_by_cached_key(|(site, _)| digest(&format!("{} {}", volume.id, site.node)));
        for (site, Profile { id: node, .. }) in sites {
            let (holder, id, mut order) = (Holder::Transfer(host::random_name()?), &volume.id, order.clone());
            let outcome =
                match disks.attach_for(holder.clone(), id.clone(), node.clone(), Capability::mount(None)).await {
                    Ok(context) => {
                        order.target.attachment = Some(context);
                        Ok(site.run(Task::Store(order.into()), progress).await)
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

    /// Makes a disk that nothing else can attach until it is filled. A repeat takes the place of what a kill left.
    pub(super) async fn restore_disk(&self, spec: VolumeSpec, backup: Backup, progress: &Progress) -> Result<Volume> {
        let disks = self.inner.held_disks().ok_or(Error::NotOffered("disks"))?;
        let (origin, mut spec) = (spec.origin.clone(), VolumeSpec { origin: None, ..spec });
        if backup.format == Format::Image {
            // LINSTOR would format any other.
            spec.requirements.capabilities = vec![Capability::block()];
        }
        let (sites, mut refusals) = self.profiles(&spec.placement).await;
        let (_, best) = sites.first().ok_or_else(|| refusals.pop().unwrap_or(BackupError::NoNode.into()))?;
        spec.placement.preferred.splice(..0, best.topology.clone());
        let importer = Holder::Transfer(host::random_name()?);
        let Some(volume) = disks.begin_import(importer.clone(), spec.clone()).await? else {
            return Ok(Volume { origin, ..self.inner.create(spec).await? });
        };
        let (id, capability) =
            (&volume.id, spec.requirements.capabilities.first().cloned().unwrap_or_else(Capability::block));
        let mut outcome = Err(BackupError::NoNode.into());
        for (site, Profile { id: node, .. }) in sites {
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

    /// Makes `call` again if it was refused while a backup had the disk attached.
    pub(super) async fn before_backups<T, F: Future<Output = Result<T>>>(
        &self,
        id: &VolumeId,
        call: impl Fn() -> F,
    ) -> Result<T> {
        let is_refused = |outcome: &Result<T>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Blocked);
        let (began, mut outcome) = (Instant::now(), call().await);
        if !is_refused(&outcome) || self.repository.is_none() || self.inner.held_disks().is_none() {
            return outcome;
        }
        let (sites, _) = self.nodes.answering().await;
        let answers = join_all(sites.iter().map(|site| site.ask(Task::GiveWay(id.clone())))).await;
        let was_in_the_way = answers.iter().any(|answer| matches!(answer, Ok(true)));
        while was_in_the_way && is_refused(&outcome) && began.elapsed() < GIVING_WAY {
            tokio::time::sleep(BETWEEN_TRIES).await;
            outcome = call().await;
        }
        outcome
    }

    /// The nodes that the placement allows, the preferred ones first, and why others do not answer.
    async fn profiles(&self, placement: &Placement) -> (Vec<(Site, Profile)>, Vec<Error>) {
        let (sites, mut failures) = self.nodes.answering().await;
        let answers = join_all(sites.iter().map(|site| site.ask::<Profile>(Task::Describe))).await;
        let pairs = sites.into_iter().zip(answers);
        let mut found: Vec<_> = pairs
            .filter_map(|(site, answer)| Some((site, answer.map_err(|error| failures.push(error)).ok()?)))
            .collect();
        let lies_in = |profile: &Profile, place: &Topology| {
            let own = |key: &str| profile.topology.as_ref()?.get(key);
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

async fn discard_if_failed(disks: &dyn HeldDisks, importer: &Holder, id: &VolumeId, outcome: Result<()>) -> Result<()> {
    let Err(cause) = outcome else { return Ok(()) };
    Err(match disks.discard_import(importer.clone(), id.clone()).await {
        Ok(()) => cause,
        Err(removal) => {
            TransferError::LeftBehind { id: id.clone(), cause: cause.into(), removal: removal.into() }.into()
        }
    })
}
