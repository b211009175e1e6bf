//! The connection to one address, and what is known of the process there.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde_json::value::RawValue;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use super::authority::{Session, Signer};
use super::proto::peer_client::PeerClient;
use super::proto::{Answer, Question};
use super::protocol::{MAX_MESSAGE_BYTES, Message, VERSION};
use super::{Keyring, tls};
use crate::volume::{Error, Mutex, NodeLabel, Peer, Refusal, Result};

const CONNECT_TIME: Duration = Duration::from_secs(3);
/// A request may take hours, as a copy does. Pings tell a slow request from a stopped node.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIME: Duration = Duration::from_secs(4);
/// On the connection of a transfer, a ping waits behind the data.
const TRANSFER_PING_TIME: Duration = Duration::from_secs(30);
/// An attempt that fails sooner than this was refused, and trying again costs little.
const PROMPT: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub struct Identity {
    pub node: NodeLabel,
    pub pool: String,
    pub holds_data: bool,
    pub forgotten: Vec<NodeLabel>,
}

/// How the last attempt to reach an address ended.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    #[default]
    Up,
    /// It missed a deadline so short that a busy node might.
    Slow,
    /// It failed at once, as where nothing listens.
    Down,
    /// It failed after keeping the caller waiting.
    Hung,
}

impl Health {
    pub fn is_down(self) -> bool {
        self >= Self::Down
    }
}

/// What this process shows to the nodes that it asks.
#[derive(Clone)]
pub struct Credentials {
    pub keyring: Arc<Keyring>,
    /// `None` unless it is a controller with a secret of its own.
    pub signer: Option<Arc<Signer>>,
}

#[derive(Clone)]
pub(super) struct Connection {
    pub channel: Channel,
    /// The name of the key that it was made with.
    key: String,
    pub session: Session,
}

#[derive(Default)]
struct State {
    connection: Option<Connection>,
    /// The only node that may answer here.
    expected: Option<NodeLabel>,
    identity: Option<Identity>,
    health: Health,
    has_left: bool,
}

pub struct Link {
    pub address: SocketAddr,
    driver: String,
    credentials: Credentials,
    state: Mutex<State>,
}

impl Link {
    pub fn new(address: SocketAddr, driver: String, credentials: Credentials) -> Self {
        Self { address, driver, credentials, state: Mutex::default() }
    }

    /// Who answered at this address last.
    pub fn identity(&self) -> Option<Identity> {
        self.state.lock().identity.clone()
    }

    /// Names an address that has not answered since this process started, by where the catalogs last saw a node.
    pub fn presume(&self, node: NodeLabel) {
        let presumed = Identity { node, pool: String::new(), holds_data: false, forgotten: Vec::new() };
        self.state.lock().identity.get_or_insert(presumed);
    }

    /// Keeps a node from posing as another, to be sent what is meant for that one.
    pub fn expect(&self, node: NodeLabel) {
        self.state.lock().expected = Some(node);
    }

    pub fn health(&self) -> Health {
        self.state.lock().health
    }

    /// Whether this address has left the list of peers.
    pub fn has_left(&self) -> bool {
        self.state.lock().has_left
    }

    pub fn set_left(&self, has_left: bool) {
        self.state.lock().has_left = has_left;
    }

    /// `meant` is the node that must be at this address, if it matters which.
    pub async fn ask(&self, meant: Option<&NodeLabel>, request: &Message) -> Result<Box<RawValue>> {
        let expected = self.state.lock().expected.clone();
        if let Some((meant, expected)) = meant.zip(expected.as_ref()).filter(|(meant, expected)| meant != expected) {
            let cause = format!("its address now leads to {expected}");
            return Err(Error::Unreachable { node: Peer::Named(meant.clone()), cause });
        }
        let question = self.question(meant, serde_json::to_vec(request)?);
        let started = Instant::now();
        let fail =
            |cause: String| self.fail(if started.elapsed() < PROMPT { Health::Down } else { Health::Hung }, &cause);
        let Answer { node, pool, holds_data, outcome, forgotten } = self.exchange(question).await.map_err(fail)?;
        let node = NodeLabel::parse(&node).ok_or_else(|| self.fail(Health::Down, "its answer names no node"))?;
        if let Some(expected) = expected.filter(|expected| *expected != node) {
            let cause = format!("it answers as {node}, but its pod is on {expected}; check its --node-id");
            return Err(self.fail(Health::Down, &cause));
        }
        {
            let mut state = self.state.lock();
            let forgotten = forgotten.iter().filter_map(|name| NodeLabel::parse(name)).collect();
            state.identity = Some(Identity { node: node.clone(), pool, holds_data, forgotten });
            state.health = Health::Up;
        }
        let outcome: std::result::Result<_, Refusal> = serde_json::from_slice(&outcome)?;
        outcome.map_err(|Refusal { kind, message }| Error::Remote { node, kind, message })
    }

