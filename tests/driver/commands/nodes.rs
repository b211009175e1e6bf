//! `stowage node`.

use serde_json::json;

use super::{Outcome, stowage};
use crate::harness::*;
use crate::peers::cluster::{controller, on, three};
use crate::shared::site::{Site, cut_power, test_on};

#[test]
fn a_node_stays_forgotten_for_every_controller_until_that_is_taken_back() -> Result<()> {
    sandbox(|sandbox| {
        let [mut a, mut b, mut c] = three(sandbox)?;
        let (first, second) = (a.create_with(on("node-c", "first"))?, a.create_with(on("node-c", "second"))?);
        stowage(&a, ["node", "forget", "node-c", "--yes"]).assert_exits(4, "still answers");
        c.kill()?;
        stowage(&a, ["node", "forget", "node-c"]).assert_exits(4, "--yes");
        a.delete(&first).assert_fails(Code::Unavailable, "stowage node forget");

        let outcome = stowage(&a, ["node", "forget", " node-c\r\n", "--yes"]).json()?;

        assert_eq!(outcome, json!({ "node": "node-c", "forgotten": true, "recorded_on": ["node-a", "node-b"] }));
        a.restart()?;
        b.kill()?;
        controller(sandbox)?.start()?.delete(&first)?;
        stowage(&a, ["volume", "delete", &second.id, "--yes"]).assert_exits(3, "counts as deleted");
        c.restart()?;
        stowage(&a, ["node", "forget", "node-c", "--undo"]).assert_exits(5, "cannot be reached");
        b.restart()?;
        assert!(stowage(&a, ["node", "list"]).text()?.contains("node-c  forgotten, but up"));

        stowage(&a, ["node", "forget", "node-c", "--undo"]).text()?;

        c.kill()?;
        a.delete(&second).assert_fails(Code::Unavailable, "node-c");
        let nodes = stowage(&a, ["node", "list"]).json()?;
        let states = nodes["items"].as_array().context("no list")?.iter();
        let states: Vec<_> = states.map(|node| json!([node["name"], node["answers"], node["forgotten"]])).collect();
        assert_eq!(json!(states), json!([["node-a", true, false], ["node-b", true, false], ["node-c", false, false]]));
        Ok(())
    })
}

test_on!(a_forgotten_node_frees_its_shared_volumes_and_mounts_none_when_it_returns: Bind, Bindfs);
fn a_forgotten_node_frees_its_shared_volumes_and_mounts_none_when_it_returns(site: &mut Site) -> Result<()> {
    let [mut a, b, c] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;
    stowage(&b, ["node", "forget", "node-a", "--yes"]).assert_exits(4, "still answers");
    cut_power(&mut a)?;
    c.delete(&volume).assert_fails(Code::FailedPrecondition, "stowage node forget");

    stowage(&b, ["node", "forget", "node-a", "--yes"]).text()?;

    wait_until("another node can delete the volume", || Ok(c.delete(&volume).is_ok()))?;
    a.restart()?;
    let other = b.create("other", Kind::Directory)?;
    a.stage(&other).assert_fails(Code::FailedPrecondition, "--undo");
    stowage(&a, ["node", "forget", "node-a", "--undo"]).text()?;
    a.mount(&other)?;
    Ok(())
}

#[test]
fn a_list_shows_what_it_can_while_a_node_is_down_and_a_name_is_then_not_trusted() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, mut c] = three(sandbox)?;
        let near = a.create_with(on("node-b", "near"))?;
        a.create_with(on("node-c", "far"))?;
        c.kill()?;

        let listed = stowage(&a, ["volume", "list", "--output", "json"]).output()?;

        let listed: serde_json::Value = serde_json::from_slice(&listed.stdout)?;
        assert_eq!(listed["items"].as_array().map(Vec::len), Some(1), "{listed}");
        assert!(listed["gaps"][0].as_str().is_some_and(|gap| gap.contains("node-c")), "{listed}");
        stowage(&a, ["volume", "delete", "far", "--yes"]).assert_exits(5, "give an id");
        assert_eq!(stowage(&a, ["volume", "show", &near.id]).json()?["nodes"], json!(["node-b"]));
        Ok(())
    })
}
