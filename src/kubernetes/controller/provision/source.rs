//! What a new volume is a copy of: checking that the claim may copy it, and keeping it while the copy is made.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::csi::proto::VolumeContentSource;
use crate::csi::proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use crate::kubernetes::controller::{
    Ability, Context, Error, Result,
    capability::is_block,
    metadata::{Object, add_finalizer, annotation, is_deleted, remove_finalizer},
    quantity,
    secrets::is_object_name,
    snapshots::{GROUP as SNAPSHOT_GROUP, snapshot_kind},
};

const ALLOW_MODE_CHANGE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    PersistentVolumeClaim,
    VolumeSnapshot,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    kind: Kind,
    namespace: String,
    name: String,
    /// The driver's id for it.
    handle: String,
}

/// The API server mirrors `dataSource` in `dataSourceRef`, which alone can name other kinds.
pub fn is_for_populator(claim: &PersistentVolumeClaimSpec) -> bool {
    let source = claim.data_source_ref.as_ref();
    source.is_some_and(|source| Kind::named(source.api_group.as_deref(), &source.kind).is_none())
}

impl Kind {
    fn named(group: Option<&str>, kind: &str) -> Option<Self> {
        match (group.unwrap_or_default(), kind) {
            ("", "PersistentVolumeClaim") => Some(Self::PersistentVolumeClaim),
            (SNAPSHOT_GROUP, "VolumeSnapshot") => Some(Self::VolumeSnapshot),
            _ => None,
        }
    }

    fn finalizer(self) -> &'static str {
        match self {
            Self::PersistentVolumeClaim => "provisioner.storage.kubernetes.io/cloning-protection",
            Self::VolumeSnapshot => "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection",
        }
    }
}

impl Source {
    pub async fn of(context: &Context, claim: &PersistentVolumeClaim) -> Result<Option<Self>> {
        let Some(spec) = &claim.spec else { return Ok(None) };
        let Some(given) = &spec.data_source else {
            let problem = "a source in another namespace is not supported; name one in dataSource";
            return if spec.data_source_ref.is_some() { Err(Error::unusable(problem)) } else { Ok(None) };
        };
        let kind = Kind::named(given.api_group.as_deref(), &given.kind).filter(|_| is_object_name(&given.name));
        let kind = kind.ok_or_else(|| Error::unusable("dataSource names no claim or VolumeSnapshot; correct it"))?;
        let namespace = claim.namespace().unwrap_or_default();
        let mut source = Self { kind, namespace, name: given.name.clone(), handle: String::new() };
        let wants_block = is_block(spec.volume_mode.as_deref());
        let (handle, size) = match kind {
            Kind::PersistentVolumeClaim => source.inspect_claim(context, wants_block).await?,
            Kind::VolumeSnapshot => source.inspect_snapshot(context, wants_block).await?,
        };
        if quantity::requested(claim)? < size {
            let size = quantity::quantity(size).0;
            return Err(source.refusal(&format!("is larger than this claim; request at least {size}")));
        }
        source.handle = handle;
        Ok(Some(source))
    }

