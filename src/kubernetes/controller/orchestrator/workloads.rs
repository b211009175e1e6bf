//! Which volumes are used together, and where their pods could run.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::ListParams;

use super::api::{Cluster, Known};
use super::fit::{self, Host};
use crate::kubernetes::controller::summary::claim::volume_of;
use crate::kubernetes::controller::{Key, Result, pods, topology};
use crate::pool;
use crate::volume::{NodeLabel, VolumeId, Workload};

/// What is the same for every namespace.
struct Site {
    hosts: Vec<Host>,
    registered: BTreeMap<String, NodeLabel>,
    classes: Vec<StorageClass>,
    from: Option<NodeLabel>,
}

struct Namespace<'a> {
    site: &'a Site,
    pods: Vec<Pod>,
    /// By the names of their claims.
    bound: BTreeMap<String, &'a Known>,
}

pub async fn find(cluster: &Cluster, ids: &[VolumeId]) -> Result<Vec<Workload>> {
    let Some(first) = ids.first() else { return Ok(Vec::new()) };
    let (known, registered, classes) = tokio::try_join!(cluster.known(), cluster.registered(), cluster.classes())?;
    let hosts = cluster.all(|node| Some(Host::of(node))).await?;
    let site = &Site { hosts, registered, classes, from: pool::Key::node_in(first.as_str()) };
    let by_name: BTreeMap<_, _> = known.iter().map(|it| (it.name.as_str(), it)).collect();
    let ids: BTreeSet<_> = ids.iter().map(VolumeId::as_str).collect();
    let is_asked = |volume: &Known| volume.handle.as_deref().is_some_and(|handle| ids.contains(handle));
    let claims = known.iter().filter(|it| is_asked(it)).filter_map(|it| it.claim.as_ref());

    let mut workloads = Vec::new();
    for name in claims.map(|claim| claim.namespace.clone()).collect::<BTreeSet<_>>() {
        let pair = |claim: PersistentVolumeClaim| {
            let volume = *by_name.get(volume_of(&claim)?)?;
            (volume.claim == Some(Key::of(&claim))).then(|| (claim.name_any(), volume))
        };
        let bound = pods::list(&cluster.claims(&name), ListParams::default(), pair).await?.into_iter().collect();
        let namespace = Namespace { site, pods: pods::living(&cluster.client, &name).await?, bound };
        let mut taken = BTreeSet::new();
        for (claim, volume) in &namespace.bound {
            if is_asked(volume) && !taken.contains(claim) {
                let group = namespace.group_of(claim);
                workloads.push(namespace.workload(&group));
                taken.extend(group);
            }
        }
    }
    Ok(workloads)
}

impl Namespace<'_> {
    /// The id of a claim's volume, if it lies on the node that is left.
    fn leaving(&self, claim: &str) -> Option<VolumeId> {
        let handle = self.bound.get(claim)?.handle.clone()?;
        (pool::Key::node_in(&handle) == self.site.from).then(|| VolumeId::made(handle))
    }

    /// The claims that must stay with this one, and those that must stay with them.
    fn group_of(&self, claim: &str) -> BTreeSet<String> {
        let uses: Vec<_> = self.pods.iter().map(pods::claims).collect();
        let is_unused = |claim: &String| !uses.iter().any(|claims| claims.contains(claim));
        let (mut group, mut open) = (BTreeSet::new(), vec![claim.to_owned()]);
        while let Some(claim) = open.pop() {
            if self.leaving(&claim).is_none() || !group.insert(claim.clone()) {
                continue;
            }
            open.extend(uses.iter().filter(|claims| claims.contains(&claim)).flatten().cloned());
            if let Some(replica) = replica_of(&claim).filter(|_| is_unused(&claim)) {
                open.extend(self.bound.keys().filter(|it| replica_of(it) == Some(replica) && is_unused(it)).cloned());
            }
        }
        group
    }

    fn workload(&self, group: &BTreeSet<String>) -> Workload {
        let Site { hosts, registered, classes, from } = self.site;
        let (users, others): (Vec<_>, Vec<_>) =
            self.pods.iter().partition(|pod| pods::claims(pod).iter().any(|claim| group.contains(claim)));
        let claims = users.iter().flat_map(|pod| pods::claims(pod)).chain(group.iter().cloned());
        let volumes: Vec<_> = claims.filter_map(|claim| self.bound.get(&claim).copied()).collect();
        let old = hosts.iter().find(|host| registered.get(&host.name) == from.as_ref());

        let suits = |host: &&Host| {
            let allows = |volume: &&Known| {
                let class = classes.iter().find(|class| class.metadata.name == volume.class);
                volume.affinity.as_ref().is_none_or(|affinity| host.matches(affinity))
                    && class.is_none_or(|class| topology::allows(class, &host.labels))
            };
            // With no pod to ask, a taint that the old node has too is taken to be tolerated.
            let is_tolerated = !users.is_empty() || host.has_only_taints_of(old);
            host.is_open
                && is_tolerated
                && volumes.iter().all(allows)
                && users.iter().all(|pod| host.admits(pod) && fit::suits_neighbours(pod, host, &others, hosts))
        };
        Workload {
            volumes: group.iter().filter_map(|claim| self.leaving(claim)).collect(),
            names: users.iter().map(|pod| pods::label(pod)).collect(),
            nodes: Some(hosts.iter().filter(suits).filter_map(|host| registered.get(&host.name).cloned()).collect()),
        }
    }
}

/// A StatefulSet names its claims `<template>-<set>-<ordinal>`. While it is scaled down, only that shows which belong
/// to one pod. A false match merely keeps two volumes together.
fn replica_of(claim: &str) -> Option<(&str, u32)> {
    let mut parts = claim.rsplit('-');
    let (ordinal, set, _template) = (parts.next()?.parse().ok()?, parts.next()?, parts.next()?);
    Some((set, ordinal))
}
