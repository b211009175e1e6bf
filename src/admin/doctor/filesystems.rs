//! Mounted filesystems that have met errors.

use std::path::Path;

use super::{Check, Finding};
use crate::backend::pool::Pool;
use crate::host::filesystem::recorded_errors;
use crate::volume::Result;

pub const ERRORS: Check = Check("pool.errors");

/// The pool's own filesystem, and those in its images.
pub fn of_pool(pool: &Pool) -> Result<Vec<Finding>> {
    let examine = |path: &Path, name: String, fix: &str| {
        let count = recorded_errors(path);
        let fix = format!("look for their cause in the kernel log, then {fix}");
        (count > 0).then(|| ERRORS.failure(format!("{name} has met errors: {count}"), fix).about(path.display()))
    };
    let own = examine(pool.path(), "the pool's filesystem".into(), "unmount it and check it with e2fsck");
    let images = pool.loop_devices(&pool.namespace.mounts()?)?.into_iter().filter_map(|device| {
        let name = format!("the filesystem in {:?}", device.image);
        examine(&Path::new("/dev").join(device.name), name, "restart the workload, which has it checked")
    });
    Ok(ERRORS.ok_unless(own.into_iter().chain(images), "no ext4 of the pool or its images has recorded an error"))
}
