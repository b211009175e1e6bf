//! The Controller service.

use std::sync::Arc;

use tonic::Request;

use super::call::{Answer, Call};
use super::deadline::Deadline;
use super::health;
use super::proto::controller_service_capability::{Rpc, Type, rpc};
use super::proto::*;
use super::request::{self, given};
use crate::nfs::Broker;
use crate::node::Node;
use crate::nomad::ControllerGuard;
use crate::volume::{
    self, Capability, Context, ControllerBackend, Error, Features, HeldDisks, Holder, JobKind, Listing, MANY_NODES,
    NodeId, Release, Requirements, SnapshotSpec, VolumeId, VolumeSpec,
};

/// The gRPC metadata by which `stowage volume mount` tells its attach and its detach from an orchestrator's.
pub const BY_HAND: &str = "stowage-by-hand";

/// GetSnapshot is served but not advertised: its capability is alpha, and clients that do not know it refuse it.
fn capabilities(
    Features { attaches, copies, reports_capacity, .. }: Features,
    backs_up: bool,
) -> impl Iterator<Item = rpc::Type> {
    let all = [
        (rpc::Type::CreateDeleteVolume, true),
        (rpc::Type::GetVolume, true),
        (rpc::Type::ListVolumes, true),
        (rpc::Type::VolumeCondition, true),
        (rpc::Type::GetVolumeHealth, true),
        (rpc::Type::ListVolumeHealth, true),
        (rpc::Type::ExpandVolume, true),
        (rpc::Type::SingleNodeMultiWriter, true),
        (rpc::Type::GetCapacity, reports_capacity),
        (rpc::Type::PublishUnpublishVolume, attaches),
        (rpc::Type::CloneVolume, copies),
        (rpc::Type::CreateDeleteSnapshot, copies || backs_up),
        (rpc::Type::ListSnapshots, copies || backs_up),
    ];
    all.into_iter().filter_map(|(capability, is_offered)| is_offered.then_some(capability))
}

pub struct Service {
    pub backend: Arc<dyn ControllerBackend>,
    pub features: Features,
    /// A backup can stand in for a snapshot.
    pub backs_up: bool,
    /// Set if this process also serves the Node service.
    pub node: Option<Arc<Node>>,
    pub nomad: Option<ControllerGuard>,
    pub broker: Option<Arc<Broker>>,
}

impl Service {
    /// `None` unless the request is Nomad's.
    fn guard_for<T>(&self, request: &Request<T>) -> Option<&ControllerGuard> {
        let agent = request.metadata().get("user-agent");
        let is_command = agent.is_some_and(|agent| agent.as_bytes().starts_with(super::COMMAND_AGENT.as_bytes()));
        self.nomad.as_ref().filter(|_| !is_command)
    }

    async fn check_capability(&self, id: &VolumeId, capability: Option<VolumeCapability>) -> volume::Result<()> {
        let Some(capability) = request::optional_capability(capability)? else { return Ok(()) };
        let requirements = Requirements { capabilities: vec![capability], parameters: Default::default() };
        self.backend.validate(id.clone(), requirements).await?.map_or(Ok(()), |reason| Err(Error::Unsupported(reason)))
    }

    /// `None` for an orchestrator's request.
    fn by_hand<T>(&self, request: &Request<T>) -> Option<&dyn HeldDisks> {
        self.backend.held_disks().filter(|_| request.metadata().contains_key(BY_HAND))
    }

    /// Warns any transfer on that node both before and after attaching, since one may start in between.
    async fn attach(
        &self,
        id: VolumeId,
        to: NodeId,
        capability: Capability,
        by_hand: Option<&dyn HeldDisks>,
    ) -> volume::Result<Context> {
        // The node asks for a server when it mounts.
        if self.features.attaches && self.broker.as_ref().is_some_and(|broker| broker.serves(&capability)) {
            return self.backend.get(id).await.map(|_| [(MANY_NODES.into(), "true".into())].into());
        }
        let announce = || self.node.iter().filter(|node| node.id == to).for_each(|node| node.announce_demand(&id));
        announce();
        let attach = || match by_hand {
            Some(disks) => disks.attach_for(Holder::Mount, id.clone(), to.clone(), capability.clone()),
            None => self.backend.attach(id.clone(), to.clone(), capability.clone()),
        };
        self.past_exports(&id, attach).await.inspect(|_| announce())
    }

    async fn past_exports<T, F: Future<Output = volume::Result<T>>>(
        &self,
        id: &VolumeId,
        call: impl Fn() -> F,
    ) -> volume::Result<T> {
        match &self.broker {
            Some(broker) => broker.past_exports(id, call).await,
            None => call().await,
        }
    }

