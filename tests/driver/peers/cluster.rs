//! Starts nodes that are each other's peers.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::*;

pub const NODES: [&str; 3] = ["node-a", "node-b", "node-c"];
pub const ADDRESSES: [&str; 3] = ["127.0.0.11:9810", "127.0.0.12:9810", "127.0.0.13:9810"];
pub const SECRET: &str = "the first secret of the cluster";

/// Replaces a file in one step, as orchestrators do.
pub fn replace(file: &Path, content: &str) -> Result<()> {
    let draft = file.with_extension("draft");
    fs::write(&draft, content)?;
    Ok(fs::rename(draft, file)?)
}

pub fn secret_file(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.path(format!("{name}.secret"))
}

/// A process that has the secret, in a file of its own, and no other peer flag.
pub fn member(sandbox: &Sandbox, name: &str) -> Result<DriverBuilder> {
    let file = secret_file(sandbox, name);
    replace(&file, SECRET)?;
    Ok(sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", file))
}

pub fn node(sandbox: &Sandbox, index: usize) -> Result<DriverBuilder> {
    Ok(member(sandbox, NODES[index])?.flags(["--peer-listen", ADDRESSES[index], "--peers", &ADDRESSES.join(",")]))
}

pub fn three(sandbox: &Sandbox) -> Result<[Driver; 3]> {
    Ok([node(sandbox, 0)?.start()?, node(sandbox, 1)?.start()?, node(sandbox, 2)?.start()?])
}

/// A controller with no pool, which has yet to be told its peers.
pub fn bare_controller(sandbox: &Sandbox) -> Result<DriverBuilder> {
    Ok(member(sandbox, "controller")?.flags(["--mode", "controller"]))
}

pub fn controller(sandbox: &Sandbox) -> Result<DriverBuilder> {
    Ok(bare_controller(sandbox)?.flags(["--peers", &ADDRESSES.join(",")]))
}

pub fn anywhere(name: &str) -> NewVolume {
    NewVolume::new(name, Kind::Directory)
}

pub fn on(node: &str, name: &str) -> NewVolume {
    anywhere(name).requisite(&[node])
}

pub fn owner(volume: &Volume) -> &str {
    &volume.created.accessible_topology[0].segments["stowage.csi/node"]
}

/// A node whose peers are the addresses in `file`, as on Nomad.
pub fn node_with_peers_in(sandbox: &Sandbox, index: usize, file: &Path) -> Result<DriverBuilder> {
    Ok(member(sandbox, NODES[index])?.flags(["--peer-listen", ADDRESSES[index]]).env("STOWAGE_PEERS_FILE", file))
}

/// Nodes that know no peers and a controller that knows them all, as on Kubernetes.
pub fn three_and_a_controller(sandbox: &Sandbox) -> Result<([Driver; 3], Driver)> {
    let start = |index: usize| {
        member(sandbox, NODES[index])?.flags(["--mode", "node", "--peer-listen", ADDRESSES[index]]).start()
    };
    Ok(([start(0)?, start(1)?, start(2)?], controller(sandbox)?.start()?))
}

/// How many volumes are on the nodes' disks.
pub fn stored(nodes: &[Driver]) -> Result<usize> {
    nodes.iter().map(|node| Ok(node.pool_entries("volumes")?.len())).sum()
}
