//! What `--kubernetes` adds to `stowage serve`.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tonic::service::Routes;

use super::settings::{Kubernetes, Settings};
use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::host::Namespace;
use crate::kubernetes::controller;
use crate::kubernetes::kubelet::{Hint, Kubelet};
use crate::kubernetes::peers::ServiceDiscovery;
use crate::peers::Discovery;
use crate::settings::{Result, host_name};
use crate::volume::{Fence, Orchestrator};

/// Empty outside Kubernetes.
#[derive(Default)]
pub struct Duties {
    pub kubelet: Option<Kubelet>,
    pub discovery: Option<Box<dyn Discovery>>,
    controller: Option<(kube::Client, controller::Settings)>,
    orchestrator: Option<Arc<dyn Orchestrator>>,
    /// `None` while failover is off.
    fence: Option<Arc<dyn Fence>>,
}

impl Duties {
    pub async fn prepare(settings: &Settings, driver: &DriverName, namespace: &Namespace) -> Result<Self> {
        let Kubernetes { kubernetes, kubelet_dir, pod_uid, peer_service, failover, .. } = &settings.kubernetes;
        if !kubernetes {
            if *failover == Some(true) {
                return Err("--failover needs --kubernetes".into());
            }
            if kubelet_dir.is_some() || peer_service.is_some() {
                return Err("--kubelet-dir and --peer-service need --kubernetes".into());
            }
            return Ok(Self::default());
        }
        let mut duties = Self::default();
        if settings.mode.serves_node() {
            let hint = match (kubelet_dir.clone(), pod_uid.clone()) {
                (Some(path), pod_uid) => Hint::Directory { path, pod_uid },
                (None, Some(uid)) => Hint::PodUid(uid),
                (None, None) => {
                    return Err("set STOWAGE_POD_UID to the pod's metadata.uid, or give --kubelet-dir".into());
                }
            };
            duties.kubelet = Some(Kubelet::find(driver.as_str(), hint, namespace.clone())?);
        }
        if settings.mode.serves_controller() {
            crate::kubernetes::access::expect_use();
            let no_api = |error: Box<dyn std::error::Error>| {
                let cause = crate::causes::explain(&*error);
                format!("cannot find the API server: {cause}; run in a pod with a token, or set KUBECONFIG")
            };
            let client = match wants_failover(settings) {
                true => crate::kubernetes::client::with_keepalive().await,
                false => kube::Client::try_default().await.map_err(Into::into),
            };
            let client = client.map_err(no_api)?;
            let namespace = settings.kubernetes.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
            duties.discovery = peer_service
                .as_ref()
                .map(|name| Box::new(ServiceDiscovery::watch(client.clone(), &namespace, name)) as _);
            // A restarted container has its old host name, and must not take the old one's lease for its own.
            let identity = format!("{}-{}", host_name()?, crate::host::random_name()?);
            let own = controller::Settings { driver: driver.as_str().into(), namespace, identity };
            let direct = crate::kubernetes::client::without_retries().await.map_err(no_api)?;
            let orchestrator = controller::Kubernetes::new(direct, own.clone(), settings.backend.features());
            duties.orchestrator = Some(Arc::new(orchestrator));
            duties.controller = Some((client, own));
        }
        Ok(duties)
    }

    pub fn orchestrator(&self) -> Option<Arc<dyn Orchestrator>> {
        self.orchestrator.clone()
    }

    pub fn enable_failover(&mut self, fence: Option<Arc<dyn Fence>>, settings: &Settings) -> Result<()> {
        if wants_failover(settings) && self.controller.is_some() {
            let backend = settings.backend;
            let unable = || {
                format!("the {backend} backend cannot prove that a lost node has stopped writing; turn --failover off")
            };
            self.fence = Some(fence.ok_or_else(unable)?);
        }
        Ok(())
    }

    /// The controller's jobs reach the driver through `endpoint`, as sidecars would.
    pub async fn run(
        self,
        csi: Routes,
        endpoint: &Endpoint,
        stop: impl Future<Output = ()> + Clone + Send,
    ) -> Result<()> {
        let for_kubelet = self.kubelet.map(|kubelet| kubelet.serve(csi, stop.clone()));
        let socket = tonic::transport::Endpoint::try_from(format!("unix:{}", endpoint.path().display()))?;
        let jobs = self
            .controller
            .map(|(client, settings)| controller::run(client, socket.connect_lazy(), settings, self.fence, stop));
        let for_kubelet = async { Result::Ok(OptionFuture::from(for_kubelet).await.transpose()?) };
        tokio::try_join!(for_kubelet, async { Ok(OptionFuture::from(jobs).await.transpose()?) }).map(drop)
    }
}

fn wants_failover(settings: &Settings) -> bool {
    settings.kubernetes.failover.unwrap_or(settings.backend.features().fails_over_by_default)
}
