//! What a PersistentVolumeClaim says.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::growth::Growth;
use crate::kubernetes::controller::Key;
use crate::kubernetes::controller::metadata::{annotation, is_deleted, short_hash};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const BETA_PROVISIONER: &str = "volume.beta.kubernetes.io/storage-provisioner";

pub struct Claim {
    pub key: Key,
    pub uid: String,
    pub volume: Option<String>,
    /// The scheduler has chosen a node for it.
    pub is_placed: bool,
    pub is_deleted: bool,
    /// Set while it waits for this driver to make its volume. Changes when what it asks for does.
    pub request: Option<String>,
    /// Set while it asks for more than it has.
    pub growth: Option<Box<Growth>>,
}

impl Claim {
    pub fn of(driver: &str, claim: &PersistentVolumeClaim) -> Self {
        Self {
            key: Key::of(claim),
            uid: claim.uid().unwrap_or_default(),
            volume: claim.spec.as_ref().and_then(|spec| spec.volume_name.clone()),
            is_placed: annotation(claim, SELECTED_NODE).is_some(),
            is_deleted: is_deleted(claim),
            request: is_waiting(driver, claim)
                .then(|| short_hash(&json!([claim.spec, claim.annotations(), is_deleted(claim)]))),
            growth: Growth::of(claim).map(Box::new),
        }
    }
}

pub fn is_waiting(driver: &str, claim: &PersistentVolumeClaim) -> bool {
    let provisioner = annotation(claim, PROVISIONER).or(annotation(claim, BETA_PROVISIONER));
    let is_unbound = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()).is_none_or(String::is_empty);
    is_unbound && provisioner == Some(driver)
}

/// The name of the volume for the claim with this uid.
pub fn volume_name(uid: &str) -> String {
    format!("pvc-{uid}")
}
