//! Creating, growing, listing and deleting: sizes, labels, parameters and locations.

use serde_json::json;

use super::cloud::*;
use crate::commands::{Outcome, stowage};
use crate::harness::proto::*;
use crate::harness::{Volume, *};

fn placed(name: &str, requisite: &[Topology], preferred: &[Topology]) -> NewVolume {
    let mut wish = wish(name, Kind::Ext4);
    wish.request.accessibility_requirements =
        Some(TopologyRequirement { requisite: requisite.into(), preferred: preferred.into() });
    wish
}

#[test]
fn sizes_are_whole_gibibytes_and_at_least_ten() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        assert_eq!(driver.provision("unsized")?.created.capacity_bytes, 10 * GIB);
        for (required, limit, given) in [(1, 0, 10), (GIB, 0, 10), (10 * GIB + 1, 0, 11), (0, 50 * GIB, 10)] {
            let volume = driver.create_with(wish(&format!("{required}-{limit}"), Kind::Ext4).range(required, limit))?;
            assert_eq!(volume.created.capacity_bytes, given * GIB);
            assert_eq!(cloud.record(&volume)?["size"], given);
        }

        driver.create_with(wish("small", Kind::Ext4).range(GIB, 5 * GIB)).assert_fails(Code::OutOfRange, "10 GiB");
        driver.create_with(wish("huge", Kind::Ext4).size(20_000 * GIB)).assert_fails(Code::OutOfRange, "size");
        assert_eq!(cloud.volumes()?.len(), 5);
        Ok(())
    })
}

#[test]
fn a_name_gives_one_volume_and_a_different_wish_for_it_is_refused() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        cloud.set(json!({"volume_quota": 1}))?;

        assert_eq!(driver.provision("data")?, volume);
        driver.create_with(wish("data", Kind::Ext4).size(20 * GIB)).assert_fails(Code::AlreadyExists, "size");
        let elsewhere = placed("data", &[topology(&[(LOCATION, "hel1")])], &[]);
        driver.create_with(elsewhere).assert_fails(Code::AlreadyExists, "location");
        driver.provision("other").assert_fails(Code::ResourceExhausted, "raise the project's limit");
        Ok(())
    })
}

#[test]
fn long_names_that_differ_only_at_their_ends_are_different_volumes() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let create = |end| driver.provision(&format!("{}{end}", "x".repeat(127))).map(|volume| volume.id);

        assert_ne!(create('a')?, create('b')?);
        assert_eq!(create('a')?, create('a')?);
        Ok(())
    })
}

#[test]
fn a_name_that_hetzner_refuses_gets_a_volume_of_its_own_and_is_listed_as_given() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        assert!(cloud.seed(Kind::Block, json!({"name": "data[0]"})).is_err());
        let (long, wide) = ("x".repeat(128), format!("{}[0]", "é".repeat(62)));
        let digest = cmd!("sh", "-c", r#"printf %s "$0" | sha256sum"#, long)?;
        let (old, _) = cloud.seed(Kind::Block, json!({"name": format!("{}-{}", &long[..31], &digest[..32])}))?;
        assert_eq!(driver.provision(&long)?.id, old.id);

        let names = ["data[0]", "data[1]", "data(0)", "data-0", "data-0-", "_data", "a b/c", "[]", &wide];
        let create_all = || names.iter().map(|name| Ok(driver.provision(name)?.id)).collect::<Result<Vec<_>>>();
        assert_eq!(create_all()?, create_all()?);
        assert_eq!(cloud.volumes()?.len(), names.len() + 1);
        let listed = stowage(&driver, ["volume", "list"]).json()?.to_string();
        assert!(names.iter().all(|name| listed.contains(&json!(name).to_string())), "{listed}");

        // Whichever of the two comes first keeps the volume.
        let first = driver.provision("data[0]")?;
        let derived = cloud.record(&first)?["name"].as_str().context("no name")?.to_owned();
        driver.provision(&derived).assert_fails(Code::AlreadyExists, "spelt the same");
        driver.delete(&first)?;
        driver.provision(&derived)?;
        driver.provision("data[0]").assert_fails(Code::AlreadyExists, "spelt the same");
        Ok(())
    })
}

#[test]
fn labels_come_from_the_driver_then_the_claim_then_the_class() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.settings(FIRST)?.env("HCLOUD_VOLUME_EXTRA_LABELS", "cluster=prod, tier=any\n").start()?;
        let long_end = "b".repeat(62);
        let wish = wish("pvc-1", Kind::Ext4)
            .parameter("csi.storage.k8s.io/pvc/name", &format!("aaaa-{long_end}"))
            .parameter("csi.storage.k8s.io/pvc/namespace", "shop")
            .parameter("csi.storage.k8s.io/pv/name", "pvc-1")
            .parameter("Labels", " tier = Gold ,example.com/backup,");

        let record = cloud.record(&driver.create_with(wish)?)?;

        let labels = json!({
            "managed-by": "csi-driver", "cluster": "prod", "tier": "Gold", "example.com/backup": "",
            "pvc-name": long_end, "pvc-namespace": "shop", "pv-name": "pvc-1",
        });
        assert_eq!((&record["name"], &record["labels"]), (&json!("pvc-1"), &labels));
        Ok(())
    })
}

