//! Turns a claim and its class into an order. Changes nothing.

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::order::Order;
use super::source::{self, Source};
use crate::kubernetes::controller::{
    Context, Error, Result, capability,
    class::Parameters,
    metadata::annotation,
    quantity, reclaim,
    secrets::{RESERVED_PREFIX, Strings},
    summary::claim::{SELECTED_NODE, volume_name},
    summary::volume,
    topology,
};

const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const MODIFY_SECRET: [&str; 2] =
    ["volume.kubernetes.io/controller-modify-secret-name", "volume.kubernetes.io/controller-modify-secret-namespace"];

pub enum Plan {
    Make(Box<Order>),
    WaitForScheduler,
    LeaveToPopulator,
    /// The driver does not run on the node that the scheduler chose.
    Reschedule(String),
}

pub async fn plan(context: &Context, claim: &PersistentVolumeClaim) -> Result<Plan> {
    let spec = claim.spec.clone().unwrap_or_default();
    let class_name = annotation(claim, BETA_CLASS).or(spec.storage_class_name.as_deref()).unwrap_or_default();
    let class = context.classes.named(class_name).filter(|class| class.provisioner == context.settings.driver);
    let class = class.ok_or_else(|| {
        Error::unusable(format!("{} has no StorageClass {class_name:?}; create it", context.settings.driver))
    })?;
    let selected = annotation(claim, SELECTED_NODE);
    if selected.is_none() && topology::waits_for_consumer(&class) {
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
    let mut order = Order {
        claim: claim.object_ref(&()),
        volume: volume(context, claim, &class, &parameters)?,
        parameters: parameters.for_driver,
        source: Source::of(context, claim).await?,
        requisite: Vec::new(),
        preferred: None,
        pinned_to: None,
    };
    let names = [
        ("pvc/name", claim.name_any()),
        ("pvc/namespace", claim.namespace().unwrap_or_default()),
        ("pv/name", volume_name(&claim.uid().unwrap_or_default())),
    ];
    order.parameters.extend(names.map(|(key, name)| (format!("{RESERVED_PREFIX}{key}"), name)));
    if context.driver.has_topology { place(context, order, &class, selected) } else { Ok(Plan::Make(order.into())) }
}

/// A copy may only be possible where its source lies, and the scheduler knows nothing of that: asked again, it could
/// choose the same wrong node for ever. So for a copy its choice is only a preference. If the volume lands elsewhere,
/// the scheduler sees the bound volume's affinity, gives up its choice, and places the pod by the volume.
fn place(context: &Context, mut order: Order, class: &StorageClass, selected: Option<&str>) -> Result<Plan> {
    if let Some(node) = selected {
        let Some(segment) = topology::of_node(context, node) else { return Ok(Plan::Reschedule(node.into())) };
        order.preferred = Some(segment);
    }
    order.requisite = topology::allowed_by(context, class).into_iter().collect();
    order.preferred.take_if(|segment| !order.requisite.contains(segment));
    if order.source.is_none() && selected.is_some() {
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

fn volume(
    context: &Context,
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
    parameters: &Parameters,
) -> Result<PersistentVolume> {
    let (name, wanted) = (volume_name(&claim.uid().unwrap_or_default()), claim.spec.clone().unwrap_or_default());
    let secret = |usage| parameters.secret(usage, &name, claim);

    let mut annotations = Strings::from([(volume::PROVISIONED_BY.into(), context.settings.driver.clone())]);
    let deletion = secret("provisioner")?.unwrap_or_default();
    let modification = secret("controller-modify")?.map(|reference| (MODIFY_SECRET, reference));
    for (keys, reference) in modification.into_iter().chain([(reclaim::DELETION_SECRET, deletion)]) {
        let values = [reference.name, reference.namespace].map(Option::unwrap_or_default);
        annotations.extend(keys.map(String::from).into_iter().zip(values));
    }

    let source = CSIPersistentVolumeSource {
        driver: context.settings.driver.clone(),
        fs_type: parameters.fs_type.clone().filter(|_| !capability::is_block(wanted.volume_mode.as_deref())),
        controller_publish_secret_ref: secret("controller-publish")?,
        controller_expand_secret_ref: secret("controller-expand")?,
        node_stage_secret_ref: secret("node-stage")?,
        node_publish_secret_ref: secret("node-publish")?,
        node_expand_secret_ref: secret("node-expand")?,
        ..Default::default()
    };
    let policy = class.reclaim_policy.as_deref().unwrap_or(volume::DELETE);
    let spec = PersistentVolumeSpec {
        access_modes: wanted.access_modes,
        capacity: Some([(quantity::STORAGE.into(), quantity::quantity(quantity::requested(claim)?))].into()),
        claim_ref: Some(claim.object_ref(&())),
        csi: Some(source),
        mount_options: class.mount_options.clone(),
        persistent_volume_reclaim_policy: Some(policy.into()),
        storage_class_name: Some(class.name_any()),
        volume_mode: wanted.volume_mode,
        ..Default::default()
    };
    let finalizers = (policy == volume::DELETE).then(|| vec![volume::FINALIZER.into()]);
    let metadata = ObjectMeta { name: Some(name), annotations: Some(annotations), finalizers, ..Default::default() };
    Ok(PersistentVolume { metadata, spec: Some(spec), status: None })
}
