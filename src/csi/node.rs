//! The Node service.

use std::path::PathBuf;
use std::sync::Arc;

use tonic::Request;

use super::call::{Answer, Call};
use super::proto::node_service_capability::{Rpc, Type, rpc};
use super::proto::*;
use super::transport::Connection;
use super::{health, request};
use crate::nfs::Agent;
use crate::node::{MountPoint, Mounting, Node, Publish};
use crate::nomad::MountGuard;
use crate::volume::{Error, Result, VolumeId};

const CAPABILITIES: [rpc::Type; 5] = [
    rpc::Type::GetVolumeStats,
    rpc::Type::VolumeCondition,
    rpc::Type::GetVolumeHealth,
    rpc::Type::ExpandVolume,
    rpc::Type::SingleNodeMultiWriter,
];

pub struct Service {
    pub node: Arc<Node>,
    pub agent: Arc<Agent>,
    pub guard: MountGuard,
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Answer<NodeGetCapabilitiesResponse> {
        let staging = self.guard.stages().then_some(rpc::Type::StageUnstageVolume);
        let group = self.node.features.applies_mount_group.then_some(rpc::Type::VolumeMountGroup);
        let offer = |kind: rpc::Type| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })) };
        let response = NodeGetCapabilitiesResponse {
            capabilities: staging.into_iter().chain(CAPABILITIES).chain(group).map(offer).collect(),
        };
        Call::new("NodeGetCapabilities").run(async { Ok(response) }).await
    }

    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Answer<NodeGetInfoResponse> {
        let work = async {
            let accessible_topology = self.node.topology().await?.map(Topology::from);
            let max_volumes_per_node = self.node.features.max_volumes_per_node.unwrap_or(0).into();
            Ok(NodeGetInfoResponse { node_id: self.node.id.to_string(), max_volumes_per_node, accessible_topology })
        };
        Call::new("NodeGetInfo").run(work).await
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Answer<NodeStageVolumeResponse> {
        let NodeStageVolumeRequest {
            volume_id,
            staging_target_path,
            volume_capability,
            volume_context,
            publish_context,
            secrets,
        } = request.into_inner();
        let context = request::node_context(volume_context, publish_context, secrets);
        let work = async {
            let (id, capability) = (volume_id.parse()?, request::capability(volume_capability)?);
            let staging = self.node.mount_point("staging_target_path", &staging_target_path)?;
            self.guard.stage(Mounting { id, capability, context }, staging).await.map(|()| NodeStageVolumeResponse {})
        };
        Call::on("NodeStageVolume", &volume_id).run(work).await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Answer<NodeUnstageVolumeResponse> {
        let NodeUnstageVolumeRequest { volume_id, staging_target_path } = request.into_inner();
        let work = async {
            let (id, staging) =
                (volume_id.parse()?, self.node.mount_point("staging_target_path", &staging_target_path)?);
            self.agent.unstage(id, staging).await.map(|()| NodeUnstageVolumeResponse {})
        };
        Call::on("NodeUnstageVolume", &volume_id).run(work).await
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Answer<NodePublishVolumeResponse> {
        let call = Call::on("NodePublishVolume", &request.get_ref().volume_id);
        call.run(async {
            let staging = PathBuf::from(&request.get_ref().staging_target_path);
            self.guard.publish(publish(&self.node, request)?, &staging).await.map(|()| NodePublishVolumeResponse {})
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Answer<NodeUnpublishVolumeResponse> {
        let NodeUnpublishVolumeRequest { volume_id, target_path } = request.into_inner();
        let work = async {
            let (id, target) = (volume_id.parse()?, self.node.mount_point("target_path", &target_path)?);
            self.agent.unpublish(id, target).await.map(|()| NodeUnpublishVolumeResponse {})
        };
        Call::on("NodeUnpublishVolume", &volume_id).run(work).await
    }

    async fn node_expand_volume(&self, request: Request<NodeExpandVolumeRequest>) -> Answer<NodeExpandVolumeResponse> {
        let NodeExpandVolumeRequest { volume_id, volume_path, capacity_range, volume_capability, secrets, .. } =
            request.into_inner();
        let work = async {
            let (id, path) = mounted_volume(&self.node, &volume_id, &volume_path)?;
            let capability = request::optional_capability(volume_capability)?;
            let context = request::node_context([].into(), [].into(), secrets);
            let size = self.agent.expand(id, path, request::size_range(capacity_range)?, capability, context).await?;
            Ok(NodeExpandVolumeResponse { capacity_bytes: size.into() })
        };
        Call::on("NodeExpandVolume", &volume_id).run(work).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Answer<NodeGetVolumeStatsResponse> {
        let NodeGetVolumeStatsRequest { volume_id, volume_path, .. } = request.into_inner();
        let work = async {
            let (id, path) = mounted_volume(&self.node, &volume_id, &volume_path)?;
            Ok(self.agent.stats(id, path).await?.into())
        };
        Call::on("NodeGetVolumeStats", &volume_id).run(work).await
    }

    async fn node_get_volume_health(
        &self,
        request: Request<NodeGetVolumeHealthRequest>,
    ) -> Answer<NodeGetVolumeHealthResponse> {
        let NodeGetVolumeHealthRequest { volume_id, volume_publish_path, staging_target_path } = request.into_inner();
        let work = async {
            let id: VolumeId = volume_id.parse()?;
            let paths = [("volume_publish_path", &volume_publish_path), ("staging_target_path", &staging_target_path)];
            let given = paths.into_iter().filter(|(_, path)| !path.is_empty());
            let points = given.map(|(field, path)| self.node.mount_point(field, path)).collect::<Result<_>>()?;
            let stats = self.agent.health(id.clone(), points).await?;
            let volume_health = Some(health::report(&id, stats.condition, stats.is_inaccessible));
            Ok(NodeGetVolumeHealthResponse { volume_health })
        };
        Call::on("NodeGetVolumeHealth", &volume_id).run(work).await
    }
}

fn publish(node: &Node, request: Request<NodePublishVolumeRequest>) -> Result<Publish> {
    let caller = request.extensions().get::<Connection>().and_then(|connection| connection.pid);
    let request = request.into_inner();
    let group = request::mount_group(request.volume_capability.as_ref())?;
    let (id, capability) = (request.volume_id.parse()?, request::capability(request.volume_capability)?);
    let target = node.mount_point("target_path", &request.target_path)?;
    let staging =
        (!node.features.attaches).then(|| staging_for(node, &target, &request.staging_target_path)).transpose()?;
    let context = request::node_context(request.volume_context, request.publish_context, request.secrets);
    let mounting = Mounting { id, capability, context };
    Ok(Publish { mounting, staging, target, read_only: request.readonly, group, caller })
}

fn staging_for(node: &Node, target: &MountPoint, path: &str) -> Result<MountPoint> {
    if path.is_empty() {
        return Err(Error::NoStagingPath);
    }
    let staging = node.mount_point("staging_target_path", path)?;
    if target.path().starts_with(staging.path()) || staging.path().starts_with(target.path()) {
        let problem = "overlaps staging_target_path; give each a place of its own".into();
        return Err(Error::BadField { field: "target_path", problem });
    }
    Ok(staging)
}

/// A path that could not be a mount point is simply one that the volume is not at.
fn mounted_volume(node: &Node, id: &str, path: &str) -> Result<(VolumeId, MountPoint)> {
    let id = id.parse()?;
    match node.mount_point("volume_path", path) {
        Err(Error::BadField { .. }) => Err(Error::NotMountedAt { id, path: path.into() }),
        other => Ok((id, other?)),
    }
}
