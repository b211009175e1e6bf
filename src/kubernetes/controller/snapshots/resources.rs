//! The fields that stowage reads of the custom resources in `snapshot.storage.k8s.io`.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use serde::Deserialize;

use crate::kubernetes::controller::{
    Error, Key, Strings,
    metadata::{annotation, is_deleted},
    resource::cluster_resource,
};

pub const GROUP: &str = "snapshot.storage.k8s.io";
const API_VERSION: &str = "snapshot.storage.k8s.io/v1";
/// The snapshot-controller sets this to allow deletion.
const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";

cluster_resource!(VolumeSnapshotClass, GROUP, API_VERSION, "volumesnapshotclasses");
cluster_resource!(VolumeSnapshotContent, GROUP, API_VERSION, "volumesnapshotcontents");

#[derive(Clone, Debug, Deserialize)]
pub struct VolumeSnapshotClass {
    pub metadata: ObjectMeta,
    pub driver: String,
    #[serde(default)]
    pub parameters: Strings,
}

#[derive(Clone, Debug, Deserialize)]
pub struct VolumeSnapshotContent {
    pub metadata: ObjectMeta,
    pub spec: ContentSpec,
    #[serde(default)]
    pub status: ContentStatus,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContentSpec {
    pub driver: String,
    pub deletion_policy: DeletionPolicy,
    pub source: ContentSource,
    pub volume_snapshot_class_name: Option<String>,
    pub volume_snapshot_ref: ObjectReference,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum DeletionPolicy {
    Delete,
    Retain,
}

/// Names a volume to take a snapshot of, or a snapshot that exists.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContentSource {
    pub volume_handle: Option<String>,
    pub snapshot_handle: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentStatus {
    pub snapshot_handle: Option<String>,
    pub ready_to_use: bool,
    pub error: Option<serde::de::IgnoredAny>,
}

/// Whether the object is deleted and no VolumeSnapshot depends on it.
pub fn may_go(content: &VolumeSnapshotContent) -> bool {
    let was_never_bound = content.spec.source.snapshot_handle.is_some() && bound_uid(content).is_none();
    is_deleted(content) && (was_never_bound || annotation(content, BEING_DELETED).is_some())
}

pub fn bound_uid(content: &VolumeSnapshotContent) -> Option<&str> {
    content.spec.volume_snapshot_ref.uid.as_deref().filter(|uid| !uid.is_empty())
}

/// `None` once it is deleted. The snapshot-controller says so under either deletion policy.
pub fn bound_snapshot(content: &VolumeSnapshotContent) -> Option<Key> {
    let ObjectReference { namespace, name, .. } = &content.spec.volume_snapshot_ref;
    Some(Key::new(namespace.as_deref()?, name.as_deref()?)).filter(|_| annotation(content, BEING_DELETED).is_none())
}

pub fn snapshot_kind(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind))
}

pub fn missing(handle: &str) -> Error {
    Error::unusable(format!(
        "there is no snapshot {handle:?}; check snapshotHandle, or if it was lost, delete this object"
    ))
}
