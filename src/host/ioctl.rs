//! The one place that calls `ioctl`.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// # Safety
/// `request` must read and write nothing beyond the `T` that `argument` points to.
pub(super) unsafe fn with<T>(file: impl AsFd, request: u32, argument: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the request, and the reference is valid throughout the call.
    let result = unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, std::ptr::from_mut(argument)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// For requests that take no argument.
pub(super) fn plain(file: impl AsFd, request: u32) -> io::Result<i32> {
    // SAFETY: a request that does expect a pointer fails on this null one with EFAULT.
    let result = unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, 0usize) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
