//! Sends each request to the node that it concerns, so that the volumes of all nodes act as one set.

use std::sync::Arc;

use async_trait::async_trait;

use super::locating::{find_holder, is_gone, locate, moved};
use super::naming;
use super::placement;
use crate::peers::protocol::{self, Create, CreateSnapshot, Request};
use crate::peers::{Answers, Cluster, ListItem, Route};
use crate::pool::Key;
use crate::volume::{
    Capacity, ContentSource, Error, ErrorKind, Listing, MOVE_ON_DRAIN, Page, PartialList, Requirements, Result, Size,
    Snapshot, Volume, VolumeId,
};

pub struct Router(pub Arc<Cluster>);

#[async_trait]
impl Route for Router {
    fn cluster(&self) -> &Cluster {
        &self.0
    }

    fn for_nodes(&self, mut requirements: Requirements) -> Result<Requirements> {
        requirements.parameters.take_switch(MOVE_ON_DRAIN).map(|_| requirements)
    }

    async fn ask_about<R: Request>(&self, subject: ContentSource, request: R) -> Result<R::Reply> {
        let ((key, owner), is_snapshot) = (locate(&subject)?, matches!(subject, ContentSource::Snapshot(_)));
        let mut error = match self.0.ask(&owner, request.clone()).await {
            Err(error) => error,
            Ok(reply) => return Ok(reply),
        };
        if error.kind() == ErrorKind::NotFound || is_snapshot && error.kind() == ErrorKind::Unreachable {
            match find_holder(&self.0, &key, &owner).await {
                Ok((node, _)) if node == owner => {}
                Ok((node, _)) if is_snapshot => return self.0.ask(&node, request).await,
                Ok((node, _)) => return Err(moved(&key, &owner, node)),
                // A node that has lost its pool would say that the entry never existed.
                Err(cause) => error = cause,
            }
        }
        Err(if is_snapshot && is_gone(&self.0, &owner, &error).await { Error::WentWithNode(owner) } else { error })
    }

    /// Only the pool that held an entry can confirm that it is gone, unless the operator has given up that pool.
    async fn ask_to_delete<R: Request<Reply = ()>>(&self, subject: ContentSource, request: R) -> Result<()> {
        let Ok((key, owner)) = locate(&subject) else { return Ok(()) };
        let (node, survey) = match find_holder(&self.0, &key, &owner).await {
            Err(error) if is_gone(&self.0, &owner, &error).await => {
                tracing::warn!(node = %owner, id = subject.id(), "counted as deleted, since its node is forgotten");
                return Ok(());
            }
            found => found?,
        };
        // What holds a volume's old id has not been rebound, and so is not what uses the volume now.
        if node != owner && matches!(subject, ContentSource::Volume(_)) {
            return Err(moved(&key, &owner, node));
        }
        self.0.ask(&node, request).await?;
        naming::withdraw(&survey, &key, &node).await;
        Ok(())
    }

    /// Each node gives its own first page after the token, and the merged page is drawn from those.
    async fn ask_for_page<T: ListItem, R: Request<Reply = Listing<T>>>(
        &self,
        of: Option<VolumeId>,
        page: Page,
        request: R,
    ) -> Result<R::Reply> {
        if let Some(volume) = of {
            let Ok((_, owner)) = locate(&ContentSource::Volume(volume)) else { return Ok(Listing::default()) };
            self.0.survey_with(&owner, &Key::of_marker()).await?;
            return self.0.ask(&owner, request).await;
        }
        let Answers { given, failures } = self.0.ask_everyone(request).await;
        if let Some(error) = failures.into_iter().next() {
            let is_bad_token = error.kind() == ErrorKind::Retry;
            return Err(if is_bad_token { error } else { Error::Incomplete(error.into()) });
        }
        let has_more = given.values().any(|listing| listing.next.is_some());
        let mut items: Vec<_> = given.into_values().flat_map(|listing| listing.items).collect();
        items.sort_by(|one, other| one.id().cmp(other.id()));
        let mut merged = page.fill(items.into_iter().map(Result::Ok), |item| item.id().into())?;
        merged.next = merged.next.or(merged.items.last().filter(|_| has_more).map(|item| item.id().into()));
        Ok(merged)
    }

    async fn ask_for_all<T: ListItem, R: Request<Reply = Listing<T>>>(&self, request: R) -> Result<PartialList<T>> {
        let Answers { given, failures: gaps } = self.0.ask_everyone(request).await;
        let nodes = Some(given.keys().filter(|node| !self.0.has_lost_its_pool(node)).cloned().collect());
        Ok(PartialList { items: given.into_values().flat_map(|listing| listing.items).collect(), gaps, nodes })
    }

    /// Reports what is available now, so a node that is down adds nothing.
    async fn ask_for_capacity(&self, protocol::Capacity(requirements, at): protocol::Capacity) -> Result<Capacity> {
        let request = protocol::Capacity(requirements, None);
        if let Some(place) = at {
            let Some(node) = place.node().filter(|node| !self.0.has_lost_its_pool(node)) else {
                return Ok(Capacity::default());
            };
            return match self.0.ask(&node, request).await {
                Err(Error::NotAPeer(_)) => Ok(Capacity::default()),
                answer => answer,
            };
        }
        let Answers { mut given, failures } = self.0.ask_listed(request).await;
        given.retain(|node, _| !self.0.has_lost_its_pool(node));
        match failures.into_iter().min_by_key(|error| error.kind() != ErrorKind::Invalid) {
            Some(error) if given.is_empty() => Err(error),
            _ => Ok(Capacity {
                available: Size(given.values().fold(0, |sum, one| one.available.0.saturating_add(sum))),
                largest_volume: given.values().map(|one| one.largest_volume).max().unwrap_or_default(),
            }),
        }
    }

    async fn ask_for_volume(&self, Create(spec): Create) -> Result<Volume> {
        placement::create_volume(&self.0, spec).await
    }

    async fn ask_for_snapshot(&self, CreateSnapshot(spec): CreateSnapshot) -> Result<Snapshot> {
        placement::create_snapshot(&self.0, spec).await
    }
}
