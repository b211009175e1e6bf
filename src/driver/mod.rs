//! `stowage serve`: checks the machine, puts the driver together and runs it.

mod checkup;
mod health;
mod kubernetes;
mod logging;
mod settings;

use std::sync::Arc;

use checkup::Checkup;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use kubernetes::Duties;
use settings::LogFormat;
pub use settings::Settings;
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::{Admin, DriverInfo};
use crate::backend::Context;
use crate::backup::{Backups, Setting};
use crate::csi::transport::{self, Endpoint, Listener};
use crate::csi::{self, DriverName};
use crate::host::container::Container;
use crate::host::{Namespace, memory, mount, net, privileges};
use crate::kubernetes::kubelet::{self, Kubelet};
use crate::nfs::{self, Nfs};
use crate::nomad;
use crate::peers::Peering;
use crate::settings::Result;
use crate::volume::NodeId;

pub fn run(settings: Settings) -> Result<()> {
    memory::share_one_arena();
    logging::start(&settings);
    let format = settings.log_format;
    match run_to_end(settings) {
        // A reader of JSON logs would drop a last line of plain text.
        Err(error) if format == LogFormat::Json => {
            tracing::error!(%error, "cannot serve");
            std::process::exit(libc::EXIT_FAILURE)
        }
        outcome => outcome,
    }
}

fn run_to_end(settings: Settings) -> Result<()> {
    let container = Container::around(settings.kubernetes.kubernetes);
    if settings.mode.serves_node() {
        check_machine(container.as_ref())?;
    }
    // The real work blocks and has threads of its own. Dropping the runtime waits for it, so that a change whose
    // caller hung up is finished too.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    runtime.block_on(serve(settings, container))
}

fn check_machine(container: Option<&Container>) -> Result<()> {
    let missing = privileges::missing();
    if !missing.is_empty() {
        let missing = missing.join(", ");
        let fix = Container::how_to_get_privileges(container);
        return Err(format!("this process lacks {missing}; {fix}").into());
    }
    if !mount::kernel_is_supported() {
        return Err("this kernel lacks mount_setattr; use Linux 5.12 or later".into());
    }
    Ok(())
}

async fn serve(settings: Settings, container: Option<Container>) -> Result<()> {
    let stop = stop_signal()?.shared();
    let endpoint = Endpoint::or_default(settings.endpoint.clone())?;
    let name = settings.driver_name.clone().unwrap_or_else(|| DriverName::of_backend(settings.backend));
    let namespace = Namespace::default();
    let mut duties = Duties::prepare(&settings, &name, &namespace).await?;
    let health = settings.health_listen.map(|address| net::listen(address, "--health-listen"));
    let health = OptionFuture::from(health).await.transpose()?;
    // The ports are bound first, so that a client that sees the socket can rely on them.
    let peering =
        Peering::prepare(&settings.peers, settings.mode, settings.kubernetes.kubernetes, duties.discovery.take())
            .await?;
    let listener = Listener::bind(&endpoint)?;

    let kubelet = duties.kubelet.as_ref();
    let socket_folder = std::path::absolute(endpoint.path())?.with_file_name("");
    let lasting_folder = kubelet.map(Kubelet::lasting_folder).or_else(|| container.as_ref()?.lasting_folder());
    let lasting_folder = lasting_folder.unwrap_or(socket_folder);
    let nomad = nomad::Task::around(name.as_str())?.map(Arc::new);
    let of_nomad = || nomad.clone().filter(|_| settings.mode.serves_controller()).map(nomad::Task::orchestrator);
    let orchestrator = duties.orchestrator().or_else(of_nomad);
    let repository = settings.backups.repository(&lasting_folder)?;
    let context = Context {
        kind: settings.backend,
        driver: name.as_str(),
        mode: settings.mode,
        given_node_id: settings.node_id.as_ref(),
        socket: settings.endpoint.as_ref().map(Endpoint::path),
        pool: &settings.pool,
        extra_pools: settings.extra_pools()?,
        key_file: settings.encryption_key_file.as_deref(),
        headroom: settings.headroom,
        peering,
        forgotten: settings.peers.forget_nodes.clone().unwrap_or_default(),
        namespace: namespace.clone(),
        lasting_folder: lasting_folder.clone(),
        container: container.clone(),
        on_kubernetes: settings.kubernetes.kubernetes,
        label_collision: kubelet.map(|kubelet| kubelet.label_collision().boxed()),
        orchestrator: orchestrator.clone(),
        restorer: repository.clone().map(|it| it as _),
        linstor: &settings.linstor,
        hcloud: &settings.hcloud,
    };
    let mut backend = settings.backend.build(context).await?;
    let setting = Setting {
        driver: name.as_str(),
        kind: settings.backend,
        mode: settings.mode,
        orchestrator: orchestrator.clone(),
    };
    let backups = Arc::new(Backups::start(&settings.backups, repository.clone(), &mut backend, setting)?);
    let in_namespace = kubelet.map(|kubelet| kubelet::plugin_folder(kubelet.directory(), name.as_str()));
    let setting = nfs::Setting {
        driver: name.as_str(),
        mode: settings.mode,
        orchestrator: orchestrator.clone(),
        namespace: namespace.clone(),
        lasting_folder: in_namespace.unwrap_or_else(|| lasting_folder.clone()),
    };
    let nfs = Nfs::start(&backend, setting).await;
    tokio::spawn(stop.clone().map(move |()| repository.inspect(|it| it.stop())));
    let (peer_server, backend) = (backend.peer_server.take(), Arc::new(backend));
    let info = DriverInfo {
        version: env!("CARGO_PKG_VERSION").into(),
        driver: name.as_str().into(),
        backend: settings.backend,
        node: backend.node.as_ref().map(|node| node.id.clone()),
        serves_controller: settings.mode.serves_controller(),
        has_peers: settings.mode.serves_controller() && backend.cluster.is_some(),
        is_orchestrated: orchestrator.is_some(),
        pool: backend.pool_path.clone(),
        kubelet_dir: kubelet.map(|kubelet| kubelet.directory().into()),
    };
    let registration = kubelet.map(Kubelet::obstacle);
    let checkup = Checkup {
        info: info.clone(),
        backend: backend.clone(),
        backups: backups.clone(),
        container,
        namespace,
        registration: registration.clone(),
        nomad: nomad.clone(),
    };
    duties.enable_failover(backend.fence.clone(), &settings)?;
    let admin = Arc::new(Admin { info, backend, backups, nfs, checkup: Box::new(checkup), orchestrator });
    peer_server.iter().for_each(|server| server.run_transfers_with(admin.clone()));
    if let Some(listener) = health {
        tokio::spawn(health::Health { admin: admin.clone(), registration }.serve(listener));
    }
    let DriverInfo { version, driver, node, .. } = &admin.info;
    tracing::info!(version, driver, node = node.as_ref().map(NodeId::as_str), %endpoint, "serving");
    let routes = csi::routes(admin.clone(), nomad, &lasting_folder);
    memory::release_code_pages();
    let serving = async { Ok(transport::serve(listener, routes.clone(), stop.clone()).await?) };
    tokio::try_join!(serving, duties.run(routes.clone(), &endpoint, stop.clone()))?;
    OptionFuture::from(admin.nfs.agent.as_deref().map(nfs::Agent::stop)).await;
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
