//! A VolumeAttachment of this driver's, in the backend's terms.

use std::collections::BTreeMap;

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};
use serde_json::json;

use crate::kubernetes::controller::{
    Context, Error, Result,
    metadata::{annotate, annotation, is_deleted},
    status, summary,
    summary::attachment::CUT_OFF,
};
use crate::volume::{NodeId, VolumeId};

#[derive(Clone, PartialEq)]
pub struct Attachment {
    name: String,
    uid: Option<String>,
    /// The PersistentVolume's name, which is what an operator knows.
    pub label: String,
    pub volume: VolumeId,
    pub node: NodeId,
    pub is_attached: bool,
    pub is_marked: bool,
    pub is_remote: bool,
}

/// The driver's attachments, worked out again only after a change to what they are read from.
#[derive(Default)]
pub struct AttachmentIndex {
    revisions: [u64; 3],
    by_node: BTreeMap<String, Vec<Attachment>>,
}

impl AttachmentIndex {
    /// Groups them by node name. Attachments that are being deleted are left to the attacher.
    pub fn by_node(&mut self, context: &Context) -> &BTreeMap<String, Vec<Attachment>> {
        let revisions = [context.attachments.revision(), context.volumes.revision(), context.csi_nodes.revision()];
        if revisions != self.revisions {
            // Clearing first keeps the old and the new entries from being in memory together.
            self.by_node.clear();
            self.revisions = revisions;
            for object in context.attachments.matching(|object| object.is_own && !object.is_deleted) {
                if let Some(attachment) = Attachment::read(context, &object) {
                    self.by_node.entry(object.node.clone()).or_default().push(attachment);
                }
            }
        }
        &self.by_node
    }
}

impl Attachment {
    fn read(context: &Context, object: &summary::Attachment) -> Option<Self> {
        let label = object.volume.clone()?;
        Some(Self {
            name: object.name.clone(),
            uid: object.uid.clone(),
            volume: context.volumes.named(&label)?.handle.as_ref()?.parse().ok()?,
            node: object.holder.clone().or_else(|| context.node_id(&object.node))?.parse().ok()?,
            label,
            is_attached: object.is_attached,
            is_marked: object.is_cut_off,
            is_remote: object.is_remote,
        })
    }

    /// Says whether the attachment is still in force.
    pub async fn mark(&self, context: &Context) -> Result<bool> {
        let Some(object) = self.fetch(context).await? else { return Ok(false) };
        annotate(&context.attachments.api, &object, CUT_OFF, Some("true")).await.map(|_| true)
    }

    /// Has the attacher attach the volume again, which does no harm if the cut never happened.
    pub async fn restore(&self, context: &Context) -> Result<()> {
        let Some(object) = self.fetch(context).await?.filter(|object| annotation(object, CUT_OFF).is_some()) else {
            return Ok(());
        };
        let object = status::update(&context.attachments.api, &object, json!({ "attached": false })).await?;
        annotate(&context.attachments.api, &object, CUT_OFF, None).await.map(drop)
    }

    pub async fn delete(&self, context: &Context) -> Result<()> {
        let only_this = Preconditions { uid: self.uid.clone(), resource_version: None };
        let outcome =
            context.attachments.api.delete(&self.name, &DeleteParams::default().preconditions(only_this)).await;
        unless_gone(outcome).map(drop)
    }

    async fn fetch(&self, context: &Context) -> Result<Option<VolumeAttachment>> {
        Ok(context
            .attachments
            .api
            .get_opt(&self.name)
            .await?
            .filter(|object| object.uid() == self.uid && !is_deleted(object)))
    }
}

/// Whether a deletion found its object. A conflict means that another object has the name by now.
pub fn unless_gone<T>(outcome: kube::Result<T>) -> Result<bool> {
    match outcome.map_err(Error::from) {
        Err(error) if error.is_not_found() || error.is_conflict() => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
