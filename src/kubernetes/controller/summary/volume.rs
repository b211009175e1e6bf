//! What a PersistentVolume says.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume};
use kube::ResourceExt;

use crate::kubernetes::controller::metadata::{annotation, has_finalizer, is_deleted};
use crate::kubernetes::controller::{Key, quantity};

pub const DELETE: &str = "Delete";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// Keeps a PersistentVolume that is deleted before its claim until the volume is gone too.
pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

pub struct Volume {
    pub name: String,
    /// `None` if the volume is another driver's.
    pub handle: Option<String>,
    pub size: Option<i64>,
    pub class: Option<Box<str>>,
    pub is_deleted: bool,
    pub needs_reclaiming: bool,
}

impl Volume {
    pub fn of(driver: &str, volume: &PersistentVolume) -> Self {
        Self {
            name: volume.name_any(),
            handle: own_source(driver, volume).map(|source| source.volume_handle.clone()),
            size: volume.spec.as_ref().and_then(|spec| quantity::storage(spec.capacity.as_ref()).ok()?),
            class: volume.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).map(Into::into),
            is_deleted: is_deleted(volume),
            needs_reclaiming: reclaim_step(driver, volume).is_some(),
        }
    }
}

/// The CSI part of a volume, if the volume is this driver's.
pub fn own_source<'a>(driver: &str, volume: &'a PersistentVolume) -> Option<&'a CSIPersistentVolumeSource> {
    volume.spec.as_ref()?.csi.as_ref().filter(|source| source.driver == driver)
}

/// The claim that a volume is bound to, reserved for or released from.
pub fn claim_of(volume: &PersistentVolume) -> Option<Key> {
    let claim = volume.spec.as_ref()?.claim_ref.as_ref()?;
    Some(Key::new(claim.namespace.as_deref()?, claim.name.as_deref()?))
}

pub enum Step<'a> {
    AddFinalizer,
    RemoveFinalizer,
    Delete { handle: &'a str },
}

pub fn reclaim_step<'a>(driver: &str, volume: &'a PersistentVolume) -> Option<Step<'a>> {
    let source = own_source(driver, volume)?;
    if annotation(volume, PROVISIONED_BY).is_some_and(|maker| maker != source.driver) {
        return None;
    }
    let is_held = has_finalizer(volume, FINALIZER);
    if volume.spec.as_ref()?.persistent_volume_reclaim_policy.as_deref() != Some(DELETE) {
        return is_held.then_some(Step::RemoveFinalizer);
    }
    match volume.status.as_ref()?.phase.as_deref()? {
        "Released" if is_held || !is_deleted(volume) => Some(Step::Delete { handle: &source.volume_handle }),
        "Bound" if !is_held && !is_deleted(volume) => Some(Step::AddFinalizer),
        _ => None,
    }
}
