//! Keeping the process's resident memory small.

/// glibc gives threads up to eight arenas for each core, and each arena keeps what it once needed. Threads here come
/// and go, so memory would creep up for hours. Call this before the first thread starts.
pub fn share_one_arena() {
    // SAFETY: mallopt takes two integers, and touches only the allocator's settings.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Once glibc has freed a large block, it takes others of that size from its heap, which a backup's packs leave full of
/// gaps. With a fixed threshold each goes back to the kernel.
pub fn return_large_blocks() {
    // SAFETY: as above.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

/// Unmaps the program's read-only pages, most of which were needed only for a while, such as those of the start or of a
/// backup. Those that are used again come back from the page cache.
pub fn release_code_pages() {
    unsafe extern "C" fn release(program: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: this only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        // SAFETY: the C library passes a valid description. A segment that is never writable has no page that differs
        // from the file, so dropping its whole pages changes nothing.
        unsafe {
            let segments = std::slice::from_raw_parts((*program).dlpi_phdr, (*program).dlpi_phnum.into());
            for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
                let start = ((*program).dlpi_addr + segment.p_vaddr) as usize;
                let (start, end) = (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
                libc::madvise(start as *mut _, end.saturating_sub(start), libc::MADV_DONTNEED);
            }
        }
        // The program comes first, and the libraries are left alone.
        1
    }
    // SAFETY: the callback keeps none of its arguments.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
}
