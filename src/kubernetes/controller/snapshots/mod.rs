//! The snapshotter's job: takes, checks and deletes the snapshot behind each VolumeSnapshotContent.
//!
//! The cluster's snapshot-controller makes those objects from VolumeSnapshots, and copies their status back.

mod default_class;
mod recheck;
mod resources;

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{ObjectReference, SecretReference};
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::copies::{self, Copying};
use super::metadata::{add_finalizer, annotate, annotation, has_finalizer, is_deleted, remove_finalizer};
use super::secrets::{self, Strings, Tokens};
use super::{Ability, Cache, Context, Error, Result, queue, status};
use crate::csi::proto::{CreateSnapshotRequest, DeleteSnapshotRequest, ListSnapshotsRequest, Snapshot};
use crate::pool::{self, EntryKind};
use crate::volume::ORCHESTRATOR_PREFIX;
use resources::{DeletionPolicy, VolumeSnapshotClass, VolumeSnapshotContent as Content, bound_uid, may_go, missing};
pub use resources::{GROUP, VolumeSnapshotContent, bound_snapshot, snapshot_kind};

const FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
/// Set while a snapshot may exist whose handle is not written down. Deletion waits for it to go.
const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
const SECRET_NAME: &str = "snapshot.storage.kubernetes.io/deletion-secret-name";
const SECRET_NAMESPACE: &str = "snapshot.storage.kubernetes.io/deletion-secret-namespace";

const DEFINITIONS_POLL: Duration = Duration::from_secs(10);

pub async fn run(context: &Context) {
    let api = Api::all(context.client.clone());
    wait_for_definitions(&api).await;
    let snapshotter = Snapshotter { context, contents: Cache::new(api.clone()), api };
    let aspect = |content: &Content| (content.metadata.generation, may_go(content), content.status.ready_to_use);
    let contents = snapshotter.contents.changes_to(aspect);
    tokio::join!(
        snapshotter.contents.watch(),
        default_class::run(context),
        recheck::run(context, &snapshotter.contents),
        queue::work("snapshot", contents.map(|content| content.name_any()), |name| snapshotter.reconcile(name)),
    );
}

/// Many clusters never install the snapshot CRDs, so that is logged only once. The watch reports any other failure.
async fn wait_for_definitions(api: &Api<Content>) {
    let are_missing = || async {
        api.list_metadata(&ListParams::default().limit(1)).await.is_err_and(|error| Error::from(error).is_not_found())
    };
    if are_missing().await {
        tracing::info!("snapshots are off until the VolumeSnapshot definitions are installed");
        while are_missing().await {
            tokio::time::sleep(DEFINITIONS_POLL).await;
        }
        tracing::info!("snapshots are on");
    }
}

fn is_being_created(content: &Content) -> bool {
    annotation(content, BEING_CREATED).is_some()
}

fn snapshot_of(content: &Content) -> ObjectReference {
    ObjectReference {
        api_version: Some(snapshot_kind("VolumeSnapshot").api_version),
        kind: Some("VolumeSnapshot".into()),
        ..content.spec.volume_snapshot_ref.clone()
    }
}

struct Snapshotter<'a> {
    context: &'a Context,
    api: Api<Content>,
    contents: Cache<Content>,
}

