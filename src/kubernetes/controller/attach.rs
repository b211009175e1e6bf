//! The attacher's job: attaches the volume of each VolumeAttachment, and detaches it before the object goes.

use std::future::ready;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::error::{Error, Result, worth_reporting};
use super::metadata::{add_finalizer, annotate, annotation, is_deleted, remove_finalizer};
use super::summary::attachment::{NODE_ID, finalizer, needs_work, volume_name};
use super::{Ability, Context, capability, queue, secrets, status};
use crate::csi::proto::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};

pub async fn run(context: &Context) {
    let attacher = Attacher { context, api: &context.attachments.api, finalizer: finalizer(&context.settings.driver) };

    let on_changed_nodes = context.csi_nodes.changes().flat_map(|node| {
        let node = node.name_any();
        stream::iter(context.attachments.matching(|attachment| attachment.needs_work && attachment.node == node))
    });
    let changed = context.attachments.changes_to(|one| (one.is_deleted, one.is_attached, one.needs_work));
    let attachments = stream::select(changed, on_changed_nodes)
        .filter_map(|attachment| ready(attachment.needs_work.then(|| attachment.name.clone())));
    let volumes = context.due_volumes(|volume| volume.is_deleted && volume.handle.is_some());
    tokio::join!(
        queue::work("attach", attachments, |name| attacher.reconcile(name)),
        queue::work("release", volumes, |name| attacher.release_volume(name)),
    );
}

struct Attacher<'a> {
    context: &'a Context,
    api: &'a Api<VolumeAttachment>,
    /// Stays on an attachment until it is detached, and on its PersistentVolume, which detaching needs.
    finalizer: String,
}

impl Attacher<'_> {
    async fn reconcile(&self, name: String) -> Result<()> {
        if !self.context.attachments.named(&name).is_some_and(|cached| cached.needs_work) {
            return Ok(());
        }
        let driver = &self.context.settings.driver;
        // Acting on a stale copy could attach a volume that was just detached.
        let Some(attachment) = self.api.get_opt(&name).await?.filter(|fresh| needs_work(driver, fresh)) else {
            return Ok(());
        };
        let (outcome, field, reason) = if is_deleted(&attachment) {
            (self.detach(&attachment).await, "detachError", "FailedDetachVolume")
        } else {
            (self.attach(&attachment).await, "attachError", "FailedAttachVolume")
        };
        let Some(error) = worth_reporting(&outcome) else { return outcome };
        status::update(self.api, &attachment, json!({ field: status::stamped(error) })).await?;
        let claim = self.volume(&attachment).await.ok().and_then(|(volume, _)| volume.spec?.claim_ref);
        self.context.events.on_failure(&claim.unwrap_or_else(|| attachment.object_ref(&())), reason, outcome).await
    }

    async fn attach(&self, attachment: &VolumeAttachment) -> Result<()> {
        let Context { client, driver, .. } = self.context;
        let (volume, source) = self.volume(attachment).await?;
        if is_deleted(&volume) {
            return Err(Error::unusable(format!("PersistentVolume {} is being deleted", volume.name_any())));
        }
        let request = ControllerPublishVolumeRequest {
            node_id: registered_id(self.context, attachment)?,
            volume_capability: volume.spec.as_ref().map(|spec| capability::combined(driver, spec)).transpose()?,
            readonly: source.read_only == Some(true) && driver.can(Ability::PublishReadonly),
            secrets: secrets::load(client, source.controller_publish_secret_ref.as_ref()).await?,
            volume_context: source.volume_attributes.unwrap_or_default(),
            volume_id: source.volume_handle,
        };

        // A call that fails may attach all the same, so what detaching needs is in place first.
        add_finalizer(&self.context.volumes.api, &volume, &self.finalizer).await?;
        let attachment = annotate(self.api, attachment, NODE_ID, Some(&request.node_id)).await?;
        add_finalizer(self.api, &attachment, &self.finalizer).await?;

        let published = driver.controller().controller_publish_volume(request).await?.into_inner();
        let attached =
            json!({ "attached": true, "attachmentMetadata": published.publish_context, "attachError": null });
        status::update(self.api, &attachment, attached).await.map(drop)
    }

    async fn detach(&self, attachment: &VolumeAttachment) -> Result<()> {
        let (_, source) = self.volume(attachment).await?;
        // The recorded id comes first, since the node may be gone, or another machine may have its name by now.
        let recorded = annotation(attachment, NODE_ID).map(String::from);
        let request = ControllerUnpublishVolumeRequest {
            node_id: recorded.map_or_else(|| registered_id(self.context, attachment), Ok)?,
            secrets: secrets::load(&self.context.client, source.controller_publish_secret_ref.as_ref()).await?,
            volume_id: source.volume_handle,
        };
        self.context.driver.controller().controller_unpublish_volume(request).await?;
        let detached = json!({ "attached": false, "attachmentMetadata": null, "detachError": null });
        let attachment = status::update(self.api, attachment, detached).await?;
        remove_finalizer(self.api, &attachment, &self.finalizer).await
    }

    /// Lets a deleted volume go once no attachment names it.
    async fn release_volume(&self, name: String) -> Result<()> {
        let api = &self.context.volumes.api;
        let Some(volume) = api.get_opt(&name).await?.filter(is_deleted) else { return Ok(()) };
        if self.context.node_attached_to(&name).is_some() {
            return Ok(());
        }
        remove_finalizer(api, &volume, &self.finalizer).await
    }

    async fn volume(&self, attachment: &VolumeAttachment) -> Result<(PersistentVolume, CSIPersistentVolumeSource)> {
        let name = volume_name(attachment).filter(|name| secrets::is_object_name(name));
        let name = name.ok_or_else(|| Error::unusable("the attachment names no volume; set persistentVolumeName"))?;
        let volume = self.context.volumes.api.get(name).await?;
        let source = self.context.own_source(&volume).cloned();
        let foreign = || Error::unusable(format!("PersistentVolume {name} has another driver; make that the attacher"));
        Ok((volume, source.ok_or_else(foreign)?))
    }
}

fn registered_id(context: &Context, attachment: &VolumeAttachment) -> Result<String> {
    let (node, driver) = (&attachment.spec.node_name, &context.settings.driver);
    let missing = || Error::unusable(format!("{driver} is not registered on node {node}; check its pod there"));
    context.node_id(node).ok_or_else(missing)
}
