//! Which volumes must move together, and where their jobs could run.

use std::collections::BTreeSet;

use super::Session;
use super::clients::Client;
use super::constraints::Member;
use crate::nomad::Registration;
use crate::nomad::api::Result;
use crate::nomad::error::Error;
use crate::pool::Key;
use crate::volume::{NodeLabel, VolumeId, Workload};

impl Session<'_> {
    pub(super) async fn workloads(&self, volumes: &[VolumeId]) -> Result<Vec<Workload>> {
        let Some(first) = volumes.first() else { return Ok(Vec::new()) };
        self.check_may_move().await?;
        let mut here = self.registrations().await?;
        here.retain(|one| Key::node_in(one.volume_id().as_str()) == Key::node_in(first.as_str()));
        let clients = self.clients().await?;

        let mut workloads = Vec::new();
        for one in &here {
            let nodes = Some(self.labels(&clients, |_| true));
            join(&mut workloads, Workload { volumes: [one.volume_id()].into(), names: BTreeSet::new(), nodes });
        }
        let is_asked = |one: &&Registration| volumes.iter().any(|id| one.is_of(id));
        for namespace in here.iter().filter(is_asked).map(|one| &one.namespace).collect::<BTreeSet<_>>() {
            self.check_may_register(namespace).await?;
            let own: Vec<_> = here.iter().filter(|one| one.namespace == *namespace).collect();
            self.add_users(namespace, &own, &clients, &mut workloads).await?;
        }
        workloads.retain(|it| volumes.iter().any(|id| it.volumes.contains(id)));

        here.retain(|one| workloads.iter().any(|it| it.volumes.contains(&one.volume_id())));
        self.check_can_register_again(&here).await?;
        Ok(workloads)
    }

    async fn add_users(
        &self,
        namespace: &str,
        registered: &[&Registration],
        clients: &[Client],
        workloads: &mut Vec<Workload>,
    ) -> Result<()> {
        let ids: Vec<_> = registered.iter().map(|one| one.id.as_str()).collect();
        for job in &self.jobs_using(namespace, &ids).await? {
            let allocations = &self.allocations_of(job).await?;
            if let Some(running) = allocations.iter().find(|it| it.is_wanted()) {
                self.check_may_stop(namespace, &running.id).await?;
            }
            for group in &job.task_groups {
                for index in group.indexes(ids.iter().copied()) {
                    let sources: Vec<_> = group.sources("csi", index).collect();
                    let used = registered.iter().filter(|one| sources.contains(&one.id));
                    let mut workload =
                        Workload { volumes: used.map(|one| one.volume_id()).collect(), ..Workload::default() };
                    // A stopped job may be run again, so its volumes stay together. Its constraints may be long outdated.
                    if !job.is_over() {
                        let member = Member { job, group, index, allocations };
                        workload.nodes = Some(self.labels(clients, |client| member.could_run_on(client)));
                        workload.names.insert(format!("task group {namespace}/{}.{}{index}", job.id, group.name));
                    }
                    join(workloads, workload);
                }
            }
        }
        Ok(())
    }

    fn labels(&self, clients: &[Client], fits: impl Fn(&Client) -> bool) -> BTreeSet<NodeLabel> {
        let plugin = self.task.plugin_id();
        let open = clients.iter().filter(|client| client.takes_work() && client.has_plugin(plugin) && fits(client));
        open.filter_map(|client| client.label(plugin)).collect()
    }

    /// Names all volumes with hidden flags at once, so that one round of edits will do.
    pub(super) async fn check_can_register_again(&self, registered: &[Registration]) -> Result<()> {
        let mut hidden = Vec::new();
        for one in registered {
            match self.specification(&one.namespace, &one.id).await?.map(|it| it.restored()) {
                Some(Err(Error::HiddenFlags(label))) => hidden.push(label),
                other => drop(other.transpose()?),
            }
        }
        if hidden.is_empty() { Ok(()) } else { Err(Error::HiddenFlags(hidden.join(" and "))) }
    }
}

/// Merges `new` with all that have a volume in common with it.
fn join(workloads: &mut Vec<Workload>, mut new: Workload) {
    let volumes = new.volumes.clone();
    for old in workloads.extract_if(.., |old| !old.volumes.is_disjoint(&volumes)) {
        new.volumes.extend(old.volumes);
        new.names.extend(old.names);
        new.nodes = match (new.nodes, old.nodes) {
            (Some(one), Some(other)) => Some(&one & &other),
            (one, other) => one.or(other),
        };
    }
    workloads.extend((!new.volumes.is_empty()).then_some(new));
}
