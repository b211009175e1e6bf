//! Tells the kubelet's plugin watcher where the CSI socket is, and hears whether it was accepted.

use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

mod proto {
    tonic::include_proto!("pluginregistration");
}

use proto::registration_server::{Registration, RegistrationServer};
use proto::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};

/// Why the kubelet is not using the driver.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("the kubelet has not registered the driver yet")]
    NotYet,
    #[error("the kubelet has not registered the driver again yet")]
    NotAgain,
    #[error("the kubelet refused the driver: {0}")]
    Refused(String),
}

/// `endpoint` is the CSI socket's path as the kubelet sees it.
pub fn routes(driver: &str, endpoint: String, obstacle: watch::Sender<Option<Obstacle>>) -> Routes {
    let info = PluginInfo {
        r#type: "CSIPlugin".into(),
        name: driver.into(),
        endpoint,
        supported_versions: vec!["1.0.0".into()],
    };
    Routes::new(RegistrationServer::new(Service { info, obstacle }))
}

struct Service {
    info: PluginInfo,
    obstacle: watch::Sender<Option<Obstacle>>,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!(endpoint = self.info.endpoint, "registered with the kubelet");
        } else {
            tracing::error!(error, "the kubelet refused to register the driver");
        }
        self.obstacle.send_replace((!plugin_registered).then_some(Obstacle::Refused(error)));
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
