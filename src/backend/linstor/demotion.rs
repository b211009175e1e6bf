//! Ends the wait of a primary whose I/O DRBD has suspended, as it does under `suspend-io` on a node that is cut off.
//!
//! Until then its processes cannot be killed and its unmounts hang. A forced demotion fails the writes that wait, none
//! of which DRBD has confirmed. They would land if quorum came back, so it takes one of two proofs that nobody needs them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::inherited::Inherited;
use super::model::property;
use super::{Api, ObjectName, ask_briefly, fence};
use crate::backend::attached;
use crate::host::drbd::{self, Resource};
use crate::host::mount::Mount;
use crate::host::{self, Context, Namespace};
use crate::volume::{Condition, ErrorKind, FenceStatus, Mutex, NodeId, Result};

const INTERVAL: Duration = Duration::from_secs(2);
/// A shorter loss of quorum costs nothing. It also outlasts LINSTOR's last report of a satellite that has died.
const GRACE: Duration = Duration::from_secs(6);

pub struct Demoter {
    api: Arc<Api>,
    node: NodeId,
    namespace: Namespace,
    runtime: Handle,
    unmounts: Mutex<Vec<Weak<Unmount>>>,
    /// At the last look.
    resources: Mutex<Vec<Resource>>,
}

/// An unmount that is under way for as long as this lives.
pub struct Unmount {
    resource: ObjectName,
    disk: String,
    mount: Mount,
}

impl Demoter {
    /// It has a thread and not a task, because a shutdown waits for the unmounts that it frees.
    pub fn start(api: Arc<Api>, node: NodeId, namespace: Namespace) -> host::Result<Arc<Self>> {
        let (runtime, (unmounts, resources)) = (Handle::current(), Default::default());
        let demoter = Arc::new(Self { api, node, namespace, runtime, unmounts, resources });
        let own = demoter.clone();
        std::thread::Builder::new().spawn(move || own.watch()).doing(|| "start to watch DRBD".into())?;
        Ok(demoter)
    }

    pub fn note_unmount(&self, resource: ObjectName, disk: String, mount: &Mount) -> Arc<Unmount> {
        let (unmount, mut all) = (Arc::new(Unmount { resource, disk, mount: mount.clone() }), self.unmounts.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&unmount));
        unmount
    }

    pub fn condition(&self, name: &ObjectName) -> Condition {
        match self.resources.lock().iter().find(|resource| name.is(&resource.name)) {
            Some(resource) if resource.force_io_failures => Condition::Abnormal(
                "DRBD has demoted this node by force, and fails all I/O; stop every workload that has the volume here"
                    .into(),
            ),
            Some(resource) if resource.is_stalled() => Condition::Abnormal(
                "DRBD has suspended all I/O, for lack of quorum or data; reconnect this node to the replicas".into(),
            ),
            _ => Condition::Healthy,
        }
    }

    fn watch(&self) {
        let (mut stalled_since, mut last_failure) = (BTreeMap::new(), None);
        loop {
            let failure = self.look(&mut stalled_since).err().map(|error| error.to_string());
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!(error, "cannot free the volumes that DRBD has suspended; retrying");
            }
            last_failure = failure;
            std::thread::sleep(INTERVAL);
        }
    }

    fn look(&self, stalled_since: &mut BTreeMap<String, Instant>) -> Result<()> {
        let found = drbd::resources();
        let resources = found.as_deref().unwrap_or_default().to_vec();
        self.resources.lock().clone_from(&resources);
        let stalled: Vec<_> = resources.into_iter().filter(Resource::is_stalled).collect();
        stalled_since.retain(|name, _| stalled.iter().any(|resource| resource.name == *name));
        let mut outcome: Result<()> = found.map(drop).map_err(Into::into);
        for resource in stalled {
            let since = stalled_since.entry(resource.name.clone()).or_insert_with(|| {
                tracing::warn!(resource = resource.name, "DRBD has suspended I/O, for lack of quorum or data");
                Instant::now()
            });
            if since.elapsed() >= GRACE {
                // A node that is cut off may have lost LINSTOR too, and must not wait for it once for each resource.
                let may_ask = !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unreachable);
                outcome = self.demote_if_unneeded(&resource, may_ask).and(outcome);
            }
        }
        outcome
    }

    fn demote_if_unneeded(&self, resource: &Resource, may_ask: bool) -> Result<()> {
        let Some(name) = ObjectName::parse(&resource.name) else { return Ok(()) };
        let reason = match self.is_being_left(&name, resource)? {
            true => Some("its last unmount hangs".to_owned()),
            false if may_ask => self.heir(name.clone())?.map(|node| format!("node {node} has taken it over")),
            false => None,
        };
        let Some(reason) = reason else { return Ok(()) };
        // Quorum may have come back meanwhile.
        if drbd::resources()?.iter().any(|now| now.name == resource.name && now.is_stalled()) {
            drbd::force_secondary(&name)?;
            tracing::warn!(resource = resource.name, reason, "demoted a suspended volume, whose waiting writes fail");
        }
        Ok(())
    }

    /// Whether an unmount is under way, and no other mount shows any volume of the resource.
    fn is_being_left(&self, name: &ObjectName, resource: &Resource) -> Result<bool> {
        let unmounts: Vec<_> =
            self.unmounts.lock().iter().filter_map(Weak::upgrade).filter(|one| one.resource.is(name)).collect();
        if unmounts.is_empty() {
            return Ok(false);
        }
        let disks: Vec<_> = resource.disks().chain(unmounts.iter().map(|one| one.disk.clone())).collect();
        let shows_it =
            |mount: &Mount| attached::is_whole(mount) && mount.base_device().is_some_and(|disk| disks.contains(&disk));
        let table = self.namespace.mounts_covering(shows_it)?;
        // A mount leaves the table before its last writes, unless the call hangs sooner.
        let leaving = table.iter().filter(|mount| unmounts.iter().any(|one| one.mount.point == mount.point));
        let places: Vec<_> = leaving.filter_map(|mount| table.covered_by(mount)).collect();
        let is_leaving = |mount| table.covered_by(mount).is_some_and(|place| places.contains(&place));
        Ok(table.iter().filter(|mount| shows_it(mount)).all(is_leaving))
    }

    /// The node that has become primary in this one's place.
    fn heir(&self, name: ObjectName) -> Result<Option<String>> {
        let (api, node) = (self.api.clone(), self.node.to_string());
        let question = async move {
            let Some(definition) = api.definition(&name).await?.filter(|found| found.is_made_by_a_driver()) else {
                return Ok(None);
            };
            let quorum = Inherited::read(&api, &definition, property::QUORUM).await?;
            let two_primaries = Inherited::read(&api, &definition, property::TWO_PRIMARIES).await?;
            let replicas = api.replicas(&name).await?;
            // A second primary that is allowed may never write, as when a virtual machine is about to move to it.
            let is_sole = |one| two_primaries.on(one).is_none_or(|value| property::is_off(&value));
            let is_lost = matches!(fence::status(&quorum, &replicas, &node), FenceStatus::Lost(_));
            let heir = replicas.iter().find(|one| !one.is_on(&node) && one.is_in_use() && fence::has_quorum(one));
            Result::Ok(heir.filter(|one| is_lost && is_sole(one)).map(|one| one.node_name.clone()))
        };
        self.runtime.block_on(self.runtime.spawn(ask_briefly(question)))?
    }
}
