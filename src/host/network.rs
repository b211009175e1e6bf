//! A network namespace with nothing but loopback. What listens in one is in reach only of who holds the namespace.

use std::fs::File;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::mount::{Detached, MountFlags};
use super::{Context, Result, ioctl, on_new_thread};

pub struct Network(File);

impl Network {
    pub fn create() -> Result<Self> {
        on_new_thread(Self::unshare)
    }

    /// Moves the calling thread into a new one for good.
    pub(super) fn unshare() -> Result<Self> {
        let action = || "make a network namespace".to_owned();
        // SAFETY: this unshares no descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.doing(action)?;
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).doing(action)?;
        // SAFETY: the struct holds only integers and a pointer that may be null, so all zeros is a value of it.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(b"lo").for_each(|(slot, &byte)| *slot = byte as _);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        // SAFETY: SIOCSIFFLAGS reads one `ifreq`.
        unsafe { ioctl::with(&socket, libc::SIOCSIFFLAGS as u32, &mut request) }.doing(action)?;
        File::open("/proc/thread-self/ns/net").map(Self).doing(action)
    }

    /// Mounts it on the file at `path`, where it outlasts this process.
    pub fn pin(&self, path: &Path) -> Result<()> {
        File::create(path).doing(|| format!("create {path:?}"))?;
        Detached::bind(self.0.as_fd())?.attach(path, &MountFlags::default())
    }

    /// `None` if nothing is pinned there, as after a reboot.
    pub fn pinned_at(path: &Path) -> Result<Option<Self>> {
        let open = |_| File::open(path).map(Self).doing(|| format!("open {path:?}"));
        super::mount::at(path)?.map(open).transpose()
    }

    /// The sockets and the mounts that `work` makes belong to this namespace, whichever thread uses them later.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            rustix::thread::move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
                .doing(|| "enter a network namespace".into())?;
            work()
        })
    }
}
