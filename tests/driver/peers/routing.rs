//! Every controller call gives the right answer through any process.

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn every_call_works_through_every_node_and_through_a_controller_with_no_pool() -> Result<()> {
    sandbox(|sandbox| {
        let (nodes, controller) = (three(sandbox)?, controller(sandbox)?.start()?);
        let holder = &nodes[1];
        for asked in nodes.iter().chain([&controller]) {
            let volume = asked.create_with(on("node-b", "data"))?;
            write_payload(&holder.mount(&volume)?, asked.node_id())?;
            asked.delete(&volume).assert_fails(Code::FailedPrecondition, "in use");
            holder.unmount(&volume)?;

            assert_eq!(asked.list()?, [volume.id.as_str()]);
            assert_eq!(asked.get(&volume)?.volume.as_ref(), Some(&volume.created));
            let snapshot = asked.snapshot("before", &volume)?;
            assert_eq!(asked.list_snapshots()?, std::slice::from_ref(&snapshot));
            for copy in [anywhere("restored").restoring(&snapshot), anywhere("clone").cloning(&volume)] {
                let copy = asked.create_with(copy)?;
                expect_payload(&holder.mount(&copy)?, asked.node_id())?;
                holder.unmount(&copy)?;
                asked.delete(&copy)?;
            }
            assert_eq!(asked.expand(&volume, 64 * MIB)?.capacity_bytes, 64 * MIB);

            asked.delete_snapshot(&snapshot)?;
            asked.delete(&volume)?;
            asked.get(&volume).assert_fails(Code::NotFound, &volume.id);
            assert_eq!((stored(&nodes)?, holder.pool_entries("snapshots")?.len()), (0, 0));
        }
        assert!(!controller.pool().exists());
        Ok(())
    })
}

#[test]
fn publishing_on_the_wrong_node_names_the_owner() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        a.stage(&volume).assert_fails(Code::FailedPrecondition, "lies on node node-c");
        a.publish(&volume, "pod").assert_fails(Code::FailedPrecondition, "lies on node node-c");
        a.expect_nothing_attached(sandbox)
    })
}

#[test]
fn pages_hold_each_volume_once_whichever_node_is_asked_for_the_next() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        let create = |number: usize| Ok(nodes[0].create_with(on(NODES[number % 5 % 3], &format!("v{number}")))?.id);
        let mut expected = (0..11).map(create).collect::<Result<Vec<_>>>()?;
        expected.sort();
        for max_entries in [1, 2, 4, 11, 12] {
            let (mut seen, mut starting_token) = (Vec::new(), String::new());
            for asked in nodes.iter().cycle().take(expected.len()) {
                let page = asked.call(ListVolumesRequest { starting_token, max_entries })?;
                assert!((1..=max_entries).contains(&page.entries.len().try_into()?));
                seen.extend(page.entries.into_iter().filter_map(|entry| Some(entry.volume?.volume_id)));
                starting_token = page.next_token;
                if starting_token.is_empty() {
                    break;
                }
            }
            assert_eq!(seen, expected);
        }
        let unknown = ListVolumesRequest { starting_token: "nonsense".into(), max_entries: 0 };
        nodes[0].call(unknown).assert_fails(Code::Aborted, "token");
        Ok(())
    })
}

#[test]
fn an_id_that_stowage_never_gave_is_not_found_and_counts_as_deleted() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = three(sandbox)?;
        let unknown = Volume::with_id("nonsense", Kind::Directory);
        a.get(&unknown).assert_fails(Code::NotFound, "nonsense");
        Ok(a.delete(&unknown)?)
    })
}

test_each_kind!(csi_sanity_passes_with_the_controller_on_another_node: Directory, Ext4);
fn csi_sanity_passes_with_the_controller_on_another_node(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    // The suite mounts some volumes that it made with no topology, so only its node may have a pool.
    let node = member(sandbox, "node-a")?.flags(["--peer-listen", ADDRESSES[0]]).start()?;
    let controller = bare_controller(sandbox)?.flags(["--peers", ADDRESSES[0]]).start()?;
    csi_sanity(&controller, &node, kind)?;
    assert!(controller.log()?.contains("CreateVolume"));
    node.expect_nothing_attached(sandbox)
}
