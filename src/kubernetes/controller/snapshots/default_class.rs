//! Gives the driver a default VolumeSnapshotClass while it has no other.

use kube::Api;

use super::resources::VolumeSnapshotClass;
use crate::kubernetes::controller::defaults::Kind;
use crate::kubernetes::controller::{Cache, Context};

pub async fn run(context: &Context) {
    let classes = Cache::new(Api::all(context.client.clone()));
    let kind = Kind {
        mark: "snapshot.storage.kubernetes.io/is-default-class",
        old_mark: None,
        is_per_driver: true,
        driver: |class: &VolumeSnapshotClass| &class.driver,
    };
    tokio::join!(classes.watch(), kind.keep_a_default(&classes, &context.settings.driver));
}
