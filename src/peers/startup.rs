//! The peer flags, and starting a node's part in the cluster from them.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::authority::{Signer, Trust};
use super::discovery::{Listed, PeerName, Unnamed};
use super::link::Credentials;
use super::server::TransfersSlot;
use super::{Cluster, Dialer, Discovery, Keyring, Responder, Transfers, server};
use crate::host::net;
use crate::pool::Pools;
use crate::settings::{DEFAULT_PEER_PORT, List, Mode, Result, listen_address, path};
use crate::volume::{Mutex, NodeId, NodeLabel};

/// How long peers get to read their last answers. The work itself is waited for in any case.
const LINGER: Duration = Duration::from_secs(10);
/// How often the published keys are compared with the secrets, and how soon after a failure.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(30);
const PUBLISH_RETRY: Duration = Duration::from_secs(3);

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// The address to answer other nodes on, such as 0.0.0.0:9810 or :9810.
    #[arg(long, env = "STOWAGE_PEER_LISTEN", value_name = "ADDR", value_parser = listen_address::<DEFAULT_PEER_PORT>)]
    pub peer_listen: Option<SocketAddr>,

    /// The nodes, as host or host:port, with commas between. A DNS name stands for all its addresses.
    #[arg(long = "peers", id = "peer_names", env = "STOWAGE_PEERS", value_name = "A,B,C", value_parser = PeerName::parse_list)]
    pub names: Option<List<PeerName>>,

    /// A file that lists nodes in the same way, and may change while stowage runs.
    #[arg(long, env = "STOWAGE_PEERS_FILE", value_name = "FILE", value_parser = path)]
    pub peers_file: Option<PathBuf>,

    /// A file with the secret that all nodes share. While it is being rotated, the old and the new, a line each.
    #[arg(long, env = "STOWAGE_PEER_SECRET_FILE", value_name = "FILE", value_parser = path)]
    pub peer_secret_file: Option<PathBuf>,

    /// A file with a secret that only controllers have, in the same form. Its public key is logged at the start.
    #[arg(long, env = "STOWAGE_CONTROLLER_SECRET_FILE", value_name = "FILE", value_parser = path)]
    pub controller_secret_file: Option<PathBuf>,

    /// A file with that public key. The node then obeys only controllers, and not all who have the peer secret.
    #[arg(long, env = "STOWAGE_CONTROLLER_KEY_FILE", value_name = "FILE", value_parser = path)]
    pub controller_key_file: Option<PathBuf>,

    /// Nodes that are gone for good. Their local volumes count as deleted, and their shared ones as unmounted.
    #[arg(long, env = "STOWAGE_FORGET_NODES", value_name = "A,B", value_parser = nodes)]
    pub forget_nodes: Option<BTreeSet<NodeLabel>>,
}

fn nodes(text: &str) -> crate::volume::Result<BTreeSet<NodeLabel>> {
    let names = text.split([',', '\n']).filter(|name| !name.trim().is_empty());
    names.map(|name| Ok(name.parse::<NodeId>()?.label())).collect()
}

/// The checked flags and the bound port. Both are prepared before anything else is touched.
pub struct Peering {
    /// `None` on a node that only answers, as those of the Helm chart do.
    discovery: Option<Box<dyn Discovery>>,
    credentials: Credentials,
    trust: Trust,
    listener: Option<TcpListener>,
}

impl Peering {
    /// `None` for a driver with no peers. `discovered` takes the place of the lists in the flags.
    pub async fn prepare(
        flags: &Flags,
        mode: Mode,
        on_kubernetes: bool,
        discovered: Option<Box<dyn Discovery>>,
    ) -> Result<Option<Self>> {
        let Flags { peer_listen, names, peers_file, peer_secret_file, .. } = flags;
        let names = names.clone().unwrap_or_default();
        let keyring = peer_secret_file.clone().map(Keyring::load).transpose()?;
        let has_list = !names.is_empty() || peers_file.is_some() || discovered.is_some();
        if peer_listen.is_none() && !has_list {
            return Ok(None);
        }
        let keyring = Arc::new(keyring.ok_or("peers must share a secret; give --peer-secret-file")?);
        let signer =
            flags.controller_secret_file.clone().map(|file| Keyring::load_as("controller", file)).transpose()?;
        if signer.iter().flat_map(Keyring::keys).any(|key| keyring.find(&key.name).is_some()) {
            return Err("the controller's secret is also a peer secret, which every node has; give it its own".into());
        }
        let credentials = Credentials { keyring, signer: signer.map(|secrets| Signer(secrets).into()) };
        let trust = match flags.controller_key_file.clone() {
            Some(file) => Trust::KeysIn(file, Mutex::default()),
            None if on_kubernetes && !mode.serves_controller() => Trust::Unset,
            None => Trust::AllPeers,
        };
        let listener = match (peer_listen, mode) {
            (_, Mode::Controller) => None,
            (None, _) => return Err("other nodes must be able to reach this one; give --peer-listen".into()),
            (Some(address), _) => Some(net::listen(*address, "--peer-listen").await?),
        };
        let like = peer_listen.unwrap_or((Ipv4Addr::UNSPECIFIED, DEFAULT_PEER_PORT).into());
        let listed = Listed { names, file: peers_file.clone(), like };
        listed.read_file()?;
        let discovery = (has_list || mode.serves_controller()).then(|| discovered.unwrap_or(Box::new(listed)));
        Ok(Some(Self { discovery, credentials, trust, listener }))
    }

