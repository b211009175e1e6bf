//! Local volumes that change nodes, with no orchestrator.

mod copies;
mod evacuation;
mod failures;
mod volumes;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// A volume on `node` that holds the payload `name`, and is mounted at the path.
fn mounted_on(controller: &Client, node: &Driver, name: &str, kind: Kind) -> Result<(Volume, std::path::PathBuf)> {
    let volume = controller.create_with(NewVolume::new(name, kind).requisite(&[node.node_id()]))?;
    let target = node.mount(&volume)?;
    write_payload(&target, name)?;
    Ok((volume, target))
}

/// The same, unmounted.
fn filled_on(controller: &Client, node: &Driver, name: &str, kind: Kind) -> Result<Volume> {
    let (volume, _) = mounted_on(controller, node, name, kind)?;
    node.unmount(&volume)?;
    Ok(volume)
}

/// The volume under the id that it has on `node`.
fn at(volume: &Volume, node: &Driver) -> Volume {
    Volume { id: format!("{}@{}", volume.key(), node.node_id()), ..volume.clone() }
}

fn expect_on(node: &Driver, volume: &Volume, payload: &str) -> Result<()> {
    let volume = at(volume, node);
    expect_payload(&node.mount(&volume)?, payload)?;
    Ok(node.unmount(&volume)?)
}

fn move_to(controller: &Client, name: &str, node: &Driver) -> Command {
    stowage(controller, ["volume", "move", name, "--to", node.node_id()])
}

/// Returns the first move once `is_met`.
fn wait_for_move(controller: &Client, what: &str, is_met: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut first = Value::Null;
    wait_until(what, || {
        // While a node is down, the list comes with a failure.
        let listed = stowage(controller, ["volume", "list", "--no-measure", "--output", "json"]).output()?.stdout;
        first = serde_json::from_slice::<Value>(&listed)?["moves"][0].take();
        Ok(is_met(&first))
    })?;
    Ok(first)
}

fn wait_for_phase(controller: &Client, phase: &str) -> Result<Value> {
    wait_for_move(controller, &format!("the move is {phase}"), |it| it["phase"] == phase)
}

/// Waits until none of these folders of the nodes' pools has anything in it.
fn expect_empty<'a>(nodes: impl IntoIterator<Item = &'a Driver>, folders: &[&str]) -> Result<()> {
    for path in nodes.into_iter().flat_map(|node| folders.iter().map(|folder| node.pool().join(folder))) {
        let is_empty = || Ok(!path.exists() || fs::read_dir(&path)?.next().is_none());
        wait_until(&format!("{path:?} is empty"), is_empty)?;
    }
    Ok(())
}

const IN_TRANSIT: &[&str] = &["outgoing", "incoming", "tmp"];
