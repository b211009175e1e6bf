//! Reaches the nodes that can open volumes: this process's own, and its peers.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Agent, Task};
use crate::host::Progress;
use crate::peers::{Answers, Cluster, Link};
use crate::volume::{BackupError, Error, NodeLabel, Result, TransferError};

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

pub struct Nodes {
    pub own: Option<Arc<Agent>>,
    pub cluster: Option<Arc<Cluster>>,
}

#[derive(Clone)]
pub struct Site {
    pub node: NodeLabel,
    way: Way,
}

#[derive(Clone)]
enum Way {
    Own(Arc<Agent>),
    Peer(Arc<Link>),
}

impl Nodes {
    /// Those that answer now, in the order of their names, and why the others do not.
    pub async fn answering(&self) -> (Vec<Site>, Vec<Error>) {
        let Answers { given, failures } = match &self.cluster {
            Some(cluster) => cluster.answering().await,
            None => Answers { given: [].into(), failures: Vec::new() },
        };
        let own = self.own.clone().map(|agent| Site { node: agent.node.id.label(), way: Way::Own(agent) });
        let peers = given.into_iter().filter_map(|(node, link)| Some(Site { node, way: Way::Peer(link?) }));
        let mut sites: Vec<_> = own.into_iter().chain(peers).collect();
        sites.sort_by(|one, other| one.node.cmp(&other.node));
        sites.dedup_by(|later, first| later.node == first.node);
        (sites, failures)
    }
}

impl Site {
    pub async fn ask<T: DeserializeOwned>(&self, task: Task) -> Result<T> {
        self.run(task, &Progress::default()).await
    }

    /// `progress` follows the node's, and cancelling it ends the task.
    pub async fn run<T: DeserializeOwned>(&self, task: Task, progress: &Progress) -> Result<T> {
        let (reports, mut reported) = mpsc::channel::<Vec<u8>>(1);
        let cancelled = async {
            while !progress.is_cancelled() {
                match tokio::time::timeout(BETWEEN_LOOKS, reported.recv()).await {
                    Ok(Some(report)) => {
                        serde_json::from_slice(&report).into_iter().for_each(|(done, total)| progress.set(done, total))
                    }
                    Ok(None) => std::future::pending().await,
                    Err(_) => {}
                }
            }
            TransferError::HungUp
        };
        let reply = match &self.way {
            Way::Own(agent) => agent.run(task, reports, cancelled).await?,
            Way::Peer(link) => {
                // The node reads this as `transfer::Relayed`.
                let request = serde_json::to_vec(&serde_json::json!({ "backup": task }))?;
                tokio::select! {
                    reply = link.relay(Some(&self.node), request, stream::empty(), Some(reports)) => match reply {
                        Err(error) if error.to_string().contains("unknown variant `backup`") => {
                            return Err(BackupError::NodeCannot(self.node.clone()).into());
                        }
                        reply => reply?,
                    },
                    cause = cancelled => return Err(cause.into()),
                }
            }
        };
        Ok(serde_json::from_str(reply.get())?)
    }
}
