//! Which pods of a lost node may be deleted, and which volumes that frees.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Pod, PodSpec, Volume};
use kube::ResourceExt;

use crate::volume::VolumeId;

/// Either annotation opts a pod out, whatever its value. Upstream treats the second one the same way.
const OPT_OUTS: [&str; 2] = ["stowage.csi/ignore-failover", "drbd.linbit.com/ignore-fail-over"];
const MIRROR: &str = "kubernetes.io/config.mirror";

/// A pod that uses volumes of this driver.
pub struct Workload {
    pub pod: Pod,
    pub volumes: BTreeSet<VolumeId>,
    /// Why the pod stays, whatever becomes of those volumes.
    obstacle: Option<String>,
}

impl Workload {
    /// `own_volume` gives the volume of a claim in the pod's namespace, if it is this driver's.
    pub fn of(pod: Pod, own_volume: impl Fn(&str) -> Option<VolumeId>) -> Option<Self> {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let spec = pod.spec.as_ref().filter(|_| !matches!(phase, Some("Succeeded" | "Failed")))?;
        let (mut volumes, mut obstacle) = (BTreeSet::new(), reason_to_stay(&pod));
        for volume in spec.volumes.iter().flatten() {
            if let Some(id) = claim_name(&pod, volume).and_then(|claim| own_volume(&claim)) {
                volumes.insert(id);
            } else if !ends_with_pod(volume) && is_writable(spec, volume) {
                obstacle
                    .get_or_insert(format!("it may still write to its volume {}, which nothing fences", volume.name));
            }
        }
        (!volumes.is_empty()).then_some(Self { pod, volumes, obstacle })
    }

    /// Whether its kubelet has mounted its volumes, and has not been told to end it.
    pub fn is_running(&self) -> bool {
        let phase = self.pod.status.as_ref().and_then(|status| status.phase.as_deref());
        phase == Some("Running") && self.pod.metadata.deletion_timestamp.is_none()
    }

    /// Only a finalizer keeps such a pod, and deleting it again would change nothing.
    pub fn is_force_deleted(&self) -> bool {
        self.pod.metadata.deletion_grace_period_seconds == Some(0)
    }
}

pub fn reason_to_stay(pod: &Pod) -> Option<String> {
    if let Some(name) = OPT_OUTS.iter().find(|name| pod.annotations().contains_key(**name)) {
        return Some(format!("it has the annotation {name}"));
    }
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    match controller.map(|owner| owner.kind.as_str()) {
        _ if pod.annotations().contains_key(MIRROR) => Some("it is a static pod, which runs on this node only".into()),
        Some("DaemonSet") => Some("it belongs to a DaemonSet, which would not run it elsewhere".into()),
        None | Some("Node") => Some("no controller would recreate it".into()),
        Some(_) => None,
    }
}

fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    let generated = volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name));
    generated.or_else(|| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
}

/// A replacement pod gets its own copy of these. A kind that is not listed, or not known yet, counts as shared.
fn ends_with_pod(volume: &Volume) -> bool {
    let Volume { config_map, downward_api, empty_dir, git_repo, projected, secret, .. } = volume;
    let is_from_api = config_map.is_some() || downward_api.is_some() || projected.is_some() || secret.is_some();
    is_from_api || empty_dir.is_some() || git_repo.is_some() || volume.image.is_some()
}

fn is_writable(spec: &PodSpec, volume: &Volume) -> bool {
    let read_only = [
        volume.persistent_volume_claim.as_ref().and_then(|claim| claim.read_only),
        volume.csi.as_ref().and_then(|inline| inline.read_only),
        volume.nfs.as_ref().and_then(|nfs| nfs.read_only),
    ];
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let debuggers = spec.ephemeral_containers.iter().flatten().map(|one| (&one.volume_mounts, &one.volume_devices));
    let mut uses = containers.map(|one| (&one.volume_mounts, &one.volume_devices)).chain(debuggers);
    !read_only.contains(&Some(true))
        && uses.any(|(mounts, devices)| {
            mounts.iter().flatten().any(|mount| mount.name == volume.name && mount.read_only != Some(true))
                || devices.iter().flatten().any(|device| device.name == volume.name)
        })
}

pub struct Plan<'a> {
    pub moved: Vec<&'a Workload>,
    /// The pods that stay, each with the reason.
    pub spared: Vec<(&'a Workload, String)>,
    /// No pod that stays uses these.
    pub freed: BTreeSet<VolumeId>,
}

impl<'a> Plan<'a> {
    /// A pod that stays keeps all its volumes. Pods that share one of them stay too, as they could not start elsewhere.
    pub fn new(workloads: &'a [Workload], lost: &BTreeSet<VolumeId>) -> Self {
        let moved = workloads.iter().filter(|workload| !workload.volumes.is_disjoint(lost)).collect();
        let mut plan = Self { moved, spared: Vec::new(), freed: lost.clone() };
        while let Some((index, reason)) = plan.next_to_stay(lost) {
            let workload = plan.moved.remove(index);
            plan.freed.retain(|volume| !workload.volumes.contains(volume));
            plan.spared.push((workload, reason));
        }
        plan
    }

