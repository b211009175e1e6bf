//! One node that can be asked: this process's own pool, or a peer.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::link::{Health, Link};
use super::{Request, Responder};
use crate::volume::{NodeLabel, Result};

/// How long to wait for a request that takes no real work.
const BRIEF: Duration = Duration::from_secs(3);
/// A node that was down is still asked, for it may be back, but it delays the caller less.
const BRIEF_IF_DOWN: Duration = Duration::from_millis(500);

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
        let patience = if self.health() == Health::Down { BRIEF_IF_DOWN } else { BRIEF };
        self.ask_within(patience, Health::Down, request).await
    }

    /// For an answer that the caller can do without.
    pub async fn ask_in_passing<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.ask_within(BRIEF_IF_DOWN, Health::Slow, request).await
    }

    async fn ask_within<T: DeserializeOwned>(
        &self,
        patience: Duration,
        if_late: Health,
        request: &Request,
    ) -> Result<T> {
        match self {
            Self::Own(_) => self.ask(None, request).await,
            Self::Peer(link) => {
                let answer = tokio::time::timeout(patience, link.ask(None, request)).await;
                answer.unwrap_or_else(|_| Err(link.fail(if_late, "it does not answer")))
            }
        }
    }
}
