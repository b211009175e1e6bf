//! Running in an orchestrator's container: which folders persist, and how to get privileges.

use std::env;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::mount::{self, Location, Mount};
use super::{Context, Result};

/// Where Nomad mounts the folder in which it has volumes staged, unless the job says otherwise.
const NOMAD_STAGING: &str = "/local/csi";

#[derive(Clone)]
pub enum Container {
    Nomad { allocation: String },
    Kubernetes,
}

impl Container {
    /// `None` under Nomad's `raw_exec`, where `NOMAD_ALLOC_DIR` is a host path, and when stowage is run by hand in a
    /// pod that was made for something else.
    pub fn around(serves_kubernetes: bool) -> Option<Self> {
        if env::var_os("NOMAD_ALLOC_DIR").is_some_and(|folder| folder == "/alloc") {
            return Some(Self::Nomad { allocation: env::var("NOMAD_ALLOC_ID").ok()? });
        }
        let is_the_pods_purpose = serves_kubernetes || std::process::id() == 1;
        (is_the_pods_purpose && env::var_os("KUBERNETES_SERVICE_HOST").is_some()).then_some(Self::Kubernetes)
    }

    pub fn how_to_get_privileges(container: Option<&Self>) -> &'static str {
        match container {
            None => "run it as root (sudo), or in a privileged container",
            Some(Self::Nomad { .. }) => {
                "set privileged = true in the task's config, and allow_privileged = true in the client's docker plugin"
            }
            Some(Self::Kubernetes) => "set privileged: true in the container's securityContext",
        }
    }

    /// Nomad gives each allocation a new socket folder, but all allocations of a plugin share one staging folder.
    pub fn lasting_folder(&self) -> Option<PathBuf> {
        let staging = Path::new(NOMAD_STAGING);
        (matches!(self, Self::Nomad { .. }) && matches!(mount::at(staging), Ok(Some(_)))).then(|| staging.to_owned())
    }

    pub fn how_to_keep(&self, pool: &Path) -> String {
        let way = match self {
            Self::Nomad { .. } => format!("volumes = [\"/var/lib/stowage:{}\"] in the task's config", pool.display()),
            Self::Kubernetes => "a hostPath volume".to_owned(),
        };
        format!("mount a folder of the host's disk there, with {way}")
    }

    /// Where the pool lies, if it would be lost with the container.
    pub fn ephemeral_storage(&self, pool: &Path) -> Result<Option<&'static str>> {
        let open = |path: &Path| File::open(path).doing(|| format!("open {path:?}"));
        let is_there = |path: &&Path| !matches!(path.try_exists(), Ok(false));
        let folder = open(pool.ancestors().find(is_there).unwrap_or(pool))?;
        let holder = Mount::holding(folder.as_fd())?;
        if holder.is_in_memory() {
            return Ok(Some("in memory"));
        }
        if holder.id == mount::id_holding(open(Path::new("/"))?.as_fd())? {
            return Ok(Some("in the container's own filesystem"));
        }
        // This uses the path on the host, which is the same wherever the folder is mounted in the container.
        let (sign, place) = match self {
            Self::Nomad { allocation } => (allocation.as_str(), "in a folder that Nomad deletes with the allocation"),
            Self::Kubernetes => ("kubernetes.io~empty-dir", "in an emptyDir, which is deleted with the pod"),
        };
        Ok(Location::of(folder.as_fd())?.path().iter().any(|name| name == sign).then_some(place))
    }
}
