//! Writes the PersistentVolume for a claim and a volume. Changes nothing.

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume,
    PersistentVolumeClaim, PersistentVolumeSpec, VolumeNodeAffinity,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::class::Parameters;
use super::summary::volume;
use super::{Result, Strings, capability, quantity, reclaim};
use crate::csi::proto::{Topology, Volume};

/// Marks a PersistentVolume that was made before its claim, so that its access modes are a guess.
pub const GUESSED: &str = "stowage.csi/made-before-claim";
const MODIFY_SECRET: [&str; 2] =
    ["volume.kubernetes.io/controller-modify-secret-name", "volume.kubernetes.io/controller-modify-secret-namespace"];

/// Leaves out the fields that the driver fills in.
pub fn for_claim(
    driver: &str,
    name: String,
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
    parameters: &Parameters,
) -> Result<PersistentVolume> {
    let wanted = claim.spec.clone().unwrap_or_default();
    let secret = |usage| parameters.secret(usage, &name, claim);

    let mut annotations = Strings::from([(volume::PROVISIONED_BY.into(), driver.into())]);
    let deletion = secret("provisioner")?.unwrap_or_default();
    let modification = secret("controller-modify")?.map(|reference| (MODIFY_SECRET, reference));
    for (keys, reference) in modification.into_iter().chain([(reclaim::DELETION_SECRET, deletion)]) {
        let values = [reference.name, reference.namespace].map(Option::unwrap_or_default);
        annotations.extend(keys.map(String::from).into_iter().zip(values));
    }

    let source = CSIPersistentVolumeSource {
        driver: driver.into(),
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
        access_modes: capability::widest_first(wanted.access_modes),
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

/// Fills in what the driver says of the volume.
pub fn describe(mut volume: PersistentVolume, made: Volume) -> PersistentVolume {
    let spec = volume.spec.get_or_insert_default();
    // Zero means that the driver does not know.
    if made.capacity_bytes != 0 {
        spec.capacity = Some([(quantity::STORAGE.into(), quantity::quantity(made.capacity_bytes))].into());
    }
    let source = spec.csi.get_or_insert_default();
    source.volume_handle = made.volume_id;
    source.volume_attributes = Some(made.volume_context);

    let requirement = |(key, value)| NodeSelectorRequirement { key, operator: "In".into(), values: Some(vec![value]) };
    let term = |place: Topology| NodeSelectorTerm {
        match_expressions: Some(place.segments.into_iter().map(requirement).collect()),
        match_fields: None,
    };
    let terms: Vec<_> = made.accessible_topology.into_iter().filter(|one| !one.segments.is_empty()).map(term).collect();
    if !terms.is_empty() {
        spec.node_affinity = Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: terms }) });
    }
    volume
}
