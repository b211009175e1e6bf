//! A pod's `fsGroup`. The kubelet leaves it to a driver that offers to apply it.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use proto::node_service_capability::{Rpc, Type, rpc};
use proto::volume_capability::AccessType;

use super::site::{Site, test_on};
use crate::harness::*;

fn with_group(volume: &Volume, group: &str) -> Volume {
    let mut volume = volume.clone();
    if let Some(AccessType::Mount(mount)) = &mut volume.capability.access_type {
        mount.volume_mount_group = group.into();
    }
    volume
}

fn fill(folder: &Path, outside: &Path) -> Result<()> {
    fs::create_dir_all(folder.join("sub"))?;
    fs::write(folder.join("sub/file"), "")?;
    symlink(outside, folder.join("link"))?;
    cmd!("chmod", "-R", "u=rwX,go=", folder).map(drop)
}

fn groups_and_modes(folder: &Path) -> Result<Vec<(u32, u32)>> {
    let look = |name| folder.join(name).metadata().map(|found| (found.gid(), found.mode() & 0o7777));
    Ok([".", "sub", "sub/file"].into_iter().map(look).collect::<Result<_, _>>()?)
}

test_on!(volumes_are_given_to_the_group_and_existing_folders_are_not: Bind);
fn volumes_are_given_to_the_group_and_existing_folders_are_not(site: &mut Site) -> Result<()> {
    let [a, _b, _c] = site.start()?;
    let offered = a.call(proto::NodeGetCapabilitiesRequest {})?.capabilities;
    let offer = Some(Type::Rpc(Rpc { r#type: rpc::Type::VolumeMountGroup.into() }));
    assert!(offered.iter().any(|capability| capability.r#type == offer));
    let (outside, untouched) = (site.sandbox.folder("outside")?, [(0, 0o700), (0, 0o700), (0, 0o600)]);

    fill(&a.pool().join("films"), &outside)?;
    let folder = with_group(&Volume::with_id("folder:films", Kind::Directory), "2000");
    assert_eq!(groups_and_modes(&a.mount(&folder)?)?, untouched);

    for kind in [Kind::Directory, Kind::Ext4] {
        let volume = a.create(&format!("{kind:?}"), kind)?;
        fill(&a.mount(&volume)?, &outside)?;
        assert_eq!(groups_and_modes(&a.publish_read_only(&with_group(&volume, "2000"), "reader")?)?, untouched);
        a.publish(&with_group(&volume, "staff"), "named").assert_fails(Code::InvalidArgument, "volume_mount_group");

        let target = a.publish(&with_group(&volume, "2000"), "writer")?;

        assert_eq!(groups_and_modes(&target)?, [(2000, 0o2770), (2000, 0o2770), (2000, 0o660)]);
        assert_eq!(outside.metadata()?.gid(), 0);
    }
    Ok(())
}
