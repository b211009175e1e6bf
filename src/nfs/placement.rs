//! Which node serves a disk. The backend's record of the attachment is the only truth about that.
//!
//! A node gets the disk only once every other on record has let go of it or is fenced. The backend itself is the last
//! guard: DRBD has one primary, and a cloud volume one server.

use futures_util::future::join_all;

use super::broker::Site;
use super::protocol::{ExportStatus, Order, Ticket, Want};
use super::turns::TURN_TIME;
use super::{Broker, NfsError, Task};
use crate::host;
use crate::volume::{
    Capability, Error, ErrorKind, FenceStatus, HeldDisks, Holder, NodeId, Release, Result, VolumeId, digest,
};

/// A node that answers.
struct Candidate {
    site: Site,
    status: ExportStatus,
}

impl Candidate {
    /// LINSTOR ignores letter case.
    fn is(&self, node: &NodeId) -> bool {
        self.status.id.as_str().eq_ignore_ascii_case(node.as_str())
    }
}

impl Broker {
    pub(super) async fn serve_disk(&self, disks: &dyn HeldDisks, want: Want) -> Result<(Site, Ticket)> {
        let (id, _guard) = (&want.id, self.locks.lock(&want.id).await?);
        let (mut candidates, recorded) = (self.candidates(id).await, disks.exporters(id.clone()).await?);
        let is_recorded = |it: &Candidate| recorded.iter().any(|node| it.is(node));
        if let Some(server) = candidates.iter().find(|it| it.status.serves && is_recorded(it)) {
            let ticket = server.site.ask(want.clone().into()).await?;
            return Ok((server.site.clone(), ticket));
        }
        // All controllers come to the same order.
        candidates.sort_by_cached_key(|it| digest(&format!("{id} {}", it.status.id)));
        let taker = host::random_name()?;
        let arbiter = &candidates.first().ok_or_else(|| NfsError::NoCandidate(want.node.clone()))?.site;
        let take_turn = || arbiter.ask::<bool>(Task::TakeTurn { id: id.clone(), taker: taker.clone() });
        if !take_turn().await? {
            return Err(Error::Busy(id.to_string()));
        }
        // Only a node that wants the volume is known to be able to take the disk.
        let mut eligible: Vec<_> = candidates.iter().filter(|it| it.status.wants || is_recorded(it)).collect();
        eligible.sort_by_key(|it| !is_recorded(it));
        let keep_turn = async {
            loop {
                tokio::time::sleep(TURN_TIME / 3).await;
                let _ = take_turn().await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.serve_on_first(disks, &eligible, &candidates, &want) => outcome,
            never = keep_turn => never,
        };
        let _ = arbiter.ask::<()>(Task::EndTurn { taker }).await;
        outcome
    }

    async fn serve_on_first(
        &self,
        disks: &dyn HeldDisks,
        eligible: &[&Candidate],
        all: &[Candidate],
        want: &Want,
    ) -> Result<(Site, Ticket)> {
        let (id, mut outcome) = (&want.id, Err(NfsError::NoCandidate(want.node.clone()).into()));
        for candidate in eligible {
            self.vacate_all_but(disks, id, Some(candidate), all).await?;
            outcome = self.serve_on(disks, candidate, all, want).await.map(|it| (candidate.site.clone(), it));
            // A node that is merely busy may be serving by now.
            if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Retry) {
                return outcome;
            }
        }
        let _ = self.vacate_all_but(disks, id, None, all).await;
        // What is not found here is a node. A client would take it for the volume, and give that up.
        outcome.map_err(|error| match error.kind() {
            ErrorKind::NotFound => NfsError::NoServer { id: id.clone(), cause: error.to_string() }.into(),
            _ => error,
        })
    }

    async fn serve_on(&self, disks: &dyn HeldDisks, it: &Candidate, all: &[Candidate], want: &Want) -> Result<Ticket> {
        let (id, node) = (&want.id, &it.status.id);
        let attachment = disks.attach_for(Holder::Export, id.clone(), node.clone(), Capability::mount(None)).await?;
        // Another controller may have chosen another node meanwhile.
        if !self.vacate_all_but(disks, id, Some(it), all).await? {
            return Err(Error::InUse { id: id.clone(), place: format!("on node {node}, as a disk of its own") });
        }
        let alive = all.iter().map(|it| it.site.node()).collect();
        it.site.ask(Task::Serve(Order { want: want.clone(), attachment, alive }.into())).await
    }

