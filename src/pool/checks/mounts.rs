//! Mounts and loop devices of the pool that nothing will take away, and filesystems that have met errors.

use std::path::Path;

use super::probes::LoopUse;
use crate::doctor::{Check, Finding, shell_word};
use crate::host::filesystem::recorded_errors;
use crate::host::mount::MountTable;
use crate::host::{device_mapper, luks};
use crate::pool::Pool;
use crate::volume::Result;

pub const ERRORS: Check = Check("pool.errors");
pub const POOL_MOUNTS: Check = Check("leaks.pool_mounts");
pub const LOOP_DEVICES: Check = Check("leaks.loop_devices");

pub fn leaks(pool: &Pool) -> Vec<Finding> {
    let table = match pool.namespace.mounts() {
        Ok(table) => table,
        Err(error) => return [POOL_MOUNTS, LOOP_DEVICES].map(|check| check.cannot_tell(&error)).into(),
    };
    let (mounts, devices) = (pool_mounts(pool, &table), loop_devices(pool, &table));
    [POOL_MOUNTS.or_cannot_tell(mounts), LOOP_DEVICES.or_cannot_tell(devices)].concat()
}

fn pool_mounts(pool: &Pool, table: &MountTable) -> Result<Vec<Finding>> {
    let findings = pool.mounts_of_deleted_volumes(table)?.into_iter().map(|point| {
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

/// The pool's own filesystem, and those in its images.
pub fn errors(pool: &Pool) -> Result<Vec<Finding>> {
    let examine = |path: &Path, name: String, fix: &str| {
        let count = recorded_errors(path);
        let fix = format!("look for their cause in the kernel log, then {fix}");
        (count > 0).then(|| ERRORS.failure(format!("{name} has met errors: {count}"), fix).about(path.display()))
    };
    let own = examine(pool.path(), "the pool's filesystem".into(), "unmount it and check it with e2fsck");
    let images = pool.loop_devices(&pool.namespace.mounts()?)?.into_iter().filter_map(|device| {
        let stored = device_mapper::over(&device.name).unwrap_or(device.name);
        let name = format!("the filesystem in {:?}", device.image);
        examine(
            &Path::new("/dev").join(luks::over(&stored).unwrap_or(stored)),
            name,
            "restart the workload, which has it checked",
        )
    });
    Ok(ERRORS.ok_unless(own.into_iter().chain(images), "no ext4 of the pool or its images has recorded an error"))
}
