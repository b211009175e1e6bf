//! Whether this process has the privileges and the tools that mounting takes.

use super::{Check, Finding};
use crate::host::container::Container;
use crate::host::filesystem::FsType;
use crate::host::nfs::Ganesha;
use crate::host::{luks, privileges};
use crate::volume::Features;

pub const PRIVILEGES: Check = Check("process.privileges");
pub const TOOLS: Check = Check("process.tools");

pub fn check(features: Features, container: Option<&Container>) -> Vec<Finding> {
    [vec![capabilities(container)], tools(features)].concat()
}

fn capabilities(container: Option<&Container>) -> Finding {
    let fix = Container::how_to_get_privileges(container);
    let missing = privileges::missing();
    if !missing.is_empty() {
        PRIVILEGES.failure(format!("this process lacks {}", missing.join(", ")), fix)
    } else if !FsType::Ext4.can_grow_mounted() {
        let problem = "this process lacks CAP_SYS_RESOURCE, so an ext4 volume grows only when it is next mounted";
        PRIVILEGES.warning(problem, "allow that capability to whatever starts stowage, or use xfs")
    } else {
        PRIVILEGES.ok("this process has the capabilities that it needs")
    }
}

/// A missing tool is a failure only for the default filesystem.
fn tools(features: Features) -> Vec<Finding> {
    let for_filesystems = FsType::ALL.map(|kind| (kind.name(), kind.check_tools()));
    let for_luks = features.uses_luks.then(|| ("LUKS", luks::check_tools()));
    let for_nfs = features.exports.then(|| ("ReadWriteMany", Ganesha::check_installed()));
    let uses: Vec<_> = for_filesystems.into_iter().chain(for_luks).chain(for_nfs).collect();
    let missing = uses.iter().filter_map(|(purpose, outcome)| {
        let problem = format!("for {purpose} volumes, {}", outcome.as_ref().err()?);
        let finding = TOOLS.failed_with(problem, "install it").about(purpose);
        Some(if *purpose == FsType::default().name() { finding } else { finding.into_warning() })
    });
    let purposes: Vec<_> = uses.iter().map(|(purpose, _)| *purpose).collect();
    TOOLS.ok_unless(missing, format!("those for {} are installed", purposes.join(", ")))
}
