//! Where new volumes go, and that one name gives one volume.

use super::cluster::*;
use crate::harness::proto::GetCapacityRequest;
use crate::harness::*;

#[test]
fn create_follows_requisite_and_preferred_topology() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = three(sandbox)?;
        for node in NODES {
            let volume = a.create_with(anywhere(node).requisite(&NODES).preferred(&[node, "node-a"]))?;
            assert_eq!(owner(&volume), node);
            let volume = a.create_with(anywhere(&format!("not-a-{node}")).requisite(&NODES[1..]))?;
            assert_ne!(owner(&volume), "node-a");
        }
        a.create_with(on("node-z", "lost")).assert_fails(Code::ResourceExhausted, "node-a, node-b, node-c");
        a.create_with(anywhere("lost"))?;
        Ok(())
    })
}

#[test]
fn volumes_and_capacity_follow_free_space() -> Result<()> {
    sandbox(|sandbox| {
        let start = |index: usize, size| {
            let name = format!("disk-{index}");
            sandbox.disk(&name, "tmpfs", size)?;
            node(sandbox, index)?.pool(sandbox.path(name)).start()
        };
        let nodes = [start(0, 16 * MIB)?, start(1, 256 * MIB)?, start(2, 768 * MIB)?];
        let free = |node: Option<&str>| {
            let request = GetCapacityRequest { accessible_topology: node.map(node_topology), ..Default::default() };
            nodes[0].call(request).map(|capacity| (capacity.available_capacity + MIB / 2) / MIB)
        };
        // Each pool keeps a hundredth as headroom, and another as its own reserve.
        assert_eq!([free(None)?, free(Some("node-b"))?, free(Some("node-z"))?], [1019, 251, 0]);

        for number in 0..40 {
            nodes[0].create_with(anywhere(&format!("v{number}")))?;
        }
        let counts = [stored(&nodes[..1])?, stored(&nodes[1..2])?, stored(&nodes[2..])?];
        assert!(counts[0] == 0 && counts[1] > 0 && counts[2] > counts[1], "{counts:?}");
        Ok(())
    })
}

#[test]
fn creates_at_once_through_every_node_make_no_twin() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        for number in 1..=20 {
            // Each prefers itself, so that they would all choose differently.
            let wish = |node: &Driver| anywhere(&format!("v{number}")).preferred(&[node.node_id()]).request;
            let [a, b, c] = nodes.each_ref().map(|node| node.spawn(wish(node))).map(Pending::wait);
            let first = a?;
            assert_eq!([&b?, &c?], [&first; 2]);
            assert_eq!(stored(&nodes)?, number);
        }
        Ok(())
    })
}

#[test]
fn a_retry_after_every_node_restarted_finds_the_first_volume() -> Result<()> {
    sandbox(|sandbox| {
        let mut nodes = three(sandbox)?;
        let first = nodes[0].create_with(anywhere("data").preferred(&["node-b"]))?;
        nodes.iter_mut().try_for_each(Driver::restart)?;
        assert_eq!(nodes[2].create_with(anywhere("data").preferred(&["node-c"]))?, first);
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}

#[test]
fn a_name_in_use_is_refused_on_another_node() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        nodes[0].create_with(on("node-b", "data"))?;
        nodes[2].create_with(on("node-c", "data")).assert_fails(Code::AlreadyExists, "topology");
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}

#[test]
fn a_name_used_again_after_a_delete_goes_to_the_node_now_preferred() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        for node in NODES {
            let volume = a.create_with(anywhere("data").preferred(&[node]))?;
            assert_eq!(owner(&volume), node);
            b.delete(&volume)?;
        }
        Ok(())
    })
}
