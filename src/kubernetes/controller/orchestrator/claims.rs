//! Gives a volume that exists to a claim.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, VolumeResourceRequirements,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::{ObjectMeta, PostParams};
use tokio::time::{Instant, sleep};

use super::api::{Cluster, Known};
use crate::kubernetes::controller::{
    Error, Key, Result, capability,
    class::Parameters,
    manifest,
    metadata::{annotation, is_deleted},
    quantity,
    secrets::is_object_name,
    summary::claim::{class_of, volume_name, volume_of},
};
use crate::pool;
use crate::volume::{AccessMode, Description};
use crate::volume::{Binding, Condition, Volume};

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const BINDING_TIME: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

pub fn parse(claim: &str) -> Result<Key> {
    let parts = claim.split_once('/').filter(|(namespace, name)| is_object_name(namespace) && is_object_name(name));
    let bad = || Error::unusable(format!("{claim:?} cannot name a claim; write NAMESPACE/NAME, in lower case"));
    parts.map(|(namespace, name)| Key::new(namespace, name)).ok_or_else(bad)
}

pub async fn hold(cluster: &Cluster, claim: &str, class: Option<&str>) -> Result<()> {
    let (key, known, classes) = (parse(claim)?, cluster.known().await?, cluster.classes().await?);
    let existing = free_claim(cluster, &key, &known).await?;
    let class = class_for(cluster, &classes, existing.as_ref().and_then(class_of).or(class))?;
    if existing.is_none() {
        // This finds a missing namespace, and a missing right.
        let trial = PostParams { dry_run: true, ..Default::default() };
        let created =
            cluster.claims(&key.namespace).create(&trial, &new_claim(&key, class, 1, &Description::default())).await;
        created.map_err(|error| Error::unusable(format!("claim {key} could not be made: {}", Error::from(error))))?;
    }
    cluster.holds.add(&key).await?;
    // The provisioner finishes what it has begun. Its order ends only after the PersistentVolume is made.
    if let Some(name) = existing.and_then(|claim| claim.uid()).map(|uid| volume_name(&uid))
        && (cluster.orders.has(&name).await? || cluster.volumes.get_metadata_opt(&name).await?.is_some())
    {
        cluster.holds.remove(&key).await?;
        return Err(Error::unusable(format!("claim {key} is being given a new volume; delete the claim, and retry")));
    }
    Ok(())
}

pub async fn bind(cluster: &Cluster, volume: &Volume, claim: &str) -> Result<()> {
    let (key, known) = (parse(claim)?, cluster.known().await?);
    let api = cluster.claims(&key.namespace);
    let object = match known.iter().find(|it| is_for(it, volume)) {
        Some(earlier) if earlier.claim.as_ref() == Some(&key) => cluster.volumes.get(&earlier.name).await?,
        Some(Known { name, .. }) => {
            let fix = "set that to Retain and delete it, with its claim";
            return Err(Error::unusable(format!("volume {} has the PersistentVolume {name}; {fix}", volume.id)));
        }
        None => {
            let object = reserve(cluster, volume, &key, &known, &cluster.classes().await?).await?;
            cluster.volumes.create(&PostParams::default(), &object).await?
        }
    };
    let (name, spec) = (object.name_any(), object.spec.unwrap_or_default());
    let (uid, claim) = (spec.claim_ref.and_then(|it| it.uid), api.get_opt(&key.name).await?);
    if uid.is_some() && uid != claim.as_ref().and_then(ResourceExt::uid) {
        return Err(Error::unusable(format!(
            "PersistentVolume {name} was released from an earlier claim {key}; set it to Retain, delete it, and retry"
        )));
    }
    if claim.is_none() {
        let wanted = PersistentVolumeClaimSpec {
            access_modes: spec.access_modes,
            resources: Some(VolumeResourceRequirements { requests: spec.capacity, limits: None }),
            storage_class_name: spec.storage_class_name,
            volume_mode: spec.volume_mode,
            volume_name: Some(name.clone()),
            ..Default::default()
        };
        api.create(&PostParams::default(), &claim_with(&key, wanted)).await?;
    }
    let deadline = Instant::now() + BINDING_TIME;
    while Instant::now() < deadline {
        let claim = api.get(&key.name).await?;
        match (volume_of(&claim), claim.status.as_ref().and_then(|status| status.phase.as_deref())) {
            (Some(other), _) if other != name => return Err(taken(&key, other)),
            (_, Some("Bound")) => return cluster.holds.remove(&key).await,
            _ => sleep(BETWEEN_LOOKS).await,
        }
    }
    Err(Error::unusable(format!(
        "Kubernetes has not yet bound claim {key} to PersistentVolume {name}; see their Events"
    )))
}

/// Whether it stands for the volume, by the id that the volume has on any node.
pub fn is_for(known: &Known, volume: &Volume) -> bool {
    known.handle.as_ref().is_some_and(|handle| pool::Key::in_id(handle) == pool::Key::in_id(volume.id.as_str()))
}

