//! Puts the `local` and `shared` backends together, alone or with peers.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::Result;
use super::assembly::{Assembly, Surroundings};
use super::settings::{Backend, Mode, Peers, Serve};
use crate::backend::peers::{self, Cluster, DEFAULT_PORT, Keyring, Listed, Responder, Roster};
use crate::backend::pool::Pool;
use crate::backend::{local, shared};
use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::volume::{Sources, Volumes};

/// How long peers get to read their last answers. The work itself is waited for in any case.
const LINGER: Duration = Duration::from_secs(10);

pub async fn assemble(settings: &Serve, around: Surroundings<'_>) -> Result<Assembly> {
    let Surroundings { namespace, lasting_folder, container, peering, .. } = around;
    let node_id = settings.node_id.clone().map_or_else(super::serve::host_name, Ok)?;
    let (node, is_local) = (node_id.label(), settings.backend == Backend::Local);
    let serves_node = settings.mode != Mode::Controller;
    let forgotten = settings.peers.forget_nodes.clone().unwrap_or_default();
    if forgotten.contains(&node) && serves_node {
        return Err(format!("this node, {node}, is in --forget-nodes; take it out there, or do not start it").into());
    }
    // A controller that has peers keeps no volumes: nothing on its node could mount them.
    let has_pool = serves_node || peering.is_none();
    if has_pool && let Some(container) = container {
        container.check_pool_lasts(&settings.pool)?;
    }
    // Without its pool the driver can still unmount, and can tell each caller what is wrong.
    let recover = |pool: &Pool| {
        if has_pool && let Err(error) = pool.recover() {
            tracing::error!(%error, "serving without a pool until this is put right");
        }
    };
    let path = settings.pool.clone();
    let (pool, volumes, sources): (Pool, Arc<dyn Volumes>, Arc<dyn Sources>) = if is_local {
        let pool = local::pool(path, node.clone(), serves_node, namespace, Some(lasting_folder));
        recover(&pool);
        (pool.clone(), Arc::new(pool.clone()), Arc::new(pool))
    } else {
        let (node, forgotten) = (node.clone(), forgotten.clone());
        let identity = serves_node.then(|| {
            shared::Identity::on_this_machine(&format!(
                "{lasting_folder:?} {:?}",
                settings.endpoint.as_ref().map(Endpoint::path)
            ))
        });
        let shared = shared::Shared::new(shared::Settings { path, node, identity, forgotten }, namespace);
        recover(&shared.pool);
        if serves_node {
            shared.settle_in_background();
        }
        (shared.pool.clone(), Arc::new(shared.clone()), Arc::new(shared))
    };
    let assembly = Assembly {
        node: serves_node.then_some((node_id, sources)),
        has_topology: is_local,
        pool: has_pool.then(|| pool.clone()),
        ..Assembly::default()
    };
    let Some(Peering { roster, keyring, driver, listener }) = peering else {
        return Ok(Assembly { volumes: Some(volumes), ..assembly });
    };

    let own = has_pool.then(|| Arc::new(Responder::new(node, pool, volumes.clone())));
    let start = |(listener, own)| PeerServer::start(listener, keyring.clone(), driver.clone(), own);
    let peer_server = listener.zip(own.clone()).map(start);
    let cluster = Cluster::new(own, roster, driver, keyring, forgotten);
    let cluster = Arc::new(if is_local { cluster.with_catalogs() } else { cluster });
    if is_local {
        cluster.clone().sync_catalogs_in_background();
    }
    let volumes: Arc<dyn Volumes> = if is_local {
        Arc::new(local::Router(cluster.clone()))
    } else {
        Arc::new(shared::Relay { cluster: cluster.clone(), own: has_pool.then_some(volumes) })
    };
    Ok(Assembly { volumes: Some(volumes), cluster: Some(cluster), peer_server, ..assembly })
}

/// The peer flags, checked before anything else is touched.
pub struct Peering {
    roster: Box<dyn Roster>,
    keyring: Arc<Keyring>,
    driver: String,
    listener: Option<TcpListener>,
}

impl Peering {
    /// `discovered` takes the place of the lists in the settings.
    pub async fn prepare(
        settings: &Serve,
        driver: &DriverName,
        discovered: Option<Box<dyn Roster>>,
    ) -> Result<Option<Self>> {
        let Peers { peer_listen, names, peers_file, peer_secret_file, forget_nodes } = &settings.peers;
        let names = names.clone().unwrap_or_default();
        let has_roster = !names.is_empty() || peers_file.is_some() || discovered.is_some();
        let keyring = peer_secret_file.clone().map(Keyring::load).transpose()?;
        if peer_listen.is_none() && !has_roster {
            if settings.backend == Backend::Local && forget_nodes.as_ref().is_some_and(|nodes| !nodes.is_empty()) {
                return Err("--forget-nodes is for a controller with peers; give --peers as well".into());
            }
            return Ok(None);
        }
        let keyring = keyring.ok_or("peers must share a secret; give --peer-secret-file")?.into();
        let listener = match (peer_listen, settings.mode) {
            (_, Mode::Controller) => None,
            (None, _) => return Err("other nodes must be able to reach this one; give --peer-listen".into()),
            (Some(address), _) => Some(super::serve::listen(*address, "--peer-listen").await?),
        };
        let like = peer_listen.unwrap_or((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into());
        let roster = Listed { names, file: peers_file.clone(), like };
        roster.read_file()?;
        let roster = discovered.unwrap_or(Box::new(roster));
        Ok(Some(Self { roster, keyring, driver: driver.as_str().to_owned(), listener }))
    }
}

pub struct PeerServer {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl PeerServer {
    fn start(listener: TcpListener, keyring: Arc<Keyring>, driver: String, own: Arc<Responder>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            if let Err(error) = peers::serve(listener, keyring, driver, own, async { drop(stopped.await) }).await {
                tracing::error!(%error, "no longer answering peers");
            }
        });
        Self { stop, task }
    }

    pub async fn stop(self) {
        drop(self.stop);
        let _ = tokio::time::timeout(LINGER, self.task).await;
    }
}
