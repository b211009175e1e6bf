//! A disk that is attached to one of the nodes that want it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::site::{Backend, Site, for_many};
use super::writers::{HeldLock, Unflushed, Writer};
use crate::harness::*;

/// The driver of the serving node is killed, and then the node itself.
fn ride_out_a_failover(site: &mut Site, volume: &Volume) -> Result<()> {
    let targets = site.mount_everywhere(volume)?;
    let (lock, writers) = (HeldLock::take(&targets[1])?, Writer::start_all(&targets)?);
    Writer::expect_progress(&writers)?;
    site.nodes[0].restart()?;
    Writer::expect_progress(&writers)?;
    let unflushed = Unflushed::begin(&targets[1])?;

    site.power_off(0)?;

    Writer::expect_progress(&writers[1..])?;
    lock.expect_kept(&targets[2])?;
    unflushed.expect_whole(&targets[2])?;
    site.power_on(0)?;
    Writer::expect_progress(&writers)?;
    Writer::finish(writers, Some(0), &targets[2])?;
    wait_until("the old server lets go", || Ok(site.nodes[0].log()?.contains("no longer serving")))?;
    site.unmount_and_delete(volume)
}

/// Each node has the device under another number, which an xfs takes for its identity.
#[test]
fn on_linstor_writers_and_locks_ride_out_the_death_of_the_serving_node() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Linstor)?;
        let wish = for_many("data", Kind::Xfs).parameter("autoPlace", "3").parameter("storagePool", "pool_k8s");
        let volume = site.controller().create_with(wish)?;

        ride_out_a_failover(&mut site, &volume)?;

        assert_eq!(site.control("state", Value::Null)?["two_writers"], json!([]));
        Ok(())
    })
}

#[test]
fn on_hcloud_writers_and_locks_ride_out_the_death_of_the_serving_node() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Hcloud)?;
        let volume = site.controller().create_with(for_many("data", Kind::Ext4))?;
        ride_out_a_failover(&mut site, &volume)
    })
}

#[test]
fn an_export_stays_on_a_node_that_is_silent_but_not_fenced_and_outlasts_that_nodes_own_pod() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Linstor)?;
        let volume = site.controller().create_with(for_many("data", Kind::Ext4).parameter("autoPlace", "2"))?;
        let [_, b, _] = site.mount_everywhere(&volume)?;
        assert_eq!(fs::metadata(&b)?.mode() & 0o777, 0o777);
        site.unmount(0, &volume)?;
        write_payload(&b, "data")?;
        site.controller().delete(&volume).assert_fails(Code::FailedPrecondition, "node-a still serves");

        site.nodes[0].kill()?;

        wait_until("a node waits", || Ok(site.nodes[1].log()?.contains("may still be writing")))?;
        site.nodes[0].restart()?;
        expect_payload(&b, "data")?;
        let history = &site.control("state", Value::Null)?["resources"][&volume.id]["history"];
        assert!(history.as_array().context("no history")?.iter().all(|term| term["node"] == "node-a"), "{history}");
        site.unmount_and_delete(&volume)
    })
}

#[test]
fn a_volume_of_linbits_driver_is_served_with_its_data_also_by_hand() -> Result<()> {
    sandbox(|sandbox| {
        let site = Site::new(sandbox, Backend::Linstor)?;
        let seed = json!({"name": "old", "size_kib": 32768, "files": {"greeting": "hello"}, "exported": true});
        let mut left = site.control("volumes", seed)?;
        let mut volume = Volume::with_id("old", Kind::Ext4).mode(Mode::MultiNodeMultiWriter);
        volume.created.volume_context = serde_json::from_value(left["volume_context"].take())?;

        let (target, by_hand) = (site.mount(0, &volume)?, sandbox.path("node-b/by-hand"));
        site.stowage(1, &format!("volume mount old {}", by_hand.display()))?;

        for folder in [&target, &by_hand] {
            assert_eq!(fs::read_to_string(folder.join("greeting"))?, "hello");
        }
        site.unmount(0, &volume)?;
        site.stowage(1, "volume unmount old")?;
        assert_eq!(site.control("state", Value::Null)?["resources"]["old"]["primaries"], json!([]));
        site.unmount_and_delete(&volume)
    })
}
