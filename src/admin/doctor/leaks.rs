//! Mounts and loop devices that nothing will take away.

use std::collections::BTreeMap;
use std::path::Path;

use super::finding::shell_word;
use super::{Check, Finding};
use crate::backend::pool::Pool;
use crate::backend::pool::checkup::LoopUse;
use crate::host::mount::MountTable;
use crate::kubernetes::kubelet::pods::{PodVolume, Record, STAGING, TARGET};
use crate::volume::Result;

pub const POOL_MOUNTS: Check = Check("leaks.pool_mounts");
pub const LOOP_DEVICES: Check = Check("leaks.loop_devices");
pub const KUBELET_MOUNTS: Check = Check("leaks.kubelet_mounts");

pub fn of_pool(pool: &Pool) -> Vec<Finding> {
    let table = match pool.namespace.mounts() {
        Ok(table) => table,
        Err(error) => return [POOL_MOUNTS, LOOP_DEVICES].map(|check| check.cannot_tell(&error)).into(),
    };
    let (mounts, devices) = (pool_mounts(pool, &table), loop_devices(pool, &table));
    [POOL_MOUNTS.or_cannot_tell(mounts), LOOP_DEVICES.or_cannot_tell(devices)].concat()
}

fn pool_mounts(pool: &Pool, table: &MountTable) -> Result<Vec<Finding>> {
    let findings = pool.mounts_of_nothing(table)?.into_iter().map(|point| {
        let fix = format!("stop whatever uses it, then run `umount {}`", shell_word(&point));
        POOL_MOUNTS
            .failure(format!("{point:?} is a mount of a volume that no longer exists"), fix)
            .about(point.display())
    });
    Ok(POOL_MOUNTS.ok_unless(findings, "no deleted volume is still mounted"))
}

fn loop_devices(pool: &Pool, table: &MountTable) -> Result<Vec<Finding>> {
    let devices = pool.loop_devices(table)?;
    let findings = devices.iter().filter_map(|LoopUse { name, image, is_pinned, is_mounted }| {
        let unused = format!("/dev/{name} is attached to {image:?}, and no mount in sight uses it");
        let finding = match (is_mounted, is_pinned) {
            (true, _) if image.exists() => return None,
            (true, _) => LOOP_DEVICES.failure(
                format!("/dev/{name} is mounted, and its image {image:?} has been deleted"),
                format!(
                    "copy out what you need while it is mounted, then unmount it; `findmnt /dev/{name}` shows where"
                ),
            ),
            (false, true) => LOOP_DEVICES
                .warning(unused, format!("if no workload has this volume, run `losetup --detach /dev/{name}`")),
            (false, false) => LOOP_DEVICES.warning(
                unused,
                format!("unless it is being formatted, stop what holds it: `grep -lw {name} /proc/*/mountinfo`"),
            ),
        };
        Some(finding.about(format!("/dev/{name}")))
    });
    Ok(LOOP_DEVICES.ok_unless(findings, format!("loop devices of this pool, all in use: {}", devices.len())))
}

/// Of any CSI driver. To be called in the kubelet's namespace, with the real path of its directory.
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
