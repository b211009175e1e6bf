//! Connections that carry a volume's data from node to node, on the peer port.
//!
//! A controller gets a ticket from the node that has the data, and gives it to the node that is to have it. That one
//! connects and shows the ticket, which is good once. So no node can read another's volume on its own authority.

use std::collections::BTreeMap;
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio_rustls::server::TlsStream;

use super::{Keyring, tls};
use crate::host::{self, Progress};
use crate::pool::{Pools, Wire};
use crate::volume::{ContentSource, Error, MoveId, Mutex, Peer, Result};

/// Tells such a connection from one that carries requests (RFC 7301).
pub const PROTOCOL: &[u8] = b"stowage-data/1";

const TICKET_BYTES: usize = 32;
const TICKET_LIFETIME: Duration = Duration::from_secs(60);
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How often a wait looks whether the copy is still wanted.
const POLL: Duration = Duration::from_millis(250);
/// Either side may rightly say nothing for hours, so it is left to TCP to notice that the other has gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 4;

/// What a ticket lets its holder read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Offered {
    Move(MoveId),
    Copy(ContentSource),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(String);

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Ticket")
    }
}

/// Where data can be fetched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pickup {
    pub address: SocketAddr,
    pub ticket: Ticket,
}

#[derive(Default)]
pub struct Offers(Mutex<BTreeMap<Ticket, (Offered, Instant)>>);

impl Offers {
    pub fn add(&self, offered: Offered) -> Result<Ticket> {
        let (ticket, mut offers) = (Ticket(host::random_name()? + &host::random_name()?), self.0.lock());
        offers.retain(|_, (_, since)| since.elapsed() < TICKET_LIFETIME);
        offers.insert(ticket.clone(), (offered, Instant::now()));
        Ok(ticket)
    }

    /// Reads the ticket, and starts sending what it is for.
    pub async fn redeem(&self, pools: Pools, mut stream: TlsStream<tokio::net::TcpStream>) -> io::Result<()> {
        let mut ticket = [0; TICKET_BYTES];
        stream.read_exact(&mut ticket).await?;
        let found = self.0.lock().remove(&Ticket(String::from_utf8_lossy(&ticket).into()));
        let valid = found.filter(|(_, since)| since.elapsed() < TICKET_LIFETIME);
        let (offered, _) = valid.ok_or_else(|| io::Error::other("it showed no ticket that is good"))?;
        let ((socket, session), progress) = (stream.into_inner(), Arc::<Progress>::default());
        let wire = Wire::new(StreamOwned::new(session, Socket::new(socket.into_std()?, progress.clone())?), progress);
        tokio::spawn(async move {
            match offered {
                Offered::Move(id) => pools.send_move(id, wire).await,
                Offered::Copy(source) => pools.find(source.id()).await?.send_copy(source, wire).await,
            }
        });
        Ok(())
    }
}

impl Pickup {
    /// This blocks.
    pub fn connect(&self, keyring: &Keyring, progress: Arc<Progress>) -> Result<Wire> {
        let mut cause = io::Error::other("there is no peer secret");
        for key in keyring.keys() {
            let connect = || {
                let mut config = ClientConfig::clone(&*tls::client(&key).map_err(io::Error::other)?);
                config.alpn_protocols = vec![PROTOCOL.into()];
                let name = ServerName::try_from(key.name.clone()).map_err(io::Error::other)?;
                let session = ClientConnection::new(config.into(), name).map_err(io::Error::other)?;
                let socket = Socket::new(TcpStream::connect_timeout(&self.address, CONNECT_TIME)?, progress.clone())?;
                let mut stream = StreamOwned::new(session, socket);
                stream.write_all(self.ticket.0.as_bytes()).and_then(|()| stream.flush()).map(|()| stream)
            };
            match connect() {
                Ok(stream) => return Ok(Wire::new(stream, progress)),
                Err(error) => cause = error,
            }
        }
        let cause = format!("another node cannot connect to it ({cause})");
        Err(Error::Unreachable { node: Peer::At(self.address), cause })
    }
}

/// A blocking socket whose waits end when `progress` is cancelled.
struct Socket {
    stream: BufReader<TcpStream>,
    progress: Arc<Progress>,
}

impl Socket {
    fn new(stream: TcpStream, progress: Arc<Progress>) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL))?;
        stream.set_write_timeout(Some(POLL))?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&stream, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, PROBES)?;
        // Keepalive does not cover data that is never acknowledged.
        sockopt::set_tcp_user_timeout(&stream, (PROBE_INTERVAL * 3 * PROBES).as_millis() as u32)?;
        Ok(Self { stream: BufReader::with_capacity(256 << 10, stream), progress })
    }

    fn patiently<T>(&mut self, mut attempt: impl FnMut(&mut BufReader<TcpStream>) -> io::Result<T>) -> io::Result<T> {
        loop {
            self.progress.advance(0)?;
            match attempt(&mut self.stream) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|stream| stream.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        self.patiently(|stream| stream.get_mut().write_vectored(pieces))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
