//! Mounts in the kubelet's directory that nothing will take away.

use std::collections::BTreeMap;
use std::path::Path;

use crate::doctor::{Check, Finding, shell_word};
use crate::host::mount::MountTable;
use crate::kubernetes::kubelet::pods::{PodVolume, Record, STAGING, TARGET};
use crate::volume::Result;

pub const KUBELET_MOUNTS: Check = Check("leaks.kubelet_mounts");

/// Covers all CSI drivers. Call it in the kubelet's namespace, with the real path of its directory.
pub fn of_kubelet(directory: &Path, volumes: &[PodVolume]) -> Result<Vec<Finding>> {
    let table = MountTable::own()?;
    let is_csi = |point: &Path| {
        let is_target = point.ends_with(TARGET) && point.iter().any(|name| name == "kubernetes.io~csi");
        point.starts_with(directory) && (is_target || point.ends_with(STAGING))
    };
    let mut stacked = BTreeMap::<&Path, usize>::new();
    for mount in table.iter().filter(|mount| is_csi(&mount.point)) {
        *stacked.entry(&mount.point).or_default() += usize::from(table.is_stacked(mount));
    }
    let has_pod = |staged: &Record| {
        let mut records = volumes.iter().filter_map(|volume| volume.record.as_ref());
        records.any(|one| (&one.driver_name, &one.volume_handle) == (&staged.driver_name, &staged.volume_handle))
    };
    let findings = stacked.iter().filter_map(|(&point, &extra)| {
        let unmount = format!("`umount {}`", shell_word(point));
        let (problem, fix) = match Record::beside(point) {
            None => (
                format!("{point:?} is mounted with no vol_data.json beside it, so the kubelet cannot unmount it"),
                format!("once its pod has ended, run {unmount}"),
            ),
            Some(record) if point.ends_with(STAGING) && !has_pod(&record) => (
                format!("volume {} of {} is staged, and no pod has it", record.volume_handle, record.driver_name),
                format!("if it is still so in a few minutes, run {unmount}"),
            ),
            Some(record) if extra > 0 => (
                format!("{point:?}, of {}, is mounted {} times over", record.driver_name, extra + 1),
                format!("run {unmount} until one mount is left"),
            ),
            Some(_) => return None,
        };
        Some(KUBELET_MOUNTS.warning(problem, fix).about(point.display()))
    });
    Ok(KUBELET_MOUNTS.ok_unless(findings, format!("CSI mounts, each made once and for a pod: {}", stacked.len())))
}
