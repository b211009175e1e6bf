//! One node that can be asked: this process's own pool, or a peer.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;

use super::Responder;
use super::link::{Health, Link};
use super::protocol::{Message, Request};
use crate::volume::{LOCK_TIMEOUT, NodeLabel, Result};

/// How long to wait for a request that takes no real work.
const BRIEF: Duration = Duration::from_secs(3);
/// A node that hung may be back, so it is still asked, but with a shorter timeout.
const BRIEF_IF_HUNG: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub enum Member {
    Own(Arc<Responder>),
    Peer(Arc<Link>),
}

impl Member {
    /// `None` until it has answered once.
    pub fn node(&self) -> Option<NodeLabel> {
        match self {
            Self::Own(responder) => Some(responder.pools.home.node().clone()),
            Self::Peer(link) => link.identity().map(|identity| identity.node),
        }
    }

    pub(super) fn health(&self) -> Health {
        match self {
            Self::Own(_) => Health::Up,
            Self::Peer(link) => link.health(),
        }
    }

    pub(super) fn has_left_empty(&self) -> bool {
        matches!(self, Self::Peer(link) if link.has_left() && link.identity().is_some_and(|it| !it.holds_data))
    }

    /// `meant` is the node that must answer, if it matters which. The reply is left as JSON, so that the code for
    /// sending exists once and not for each type of request.
    pub(super) async fn send(&self, meant: Option<&NodeLabel>, message: &Message) -> Result<Box<RawValue>> {
        match self {
            Self::Own(responder) => responder.answer(message.clone()).await,
            Self::Peer(link) => link.ask(meant, message).await,
        }
    }

    pub(super) async fn send_briefly(&self, message: &Message) -> Result<Box<RawValue>> {
        let timeout = if self.health() == Health::Hung { BRIEF_IF_HUNG } else { BRIEF };
        self.send_within(timeout, Health::Hung, None, message).await
    }

    pub async fn ask_briefly<R: Request>(&self, request: R) -> Result<R::Reply> {
        decode(&self.send_briefly(&request.into()).await?)
    }

    /// For work on the disk of a node that has just answered, and may be busy.
    pub async fn ask_patiently<R: Request>(&self, node: &NodeLabel, request: R) -> Result<R::Reply> {
        decode(&self.send_within(LOCK_TIMEOUT, Health::Slow, Some(node), &request.into()).await?)
    }

    /// The id of its pool, as of its last answer.
    pub(super) fn pool_id(&self) -> Option<String> {
        match self {
            Self::Own(responder) => responder.pools.home.known_id(),
            Self::Peer(link) => link.identity().map(|identity| identity.pool),
        }
    }

    async fn send_within(
        &self,
        timeout: Duration,
        if_late: Health,
        meant: Option<&NodeLabel>,
        message: &Message,
    ) -> Result<Box<RawValue>> {
        match self {
            Self::Own(_) => self.send(None, message).await,
            Self::Peer(link) => {
                let answer = tokio::time::timeout(timeout, link.ask(meant, message)).await;
                answer.unwrap_or_else(|_| Err(link.fail(if_late, "it does not answer")))
            }
        }
    }
}

pub(super) fn decode<T: serde::de::DeserializeOwned>(reply: &RawValue) -> Result<T> {
    Ok(serde_json::from_str(reply.get())?)
}
