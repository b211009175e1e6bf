//! One check of one node, and what follows from it: taint, cut off, delete the pods, release the volumes.
//!
//! Each step is safe to repeat, and an attachment outlasts them all, so a check that is cut short is simply done again.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, Resource, ResourceExt};

use super::attachment::{Attachment, unless_gone};
use super::case::Notes;
use super::journal::Decision;
use super::node::{NodeApi, taint_key};
use super::pods::{Plan, Workload, reason_to_stay};
use super::survey::{Outage, Suspicion};
use crate::kubernetes::controller::error::{Error, Result, worth_reporting};
use crate::kubernetes::controller::orchestrator::eviction;
use crate::kubernetes::controller::{Context, Key};
use crate::volume::{Fence, FenceStatus, VolumeId};

/// How long a node whose kubelet still answers has to reconnect. One that has only just been given a volume looks lost
/// too, until its first connection is up.
const GRACE: Duration = Duration::from_secs(5);

pub struct Rescue<'a> {
    context: &'a Context,
    fence: &'a dyn Fence,
    name: &'a str,
    node: NodeApi<'a>,
    notes: &'a Notes,
}

/// An attachment whose node is lost, and the evidence.
type Loss<'a> = (&'a Attachment, String);

impl<'a> Rescue<'a> {
    pub fn new(context: &'a Context, fence: &'a dyn Fence, name: &'a str, notes: &'a Notes) -> Self {
        let node = NodeApi::new(context.client.clone(), &context.settings.driver, name);
        Self { context, fence, name, node, notes }
    }

    pub async fn act_on(&self, suspicion: &Suspicion) -> Result<()> {
        let outcome = self.decide(suspicion).await;
        if let Some(error) = worth_reporting(&outcome) {
            self.record("failure", Decision::Failed, &format!("Failover could not finish, and will retry: {error}"))
                .await;
        }
        outcome
    }

    async fn decide(&self, suspicion: &Suspicion) -> Result<()> {
        if suspicion.is_back {
            if self.node.set_tainted(false).await? {
                let why = "The node is back in Kubernetes and in the storage, so its taint is removed";
                self.record("taint", Decision::NodeBack, why).await;
            }
            return Ok(());
        }
        let signs = match suspicion.signs.join(", and ") {
            none if none.is_empty() => "its failover was left unfinished".into(),
            signs => signs,
        };
        if suspicion.is_tainted && suspicion.kubelet_answers && suspicion.attachments.is_empty() {
            self.record("taint", Decision::StillLost, &format!("The node keeps its taint, because {signs}")).await;
        }
        if let Some(Outage { lost, of }) = suspicion.outage.filter(|_| !suspicion.attachments.is_empty()) {
            let why = format!("Nothing is moved off the node, although {signs}: {lost} of {of} nodes look lost");
            self.record("outage", Decision::MostNodesLost, &why).await;
            return Ok(());
        }
        let verdicts =
            join_all(suspicion.attachments.iter().map(|attachment| self.judge(attachment, suspicion, &signs))).await;
        let losses: Vec<_> = verdicts.iter().flatten().flatten().cloned().collect();
        if !losses.is_empty() {
            self.evacuate(losses, &signs).await?;
        }
        verdicts.into_iter().try_for_each(|verdict| verdict.map(drop))
    }

