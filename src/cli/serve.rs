//! `stowage serve`: checks the machine, puts the driver together and runs it.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::assembly::{Assembly, Surroundings};
use super::container::Container;
use super::kubernetes::Duties;
use super::pools::Peering;
use super::settings::{Backend, Mode, Serve};
use super::{Result, health};
use crate::admin::{Admin, DriverInfo};
use crate::csi::transport::{self, Endpoint, Listener};
use crate::csi::{self, DriverName};
use crate::host::{Namespace, memory, mount, privileges};
use crate::kubernetes::kubelet::Kubelet;
use crate::node::Node;
use crate::volume::NodeId;

const DEFAULT_ENDPOINT: &str = "/run/stowage/csi.sock";

pub fn run(settings: Serve) -> Result<()> {
    memory::share_one_arena();
    let container = Container::detect(&settings);
    if settings.mode != Mode::Controller {
        check_machine(container.as_ref())?;
    }
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let inherited = (settings.backend == Backend::Hcloud).then(super::hcloud::log_level).flatten();
    let level = settings.log_level.or(inherited).unwrap_or(Level::INFO);
    // The libraries' debug lines are a flood, and nothing vouches that they hold no secret.
    let filter = Targets::new().with_target("stowage", level).with_default(level.min(Level::INFO));
    logs.with_max_level(level).finish().with(filter).init();
    // The real work blocks and has threads of its own. Dropping the runtime waits for it, so that a change whose
    // caller hung up is finished too.
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?
        .block_on(serve(settings, container))
}

async fn serve(settings: Serve, container: Option<Container>) -> Result<()> {
    let stop = stop_signal()?.shared();
    let endpoint = settings.endpoint.clone().map_or_else(endpoint_from_orchestrator, Ok)?;
    let name = settings.driver_name.clone().unwrap_or_else(|| DriverName::of_backend(settings.backend.name()));
    let namespace = Namespace::default();
    let mut duties = Duties::prepare(&settings, &name, &namespace).await?;
    let health = OptionFuture::from(settings.health_listen.map(|address| listen(address, "--health-listen")))
        .await
        .transpose()?;
    // Whoever sees the socket may count on the ports.
    let peering = Peering::prepare(&settings, &name, duties.roster.take()).await?;
    let listener = Listener::bind(&endpoint)?;

    let kubelet = duties.kubelet.as_ref();
    let socket_folder = std::path::absolute(endpoint.path())?.with_file_name("");
    let lasting_folder = kubelet.map(Kubelet::lasting_folder).or_else(|| container.as_ref()?.lasting_folder());
    let lasting_folder = lasting_folder.unwrap_or(socket_folder);
    let around =
        Surroundings { driver: &name, namespace: namespace.clone(), lasting_folder, container, kubelet, peering };
    let Assembly { volumes, node, fence, has_topology, pool, cluster, peer_server, metrics, metrics_listen } =
        Assembly::new(&settings, around).await?;
    let (node_id, sources) = node.unzip();
    let info = DriverInfo {
        version: env!("CARGO_PKG_VERSION").into(),
        driver: name.as_str().into(),
        backend: settings.backend.name().into(),
        node: node_id,
        serves_controller: settings.mode != Mode::Node,
        pool: pool.as_ref().map(|pool| pool.path().into()),
        kubelet_dir: kubelet.map(|kubelet| kubelet.directory().into()),
    };
    let node = sources.map(|sources| Node::new(sources, namespace.clone()).into());
    let registration = kubelet.map(Kubelet::obstacle);
    let admin = Arc::new(Admin { info, volumes, node, pool, cluster, namespace, registration });
    if let Some(listener) = health {
        tokio::spawn(health::serve(listener, admin.volumes.clone(), admin.registration.clone()));
    }
    duties.guard_with(fence, &settings)?;
    if let Some(address) = metrics_listen {
        tokio::spawn(health::serve_metrics(address, metrics));
    }
    let DriverInfo { version, driver, node, .. } = &admin.info;
    tracing::info!(version, driver, node = node.as_ref().map(NodeId::as_str), %endpoint, "serving");
    let routes = csi::routes(name, has_topology, admin);
    let serving = async { Ok(transport::serve(listener, routes.clone(), stop.clone()).await?) };
    tokio::try_join!(serving, duties.run(routes.clone(), &endpoint, stop.clone()))?;
    if let Some(server) = peer_server {
        server.stop().await;
    }
    Ok(())
}

/// "Any address" takes in IPv6 where the machine has it, since a pod may have no other.
pub(super) async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let on_both_families = || {
        let socket = TcpSocket::new_v6()?;
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv6Addr::UNSPECIFIED, address.port()).into())?;
        socket.listen(1024)
    };
    if let Some(Ok(listener)) = address.ip().is_unspecified().then(on_both_families) {
        return Ok(listener);
    }
    Ok(TcpListener::bind(address)
        .await
        .map_err(|cause| format!("cannot listen on {address}: {cause}; give another {flag}"))?)
}

fn check_machine(container: Option<&Container>) -> Result<()> {
    let missing = privileges::missing();
    if !missing.is_empty() {
        let missing = missing.join(", ");
        let fix =
            container.map_or("run it as root (sudo), or in a privileged container", Container::how_to_get_privileges);
        return Err(format!("this process lacks {missing}; {fix}").into());
    }
    if !mount::kernel_is_supported() {
        return Err("this kernel lacks mount_setattr; use Linux 5.12 or later".into());
    }
    Ok(())
}

pub(super) fn endpoint_from_orchestrator() -> Result<Endpoint> {
    let given = super::environment::variable("CSI_ENDPOINT");
    Ok(given.as_deref().unwrap_or(DEFAULT_ENDPOINT).parse().map_err(|error| format!("CSI_ENDPOINT: {error}"))?)
}

pub(super) fn host_name() -> Result<NodeId> {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Ok(name.parse().map_err(|_| "this machine has no host name; give --node-id")?)
}

fn stop_signal() -> Result<impl Future<Output = ()> + Send> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("finishing the calls in flight; mounts stay as they are");
    })
}
