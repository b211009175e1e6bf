//! Tuning the C library's allocator.

/// glibc gives threads up to eight arenas for each core, and each arena keeps what it once needed. Threads here come
/// and go, so memory would creep up for hours. Call this before the first thread starts.
pub fn share_one_arena() {
    // SAFETY: mallopt takes two integers, and touches only the allocator's settings.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