    pub fn to_csi(&self) -> VolumeContentSource {
        let source = match self.kind {
            Kind::PersistentVolumeClaim => Type::Volume(VolumeSource { volume_id: self.handle.clone() }),
            Kind::VolumeSnapshot => Type::Snapshot(SnapshotSource { snapshot_id: self.handle.clone() }),
        };
        VolumeContentSource { r#type: Some(source) }
    }

    pub fn has_moved(&self, context: &Context) -> bool {
        self.kind == Kind::PersistentVolumeClaim && context.id_after_move(&self.handle).is_some()
    }

    /// An object that is already being deleted takes no new finalizer.
    pub async fn protect(&self, context: &Context) -> Result<()> {
        let api = self.api(context);
        if let Some(object) = api.get_opt(&self.name).await?.filter(|object| !is_deleted(object)) {
            add_finalizer(&api, &object, self.kind.finalizer()).await?;
        }
        Ok(())
    }

    pub async fn release(&self, context: &Context) -> Result<()> {
        let api = self.api(context);
        let Some(object) = api.get_opt(&self.name).await? else { return Ok(()) };
        remove_finalizer(&api, &object, self.kind.finalizer()).await
    }

    /// Gives the handle and the least size of a copy.
    async fn inspect_claim(&self, context: &Context, wants_block: bool) -> Result<(String, i64)> {
        self.require(context.driver.can(Ability::CloneVolume), "cannot be cloned by this driver; use a snapshot")?;
        let claim = self.fetch(context.claim_api(&self.namespace)).await?;

        let unbound = || self.refusal("is not bound yet; the copy starts when it is");
        let name = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref()).filter(|name| is_object_name(name));
        let volume = context.volumes.api.get_opt(name.ok_or_else(unbound)?).await?.ok_or_else(unbound)?;
        // Anyone can write `volumeName`. Only the volume's own reference shows that it belongs to the claim.
        let is_its_own = |uid: Option<String>| uid.is_some() && uid == claim.uid();
        let spec = volume.spec.as_ref().filter(|spec| is_its_own(spec.claim_ref.clone().and_then(|owner| owner.uid)));
        let spec = spec.ok_or_else(unbound)?;
        let own = context.own_source(&volume).ok_or_else(|| self.foreign())?;
        self.require(is_block(spec.volume_mode.as_deref()) == wants_block, "has another volumeMode; use the same")?;
        Ok((own.volume_handle.clone(), quantity::requested(&claim)?))
    }

    async fn inspect_snapshot(&self, context: &Context, wants_block: bool) -> Result<(String, i64)> {
        self.require(context.driver.can(Ability::CreateDeleteSnapshot), "cannot be restored by this driver")?;
        let snapshot = self.fetch(self.api(context)).await?;

        let unready = || self.refusal("is not ready yet; the copy starts when it is");
        let status = &snapshot.data["status"];
        let bound = status["boundVolumeSnapshotContentName"].as_str().filter(|_| status["readyToUse"] == true);
        let contents = Api::<DynamicObject>::all_with(context.client.clone(), &snapshot_kind("VolumeSnapshotContent"));
        let content = contents.get(bound.filter(|name| is_object_name(name)).ok_or_else(unready)?).await?;
        let spec = &content.data["spec"];
        let is_its_own = spec["volumeSnapshotRef"]["uid"].as_str() == snapshot.metadata.uid.as_deref();
        self.require(is_its_own, "points at the content of another snapshot; name another")?;
        if spec["driver"] != context.settings.driver.as_str() {
            return Err(self.foreign());
        }
        let keeps_mode = spec["sourceVolumeMode"].as_str().is_none_or(|mode| is_block(Some(mode)) == wants_block);
        let may_change = annotation(&content, ALLOW_MODE_CHANGE).is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let remedy = format!("has another volumeMode; use the same, or set {ALLOW_MODE_CHANGE}=true on its content");
        self.require(keeps_mode || may_change, &remedy)?;

        let handle = content.data["status"]["snapshotHandle"].as_str().ok_or_else(unready)?;
        let size = serde_json::from_value(status["restoreSize"].clone()).ok();
        Ok((handle.into(), size.as_ref().map_or(Ok(0), quantity::bytes)?))
    }

    async fn fetch<K: Object>(&self, api: Api<K>) -> Result<K> {
        let object = api.get_opt(&self.name).await?;
        let object = object.ok_or_else(|| self.refusal("does not exist; create it, or name another"))?;
        self.require(!is_deleted(&object), "is being deleted; name another").map(|()| object)
    }

    fn api(&self, context: &Context) -> Api<DynamicObject> {
        let resource = match self.kind {
            Kind::PersistentVolumeClaim => ApiResource::erase::<PersistentVolumeClaim>(&()),
            Kind::VolumeSnapshot => snapshot_kind("VolumeSnapshot"),
        };
        Api::namespaced_with(context.client.clone(), &self.namespace, &resource)
    }

    fn require(&self, holds: bool, problem: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.refusal(problem)) }
    }

    fn foreign(&self) -> Error {
        self.refusal("belongs to another driver; use a StorageClass of that driver")
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::unusable(format!("the source, {:?} {}, {problem}", self.kind, self.name))
    }
}
