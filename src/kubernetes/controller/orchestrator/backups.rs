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
use crate::kubernetes::controller::secrets::RESERVED_PREFIX;
use crate::kubernetes::controller::summary::claim::{SELECTED_NODE, volume_name, volume_of};
use crate::kubernetes::controller::summary::volume::{claim_of, own_source};
use crate::kubernetes::controller::{Error, Key, Result, capability, class, manifest, pods};
use crate::pool;
use crate::volume::{AccessMode, CLASS_PARAMETER, Claim, ClaimObjects, Parameters, Policy, Volume, VolumeId};

const SCHEDULE: &str = "stowage.csi/backup-schedule";
const KEEP: &str = "stowage.csi/backup-keep";

/// A claim's annotations come before its class's parameters.
pub async fn policies(cluster: &Cluster) -> Result<BTreeMap<VolumeId, Policy>> {
    let of_claim = |claim: PersistentVolumeClaim| {
        let given = |name| annotation(&claim, name).filter(|text| !text.trim().is_empty()).map(str::to_owned);
        let policy = Policy { schedule: given(SCHEDULE), keep: given(KEEP) };
        (!policy.is_empty()).then_some((volume_of(&claim)?.to_owned(), Key::of(&claim), policy))
    };
    let (known, classes, wishes) = tokio::try_join!(cluster.known(), cluster.classes(), cluster.all(of_claim))?;
    // Anyone can write the name of a volume into a claim, so the volume must name the claim too.
    let wishes: BTreeMap<_, _> =
        wishes.into_iter().map(|(volume, claim, policy)| ((volume, Some(claim)), policy)).collect();
    let of_class = |name: &Option<String>| {
        let class = classes.iter().find(|class| class.metadata.name == *name)?;
        Some(Policy::as_given(&Parameters::from(class.parameters.clone()?)))
    };
    let policies = known.into_iter().filter_map(|it| {
        let wish = wishes.get(&(it.name, it.claim)).cloned().unwrap_or_default();
        Some((VolumeId::made(it.handle?), wish.or(of_class(&it.class).unwrap_or_default())))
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
        names.chain([("pv/name", volume.name_any())]).map(|(name, value)| (format!("{RESERVED_PREFIX}{name}"), value)),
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
        let namespace = Namespace {
            metadata: ObjectMeta { name: Some(key.namespace.clone()), ..Default::default() },
            ..Default::default()
        };
        match Api::all(cluster.client.clone()).create(&PostParams::default(), &namespace).await.map_err(Error::from) {
            Err(error) if !error.is_conflict() => return Err(error),
            _ => return Ok(api.create(&PostParams::default(), &fresh_claim(claim, name)).await.map(drop)?),
        }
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

pub async fn recover(cluster: &Cluster, lost: &VolumeId, to: &Volume, saved: Option<&Claim>) -> Result<()> {
    if is_known(cluster, lost).await? {
        // The pods go first, since a repeat would not come back for them. Their successors wait for the volume.
        end_pods_on_lost_node(cluster, lost).await?;
        return moving::rebind(cluster, lost, to).await;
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

/// A dead kubelet never confirms a pod's end, and a StatefulSet would wait for that for ever.
async fn end_pods_on_lost_node(cluster: &Cluster, lost: &VolumeId) -> Result<()> {
    let found = objects(claim(cluster, lost).await?.as_ref()).and_then(|(volume, claim)| claim.and(claim_of(&volume)));
    let Some((key, node)) = found.zip(pool::Key::node_in(lost.as_str())) else { return Ok(()) };
    let (registered, api) =
        (cluster.registered().await?, Api::<Pod>::namespaced(cluster.client.clone(), &key.namespace));
    let is_there = |name: &str| registered.get(name).is_none_or(|its| *its == node);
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

fn fresh_claim(claim: PersistentVolumeClaim, volume: String) -> PersistentVolumeClaim {
    let mut spec = claim.spec.unwrap_or_default();
    (spec.volume_name, spec.data_source, spec.data_source_ref) = (Some(volume), None, None);
    PersistentVolumeClaim { metadata: fresh(claim.metadata), spec: Some(spec), status: None }
}

/// Leaves out all that Kubernetes noted of the old object. An owner that no longer exists would get the new one deleted.
fn fresh(ObjectMeta { name, namespace, labels, mut annotations, .. }: ObjectMeta) -> ObjectMeta {
    let is_stale = |name: &str| name.starts_with("pv.kubernetes.io/") || name == SELECTED_NODE;
    annotations.iter_mut().for_each(|all| all.retain(|name, _| !is_stale(name)));
    ObjectMeta { name, namespace, labels, annotations, ..Default::default() }
}
