//! Creating, listing and resizing.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{CapabilitySet, capabilities};
use serde_json::json;

use super::*;
use crate::peers::cluster::three;

#[test]
fn the_flags_of_create_shape_the_volume() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);

        let made =
            run("volume create 'db\r\n' --size '320 mi\n' --filesystem XFS -p ' uid = 999' -p mode=0700").json()?;
        run("volume mount db db").text()?;

        assert_eq!(json!([made["name"], made["type"], made["size_bytes"]]), json!(["db", "image", 320 * MIB]));
        assert_eq!(mounts_at(&sandbox.path("db"))?[0].filesystem, "xfs");
        let root = fs::metadata(sandbox.path("db"))?;
        assert_eq!((root.uid(), root.mode() & 0o7777), (999, 0o700));
        Ok(())
    })
}

#[test]
fn a_bad_create_names_its_fault_and_makes_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.create("taken", Kind::Directory)?;
        let cases = [
            ("data --size 10", 2, "add a unit, as in 10G"),
            ("data --size 900P", 4, "ask for less"),
            ("data --type disk", 2, "directory, image"),
            ("data --type directory --filesystem xfs", 2, "--type image"),
            ("data --type directory --block", 2, "--type image"),
            ("data --type image -p type=directory", 2, "two different values"),
            ("data -p uid", 2, "NAME=VALUE"),
            ("data -p colour=red", 2, "\"colour\" is unknown"),
            ("data --node node-z", 4, "node-a"),
            ("data --from-snapshot nothing", 3, "stowage snapshot list"),
            ("' '", 2, "no name"),
            ("taken", 4, "exists already"),
        ];

        for (words, code, fragment) in cases {
            typed(sandbox, &driver, &format!("volume create {words}")).assert_exits(code, fragment);
        }

        assert_eq!(driver.list()?.len(), 1);
        Ok(())
    })
}

#[test]
fn a_list_shows_the_claim_the_node_the_used_space_and_where_the_data_lies() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let volume = driver.create_with(for_claim(NewVolume::new("pvc-1", Kind::Directory), "shop", "uploads"))?;
        let target = driver.mount(&volume)?;
        fs::write(target.join("file"), vec![1; 3 << 20])?;
        let location = driver.volume_folder(&volume).join("data");

        let (table, listed) = (run("volume list").text()?, run("volume list").json()?);

        let rows: Vec<_> = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        let row = format!("shop/uploads directory node-a 32.0 MiB 3.0 MiB {}", location.display());
        assert_eq!(rows, ["NAME TYPE NODE SIZE USED LOCATION", &row]);
        let item = &listed["items"][0];
        assert_eq!(json!([item["claim"], item["location"], listed["gaps"]]), json!(["shop/uploads", location, []]));
        assert!(item["used_bytes"].as_i64().is_some_and(|used| (3 * MIB..4 * MIB).contains(&used)), "{item}");
        assert_eq!(run("volume list --no-measure").json()?["items"][0]["used_bytes"], json!(null));
        for named in ["pvc-1", "shop/uploads", "Uploads", &volume.id] {
            let shown = run(&format!("volume show {named}")).text()?;
            assert!(shown.contains(&volume.id) && shown.contains(&*target.to_string_lossy()), "{shown}");
        }
        Ok(())
    })
}

#[test]
fn a_volume_is_made_on_the_node_that_was_asked_unless_another_is_named() -> Result<()> {
    sandbox(|sandbox| {
        let [_a, b, mut c] = three(sandbox)?;
        let run = |line: &str| typed(sandbox, &b, line);

        for name in ["one", "two", "three", "four"] {
            assert_eq!(run(&format!("volume create {name} --size 8MiB")).json()?["nodes"], json!(["node-b"]));
        }
        assert_eq!(run("volume create far --size 8MiB --node node-c").json()?["nodes"], json!(["node-c"]));

        run("volume mount far far").assert_exits(4, "lies on node node-c");
        expect_no_trace(sandbox, &b)?;
        c.kill()?;
        run("volume list").assert_exits(5, "node-c");
        Ok(())
    })
}

test_each_kind!(a_resize_grows_what_is_mounted_and_never_shrinks: Ext4, Xfs, Block);
fn a_resize_grows_what_is_mounted_and_never_shrinks(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let run = |line: &str| typed(sandbox, &driver, line);
    let (volume, mut target) = driver.mounted("data", kind)?;

    if kind == Kind::Ext4 && !capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE) {
        run("volume resize data 700M").assert_exits(4, "now has 667.6 MiB, but its mount");
        driver.unmount(&volume)?;
        target = driver.mount(&volume)?;
    } else {
        run("volume resize data 700M").text()?;
    }

    assert!(visible_size(&target)? > 550 * MIB);
    expect_payload(&target, "data")?;
    run("volume resize data 699M").assert_exits(4, "cannot shrink");
    // The image was rounded up to whole blocks.
    assert_eq!(run("volume resize data 700M").json()?["size_bytes"], 700_002_304);
    Ok(())
}
