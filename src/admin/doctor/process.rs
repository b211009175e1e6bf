//! Whether this process has the privileges and the tools that mounting takes.

use super::{Check, Finding, Needs};
use crate::host::container::Container;
use crate::host::filesystem::FsType;
use crate::host::{luks, privileges};

pub const PRIVILEGES: Check = Check("process.privileges");
pub const TOOLS: Check = Check("process.tools");

pub fn check(needs: Needs, container: Option<&Container>) -> Vec<Finding> {
    [vec![capabilities(container)], tools(needs)].concat()
}

fn capabilities(container: Option<&Container>) -> Finding {
    let fix = container.map_or("run it as root (sudo), or in a privileged container", Container::how_to_get_privileges);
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

/// Only the default filesystem's are sure to be needed.
fn tools(needs: Needs) -> Vec<Finding> {
    let for_filesystems = FsType::ALL.map(|kind| (kind.name(), kind.check_tools()));
    let uses: Vec<_> =
        for_filesystems.into_iter().chain(needs.encryption.then(|| ("LUKS", luks::check_tools()))).collect();
    let missing = uses.iter().filter_map(|(purpose, outcome)| {
        let problem = format!("for {purpose} volumes, {}", outcome.as_ref().err()?);
        let finding = TOOLS.failed_with(problem, "install it").about(purpose);
        Some(if *purpose == FsType::default().name() { finding } else { finding.into_warning() })
    });
    let purposes: Vec<_> = uses.iter().map(|(purpose, _)| *purpose).collect();
    TOOLS.ok_unless(missing, format!("those for {} are installed", purposes.join(", ")))
}
