//! Deletes the volume behind each released PersistentVolume whose reclaim policy says so.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, SecretReference};
use kube::api::{DeleteParams, ObjectMeta, Preconditions};
use kube::{Resource, ResourceExt};

use super::class::Parameters;
use super::metadata::{add_finalizer, annotation, remove_finalizer};
use super::summary::volume::{FINALIZER, Step, reclaim_step};
use super::{Context, Error, Result, Strings, copies, queue, secrets};
use crate::csi::proto::DeleteVolumeRequest;

pub const DELETION_SECRET: [&str; 2] = [
    "volume.kubernetes.io/provisioner-deletion-secret-name",
    "volume.kubernetes.io/provisioner-deletion-secret-namespace",
];

pub async fn run(context: &Context) {
    let names = context.due_volumes(|volume| volume.needs_reclaiming);
    queue::work("reclaim", names, |name| reconcile(context, name)).await;
}

pub fn deletion_secret(volume: &PersistentVolume) -> Option<SecretReference> {
    let [name, namespace] = DELETION_SECRET.map(|key| annotation(volume, key).map(String::from));
    name.is_some().then_some(SecretReference { name, namespace })
}

async fn reconcile(context: &Context, name: String) -> Result<()> {
    let api = &context.volumes.api;
    // Never from the cache: someone may just have changed the policy to save the data.
    let Some(volume) = api.get_opt(&name).await? else { return Ok(()) };
    match reclaim_step(&context.settings.driver, &volume) {
        None => Ok(()),
        Some(Step::AddFinalizer) => add_finalizer(api, &volume, FINALIZER).await.map(drop),
        Some(Step::RemoveFinalizer) => remove_finalizer(api, &volume, FINALIZER).await,
        Some(Step::Delete { handle }) => {
            let outcome = delete(context, &volume, handle).await;
            context.events.on_failure(&volume.object_ref(&()), "VolumeFailedDelete", outcome).await
        }
    }
}

async fn delete(context: &Context, volume: &PersistentVolume, handle: &str) -> Result<()> {
    let (api, name) = (&context.volumes.api, volume.name_any());
    if let Some(node) = context.node_attached_to(&name) {
        return Err(Error::unusable(format!("the volume is still attached to {node}; it is deleted once detached")));
    }
    let secrets = match secrets::load(&context.client, secret_for(context, volume)?.as_ref()).await {
        // The Secret may have gone with the claim's namespace, and the driver may not need it.
        Err(error) if error.is_not_found() => Strings::new(),
        loaded => loaded?,
    };
    let request = DeleteVolumeRequest { volume_id: handle.into(), secrets };
    copies::delete(context, &volume.object_ref(&()), handle, context.driver.controller().delete_volume(request))
        .await?;
    tracing::info!(volume = name, "deleted");

    let preconditions = Some(Preconditions { uid: volume.uid(), resource_version: None });
    let deleted = api.delete_opt(&name, &DeleteParams { preconditions, ..Default::default() }).await?;
    match deleted.and_then(|answer| answer.left()) {
        Some(lingering) => remove_finalizer(api, &lingering, FINALIZER).await,
        None => Ok(()),
    }
}

/// A volume that was written by hand has no annotations, so its class is asked.
fn secret_for(context: &Context, volume: &PersistentVolume) -> Result<Option<SecretReference>> {
    if volume.annotations().contains_key(DELETION_SECRET[0]) {
        return Ok(deletion_secret(volume));
    }
    let spec = volume.spec.clone().unwrap_or_default();
    let class = spec.storage_class_name.and_then(|name| context.classes.named(&name));
    let Some((class, owner)) = class.zip(spec.claim_ref) else { return Ok(None) };
    let metadata = ObjectMeta { name: owner.name, namespace: owner.namespace, ..Default::default() };
    let claim = PersistentVolumeClaim { metadata, ..Default::default() };
    Parameters::of(&class)?.secret("provisioner", &volume.name_any(), &claim)
}
