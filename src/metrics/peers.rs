//! Which of the other nodes answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus_client::registry::Registry;

use super::text::add_gauges;
use crate::backend::peers::{Attendance, Cluster};
use crate::volume::{Error, NodeLabel};

/// Whether each answers, by its name. Forgotten nodes that are down are left out.
pub struct Peers(BTreeMap<String, bool>);

impl Peers {
    pub async fn greet(cluster: Arc<Cluster>, own: Option<NodeLabel>) -> Self {
        let Attendance { answering, failures, .. } = cluster.greet_everyone().await;
        let up = answering.into_iter().filter(|node| Some(node) != own.as_ref()).map(|node| (node.to_string(), true));
        Self(failures.iter().map(|error| (culprit(error), false)).chain(up).collect())
    }

    pub fn add_to(&self, registry: &mut Registry) {
        let samples = self.0.iter().map(|(peer, is_up)| (vec![("peer", peer.clone())], u64::from(*is_up)));
        add_gauges(registry, "stowage_peer_up", "Whether another node answers", samples);
    }
}

/// A node that has never answered is known only by its address. Empty if the list of peers is at fault.
fn culprit(error: &Error) -> String {
    match (error.silent_node(), error) {
        (Some(node), _) => node.to_string(),
        (None, Error::Namesakes(node)) => node.to_string(),
        (None, Error::Unreachable { node, .. }) => node.trim_start_matches("at ").to_owned(),
        (None, _) => String::new(),
    }
}
