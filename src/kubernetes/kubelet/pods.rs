//! What the kubelet's directory shows of its pods and their CSI volumes. The layout is that of `pkg/volume/csi`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::processes;
use crate::host::mount::{Location, MountTable};
use crate::host::{Result, files};

const CSI_VOLUMES: &str = "volumes/kubernetes.io~csi";
const LOGS: &str = "/var/log/pods";

/// The names of a volume's mount points: the one for a pod, and the one that it is staged at.
pub const TARGET: &str = "mount";
pub const STAGING: &str = "globalmount";

/// `vol_data.json`, which the kubelet writes beside a mount point before it calls the driver.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub driver_name: String,
    pub volume_handle: String,
    volume_lifecycle_mode: String,
}

impl Record {
    pub fn beside(mount_point: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(mount_point.with_file_name("vol_data.json")).ok()?).ok()
    }

    /// Whether the volume is written out in the pod's spec, and so ends with the pod.
    pub fn is_ephemeral(&self) -> bool {
        self.volume_lifecycle_mode == "Ephemeral"
    }
}

pub struct PodVolume {
    pub pod_uid: String,
    /// The PersistentVolume's name.
    pub name: String,
    /// Where the driver is to mount it.
    pub target: PathBuf,
    pub record: Option<Record>,
    pod_folder: PathBuf,
}

impl PodVolume {
    /// Lists the volumes of all drivers, sorted by path.
    pub fn all(directory: &Path) -> Result<Vec<Self>> {
        let mut volumes = Vec::new();
        for pod_uid in files::names_in(&directory.join("pods"))? {
            let pod_folder = directory.join("pods").join(&pod_uid);
            if pod_folder.is_file() {
                continue;
            }
            for name in files::names_if_any(&pod_folder.join(CSI_VOLUMES))? {
                let target = pod_folder.join(CSI_VOLUMES).join(&name).join(TARGET);
                let (pod_uid, pod_folder) = (pod_uid.clone(), pod_folder.clone());
                volumes.push(Self { pod_uid, name, record: Record::beside(&target), target, pod_folder });
            }
        }
        volumes.sort_by(|one, other| one.target.cmp(&other.target));
        Ok(volumes)
    }

    /// The folder that the volume is to cover, given where the kubelet's `pods` lies.
    pub fn bare_folder(&self, pods: &Location) -> Location {
        pods.join(&self.pod_uid).join(CSI_VOLUMES).join(&self.name).join(TARGET)
    }

    /// The kubelet starts no container before it has all the pod's volumes mounted.
    pub fn pod_has_started(&self) -> Result<bool> {
        Ok(!files::names_if_any(&self.pod_folder.join("containers"))?.is_empty())
    }

    /// The pod's namespace and name. Its logs are in `<namespace>_<name>_<uid>`.
    pub fn pod_name(&self) -> Option<(String, String)> {
        files::names_in(Path::new(LOGS)).ok()?.iter().find_map(|folder| {
            let (namespace, name) = folder.strip_suffix(&self.pod_uid)?.strip_suffix('_')?.split_once('_')?;
            Some((namespace.to_owned(), name.to_owned()))
        })
    }

    /// The host name is the pod's name unless the spec sets another. A pod on the host's network has none.
    pub fn pod_host_name(&self) -> Option<String> {
        let hosts = fs::read_to_string(self.pod_folder.join("etc-hosts")).ok()?;
        let entries = hosts.strip_prefix("# Kubernetes-managed hosts file.\n")?.lines();
        let mut names = entries.filter_map(|line| line.split_whitespace().last());
        names.find(|name| *name != "localhost" && !name.starts_with("ip6-")).map(str::to_owned)
    }
}

/// The pods that have a container running, by uid, each with the parts of its folder that its containers have mounted.
/// The kubelet gives every container some: its `/etc/hosts`, and its termination log.
pub fn running(pods: &Location) -> Result<BTreeMap<String, Vec<Location>>> {
    let (mut namespaces, mut running) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for process in processes()? {
        let namespace = fs::metadata(format!("/proc/{process}/ns/mnt")).map(|link| link.ino()).ok();
        if namespace.is_some_and(|namespace| namespaces.contains(&namespace)) {
            continue;
        }
        let Ok(table) = MountTable::of(process) else { continue };
        namespaces.extend(namespace);
        let topmost: BTreeMap<_, _> = table.iter().map(|mount| (&mount.point, &mount.root)).collect();
        for (point, root) in topmost {
            let uid = pods.path_to(root).and_then(|path| path.iter().next());
            // The kubelet's own mounts for `subPath` stay within the pod's folder.
            if let Some(uid) = uid.filter(|uid| !point.iter().any(|name| name == *uid)) {
                running.entry(uid.to_string_lossy().into_owned()).or_default().push(root.clone());
            }
        }
    }
    Ok(running)
}
