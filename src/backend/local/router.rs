//! The volumes of all nodes as one set.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::{naming, placement};
use crate::backend::peers::{Answers, Cluster, Member, Request};
use crate::backend::pool::{Key, Shelf};
use crate::volume::{
    Capacity, Error, ErrorKind, Expansion, Listing, NodeLabel, Page, Result, Size, SizeRange, Snapshot, SnapshotId,
    SnapshotSpec, Topology, Usage, Volume, VolumeId, VolumeSpec, Volumes,
};

pub struct Router(pub Arc<Cluster>);

pub(super) fn volume_owner(id: &VolumeId) -> Result<NodeLabel> {
    Key::from_id(Shelf::Volumes, id.as_str()).and_then(|(_, owner)| owner).ok_or_else(|| Error::NoVolume(id.clone()))
}

pub(super) fn snapshot_owner(id: &SnapshotId) -> Result<NodeLabel> {
    let owner = Key::from_id(Shelf::Snapshots, id.as_str()).and_then(|(_, owner)| owner);
    owner.ok_or_else(|| Error::NoSnapshot(id.clone()))
}

/// What lay on a forgotten node no longer exists, and retrying for it would never end.
pub(super) async fn is_gone(cluster: &Cluster, node: &NodeLabel, error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable && cluster.forgotten().await.contains(node)
}

impl Router {
    /// Only the pool that had something can say that it is gone, unless the operator has said so of that pool.
    async fn delete_on(&self, id: Option<(Key, Option<NodeLabel>)>, request: Request) -> Result<()> {
        let Some((key, Some(owner))) = id else { return Ok(()) };
        let delete = async {
            let survey = self.0.survey_with(&owner, &key).await?;
            self.0.ask::<()>(&owner, &request).await?;
            naming::withdraw(&survey, &key, &owner).await;
            Ok(())
        };
        match delete.await {
            Err(error) if is_gone(&self.0, &owner, &error).await => {
                tracing::warn!(node = %owner, ?request, "counted as deleted, since its node is forgotten");
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// A node that has lost its pool would say that the entry never existed.
    async fn ask_owner<T: DeserializeOwned>(&self, owner: NodeLabel, request: Request) -> Result<T> {
        match self.0.ask(&owner, &request).await {
            Err(error) if error.kind() == ErrorKind::NotFound => self.check_pool(&owner).await.and(Err(error)),
            answer => answer,
        }
    }

    async fn check_pool(&self, node: &NodeLabel) -> Result<()> {
        self.0.survey_with(node, &Key::of_marker()).await.map(drop)
    }

    /// Each node gives its own first page after the token, and the first page of them all is among those.
    async fn merge<T: DeserializeOwned>(
        &self,
        request: Request,
        page: &Page,
        id: fn(&T) -> String,
    ) -> Result<Listing<T>> {
        let Answers { given, failures } = self.0.ask_everyone::<Listing<T>>(&request).await;
        if let Some(error) = failures.into_iter().next() {
            let is_bad_token = error.kind() == ErrorKind::Retry;
            return Err(if is_bad_token { error } else { Error::Incomplete(error.into()) });
        }
        let has_more = given.values().any(|listing| listing.next.is_some());
        let mut items: Vec<_> = given.into_values().flat_map(|listing| listing.items).collect();
        items.sort_by_cached_key(id);
        let mut merged = page.fill(items.into_iter().map(Result::Ok), id)?;
        merged.next = merged.next.or(merged.items.last().filter(|_| has_more).map(id));
        Ok(merged)
    }
}

#[async_trait]
impl Volumes for Router {
    async fn check_health(&self) -> Result<()> {
        self.0.check_own_health().await
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        placement::create_volume(&self.0, spec).await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.delete_on(Key::from_id(Shelf::Volumes, id.as_str()), Request::Delete(id)).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.ask_owner(volume_owner(&id)?, Request::Get(id)).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.merge(Request::List(page.clone()), &page, |volume: &Volume| volume.id.to_string()).await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        self.ask_owner(volume_owner(&id)?, Request::Used(id)).await
    }

    async fn objection(&self, id: VolumeId, usage: Usage) -> Result<Option<String>> {
        self.ask_owner(volume_owner(&id)?, Request::Objection(id, usage)).await
    }

    /// What can be had now, so a node that is down adds nothing.
    async fn capacity(&self, usage: Usage, at: Option<Topology>) -> Result<Capacity> {
        let request = &Request::Capacity(usage, None);
        if let Some(place) = at {
            let Some(node) = place.node().filter(|node| !self.0.has_lost_its_pool(node)) else {
                return Ok(Capacity::default());
            };
            return match self.0.ask(&node, request).await {
                Err(Error::NotAPeer(_)) => Ok(Capacity::default()),
                answer => answer,
            };
        }
        let ask = |member: Member| async move { member.ask_briefly::<Capacity>(request).await };
        let Answers { mut given, failures } = self.0.gather(self.0.members().await, ask).await;
        given.retain(|node, _| !self.0.has_lost_its_pool(node));
        if let Some(error) =
            failures.into_iter().min_by_key(|error| error.kind() != ErrorKind::Invalid).filter(|_| given.is_empty())
        {
            return Err(error);
        }
        Ok(Capacity {
            available: Size(given.values().fold(0, |sum, one| one.available.0.saturating_add(sum))),
            largest_volume: given.values().map(|one| one.largest_volume).max().unwrap_or_default(),
        })
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.ask_owner(volume_owner(&id)?, Request::Expand(id, size)).await
    }

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        placement::create_snapshot(&self.0, spec).await
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.delete_on(Key::from_id(Shelf::Snapshots, id.as_str()), Request::DeleteSnapshot(id)).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        let owner = snapshot_owner(&id)?;
        match self.ask_owner(owner.clone(), Request::GetSnapshot(id)).await {
            Err(error) if is_gone(&self.0, &owner, &error).await => Err(Error::WentWithNode(owner)),
            answer => answer,
        }
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        let request = Request::ListSnapshots(of.clone(), page.clone());
        match of.as_ref().map(volume_owner) {
            None => self.merge(request, &page, |snapshot: &Snapshot| snapshot.id.to_string()).await,
            Some(Ok(owner)) => {
                self.check_pool(&owner).await?;
                self.0.ask(&owner, &request).await
            }
            Some(Err(_)) => Ok(Listing::default()),
        }
    }
}
