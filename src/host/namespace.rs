//! The mount namespace that workloads get their volumes in.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, PoisonError, RwLock};

use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::mount::{Mount, MountTable};
use super::{Context, Error, Result, on_new_thread};

/// Another process's view of the filesystem. It stays valid when that process ends.
pub struct View {
    namespace: File,
    root: File,
}

impl View {
    pub fn of(process: Pid) -> Result<Self> {
        let open = |name| {
            let path = format!("/proc/{}/{name}", process.as_raw_pid());
            File::open(&path).doing(|| format!("open {path}"))
        };
        Ok(Self { namespace: open("ns/mnt")?, root: open("root")? })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let id = |view: &Self| view.namespace.metadata().map(|status| status.ino()).ok();
        id(self) == id(other)
    }

    /// Moves the calling thread into this view for good, so the thread must not be reused.
    fn adopt(&self) -> rustix::io::Result<()> {
        // SAFETY: this unshares the root and the working directory. Only unsharing descriptors could be unsound.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        rustix::thread::move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        rustix::process::fchdir(&self.root)?;
        rustix::process::chroot(".")
    }
}

/// Stowage's own namespace, until it is told to [`follow`](Self::follow) another. Clones share that state.
#[derive(Clone, Default)]
pub struct Namespace(Arc<RwLock<Option<Arc<View>>>>);

impl Namespace {
    pub fn follow(&self, view: Arc<View>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(view);
    }

    pub fn is_own(&self) -> bool {
        self.0.read().unwrap_or_else(PoisonError::into_inner).is_none()
    }

    /// Runs `work` where paths, and the mount table, are this namespace's. The pool and the tools may not be there.
    pub fn enter<T: Send, E: From<Error> + Send>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E> + Send,
    ) -> std::result::Result<T, E> {
        let Some(view) = self.0.read().unwrap_or_else(PoisonError::into_inner).clone() else { return work() };
        let action = || "enter the kubelet's mount namespace".to_owned();
        on_new_thread(|| view.adopt().doing(action).map_err(E::from).and_then(|()| work()))
    }

    pub fn mounts(&self) -> Result<MountTable> {
        self.enter(MountTable::own)
    }

    /// See [`MountTable::covering`].
    pub fn mounts_covering(&self, may_matter: impl Fn(&Mount) -> bool + Send) -> Result<MountTable> {
        self.enter(|| MountTable::covering(may_matter))
    }
}