/// Writes a PersistentVolume that only the claim `key` can bind, now or once it is made. Changes nothing.
pub async fn reserve(
    cluster: &Cluster,
    volume: &Volume,
    key: &Key,
    known: &[Known],
    classes: &[StorageClass],
) -> Result<PersistentVolume> {
    if let Condition::Abnormal(problem) = &volume.condition {
        return Err(Error::unusable(problem.clone()));
    }
    let (binding, size) = (&volume.description.binding, i64::from(volume.size));
    let existing = free_claim(cluster, key, known).await?;
    let class = class_for(cluster, classes, existing.as_ref().and_then(class_of).or(binding.class.as_deref()))?;
    if let Some(claim) = &existing {
        check_fits(claim, volume)?;
    }
    let is_guess = existing.is_none();
    let claim = existing.unwrap_or_else(|| new_claim(key, class, size, &volume.description));
    let own_name = volume.description.name.as_deref().filter(|name| name.starts_with("pvc-") && is_object_name(name));
    let own_name = own_name.filter(|name| known.iter().all(|it| it.name != *name));
    let by_key =
        || format!("stowage-{}", pool::Key::in_id(volume.id.as_str()).map(|it| it.to_string()).unwrap_or_default());
    let name = volume_of(&claim).or(own_name).map_or_else(by_key, Into::into);
    // The volume has its filesystem already, whatever the class says.
    let mut parameters = Parameters::of(class)?;
    parameters.fs_type = binding.filesystem.map(|it| it.to_string());
    let mut object = manifest::for_claim(&cluster.settings.driver, name, &claim, class, &parameters)?;
    // With the uid, Kubernetes would release and reclaim it if the claim got another volume first.
    if let Some(reference) = object.spec.as_mut().and_then(|spec| spec.claim_ref.as_mut()) {
        (reference.uid, reference.resource_version) = (None, None);
    }
    if is_guess {
        object.annotations_mut().insert(manifest::GUESSED.into(), "true".into());
    }
    Ok(manifest::describe(object, volume.clone().into()))
}

/// The claim, if it exists. Fails if it has a volume, or is about to get one.
async fn free_claim(cluster: &Cluster, key: &Key, known: &[Known]) -> Result<Option<PersistentVolumeClaim>> {
    if let Some(Known { name, .. }) = known.iter().find(|it| it.is_reserved && it.claim.as_ref() == Some(key)) {
        let fix = "set it to Retain and delete it, or name another claim";
        return Err(Error::unusable(format!("PersistentVolume {name} is reserved for claim {key}; {fix}")));
    }
    let Some(claim) = cluster.claims(&key.namespace).get_opt(&key.name).await? else { return Ok(None) };
    match volume_of(&claim) {
        _ if is_deleted(&claim) => Err(Error::unusable(format!("claim {key} is being deleted; retry once it is gone"))),
        // A claim that was restored without its PersistentVolume names one that does not exist.
        Some(name) if known.iter().any(|it| it.name == name) => Err(taken(key, name)),
        _ => Ok(Some(claim)),
    }
}

fn taken(claim: &Key, volume: &str) -> Error {
    Error::unusable(format!(
        "claim {claim} has the PersistentVolume {volume}; set that to Retain to keep its data, and delete the claim"
    ))
}

fn check_fits(claim: &PersistentVolumeClaim, volume: &Volume) -> Result<()> {
    let (key, Binding { class, is_block, .. }) = (Key::of(claim), &volume.description.binding);
    let wants_block = capability::is_block(claim.spec.as_ref().and_then(|spec| spec.volume_mode.as_deref()));
    // A record with no class may be of an earlier release, which did not note raw devices.
    let may_be_block = *is_block || class.is_none() && volume.description.kind.is_some_and(|kind| kind.is_device());
    let differs = if wants_block { !may_be_block } else { *is_block };
    if differs {
        return Err(Error::unusable(format!(
            "claim {key} has another volumeMode than the volume; make it again with the same"
        )));
    }
    if quantity::requested(claim)? > i64::from(volume.size) {
        let (id, size) = (&volume.id, volume.size);
        return Err(Error::unusable(format!(
            "claim {key} asks for more than the volume's {size}; run `stowage volume resize {id}` with its size, and retry"
        )));
    }
    Ok(())
}

fn class_for<'a>(cluster: &Cluster, classes: &'a [StorageClass], name: Option<&str>) -> Result<&'a StorageClass> {
    let Some(name) = name else { return usual_class(cluster, classes) };
    classes.iter().find(|class| class.name_any() == name).ok_or_else(|| {
        let driver = &cluster.settings.driver;
        Error::unusable(format!(
            "{driver} has no StorageClass {name:?}; create it, or make the claim with one that it has"
        ))
    })
}

/// The cluster's default, or else the chart's own class, or else the only one.
fn usual_class<'a>(cluster: &Cluster, classes: &'a [StorageClass]) -> Result<&'a StorageClass> {
    let charts = format!("stowage-{}", cluster.settings.driver.split('.').next().unwrap_or_default());
    let default = classes.iter().find(|class| annotation(*class, DEFAULT_CLASS) == Some("true"));
    match (default.or(classes.iter().find(|class| class.name_any() == charts)), classes) {
        (Some(class), _) | (None, [class]) => Ok(class),
        (None, []) => Err(Error::unusable(format!("{} has no StorageClass; create one", cluster.settings.driver))),
        (None, _) => Err(Error::unusable("the volume has no StorageClass, and several could do; make the claim first")),
    }
}

fn new_claim(key: &Key, class: &StorageClass, size: i64, volume: &Description) -> PersistentVolumeClaim {
    let mode = match volume.many_nodes {
        Some(AccessMode::ClusterWriters) => "ReadWriteMany",
        Some(_) => "ReadOnlyMany",
        None => "ReadWriteOnce",
    };
    let requests = Some([(quantity::STORAGE.into(), quantity::quantity(size))].into());
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec![mode.into()]),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        storage_class_name: Some(class.name_any()),
        volume_mode: Some(if volume.binding.is_block { "Block" } else { "Filesystem" }.into()),
        ..Default::default()
    };
    claim_with(key, spec)
}

fn claim_with(key: &Key, spec: PersistentVolumeClaimSpec) -> PersistentVolumeClaim {
    let metadata =
        ObjectMeta { namespace: Some(key.namespace.clone()), name: Some(key.name.clone()), ..Default::default() };
    PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
}
