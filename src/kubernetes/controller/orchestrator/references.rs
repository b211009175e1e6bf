//! The objects that refer to this driver's volumes and snapshots, and the pods that use them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::api::{Cluster, Known};
use crate::doctor::shell_word;
use crate::kubernetes::controller::snapshots::{VolumeSnapshotContent, bound_snapshot};
use crate::kubernetes::controller::{Key, Result, pods};
use crate::volume::Reference;

/// A kind of object, as people and as `kubectl` call it.
struct Kind(&'static str, &'static str);

pub async fn to_volumes(cluster: &Cluster) -> Result<Vec<Reference>> {
    let of_volume = |Known { name, handle, claim, is_released, .. }| {
        Some(match claim.filter(|_| !is_released) {
            Some(claim) => namespaced(handle?, Kind("claim", "pvc"), &claim),
            None => unbound(handle?, Kind("PersistentVolume", "pv"), &name),
        })
    };
    Ok(cluster.known().await?.into_iter().filter_map(of_volume).collect())
}

pub async fn to_snapshots(cluster: &Cluster) -> Result<Vec<Reference>> {
    let of_content = |content: VolumeSnapshotContent| {
        let handle = content.status.snapshot_handle.clone().or(content.spec.source.snapshot_handle.clone());
        let handle = handle.filter(|_| content.spec.driver == cluster.settings.driver)?;
        Some(match bound_snapshot(&content) {
            Some(snapshot) => namespaced(handle, Kind("VolumeSnapshot", "volumesnapshot"), &snapshot),
            None => unbound(handle, Kind("VolumeSnapshotContent", "volumesnapshotcontent"), &content.name_any()),
        })
    };
    match cluster.all(of_content).await {
        // The cluster lacks the definitions.
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        listed => listed,
    }
}

pub async fn users(cluster: &Cluster) -> Result<BTreeMap<String, Vec<String>>> {
    let placed = ListParams::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
    let uses = |pod: Pod| Some((pod.namespace()?, pods::claims(&pod), pods::label(&pod))).filter(|it| !it.1.is_empty());
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for (namespace, claims, pod) in pods::list(&Api::all(cluster.client.clone()), placed, uses).await? {
        for claim in claims {
            users.entry(Key::new(&namespace, &claim).to_string()).or_default().push(pod.clone());
        }
    }
    Ok(users)
}

fn namespaced(id: String, Kind(noun, resource): Kind, key: &Key) -> Reference {
    let [namespace, name] = [&key.namespace, &key.name].map(shell_word);
    let removal = format!("kubectl delete {resource} -n {namespace} {name}");
    Reference { id, known_as: Some(key.to_string()), holder: format!("{noun} {key}"), removal }
}

fn unbound(id: String, Kind(noun, resource): Kind, name: &str) -> Reference {
    Reference {
        id,
        known_as: None,
        holder: format!("{noun} {name}"),
        removal: format!("kubectl delete {resource} {name}"),
    }
}
