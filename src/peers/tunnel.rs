//! Connections on the peer port that carry another protocol. Whoever uses one checks who may.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, TlsStream};

use super::server::TransfersSlot;
use super::{Keyring, tls};

pub type Tunnel = TlsStream<BufReader<TcpStream>>;

/// Tells such a connection from one that carries requests (RFC 7301).
pub(super) const PROTOCOL: &[u8] = b"stowage-nfs/1";

const READ_BYTES: usize = 128 << 10;
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// Writers wait until the loss of the other end is noticed, and a false alarm costs only a new connection.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(8);
const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Dialer(pub(super) Arc<Keyring>);

impl Dialer {
    pub async fn dial(&self, address: SocketAddr) -> io::Result<Tunnel> {
        tokio::time::timeout(CONNECT_TIME, self.try_each_key(address)).await?
    }

    async fn try_each_key(&self, address: SocketAddr) -> io::Result<Tunnel> {
        for key in self.0.keys() {
            let socket = TcpStream::connect(address).await?;
            keep_alive(&socket)?;
            let mut config = ClientConfig::clone(&*tls::client(&key).map_err(io::Error::other)?);
            config.alpn_protocols = vec![PROTOCOL.into()];
            let name = ServerName::try_from(key.name).map_err(io::Error::other)?;
            if let Ok(stream) = TlsConnector::from(Arc::new(config)).connect(name, buffered(socket)).await {
                return Ok(stream.into());
            }
        }
        Err(io::Error::other("the TLS handshake failed, so it has another peer secret or is not stowage"))
    }
}

/// It ends with the secret that it was made with, which `key` names.
pub(super) fn accept(tunnel: Tunnel, key: String, keyring: Arc<Keyring>, transfers: TransfersSlot) -> io::Result<()> {
    keep_alive(tunnel.get_ref().0.get_ref())?;
    let removed = async move {
        while keyring.find(&key).is_some() {
            tokio::time::sleep(KEY_CHECK_INTERVAL).await;
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            () = async { transfers.wait().await.carry(tunnel).await } => {}
            () = removed => {}
        }
    });
    Ok(())
}

/// By itself rustls reads a socket 4 KiB at a time.
pub(super) fn buffered(socket: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(READ_BYTES, socket)
}

fn keep_alive(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    Ok(sockopt::set_tcp_user_timeout(socket, SILENCE.as_millis() as u32)?)
}
