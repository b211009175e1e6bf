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

use super::discovery::{Listed, PeerName};
use super::{Cluster, Discovery, Keyring, Responder, server};
use crate::host::net;
use crate::pool::Pool;
use crate::settings::{DEFAULT_PEER_PORT, Mode, Result, listen_address, path};
use crate::volume::{NodeId, NodeLabel};

/// How long peers get to read their last answers. The work itself is waited for in any case.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// The address to answer other nodes on, such as 0.0.0.0:9810 or :9810.
    #[arg(long, env = "STOWAGE_PEER_LISTEN", value_name = "ADDR", value_parser = listen_address)]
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

    /// Nodes that are gone for good. Their local volumes count as deleted, and their shared ones as unmounted.
    #[arg(long, env = "STOWAGE_FORGET_NODES", value_name = "A,B", value_parser = nodes)]
    pub forget_nodes: Option<BTreeSet<NodeLabel>>,
}

/// Without this alias, clap would treat a `Vec` as a repeated flag.
type List<T> = Vec<T>;

fn nodes(text: &str) -> crate::volume::Result<BTreeSet<NodeLabel>> {
    let names = text.split([',', '\n']).filter(|name| !name.trim().is_empty());
    names.map(|name| Ok(name.parse::<NodeId>()?.label())).collect()
}

/// The checked flags and the bound port. Both are prepared before anything else is touched.
pub struct Peering {
    /// `None` on a node that only answers, as those of the Helm chart do.
    discovery: Option<Box<dyn Discovery>>,
    keyring: Arc<Keyring>,
    listener: Option<TcpListener>,
}

impl Peering {
    /// `None` for a driver with no peers. `discovered` takes the place of the lists in the flags.
    pub async fn prepare(flags: &Flags, mode: Mode, discovered: Option<Box<dyn Discovery>>) -> Result<Option<Self>> {
        let Flags { peer_listen, names, peers_file, peer_secret_file, .. } = flags;
        let names = names.clone().unwrap_or_default();
        let keyring = peer_secret_file.clone().map(Keyring::load).transpose()?;
        let has_list = !names.is_empty() || peers_file.is_some() || discovered.is_some();
        if peer_listen.is_none() && !has_list {
            return Ok(None);
        }
        let keyring = keyring.ok_or("peers must share a secret; give --peer-secret-file")?.into();
        let listener = match (peer_listen, mode) {
            (_, Mode::Controller) => None,
            (None, _) => return Err("other nodes must be able to reach this one; give --peer-listen".into()),
            (Some(address), _) => Some(net::listen(*address, "--peer-listen").await?),
        };
        let like = peer_listen.unwrap_or((Ipv4Addr::UNSPECIFIED, DEFAULT_PEER_PORT).into());
        let listed = Listed { names, file: peers_file.clone(), like };
        listed.read_file()?;
        let discovery = (has_list || mode.serves_controller()).then(|| discovered.unwrap_or(Box::new(listed)));
        Ok(Some(Self { discovery, keyring, listener }))
    }

    /// `pool` is `None` in a controller that keeps none.
    pub fn start(
        self,
        driver: &str,
        pool: Option<Pool>,
        forgotten: BTreeSet<NodeLabel>,
        keeps_catalogs: bool,
    ) -> (Option<Arc<Cluster>>, Option<PeerServer>) {
        let own = pool.map(|pool| Arc::new(Responder::new(pool, self.keyring.clone())));
        let server = self.listener.zip(own.clone()).map(|(listener, own)| {
            let (stop, stopped) = oneshot::channel();
            let serving =
                server::serve(listener, self.keyring.clone(), driver.into(), own, async { drop(stopped.await) });
            let report = |error| tracing::error!(%error, "no longer answering peers");
            PeerServer { stop, task: tokio::spawn(async move { serving.await.unwrap_or_else(report) }) }
        });
        let Some(discovery) = self.discovery else { return (None, server) };
        let cluster = Arc::new(Cluster::new(own, discovery, driver.into(), self.keyring, forgotten, keeps_catalogs));
        if keeps_catalogs {
            cluster.clone().sync_catalogs_in_background();
        }
        (Some(cluster), server)
    }
}

pub struct PeerServer {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl PeerServer {
    pub async fn stop(self) {
        drop(self.stop);
        let _ = tokio::time::timeout(LINGER, self.task).await;
    }
}
