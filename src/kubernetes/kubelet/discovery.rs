//! Finds the kubelet's directory, which differs from one distribution to the next.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::Pid;

use super::Error;
use crate::host::mount::MountTable;
use crate::host::{View, files};

/// The programs that have a kubelet in them, by how their process names start.
const KUBELETS: [&str; 4] = ["kubelet", "kubelite", "k3s", "hyperkube"];

#[derive(Clone)]
pub enum Hint {
    /// The operator named the directory, and mounted it into this pod.
    Directory { path: PathBuf, pod_uid: Option<String> },
    /// The kubelet is the process that has this pod's volumes mounted.
    PodUid(String),
}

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
                let home = Self { directory: path.clone(), process: None };
                if proof.is_dir() {
                    Ok(home)
                } else {
                    Err(Error::WrongDirectory { path: path.clone(), missing: proof })
                }
            }
            Hint::PodUid(uid) => Self::of_pod(uid),
        }
    }

    /// Other pods may have the same mounts under other paths, so only a kubelet, or else the node's init, is believed.
    fn of_pod(uid: &str) -> Result<Self, Error> {
        let names = files::names_in(Path::new("/proc"))?;
        let processes = names.iter().filter_map(|name| Pid::from_raw(name.parse().ok()?));
        let kubelets = processes.filter(|&process| is_kubelet(process));
        for process in kubelets.chain([Pid::INIT]) {
            // A process may end while it is looked at.
            let Ok(table) = MountTable::of(process) else { continue };
            if let Some(directory) = table.iter().find_map(|mount| directory_above(&mount.point, uid)) {
                return Ok(Self { directory, process: Some((process, View::of(process)?.into())) });
            }
        }
        Err(Error::NoKubelet)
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

/// Any pod can take the name and the mount points, but not the node's own PID and user namespaces as root.
fn is_kubelet(process: Pid) -> bool {
    let name = fs::read_to_string(format!("/proc/{}/comm", process.as_raw_pid())).unwrap_or_default();
    let status = |process: Pid, part| fs::metadata(format!("/proc/{}/{part}", process.as_raw_pid())).ok();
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
