//! The little that is cached of the kinds that a cluster has thousands of. Whole, each takes several kilobytes.
//!
//! A summary says whether a job has work. The job then reads the object itself from the API server.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use super::cache::Key;
use super::metadata::{annotation, is_deleted};
use super::{attach, expand, failover, provision, quantity, reclaim};

pub struct Claim {
    pub key: Key,
    pub uid: String,
    pub volume: Option<String>,
    /// The scheduler has chosen a node for it.
    pub is_placed: bool,
    /// Set while it waits for this driver to make its volume. Changes when what it asks for does.
    pub wish: Option<String>,
    /// Set while it asks for more than it has.
    pub growth: Option<Box<expand::Growth>>,
}

impl Claim {
    pub fn of(driver: &str, claim: &PersistentVolumeClaim) -> Self {
        Self {
            key: Key::of(claim),
            uid: claim.uid().unwrap_or_default(),
            volume: claim.spec.as_ref().and_then(|spec| spec.volume_name.clone()),
            is_placed: annotation(claim, provision::SELECTED_NODE).is_some(),
            wish: provision::wish(driver, claim),
            growth: expand::Growth::of(claim).map(Box::new),
        }
    }
}

pub struct Volume {
    pub name: String,
    /// `None` if the volume is another driver's.
    pub handle: Option<String>,
    pub size: Option<i64>,
    pub is_deleted: bool,
    pub needs_reclaiming: bool,
}

impl Volume {
    pub fn of(driver: &str, volume: &PersistentVolume) -> Self {
        Self {
            name: volume.name_any(),
            handle: own_source(driver, volume).map(|source| source.volume_handle.clone()),
            size: volume.spec.as_ref().and_then(|spec| quantity::storage(spec.capacity.as_ref()).ok()?),
            is_deleted: is_deleted(volume),
            needs_reclaiming: reclaim::is_due(driver, volume),
        }
    }
}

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
    pub needs_work: bool,
}

impl Attachment {
    pub fn of(driver: &str, attachment: &VolumeAttachment) -> Self {
        Self {
            name: attachment.name_any(),
            uid: attachment.uid(),
            node: attachment.spec.node_name.clone(),
            volume: attach::volume_name(attachment).cloned(),
            holder: annotation(attachment, attach::NODE_ID).map(Into::into),
            is_own: attachment.spec.attacher == driver,
            is_attached: attach::is_attached(attachment),
            is_deleted: is_deleted(attachment),
            is_cut_off: annotation(attachment, failover::MARK).is_some(),
            needs_work: attach::needs_work(driver, attachment),
        }
    }
}

/// The CSI part of a volume, if the volume is this driver's.
pub fn own_source<'a>(driver: &str, volume: &'a PersistentVolume) -> Option<&'a CSIPersistentVolumeSource> {
    volume.spec.as_ref()?.csi.as_ref().filter(|source| source.driver == driver)
}
