//! The holder that a node's diskless resource was made for. LINSTOR has no conditional update, so each of two racing
//! calls makes its change and then checks for the other's.

use super::model::{Definition, Replica, property};
use super::{Address, Cluster};
use crate::volume::{Holder, NodeId, Release, Result};

impl Cluster {
    /// Attaches the volume to a node that has no replica with a disk.
    pub async fn add_client_for(
        &self,
        address: &Address,
        node: &str,
        holder: &Holder,
        replicas: &[Replica],
    ) -> Result<()> {
        let has_client = |replicas: &[Replica]| replicas.iter().any(|one| one.is_on(node) && one.is_client());
        if *holder != Holder::Workload && !has_client(replicas) {
            self.set_holder(address, node, Some(holder)).await?;
            if has_client(&self.api.replicas(&address.resource).await?) {
                self.set_holder(address, node, None).await?;
            }
        }
        self.add_client(address, node, replicas).await?;
        if self.holder_on(address, node).await?.is_some_and(|present| holder.replaces(&present)) {
            self.set_holder(address, node, Some(holder)).await?;
            self.add_client(address, node, &self.api.replicas(&address.resource).await?).await?;
        }
        Ok(())
    }

    /// Says whether the node still had the volume.
    pub async fn release(&self, address: &Address, node: &str, holder: &Holder, how: Release) -> Result<bool> {
        let replicas = self.api.replicas(&address.resource).await?;
        let was_here = replicas.iter().any(|one| one.is_on(node) && (one.is_client() || one.holds_data()));
        if self.holder_on(address, node).await?.as_ref() != Some(holder) {
            return Ok(was_here);
        }
        if how == Release::Detach
            && let Some(definition) = self.api.definition(&address.resource).await?
        {
            self.remove_clients(address, &definition, Some(node)).await?;
        }
        match self.holder_on(address, node).await? {
            Some(own) if own == *holder => self.set_holder(address, node, None).await?,
            Some(_) => self.add_client(address, node, &self.api.replicas(&address.resource).await?).await?,
            None => {}
        }
        Ok(was_here)
    }

    /// A running transfer has its device open, so a transfer on another node whose device is idle was killed.
    pub async fn release_killed_transfers(
        &self,
        address: &Address,
        definition: &Definition,
        replicas: &[Replica],
        except: &str,
    ) {
        let is_idle = |node: &str| !replicas.iter().any(|one| one.is_on(node) && (one.is_in_use() || !one.is_online()));
        let is_killed = |(node, holder): &(&str, Holder)| {
            holder.is_transfer() && !node.eq_ignore_ascii_case(except) && is_idle(node)
        };
        for (node, holder) in definition.holders().filter(is_killed).collect::<Vec<_>>() {
            if let Err(error) = self.release(address, node, &holder, Release::Detach).await {
                tracing::warn!(volume = %address.id(), node, %error, "cannot detach what a transfer left");
            }
        }
    }

    /// Detaches from every node if none is named.
    pub async fn detach(&self, address: &Address, node: Option<&NodeId>) -> Result<()> {
        let Some(definition) = self.api.definition(&address.resource).await? else { return Ok(()) };
        definition.check_not_exported(address.id())?;
        self.remove_clients(address, &definition, node.map(NodeId::as_str)).await?;
        let held: Vec<_> = definition.holders().map(|(its, _)| its).collect();
        for its in held.into_iter().filter(|its| node.is_none_or(|node| node.as_str().eq_ignore_ascii_case(its))) {
            self.set_holder(address, its, None).await?;
        }
        Ok(())
    }

    async fn holder_on(&self, address: &Address, node: &str) -> Result<Option<Holder>> {
        let Some(definition) = self.api.definition(&address.resource).await? else { return Ok(None) };
        Ok(definition.holders().find(|(its, _)| its.eq_ignore_ascii_case(node)).map(|(_, holder)| holder))
    }

    pub async fn set_holder(
        &self,
        Address { resource, .. }: &Address,
        node: &str,
        holder: Option<&Holder>,
    ) -> Result<()> {
        let key = format!("{}{}", property::HOLDER_ON, node.to_lowercase());
        Ok(match holder {
            Some(holder) => self.api.set_properties(resource, [(key, holder.to_string())].into(), &[]).await,
            None => self.api.set_properties(resource, [].into(), &[&key]).await,
        }?)
    }
}
