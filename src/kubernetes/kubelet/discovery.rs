//! Finds the kubelet's directory, which differs from one distribution to the next.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::Pid;

use super::Error;
use crate::host::mount::MountTable;
use crate::host::{self, Namespace, View, files};

/// The programs that have a kubelet in them, by how their process names start.
const KUBELETS: [&str; 4] = ["kubelet", "kubelite", "k3s", "hyperkube"];
const STOCK_DIRECTORY: &str = "/var/lib/kubelet";

#[derive(Clone)]
pub enum Hint {
    /// The operator named the directory, and mounted it into this pod.
    Directory { path: PathBuf, pod_uid: Option<String> },
    /// The kubelet is the process that has this pod's volumes mounted.
    PodUid(String),
}

#[derive(Clone)]
pub struct Home {
    pub directory: PathBuf,
    /// The kubelet's process and its namespace, unless its directory is in ours.
    pub process: Option<(Pid, Arc<View>)>,
}

impl Home {
    pub fn find(hint: &Hint) -> Result<Self, Error> {
        match hint {
            Hint::Directory { path, pod_uid } => {
                let proof = path.join("pods").join(pod_uid.as_deref().unwrap_or_default());
                let home = proof.is_dir().then(|| Self { directory: path.clone(), process: None });
                home.ok_or_else(|| Error::WrongDirectory { path: path.clone(), missing: proof })
            }
            Hint::PodUid(uid) => Self::of_pod(uid),
        }
    }

    /// Other pods may have the same mounts under other paths, so only a kubelet, or else the node's init, is believed.
    fn of_pod(uid: &str) -> Result<Self, Error> {
        for process in kubelets()?.chain([Pid::INIT]) {
            // A process may end while it is looked at.
            let Ok(table) = MountTable::of(process) else { continue };
            if let Some(directory) = table.iter().find_map(|mount| directory_above(&mount.point, uid)) {
                return Ok(Self { directory, process: Some((process, View::of(process)?.into())) });
            }
        }
        Err(Error::NoKubelet)
    }

    /// The kubelet that runs on this node, if its process is in sight. `given` is its directory, where that is known.
    pub fn in_sight(given: Option<&Path>) -> host::Result<Option<Self>> {
        for process in kubelets()? {
            let (Ok(view), Ok(table)) = (View::of(process), MountTable::of(process)) else { continue };
            let mounted = table.iter().filter_map(|mount| directory_of_any_pod(&mount.point));
            let candidates: Vec<_> = match given {
                Some(directory) => vec![directory.to_owned()],
                None => root_dir_flag(process).into_iter().chain(mounted).chain([STOCK_DIRECTORY.into()]).collect(),
            };
            let mut home = Self { directory: PathBuf::new(), process: Some((process, view.into())) };
            let first = || host::Result::Ok(candidates.into_iter().find(|path| path.join("pods").is_dir()));
            if let Some(directory) = home.namespace().enter(first)? {
                home.directory = directory;
                return Ok(Some(home));
            }
        }
        Ok(None)
    }

    /// The mount namespace in which the directory's path is valid.
    pub fn namespace(&self) -> Namespace {
        let namespace = Namespace::default();
        self.process.iter().for_each(|(_, view)| namespace.follow(view.clone()));
        namespace
    }

    /// Whether looking again could find anything better.
    pub fn may_be_stale(&self) -> bool {
        let is_current = |(process, view): &(Pid, Arc<View>)| {
            is_kubelet(*process) && View::of(*process).is_ok_and(|now| now.is_same_as(view))
        };
        self.process.as_ref().is_some_and(|process| !is_current(process))
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let views = self.process.as_ref().zip(other.process.as_ref());
        self.directory == other.directory && views.is_none_or(|((_, one), (_, other))| one.is_same_as(other))
    }
}

/// All visible processes. Any of them may end while it is looked at.
pub fn processes() -> host::Result<impl Iterator<Item = Pid>> {
    Ok(files::names_in(Path::new("/proc"))?.into_iter().filter_map(|name| Pid::from_raw(name.parse().ok()?)))
}

fn kubelets() -> host::Result<impl Iterator<Item = Pid>> {
    Ok(processes()?.filter(|&process| is_kubelet(process)))
}

/// Any pod can copy the kubelet's name and mount points, but cannot be root in the node's PID and user namespaces.
fn is_kubelet(process: Pid) -> bool {
    let name = fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
    let status = |process: Pid, part| fs::metadata(format!("/proc/{process}/{part}")).ok();
    let is_of_init = |part| status(process, part).zip(status(Pid::INIT, part)).is_some_and(|(a, b)| a.ino() == b.ino());
    KUBELETS.iter().any(|kubelet| name.starts_with(kubelet))
        && status(process, "").is_some_and(|folder| folder.uid() == 0)
        && ["ns/pid", "ns/user"].into_iter().all(is_of_init)
}

/// `<directory>/pods/<uid>/volumes/...`
fn directory_above(mount_point: &Path, uid: &str) -> Option<PathBuf> {
    let tail = Path::new("pods").join(uid).join("volumes");
    mount_point.ancestors().find(|path| path.ends_with(&tail))?.ancestors().nth(3).map(Path::to_owned)
}

fn directory_of_any_pod(mount_point: &Path) -> Option<PathBuf> {
    mount_point.iter().find_map(|name| directory_above(mount_point, name.to_str().filter(|name| *name != "/")?))
}

/// MicroK8s keeps the kubelet's flags in a file, so only its mounts show its directory.
fn root_dir_flag(process: Pid) -> Option<PathBuf> {
    let line = fs::read_to_string(format!("/proc/{process}/cmdline")).ok()?;
    let mut words = line.split('\0').flat_map(|word| word.splitn(2, '='));
    words.find(|word| *word == "--root-dir").and(words.next()).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_pod_s_volumes_give_the_directory() {
        let found = |point: &str| directory_above(Path::new(point), "1a");
        assert_eq!(found("/var/lib/k0s/kubelet/pods/1a/volumes/secret/x"), Some("/var/lib/k0s/kubelet".into()));
        assert_eq!(found("/var/lib/kubelet/pods/1ab/volumes/secret/x"), None);
        assert_eq!(found("/var/lib/kubelet/pods/1a/etc-hosts"), None);
    }
}
