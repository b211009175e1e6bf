//! What controllers and nodes say to each other about exports. It crosses the peer port, under the same rule as
//! [`crate::peers::protocol`]. Nothing here is `Debug`, since much of it is secret.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::host::filesystem::FsType;
use crate::volume::{Context, NodeId, NodeLabel, Refusal, SizeRange, VolumeId};

/// What a controller asks of a node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Sends each [`Want`] as it arises. It ends at once on a node that is a controller itself.
    Watch,
    /// The outcome of a want.
    Answer(VolumeId, Result<Route, Refusal>),
    /// Gives a [`ExportStatus`].
    Describe(VolumeId),
    /// The reply says whether the turn was free.
    TakeTurn {
        id: VolumeId,
        taker: String,
    },
    EndTurn {
        taker: String,
    },
    /// Exports the volume unless it does so already, and gives the wanting node's [`Ticket`].
    Serve(Box<Order>),
    /// Cuts this node off the volume, or else all.
    Revoke(VolumeId, Option<NodeLabel>),
    /// Says whether the volume is not mounted for an export. If so, it will not be until the `Readmit` of the same
    /// `reason`, or for some minutes, so that its disk can be detached.
    Bar {
        id: VolumeId,
        reason: String,
    },
    Readmit {
        reason: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub want: Want,
    /// What the node needs to find a disk.
    pub attachment: Context,
    /// The nodes that answer the controller. The last server has died unless it is among them.
    pub alive: BTreeSet<NodeLabel>,
}

impl From<Want> for Task {
    /// For a node that has the volume already.
    fn from(want: Want) -> Self {
        Self::Serve(Order { want, attachment: Context::new(), alive: BTreeSet::new() }.into())
    }
}

/// A node's request to reach a volume, with all that another would need to mount it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Want {
    pub id: VolumeId,
    pub node: NodeLabel,
    pub filesystem: Option<FsType>,
    /// The mount options of the volume's own filesystem.
    pub options: Vec<String>,
    pub volume_context: Context,
    /// It is never stored.
    pub passphrase: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub server: NodeLabel,
    /// `None` if the node serves itself.
    pub address: Option<SocketAddr>,
    pub ticket: Ticket,
}

/// Lets one node reach one export.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ticket(pub String);

#[derive(Serialize, Deserialize)]
pub struct ExportStatus {
    pub id: NodeId,
    pub serves: bool,
    pub wants: bool,
}

/// The first message in a tunnel. The reply is a `Result<Option<Size>, Refusal>`.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub id: VolumeId,
    pub ticket: Ticket,
    pub operation: Operation,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// NFS follows the reply.
    Connect,
    /// Grows the filesystem to its device. The reply has the size.
    Grow { size: SizeRange, passphrase: Option<String> },
    /// Gives the ticket up. The export ends before the reply if it was the last.
    Leave,
}

/// A message in a tunnel is JSON, after its length in two bytes.
pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &(impl Serialize + Sync)) -> io::Result<()> {
    let text = serde_json::to_vec(message)?;
    let length = u16::try_from(text.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], &text].concat()).await?;
    stream.flush().await
}

pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut text = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut text).await?;
    Ok(serde_json::from_slice(&text)?)
}
