//! Backups of any backend's volumes: when they are made, on which node, and how volumes come back from them.
//!
//! A controller's [`Manager`] decides, and a node's [`Agent`] reads and writes the data. The repository is the only
//! record, so any controller can take over from another.

mod agent;
mod controller;
mod disks;
mod flags;
mod lookup;
mod manager;
mod nodes;
mod recovery;
mod report;
mod restoring;
mod scheduler;
mod subjects;

use std::sync::Arc;

pub use agent::{Agent, Task};
pub use flags::Flags;
pub use manager::Manager;
use nodes::Nodes;
pub use recovery::{Recovery, RecoveryOrder, RecoveryPlan};
pub use report::age;
pub use restoring::NO_PASSPHRASE;

use crate::backend::{Backend, BackendKind};
use crate::restic::Repository;
use crate::settings::{Mode, Result, host_name};
use crate::volume::{self, Error, Orchestrator};

pub struct Backups {
    /// `None` unless one is set.
    pub repository: Option<Arc<Repository>>,
    /// `None` in a process that mounts nothing.
    pub agent: Option<Arc<Agent>>,
    /// `None` in a process that is no controller.
    manager: Option<Arc<Manager>>,
}

/// The driver that backups are added to.
pub struct Setting<'a> {
    pub driver: &'a str,
    pub kind: BackendKind,
    pub mode: Mode,
    pub orchestrator: Option<Arc<dyn Orchestrator>>,
}

impl Backups {
    /// Puts itself in front of the backend's controller, which from then on takes backups for snapshots.
    pub fn start(
        flags: &Flags,
        repository: Option<Arc<Repository>>,
        backend: &mut Backend,
        setting: Setting,
    ) -> Result<Self> {
        let agent = backend.node.clone().zip(backend.backup_access.clone());
        let agent = agent.map(|(node, access)| Arc::new(Agent::new(repository.clone(), node, access)));
        let Some(inner) = backend.controller.clone().filter(|_| setting.mode.serves_controller()) else {
            return Ok(Self { repository, agent, manager: None });
        };
        let manager = Arc::new(Manager {
            repository: repository.clone(),
            driver: setting.driver.into(),
            kind: setting.kind,
            here: backend.node.as_ref().map_or_else(host_name, |node| Ok(node.id.clone()))?.label(),
            schedule: flags.backup_schedule.clone(),
            retention: flags.backup_keep.clone(),
            inner,
            members: backend.members.clone(),
            orchestrator: setting.orchestrator,
            nodes: Nodes { own: agent.clone(), cluster: backend.cluster.clone() },
            backups: Arc::default(),
            restores: Arc::default(),
            state: Default::default(),
        });
        backend.controller = Some(Arc::new(controller::WithBackups(manager.clone())));
        if repository.is_some() {
            tokio::spawn(scheduler::run(manager.clone()));
            tokio::spawn(manager.clone().detach_leftovers());
        }
        Ok(Self { repository, agent, manager: Some(manager) })
    }

    pub fn manager(&self) -> volume::Result<&Arc<Manager>> {
        self.manager.as_ref().ok_or(Error::NoController)
    }
}
