//! A controller that has the nodes do its work. It needs no pool and no privileges of its own.

use std::sync::Arc;

use async_trait::async_trait;

use super::Cluster;
use super::protocol::*;
use crate::pool::{Folder, Key};
use crate::volume::{
    self, ContentSource, ControllerBackend, Expansion, JobInfo, JobKind, Listing, NodeLabel, Page, PartialList,
    Requirements, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Topology, Volume, VolumeId, VolumeSpec,
};

/// A volume or a snapshot, as an item of a list.
pub trait ListItem: Send {
    fn id(&self) -> &str;
}

impl ListItem for Volume {
    fn id(&self) -> &str {
        self.id.as_str()
    }
}

impl ListItem for Snapshot {
    fn id(&self) -> &str {
        self.id.as_str()
    }
}

/// Chooses the node for each request; by default any will do. Every `Route` is a [`ControllerBackend`].
#[async_trait]
pub trait Route: Send + Sync {
    fn cluster(&self) -> &Cluster;

    /// For a request about a volume or snapshot that exists.
    async fn ask_about<R: Request>(&self, _subject: ContentSource, request: R) -> Result<R::Reply> {
        self.cluster().ask_any(request, &[]).await
    }

    /// Checks and takes out the parameters that are for the controller alone, since a node may not know them.
    fn for_nodes(&self, requirements: Requirements) -> Result<Requirements> {
        Ok(requirements)
    }

    async fn ask_to_delete<R: Request<Reply = ()>>(&self, subject: ContentSource, request: R) -> Result<()> {
        self.ask_about(subject, request).await
    }

    /// `of` is the volume whose snapshots are listed, if any.
    async fn ask_for_page<T: ListItem, R: Request<Reply = Listing<T>>>(
        &self,
        _of: Option<VolumeId>,
        _page: Page,
        request: R,
    ) -> Result<R::Reply> {
        self.cluster().ask_any(request, &[]).await
    }

    async fn ask_for_all<T: ListItem, R: Request<Reply = Listing<T>>>(&self, request: R) -> Result<PartialList<T>> {
        self.cluster().ask_any(request, &[]).await.map(PartialList::from)
    }

    async fn ask_for_capacity(&self, request: Capacity) -> Result<volume::Capacity> {
        self.cluster().ask_any(request, &[]).await
    }

    async fn ask_for_volume(&self, request: Create) -> Result<Volume> {
        self.cluster().ask_any(request, &[]).await
    }

    async fn ask_for_snapshot(&self, request: CreateSnapshot) -> Result<Snapshot> {
        self.cluster().ask_any(request, &[]).await
    }
}

/// For a pool that all nodes share. Only the node that has an image mounted can freeze it for a copy, and the others
/// refuse, so such a request ends up there.
pub struct AnyNode(pub Arc<Cluster>);

impl Route for AnyNode {
    fn cluster(&self) -> &Cluster {
        &self.0
    }
}

#[async_trait]
impl<R: Route> ControllerBackend for R {
    /// Another node's trouble is no reason to restart this one.
    async fn check_health(&self) -> Result<()> {
        let Some(own) = &self.cluster().own else { return Ok(()) };
        own.pools.check_health().await
    }

    fn node_of(&self, id: &str) -> Option<NodeLabel> {
        Key::node_in(id)
    }

    fn is_foreign(&self, id: &VolumeId) -> bool {
        Folder::from_id(id).is_some()
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        self.ask_for_volume(Create(VolumeSpec { requirements: self.for_nodes(spec.requirements)?, ..spec })).await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.ask_to_delete(ContentSource::Volume(id.clone()), Delete(id)).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.ask_about(ContentSource::Volume(id.clone()), Get(id)).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.ask_for_page(None, page.clone(), List(page)).await
    }

    async fn survey_volumes(&self) -> Result<PartialList<Volume>> {
        self.ask_for_all(List(Page::default())).await
    }

    async fn survey_snapshots(&self) -> Result<PartialList<Snapshot>> {
        self.ask_for_all(ListSnapshots(None, Page::default())).await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        self.ask_about(ContentSource::Volume(id.clone()), Used(id)).await
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        self.ask_about(ContentSource::Volume(id.clone()), Objection(id, self.for_nodes(requirements)?)).await
    }

    async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<volume::Capacity> {
        self.ask_for_capacity(Capacity(self.for_nodes(requirements)?, at)).await
    }

    async fn pools(&self) -> Result<Vec<volume::PoolUsage>> {
        match self.cluster() {
            each if each.keeps_catalogs => Ok(each.ask_everyone(Pools).await.given.into_values().flatten().collect()),
            any => any.ask_any(Pools, &[volume::ErrorKind::Internal]).await,
        }
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.ask_about(ContentSource::Volume(id.clone()), Expand(id, size)).await
    }

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        self.ask_for_snapshot(CreateSnapshot(spec)).await
    }

    async fn restore(&self, id: VolumeId, snapshot: SnapshotId) -> Result<Volume> {
        self.ask_about(ContentSource::Volume(id.clone()), Restore(id, snapshot)).await
    }

    async fn record_claim(&self, id: VolumeId, claim: String) -> Result<()> {
        let survey = self.cluster().survey_pools().await;
        let any = || survey.present.keys().min_by_key(|node| survey.standing(node).is_err()).cloned();
        let node = Key::node_in(id.as_str()).or_else(any).ok_or(volume::Error::NoPeers)?;
        survey.standing(&node)?;
        self.cluster().ask(&node, RecordClaim(id, claim)).await
    }

    /// A node of an earlier release has no jobs, and refuses the request.
    async fn jobs(&self) -> Vec<JobInfo> {
        self.cluster().ask_listed(Jobs).await.given.into_values().flatten().collect()
    }

    async fn cancel_job(&self, kind: JobKind, subject: String) {
        for job in self.jobs().await.into_iter().filter(|job| job.kind == kind && job.subject == subject) {
            if let Err(error) = self.cluster().ask(&job.node, CancelJob(kind, job.subject)).await {
                tracing::warn!(%error, "cannot cancel a copy");
            }
        }
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.ask_to_delete(ContentSource::Snapshot(id.clone()), DeleteSnapshot(id)).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.ask_about(ContentSource::Snapshot(id.clone()), GetSnapshot(id)).await
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        self.ask_for_page(of.clone(), page.clone(), ListSnapshots(of, page)).await
    }
}
