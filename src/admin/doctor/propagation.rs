//! Whether the orchestrator knows the driver, and gets the mounts that it makes.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::finding::skip_all;
use super::patience::Patience;
use super::{Check, Finding, MOUNTS_NOTHING};
use crate::admin::Admin;
use crate::host::container::Container;
use crate::host::mount::{self, Detached, MountFlags, MountTable};
use crate::host::{self, Context, files};
use crate::kubernetes::kubelet::{self, Home};
use crate::volume::Result;

const REGISTRATION: Check = Check("kubelet.registration");
pub const PROPAGATION: Check = Check("mounts.propagation");

static PROBING: Patience = Patience::of_seconds(10);

pub async fn check(admin: &Admin, container: Option<&Container>) -> Vec<Finding> {
    if admin.node.is_none() {
        return skip_all(&[REGISTRATION, PROPAGATION], MOUNTS_NOTHING);
    }
    let propagation = match (admin.info.kubelet_dir.clone().zip(kubelet_folder(admin)), container) {
        _ if !admin.namespace.is_own() => Ok(PROPAGATION.ok("mounts are made in the kubelet's own namespace")),
        (Some((directory, folder)), _) => PROBING.run(move || to_kubelet(&directory, &folder)).await,
        (None, Some(Container::Nomad { .. })) => PROBING.run(to_nomad).await,
        (None, _) => {
            Ok(PROPAGATION.skipped("the driver knows no orchestrator's folder; each publish proves its mount"))
        }
    };
    vec![registration(admin), propagation.unwrap_or_else(|error| PROPAGATION.cannot_tell(error))]
}

/// The driver's own, in the kubelet's directory.
pub fn kubelet_folder(admin: &Admin) -> Option<PathBuf> {
    Some(kubelet::plugin_folder(admin.info.kubelet_dir.as_ref()?, &admin.info.driver))
}

fn registration(admin: &Admin) -> Finding {
    match admin.registration.as_ref().map(|obstacle| obstacle.borrow().clone()) {
        None => REGISTRATION.skipped("the driver runs without --kubernetes"),
        Some(None) => REGISTRATION.ok("the kubelet has registered the driver"),
        Some(Some(obstacle)) => REGISTRATION.failure(
            obstacle,
            "start the kubelet, see what its log says of the driver, and check any kubeletDir against its --root-dir",
        ),
    }
}

fn to_kubelet(directory: &Path, folder: &Path) -> Result<Finding> {
    let process = Home::in_sight(Some(directory))?.and_then(|home| home.process).map(|(process, _)| process);
    let fix = "leave the chart's kubeletDir out, or mount that directory with mountPropagation: Bidirectional and run \
               `mount --make-rshared /` on the host";
    Ok(verdict(probe(folder, process)?, folder, "the kubelet", fix))
}

/// Nomad mounts `<data_dir>/client/csi/<type>/<plugin id>` into the task, wherever the job says.
fn to_nomad() -> Result<Finding> {
    let is_for_staging = |above: &Path| above.ends_with("csi/node") || above.ends_with("csi/monolith");
    let table = MountTable::own()?;
    let Some(staging) = table.iter().find(|mount| mount.root.path().parent().is_some_and(is_for_staging)) else {
        let problem = "Nomad has given this task no folder to mount volumes in";
        return Ok(PROPAGATION.failure(problem, "give the task a csi_plugin block of the type node or monolith"));
    };
    let fix = "run `mount --make-rshared /` on the client, keep Nomad and Docker in its mount namespace, and restart \
               this task";
    Ok(verdict(probe(&staging.point, None)?, &staging.point, "Nomad", fix))
}

fn verdict(arrives: bool, folder: &Path, orchestrator: &str, fix: &str) -> Finding {
    let finding = match arrives {
        true => PROPAGATION.ok(format!("a mount made in {folder:?} reaches the host")),
        false => PROPAGATION.failure(
            format!("a mount made in {folder:?} does not reach {orchestrator}, so every publish is refused"),
            fix,
        ),
    };
    finding.about(folder.display())
}

/// No tag in the mount table proves propagation. So this mounts an empty folder on itself, and asks as a publish does.
fn probe(parent: &Path, orchestrator: Option<Pid>) -> Result<bool> {
    let folder = parent.join(format!(".doctor-{}", host::random_name()?));
    files::make_private_folder(&folder)?;
    let mount_and_look = || -> Result<bool> {
        Detached::bind(files::open_folder(&folder)?.as_fd())?.attach(&folder, &MountFlags::parse::<&str>(&[])?)?;
        let arrives = mount::reaches(orchestrator, &folder);
        mount::unmount(&folder)?;
        Ok(arrives?)
    };
    let outcome = mount_and_look();
    let removal = fs::remove_dir(&folder).doing(|| format!("remove {folder:?}"));
    outcome.and_then(|arrives| Ok(removal.map(|()| arrives)?))
}
