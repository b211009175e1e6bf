//! What this process is allowed to do.

use rustix::thread::{CapabilitySet, capabilities};

pub(super) fn has(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// The capabilities that this process needs to serve volumes but lacks, each with its purpose.
pub fn missing() -> Vec<&'static str> {
    let needed = [
        (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN (to mount)"),
        (CapabilitySet::CHOWN, "CAP_CHOWN (to set owners)"),
        (CapabilitySet::DAC_OVERRIDE, "CAP_DAC_OVERRIDE (to copy and delete any user's files)"),
        (CapabilitySet::FOWNER, "CAP_FOWNER (to keep modes and times)"),
    ];
    needed.into_iter().filter(|(capability, _)| !has(*capability)).map(|(_, purpose)| purpose).collect()
}

/// Looks for the signs that container runtimes leave, and may miss an unusual runtime.
pub fn is_in_container() -> bool {
    let root_is_overlay = rustix::fs::statfs("/").is_ok_and(|root| root.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    let is_marked = ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| std::path::Path::new(marker).exists());
    root_is_overlay || is_marked || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}