    /// A filter that matches nothing gives an empty list, not an error.
    async fn snapshots(&self, request: ListSnapshotsRequest) -> volume::Result<Listing<volume::Snapshot>> {
        let page = request::page(request.max_entries, &request.starting_token)?;
        let source = given(&request.source_volume_id).map(str::parse).transpose()?;
        let Some(id) = given(&request.snapshot_id) else { return self.backend.list_snapshots(source, page).await };
        match self.backend.get_snapshot(id.parse()?).await {
            Ok(found) if source.is_none_or(|source| source == found.source) => {
                Ok(Listing { items: vec![found], next: None })
            }
            Err(error) if error.kind() != volume::ErrorKind::NotFound => Err(error),
            _ => Ok(Listing::default()),
        }
    }
}

#[tonic::async_trait]
impl controller_server::Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Answer<ControllerGetCapabilitiesResponse> {
        let offer =
            |kind: rpc::Type| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })) };
        let response = ControllerGetCapabilitiesResponse {
            capabilities: capabilities(self.features, self.backs_up).map(offer).collect(),
        };
        Call::new("ControllerGetCapabilities").run(async { Ok(response) }).await
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Answer<CreateVolumeResponse> {
        let call = Call::on("CreateVolume", &request.get_ref().name);
        call.run(async {
            let (guard, deadline) = (self.guard_for(&request), Deadline::of(&request));
            let spec = VolumeSpec::try_from(request.into_inner())?;
            self.broker.iter().try_for_each(|broker| broker.check(&spec.requirements.capabilities))?;
            let create = deadline.limit(&*self.backend, JobKind::Volume, &spec.name, self.backend.create(spec.clone()));
            let volume = match guard {
                Some(guard) => guard.create(&spec, create).await?,
                None => create.await?,
            };
            Ok(CreateVolumeResponse { volume: Some(volume.into()) })
        })
        .await
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Answer<DeleteVolumeResponse> {
        let (guard, id) = (self.guard_for(&request), request.into_inner().volume_id);
        let work = async {
            let id: &VolumeId = &id.parse()?;
            let delete = || async {
                match guard {
                    Some(guard) => guard.delete(id.clone()).await,
                    None => self.backend.delete(id.clone()).await,
                }
            };
            self.past_exports(id, delete).await.map(|()| DeleteVolumeResponse {})
        };
        Call::on("DeleteVolume", &id).run(work).await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Answer<ControllerPublishVolumeResponse> {
        let by_hand = self.by_hand(&request);
        let ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, .. } = request.into_inner();
        let work = async {
            let (id, node, capability) =
                (volume_id.parse()?, node_id.parse()?, request::capability(volume_capability)?);
            Ok(ControllerPublishVolumeResponse { publish_context: self.attach(id, node, capability, by_hand).await? })
        };
        Call::on("ControllerPublishVolume", &volume_id).run(work).await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Answer<ControllerUnpublishVolumeResponse> {
        let guard = self.guard_for(&request);
        let by_hand = self.by_hand(&request);
        let ControllerUnpublishVolumeRequest { volume_id, node_id, .. } = request.into_inner();
        let work = async {
            let (id, node) = (volume_id.parse()?, given(&node_id).map(str::parse).transpose()?);
            let outcome = match (guard, by_hand, node.clone()) {
                (_, Some(disks), Some(node)) => disks.release(Holder::Mount, id, node, Release::Detach).await.map(drop),
                (Some(guard), _, node) => guard.detach(id, node).await,
                (None, _, node) => self.backend.detach(id, node).await,
            };
            match (outcome, &self.broker) {
                (Err(Error::Exported { id, .. }), Some(broker)) => broker.unpublish(&id, node).await?,
                (outcome, _) => outcome?,
            }
            Ok(ControllerUnpublishVolumeResponse {})
        };
        Call::on("ControllerUnpublishVolume", &volume_id).run(work).await
    }

    async fn controller_get_volume(
        &self,
        request: Request<ControllerGetVolumeRequest>,
    ) -> Answer<ControllerGetVolumeResponse> {
        let id = request.into_inner().volume_id;
        let work = async {
            let volume = self.backend.get(id.parse()?).await?;
            Ok(ControllerGetVolumeResponse { status: Some((&volume).into()), volume: Some(volume.into()) })
        };
        Call::on("ControllerGetVolume", &id).run(work).await
    }

    async fn controller_get_volume_health(
        &self,
        request: Request<ControllerGetVolumeHealthRequest>,
    ) -> Answer<ControllerGetVolumeHealthResponse> {
        let id = request.into_inner().volume_id;
        let work = async {
            let id: VolumeId = id.parse()?;
            let condition = self.backend.get(id.clone()).await?.condition;
            Ok(ControllerGetVolumeHealthResponse { volume_health: Some(health::report(&id, condition, false)) })
        };
        Call::on("ControllerGetVolumeHealth", &id).run(work).await
    }

    /// Healthy volumes are left out, so a page that is not the last may be short or empty.
    async fn controller_list_volume_health(
        &self,
        request: Request<ControllerListVolumeHealthRequest>,
    ) -> Answer<ControllerListVolumeHealthResponse> {
        let ControllerListVolumeHealthRequest { max_entries, starting_token } = request.into_inner();
        let work = async {
            let Listing { items, next } = self.backend.list(request::page(max_entries, &starting_token)?).await?;
            let reports = items.into_iter().map(|volume| health::report(&volume.id, volume.condition, false));
            let entries = reports.filter(|report| !report.health_statuses.is_empty()).collect();
            Ok(ControllerListVolumeHealthResponse { entries, next_token: next.unwrap_or_default() })
        };
        Call::new("ControllerListVolumeHealth").run(work).await
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Answer<ListVolumesResponse> {
        let ListVolumesRequest { max_entries, starting_token } = request.into_inner();
        let work = async {
            let Listing { items, next } = self.backend.list(request::page(max_entries, &starting_token)?).await?;
            let entry = |volume| list_volumes_response::Entry {
                status: Some(VolumeStatus::from(&volume)),
                volume: Some(volume::Volume::into(volume)),
            };
            let entries = items.into_iter().map(entry).collect();
            Ok(ListVolumesResponse { entries, next_token: next.unwrap_or_default() })
        };
        Call::new("ListVolumes").run(work).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Answer<ValidateVolumeCapabilitiesResponse> {
        let ValidateVolumeCapabilitiesRequest { volume_id, volume_context, volume_capabilities, parameters, .. } =
            request.into_inner();
        let work = async {
            let (id, requirements) =
                (volume_id.parse()?, request::requirements(volume_capabilities.clone(), parameters.clone())?);
            let problem = self.backend.validate(id, requirements).await?;
            let all =
                validate_volume_capabilities_response::Confirmed { volume_context, volume_capabilities, parameters };
            let confirmed = problem.is_none().then_some(all);
            Ok(ValidateVolumeCapabilitiesResponse { confirmed, message: problem.unwrap_or_default() })
        };
        Call::on("ValidateVolumeCapabilities", &volume_id).run(work).await
    }

    async fn get_capacity(&self, request: Request<GetCapacityRequest>) -> Answer<GetCapacityResponse> {
        let GetCapacityRequest { volume_capabilities, parameters, accessible_topology } = request.into_inner();
        let work = async {
            let requirements = request::capacity_requirements(volume_capabilities, parameters)?;
            let capacity = self.backend.capacity(requirements, accessible_topology.and_then(request::place)).await?;
            let maximum_volume_size = Some(capacity.largest_volume.into());
            Ok(GetCapacityResponse { available_capacity: capacity.available.into(), maximum_volume_size })
        };
        Call::new("GetCapacity").run(work).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Answer<ControllerExpandVolumeResponse> {
        let ControllerExpandVolumeRequest { volume_id, capacity_range, volume_capability, .. } = request.into_inner();
        let work = async {
            let (id, range) = (volume_id.parse()?, capacity_range.ok_or(Error::Missing("capacity_range"))?);
            self.check_capability(&id, volume_capability).await?;
            let grown = self.backend.expand(id, request::size_range(Some(range))?).await?;
            let node_expansion_required = grown.continues_on_node;
            Ok(ControllerExpandVolumeResponse { capacity_bytes: grown.size.into(), node_expansion_required })
        };
        Call::on("ControllerExpandVolume", &volume_id).run(work).await
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Answer<CreateSnapshotResponse> {
        let call = Call::on("CreateSnapshot", &request.get_ref().name);
        call.run(async {
            let (deadline, spec) = (Deadline::of(&request), SnapshotSpec::try_from(request.into_inner())?);
            let create = self.backend.create_snapshot(spec.clone());
            let snapshot = deadline.limit(&*self.backend, JobKind::Snapshot, &spec.name, create).await?;
            Ok(CreateSnapshotResponse { snapshot: Some(snapshot.into()) })
        })
        .await
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Answer<DeleteSnapshotResponse> {
        let id = request.into_inner().snapshot_id;
        let work = async { self.backend.delete_snapshot(id.parse()?).await.map(|()| DeleteSnapshotResponse {}) };
        Call::on("DeleteSnapshot", &id).run(work).await
    }

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Answer<GetSnapshotResponse> {
        let id = request.into_inner().snapshot_id;
        let work =
            async { Ok(GetSnapshotResponse { snapshot: Some(self.backend.get_snapshot(id.parse()?).await?.into()) }) };
        Call::on("GetSnapshot", &id).run(work).await
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Answer<ListSnapshotsResponse> {
        let work = async {
            let Listing { items, next } = self.snapshots(request.into_inner()).await?;
            let entries = items.into_iter().map(|one| list_snapshots_response::Entry { snapshot: Some(one.into()) });
            Ok(ListSnapshotsResponse { entries: entries.collect(), next_token: next.unwrap_or_default() })
        };
        Call::new("ListSnapshots").run(work).await
    }
}
