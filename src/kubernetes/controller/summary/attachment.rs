//! What a VolumeAttachment says.

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use crate::kubernetes::controller::metadata::{annotation, has_finalizer, is_deleted};

pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
/// Set before a node is cut off, so that a later leader knows that "attached" may no longer be true.
pub const CUT_OFF: &str = "stowage.csi/cut-off";

pub struct Attachment {
    pub name: String,
    pub uid: Option<String>,
    pub node: String,
    /// The PersistentVolume's name.
    pub volume: Option<String>,
    /// The id of the node that the volume was attached to.
    pub holder: Option<String>,
    pub is_own: bool,
    pub is_attached: bool,
    pub is_deleted: bool,
    pub is_cut_off: bool,
    /// The node reaches the volume over NFS.
    pub is_remote: bool,
    pub needs_work: bool,
}

impl Attachment {
    pub fn of(driver: &str, attachment: &VolumeAttachment) -> Self {
        let metadata = attachment.status.as_ref().and_then(|status| status.attachment_metadata.as_ref());
        Self {
            name: attachment.name_any(),
            uid: attachment.uid(),
            node: attachment.spec.node_name.clone(),
            volume: volume_name(attachment).cloned(),
            holder: annotation(attachment, NODE_ID).map(Into::into),
            is_own: attachment.spec.attacher == driver,
            is_attached: is_attached(attachment),
            is_deleted: is_deleted(attachment),
            is_cut_off: annotation(attachment, CUT_OFF).is_some(),
            is_remote: metadata.is_some_and(|it| it.contains_key(crate::volume::MANY_NODES)),
            needs_work: needs_work(driver, attachment),
        }
    }
}

pub fn finalizer(driver: &str) -> String {
    format!("external-attacher/{}", driver.replace('.', "-"))
}

pub fn needs_work(driver: &str, attachment: &VolumeAttachment) -> bool {
    attachment.spec.attacher == driver
        && if is_deleted(attachment) { has_finalizer(attachment, &finalizer(driver)) } else { !is_attached(attachment) }
}

pub fn is_attached(attachment: &VolumeAttachment) -> bool {
    attachment.status.as_ref().is_some_and(|status| status.attached)
}

pub fn volume_name(attachment: &VolumeAttachment) -> Option<&String> {
    attachment.spec.source.persistent_volume_name.as_ref()
}
