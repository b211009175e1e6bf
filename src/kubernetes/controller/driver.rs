//! The CSI driver as the jobs see it: what it can do, and calls that have a deadline.

use std::time::Duration;

use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::{Error, Result};
use crate::admin::protocol::{self, Release};
use crate::csi::admin::{AdminClient, Json};
use crate::csi::proto::controller_client::ControllerClient;
pub use crate::csi::proto::controller_service_capability::rpc::Type as Ability;
use crate::csi::proto::identity_client::IdentityClient;
use crate::csi::proto::plugin_capability::{self, service};
use crate::csi::proto::{
    ControllerGetCapabilitiesRequest, GetPluginCapabilitiesRequest, ListSnapshotsRequest, ListVolumesRequest,
    controller_service_capability,
};
use crate::pool::EntryKind;
use crate::volume::{Absence, NodeId};

/// A copy that takes longer goes on in the driver, and the next call joins it.
const DEADLINE: Duration = Duration::from_secs(120);
const STARTUP_POLL: Duration = Duration::from_millis(500);
/// A list of 100,000 volumes fits.
const MAX_LIST_BYTES: usize = 128 << 20;

type WithDeadline = InterceptedService<Channel, fn(Request<()>) -> std::result::Result<Request<()>, Status>>;

#[derive(Clone)]
pub struct Driver {
    channel: WithDeadline,
    abilities: Vec<Ability>,
    pub has_topology: bool,
}

impl Driver {
    /// Waits for the driver to answer.
    pub async fn connect(channel: Channel) -> Result<Self> {
        let channel = WithDeadline::new(channel, |mut request| {
            request.set_timeout(DEADLINE);
            Ok(request)
        });
        let plugin = loop {
            match IdentityClient::new(channel.clone()).get_plugin_capabilities(GetPluginCapabilitiesRequest {}).await {
                Err(status) if status.code() == Code::Unavailable => {
                    tracing::info!(cause = status.message(), "waiting for the driver");
                    tokio::time::sleep(STARTUP_POLL).await;
                }
                answer => break answer?.into_inner().capabilities,
            }
        };
        let mut controller = ControllerClient::new(channel.clone());
        let offered = controller.controller_get_capabilities(ControllerGetCapabilitiesRequest {}).await?.into_inner();
        let abilities = offered.capabilities.into_iter().filter_map(|capability| capability.r#type);
        let r#type = service::Type::VolumeAccessibilityConstraints.into();
        let topology = plugin_capability::Type::Service(plugin_capability::Service { r#type });
        Ok(Self {
            channel,
            abilities: abilities.map(|controller_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect(),
            has_topology: plugin.iter().any(|capability| capability.r#type == Some(topology)),
        })
    }

    pub fn controller(&self) -> ControllerClient<WithDeadline> {
        ControllerClient::new(self.channel.clone())
    }

    /// For what CSI has no call for. It goes to the service behind stowage's own commands.
    pub async fn ask<R: protocol::Request>(&self, request: R) -> Result<R::Reply> {
        let text = serde_json::json!(request.into()).to_string().into();
        let mut admin = AdminClient::new(self.channel.clone()).max_decoding_message_size(MAX_LIST_BYTES);
        let answer = admin.ask(Json { text }).await?.into_inner();
        serde_json::from_slice(&answer.text)
            .map_err(|cause| Error::unusable(format!("the driver's answer is garbled ({cause}); report this as a bug")))
    }

    pub async fn release_node(&self, node: NodeId, absence: Absence) -> Result<()> {
        self.ask(Release { node, absence }).await.map(drop)
    }

    /// The ids of all volumes or of all snapshots. It fails while a node is down.
    pub async fn ids(&self, kind: EntryKind) -> Result<Vec<String>> {
        let mut controller = self.controller().max_decoding_message_size(MAX_LIST_BYTES);
        Ok(match kind {
            EntryKind::Volumes => {
                let entries = controller.list_volumes(ListVolumesRequest::default()).await?.into_inner().entries;
                entries.into_iter().filter_map(|entry| Some(entry.volume?.volume_id)).collect()
            }
            EntryKind::Snapshots => {
                let entries = controller.list_snapshots(ListSnapshotsRequest::default()).await?.into_inner().entries;
                entries.into_iter().filter_map(|entry| Some(entry.snapshot?.snapshot_id)).collect()
            }
        })
    }

    pub fn is_node_local(&self) -> bool {
        self.has_topology && !self.can(Ability::PublishUnpublishVolume)
    }

    pub fn can(&self, ability: Ability) -> bool {
        self.abilities.contains(&ability)
    }
}
