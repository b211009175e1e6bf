//! Which clients may reclaim their locks from a volume's next server, on whichever node that runs.
//!
//! The list goes with the volume, in an attribute of its root that NFS does not show. Ganesha's own folder cannot lie
//! there: workloads would see it, and could lead the server astray with symlinks.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::{files, xattr};
use crate::volume::{NodeLabel, Result, VolumeId, digest};

const ATTRIBUTE: &str = "trusted.stowage.nfs";
/// How much of a digest goes into a name. An attribute of ext4 has room for 4 KiB.
const DIGITS: usize = 16;

#[derive(Serialize, Deserialize)]
struct Note {
    /// A copy inherits the attribute, and must not wait for its source's clients.
    volume: String,
    server: NodeLabel,
    clients: BTreeSet<String>,
}

/// What a volume's clients know its server by.
pub fn server_name(id: &VolumeId) -> String {
    format!("stowage-{}", digest(id.as_str()))
}

/// What servers know a node's NFS client by.
pub fn client_name(node: &NodeLabel) -> String {
    digest(node.as_str())[..DIGITS].into()
}

/// The grace period does not wait for the last server's own client, if that node has died.
pub fn read(root: &File, id: &VolumeId, is_alive: impl Fn(&NodeLabel) -> bool) -> Result<BTreeSet<String>> {
    let note = xattr::get(&path_of(root), ATTRIBUTE)?.and_then(|text| serde_json::from_slice(&text).ok());
    let Some(Note { server, mut clients, .. }) = note.filter(|it: &Note| it.volume == server_name(id)) else {
        return Ok(BTreeSet::new());
    };
    clients.retain(|client| is_alive(&server) || !client.contains(&client_name(&server)));
    Ok(clients)
}

/// Durable on return.
pub fn write(root: &File, id: &VolumeId, here: &NodeLabel, clients: BTreeSet<String>) -> Result<()> {
    let note = Note { volume: server_name(id), server: here.clone(), clients };
    Ok(xattr::set(&path_of(root), ATTRIBUTE, &serde_json::to_vec(&note)?)?)
}

pub fn clear(root: &File) -> Result<()> {
    Ok(xattr::remove(&path_of(root), ATTRIBUTE)?)
}

fn path_of(root: &File) -> PathBuf {
    xattr::followed(&files::path_through(root))
}
