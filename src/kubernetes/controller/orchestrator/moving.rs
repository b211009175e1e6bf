//! Stops the pods of volumes that move, and hands their claims the new copies.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::ResourceExt;

use super::api::Cluster;
use super::eviction::evict;
use crate::kubernetes::controller::metadata::is_deleted;
use crate::kubernetes::controller::parking::{Destination, Parked};
use crate::kubernetes::controller::summary::volume::own_source;
use crate::kubernetes::controller::{Error, Result, pods};
use crate::volume::{NodeId, NodeLabel, Topology, Volume, VolumeId};

/// How long some pods may be down while a budget keeps the others running. It may be waiting for those very pods.
const PARTLY_DOWN: Duration = Duration::from_secs(60);

/// The PersistentVolumes are parked before the pods are evicted, or the scheduler would put the pods' successors
/// straight back. A trial comes before that, so that a claim is not Lost while a budget holds its pod.
pub async fn stop(cluster: &Cluster, ids: &[VolumeId]) -> Result<Option<String>> {
    let (mut volumes, mut has_begun) = (Vec::new(), false);
    for id in ids {
        let parked = cluster.parking.get(id.as_str()).await?.filter(|it| it.handle == id.as_str());
        has_begun |= parked.is_some();
        let found = match parked {
            Some(parked) => Some(parked.volume),
            None => locate(cluster, id).await?,
        };
        volumes.extend(found.map(|volume| (id, volume)));
    }
    let pods = placed_users(cluster, volumes.iter().map(|(_, volume)| volume).collect()).await?;
    if !has_begun {
        for pod in &pods {
            if let Some(obstacle) = evict(&cluster.client, pod, true).await? {
                return Ok(Some(obstacle));
            }
        }
    }
    for (id, volume) in volumes {
        cluster.parking.park(&cluster.parking.record(volume, id.as_str()).await?).await?;
    }
    for (index, pod) in pods.iter().enumerate() {
        if let Some(obstacle) = evict(&cluster.client, pod, false).await? {
            // The budget was spent since the trial, and no pod has been touched.
            if index == 0 && !has_begun {
                resume(cluster, ids).await?;
            } else if is_overdue(cluster, ids) {
                let fix =
                    "a pod that has been evicted cannot start before the move ends, so loosen the budget and retry";
                return Err(Error::unusable(format!("{obstacle}; {fix}")));
            }
            return Ok(Some(obstacle));
        }
    }
    Ok(None)
}

/// Notes that an eviction was refused while the volumes are parked, and says whether that has gone on for too long.
fn is_overdue(cluster: &Cluster, ids: &[VolumeId]) -> bool {
    let mut refusals = cluster.refusals.lock();
    ids.first().is_some_and(|id| refusals.entry(id.clone()).or_insert_with(Instant::now).elapsed() > PARTLY_DOWN)
}

/// Records the volume's PersistentVolume, unless that has been done. `None` if it has none.
pub async fn record(cluster: &Cluster, id: &VolumeId) -> Result<Option<Parked>> {
    if let Some(parked) = cluster.parking.get(id.as_str()).await? {
        return Ok(Some(parked));
    }
    cluster.names.lock().remove(id);
    let Some(volume) = locate(cluster, id).await? else { return Ok(None) };
    cluster.parking.record(volume, id.as_str()).await.map(Some)
}

pub async fn rebind(cluster: &Cluster, from: &VolumeId, to: &Volume) -> Result<()> {
    let Some(parked) = record(cluster, from).await? else { return Ok(()) };
    let label = to.reach().iter().find_map(Topology::node);
    let registered = cluster.registered().await?;
    let node = registered.into_iter().find(|(_, its)| Some(its) == label.as_ref()).map(|(name, _)| name);
    // A pod that was scheduled just as the PersistentVolume went can never start where it is.
    for pod in placed_users(cluster, vec![&parked.volume]).await? {
        if node.is_some() && pods::node(&pod) != node.as_deref() {
            match evict(&cluster.client, &pod, false).await {
                Ok(None) => {}
                outcome => tracing::warn!(pod = pods::label(&pod), ?outcome, "a pod is left on a volume's old node"),
            }
        }
    }
    cluster.parking.put_back(&parked, Some(&Destination { volume: to.clone().into(), node })).await
}

pub async fn resume(cluster: &Cluster, ids: &[VolumeId]) -> Result<()> {
    for id in ids {
        cluster.names.lock().remove(id);
        cluster.refusals.lock().remove(id);
        if let Some(parked) = cluster.parking.get(id.as_str()).await?.filter(|it| it.handle == id.as_str()) {
            cluster.parking.put_back(&parked, None).await?;
        }
    }
    Ok(())
}

/// A pod that has been told to end counts, since it may still have writes to flush. `node` is a name or a CSI id.
pub async fn is_used_on(cluster: &Cluster, id: &VolumeId, node: &NodeLabel) -> Result<bool> {
    cluster.names.lock().retain(|_, name| name.is_some());
    let volume = match locate(cluster, id).await? {
        None => cluster.parking.get(id.as_str()).await?.map(|parked| parked.volume),
        found => found,
    };
    let (users, registered) = (users(cluster, volume.iter().collect()).await?, cluster.registered().await?);
    let is_it =
        |name: &str| name.parse::<NodeId>().is_ok_and(|it| it.label() == *node) || registered.get(name) == Some(node);
    Ok(users.iter().filter_map(pods::node).any(is_it))
}

async fn locate(cluster: &Cluster, id: &VolumeId) -> Result<Option<PersistentVolume>> {
    let is_it = |volume: &PersistentVolume| {
        own_source(&cluster.settings.driver, volume).is_some_and(|source| source.volume_handle == id.as_str())
    };
    let name = cluster.names.lock().get(id).cloned();
    match name {
        Some(None) => return Ok(None),
        Some(Some(name)) => {
            if let Some(volume) = cluster.volumes.get_opt(&name).await?.filter(is_it) {
                return Ok(Some(volume));
            }
        }
        None => {}
    }
    let found = cluster.all(|volume| is_it(&volume).then_some(volume)).await?.pop();
    cluster.names.lock().insert(id.clone(), found.as_ref().map(ResourceExt::name_any));
    Ok(found)
}

/// The pods that have one of the volumes and a node, and have not been told to end.
async fn placed_users(cluster: &Cluster, volumes: Vec<&PersistentVolume>) -> Result<Vec<Pod>> {
    Ok(users(cluster, volumes).await?.into_iter().filter(|pod| pods::node(pod).is_some() && !is_deleted(pod)).collect())
}

async fn users(cluster: &Cluster, volumes: Vec<&PersistentVolume>) -> Result<Vec<Pod>> {
    let mut claims = BTreeMap::<_, Vec<_>>::new();
    for volume in volumes {
        if let Some((_, claim)) = cluster.parking.claim(volume).await? {
            claims.entry(claim.namespace().unwrap_or_default()).or_default().push(claim.name_any());
        }
    }
    let mut users = Vec::new();
    for (namespace, names) in claims {
        let pods = pods::living(&cluster.client, &namespace).await?;
        users.extend(pods.into_iter().filter(|pod| pods::claims(pod).iter().any(|claim| names.contains(claim))));
    }
    Ok(users)
}
