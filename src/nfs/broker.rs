//! A controller's part: it hears what nodes want, checks that they may have it, and gives them a way to its server.
//!
//! It keeps no state, so any number of controllers can do this at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::pending;
use futures_util::stream;
use serde::de::DeserializeOwned;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::protocol::{Route, Ticket, Want};
use super::{Agent, NfsError, Task, is_needed};
use crate::backend::Backend;
use crate::peers::{Answers, Cluster, Link, Member};
use crate::volume::{
    Capability, ControllerBackend, Error, Features, Fence, KeyedLock, NodeLabel, Orchestrator, Refusal, Result,
};

/// How often the list of nodes is read, and a node that does not answer is tried.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
/// How soon a node that is its own controller is asked whether it still is.
const REST: Duration = Duration::from_secs(300);

pub struct Broker {
    pub(super) controller: Arc<dyn ControllerBackend>,
    pub(super) fence: Option<Arc<dyn Fence>>,
    /// One for each volume, so that this controller does not race with itself.
    pub(super) locks: KeyedLock,
    features: Features,
    cluster: Option<Arc<Cluster>>,
    own: Option<Arc<Agent>>,
    orchestrator: Option<Arc<dyn Orchestrator>>,
    /// One for each want that is being answered.
    answering: KeyedLock,
}

/// A node that can be given a task.
#[derive(Clone)]
pub enum Site {
    Own(Arc<Agent>),
    Peer(NodeLabel, Arc<Link>),
}

impl Site {
    pub fn node(&self) -> NodeLabel {
        match self {
            Self::Own(agent) => agent.node.id.label(),
            Self::Peer(node, _) => node.clone(),
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, task: Task) -> Result<T> {
        let reply = match self {
            Self::Own(agent) => agent.run(task, mpsc::channel(1).0, pending()).await?,
            Self::Peer(node, link) => link.relay(Some(node), relayed(&task)?, stream::empty(), None).await?,
        };
        Ok(serde_json::from_str(reply.get())?)
    }
}

/// The node reads this as `transfer::Relayed`.
fn relayed(task: &Task) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&BTreeMap::from([("nfs", task)]))?)
}

impl Broker {
    pub(super) fn start(
        controller: Arc<dyn ControllerBackend>,
        Backend { fence, features, cluster, .. }: &Backend,
        own: Option<Arc<Agent>>,
        orchestrator: Option<Arc<dyn Orchestrator>>,
    ) -> Arc<Self> {
        let (fence, features, cluster, (locks, answering)) =
            (fence.clone(), *features, cluster.clone(), Default::default());
        let broker = Arc::new(Self { controller, fence, locks, features, cluster, own, orchestrator, answering });
        if let Some(agent) = broker.own.clone() {
            let (broker, mut wants) = (broker.clone(), agent.wants());
            tokio::spawn(async move {
                loop {
                    match wants.recv().await {
                        Ok(want) => drop(tokio::spawn(broker.clone().answer(want, Site::Own(agent.clone())))),
                        Err(RecvError::Lagged(_)) => {}
                        Err(RecvError::Closed) => return,
                    }
                }
            });
        }
        broker.cluster.clone().map(|cluster| tokio::spawn(broker.clone().watch_all(cluster)));
        broker
    }

    /// Whether a volume that is used this way reaches its nodes through NFS, and is not attached to them.
    pub fn serves(&self, capability: &Capability) -> bool {
        is_needed(self.features, capability) && (self.cluster.is_some() || !self.features.attaches)
    }

    /// Refuses a new volume that could not be served.
    pub fn check(&self, capabilities: &[Capability]) -> Result<()> {
        let is_lost = |it| is_needed(self.features, it) && !self.serves(it);
        if capabilities.iter().any(is_lost) { Err(NfsError::NoPeers.into()) } else { Ok(()) }
    }

