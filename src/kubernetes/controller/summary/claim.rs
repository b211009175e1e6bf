//! What a PersistentVolumeClaim says.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::growth::Growth;
use crate::kubernetes::controller::Key;
use crate::kubernetes::controller::metadata::{annotation, is_deleted, short_hash};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const BETA_PROVISIONER: &str = "volume.beta.kubernetes.io/storage-provisioner";

pub struct Claim {
    pub key: Key,
    pub uid: String,
    pub volume: Option<String>,
    /// Anyone can write the name of a volume into a claim. This says that Kubernetes has agreed.
    pub is_bound: bool,
    /// The scheduler has chosen a node for it.
    pub is_placed: bool,
    pub is_deleted: bool,
    /// Set while it waits for this driver to make its volume. Changes when what it asks for does.
    pub request: Option<String>,
    /// Its class, while [`is_unplaced_reader`].
    pub unplaced_reader_of: Option<String>,
    /// Set while it asks for more than it has.
    pub growth: Option<Box<Growth>>,
}

impl Claim {
    pub fn of(driver: &str, claim: &PersistentVolumeClaim) -> Self {
        Self {
            key: Key::of(claim),
            uid: claim.uid().unwrap_or_default(),
            volume: claim.spec.as_ref().and_then(|spec| spec.volume_name.clone()),
            is_bound: claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound")),
            is_placed: annotation(claim, SELECTED_NODE).is_some(),
            is_deleted: is_deleted(claim),
            request: is_waiting(driver, claim)
                .then(|| short_hash(&json!([claim.spec, claim.annotations(), is_deleted(claim)]))),
            unplaced_reader_of: class_of(claim).filter(|_| is_unplaced_reader(claim)).map(Into::into),
            growth: Growth::of(claim).map(Box::new),
        }
    }
}

pub fn is_waiting(driver: &str, claim: &PersistentVolumeClaim) -> bool {
    let provisioner = annotation(claim, PROVISIONER).or(annotation(claim, BETA_PROVISIONER));
    volume_of(claim).is_none() && provisioner == Some(driver)
}

/// Whether it asks for a read-only copy, and has neither a volume nor a node yet.
pub fn is_unplaced_reader(claim: &PersistentVolumeClaim) -> bool {
    let Some(spec) = &claim.spec else { return false };
    let only_reads = spec.access_modes.iter().flatten().all(|mode| mode == "ReadOnlyMany");
    only_reads && spec.data_source.is_some() && volume_of(claim).is_none() && annotation(claim, SELECTED_NODE).is_none()
}

/// The PersistentVolume that the claim is bound to, or asks for.
pub fn volume_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

pub fn class_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    annotation(claim, BETA_CLASS).or(claim.spec.as_ref()?.storage_class_name.as_deref())
}

/// The name of the volume for the claim with this uid.
pub fn volume_name(uid: &str) -> String {
    format!("pvc-{uid}")
}
