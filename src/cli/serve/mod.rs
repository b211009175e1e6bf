//! `stowage serve`: checks the machine, puts the driver together and runs it.

mod logging;
mod machine;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
pub(super) use machine::{endpoint_from_orchestrator, host_name, listen};
use tokio::signal::unix::{SignalKind, signal};

use super::assembly::{Assembly, Surroundings};
use super::container::Container;
use super::kubernetes::Duties;
use super::pools::Peering;
use super::settings::{LogFormat, Mode, Serve};
use super::{Result, health};
use crate::admin::{Admin, DriverInfo};
use crate::csi::transport::{self, Listener};
use crate::csi::{self, DriverName};
use crate::host::{Namespace, memory};
use crate::kubernetes::kubelet::Kubelet;
use crate::node::Node;
use crate::nomad;
use crate::volume::NodeId;

pub fn run(settings: Serve) -> Result<()> {
    memory::share_one_arena();
    logging::start(&settings);
    let format = settings.log_format;
    match run_to_end(settings) {
        Err(error) if format == LogFormat::Json => logging::exit_with(&*error),
        outcome => outcome,
    }
}

fn run_to_end(settings: Serve) -> Result<()> {
    let container = Container::detect(&settings);
    if settings.mode != Mode::Controller {
        machine::check(container.as_ref())?;
    }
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
    let around = Surroundings {
        driver: &name,
        namespace: namespace.clone(),
        lasting_folder: lasting_folder.clone(),
        container,
        kubelet,
        peering,
    };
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
    let nomad = nomad::Task::around(name.as_str())?.map(Arc::new);
    let admin = Arc::new(Admin { info, volumes, node, pool, cluster, namespace, registration, nomad });
    let metrics = Arc::new(metrics);
    if let Some(listener) = health {
        tokio::spawn(health::serve(listener, admin.clone(), metrics.clone()));
    }
    duties.guard_with(fence, &settings)?;
    if let Some(address) = metrics_listen {
        tokio::spawn(health::serve_upstream_metrics(address, metrics));
    }
    let DriverInfo { version, driver, node, .. } = &admin.info;
    tracing::info!(version, driver, node = node.as_ref().map(NodeId::as_str), %endpoint, "serving");
    let routes = csi::routes(name, has_topology, admin, &lasting_folder);
    let serving = async { Ok(transport::serve(listener, routes.clone(), stop.clone()).await?) };
    tokio::try_join!(serving, duties.run(routes.clone(), &endpoint, stop.clone()))?;
    if let Some(server) = peer_server {
        server.stop().await;
    }
    Ok(())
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