    async fn judge<'b>(
        &self,
        attachment: &'b Attachment,
        suspicion: &Suspicion,
        signs: &str,
    ) -> Result<Option<Loss<'b>>> {
        // The storage has yet to connect a node that is still being given the volume. An NFS client needs no storage.
        if suspicion.kubelet_answers && (!attachment.is_attached || attachment.is_remote) && !attachment.is_marked {
            return Ok(None);
        }
        let status = self.fence.status(&attachment.volume, &attachment.node).await;
        let time = self.notes.time_in(&attachment.volume, status.as_ref().ok());
        let (decision, evidence) = match status {
            Ok(FenceStatus::Lost(evidence)) if suspicion.kubelet_answers && !attachment.is_marked && time < GRACE => {
                (Decision::Waiting, format!("{evidence}, but its kubelet answers, so it has {GRACE:?} to reconnect"))
            }
            Ok(FenceStatus::Lost(evidence)) => return Ok(Some((attachment, evidence))),
            Ok(FenceStatus::Present(evidence) | FenceStatus::Failing(evidence)) if attachment.is_marked => {
                attachment.restore(self.context).await?;
                let why = format!("Volume {} is attached again, as the node is back: {evidence}", attachment.label);
                self.record(&format!("cut {}", attachment.label), Decision::Undone, &why).await;
                return Ok(None);
            }
            // A connection that is being made looks the same for a moment.
            Ok(FenceStatus::Failing(_)) if time < GRACE => return Ok(None),
            Ok(FenceStatus::Failing(evidence)) => {
                return self.restart_users(attachment, &evidence).await.map(|()| None);
            }
            Ok(FenceStatus::Present(evidence)) => (Decision::NotNeeded, evidence),
            Ok(FenceStatus::NoQuorum(evidence)) => (Decision::NoQuorum, evidence),
            Ok(FenceStatus::Unprovable(evidence)) => (Decision::Unprovable, evidence),
            Err(error) => (Decision::Failed, error.to_string()),
        };
        let why = format!("Volume {} stays on the node, although {signs}: {evidence}", attachment.label);
        self.record(&format!("{} while {signs}", attachment.label), decision, &why).await;
        Ok(None)
    }

    /// The node's kubelet ends the pods, so no second writer can come of it, whatever other volumes they have. A pod that
    /// has yet to start waits for the volume by itself.
    async fn restart_users(&self, Attachment { volume, label, .. }: &Attachment, evidence: &str) -> Result<()> {
        let workloads = self.workloads().await?;
        for Workload { pod, .. } in workloads.iter().filter(|one| one.volumes.contains(volume) && one.is_running()) {
            let obstacle = match reason_to_stay(pod) {
                None => eviction::evict(&self.context.client, pod, false).await?,
                reason => reason,
            };
            let (decision, what) = match obstacle {
                None => (Decision::EvictedPod, format!("is evicted so that it mounts volume {label} anew: {evidence}")),
                Some(reason) => (
                    Decision::NotEvicted,
                    format!("needs a restart but is not evicted, because {reason}. Volume {label}: {evidence}"),
                ),
            };
            self.record_for_pod(pod, decision, &what).await;
        }
        Ok(())
    }

    async fn evacuate(&self, mut losses: Vec<Loss<'_>>, signs: &str) -> Result<()> {
        let (node, workloads) = tokio::try_join!(self.node.get(), self.workloads())?;
        let plan = Plan::new(&workloads, &volumes_of(&losses));
        // If no pod uses a volume and the Node reports no mount, Kubernetes detaches by itself.
        losses.retain(|(Attachment { volume, .. }, _)| {
            let has_pod = plan.moved.iter().any(|one| one.volumes.contains(volume) && !one.is_force_deleted());
            let is_in_use = node.as_ref().is_none_or(|node| node.uses(&self.context.settings.driver, volume));
            plan.freed.contains(volume) && (has_pod || is_in_use)
        });
        let outcome =
            if losses.is_empty() { Ok(()) } else { self.free(losses, &workloads, node.is_some(), signs).await };
        for (workload, reason) in &plan.spared {
            self.record_for_pod(
                &workload.pod,
                Decision::SparedPod,
                &format!("stays with its volumes, because {reason}"),
            )
            .await;
        }
        outcome
    }

    /// Events come last, so that the workload does not wait for them.
    async fn free(&self, losses: Vec<Loss<'_>>, workloads: &[Workload], has_node: bool, signs: &str) -> Result<()> {
        // The node may look Ready for most of a minute, and the scheduler would pick it for having room.
        let is_newly_tainted = self.node.set_tainted(true).await?;
        let cuts = join_all(losses.iter().map(|(attachment, _)| self.cut_off(attachment))).await;
        let is_cut = |(loss, cut): (_, &Result<bool>)| matches!(cut, Ok(true)).then_some(loss);
        let losses: Vec<_> = losses.into_iter().zip(&cuts).filter_map(is_cut).collect();

        let plan = Plan::new(workloads, &volumes_of(&losses));
        let deletions = join_all(plan.moved.iter().map(|workload| self.delete(workload))).await;
        let undeleted = plan.moved.iter().zip(&deletions).filter(|(_, deletion)| deletion.is_err());
        let held: BTreeSet<_> = undeleted.flat_map(|(workload, _)| &workload.volumes).collect();
        let is_free = |one: &&Attachment| plan.freed.contains(&one.volume) && !held.contains(&one.volume);
        let freed: Vec<_> = losses.iter().map(|(attachment, _)| *attachment).filter(is_free).collect();
        let release = self.release(&freed, has_node).await;

        if is_newly_tainted {
            let taint = taint_key(&self.context.settings.driver);
            let why = format!("The node has the taint {taint}:NoSchedule until it is back, because {signs}");
            self.record("taint", Decision::Tainted, &why).await;
        }
        for (Attachment { label, .. }, evidence) in &losses {
            let why = format!("The node can no longer write to volume {label}: {evidence}");
            self.record(&format!("cut {label}"), Decision::CutOff, &why).await;
        }
        for (workload, _) in plan.moved.iter().zip(&deletions).filter(|(_, deletion)| matches!(deletion, Ok(true))) {
            let what = "is deleted so that it can start elsewhere, because the node is cut off from its volumes";
            self.record_for_pod(&workload.pod, Decision::DeletedPod, what).await;
        }
        cuts.into_iter().chain(deletions).try_for_each(|step| step.map(drop)).and(release)
    }

    /// False if the attachment has ended meanwhile.
    async fn cut_off(&self, attachment: &Attachment) -> Result<bool> {
        if !attachment.mark(self.context).await? {
            return Ok(false);
        }
        let failed = |error| Error::unusable(format!("cannot cut the node off volume {}: {error}", attachment.label));
        self.fence.cut_off(&attachment.volume, &attachment.node).await.map(|()| true).map_err(failed)
    }

    /// Allows no grace period, since no kubelet is left to confirm the end. False if there was nothing to do.
    async fn delete(&self, workload: &Workload) -> Result<bool> {
        if workload.is_force_deleted() {
            return Ok(false);
        }
        let Key { namespace, name } = Key::of(&workload.pod);
        let only_this = Preconditions { uid: workload.pod.uid(), resource_version: None };
        let options = DeleteParams::default().grace_period(0).preconditions(only_this);
        unless_gone(Api::<Pod>::namespaced(self.context.client.clone(), &namespace).delete(&name, &options).await)
    }

    /// The attach/detach controller goes by its own memory, and takes up to a minute to notice an attachment that was
    /// deleted under it. So while the Node exists, this only reports the volumes unused and lets that controller
    /// detach them. It detaches nothing that a pod on the node still wants.
    async fn release(&self, attachments: &[&Attachment], has_node: bool) -> Result<()> {
        if has_node {
            self.node.report_unused(&attachments.iter().map(|one| &one.volume).collect::<Vec<_>>()).await
        } else {
            try_join_all(attachments.iter().map(|one| one.delete(self.context))).await.map(drop)
        }
    }

    async fn workloads(&self) -> Result<Vec<Workload>> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", self.name));
        let pods = Api::<Pod>::all(self.context.client.clone()).list(&on_node).await?;
        let workload = |pod: Pod| {
            let namespace = pod.namespace().unwrap_or_default();
            Workload::of(pod, |claim| self.own_volume(&Key::new(&namespace, claim)))
        };
        Ok(pods.into_iter().filter_map(workload).collect())
    }

    fn own_volume(&self, claim: &Key) -> Option<VolumeId> {
        let claim = self.context.claims.get(claim)?;
        let volume = self.context.volumes.named(claim.volume.as_ref()?)?;
        volume.handle.as_ref()?.parse().ok()
    }

    async fn record(&self, subject: &str, decision: Decision, why: &str) {
        self.notes.journal.record(&self.context.events, &[&self.node.reference()], subject, decision, why).await;
    }

    async fn record_for_pod(&self, pod: &Pod, decision: Decision, what: &str) {
        let (why, subject) = (format!("Pod {} {what}", Key::of(pod)), pod.uid().unwrap_or_default());
        let on = [&self.node.reference(), &pod.object_ref(&())];
        self.notes.journal.record(&self.context.events, &on, &subject, decision, &why).await;
    }
}

fn volumes_of(losses: &[Loss]) -> BTreeSet<VolumeId> {
    losses.iter().map(|(attachment, _)| attachment.volume.clone()).collect()
}