    fn next_to_stay(&self, lost: &BTreeSet<VolumeId>) -> Option<(usize, String)> {
        self.moved.iter().enumerate().find_map(|(index, workload)| {
            let first_outside = |set| workload.volumes.difference(set).next();
            let unfenced = first_outside(lost).map(|id| format!("the node is not cut off from its volume {id}"));
            let shared = first_outside(&self.freed).map(|id| format!("it shares volume {id} with a pod that stays"));
            Some((index, workload.obstacle.clone().or(unfenced).or(shared)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::seeded;

    fn workload(metadata: Value, source: Value, container: Value) -> Option<Workload> {
        let mut other = source;
        other["name"] = "other".into();
        let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "ours" } }, other]);
        let spec = json!({ "containers": [], "initContainers": [container], "volumes": volumes });
        let pod = serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
        Workload::of(pod, |claim| ["ours", "db-other"].contains(&claim).then(|| claim.parse().unwrap()))
    }

    fn owned_by(kind: &str) -> Value {
        let owner = json!({ "apiVersion": "v1", "kind": kind, "name": "x", "uid": "1", "controller": true });
        json!({ "name": "db", "ownerReferences": [owner] })
    }

    #[test]
    fn only_a_pod_that_would_be_recreated_elsewhere_may_move() {
        let may_move = |metadata| workload(metadata, json!({}), json!({ "name": "a" })).unwrap().obstacle.is_none();
        assert!(["ReplicaSet", "StatefulSet", "Job", "Cluster"].map(owned_by).into_iter().all(may_move));
        assert!(![owned_by("DaemonSet"), owned_by("Node"), json!({})].into_iter().any(may_move));
        for name in OPT_OUTS.into_iter().chain([MIRROR]) {
            let mut metadata = owned_by("ReplicaSet");
            metadata["annotations"] = json!({ name: "" });
            assert!(!may_move(metadata), "{name}");
        }
    }

    #[test]
    fn another_volume_keeps_a_pod_only_if_two_could_write_to_it() {
        let mount =
            |read_only| json!({ "volumeMounts": [{ "name": "other", "mountPath": "/o", "readOnly": read_only }] });
        let device = json!({ "volumeDevices": [{ "name": "other", "devicePath": "/o" }] });
        let claim = |read_only| json!({ "persistentVolumeClaim": { "claimName": "theirs", "readOnly": read_only } });
        for (source, container, stays) in [
            (claim(false), mount(false), true),
            (claim(false), device, true),
            (claim(false), mount(true), false),
            (claim(true), mount(false), false),
            (json!({ "hostPath": { "path": "/" } }), mount(false), true),
            (json!({ "hostPath": { "path": "/" } }), mount(true), false),
            (json!({ "csi": { "driver": "theirs" } }), mount(false), true),
            (json!({ "aKindOfTomorrow": {} }), mount(false), true),
            (json!({ "emptyDir": {} }), mount(false), false),
            (json!({ "ephemeral": {} }), mount(false), false),
        ] {
            let found = workload(owned_by("ReplicaSet"), source.clone(), container.clone()).unwrap();
            assert_eq!(found.obstacle.is_some(), stays, "{source} {container}");
        }
    }

    fn volumes(most: usize) -> impl Strategy<Value = BTreeSet<VolumeId>> {
        prop::collection::btree_set("[a-f]".prop_map(|name| name.parse().unwrap()), 1..=most)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pod_moves_with_all_its_volumes_or_keeps_them_all(
            pods in prop::collection::vec((volumes(2), prop::option::weighted(0.2, "pinned")), 0..6),
            lost in volumes(6),
        ) {
            let workload = |(volumes, obstacle)| Workload { pod: Pod::default(), volumes, obstacle };
            let workloads: Vec<_> = pods.into_iter().map(workload).collect();
            let plan = Plan::new(&workloads, &lost);
            prop_assert!(plan.freed.is_subset(&lost));
            for workload in &workloads {
                if plan.moved.iter().any(|moved| std::ptr::eq(*moved, workload)) {
                    prop_assert!(workload.obstacle.is_none() && workload.volumes.is_subset(&plan.freed));
                } else {
                    prop_assert!(workload.volumes.is_disjoint(&plan.freed));
                }
            }
            if workloads.iter().all(|workload| workload.obstacle.is_none() && workload.volumes.is_subset(&lost)) {
                prop_assert_eq!((plan.moved.len(), &plan.freed), (workloads.len(), &lost));
            }
        }
    }
}
