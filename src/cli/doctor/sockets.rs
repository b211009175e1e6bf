//! Finds the sockets of the stowage drivers on this node, and of no other driver.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use rustix::process::Pid;

use crate::backend::BackendKind;
use crate::cli::{Exit, Failure};
use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::doctor::{Check, Finding};
use crate::host::mount::MountTable;
use crate::host::{self, files};
use crate::kubernetes::kubelet::{self, CSI_SOCKET, Home};
use crate::settings::{Result, variable};

pub struct Socket {
    pub endpoint: Endpoint,
    /// Its path, as the operator knows it.
    pub name: String,
    /// Stays open because the endpoint's path may lead through it into another namespace.
    _folder: Option<File>,
}

/// Prefers a named socket, then the default one (as in stowage's pod), then those in the orchestrator's folders.
pub fn find(given: Option<Endpoint>, home: Option<&Home>) -> Result<Vec<Socket>> {
    let is_named = given.is_some() || variable("CSI_ENDPOINT").is_some();
    let endpoint = Endpoint::or_default(given)?;
    if is_named || endpoint.path().exists() {
        return Ok(vec![Socket { name: endpoint.path().display().to_string(), endpoint, _folder: None }]);
    }
    Ok(home.map(of_kubelet).transpose()?.into_iter().flatten().chain(of_nomad()?).collect())
}

fn of_kubelet(home: &Home) -> host::Result<Vec<Socket>> {
    let names = BackendKind::value_variants().iter().copied().map(DriverName::of_backend);
    let folders = names.map(|name| kubelet::plugin_folder(&home.directory, name.as_str()));
    home.namespace().enter(|| Ok(folders.filter_map(|folder| Socket::within(&folder, &folder)).collect()))
}

/// Nomad names a socket's folder `csi/plugins/<allocation>`, for every driver, so this looks for stowage processes.
fn of_nomad() -> host::Result<Vec<Socket>> {
    let is_stowage = |process: &Pid| {
        let program = fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
        let owner = fs::metadata(format!("/proc/{process}")).map(|folder| folder.uid());
        program.ends_with("stowage") && owner.is_ok_and(|uid| uid == 0)
    };
    let socket_of = |process: Pid| {
        let table = MountTable::of(process).ok()?;
        let mount =
            table.iter().find(|mount| mount.root.path().parent().is_some_and(|up| up.ends_with("csi/plugins")))?;
        let root = PathBuf::from(format!("/proc/{process}/root"));
        Socket::within(&root.join(mount.point.strip_prefix("/").ok()?), mount.root.path())
    };
    let mut seen = BTreeSet::new();
    let sockets = kubelet::processes()?.filter(is_stowage).filter_map(socket_of);
    Ok(sockets.filter(|socket| seen.insert(socket.name.clone())).collect())
}

impl Socket {
    fn within(folder: &Path, known_as: &Path) -> Option<Self> {
        folder.join(CSI_SOCKET).symlink_metadata().ok().filter(|file| file.file_type().is_socket())?;
        let folder = File::open(folder).ok()?;
        let endpoint = files::path_through(&folder).join(CSI_SOCKET).to_str()?.parse().ok()?;
        Some(Self { endpoint, name: known_as.join(CSI_SOCKET).display().to_string(), _folder: Some(folder) })
    }

    /// Why the driver here gave no checkup.
    pub fn explain(&self, check: Check, error: &(dyn Error + 'static)) -> Finding {
        let text = error.to_string().replace(&self.endpoint.to_string(), &self.name);
        let finding = match error.downcast_ref::<Failure>().map(|failure| failure.exit) {
            Some(Exit::Unreachable) => check.failed_with(text, "see the driver's log"),
            // It serves CSI, and is of a release that has no checkup.
            Some(Exit::Refused | Exit::Usage) => check.cannot_tell(text),
            _ => check.failure(format!("no driver answers at {}: {text}", self.name), "see its log, and restart it"),
        };
        finding.about(&self.name)
    }
}
