//! Notices that a snapshot which was ready has been lost with its pool.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::api::DynamicObject;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tonic::Code;

use super::resources::{VolumeSnapshotContent as Content, bound_uid, may_go, missing, snapshot_kind};
use crate::admin::protocol::Snapshots;
use crate::csi::proto::ListSnapshotsRequest;
use crate::kubernetes::controller::metadata::is_deleted;
use crate::kubernetes::controller::{Ability, Cache, Context, Error, Result, status};
use crate::pool::Key;
use crate::volume::BackupId;

const INTERVAL: Duration = Duration::from_secs(60);

/// Never returns, unless the backend attaches disks. Those keep their snapshots behind an API with its own limits.
pub async fn run(context: &Context, contents: &Cache<Content>) {
    if context.driver.can(Ability::PublishUnpublishVolume) {
        return;
    }
    contents.ready().await;
    loop {
        let is_ours = |content: &Content| content.spec.driver == context.settings.driver;
        let ready = contents.matching(|it| is_ours(it) && it.status.ready_to_use && !is_deleted(it));
        // A backup is not lost with a pool, and the repository has its own check.
        let is_backup =
            |content: &Content| content.status.snapshot_handle.as_deref().and_then(BackupId::in_snapshot_id).is_some();
        let ready: Vec<_> = ready.into_iter().filter(|content| !is_backup(content)).collect();
        // Each snapshot that the list lacks, as while a node is down, is asked for by itself.
        let listed = if ready.is_empty() { None } else { context.driver.ask(Snapshots).await.ok() };
        let listed: BTreeSet<_> = listed.into_iter().flat_map(|all| all.items).map(|it| it.id.to_string()).collect();
        let mut silent = BTreeSet::new();
        for content in ready {
            let Some(handle) = content.status.snapshot_handle.as_ref().filter(|it| !listed.contains(*it)) else {
                continue;
            };
            // After a node fails to answer, its other snapshots are skipped.
            let node = Key::node_in(handle);
            if !silent.contains(&node) && check(context, &content, handle).await.is_err() {
                silent.insert(node);
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The snapshot-controller stops copying a content's status once the VolumeSnapshot is ready, and starts again
/// when it is not.
pub async fn withdraw_readiness(context: &Context, content: &Content, cause: &Error) -> Result<()> {
    let reference = &content.spec.volume_snapshot_ref;
    let Some((namespace, name)) = reference.namespace.as_ref().zip(reference.name.as_ref()) else { return Ok(()) };
    let api =
        Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &snapshot_kind("VolumeSnapshot"));
    let is_bound = |snapshot: &DynamicObject| snapshot.metadata.uid.as_deref() == bound_uid(content);
    if let Some(snapshot) =
        api.get_opt(name).await?.filter(|it| is_bound(it) && it.data["status"]["readyToUse"] == true)
    {
        status::update(&api, &snapshot, json!({ "readyToUse": false, "error": status::stamped(cause) })).await?;
    }
    Ok(())
}

/// Marks the snapshot as not ready if its node says that it cannot be had. Fails if that node does not say.
async fn check(context: &Context, content: &Content, handle: &str) -> Result<()> {
    let request = ListSnapshotsRequest { snapshot_id: handle.to_owned(), ..Default::default() };
    let loss = match context.driver.controller().list_snapshots(request).await {
        Ok(found) if found.get_ref().entries.is_empty() => missing(handle),
        Ok(_) => return Ok(()),
        Err(status) if matches!(status.code(), Code::FailedPrecondition | Code::DataLoss) => Error::from(status),
        Err(status) => return Err(status.into()),
    };
    // It may have been deleted on purpose meanwhile.
    let api = Api::<Content>::all(context.client.clone());
    if let Some(content) = api.get_opt(&content.name_any()).await?.filter(|fresh| !may_go(fresh)) {
        context.events.warning(&content.object_ref(&()), "SnapshotLost", &loss.to_string()).await;
        status::update(&api, &content, json!({ "readyToUse": false, "error": status::stamped(&loss) })).await?;
    }
    Ok(())
}
