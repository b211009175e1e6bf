//! Passes controller calls to nodes that have the shared pool.
//!
//! That lets a controller run with no pool and no privileges, and lets a mounted image be copied: only the node that
//! has it mounted can freeze it, and the others refuse.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use crate::backend::peers::{Cluster, Member, Request};
use crate::volume::{
    Absence, Capacity, Error, ErrorKind, Expansion, Listing, NodeLabel, Page, Result, Size, SizeRange, Snapshot,
    SnapshotId, SnapshotSpec, Topology, Usage, Volume, VolumeId, VolumeSpec, Volumes, check_health,
};

pub struct Relay {
    pub cluster: Arc<Cluster>,
    /// `None` in a process that has no pool.
    pub own: Option<Arc<dyn Volumes>>,
}

impl Relay {
    /// Any node's answer is the pool's, except a refusal that may be that node's alone.
    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.ask_past(&[], request).await
    }

    async fn ask_past<T: DeserializeOwned>(&self, also_passed: &[ErrorKind], request: Request) -> Result<T> {
        let passed = [&[ErrorKind::Unreachable, ErrorKind::Blocked], also_passed].concat();
        let (mut members, mut refusals) = self.cluster.members().await;
        members.sort_by_key(Member::is_down);
        for member in members {
            match member.ask(None, &request).await {
                Err(error) if passed.contains(&error.kind()) => refusals.push(error),
                answer => return answer,
            }
        }
        let vagueness = |error: &Error| (error.kind() == ErrorKind::Unreachable, error.kind() != ErrorKind::Blocked);
        Err(refusals.into_iter().min_by_key(vagueness).unwrap_or(Error::NoPeers))
    }
}

#[async_trait]
impl Volumes for Relay {
    async fn check_health(&self) -> Result<()> {
        check_health(self.own.as_deref()).await
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        self.ask(Request::Create(spec)).await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.ask(Request::Delete(id)).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.ask(Request::Get(id)).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.ask(Request::List(page)).await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        self.ask(Request::Used(id)).await
    }

    async fn objection(&self, id: VolumeId, usage: Usage) -> Result<Option<String>> {
        self.ask(Request::Objection(id, usage)).await
    }

    async fn capacity(&self, usage: Usage, at: Option<Topology>) -> Result<Capacity> {
        self.ask(Request::Capacity(usage, at)).await
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.ask(Request::Expand(id, size)).await
    }

    async fn release_node(&self, node: NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        // A node of an earlier release does not answer through the pool, and fails on this request as on any that it
        // cannot read. That shows it to be alive, and is no reason to stop asking others about another node.
        let request = Request::ReleaseNode(node.clone(), absence);
        match self.cluster.ask(&node, &request).await {
            Ok(released) => Ok(released),
            Err(Error::Remote { kind: ErrorKind::Internal, .. }) => Err(Error::NotGone(node)),
            Err(_) => self.ask_past(&[ErrorKind::Internal], request).await,
        }
    }

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        self.ask(Request::CreateSnapshot(spec)).await
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.ask(Request::DeleteSnapshot(id)).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.ask(Request::GetSnapshot(id)).await
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        self.ask(Request::ListSnapshots(of, page)).await
    }
}