    /// Says whether `kept` is on record.
    async fn vacate_all_but(
        &self,
        disks: &dyn HeldDisks,
        id: &VolumeId,
        kept: Option<&Candidate>,
        all: &[Candidate],
    ) -> Result<bool> {
        let recorded = disks.exporters(id.clone()).await?;
        let (own, others): (Vec<_>, Vec<_>) = recorded.into_iter().partition(|node| kept.is_some_and(|it| it.is(node)));
        for node in others {
            self.vacate(disks, id, all.iter().find(|it| it.is(&node)), node).await?;
        }
        Ok(!own.is_empty())
    }

    /// Takes the disk from a node that says that it no longer serves it, or that is proved unable to.
    async fn vacate(&self, disks: &dyn HeldDisks, id: &VolumeId, it: Option<&Candidate>, node: NodeId) -> Result<()> {
        let release = async || disks.release(Holder::Export, id.clone(), node.clone(), Release::Detach).await.map(drop);
        let reason = host::random_name()?;
        if let Some(Candidate { site, .. }) = it {
            match site.ask(Task::Bar { id: id.clone(), reason: reason.clone() }).await {
                Ok(true) => {
                    // A detach that has failed may still be under way. The bar then lapses, as it does if this is lost.
                    release().await?;
                    let _ = site.ask::<()>(Task::Readmit { reason }).await;
                    return Ok(());
                }
                Ok(false) => return Err(Error::Exported { id: id.clone(), node }),
                // Its unmount may hang on a disk that it has lost.
                Err(_) => {}
            }
        }
        let fence = self.fence.as_ref().ok_or(Error::NotOffered("fence"))?;
        match fence.status(id, &node).await? {
            FenceStatus::Lost(evidence) => {
                fence.cut_off(id, &node).await?;
                tracing::warn!(volume = %id, %node, evidence, "taking an export from a node that is fenced");
                release().await
            }
            FenceStatus::Present(evidence)
            | FenceStatus::Failing(evidence)
            | FenceStatus::NoQuorum(evidence)
            | FenceStatus::Unprovable(evidence) => {
                Err(NfsError::NotFenced { id: id.clone(), node: node.clone(), evidence }.into())
            }
        }
    }

    async fn candidates(&self, id: &VolumeId) -> Vec<Candidate> {
        let describe =
            async |site: Site| Some(Candidate { status: site.ask(Task::Describe(id.clone())).await.ok()?, site });
        join_all(self.sites().await.0.into_iter().map(describe)).await.into_iter().flatten().collect()
    }

    /// Makes `call` again if it was refused for an export that nobody wants any more.
    pub async fn past_exports<T, F: Future<Output = Result<T>>>(
        &self,
        id: &VolumeId,
        call: impl Fn() -> F,
    ) -> Result<T> {
        match (call().await, self.controller.held_disks()) {
            (Err(Error::Exported { .. }), Some(disks)) => {
                let _guard = self.locks.lock(id).await?;
                self.vacate_all_but(disks, id, None, &self.candidates(id).await).await?;
                call().await
            }
            // A pool knows only of the export's own mount.
            (Err(error @ (Error::InUse { .. } | Error::Remote { kind: ErrorKind::Blocked, .. })), None) => {
                let clients = self.candidates(id).await.into_iter().filter(|it| it.status.wants);
                let nodes: Vec<_> = clients.map(|it| it.status.id.to_string()).collect();
                let place = format!("on node {}", nodes.join(" and "));
                Err(if nodes.is_empty() { error } else { Error::InUse { id: id.clone(), place } })
            }
            (outcome, _) => outcome,
        }
    }

    /// For a detach that was refused for an export. It cuts the node off, or all if none is named, and gives the disk
    /// up if that leaves no client. A server that is away forgets the node by itself.
    pub async fn unpublish(&self, id: &VolumeId, node: Option<NodeId>) -> Result<()> {
        let Some(disks) = self.controller.held_disks() else { return Ok(()) };
        let (_guard, candidates) = (self.locks.lock(id).await?, self.candidates(id).await);
        for server in candidates.iter().filter(|it| it.status.serves) {
            server.site.ask::<()>(Task::Revoke(id.clone(), node.as_ref().map(NodeId::label))).await?;
        }
        match self.vacate_all_but(disks, id, None, &candidates).await {
            Err(error) if !matches!(error, Error::Exported { .. }) && error.kind() != ErrorKind::Unreachable => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}
