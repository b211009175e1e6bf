//! What a backup keeps of a claim, and making the claim again from that.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::api::Cluster;
use super::moving;
use crate::kubernetes::controller::events::Events;
use crate::kubernetes::controller::metadata::{annotation, is_deleted, merge};
use crate::kubernetes::controller::parking::MOVING;
use crate::kubernetes::controller::summary::claim::{SELECTED_NODE, volume_name, volume_of};
use crate::kubernetes::controller::summary::volume::own_source;
use crate::kubernetes::controller::{Error, Key, Result, capability, class, manifest, pods, quantity};
use crate::pool;
use crate::volume::{
    AccessMode, CLASS_PARAMETER, Claim, ClaimObjects, NodeLabel, ORCHESTRATOR_PREFIX, Parameters, Policy, Volume,
    VolumeId,
};

const SCHEDULE: &str = "stowage.csi/backup-schedule";
const KEEP: &str = "stowage.csi/backup-keep";

/// A claim's annotations come before its class's parameters. An ephemeral volume that neither gives a schedule has none,
/// since no pod could have it back, and each would leave a backup for ever.
pub async fn policies(cluster: &Cluster) -> Result<BTreeMap<VolumeId, Policy>> {
    let of_claim = |claim: PersistentVolumeClaim| {
        let given = |name| annotation(&claim, name).filter(|text| !text.trim().is_empty()).map(str::to_owned);
        let policy = Policy { schedule: given(SCHEDULE), keep: given(KEEP) };
        let is_ephemeral = claim.owner_references().iter().any(|it| it.kind == "Pod" && it.controller == Some(true));
        let fallback = Policy { schedule: is_ephemeral.then(|| "off".into()), keep: None };
        // Anyone can write the name of a volume into a claim, so the volume must name the claim too.
        let names = (volume_of(&claim)?.to_owned(), Some(Key::of(&claim)));
        (is_ephemeral || !policy.is_empty()).then_some((names, (policy, fallback)))
    };
    let (known, classes, of_claims) = tokio::try_join!(cluster.known(), cluster.classes(), cluster.all(of_claim))?;
    let of_claims = BTreeMap::from_iter(of_claims);
    let of_class = |name: &Option<String>| {
        let class = classes.iter().find(|class| class.metadata.name == *name)?;
        Some(Policy::as_given(&Parameters::from(class.parameters.clone()?)))
    };
    let policies = known.into_iter().filter_map(|it| {
        let (own, fallback) = of_claims.get(&(it.name, it.claim)).cloned().unwrap_or_default();
        Some((VolumeId::made(it.handle?), own.or(of_class(&it.class).unwrap_or_default()).or(fallback)))
    });
    Ok(policies.collect())
}

pub async fn claim(cluster: &Cluster, id: &VolumeId) -> Result<Option<Claim>> {
    let is_it = |it: &PersistentVolume| {
        own_source(&cluster.settings.driver, it).is_some_and(|it| it.volume_handle == id.as_str())
    };
    let found = match cluster.all(|volume| is_it(&volume).then_some(volume)).await?.pop() {
        None => cluster.parking.get(id.as_str()).await?.map(|parked| parked.volume),
        found => found,
    };
    let Some(mut volume) = found else { return Ok(None) };
    let (mut claim, spec) =
        (cluster.parking.claim(&volume).await?.map(|(_, claim)| claim), volume.spec.clone().unwrap_or_default());
    let class = cluster.classes().await?.into_iter().find(|class| class.metadata.name == spec.storage_class_name);
    let mut parameters =
        class.and_then(|class| class::Parameters::of(&class).ok()).map(|it| it.for_driver).unwrap_or_default();
    let key = claim.as_ref().map(Key::of);
    let names = key.iter().flat_map(|key| [("pvc/name", key.name.clone()), ("pvc/namespace", key.namespace.clone())]);
    parameters.extend(
        names
            .chain([("pv/name", volume.name_any())])
            .map(|(name, value)| (format!("{ORCHESTRATOR_PREFIX}{name}"), value)),
    );
    parameters.extend(spec.storage_class_name.map(|class| (CLASS_PARAMETER.into(), class)));
    let has_mode = |name: &str| spec.access_modes.iter().flatten().any(|mode| mode == name);
    let modes = [("ReadWriteMany", AccessMode::ClusterWriters), ("ReadOnlyMany", AccessMode::ClusterReaders)];
    (volume.metadata.managed_fields, volume.status) = (None, None);
    claim.iter_mut().for_each(|claim| (claim.metadata.managed_fields, claim.status) = (None, None));
    Ok(Some(Claim {
        known_as: key.map(|key| key.to_string()),
        is_block: capability::is_block(spec.volume_mode.as_deref()),
        filesystem: spec.csi.and_then(|csi| csi.fs_type?.parse().ok()),
        many_nodes: modes.into_iter().find(|(name, _)| has_mode(name)).map(|(_, mode)| mode),
        parameters,
        objects: ClaimObjects::Kubernetes { volume: json!(volume), claim: json!(claim) },
    }))
}

