//! Making a volume: empty, restored or cloned. It takes several requests, and a kill may come after any of them.

use futures_util::future::OptionFuture;
use serde_json::json;

use super::group::{self, Filter};
use super::ids::SnapshotAddress;
use super::model::{Definition, KIB, Progress, Properties, Replica, Snapshot, VolumeDefinition, property};
use super::options::VolumeOptions;
use super::request::{CreateRequest, EMPTY};
use super::{Address, COPY_TIMEOUT, Cluster, DEFINITIONS, Error as LinstorError, ObjectName, poll, qos};
use crate::volume::{ContentSource, ErrorKind, Holder, Result, Size, Volume};

const COMPLETED_BY_US: &str = concat!("linstor-csi/stowage-", env!("CARGO_PKG_VERSION"));

enum Source {
    Snapshot(Snapshot),
    Volume(ObjectName),
}

struct Plan<'a> {
    request: &'a CreateRequest,
    /// A copy keeps its source's volume number.
    address: Address,
    size: Size,
    source: Option<Source>,
}

impl Cluster {
    pub async fn create(&self, request: &CreateRequest) -> Result<Volume> {
        let existing = self.api.definition(&request.resource).await?;
        let id = Address { resource: request.resource.clone(), number: 0 }.id();
        Holder::Workload
            .check_may_use(&id, existing.as_ref().filter(|one| one.has_volumes()).and_then(Definition::importer))?;
        let outcome = self.create_over(request, existing).await;
        let goes_on =
            matches!(&outcome, Err(error) if matches!(error.kind(), ErrorKind::Retry | ErrorKind::Unreachable));
        let snapshot = request.origin.as_ref().filter(|origin| matches!(origin, ContentSource::Snapshot(_)));
        if !goes_on && snapshot.and_then(|it| SnapshotAddress::parse(it.id())).is_some_and(|it| it.may_be_in_s3()) {
            self.discard_download(&request.resource).await;
        }
        outcome
    }

    /// `existing` is the definition that already has the requested name.
    async fn create_over(&self, request: &CreateRequest, mut existing: Option<Definition>) -> Result<Volume> {
        if let Some(definition) = &existing {
            if definition.name != *request.resource {
                return Err(request.taken("letter case, which LINSTOR ignores"));
            }
            let progress = definition.progress();
            // Until a copy is finished, it shows the claim of its source.
            let shows_own_claim = progress == Progress::Finished
                || progress == Progress::InDoubt && definition.begun_from() == Some(EMPTY);
            if shows_own_claim && definition.has_volumes() && request.is_for_other_claim(definition) {
                return Err(request.taken("claim, after which usePvcName calls the resource"));
            }
            if let (Progress::Finished, Some(volume)) = (progress, definition.volumes().next()) {
                let address = Address { resource: request.resource.clone(), number: volume.volume_number };
                return match request.difference(definition, volume) {
                    Some(difference) => Err(request.taken(difference)),
                    None => self.describe_new(request, &address, volume.size()).await,
                };
            }
            // Start again: nothing shows whether an interrupted mkfs finished, and nobody has had the volume yet. A
            // clone is waited for instead, and a restore that has its data is `InDoubt` and is resumed.
            let is_same_clone =
                |begun| matches!(request.origin, Some(ContentSource::Volume(_))) && begun == request.origin_text();
            if progress == Progress::Incomplete && definition.begun_from().is_some_and(|begun| !is_same_clone(begun)) {
                self.remove(definition).await?;
                existing = self.api.definition(&request.resource).await?;
            }
        }
        if existing.as_ref().is_some_and(|definition| definition.flags.is_deleted()) {
            return Err(LinstorError::StillRunning(format!("deleting an earlier {}", request.resource)).into());
        }

        let outcome = async { self.build(&self.plan(request).await?, existing.as_ref()).await };
        match outcome.await {
            Err(error) if matches!(error.kind(), ErrorKind::Retry | ErrorKind::Unreachable) => Err(error),
            Err(error)
                if existing.is_none_or(|found| found.progress() == Progress::Incomplete || !found.has_volumes()) =>
            {
                self.abandon(&request.resource).await.and(Err(error))
            }
            Err(error) if error.proves_absence() => {
                let kept = "its definition may hold data and is kept until `linstor resource-definition delete`";
                Err(LinstorError::LeftAlone(format!("{} is unfinished: {error}; {kept}", request.resource)).into())
            }
            outcome => outcome,
        }
    }

