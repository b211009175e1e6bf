//! The metrics of calls, pools, volumes and peers.

use std::fs;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use super::scrape::{Scrape, watched};
use crate::commands::{Outcome, stowage};
use crate::harness::*;
use crate::peers::cluster::{ADDRESSES, node};
use crate::shared::site::{Site, test_on};

#[test]
fn calls_are_counted_by_method_and_code_while_they_run_and_when_they_end() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, port) = watched(sandbox, sandbox.driver())?;
        let (_, image) = (driver.create("first", Kind::Directory)?, driver.create("second", Kind::Ext4)?);
        driver.create("", Kind::Directory).assert_fails(Code::InvalidArgument, "name");
        driver.delete(&Volume::with_id(&"x".repeat(2 << 20), Kind::Directory)).assert_fails(Code::OutOfRange, "");
        let mkfs = driver.script_tool("mkfs.ext4", "hold; exit 1")?;
        let staging = driver.spawn(driver.stage_request(&image));
        mkfs.wait_until_held()?;

        let scrape = port.scrape()?;

        let calls = |method, code| scrape.value("stowage_calls_total", &[("method", method), ("code", code)]);
        assert_eq!([calls("CreateVolume", "Ok"), calls("CreateVolume", "InvalidArgument")], [Some(2), Some(1)]);
        assert_eq!(calls("refused", "OutOfRange"), Some(1));
        assert_eq!(scrape.value("stowage_call_duration_seconds_count", &[("method", "CreateVolume")]), Some(3));
        assert_eq!(scrape.value("stowage_calls_in_flight", &[("method", "NodeStageVolume")]), Some(1));
        let build = [("driver", "local.stowage.csi"), ("node", "node-a"), ("version", env!("CARGO_PKG_VERSION"))];
        assert_eq!(scrape.value("stowage_build_info", &build), Some(1));

        mkfs.release()?;
        staging.wait().assert_fails(Code::Internal, "mkfs");

        let scrape = port.scrape()?;
        assert_eq!(scrape.value("stowage_calls_in_flight", &[]), Some(0));
        assert_eq!(scrape.value("stowage_calls_total", &[("code", "Internal")]), Some(1));
        Ok(())
    })
}

#[test]
fn reservations_and_moves_are_reported_by_the_node_that_has_the_volume() -> Result<()> {
    sandbox(|sandbox| {
        let (a, port) = watched(sandbox, node(sandbox, 0)?.flags(["--headroom", "3MiB"]))?;
        let _peers = [node(sandbox, 1)?.start()?, node(sandbox, 2)?.start()?];
        let create = |name, kind| a.create_with(NewVolume::new(name, kind).size(32 * MIB).requisite(&["node-a"]));
        let (reserved, _sparse) = (create("data", Kind::Reserved)?, create("sparse", Kind::Block)?);
        let image = fs::File::options().write(true).open(a.image(&reserved))?;
        image.write_all_at(&vec![1; 8 << 20], 0)?;
        let pool = |scrape: &Scrape, name: &str| scrape.value(&format!("stowage_pool_{name}_bytes"), &[]).unwrap_or(-1);

        let scrape = port.scrape_until(|scrape| pool(scrape, "promised") == 64 * MIB)?;
        let figures = ["reserved", "reservation_missing", "headroom"].map(|name| pool(&scrape, name));
        assert_eq!(figures, [32 * MIB, 0, 3 * MIB]);
        assert_eq!(scrape.value("stowage_moves", &[]), Some(0));

        cmd!("fallocate", "--punch-hole", "--offset=16MiB", "--length=16MiB", a.image(&reserved))?;
        port.scrape_until(|scrape| (15 * MIB..=16 * MIB).contains(&pool(scrape, "reservation_missing")))?;

        let moving = |flags: &[&str]| stowage(&a, ["volume", "move", "data"]).args(flags).text();
        let of = |scrape: &Scrape, name, phase| scrape.value(name, &[("node", "node-a"), ("phase", phase)]);
        moving(&["--to", "node-b", "--rate", "64KiB", "--no-wait"])?;
        let scrape = port.scrape_until(|scrape| {
            let has_begun = scrape.value("stowage_move_remaining_bytes", &[]) > Some(0);
            has_begun && of(scrape, "stowage_move_phase_seconds", "copying") > Some(0)
        })?;
        assert_eq!([of(&scrape, "stowage_moves", "copying"), scrape.value("stowage_moves", &[])], [Some(1); 2]);

        moving(&["--cancel"])?;
        let scrape = port.scrape_until(|scrape| of(scrape, "stowage_moves", "undone") == Some(1))?;
        assert_eq!(scrape.value("stowage_move_remaining_bytes", &[]), Some(0));
        Ok(())
    })
}