    pub(super) fn question(&self, meant: Option<&NodeLabel>, request: Vec<u8>) -> Question {
        let node = meant.map(NodeLabel::to_string).unwrap_or_default();
        Question { version: VERSION, driver: self.driver.clone(), node, request, signatures: Vec::new() }
    }

    pub(super) fn signed(&self, question: Question, connection: &Connection) -> Question {
        let Some(signer) = &self.credentials.signer else { return question };
        Question { signatures: signer.sign(&connection.session), ..question }
    }

    /// Notes that the address did not answer.
    pub fn fail(&self, health: Health, cause: &str) -> Error {
        let mut state = self.state.lock();
        state.health = if health.is_down() { health } else { state.health.max(health) };
        let name = state.identity.as_ref().map(|identity| identity.node.clone());
        let node = name.map_or(Peer::At(self.address), |name| Peer::NamedAt(name, self.address));
        Error::Unreachable { node, cause: cause.to_owned() }
    }

    /// A kept connection may have ended with a restart of the peer or a change of secret, so its failure earns one
    /// more try.
    pub(super) async fn exchange(&self, question: Question) -> std::result::Result<Answer, String> {
        let send = async |connection: Connection, question| {
            let question = self.signed(question, &connection);
            let mut client = PeerClient::new(connection.channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            client
                .ask(question)
                .await
                .map(tonic::Response::into_inner)
                .inspect_err(|_| self.state.lock().connection = None)
        };
        let kept = self.state.lock().connection.clone();
        if let Some(connection) = kept
            && self.credentials.keyring.find(&connection.key).is_some()
            && let Ok(answer) = send(connection, question.clone()).await
        {
            return Ok(answer);
        }
        let reply = match send(self.reconnect().await?, question.clone()).await {
            // The peer dropped the secret just after the handshake, and may have another in common.
            Err(status) if status.code() == Code::Unauthenticated => send(self.reconnect().await?, question).await,
            reply => reply,
        };
        reply.map_err(|status| status.message().to_owned())
    }

    async fn reconnect(&self) -> std::result::Result<Connection, String> {
        let connection = self.connect(PING_TIME).await?;
        self.state.lock().connection = Some(connection.clone());
        Ok(connection)
    }

    /// A transfer has a connection to itself, since a reader that pauses would hold up all requests beside it.
    pub(super) async fn connect_for_transfer(&self) -> std::result::Result<Connection, String> {
        self.connect(TRANSFER_PING_TIME).await
    }

    async fn connect(&self, ping_time: Duration) -> std::result::Result<Connection, String> {
        let connecting = tokio::time::timeout(CONNECT_TIME, self.try_each_key(ping_time));
        connecting.await.map_err(|_| "it does not answer")?.map_err(|error| crate::causes::explain(&error))
    }

    async fn try_each_key(&self, ping_time: Duration) -> io::Result<Connection> {
        for key in self.credentials.keyring.keys() {
            let socket = TcpStream::connect(self.address).await?;
            socket.set_nodelay(true)?;
            let name = ServerName::try_from(key.name.clone()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(tls::client(&key).map_err(io::Error::other)?);
            let Ok(stream) = connector.connect(name, socket).await else { continue };
            let session = Session::of(stream.get_ref().1)?;

            // The channel gets this one stream. Reconnecting is done here, with the secrets as they then are.
            let mut stream = Some(TokioIo::new(stream));
            let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the connection has ended")));
            let endpoint = Endpoint::from_static("http://peer").http2_keep_alive_interval(PING_INTERVAL);
            let channel = endpoint.keep_alive_timeout(ping_time).connect_with_connector(once).await;
            return Ok(Connection { channel: channel.map_err(io::Error::other)?, key: key.name, session });
        }
        Err(io::Error::other("the TLS handshake failed, so it has another peer secret or is not stowage"))
    }
}
