//! One node that can be asked: this process's own pool, or a peer.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::link::{Health, Link};
use super::{Request, Responder};
use crate::volume::{NodeLabel, PATIENCE, Result};

/// How long to wait for a request that takes no real work.
const BRIEF: Duration = Duration::from_secs(3);
/// A node that hung is still asked, for it may be back, but it delays the caller less.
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
            Self::Own(responder) => Some(responder.node.clone()),
            Self::Peer(link) => link.identity().map(|identity| identity.node),
        }
    }

    /// Whether the last attempt to reach it failed.
    pub fn is_down(&self) -> bool {
        self.health() != Health::Up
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

    pub async fn ask<T: DeserializeOwned>(&self, meant: Option<&NodeLabel>, request: &Request) -> Result<T> {
        match self {
            Self::Own(responder) => Ok(serde_json::from_str(responder.answer(request.clone()).await?.get())?),
            Self::Peer(link) => link.ask(meant, request).await,
        }
    }

    pub async fn ask_briefly<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let patience = if self.health() == Health::Hung { BRIEF_IF_HUNG } else { BRIEF };
        self.ask_within(patience, Health::Hung, None, request).await
    }

    /// For work on the disk of a node that has just answered, and may be busy.
    pub async fn ask_patiently<T: DeserializeOwned>(&self, node: &NodeLabel, request: &Request) -> Result<T> {
        self.ask_within(PATIENCE, Health::Slow, Some(node), request).await
    }

    /// The id of its pool, as of its last answer.
    pub(super) fn pool_id(&self) -> Option<String> {
        match self {
            Self::Own(responder) => responder.pool.known_id(),
            Self::Peer(link) => link.identity().map(|identity| identity.pool),
        }
    }

    async fn ask_within<T: DeserializeOwned>(
        &self,
        patience: Duration,
        if_late: Health,
        meant: Option<&NodeLabel>,
        request: &Request,
    ) -> Result<T> {
        match self {
            Self::Own(_) => self.ask(None, request).await,
            Self::Peer(link) => {
                let answer = tokio::time::timeout(patience, link.ask(meant, request)).await;
                answer.unwrap_or_else(|_| Err(link.fail(if_late, "it does not answer")))
            }
        }
    }
}