#[test]
fn what_hetzner_cannot_give_is_refused_before_anything_is_made() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let plain = || wish("data", Kind::Ext4);
        let wishes = [
            (plain().parameter("labels", "team=two words"), "labels"),
            (plain().parameter("labels", "=db"), "labels"),
            (plain().parameter("labels", "hetzner.cloud/team=db"), "hetzner.cloud/"),
            (plain().parameter("labels", "stowage.csi/importing=mount"), "stowage.csi/"),
            (plain().parameter("labels", &format!("{}/team=db", "a".repeat(254))), "labels"),
            (plain().parameter("fsFormatOptions", "-d /etc"), "fsFormatOptions"),
            (plain().parameter("fsFormatOptions", "-L 'open"), "fsFormatOptions"),
            (plain().parameter("uid", "postgres"), "uid"),
            (plain().parameter("lables", "a=b"), "lables"),
            (plain().mode(Mode::MultiNodeMultiWriter), "this driver has no peers"),
            (plain().cloning(&Volume::with_id("7", Kind::Ext4)), "no snapshots or clones"),
            (placed("data", &[topology(&[("rack", "7")])], &[]), LOCATION),
        ];
        for (wish, cause) in wishes {
            driver.create_with(wish).assert_fails(Code::InvalidArgument, cause);
        }
        assert_eq!(cloud.count(CREATE)?, 0);
        Ok(())
    })
}

#[test]
fn under_the_upstream_name_an_unknown_parameter_only_warns() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.settings(FIRST)?.env("STOWAGE_DRIVER_NAME", "csi.hetzner.cloud").start()?;
        driver.create_with(wish("data", Kind::Ext4).parameter("lables", "a=b"))?;
        assert!(driver.log()?.contains("lables"));
        Ok(())
    })
}

#[test]
fn a_volume_goes_to_the_first_preferred_location_or_else_the_first_requisite() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let both = ["nbg1", "hel1"].map(|name| topology(&[(LOCATION, name)]));

        assert_eq!(driver.create_with(placed("a", &both, &both[1..]))?.created.accessible_topology, both[1..]);
        assert_eq!(driver.create_with(placed("b", &both, &[]))?.created.accessible_topology, both[..1]);
        Ok(())
    })
}

#[test]
fn a_nodes_topology_is_exactly_that_of_its_volumes() -> Result<()> {
    in_cloud(|cloud| {
        let segments = [(LOCATION, "fsn1"), ("instance.hetzner.cloud/provided-by", "cloud")];
        for (setting, segments) in [("", &segments[..1]), ("True", &segments[..])] {
            let driver = cloud.settings(FIRST)?.env("ENABLE_PROVIDED_BY_TOPOLOGY", setting).start()?;
            assert_eq!(driver.provision("data")?.created.accessible_topology, [topology(segments)]);
            assert_eq!(driver.call(NodeGetInfoRequest {})?.accessible_topology, Some(topology(segments)));
        }
        Ok(())
    })
}

#[test]
fn expanding_rounds_up_and_never_shrinks() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;

        for bytes in [11 * GIB + 1, 12 * GIB, GIB] {
            let grown = driver.expand(&volume, bytes)?;
            assert_eq!((grown.capacity_bytes, grown.node_expansion_required), (12 * GIB, true));
        }

        assert_eq!(cloud.count(RESIZE)?, 1);
        assert_eq!(driver.get(&volume)?.volume.context("no volume")?.capacity_bytes, 12 * GIB);
        Ok(())
    })
}

#[test]
fn a_list_spans_the_apis_pages_and_skips_nothing_when_volumes_go() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volumes = (0..120).map(|number| driver.provision(&format!("data-{number}"))).collect::<Reply<Vec<_>>>()?;
        let ids: Vec<_> = volumes.iter().map(|volume| volume.id.clone()).collect();
        cloud.forget_requests()?;
        assert_eq!(driver.list()?, ids);
        assert_eq!(cloud.requests()?.len(), 4);

        let first = driver.call(ListVolumesRequest { max_entries: 70, ..Default::default() })?;
        driver.delete(&volumes[0])?;
        driver.delete(&volumes[69])?;
        let rest = driver.call(ListVolumesRequest { max_entries: 70, starting_token: first.next_token })?;

        let listed = first.entries.into_iter().chain(rest.entries).filter_map(|entry| Some(entry.volume?.volume_id));
        assert_eq!((listed.collect::<Vec<_>>(), rest.next_token), (ids, String::new()));
        Ok(())
    })
}

#[test]
fn a_list_misses_nothing_when_a_volume_goes_between_two_of_its_requests() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volumes = (0..55).map(|number| driver.provision(&format!("data-{number}"))).collect::<Reply<Vec<_>>>()?;
        for request in 0..2 {
            cloud.forget_requests()?;
            cloud.inject("GET /volumes", json!({"skip": request, "delay": 1}))?;
            let list = driver.spawn(ListVolumesRequest::default());
            cloud.wait_for("GET /volumes", request + 1)?;

            driver.delete(&volumes[request])?;

            let listed: Vec<_> =
                list.wait()?.entries.into_iter().filter_map(|one| Some(one.volume?.volume_id)).collect();
            assert!(volumes[request + 1..].iter().all(|volume| listed.contains(&volume.id)), "{listed:?}");
        }
        Ok(())
    })
}

#[test]
fn an_attached_volume_is_not_deleted() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        driver.attach(&volume, FIRST)?;

        driver.delete(&volume).assert_fails(Code::FailedPrecondition, "server 41");

        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        driver.detach(&volume, FIRST)?;
        (0..2).try_for_each(|_| driver.delete(&volume))?;
        assert_eq!(cloud.volumes()?.len(), 0);
        Ok(())
    })
}
