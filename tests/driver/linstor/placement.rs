//! Where replicas go, the topology that is reported, and capacity.

use serde_json::json;

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::*;

fn on(node: &str) -> Topology {
    topology(&[(HOSTNAME, node), ("zone", if ["n1", "n2"].contains(&node) { "a" } else { "b" })])
}

fn placed(mut wish: NewVolume, requisite: &[&str], preferred: &[&str]) -> NewVolume {
    let [requisite, preferred] = [requisite, preferred].map(|nodes| nodes.iter().copied().map(on).collect());
    wish.request.accessibility_requirements = Some(TopologyRequirement { requisite, preferred });
    wish
}

#[test]
fn a_node_reports_its_name_pools_and_properties() -> Result<()> {
    in_cluster(|cluster| {
        let info = cluster.driver("n3")?.call(NodeGetInfoRequest {})?;

        let pools = [("linbit.com/sp-pool_k8s", "true"), ("linbit.com/sp-DfltDisklessStorPool", "true")];
        let expected = topology(&[(HOSTNAME, "n3"), ("zone", "b"), pools[0], pools[1]]);
        assert_eq!((info.node_id.as_str(), info.accessible_topology), ("n3", Some(expected)));
        cluster.driver("n9")?.call(NodeGetInfoRequest {}).assert_fails(Code::NotFound, "linstor node list");
        Ok(())
    })
}

#[test]
fn replicas_go_where_the_class_and_the_preferred_node_say() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let cases: [(&[_], _, _); 9] = [
            (&[], "n3", "n3"),
            (&[], "bare", "n1"),
            (&[("placementPolicy", "AutoPlace")], "n3", "n1"),
            (&[("placementPolicy", "FollowTopology"), ("autoPlace", "2")], "n3", "n1 n3 bare:tiebreaker"),
            (&[("autoPlace", "2"), ("replicasOnDifferent", "zone")], "n2", "n2 n3"),
            (&[("autoPlace", "2"), ("replicasOnSame", "zone")], "n2", "n1 n2"),
            (&[("disklessOnRemaining", "true")], "n2", "n2 bare:diskless n1:diskless n3:diskless"),
            (&[("nodeList", "n2 N3"), ("clientList", "n1"), ("storagePool", "pool_k8s")], "n1", "n2 n3 n1:diskless"),
            (&[("allowRemoteVolumeAccess", "[{fromSame: [zone]}]")], "bare", "n3"),
        ];
        for (parameters, preferred, layout) in cases {
            let wish = placed(class("data", Kind::Block, parameters), &["n1", "n2", "n3", "bare"], &[preferred]);

            let volume = driver.create_with(wish).with_context(|| format!("{parameters:?}"))?;

            assert_eq!(cluster.layout(&volume)?, layout, "{parameters:?}");
            driver.delete(&volume)?;
        }
        cluster.expect_empty()
    })
}

#[test]
fn a_volumes_topology_is_where_it_can_be_used() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let cases = [
            (("allowRemoteVolumeAccess", "true"), vec![]),
            (("allowRemoteVolumeAccess", "false"), vec![topology(&[(HOSTNAME, "n3")])]),
            (("allowRemoteVolumeAccess", "- fromSame:\r\n  - zone\r\n"), vec![topology(&[("zone", "b")])]),
            (("layerList", "storage"), vec![topology(&[(HOSTNAME, "n3")])]),
        ];
        for (parameter, expected) in cases {
            let volume = driver.create_with(placed(class("data", Kind::Block, &[parameter]), &["n3"], &["n3"]))?;

            assert_eq!(volume.created.accessible_topology, expected, "{parameter:?}");
            driver.delete(&volume)?;
        }
        Ok(())
    })
}

#[test]
fn a_volume_that_fits_nowhere_is_refused_and_leaves_nothing() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let local = class("data", Kind::Block, &[("allowRemoteVolumeAccess", "false")]);
        for wish in [
            placed(class("data", Kind::Block, &[("autoPlace", "4")]), &[], &["n1"]),
            class("data", Kind::Block, &[("storagePool", "misspelt")]),
            wish("data", Kind::Block).size(1000 * GIB),
            placed(local, &["bare"], &["bare"]),
        ] {
            driver.create_with(wish).assert_fails(Code::ResourceExhausted, "storagePool");
            cluster.expect_empty()?;
        }
        Ok(())
    })
}

#[test]
fn capacity_counts_the_pools_within_reach_that_are_up() -> Result<()> {
    in_cluster(|cluster| {
        cluster.control("nodes", json!({"name": "big", "pools": {"archive": {"gib": 500}}}))?;
        let driver = cluster.driver("n1")?;
        let gibibytes = |wish: NewVolume, accessible_topology| {
            let parameters = wish.request.parameters;
            let room = driver.call(GetCapacityRequest { parameters, accessible_topology, ..Default::default() })?;
            Reply::Ok((room.available_capacity / GIB, room.maximum_volume_size.map(|size| size / GIB)))
        };
        let local = || class("any", Kind::Block, &[("allowRemoteVolumeAccess", "false")]);

        assert_eq!(gibibytes(class("any", Kind::Block, &[]), None)?, (530, Some(500)));
        assert_eq!(gibibytes(wish("any", Kind::Block), Some(on("bare")))?, (30, Some(10)));
        assert_eq!(gibibytes(local(), Some(on("n2")))?, (10, Some(10)));
        assert_eq!(gibibytes(local(), Some(on("bare")))?, (0, Some(0)));
        cluster.node("n3", "down")?;
        assert_eq!(gibibytes(wish("any", Kind::Block), None)?, (20, Some(0)));
        Ok(())
    })
}
