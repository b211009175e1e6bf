//! Which satellites get a new volume's replicas. LINSTOR chooses; the topology only narrows its choice.

use serde_json::{Value, json};

use super::error::{Error as LinstorError, Result as LinstorResult, code};
use super::group::Filter;
use super::model::Node;
use super::options::{Manual, Policy, VolumeOptions};
use super::{Cluster, CreateRequest, DEFINITIONS, Labelling, ObjectName, RemoteAccess};
use crate::volume::{Result, Topology};

/// The satellites, and what is needed to match them against a request's topology.
struct Layout<'a> {
    nodes: Vec<Node>,
    labelling: &'a Labelling,
    access: &'a RemoteAccess,
}

impl Layout<'_> {
    fn inside(&self, place: &Topology) -> Vec<String> {
        self.labelling.nodes_in(&self.nodes, std::slice::from_ref(place))
    }

    /// The nodes whose replicas could be used from any of these places, or from anywhere if there are none.
    fn within_reach(&self, places: &[Topology]) -> Vec<String> {
        let around = if places.is_empty() { vec![Topology([].into())] } else { self.access.around(places) };
        self.labelling.nodes_in(&self.nodes, &around)
    }

    /// Sets of nodes for the first replica, best first.
    fn ranked(&self, preferred: &[Topology]) -> Vec<Vec<String>> {
        let near = |place| [self.inside(place), self.within_reach(std::slice::from_ref(place))];
        let mut sets: Vec<Vec<String>> = Vec::new();
        for set in preferred.iter().flat_map(near) {
            if !set.is_empty() && !sets.contains(&set) {
                sets.push(set);
            }
        }
        sets
    }
}

