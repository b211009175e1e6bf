//! Volumes that have no mark of their namespace, and cannot simply be given one.

use std::fs;

use super::plugin::{Backend, Job, Plugin, with_plugin};
use crate::harness::*;
use crate::hcloud::cloud;

const UNKNOWN: &str = "cannot tell which namespace";
const ANOTHERS: &str = "belongs to another namespace";

fn grant_policy(plugin: &Plugin) {
    plugin.api.servers().failure = None;
}

#[test]
fn a_raw_disk_mounts_only_where_its_registrations_can_be_seen() -> Result<()> {
    with_plugin(Backend::Hcloud, Job::WithoutPolicy, |plugin| {
        let volume = plugin.driver.create_with(cloud::wish("data", Kind::Block))?;
        plugin.register("shop", "data", &volume)?;
        plugin.register("blog", "data", &volume)?;

        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, UNKNOWN);

        grant_policy(plugin);
        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, ANOTHERS);
        plugin.mount("shop", &volume)?;
        Ok(plugin.unmount("shop", &volume)?)
    })
}

#[test]
fn a_disk_mounts_read_only_once_its_namespace_is_known() -> Result<()> {
    with_plugin(Backend::Linstor, Job::WithoutPolicy, |plugin| {
        let clone = plugin.driver.create_with(plugin.request("clone").cloning(&plugin.used_volume()?))?;

        plugin.mount_read_only("blog", &clone).assert_fails(Code::FailedPrecondition, UNKNOWN);
        assert!(plugin.driver.mounts()?.is_empty(), "the refused call left a mount");

        plugin.expect_orders("shop", &clone)?;
        plugin.mount_read_only("blog", &clone).assert_fails(Code::FailedPrecondition, ANOTHERS);
        expect_payload(&plugin.mount_read_only("shop", &clone)?, "orders")?;
        Ok(plugin.unmount("shop", &clone)?)
    })
}

#[test]
fn a_mounted_disk_is_not_marked_for_a_newcomer() -> Result<()> {
    with_plugin(Backend::Hcloud, Job::WithoutPolicy, |plugin| {
        let volume = plugin.create("shop", "data")?;
        let target = plugin.mount("shop", &volume)?;
        write_payload(&target, "orders")?;
        rustix::fs::removexattr(&target, "trusted.stowage.nomad-namespace")?;

        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, UNKNOWN);

        expect_payload(&target, "orders")?;
        plugin.unmount("shop", &volume)?;
        plugin.expect_orders("shop", &volume)
    })
}

#[test]
fn a_full_pool_still_marks_its_volumes() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
        let driver = sandbox.driver().pool(disk.path());
        let plugin = Plugin::start(sandbox, driver, Backend::Local, Job::WithoutPolicy)?;
        let volume = plugin.create("shop", "data")?;
        let filler = plugin.driver.volume_folder(&volume).join("data");
        let refusal = (0..).find_map(|number: u32| fs::File::create(filler.join(number.to_string())).err());
        assert_eq!(refusal.map(|error| error.kind()), Some(std::io::ErrorKind::StorageFull));

        plugin.mount("shop", &volume)?;
        plugin.unmount("shop", &volume)?;

        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, ANOTHERS);
        Ok(())
    })
}
