//! `stowage volume`.

mod backends;
mod deleting;
mod help;
mod making;
mod mounting;

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::{Outcome, stowage};
use crate::harness::*;

/// `stowage LINE` in the sandbox's folder, where its relative paths lead.
pub fn typed(sandbox: &Sandbox, driver: &Client, line: &str) -> Command {
    let mut command = stowage(driver, shlex::split(line).expect("a line with all its quotes closed"));
    command.current_dir(sandbox.root());
    command
}

/// The names in what a `list` or a `delete` prints.
pub fn names(printed: &Value) -> Vec<&str> {
    printed["items"].as_array().into_iter().flatten().filter_map(|item| item["name"].as_str()).collect()
}

fn for_claim(wish: NewVolume, namespace: &str, name: &str) -> NewVolume {
    wish.parameter("csi.storage.k8s.io/pvc/namespace", namespace).parameter("csi.storage.k8s.io/pvc/name", name)
}

/// Fails if a mount, a loop device, a note or a staging folder is left.
fn expect_no_trace(sandbox: &Sandbox, driver: &Client) -> Result<()> {
    assert_eq!(sandbox.mounts()?, []);
    let left: Vec<_> = fs::read_dir(driver.socket().with_added_extension("mounts"))?.collect();
    assert!(left.is_empty(), "{left:?}");
    sandbox.expect_loop_devices(0)
}

test_each_kind!(a_newcomer_takes_a_volume_through_its_life: Directory, Reserved, Ext4, Block);
fn a_newcomer_takes_a_volume_through_its_life(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let client = driver.client();
    let run = |line: &str| typed(sandbox, &client, line);
    let (making, mounting) = match kind {
        Kind::Reserved => ("", ""),
        Kind::Directory => ("--type directory", ""),
        Kind::Block => ("--block", "--block"),
        _ => ("-p preallocate=false", ""),
    };
    let path = sandbox.folder("mnt")?.join("data");

    let created = run(&format!("volume create data --size 32MiB {making}")).text()?;
    run(&format!("volume mount data mnt/data {mounting}")).text()?;

    assert_eq!(created.contains("not enforced"), kind == Kind::Directory, "{created}");
    assert_eq!(sandbox.mounts()?.into_iter().map(|mount| mount.target).collect::<Vec<_>>(), [path.as_path()]);
    write_payload(&path, "kept")?;
    driver.restart()?;
    run("volume unmount data").text()?;
    assert!(!path.exists());
    expect_no_trace(sandbox, &driver)?;

    assert_eq!(run("volume resize data 64MiB").json()?["size_bytes"], 64 * MIB);
    run(&format!("volume mount data mnt/data {mounting}")).text()?;
    expect_payload(&path, "kept")?;
    assert!(visible_size(&path)? > 48 * MIB);
    run("volume delete data --yes").assert_exits(4, "still mounted");
    run("volume unmount ./mnt/data").text()?;
    run("volume delete data --yes").text()?;

    assert_eq!(driver.pool_entries("volumes")?, [""; 0]);
    run("volume show data").assert_exits(3, "stowage volume list");
    expect_no_trace(sandbox, &driver)
}