impl Cluster {
    async fn layout<'a>(&self, request: &'a CreateRequest) -> Result<Layout<'a>> {
        let VolumeOptions { labelling, access, .. } = &request.options;
        Ok(Layout { nodes: self.api.satellites().await?, labelling, access })
    }

    /// The replicas that a copy already has count towards the total.
    pub async fn place(&self, request: &CreateRequest, rules: &Filter) -> Result<()> {
        match &request.options.policy {
            Policy::AutoPlace => self.fill_up(&request.resource, rules.replicas()).await,
            Policy::AutoPlaceTopology => self.place_near(request, rules.replicas()).await,
            Policy::FollowTopology => self.place_in_order(request, rules.replicas()).await,
            Policy::Balanced => self.place_balanced(request, rules).await,
            Policy::Manual(manual) => self.place_manually(&request.resource, manual, rules).await,
        }
    }

    async fn place_near(&self, request: &CreateRequest, replicas: usize) -> Result<()> {
        let (layout, resource) = (self.layout(request).await?, &request.resource);
        let allowed = layout.within_reach(&request.placement.requisite);
        let mut diskful = self.diskful(resource).await?;
        let has_any = |diskful: &[String], nodes: &[String]| diskful.iter().any(|node| nodes.contains(node));
        if diskful.len() < replicas || !has_any(&diskful, &allowed) {
            // If no preference can be met, a copy on nodes that are not allowed still needs an allowed replica.
            let last_resort = (!diskful.is_empty()).then(|| allowed.clone());
            for nodes in layout.ranked(&request.placement.preferred).into_iter().chain(last_resort) {
                let one_more = json!({ "node_name_list": nodes, "place_count": 1, "additional_place_count": 1 });
                if has_any(&diskful, &nodes) || fits(self.autoplace(resource, one_more).await)? {
                    break;
                }
            }
            diskful = self.diskful(resource).await?;
        }
        let wanted_here = replicas.min(allowed.len());
        if diskful.len() < wanted_here {
            self.autoplace(resource, json!({ "node_name_list": allowed, "place_count": wanted_here })).await?;
            diskful = self.diskful(resource).await?;
        }
        if !has_any(&diskful, &allowed) {
            return Err(LinstorError::NoPlace.into());
        }
        self.fill_up(resource, replicas).await
    }

    async fn place_in_order(&self, request: &CreateRequest, replicas: usize) -> Result<()> {
        let (layout, resource) = (self.layout(request).await?, &request.resource);
        let wanted = request.placement.preferred.iter().chain(&request.placement.requisite);
        let mut placed = Vec::new();
        for node in wanted.flat_map(|place| layout.inside(place)).collect::<Vec<_>>() {
            if placed.len() < replicas
                && !placed.contains(&node)
                && fits(self.make_available(resource, &node, true).await)?
            {
                placed.push(node);
            }
        }
        if placed.is_empty() && !request.placement.requisite.is_empty() {
            return Err(LinstorError::NoPlace.into());
        }
        self.fill_up(resource, replicas).await
    }

    async fn place_balanced(&self, request: &CreateRequest, rules: &Filter) -> Result<()> {
        let (layout, resource) = (self.layout(request).await?, &request.resource);
        let near = |place| {
            let mut zone = layout.labelling.nodes_in(&layout.nodes, &RemoteAccess::same_zone().around([place]));
            let within_reach = layout.within_reach(std::slice::from_ref(place));
            zone.retain(|node| within_reach.contains(node));
            zone
        };
        let mut sets: Vec<_> = request.placement.preferred.iter().map(near).collect();
        sets.push(layout.within_reach(&request.placement.requisite));
        let (diskful, mut pools) = (self.diskful(resource).await?, self.api.storage_pools().await?);
        pools.retain(|pool| rules.allows(pool));
        pools.sort_by(|one, other| one.share_used().total_cmp(&other.share_used()));
        for nodes in sets {
            if diskful.iter().any(|node| nodes.contains(node)) {
                return self.fill_up(resource, rules.replicas()).await;
            }
            for pool in pools.extract_if(.., |pool| nodes.contains(&pool.node_name)).collect::<Vec<_>>() {
                let one_more = json!({
                    "node_name_list": [pool.node_name], "storage_pool_list": [pool.storage_pool_name],
                    "place_count": 1, "additional_place_count": 1,
                });
                if fits(self.autoplace(resource, one_more).await)? {
                    return self.fill_up(resource, rules.replicas()).await;
                }
            }
        }
        Err(LinstorError::NoPlace.into())
    }

    async fn place_manually(&self, resource: &ObjectName, manual: &Manual, rules: &Filter) -> Result<()> {
        // With only a `clientList`, upstream would give a new volume no disk at all.
        if manual.with_disk.is_empty() && self.diskful(resource).await?.len() < rules.replicas() {
            let nodes = self.api.satellites().await?.into_iter().map(|node| node.name);
            let nodes: Vec<_> = nodes.filter(|node| manual.may_hold_data(node)).collect();
            if nodes.is_empty() {
                return Err(LinstorError::NoPlace.into());
            }
            self.autoplace(resource, json!({ "node_name_list": nodes })).await?;
        }
        let is_drbd = rules.layer_stack.iter().any(|layer| layer == "DRBD") || rules.layer_stack.is_empty();
        let flag = if is_drbd { "DRBD_DISKLESS" } else { "NVME_INITIATOR" };
        let with_disk = manual.with_disk.iter().map(|node| (node, json!([]), rules.storage_pool_list.first()));
        let without = manual.without.iter().map(|node| (node, json!([flag]), manual.diskless_pool.as_ref()));
        for (node, flags, pool) in with_disk.chain(without).collect::<Vec<_>>() {
            let node = self.api.node(node).await?.name;
            // LINSTOR turns a tiebreaker that it has just added into what is asked for.
            if self.api.replicas(resource).await?.iter().any(|one| one.is_on(&node) && !one.is_tiebreaker()) {
                continue;
            }
            let props = pool.map_or(json!({}), |pool| json!({ "StorPoolName": pool }));
            let replica = json!({ "name": **resource, "node_name": node, "flags": flags, "props": props });
            let request = json!({ "resource": replica, "layer_list": rules.layer_stack });
            self.api.post(&[DEFINITIONS, resource, "resources", &node], request).await?;
        }
        Ok(())
    }

    async fn fill_up(&self, resource: &ObjectName, replicas: usize) -> Result<()> {
        if self.diskful(resource).await?.len() < replicas {
            self.autoplace(resource, json!({})).await?;
        }
        Ok(())
    }

    /// What the filter leaves out comes from the resource group.
    async fn autoplace(&self, resource: &ObjectName, filter: Value) -> LinstorResult<()> {
        self.api.post(&[DEFINITIONS, resource, "autoplace"], json!({ "select_filter": filter })).await
    }

    pub async fn make_available(&self, resource: &ObjectName, node: &str, with_disk: bool) -> LinstorResult<()> {
        let path = [DEFINITIONS, resource, "resources", node, "make-available"];
        self.api.post(&path, json!({ "diskful": with_disk })).await
    }

    async fn diskful(&self, resource: &ObjectName) -> Result<Vec<String>> {
        let replicas = self.api.replicas(resource).await?;
        Ok(replicas.into_iter().filter(|one| one.holds_data()).map(|one| one.node_name).collect())
    }

    /// The nodes that may get a new replica, best first.
    pub async fn by_preference(&self, request: &CreateRequest) -> Result<Vec<String>> {
        let layout = self.layout(request).await?;
        let by_rank = layout.ranked(&request.placement.preferred).into_iter().flatten();
        let mut nodes = Vec::new();
        for name in by_rank.chain(layout.within_reach(&request.placement.requisite)) {
            let is_meant = !matches!(&request.options.policy, Policy::Manual(it) if !it.may_hold_data(&name));
            let is_usable = layout.nodes.iter().any(|node| node.name == name && node.takes_replicas());
            if is_meant && is_usable && !nodes.contains(&name) {
                nodes.push(name);
            }
        }
        Ok(nodes)
    }

    /// Of the nodes that hold a snapshot, the one to restore it on.
    pub async fn best_of(&self, candidates: &[String], request: &CreateRequest) -> Result<String> {
        let layout = self.layout(request).await?;
        let online = layout.nodes.iter().filter(|node| node.is_online()).map(|node| node.name.clone());
        let online: Vec<_> = online.filter(|node| candidates.contains(node)).collect();
        let by_rank = layout.ranked(&request.placement.preferred).into_iter().flatten();
        let mut by_rank = by_rank.chain(layout.within_reach(&request.placement.requisite)).chain(online.clone());
        let offline = || LinstorError::Offline { node: candidates.join(" and "), status: "offline".into() }.into();
        by_rank.find(|node| online.contains(node)).ok_or_else(offline)
    }

    /// Where the volume can be used. Empty for everywhere.
    pub async fn reach(&self, request: &CreateRequest) -> Result<Vec<Topology>> {
        if request.options.access == RemoteAccess::anywhere() {
            return Ok(Vec::new());
        }
        let (layout, diskful) = (self.layout(request).await?, self.diskful(&request.resource).await?);
        let diskful = layout.nodes.iter().filter(|node| diskful.contains(&node.name));
        let places = layout.access.around(&diskful.map(|node| layout.labelling.of_node(node)).collect::<Vec<_>>());
        Ok(if places.iter().any(|place| place.0.is_empty()) { Vec::new() } else { places })
    }
}

/// Whether the nodes had room. Any other failure may have left a replica half made, and ends the attempt.
fn fits(outcome: LinstorResult<()>) -> LinstorResult<bool> {
    match outcome {
        Err(LinstorError::Refused { code: code::TOO_FEW_NODES | code::NOT_CONNECTED, .. }) => Ok(false),
        Err(error) if error.is_not_found() => Ok(false),
        other => other.map(|()| true),
    }
}
