//! Finds a few mounts among thousands, by caching each as it was when first seen.
//!
//! Every search lists the ids and rereads the mounts that it picks. So the cache cannot hide a new mount or show one
//! that is gone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::Mount;
use super::statmount::{self, Found, Id};

/// Sorted by id.
type Seen = Vec<(Id, Arc<Mount>)>;

/// The mounts of the namespace that was searched last. Ids are unique across namespaces.
static SEEN: Mutex<Seen> = Mutex::new(Vec::new());

/// The mounts that `may_matter`, with their parents. `None` where the kernel cannot help.
pub fn select(may_matter: impl Fn(&Mount) -> bool) -> Option<Vec<Mount>> {
    let mut picked = BTreeMap::new();
    for (id, _) in refreshed()?.into_iter().filter(|(_, mount)| may_matter(mount)) {
        let Found::Mount { mount, parent } = statmount::describe(id)? else { continue };
        picked.insert(id, *mount);
        // The parent of the root lies out of reach.
        if let Some(Found::Mount { mount, .. }) = statmount::describe(parent) {
            picked.insert(parent, *mount);
        }
    }
    Some(picked.into_values().collect())
}

fn refreshed() -> Option<Seen> {
    let ids = statmount::list()?;
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut earlier = std::mem::take(&mut *seen).into_iter().peekable();
    seen.reserve(ids.len());
    for id in ids {
        while earlier.next_if(|(other, _)| *other < id).is_some() {}
        if let Some(known) = earlier.next_if(|(other, _)| *other == id) {
            seen.push(known);
        } else if let Found::Mount { mount, .. } = statmount::describe(id)? {
            seen.push((id, mount.into()));
        }
    }
    Some(seen.clone())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsFd;

    use rustix::mount::{self, MountFlags, MountPropagationFlags};
    use rustix::thread::UnshareFlags;

    use super::super::{Location, MountTable, at};

    fn in_own_namespace(body: impl FnOnce(&std::path::Path) + Send) {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // SAFETY: this unshares no descriptors.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
                mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
                mount::mount(
                    "a source",
                    folder.path(),
                    "tmpfs",
                    MountFlags::NOEXEC | MountFlags::SYNCHRONOUS,
                    c"size=1m",
                )
                .unwrap();
                body(folder.path());
            });
        });
    }

    #[test]
    fn a_mount_reads_the_same_alone_as_in_the_table_and_a_stale_memory_hides_none() {
        in_own_namespace(|root| {
            let (data, target) = (root.join("pool/vol-1/data"), root.join("a \\ target"));
            [&data, &target].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
            mount::mount_bind(&data, &target).unwrap();
            MountTable::covering(|_| false).unwrap();
            mount::mount_change(&target, MountPropagationFlags::SHARED).unwrap();
            mount::mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOATIME, c"").unwrap();
            fs::rename(root.join("pool"), root.join("renamed")).unwrap();

            let table = MountTable::own().unwrap();
            for mount in MountTable::covering(|_| true).unwrap().iter().chain(&at(&target).unwrap()) {
                assert_eq!(table.get(mount.id), Some(mount));
            }
            let moved = Location::of(fs::File::open(root.join("renamed/vol-1/data")).unwrap().as_fd()).unwrap();
            let is_used =
                || MountTable::covering(moved.may_contain()).unwrap().iter().any(|one| moved.contains(&one.root));
            assert!(is_used());
            mount::unmount(&target, mount::UnmountFlags::empty()).unwrap();
            assert!(!is_used());
        });
    }
}