    async fn plan<'a>(&self, request: &'a CreateRequest) -> Result<Plan<'a>> {
        let (source, volume) = match &request.origin {
            None => (None, None),
            Some(ContentSource::Snapshot(id)) => {
                let (snapshot, volume) = self.snapshot_for(request, id).await?;
                (Some(Source::Snapshot(snapshot)), Some(volume))
            }
            Some(ContentSource::Volume(id)) => {
                let address = Address::of(id)?;
                let (_, volume) = self.api.volume(&address).await?;
                (Some(Source::Volume(address.resource)), Some(volume))
            }
        };
        let size = request.options.size_within(request.size, volume.as_ref().map(VolumeDefinition::size))?;
        let address = Address { resource: request.resource.clone(), number: volume.map_or(0, |one| one.volume_number) };
        Ok(Plan { request, address, size, source })
    }

    async fn build(&self, plan: &Plan<'_>, existing: Option<&Definition>) -> Result<Volume> {
        let Plan { request, address, .. } = plan;
        let rules = self.define(plan, existing).await?;
        match &plan.source {
            None if existing.is_some_and(|definition| definition.volume(0).is_some()) => {}
            None => self.define_volume(plan).await?,
            Some(Source::Snapshot(snapshot)) => self.restore(plan, snapshot).await?,
            Some(Source::Volume(source)) => self.await_clone(request, source).await?,
        }
        let size = self.fit(plan).await?;
        self.place(request, &rules).await?;
        self.finish(request).await?;
        self.describe_new(request, address, size).await
    }

    /// Makes the definition, which for a clone also starts the copy.
    async fn define(&self, plan: &Plan<'_>, existing: Option<&Definition>) -> Result<Filter> {
        let CreateRequest { resource, options, .. } = plan.request;
        let _joining = self.groups.read().await;
        let (rules, group) = (options.group.ensure(&self.api).await?, &*options.group.name);
        let unfinished = json!({ property::UNFINISHED: plan.request.origin_text() });
        match (existing, &plan.source) {
            (None, Some(Source::Volume(source))) => self.start_clone(plan.request, source, &rules).await?,
            (None, _) => {
                let definition = json!({ "name": **resource, "resource_group_name": group, "props": unfinished });
                self.api.post(&[DEFINITIONS], json!({ "resource_definition": definition })).await?;
            }
            (Some(kept), Some(Source::Volume(_))) if !kept.progress().is_under_way() => {
                return Err(plan.request.taken("history, kept for its snapshots or made by hand"));
            }
            // The definition is left over from a deleted volume that has snapshots.
            (Some(kept), _) if !kept.has_volumes() => {
                let change = json!({
                    "resource_group": group, "override_props": unfinished, "delete_props": [property::COMPLETED_BY],
                });
                self.api.put(&[DEFINITIONS, resource], change).await?;
            }
            // Only a driver uses a group that is named by a hash.
            (Some(other), _) if !other.is_made_by_a_driver() && !group::is_hashed(&other.resource_group_name) => {
                return Err(plan.request.taken("maker than a CSI driver"));
            }
            (Some(other), _) if other.begun_from().is_some_and(|its| its != plan.request.origin_text()) => {
                return Err(plan.request.taken("source"));
            }
            // It joins its group once it is complete.
            (Some(clone), _) if clone.has_clone_mark() => {}
            // Upstream began it, or it may have been in use. It is finished as it is, and never torn down.
            (Some(begun), _) if options.group.name.is(&begun.resource_group_name) => {}
            (Some(_), _) => return Err(plan.request.taken("resource group")),
        }
        Ok(rules)
    }

    /// The first satellite to get a replica runs mkfs, as the properties tell it to.
    async fn define_volume(&self, plan: &Plan<'_>) -> Result<()> {
        let VolumeOptions { filesystem, format_options, .. } = &plan.request.options;
        let format = |name| json!({ property::FILESYSTEM: name, property::FORMAT_OPTIONS: format_options });
        let props = filesystem.map_or(json!({}), |kind| format(kind.name()));
        let volume = json!({ "volume_number": 0, "size_kib": plan.size.0 / KIB, "props": props });
        let path = [DEFINITIONS, &plan.address.resource, "volume-definitions"];
        Ok(self.api.post(&path, json!({ "volume_definition": volume })).await?)
    }

    /// Restores onto one node. DRBD fills the other replicas from there.
    async fn restore(&self, plan: &Plan<'_>, snapshot: &Snapshot) -> Result<()> {
        let target = &plan.address.resource;
        let node = self.best_of(&snapshot.nodes, plan.request).await?;
        let path = |step| [DEFINITIONS, &snapshot.resource_name, step, &snapshot.name];
        if self.api.definition(target).await?.is_none_or(|definition| !definition.has_volumes()) {
            self.api.post(&path("snapshot-restore-volume-definition"), json!({ "to_resource": **target })).await?;
        }
        if self.api.replicas(target).await?.is_empty() {
            let onto = json!({ "to_resource": **target, "nodes": [node] });
            return Ok(self.api.post(&path("snapshot-restore-resource"), onto).await?);
        }
        // An earlier call began the restore, and never got the reply.
        let has_data = |replicas: &Vec<Replica>| replicas.iter().any(Replica::serves_data);
        let replicas = poll(COPY_TIMEOUT, || self.api.replicas(target), has_data).await?;
        if has_data(&replicas) { Ok(()) } else { Err(LinstorError::still_filling("restoring", target).into()) }
    }

    /// Grows a copy to the planned size, and removes the other volumes that came with its source's resource.
    async fn fit(&self, Plan { address, size, source, .. }: &Plan<'_>) -> Result<Size> {
        let vanished = || LinstorError::Failed(format!("defining {}", address.resource));
        let definition = self.api.definition(&address.resource).await?.ok_or_else(vanished)?;
        for other in definition.volumes().filter(|one| source.is_some() && one.volume_number != address.number) {
            self.remove_volume(&address.resource, other.volume_number).await?;
        }
        let volume = definition.volume(address.number).ok_or_else(vanished)?;
        let size = volume.size().max(*size);
        self.resize(address, volume, size).await.map(|()| size)
    }

    /// Marks the volume as finished, unless it awaits an import. The same request drops the properties that a copy
    /// inherited but that were true only of its source.
    async fn finish(&self, request: &CreateRequest) -> Result<()> {
        use property::{
            CLAIM_NAME, CLAIM_NAMESPACE, LEGACY, MANY_NODES, ORIGIN, REQUESTED_NAME, TWO_PRIMARIES, UNFINISHED,
        };
        let mut set = Properties::from([match request.importer {
            Some(_) => (UNFINISHED.into(), request.origin_text()),
            None => completion(),
        }]);
        if let Some((namespace, name)) = request.options.claim() {
            set.extend([(CLAIM_NAMESPACE.into(), namespace.into()), (CLAIM_NAME.into(), name.into())]);
        }
        set.extend(request.is_named_after_claim().then(|| (REQUESTED_NAME.into(), request.name.as_str().into())));
        set.extend(request.origin.as_ref().map(|_| (ORIGIN.into(), request.origin_text())));
        set.extend(request.options.limits.clone());
        set.extend(request.options.is_exported.then(|| (MANY_NODES.into(), "true".into())));
        // A copy has inherited the holders of its source.
        let copy = OptionFuture::from(request.origin.as_ref().map(|_| self.api.definition(&request.resource))).await;
        let inherited = copy.transpose()?.flatten().map(|copy| copy.props).unwrap_or_default();
        let (limits, clone_mark) = (qos::properties(), property::unfinished_clone(&request.resource));
        let mut stale = vec![UNFINISHED, ORIGIN, CLAIM_NAME, CLAIM_NAMESPACE, LEGACY, REQUESTED_NAME, TWO_PRIMARIES];
        stale.extend(limits.iter().chain([&clone_mark]).map(String::as_str));
        let is_of_source = |key: &&str| key.starts_with(property::HOLDER_ON) || *key == MANY_NODES;
        stale.extend(inherited.keys().map(String::as_str).filter(is_of_source));
        stale.retain(|key| !set.contains_key(*key));
        Ok(self.api.set_properties(&request.resource, set, &stale).await?)
    }

    async fn abandon(&self, resource: &ObjectName) -> Result<()> {
        match self.api.definition(resource).await? {
            Some(definition) if definition.begun_from().is_some() => self.remove(&definition).await,
            _ => Ok(()),
        }
    }

    async fn describe_new(&self, request: &CreateRequest, address: &Address, size: Size) -> Result<Volume> {
        let (origin, context) = (request.origin.clone(), request.options.context.clone());
        Ok(Volume { size, origin, context, topology: self.reach(request).await?, ..Volume::new(address.id()) })
    }
}