#[test]
fn a_pool_reports_its_space_its_promises_and_each_volume() -> Result<()> {
    sandbox(|sandbox| {
        sandbox.disk("disk", "tmpfs", 256 * MIB)?;
        let (driver, port) = watched(sandbox, sandbox.driver().pool(sandbox.path("disk/pool")))?;
        let claimed = NewVolume::new("pvc-1", Kind::Block).size(200 * MIB);
        let claimed = claimed.parameter("csi.storage.k8s.io/pvc/namespace", "shop");
        let image = driver.create_with(claimed.parameter("csi.storage.k8s.io/pvc/name", "orders"))?;
        let folder = driver.create_with(NewVolume::new("a \"b\"\\\nc", Kind::Directory).size(100 * MIB))?;
        let damaged = driver.create("damaged", Kind::Directory)?;
        fs::remove_dir(driver.volume_folder(&damaged).join("data"))?;
        fs::File::options().write(true).open(driver.image(&image))?.write_all_at(&vec![1; 8 << 20], 0)?;

        let scrape = port.scrape_until(|scrape| scrape.has("stowage_pool_volumes"))?;

        let pool = |name: &str| scrape.value(&format!("stowage_pool_{name}"), &[("node", "node-a")]).unwrap_or(-1);
        assert_eq!([pool("size_bytes"), pool("promised_bytes")], [256 * MIB, 300 * MIB]);
        // The reserve takes a hundredth of the bytes, and 33 inodes.
        assert_eq!(pool("used_bytes") / MIB, 8 + 2);
        assert_eq!(pool("available_bytes"), pool("size_bytes") - pool("used_bytes"));
        assert_eq!(pool("grantable_bytes"), (pool("available_bytes") - pool("headroom_bytes")) / 4096 * 4096);
        assert!((43..83).contains(&(pool("inodes") - pool("available_inodes"))), "{}", scrape.text);
        assert_eq!([pool("volumes"), pool("damaged_volumes")], [2, 1]);
        let bytes =
            |labels: &[_]| ["size", "used"].map(|of| scrape.value(&format!("stowage_volume_{of}_bytes"), labels));
        let of_image = [("volume", &*image.id), ("name", "pvc-1"), ("claim", "shop/orders"), ("type", "image")];
        assert_eq!(bytes(&of_image), [Some(200 * MIB), Some(8 * MIB)]);
        let of_folder = [("volume", &*folder.id), ("name", r#"a \"b\"\\\nc"#), ("claim", ""), ("type", "directory")];
        assert_eq!(bytes(&of_folder), [Some(100 * MIB), None]);

        driver.delete(&image)?;

        port.scrape_until(|scrape| scrape.value("stowage_volume_size_bytes", &[]) == Some(100 * MIB)).map(drop)
    })
}

#[test]
fn many_volumes_come_under_one_heading() -> Result<()> {
    sandbox(|sandbox| {
        sandbox.disk("disk", "tmpfs", GIB)?;
        let (driver, port) = watched(sandbox, sandbox.driver().pool(sandbox.path("disk/pool")))?;
        for number in 0..450 {
            driver.create(&number.to_string(), if number == 0 { Kind::Block } else { Kind::Directory })?;
        }

        let scrape = port.scrape_until(|scrape| scrape.has("stowage_pool_volumes"))?;

        for (name, series) in [("stowage_volume_size_bytes", 450), ("stowage_volume_used_bytes", 1)] {
            assert_eq!(scrape.all(name).count(), series);
            assert_eq!(scrape.text.matches(&format!("# TYPE {name} ")).count(), 1);
        }
        Ok(())
    })
}

test_on!(a_hung_pool_is_not_ready_and_has_no_figures_until_it_is_back: Bindfs);
fn a_hung_pool_is_not_ready_and_has_no_figures_until_it_is_back(site: &mut Site) -> Result<()> {
    let (driver, port) = watched(site.sandbox, site.node("node-a"))?;
    driver.create("data", Kind::Directory)?;
    let is_whole = |scrape: &Scrape| {
        scrape.value("stowage_pool_volumes", &[("node", "")]) == Some(1)
            && scrape.value("stowage_ready", &[]) == Some(1)
    };
    port.scrape_until(is_whole)?;

    site.signal_client("node-a", Signal::STOP)?;

    let scrape = port.scrape()?;
    assert_eq!(scrape.value("stowage_ready", &[("node", "node-a")]), Some(0));
    assert!(!scrape.text.contains("stowage_pool_") && !scrape.text.contains("stowage_volume_"), "{}", scrape.text);
    assert_eq!(port.get("/healthz")?.0, 200);
    site.signal_client("node-a", Signal::CONT)?;
    port.scrape_until(is_whole).map(drop)
}

#[test]
fn readiness_gives_its_reason() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, port) = watched(sandbox, sandbox.driver())?;
        assert_eq!(port.get("/readyz")?, (200, "ok\n".into()));

        fs::remove_dir_all(driver.pool())?;

        let (status, reason) = port.get("/readyz")?;
        assert!(status == 503 && reason.contains("pool"), "{status}: {reason}");
        Ok(())
    })
}

#[test]
fn a_peer_is_known_by_its_address_until_it_answers_and_a_frozen_one_is_down() -> Result<()> {
    sandbox(|sandbox| {
        let (_a, port) = watched(sandbox, node(sandbox, 0)?)?;
        let b = node(sandbox, 1)?.start()?;
        let expect = |wanted: [(&str, i64); 2]| {
            port.scrape_until(|scrape| {
                let is_so = |(peer, up): &(&str, i64)| scrape.value("stowage_peer_up", &[("peer", peer)]) == Some(*up);
                scrape.all("stowage_peer_up").count() == wanted.len() && wanted.iter().all(is_so)
            })
        };
        expect([("node-b", 1), (ADDRESSES[2], 0)])?;

        let _c = node(sandbox, 2)?.start()?;
        b.signal(Signal::STOP)?;

        let scrape = expect([("node-b", 0), ("node-c", 1)])?;
        assert_eq!(scrape.value("stowage_ready", &[]), Some(1));
        Ok(())
    })
}
