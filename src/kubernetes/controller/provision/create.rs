//! Sends an order to the driver, and judges what the answer proves.

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use tonic::{Code, Status};

use super::order::Order;
use super::source::Source;
use crate::csi::proto::{
    CapacityRange, CreateVolumeRequest, CreateVolumeResponse, DeleteVolumeRequest, Topology, TopologyRequirement,
};
use crate::kubernetes::controller::copies::Copying;
use crate::kubernetes::controller::topology::{self, Segment};
use crate::kubernetes::controller::{Context, Error, Key, Result, Strings, capability, manifest, quantity, status};
use crate::pool::EntryKind;

/// An answer that settles an order. After an error instead, the volume may or may not exist.
pub enum Outcome {
    Made(Box<PersistentVolume>),
    Refused(Error),
    /// Refused, but another node might do.
    NotThere(Error),
    /// The claim went before its copy was finished.
    Abandoned,
}

/// `is_repeat` says that an earlier call may have made the volume.
pub async fn create(context: &Context, order: &Order, secrets: Strings, is_repeat: bool) -> Result<Outcome> {
    let spec = order.volume.spec.clone().unwrap_or_default();
    let size = quantity::storage(spec.capacity.as_ref())?.unwrap_or_default();
    // A place whose nodes have been deleted is not waited for.
    let mut places: Vec<_> = order.requisite.iter().collect();
    places.retain(|segment| topology::has_nodes(context, segment));
    let has_no_nodes = places.is_empty() && !order.requisite.is_empty();
    if has_no_nodes {
        places.extend(&order.requisite);
    }
    let to_csi = |segment: &Segment| Topology { segments: segment.clone() };
    let request = CreateVolumeRequest {
        name: order.volume.name_any(),
        capacity_range: Some(CapacityRange { required_bytes: size, limit_bytes: 0 }),
        volume_capabilities: capability::each(&context.driver, &spec)?,
        parameters: order.parameters.clone(),
        secrets: secrets.clone(),
        volume_content_source: order.source.as_ref().map(Source::to_csi),
        accessibility_requirements: (!places.is_empty()).then(|| TopologyRequirement {
            requisite: places.iter().copied().map(to_csi).collect(),
            preferred: order.preferred.iter().filter(|segment| places.contains(segment)).map(to_csi).collect(),
        }),
        ..Default::default()
    };

    let has_source_moved = || order.source.as_ref().is_some_and(|source| source.has_moved(context));
    let made = match send(context, order, request).await {
        Ok(Some(response)) => response.volume.ok_or_else(|| Status::internal("the driver gave no volume"))?,
        Ok(None) => return Ok(Outcome::Abandoned),
        Err(error) if has_no_nodes && !error.is_still_copying() => return Ok(Outcome::NotThere(error)),
        // The old id is refused for good, so the claim needs a new order.
        Err(error) if status::refusal(&error) == Some(Code::FailedPrecondition) && has_source_moved() => {
            return Ok(Outcome::Refused(error));
        }
        Err(Error::Driver(status)) => return judge(status, is_repeat, order.pinned_to.is_some()),
        Err(error) => return Err(error),
    };
    let flaw = match made.capacity_bytes {
        bytes if bytes != 0 && bytes < size => "is smaller than requested",
        _ if order.source.is_some() && made.content_source.is_none() => "is no copy of the source",
        _ => return Ok(Outcome::Made(manifest::describe(order.volume.clone(), made).into())),
    };
    context.driver.controller().delete_volume(DeleteVolumeRequest { volume_id: made.volume_id, secrets }).await?;
    Ok(Outcome::Refused(Error::unusable(format!("the driver made a volume that {flaw}; report this as a bug"))))
}

/// Gives `None` for a copy that was abandoned.
async fn send(context: &Context, order: &Order, request: CreateVolumeRequest) -> Result<Option<CreateVolumeResponse>> {
    let (mut controller, name, about) = (context.driver.controller(), &order.volume.name_any(), &order.claim);
    let call = controller.create_volume(request);
    if order.source.is_none() {
        return Ok(Some(call.await?.into_inner()));
    }
    let key = Key::new(about.namespace.as_deref().unwrap_or_default(), about.name.as_deref().unwrap_or_default());
    let is_wanted = &|| {
        let claim = context.claims.get(&key).filter(|claim| about.uid.as_ref() == Some(&claim.uid));
        claim.is_some_and(|claim| (claim.request.is_some() || claim.unplaced_reader_of.is_some()) && !claim.is_deleted)
    };
    Copying { context, kind: EntryKind::Volumes, name, about, is_wanted }.follow(call).await
}

fn judge(status: Status, is_repeat: bool, is_pinned: bool) -> Result<Outcome> {
    match status.code() {
        _ if !status::settles(&status, is_repeat) => Err(status.into()),
        Code::ResourceExhausted => Ok(Outcome::NotThere(status.into())),
        // Such as a node whose pool is not mounted.
        Code::FailedPrecondition if is_pinned => Ok(Outcome::NotThere(status.into())),
        _ => Ok(Outcome::Refused(status.into())),
    }
}
