//! Giving a volume to a pod's `fsGroup`, where the filesystem or other writers get in the way.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use proto::volume_capability::AccessType;

use crate::harness::*;
use crate::shared::site::{Site, test_on};

fn with_group(volume: &Volume, group: u32) -> Volume {
    let mut volume = volume.clone();
    if let Some(AccessType::Mount(mount)) = &mut volume.capability.access_type {
        mount.volume_mount_group = group.to_string();
    }
    volume
}

// A server that squashes root never lets the root folder show that the walk is done. Were each retry to walk again, a
// volume that takes longer than the kubelet's timeout would never be published.
test_on!(a_repeated_publish_does_not_walk_the_volume_again: Bind);
fn a_repeated_publish_does_not_walk_the_volume_again(site: &mut Site) -> Result<()> {
    let node = site.node("node-a").start()?;
    let volume = with_group(&node.create("data", Kind::Directory)?, 2000);
    let target = node.publish(&volume, "pod")?;
    assert_eq!(target.metadata()?.gid(), 2000);
    cmd!("chgrp", "0", &target)?;

    node.publish(&volume, "pod")?;

    assert_eq!(target.metadata()?.gid(), 0);
    Ok(())
}

test_on!(files_that_another_node_deletes_meanwhile_do_not_fail_a_publish: Bindfs);
fn files_that_another_node_deletes_meanwhile_do_not_fail_a_publish(site: &mut Site) -> Result<()> {
    let node = site.node("node-a").start()?;
    let volume = node.create("data", Kind::Directory)?;
    let data = site.export().join("volumes").join(volume.key()).join("data");
    fs::write(data.join("lasting"), "")?;
    let is_done = AtomicBool::new(false);
    let churn = || -> Result<()> {
        let files: Vec<_> = (0..20).map(|index| data.join(index.to_string())).collect();
        while !is_done.load(Relaxed) {
            files.iter().try_for_each(|file| fs::write(file, ""))?;
            files.iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    };
    let publish = |group| -> Result<()> {
        let target = node.publish(&with_group(&volume, group), "pod")?;
        ensure!(data.join("lasting").metadata()?.gid() == group, "a file was left out");
        Ok(node.unpublish(&volume, &target)?)
    };

    thread::scope(|scope| {
        let writer = scope.spawn(churn);
        let published = (2000..2040).try_for_each(publish);
        is_done.store(true, Relaxed);
        published.and(writer.join().expect("no panic"))
    })
}
