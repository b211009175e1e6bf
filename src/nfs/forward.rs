//! What is done with the bytes of an NFS connection.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::peers::Tunnel;

const BUFFER_BYTES: usize = 128 << 10;

/// Marks the last fragment of a record (RFC 5531, section 11).
const LAST_FRAGMENT: u32 = 1 << 31;
/// What follows a reply's id: it is a reply, is accepted, has no verifier, and reports `SYSTEM_ERR` (section 9).
const SYSTEM_ERROR: [u32; 5] = [1, 0, 0, 0, 5];

/// A connection to an NFS server on this node.
pub struct Session {
    pub server: TcpStream,
    /// Closes when the client's ticket is taken back.
    pub revoked: watch::Receiver<()>,
}

impl Session {
    pub async fn carry(mut self, client: impl AsyncRead + AsyncWrite) {
        tokio::select! {
            () = splice(client, self.server) => {}
            _ = self.revoked.changed() => {}
        }
    }
}

/// The way from a client to its server.
pub enum Upstream {
    Here(Session),
    Peer(Box<Tunnel>),
}

impl Upstream {
    pub async fn carry(self, client: &mut TcpStream) {
        match self {
            Self::Here(session) => session.carry(client).await,
            Self::Peer(tunnel) => splice(client, tunnel).await,
        }
    }
}

/// Ends when either side does. The client then connects again, and repeats the calls that have no reply.
async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let ((from_one, to_one), (from_other, to_other)) = (tokio::io::split(one), tokio::io::split(other));
    tokio::select! {
        _ = pump(from_one, to_other) => {}
        _ = pump(from_other, to_one) => {}
    }
}

async fn pump(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<u64> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(BUFFER_BYTES, from), &mut to).await
}

/// Fails every call in the server's place. Nothing else ends the wait of a hard mount: the kernel turns this into `EIO`.
pub async fn refuse(client: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    loop {
        // Linux sends each call as one fragment, which starts with the call's id.
        let (length, id) = (client.read_u32().await? & !LAST_FRAGMENT, client.read_u32().await?);
        tokio::io::copy(&mut (&mut *client).take(length.saturating_sub(4).into()), &mut tokio::io::sink()).await?;
        let words = [LAST_FRAGMENT | 24, id].into_iter().chain(SYSTEM_ERROR);
        client.write_all(&words.flat_map(u32::to_be_bytes).collect::<Vec<_>>()).await?;
    }
}
