//! What this process does on a signal.

use std::ffi::c_int;
use std::{mem, ptr};

/// Whether the signal is ignored, as SIGHUP is under `nohup`. Installing a handler would undo that.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the present one there.
    unsafe {
        let mut present: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}
