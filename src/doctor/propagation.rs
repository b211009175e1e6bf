//! Whether the orchestrator gets the mounts that the driver makes.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::process::Pid;

use super::{Check, Finding};
use crate::host::mount::{self, Detached, MountFlags};
use crate::host::{self, Context, files};
use crate::volume::Result;

pub const PROPAGATION: Check = Check("mounts.propagation");

/// `process` is the orchestrator's, if it is in sight.
pub fn check(folder: &Path, process: Option<Pid>, orchestrator: &str, fix: &str) -> Result<Finding> {
    let finding = match probe(folder, process)? {
        true => PROPAGATION.ok(format!("a mount made in {folder:?} reaches the host")),
        false => PROPAGATION.failure(
            format!("a mount made in {folder:?} does not reach {orchestrator}, so every publish is refused"),
            fix,
        ),
    };
    Ok(finding.about(folder.display()))
}

/// No tag in the mount table proves propagation, so this mounts an empty folder on itself and checks as publish does.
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