pub async fn report(cluster: &Cluster, claim: &Claim, outcome: std::result::Result<&str, &str>) {
    let Some((volume, claim)) = objects(Some(claim)) else { return };
    let about = claim.map_or_else(|| volume.object_ref(&()), |claim| claim.object_ref(&()));
    let events = Events::new(cluster.client.clone(), &cluster.settings);
    match outcome {
        Ok(news) => events.progress(&about, "BackedUp", news).await,
        Err(problem) => events.warning(&about, "BackupFailed", problem).await,
    }
}

/// A claim that names a PersistentVolume waits for that one, and is given no other.
pub async fn prepare(cluster: &Cluster, lost: &VolumeId, saved: Option<&Claim>) -> Result<()> {
    let Some((volume, Some(claim))) = objects(saved) else { return Ok(()) };
    if is_known(cluster, lost).await? {
        return Ok(());
    }
    let (key, name) = (Key::of(&claim), volume.name_any());
    let api = cluster.claims(&key.namespace);
    let Some(present) = api.get_opt(&key.name).await? else {
        return create_claim(cluster, &key.namespace, &fresh_claim(claim, &volume)?).await;
    };
    let is_being_provisioned = cluster.orders.has(&volume_name(&present.uid().unwrap_or_default())).await?;
    match volume_of(&present) {
        Some(its) if its == name && !is_deleted(&present) => Ok(()),
        None if !is_being_provisioned && !is_deleted(&present) => {
            let change = json!({ "metadata": { "resourceVersion": present.resource_version() }, "spec": { "volumeName": name } });
            merge(&api, &key.name, change).await.map(drop)
        }
        _ => Err(Error::unusable(format!(
            "claim {key} has been given another volume; stop its workload, delete the claim, and run this again"
        ))),
    }
}

/// The namespace is made only if it is missing, since a policy may forbid even the attempt.
async fn create_claim(cluster: &Cluster, namespace: &str, claim: &PersistentVolumeClaim) -> Result<()> {
    let create = async || Result::Ok(cluster.claims(namespace).create(&PostParams::default(), claim).await.map(drop)?);
    match create().await {
        Err(error) if error.is_not_found() => {}
        outcome => return outcome,
    }
    let metadata = ObjectMeta { name: Some(namespace.into()), ..Default::default() };
    let (namespaces, namespace) = (Api::all(cluster.client.clone()), Namespace { metadata, ..Default::default() });
    match namespaces.create(&PostParams::default(), &namespace).await.map_err(Error::from) {
        Err(error) if !error.is_conflict() => Err(error),
        _ => create().await,
    }
}

pub async fn recover(cluster: &Cluster, lost: &VolumeId, to: &Volume, saved: Option<&Claim>) -> Result<()> {
    if is_known(cluster, lost).await? {
        return rebind(cluster, lost, to).await;
    }
    let Some((volume, Some(_))) = objects(saved) else { return Ok(()) };
    let mut spec = volume.spec.clone().unwrap_or_default();
    // The claim is a new object, with a new uid.
    spec.claim_ref.iter_mut().for_each(|claim| (claim.uid, claim.resource_version) = (None, None));
    let mut made = crate::csi::proto::Volume::from(to.clone());
    made.volume_context.extend(spec.csi.iter().flat_map(|csi| csi.volume_attributes.clone()).flatten());
    let mut metadata = fresh(volume.metadata.clone());
    metadata
        .annotations
        .get_or_insert_default()
        .extend(volume.annotations().clone().into_iter().filter(|(name, _)| name.ends_with("provisioned-by")));
    let object = manifest::describe(PersistentVolume { metadata, spec: Some(spec), status: None }, made);
    Ok(cluster.volumes.create(&PostParams::default(), &object).await.map(drop)?)
}