    /// For a process with no peers, whose moves between its own pools are driven as any others are.
    pub fn alone(driver: &str, pools: Pools) -> Arc<Cluster> {
        let credentials = Credentials { keyring: Keyring::empty().into(), signer: None };
        let own = Some(Arc::new(Responder::new(pools, credentials.keyring.clone())));
        let nobody = Listed { names: Vec::new(), file: None, like: (Ipv4Addr::UNSPECIFIED, DEFAULT_PEER_PORT).into() };
        Arc::new(Cluster::new(own, Box::new(nobody), driver.into(), credentials, BTreeSet::new(), true))
    }

    /// `pools` is `None` in a controller that keeps none.
    pub fn start(
        self,
        driver: &str,
        pools: Option<Pools>,
        forgotten: BTreeSet<NodeLabel>,
        keeps_catalogs: bool,
    ) -> (Option<Arc<Cluster>>, Option<PeerServer>) {
        let own = pools.map(|pools| Arc::new(Responder::new(pools, self.credentials.keyring.clone())));
        let node = own.as_ref().map(|own| own.pools.home.node().clone());
        self.start_as(driver, node, own, forgotten, keeps_catalogs)
    }

    /// For a backend of disks, whose nodes are asked only for their part in backups and exports.
    pub fn start_without_pool(
        mut self,
        driver: &str,
        node: Option<NodeLabel>,
    ) -> (Option<Arc<Cluster>>, Option<PeerServer>) {
        self.discovery = self.discovery.map(|discovery| Box::new(Unnamed(discovery)) as _);
        self.start_as(driver, node, None, BTreeSet::new(), false)
    }

    fn start_as(
        self,
        driver: &str,
        node: Option<NodeLabel>,
        own: Option<Arc<Responder>>,
        forgotten: BTreeSet<NodeLabel>,
        keeps_catalogs: bool,
    ) -> (Option<Arc<Cluster>>, Option<PeerServer>) {
        let Credentials { keyring, signer } = self.credentials.clone();
        let server = self.listener.zip(node).map(|(listener, node)| {
            let host = server::Host { driver: driver.into(), node, responder: own.clone() };
            let ((stop, stopped), transfers) = (oneshot::channel(), TransfersSlot::default());
            let stopped = async { drop(stopped.await) };
            let dialer = Dialer(keyring.clone());
            let serving = server::serve(listener, keyring, host, self.trust, transfers.clone(), stopped);
            let report = |error| tracing::error!(%error, "no longer answering peers");
            let task = tokio::spawn(async move { serving.await.unwrap_or_else(report) });
            PeerServer { dialer, stop, transfers, task }
        });
        let Some(discovery) = self.discovery else { return (None, server) };
        let cluster =
            Arc::new(Cluster::new(own, discovery, driver.into(), self.credentials, forgotten, keeps_catalogs));
        if keeps_catalogs {
            cluster.clone().sync_catalogs_in_background();
        }
        if let Some(signer) = signer {
            tracing::info!(keys = signer.public_keys().replace('\n', " "), "signing as a controller");
            tokio::spawn(keep_published(cluster.clone(), signer));
        }
        (Some(cluster), server)
    }
}

async fn keep_published(cluster: Arc<Cluster>, signer: Arc<Signer>) {
    loop {
        let outcome = cluster.discovery.publish(&signer.public_keys()).await;
        let outcome = outcome.inspect_err(|error| tracing::warn!(error, "cannot give the nodes the controller's key"));
        tokio::time::sleep(if outcome.is_ok() { PUBLISH_INTERVAL } else { PUBLISH_RETRY }).await;
    }
}

pub struct PeerServer {
    pub dialer: Dialer,
    stop: oneshot::Sender<()>,
    transfers: TransfersSlot,
    task: JoinHandle<()>,
}

impl PeerServer {
    /// Relayed transfers wait until this is called.
    pub fn run_transfers_with(&self, transfers: Arc<dyn Transfers>) {
        let _ = self.transfers.set(transfers);
    }

    pub async fn stop(self) {
        drop(self.stop);
        let _ = tokio::time::timeout(LINGER, self.task).await;
    }
}
