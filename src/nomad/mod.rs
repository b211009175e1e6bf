//! Keeps Nomad's namespaces apart, and has its registrations follow the volumes.
//!
//! Nomad reveals the namespace only in the staging path, so one name in two namespaces would be one volume. Its Task
//! API shows all registrations, but only to a job with an identity and a policy. Each guard here therefore does what it
//! can without that API.

mod api;
mod attempts;
pub mod checks;
mod controller;
mod error;
mod marks;
mod mounts;
mod orchestrator;
mod probe;
mod registrations;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use controller::ControllerGuard;
pub use mounts::MountGuard;
pub use probe::Probes;
use registrations::{Registration, Registrations};

use crate::host::mount::MountTable;
use crate::volume::{Orchestrator, Result};

/// The Nomad task that this process runs as.
pub struct Task {
    secrets: PathBuf,
    driver: String,
    namespace: String,
    job: String,
    /// `None` under a task driver with no filesystem of its own.
    plugin: Option<Plugin>,
}

struct Plugin {
    id: String,
    /// Where Nomad has volumes mounted.
    folder: PathBuf,
}

impl Task {
    /// `driver` is the name that the plugin reports.
    pub fn around(driver: &str) -> Result<Option<Self>> {
        if env::var_os("NOMAD_ALLOC_ID").is_none() {
            return Ok(None);
        }
        let secrets = env::var_os("NOMAD_SECRETS_DIR").map_or_else(|| "/secrets".into(), PathBuf::from);
        let namespace = env::var("NOMAD_NAMESPACE").unwrap_or_else(|_| "default".into());
        let job = env::var("NOMAD_JOB_ID").unwrap_or_else(|_| "JOB".into());
        Ok(Some(Self { secrets, driver: driver.into(), namespace, job, plugin: Plugin::find()? }))
    }

    pub fn orchestrator(self: Arc<Self>) -> Arc<dyn Orchestrator> {
        Arc::new(orchestrator::Nomad::new(self))
    }

    /// The jobs in `deploy/nomad` give the plugin the driver's name.
    fn plugin_id(&self) -> &str {
        self.plugin.as_ref().map_or(&self.driver, |plugin| &plugin.id)
    }
}

impl Plugin {
    /// Nomad mounts `<data_dir>/client/csi/<type>/<plugin id>` into the task, and gives the id in no other way.
    fn find() -> Result<Option<Self>> {
        let holds_plugins =
            |above: &Path| ["csi/node", "csi/controller", "csi/monolith"].iter().any(|end| above.ends_with(end));
        Ok(MountTable::own()?.iter().find_map(|mount| {
            let root = mount.root.path();
            let id = root.file_name().filter(|_| root.parent().is_some_and(holds_plugins))?;
            Some(Self { id: id.to_str()?.into(), folder: mount.point.clone() })
        }))
    }
}