async fn is_known(cluster: &Cluster, id: &VolumeId) -> Result<bool> {
    Ok(cluster.known().await?.iter().any(|it| it.handle.as_deref() == Some(id.as_str())))
}

/// The PersistentVolume is parked before the pods are ended. A node that has just died still looks ready, and the scheduler
/// would put their successors straight back on it.
async fn rebind(cluster: &Cluster, lost: &VolumeId, to: &Volume) -> Result<()> {
    if let Some(node) = pool::Key::node_in(lost.as_str())
        && let Some(parked) = moving::record(cluster, lost).await?
        && let Some((_, claim)) = cluster.parking.claim(&parked.volume).await?
    {
        cluster.parking.park(&parked).await?;
        end_pods(cluster, &Key::of(&claim), &node).await?;
    }
    moving::rebind(cluster, lost, to).await
}

/// A dead kubelet never confirms a pod's end, and a StatefulSet would wait for that for ever.
async fn end_pods(cluster: &Cluster, key: &Key, node: &NodeLabel) -> Result<()> {
    let (registered, api) =
        (cluster.registered().await?, Api::<Pod>::namespaced(cluster.client.clone(), &key.namespace));
    let is_there = |name: &str| registered.get(name).is_none_or(|its| its == node);
    for pod in pods::living(&cluster.client, &key.namespace).await? {
        if pods::node(&pod).is_some_and(is_there) && pods::claims(&pod).contains(&key.name) {
            let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
            match api
                .delete_opt(&pod.name_any(), &DeleteParams { preconditions, ..DeleteParams::default().grace_period(0) })
                .await
                .map_err(Error::from)
            {
                Err(error) if !error.is_conflict() => return Err(error),
                _ => tracing::info!(pod = pods::label(&pod), "deleted a pod of a lost node"),
            }
        }
    }
    Ok(())
}

/// `None` for a backup from another orchestrator.
fn objects(saved: Option<&Claim>) -> Option<(PersistentVolume, Option<PersistentVolumeClaim>)> {
    fn read<K: DeserializeOwned>(object: &Value) -> Option<K> {
        serde_json::from_value(object.clone()).ok()
    }
    let ClaimObjects::Kubernetes { volume, claim } = &saved?.objects else { return None };
    Some((read(volume)?, read(claim)))
}

/// Its source stays, though it is not used again, since applying the claim's manifest could not add it.
fn fresh_claim(claim: PersistentVolumeClaim, volume: &PersistentVolume) -> Result<PersistentVolumeClaim> {
    let capacity = volume.spec.as_ref().and_then(|spec| spec.capacity.clone());
    // One that was still waiting to grow would never be bound.
    let is_too_large = quantity::storage(capacity.as_ref())? < Some(quantity::requested(&claim)?);
    let mut spec = claim.spec.unwrap_or_default();
    spec.volume_name = Some(volume.name_any());
    if is_too_large {
        spec.resources.get_or_insert_default().requests = capacity;
    }
    Ok(PersistentVolumeClaim { metadata: fresh(claim.metadata), spec: Some(spec), status: None })
}

/// Leaves out all that Kubernetes noted of the old object. An owner that no longer exists would get the new one deleted.
fn fresh(ObjectMeta { name, namespace, labels, mut annotations, .. }: ObjectMeta) -> ObjectMeta {
    let is_stale = |name: &str| name.starts_with("pv.kubernetes.io/") || [SELECTED_NODE, MOVING].contains(&name);
    annotations.iter_mut().for_each(|all| all.retain(|name, _| !is_stale(name)));
    ObjectMeta { name, namespace, labels, annotations, ..Default::default() }
}
