//! `stowage snapshot`, and the copies that `stowage volume create` makes.

use serde_json::json;

use super::Outcome;
use super::volumes::{names, typed};
use crate::harness::*;

test_each_kind!(a_restore_has_the_old_data_and_a_clone_the_new: Directory, Ext4);
fn a_restore_has_the_old_data_and_a_clone_the_new(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let run = |line: &str| typed(sandbox, &driver, line);
    let (volume, target) = driver.mounted("data", kind)?;

    let snapshot = run("snapshot create data 'monday\n'").json()?;
    write_payload(&target, "newer")?;
    let restored = run("volume create restored --from-snapshot Monday").json()?;
    let cloned = run("volume create cloned --from-volume data --size 64MiB").json()?;

    assert_eq!(json!([snapshot["name"], snapshot["volume"]]), json!(["monday", volume.id]));
    assert_eq!(json!([restored["source"], restored["size_bytes"]]), json!([snapshot["id"], 32 * MIB]));
    assert_eq!(json!([cloned["source"], cloned["size_bytes"]]), json!([volume.id, 64 * MIB]));
    run("snapshot delete monday --yes").text()?;
    for (name, payload) in [("restored", "data"), ("cloned", "newer")] {
        run(&format!("volume mount {name} {name}")).text()?;
        expect_payload(&sandbox.path(name), payload)?;
    }
    Ok(())
}

#[test]
fn snapshots_are_listed_by_volume_and_an_old_one_never_passes_for_new() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        driver.create("data", Kind::Directory)?;
        let gone = driver.create("my logs", Kind::Directory)?;

        let nightly = run("snapshot create data nightly --allow-torn").json()?;
        let dated = run("snapshot create 'my logs'").json()?;
        run("snapshot create data nightly").assert_exits(4, "exists already");
        driver.delete(&gone)?;

        let dated = dated["name"].as_str().context("no name")?;
        assert_eq!(dated.replace(char::is_numeric, "0"), "my-logs-00000000-000000");
        assert_eq!(names(&run("snapshot list").json()?), ["nightly", dated]);
        assert_eq!(run("snapshot list data").json()?, json!({ "items": [nightly], "gaps": [], "jobs": [] }));
        assert_eq!(run("snapshot show nightly").json()?, nightly);
        assert!(run("snapshot show nightly").text()?.contains(nightly["location"].as_str().context("no location")?));
        let table = run("snapshot list").text()?;
        let volumes: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().nth(1)).collect();
        assert_eq!(volumes, ["VOLUME", "data", &gone.id]);
        Ok(())
    })
}

#[test]
fn snapshots_are_deleted_only_when_all_are_found_and_that_is_confirmed() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let volume = driver.create("data", Kind::Directory)?;
        for name in ["monday", "tuesday", "wednesday"] {
            driver.snapshot(name, &volume)?;
        }

        run("snapshot delete monday tuesday").assert_exits(4, "snapshot tuesday: 32.0 MiB");
        run("snapshot delete monday sunday --yes").assert_exits(3, "sunday");
        assert_eq!(driver.list_snapshots()?.len(), 3);

        assert_eq!(names(&run("snapshot delete monday tuesday monday --yes").json()?), ["monday", "tuesday"]);
        assert_eq!(names(&run("snapshot list").json()?), ["wednesday"]);
        Ok(())
    })
}