/// A volume that is being imported is built like any other, but marked as finished only once it is filled.
impl Cluster {
    /// Gives `None` unless the name is free or its volume is one that stowage left unfinished. `create_over` would
    /// resume or return any other volume.
    pub async fn begin_import(&self, request: &CreateRequest) -> Result<Option<Volume>> {
        let existing = self.api.definition(&request.resource).await?;
        let is_leftover = |found: &Definition| found.progress() == Progress::Incomplete && found.begun_from().is_some();
        if existing.as_ref().is_some_and(|found| found.has_volumes() && !is_leftover(found)) {
            return Ok(None);
        }
        self.create_over(request, existing).await.map(Some)
    }

    pub async fn finish_import(&self, address: &Address, importer: &Holder) -> Result<bool> {
        if !self.is_import_of(address, importer).await? {
            return Ok(false);
        }
        self.api.set_properties(&address.resource, [completion()].into(), &[property::UNFINISHED]).await?;
        Ok(true)
    }

    pub async fn discard_import(&self, address: &Address, importer: &Holder) -> Result<()> {
        if self.is_import_of(address, importer).await? { self.delete(address).await } else { Ok(()) }
    }

    async fn is_import_of(&self, address: &Address, importer: &Holder) -> Result<bool> {
        Ok(self.api.definition(&address.resource).await?.and_then(|found| found.importer()).as_ref() == Some(importer))
    }
}

/// The property that marks a volume as finished.
fn completion() -> (String, String) {
    (property::COMPLETED_BY.into(), COMPLETED_BY_US.into())
}
