//! What this process is allowed to do.

use rustix::thread::{CapabilitySet, capabilities};

pub(super) fn has(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// The capabilities that serving volumes takes and this process lacks, each with what it is for.
pub fn missing() -> Vec<&'static str> {
    let needed = [
        (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN (to mount)"),
        (CapabilitySet::CHOWN, "CAP_CHOWN (to set owners)"),
        (CapabilitySet::DAC_OVERRIDE, "CAP_DAC_OVERRIDE (to copy and delete any user's files)"),
        (CapabilitySet::FOWNER, "CAP_FOWNER (to keep modes and times)"),
    ];
    needed.into_iter().filter(|(capability, _)| !has(*capability)).map(|(_, purpose)| purpose).collect()
}
