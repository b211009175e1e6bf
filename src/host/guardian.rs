//! A child process that lets a volume's writers go on if the driver dies while it holds them.

use std::ffi::c_void;
use std::fs::File;
use std::io::PipeWriter;
use std::os::fd::AsRawFd;

use linux_raw_sys::ioctl::FITHAW;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{Context, Result, checked};

/// It waits for the end of a pipe that only this process has open. Dropping it ends the child, which then does nothing.
pub struct Guardian {
    child: Pid,
    alive: Option<PipeWriter>,
}

impl Guardian {
    pub fn to_thaw(root: &File) -> Result<Self> {
        // SAFETY: FITHAW takes no argument.
        unsafe { Self::start(root, FITHAW, std::ptr::null_mut()) }
    }

    /// # Safety
    /// `argument` must be valid for the ioctl `request` on `file`. The child uses its own copy of that memory.
    pub(super) unsafe fn start(file: &File, request: u32, argument: *mut c_void) -> Result<Self> {
        let action = || "start the process that guards against a kill".to_owned();
        let (watch, alive) = std::io::pipe().doing(action)?;
        // SAFETY: the child makes only raw syscalls, allocates nothing and never returns.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                // A signal to the whole process group is meant for the driver.
                let mut signals = std::mem::zeroed();
                libc::sigfillset(&mut signals);
                libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
                // The child must not keep this process's locks, sockets and devices.
                let is_ready = libc::dup2(file.as_raw_fd(), 0) == 0 && libc::dup2(watch.as_raw_fd(), 1) == 1;
                libc::syscall(libc::SYS_close_range, 2u32, u32::MAX, 0u32);
                if is_ready && libc::read(1, [0u8].as_mut_ptr().cast(), 1) == 0 {
                    libc::ioctl(0, request as _, argument);
                }
                libc::_exit(0);
            }
            child
        };
        let child = checked(child).and_then(|_| Pid::from_raw(child).ok_or(Errno::CHILD)).doing(action)?;
        Ok(Self { child, alive: Some(alive) })
    }

    /// Has the child make its request, which needs no memory or descriptor that this process may have run out of.
    pub fn act_now(mut self) {
        self.alive = None;
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        if self.alive.is_some() {
            let _ = kill_process(self.child, Signal::KILL);
        }
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.child), WaitOptions::empty()));
    }
}