    /// Nodes cannot call a controller, so each controller keeps a call open to them.
    async fn watch_all(self: Arc<Self>, cluster: Arc<Cluster>) {
        let mut watches = BTreeMap::<_, JoinHandle<()>>::new();
        loop {
            watches.retain(|_, watch| !watch.is_finished());
            for member in cluster.members().await.0 {
                if let Member::Peer(link) = member {
                    watches.entry(link.address).or_insert_with(|| tokio::spawn(self.clone().watch(link)));
                }
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    async fn watch(self: Arc<Self>, link: Arc<Link>) {
        let (sender, mut wants) = mpsc::channel::<Vec<u8>>(1);
        let answer_each = async {
            while let Some(want) = wants.recv().await {
                let Ok(want) = serde_json::from_slice::<Want>(&want) else { continue };
                let site = Site::Peer(want.node.clone(), link.clone());
                tokio::spawn(self.clone().answer(want, site));
            }
        };
        let watch = async { link.relay(None, relayed(&Task::Watch)?, stream::empty(), Some(sender)).await };
        if tokio::join!(watch, answer_each).0.is_ok() {
            sleep(REST).await;
        }
    }

    async fn answer(self: Arc<Self>, want: Want, client: Site) {
        let (id, node) = (want.id.clone(), client.node());
        let Some(_guard) = self.answering.try_lock(format!("{node} {id}")) else { return };
        let route = self.route(want, &client).await;
        match &route {
            Ok(route) => tracing::info!(volume = %id, %node, server = %route.server, "led a node to a volume's server"),
            Err(error) => tracing::warn!(volume = %id, %node, %error, "cannot lead a node to a volume's server"),
        }
        // If this is lost, the node asks again.
        let _ = client.ask::<()>(Task::Answer(id, route.map_err(Refusal::from))).await;
    }

    async fn route(&self, want: Want, client: &Site) -> Result<Route> {
        self.check_is_published(&want, client).await?;
        let (server, ticket) = match self.controller.held_disks() {
            Some(disks) => self.serve_disk(disks, want).await?,
            None => self.serve_from_pool(want).await?,
        };
        let address = match &server {
            _ if server.node() == client.node() => None,
            Site::Peer(_, link) => Some(link.address),
            Site::Own(_) => {
                let address = self.cluster.as_ref().and_then(|cluster| cluster.address_of(&server.node()));
                Some(address.ok_or_else(|| Error::NotAPeer(server.node()))?)
            }
        };
        Ok(Route { server: server.node(), address, ticket })
    }

    /// A node is not believed about its own name where the orchestrator can say whose address it has.
    async fn check_is_published(&self, want: &Want, client: &Site) -> Result<()> {
        let Some(orchestrator) = &self.orchestrator else { return Ok(()) };
        let node = match (client, &self.cluster) {
            (Site::Peer(_, link), Some(cluster)) => cluster.host_at(link.address),
            _ => None,
        };
        let node = node.unwrap_or_else(|| client.node());
        match orchestrator.is_used_on(&want.id, &node).await? {
            true => Ok(()),
            false => Err(NfsError::NotPublished { id: want.id.clone(), node }.into()),
        }
    }

    async fn serve_from_pool(&self, want: Want) -> Result<(Site, Ticket)> {
        let missing = || Error::NoVolume(want.id.clone());
        let owner = crate::pool::Key::node_in(want.id.as_str()).ok_or_else(missing)?;
        let (mut sites, failures) = self.sites().await;
        sites.retain(|site| site.node() == owner);
        let Some(site) = sites.pop() else {
            if let Some(cluster) = &self.cluster
                && cluster.forgotten().await.contains(&owner)
            {
                return Err(Error::WentWithNode(owner));
            }
            let failure = failures.into_iter().find(|error| error.unreachable_node() == Some(&owner));
            return Err(failure.unwrap_or(Error::NotAPeer(owner)));
        };
        let ticket = site.ask(want.into()).await?;
        Ok((site, ticket))
    }

    /// The nodes that answer now, and why the others do not.
    pub(super) async fn sites(&self) -> (Vec<Site>, Vec<Error>) {
        let Answers { mut given, failures } = match &self.cluster {
            Some(cluster) => cluster.answering().await,
            None => Answers { given: [].into(), failures: Vec::new() },
        };
        self.own.iter().for_each(|own| drop(given.remove(&own.node.id.label())));
        let peers = given.into_iter().filter_map(|(node, link)| Some(Site::Peer(node, link?)));
        (self.own.clone().map(Site::Own).into_iter().chain(peers).collect(), failures)
    }
}
