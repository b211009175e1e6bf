//! Where replicas go, the topology that is reported, and capacity.

use reqwest::Method;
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
        assert_eq!((info.node_id.as_str(), info.accessible_topology), ("n3", Some(expected.clone())));
        let serve = r#""$0" serve --backend linstor --node-id n3 --linstor-property-namespace auto"#;
        let found = ready(cluster.process("auto", serve))?.call(NodeGetInfoRequest {})?;
        assert_eq!(found.accessible_topology, Some(expected));
        cluster.driver("n9")?.call(NodeGetInfoRequest {}).assert_fails(Code::NotFound, "linstor node list");
        Ok(())
    })
}

#[test]
fn the_operators_topology_is_found_and_a_balanced_volume_takes_the_emptiest_pool_of_its_zone() -> Result<()> {
    const ZONE: &str = "topology.kubernetes.io/zone";
    sandbox(|sandbox| {
        let node = |(name, zone, gib)| {
            let own = format!("Aux/topology/{HOSTNAME}={name},Aux/topology/{ZONE}={zone}");
            format!(r#"name={name},kind=LVM,gib={gib},{own},Aux/piraeus.io/last-applied=["a"]"#)
        };
        let cluster = Cluster::of_nodes(sandbox, [("n1", "a", 50), ("n2", "a", 10), ("n3", "b", 90)].map(node), &[])?;
        let serve = r#""$0" serve --backend linstor --node-id n1 --linstor-property-namespace auto"#;
        let driver = ready(cluster.process("n1", serve))?;
        let own = topology(&[(HOSTNAME, "n1"), (ZONE, "a")]);
        assert_eq!(driver.call(NodeGetInfoRequest {})?.accessible_topology, Some(own.clone()));

        let spread = [("resourceGroup", "spread"), ("autoPlace", "2"), ("replicasOnDifferent", ZONE)];
        assert_eq!(cluster.layout(&driver.create_with(class("data", Kind::Block, &spread).size(GIB))?)?, "n1 n3");
        let rules = &cluster.state()?["groups"]["spread"]["select_filter"];
        assert_eq!(rules["replicas_on_different"], json!([format!("Aux/topology/{ZONE}")]));

        // The second finds n3 emptier than any node of its zone.
        for (name, expected) in [("first", "n2"), ("second", "n1")] {
            let mut wish = class(name, Kind::Block, &[("placementPolicy", "Balanced")]).size(GIB);
            wish.request.accessibility_requirements =
                Some(TopologyRequirement { requisite: Vec::new(), preferred: vec![own.clone()] });
            let volume = driver.create_with(wish)?;
            assert_eq!(cluster.layout(&volume)?, expected);
            assert_eq!(volume.created.accessible_topology, [topology(&[(ZONE, "a")])]);
        }
        Ok(())
    })
}

#[test]
fn replicas_go_where_the_class_and_the_preferred_node_say() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let cases: [(&[_], _, _); 11] = [
            (&[], "n3", "n3"),
            (&[], "bare", "n1"),
            (&[("placementPolicy", "AutoPlace")], "n3", "n1"),
            (&[("placementPolicy", "FollowTopology"), ("autoPlace", "2")], "n3", "n1 n3 bare:tiebreaker"),
            (&[("autoPlace", "2"), ("replicasOnDifferent", "zone")], "n2", "n2 n3"),
            (&[("autoPlace", "2"), ("replicasOnSame", "zone")], "n2", "n1 n2"),
            (&[("disklessOnRemaining", "true")], "n2", "n2 bare:diskless n1:diskless n3:diskless"),
            (&[("nodeList", "n2 N3"), ("clientList", "n1"), ("storagePool", "pool_k8s")], "n1", "n2 n3 n1:diskless"),
            (&[("allowRemoteVolumeAccess", "[{fromSame: [zone]}]")], "bare", "n3"),
            (&[("clientList", "n1")], "n1", "n2 n1:diskless"),
            (&[("placementCount", "0")], "n3", "n1 n3 bare:tiebreaker"),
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

        assert_eq!(gibibytes(class("any", Kind::Block, &[]), None)?, (530, Some(530)));
        assert_eq!(gibibytes(wish("any", Kind::Block), Some(on("bare")))?, (30, Some(30)));
        assert_eq!(gibibytes(local(), Some(on("n2")))?, (10, Some(10)));
        assert_eq!(gibibytes(local(), Some(on("bare")))?, (0, Some(0)));
        cluster.node("n3", "down")?;
        assert_eq!(gibibytes(wish("any", Kind::Block), None)?, (20, Some(0)));

        cluster.control("nodes", json!({"name": "old", "pools": {"thick": {"kind": "LVM", "gib": 5}}}))?;
        cluster.control("nodes", json!({"name": "older", "pools": {"thick": {"kind": "LVM", "gib": 7}}}))?;
        assert_eq!(gibibytes(class("any", Kind::Block, &[("storagePool", "thick")]), None)?, (12, Some(7)));

        // The volume has written nothing, and still counts whole.
        let by_hand = [("nodeList", "n2"), ("storagePool", "pool_k8s")];
        driver.create_with(class("data", Kind::Block, &by_hand).size(4 * GIB))?;
        let on_n2 = |ratio| gibibytes(local().parameter("overProvision", ratio), Some(on("n2")));
        let set = |property: &str, ratio| {
            let change = json!({"override_props": {property: ratio}});
            cluster.call(Method::PUT, "v1/nodes/n2/storage-pools/pool_k8s", change)
        };
        assert_eq!((on_n2("2.5")?, on_n2("0.1")?), ((21, Some(21)), (0, Some(0))));
        set("MaxOversubscriptionRatio", "4")?;
        assert_eq!((on_n2("")?.0, on_n2("2")?.0, on_n2("9")?.0), (36, 16, 36));
        set("MaxTotalCapacityOversubscriptionRatio", "3")?;
        assert_eq!(on_n2("")?, (26, Some(26)));
        Ok(())
    })
}
