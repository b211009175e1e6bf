//! Which of the other nodes answer.

use super::{Cluster, Reachability};
use crate::metrics::text::{self, add_gauges};
use crate::volume::{Error, Peer};

impl Cluster {
    /// Forgotten nodes that are down are left out.
    pub async fn metrics(&self, driver: &str) -> String {
        let Reachability { answering, failures, .. } = self.greet_everyone().await;
        let own = self.own.as_ref().map(|own| own.pools.home.node());
        let up = answering.into_iter().filter(|node| Some(node) != own).map(|node| (node.to_string(), 1));
        let samples = failures.iter().map(|error| (label(error), 0)).chain(up);
        let mut registry = text::registry(driver);
        let samples = samples.map(|(peer, is_up)| (vec![("peer", peer)], is_up));
        add_gauges(&mut registry, "stowage_peer_up", "Whether another node answers", samples);
        text::encode(&registry)
    }
}

/// A node that has never answered is known only by its address. Empty if the list of peers is at fault.
fn label(error: &Error) -> String {
    match error {
        Error::Namesakes(node) | Error::Unreachable { node: Peer::NamedAt(node, _), .. } => node.to_string(),
        Error::Unreachable { node: Peer::At(address), .. } => address.to_string(),
        Error::Unreachable { node, .. } => node.to_string(),
        _ => String::new(),
    }
}
