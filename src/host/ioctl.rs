//! Wrappers for `ioctl`. Only forked children call it directly.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Result;

use super::checked;

/// # Safety
/// `request` must read and write nothing beyond the `T` that `argument` points to.
pub unsafe fn with<T>(file: impl AsFd, request: u32, argument: &mut T) -> Result<()> {
    // SAFETY: the caller vouches for the request, and the reference is valid throughout the call.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, std::ptr::from_mut(argument)) }).map(drop)
}

/// Makes a request that takes no argument.
pub fn plain(file: impl AsFd, request: u32) -> Result<usize> {
    // SAFETY: a request that does expect a pointer fails on this null one with EFAULT.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, 0usize) })
}

/// Makes a request that takes a small number in place of a pointer.
///
/// # Safety
/// `request` must not take its argument for a pointer.
pub unsafe fn with_number(file: impl AsFd, request: u32, number: usize) -> Result<usize> {
    // SAFETY: the caller vouches for the request.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, number) })
}
