//! Giving a node a device for a volume, without a disk if it has no replica, and taking that away again.

use serde_json::json;

use super::drbd_options::allows_two_primaries;
use super::inherited::Inherited;
use super::model::{Definition, Replica, property};
use super::{
    Address, Cluster, DEFINITIONS, Error as LinstorError, STATE_LAG, Tolerate, code, context, fence, poll, qos,
};
use crate::volume::{Capability, Context, Error, FenceStatus, Holder, NodeId, Result};

impl Cluster {
    pub async fn attach(
        &self,
        address: &Address,
        node: &NodeId,
        capability: &Capability,
        holder: &Holder,
    ) -> Result<Context> {
        let (definition, volume) = self.api.volume_or_import(address).await?;
        holder.check_may_use(&address.id(), definition.importer())?;
        if holder.minds_exports() {
            definition.check_not_exported(address.id())?;
        }
        if definition.begun_from().is_some() && definition.importer().is_none() {
            // Upstream must have finished this volume, or the caller would not know its id.
            let marks = [property::UNFINISHED, &property::unfinished_clone(&definition.name)];
            self.api.set_properties(&address.resource, [].into(), &marks).await?;
        }
        let node = &self.api.online_node(node.as_str()).await?;
        let replicas = self.wait_until_free(address, &definition, node, capability).await?;
        // Asking LINSTOR for no change would still make it wait for a satellite that has just died.
        match replicas.iter().find(|one| one.is_on(node) && one.holds_data()) {
            Some(own) if own.flags.has_any(&["INACTIVE"]) => self.add_client(address, node, &replicas).await?,
            Some(_) => {}
            None => self.add_client_for(address, node, holder, &replicas).await?,
        }
        if *holder == Holder::Export && !definition.exporters().any(|its| its.eq_ignore_ascii_case(node)) {
            self.set_holder(address, node, Some(holder)).await?;
        }
        if !holder.is_transfer() {
            self.release_killed_transfers(address, &definition, &replicas, node).await;
        }
        let path = poll(STATE_LAG, || self.api.device_path(address, node), Option::is_some).await?;
        let problem = "its satellite has not reported one".into();
        let path = path.ok_or(LinstorError::NoDevice { id: address.id(), node: node.into(), problem })?;
        let mut context = context::for_attachment(&path, definition.filesystem(&volume));
        context.extend(qos::for_attachment(&definition, &path));
        Ok(context)
    }

    /// Fails while more nodes use the volume than its access mode allows. DRBD checks again at the mount.
    async fn wait_until_free(
        &self,
        address: &Address,
        definition: &Definition,
        node: &str,
        capability: &Capability,
    ) -> Result<Vec<Replica>> {
        let quorum = Inherited::read(&self.api, definition, property::QUORUM).await?;
        let look = || async {
            let replicas = self.api.replicas(&address.resource).await?;
            let users = replicas.iter().filter(|one| !one.is_on(node) && is_busy(&quorum, one, &replicas));
            Ok((users.map(|one| one.node_name.clone()).collect::<Vec<_>>(), replicas))
        };
        let allowed = usize::from(allows_two_primaries(capability));
        let (others, replicas) = poll(STATE_LAG, look, |(others, _)| others.len() <= allowed).await?;
        if others.len() > allowed {
            return Err(Error::InUse { id: address.id(), place: format!("on node {}", others.join(" and ")) });
        }
        self.set_drbd_options((&address.resource, definition), &replicas, capability, !others.is_empty()).await?;
        Ok(replicas)
    }

    pub async fn add_client(&self, address: &Address, node: &str, replicas: &[Replica]) -> Result<()> {
        let Address { resource, number } = address;
        let diskful: Vec<_> = replicas.iter().filter(|replica| replica.holds_data()).collect();
        // LINSTOR would otherwise give the node a new, empty disk.
        if !diskful.iter().any(|one| one.is_on(node) || one.can_serve_other_nodes()) {
            let reason = match diskful.first() {
                Some(one) => format!("it has no DRBD layer and lies on {}; run the workload there", one.node_name),
                None => "it has no replica left; restore it from a snapshot or a backup".into(),
            };
            return Err(Error::Unsuitable { id: address.id(), reason });
        }
        self.make_available(resource, node, false).await?;
        if replicas.iter().all(|before| !before.is_on(node) || before.is_tiebreaker()) {
            // Up to 1.11.2, upstream detaches only what has this mark.
            let mark = json!({ "override_props": { property::CREATED_FOR: "temporary-diskless-attach" } });
            self.api.put(&[DEFINITIONS, resource, "resources", node, "volumes", &number.to_string()], mark).await?;
        }
        Ok(())
    }

    /// A replica with a disk stays as it is: DRBD demotes it when the last user lets go.
    pub async fn remove_clients(&self, address: &Address, definition: &Definition, node: Option<&str>) -> Result<()> {
        let resource = &address.resource;
        let quorum = Inherited::read(&self.api, definition, property::QUORUM).await?;
        let is_client = |replica: &&Replica| node.is_none_or(|node| replica.is_on(node)) && replica.is_client();
        let is_idle = |all: &Vec<Replica>| !all.iter().filter(is_client).any(|client| is_busy(&quorum, client, all));
        let replicas = poll(STATE_LAG, || self.api.replicas(resource), is_idle).await?;
        for client in replicas.iter().filter(is_client) {
            // The other volumes of a consistency group share the resource, and a lost node cannot let go.
            let has_siblings = definition.volumes().filter(|volume| volume.is_member()).count() > 1;
            if is_busy(&quorum, client, &replicas) && !has_siblings {
                return Err(Error::InUse { id: address.id(), place: format!("on node {}", client.node_name) });
            } else if !client.is_in_use() {
                let path = [DEFINITIONS, resource, "resources", &client.node_name];
                let outcome = self.api.delete(&path, &[("keep_tiebreaker", "true")]).await;
                outcome.or_if(|error| error.has_code(code::NOT_CONNECTED))?;
            }
        }
        let users = replicas.iter().filter(|replica| replica.is_in_use()).count();
        if users <= 1 && definition.property(property::TWO_PRIMARIES) == Some("yes") {
            self.api.set_properties(resource, [].into(), &[property::TWO_PRIMARIES]).await?;
        }
        Ok(())
    }
}

/// Whether the replica is in use on a node that is not lost. LINSTOR goes on saying "in use" until it notices the loss.
fn is_busy(quorum: &Inherited, replica: &Replica, all: &[Replica]) -> bool {
    replica.is_in_use() && !matches!(fence::status(quorum, all, &replica.node_name), FenceStatus::Lost(_))
}