impl Snapshotter<'_> {
    async fn reconcile(&self, name: String) -> Result<()> {
        if !self.contents.named(&name).is_some_and(|cached| self.needs_work(&cached)) {
            return Ok(());
        }
        // Acting on a stale copy could take a snapshot again that was just deleted.
        let Some(mut content) = self.api.get_opt(&name).await?.filter(|fresh| self.needs_work(fresh)) else {
            return Ok(());
        };
        if is_being_created(&content) || !may_go(&content) {
            content = self.make_ready(content).await?;
        }
        if may_go(&content) {
            let outcome = self.delete(&content).await;
            self.context.events.on_failure(&content.object_ref(&()), "SnapshotDeleteError", outcome).await
        } else if content.status.ready_to_use {
            Ok(())
        } else {
            Err(Error::unusable("the snapshot is not ready yet"))
        }
    }

    fn needs_work(&self, content: &Content) -> bool {
        let is_unfinished = !content.status.ready_to_use || is_being_created(content);
        content.spec.driver == self.context.settings.driver
            && if may_go(content) { has_finalizer(content, FINALIZER) } else { is_unfinished }
    }

    /// Asks the driver, and writes the answer in the status whether good or bad.
    async fn make_ready(&self, mut content: Content) -> Result<Content> {
        let is_repeat = is_being_created(&content);
        // A snapshot that was taken and then lost is not taken again, as it would hold newer data under its old time.
        let taken = content.status.snapshot_handle.clone().filter(|_| !is_repeat);
        let (answer, reason) = match content.spec.source.snapshot_handle.clone().or(taken) {
            _ if content.status.ready_to_use => return self.clear_being_created(content).await,
            Some(handle) => (self.look_up(&content, handle).await, "SnapshotContentCheckandUpdateFailed"),
            None => match self.take(&mut content).await.transpose() {
                Some(answer) => (answer, "SnapshotCreationFailed"),
                // Its deletion has changed the object meanwhile.
                None => return self.clear_being_created(self.api.get(&content.name_any()).await?).await,
            },
        };
        let answer = match answer {
            Err(error) if error.is_unfinished() => return self.note_unfinished(&content, error).await,
            answer => answer,
        };
        let error = match self.context.events.on_failure(&content.object_ref(&()), reason, answer).await {
            Ok(snapshot) => return self.clear_being_created(self.record(&content, snapshot).await?).await,
            Err(error) if error.is_conflict() || error.is_api_outage() => return Err(error),
            Err(error) => error,
        };
        let failed = json!({ "readyToUse": false, "error": status::stamped(&error) });
        let content = status::update(&self.api, &content, failed).await?;
        if content.status.snapshot_handle.is_some() {
            recheck::withdraw_readiness(self.context, &content, &error).await?;
        }
        // A failed copy leaves nothing, so a first call's own failure settles it too.
        let is_first_failure = !is_repeat && status::refusal(&error).is_some();
        if is_first_failure || matches!(&error, Error::Driver(answer) if status::settles(answer, is_repeat)) {
            self.clear_being_created(content).await?;
        }
        Err(error)
    }

    /// Backup tools such as CloudNativePG give up on a snapshot that shows an error, so none shows while work goes on.
    async fn note_unfinished(&self, content: &Content, error: Error) -> Result<Content> {
        if !error.is_still_copying() {
            let message = format!("Waiting for the driver: {error}");
            self.context.events.progress(&snapshot_of(content), "Waiting", &message).await;
        }
        // A snapshot that was lost keeps its error until it is found.
        if content.status.error.is_some() && content.status.snapshot_handle.is_none() {
            status::update(&self.api, content, json!({ "error": null })).await?;
        }
        Err(error)
    }

    /// Keeps `content` current. Gives `None` if the object was deleted, and no snapshot is left of it.
    async fn take(&self, content: &mut Content) -> Result<Option<Snapshot>> {
        let lacks = |field| Error::unusable(format!("the VolumeSnapshotContent lacks {field}; set it"));
        let mut parameters = self.class_parameters(content).await?.ok_or_else(|| lacks("volumeSnapshotClassName"))?;
        parameters.retain(|key, _| !key.starts_with(ORCHESTRATOR_PREFIX));
        let name = &format!("snapshot-{}", bound_uid(content).ok_or_else(|| lacks("volumeSnapshotRef.uid"))?);
        let source = content.spec.source.volume_handle.clone().ok_or_else(|| lacks("a source"))?;
        let request = CreateSnapshotRequest {
            name: name.clone(),
            // A content's source cannot be changed.
            source_volume_id: self.context.id_after_move(&source).unwrap_or(source),
            secrets: self.secrets(content).await?,
            parameters,
        };
        // The snapshot-controller adds the finalizer too, but perhaps only after the snapshot is taken.
        if !is_deleted(content) {
            *content = add_finalizer(&self.api, content, FINALIZER).await?;
        }
        *content = annotate(&self.api, content, BEING_CREATED, Some("yes")).await?;

        let about = &snapshot_of(content);
        let is_wanted = &|| self.contents.named(&content.name_any()).is_some_and(|cached| !may_go(&cached));
        let copying = Copying { context: self.context, kind: EntryKind::Snapshots, name, about, is_wanted };
        let taken = copying.follow(self.context.driver.controller().create_snapshot(request)).await?;
        taken.map(|it| it.snapshot.ok_or_else(|| Error::unusable("the driver answered without a snapshot"))).transpose()
    }

    async fn look_up(&self, content: &Content, snapshot_id: String) -> Result<Snapshot> {
        let Context { client, driver, .. } = self.context;
        if !driver.can(Ability::ListSnapshots) {
            return Ok(Snapshot { snapshot_id, ready_to_use: true, ..Default::default() });
        }
        let parameters = self.class_parameters(content).await?.unwrap_or_default();
        let names = Strings::from([("volumesnapshotcontent.name".into(), content.name_any())]);
        let tokens = Tokens { in_name: names.clone(), in_namespace: names };
        let secret = secrets::reference(&parameters, "snapshotter-list-secret", &tokens)?;
        let secrets = secrets::load(client, secret.as_ref()).await?;
        let request = ListSnapshotsRequest { snapshot_id: snapshot_id.clone(), secrets, ..Default::default() };
        let listed = driver.controller().list_snapshots(request).await?.into_inner().entries;
        // An empty id is no filter, and would list someone else's snapshot first.
        // One that has moved answers with its new id, and the content keeps the old one.
        let key = pool::Key::in_id(&snapshot_id);
        let is_it = |one: &Snapshot| {
            one.snapshot_id == snapshot_id || key.is_some() && pool::Key::in_id(&one.snapshot_id) == key
        };
        let found = listed.into_iter().filter_map(|entry| entry.snapshot).find(is_it);
        Ok(Snapshot { snapshot_id: snapshot_id.clone(), ..found.ok_or_else(|| missing(&snapshot_id))? })
    }

    async fn record(&self, content: &Content, snapshot: Snapshot) -> Result<Content> {
        let taken = snapshot.creation_time.and_then(|time| time.try_into().ok()).unwrap_or_else(SystemTime::now);
        let found = json!({
            "snapshotHandle": snapshot.snapshot_id,
            "readyToUse": snapshot.ready_to_use,
            "creationTime": taken.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64,
            "restoreSize": Some(snapshot.size_bytes).filter(|size| *size > 0),
            "error": null,
        });
        status::update(&self.api, content, found).await
    }

    async fn clear_being_created(&self, content: Content) -> Result<Content> {
        if is_being_created(&content) { annotate(&self.api, &content, BEING_CREATED, None).await } else { Ok(content) }
    }

    async fn delete(&self, content: &Content) -> Result<()> {
        let handle = content.status.snapshot_handle.clone();
        let Some(snapshot_id) = handle.filter(|_| content.spec.deletion_policy == DeletionPolicy::Delete) else {
            return remove_finalizer(&self.api, content, FINALIZER).await;
        };
        let request = DeleteSnapshotRequest { snapshot_id: snapshot_id.clone(), secrets: self.secrets(content).await? };
        let (about, mut controller) = (content.object_ref(&()), self.context.driver.controller());
        copies::delete(self.context, &about, &snapshot_id, controller.delete_snapshot(request)).await?;
        // Another finalizer may keep the object, which must not offer a snapshot that is gone.
        let gone = json!({ "snapshotHandle": null, "readyToUse": null, "creationTime": null, "restoreSize": null });
        remove_finalizer(&self.api, &status::update(&self.api, content, gone).await?, FINALIZER).await
    }

    async fn class_parameters(&self, content: &Content) -> Result<Option<Strings>> {
        let Some(name) = &content.spec.volume_snapshot_class_name else { return Ok(None) };
        let classes = Api::<VolumeSnapshotClass>::all(self.context.client.clone());
        let class = if secrets::is_object_name(name) { classes.get_opt(name).await? } else { None };
        let driver = &content.spec.driver;
        let missing = || Error::unusable(format!("{driver} has no VolumeSnapshotClass called {name:?}; create it"));
        class.filter(|class| class.driver == *driver).map(|class| Some(class.parameters)).ok_or_else(missing)
    }

    /// The snapshot-controller resolves the class's secret into annotations, which outlast the class.
    async fn secrets(&self, content: &Content) -> Result<Strings> {
        let [name, namespace] = [SECRET_NAME, SECRET_NAMESPACE].map(|key| annotation(content, key).map(Into::into));
        secrets::load(&self.context.client, Some(&SecretReference { name, namespace })).await
    }
}
