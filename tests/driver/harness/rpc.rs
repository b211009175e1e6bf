//! Ties each CSI request to its method, and holds what tests do with replies.

use std::fmt::Debug;
use std::sync::LazyLock;

use stowage::proto::controller_client::ControllerClient;
use stowage::proto::identity_client::IdentityClient;
use stowage::proto::node_client::NodeClient;
use stowage::proto::*;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tonic::transport::Channel;
use tonic::{Code, Status};

pub type Reply<T> = Result<T, Status>;

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a tokio runtime"));

/// Runs async code on the runtime that the clients use.
pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(future)
}

/// A request that knows its method.
pub trait Rpc: Clone + Send + 'static {
    type Response: Send + 'static;

    fn send(self, channel: Channel) -> impl Future<Output = Reply<Self::Response>> + Send;
}

macro_rules! methods {
    ($client:ident { $($method:ident($request:ty) -> $response:ty;)* }) => {$(
        impl Rpc for $request {
            type Response = $response;

            async fn send(self, channel: Channel) -> Reply<$response> {
                Ok($client::new(channel).$method(self).await?.into_inner())
            }
        }
    )*};
}

methods!(IdentityClient {
    get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse;
    get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
    probe(ProbeRequest) -> ProbeResponse;
});

methods!(ControllerClient {
    controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
    create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
    delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
    controller_publish_volume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
    controller_unpublish_volume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse;
    controller_get_volume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse;
    controller_get_volume_health(ControllerGetVolumeHealthRequest) -> ControllerGetVolumeHealthResponse;
    controller_list_volume_health(ControllerListVolumeHealthRequest) -> ControllerListVolumeHealthResponse;
    list_volumes(ListVolumesRequest) -> ListVolumesResponse;
    validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    get_capacity(GetCapacityRequest) -> GetCapacityResponse;
    controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
    delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
    get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse;
    list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
});

methods!(NodeClient {
    node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
    node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
    node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
    node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
    node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
    node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
    node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
    node_get_volume_health(NodeGetVolumeHealthRequest) -> NodeGetVolumeHealthResponse;
});

/// A call in flight.
#[derive(Debug)]
pub struct Pending<T>(pub(super) JoinHandle<Reply<T>>);

impl<T> Pending<T> {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    pub fn wait(self) -> Reply<T> {
        block_on(self.0).map_err(|error| Status::from_error(error.into()))?
    }

    /// Cancels the call, as a caller does when its deadline passes.
    pub fn hang_up(self) {
        self.0.abort();
        let _ = block_on(self.0);
    }
}

pub trait AssertFails {
    /// Panics unless the call failed with `code` and a message that contains `fragment`.
    fn assert_fails(self, code: Code, fragment: &str) -> Status;
}

impl<T: Debug> AssertFails for Reply<T> {
    #[track_caller]
    fn assert_fails(self, code: Code, fragment: &str) -> Status {
        match self {
            Err(status) if status.code() == code && status.message().contains(fragment) => status,
            other => panic!("expected {code:?} mentioning {fragment:?}, got {other:?}"),
        }
    }
}
