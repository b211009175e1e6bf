//! Turns a claim and its class into an order. Changes nothing.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};

use super::order::Order;
use super::source::{self, Source};
use crate::kubernetes::controller::{
    Ability, Context, Error, Result, capacity,
    class::Parameters,
    manifest,
    metadata::annotation,
    quantity,
    summary::claim::{SELECTED_NODE, class_of, is_unplaced_reader, volume_name},
    topology,
};
use crate::volume::{CLASS_PARAMETER, ORCHESTRATOR_PREFIX};

pub enum Plan {
    Make(Box<Order>),
    WaitForScheduler,
    LeaveToPopulator,
    /// The driver does not run on the node that the scheduler chose.
    Reschedule(String),
}

pub async fn plan(context: &Context, claim: &PersistentVolumeClaim) -> Result<Plan> {
    let spec = claim.spec.clone().unwrap_or_default();
    let class_name = class_of(claim).unwrap_or_default();
    let class = context.classes.named(class_name).filter(|class| class.provisioner == context.settings.driver);
    let class = class.ok_or_else(|| {
        Error::unusable(format!("{} has no StorageClass {class_name:?}; create it", context.settings.driver))
    })?;
    let selected = annotation(claim, SELECTED_NODE);
    if selected.is_none() && topology::waits_for_consumer(&class) && !is_stranded(context, claim, class_name).await? {
        return Ok(Plan::WaitForScheduler);
    }
    if source::is_for_populator(&spec) {
        return Ok(Plan::LeaveToPopulator);
    }
    if spec.selector.is_some() {
        return Err(Error::unusable("a claim with a selector can only bind an existing volume; remove the selector"));
    }
    if spec.volume_attributes_class_name.as_ref().is_some_and(|name| !name.is_empty()) {
        return Err(Error::unusable("VolumeAttributesClasses are not supported; remove volumeAttributesClassName"));
    }

    let parameters = Parameters::of(&class)?;
    let name = volume_name(&claim.uid().unwrap_or_default());
    let mut order = Order {
        claim: claim.object_ref(&()),
        volume: manifest::for_claim(&context.settings.driver, name.clone(), claim, &class, &parameters)?,
        parameters: parameters.for_driver,
        source: Source::of(context, claim).await?,
        requisite: Vec::new(),
        preferred: None,
        pinned_to: None,
    };
    let names =
        [("pvc/name", claim.name_any()), ("pvc/namespace", claim.namespace().unwrap_or_default()), ("pv/name", name)];
    order.parameters.extend(names.map(|(key, name)| (format!("{ORCHESTRATOR_PREFIX}{key}"), name)));
    if !context.driver.can(Ability::PublishUnpublishVolume) {
        order.parameters.insert(CLASS_PARAMETER.into(), class.name_any());
    }
    if context.driver.has_topology { place(context, order, &class, selected) } else { Ok(Plan::Make(order.into())) }
}

/// A read-only copy in a pool takes only the room of its data, while the scheduler looks for room for its whole size.
/// If no node has that, the copy is made without a choice of node, and the pod then follows it.
async fn is_stranded(context: &Context, claim: &PersistentVolumeClaim, class: &str) -> Result<bool> {
    let is_small = is_unplaced_reader(claim) && !context.driver.can(Ability::PublishUnpublishVolume);
    let is_small = is_small && !claim.spec.as_ref().is_some_and(source::is_for_populator);
    Ok(is_small && capacity::rules_out(context, class, quantity::requested(claim)?).await?)
}

/// A volume is made on the node that the scheduler chose, since the pod and its other claims may be tied to that node.
///
/// A backend that attaches disks may be unable to get a copy there, and the scheduler, asked again, could choose the same
/// wrong node for ever. So for such a copy its choice is only preferred, and the pod follows the volume.
fn place(context: &Context, mut order: Order, class: &StorageClass, selected: Option<&str>) -> Result<Plan> {
    if let Some(node) = selected {
        let Some(segment) = topology::of_node(context, node) else { return Ok(Plan::Reschedule(node.into())) };
        order.preferred = Some(segment);
    }
    order.requisite = topology::allowed_by(context, class).into_iter().collect();
    order.preferred.take_if(|segment| !order.requisite.contains(segment));
    if selected.is_some() && (order.source.is_none() || context.driver.is_node_local()) {
        order.requisite = order.preferred.iter().cloned().collect();
        order.pinned_to = selected.map(Into::into);
    }
    match selected {
        _ if !order.requisite.is_empty() => Ok(Plan::Make(order.into())),
        Some(node) => Ok(Plan::Reschedule(node.into())),
        None => Err(Error::unusable(format!(
            "{} runs on no node that StorageClass {} allows; check its node pods and allowedTopologies",
            context.settings.driver,
            class.name_any()
        ))),
    }
}
