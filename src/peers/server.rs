//! Listens for peers.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, Shared};
use futures_util::{FutureExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::StartHandshake;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::Server;
use tonic::{Response, Status, Streaming};

use super::authority::{Clearance, Session, Trust};
use super::caller::{Accepted, Caller};
use super::proto::peer_server::{Peer, PeerServer};
use super::proto::{Answer, Piece, Question};
use super::protocol::{Hello, MAX_MESSAGE_BYTES, Message, VERSION, reply};
use super::{Keyring, Responder, Transfers, relay, stream, tls, tunnel};
use crate::pool::Pool;
use crate::volume::{self, Error, Mutex, NodeLabel, Refusal, Result};

const HANDSHAKE_TIME: Duration = Duration::from_secs(3);
/// Bounds what strangers can make this process hold.
const MAX_HANDSHAKES: usize = 256;
/// Keeps one stranger from using up `MAX_HANDSHAKES`.
const MAX_HANDSHAKES_PER_HOST: usize = 64;
const KEEPALIVE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(250);

/// Set once the rest of the driver is put together.
pub type TransfersSlot = Arc<SetOnce<Arc<dyn Transfers>>>;

/// The node that answers.
pub struct Host {
    pub driver: String,
    pub node: NodeLabel,
    /// `None` on a node with no pool, which only runs what is relayed to it.
    pub responder: Option<Arc<Responder>>,
}

/// Serves until `shutdown`, then finishes the requests in flight.
pub async fn serve(
    listener: TcpListener,
    keyring: Arc<Keyring>,
    host: Host,
    trust: Trust,
    transfers: TransfersSlot,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::result::Result<(), tonic::transport::Error> {
    let (hosts, shutdown, responder) = (Hosts::default(), shutdown.boxed().shared(), host.responder.clone());
    let slot = transfers.clone();
    let handshakes = TcpListenerStream::new(listener)
        .map(|socket| admit(socket, keyring.clone(), &hosts, responder.as_deref(), &slot));
    let peers = handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(async |peer| peer.map(io::Result::Ok));
    let service =
        PeerServer::new(Service { keyring: keyring.clone(), host, trust, transfers, shutdown: shutdown.clone() });
    Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        // Surveys that a controller has stopped waiting for arrive in a burst after a pause.
        .http2_max_pending_accept_reset_streams(Some(1024))
        .serve_with_incoming_shutdown(service.max_decoding_message_size(MAX_MESSAGE_BYTES), peers, shutdown)
        .await
}

/// The hosts with handshakes under way. Each holds its host's `Arc`, whose strong count counts them.
#[derive(Default)]
struct Hosts(Mutex<HashMap<IpAddr, Arc<()>>>);

impl Hosts {
    fn enter(&self, host: IpAddr) -> Option<Arc<()>> {
        let mut hosts = self.0.lock();
        hosts.retain(|_, handshakes| Arc::strong_count(handshakes) > 1);
        let handshakes = hosts.entry(host).or_default();
        (Arc::strong_count(handshakes) <= MAX_HANDSHAKES_PER_HOST).then(|| handshakes.clone())
    }
}

/// Gives a connection that is for requests. One that is for data is dealt with here.
async fn admit(
    socket: io::Result<TcpStream>,
    keyring: Arc<Keyring>,
    hosts: &Hosts,
    responder: Option<&Responder>,
    transfers: &TransfersSlot,
) -> Option<Accepted> {
    let Ok(socket) = socket else {
        tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
        return None;
    };
    let from = socket.peer_addr().ok()?;
    let _counted = hosts.enter(from.ip())?;
    let handshake = async {
        socket.set_nodelay(true)?;
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), socket).await?;
        let key = start.client_hello().server_name().and_then(|name| keyring.find(name));
        let key = key.ok_or_else(|| io::Error::other("it offered a secret that this node does not have"))?;
        let is_for = |protocol| start.client_hello().alpn().is_some_and(|mut names| names.any(|name| name == protocol));
        let (is_for_data, is_tunnel) = (is_for(stream::PROTOCOL), is_for(tunnel::PROTOCOL));
        let config = tls::server(&key).map_err(io::Error::other)?;
        if is_tunnel {
            let connection = StartHandshake::from_parts(start.accepted, tunnel::buffered(start.io)).into_stream(config);
            return tunnel::accept(connection.await?.into(), key.name, keyring, transfers.clone()).map(|()| None);
        }
        let connection = start.into_stream(config).await?;
        match responder.filter(|_| is_for_data) {
            Some(responder) => responder.offers.redeem(responder.pools.clone(), connection).await.map(|()| None),
            None => {
                let session = Session::of(connection.get_ref().1)?;
                io::Result::Ok(Some(Accepted(connection, Caller { key: key.name, session })))
            }
        }
    };
    let outcome = tokio::time::timeout(HANDSHAKE_TIME, handshake).await.unwrap_or_else(|late| Err(late.into()));
    // Port scans and health checks end here too. A real peer reports the refusal to its own caller.
    outcome.inspect_err(|error| tracing::debug!(%from, %error, "refused a connection on the peer port")).ok()?
}

struct Service {
    keyring: Arc<Keyring>,
    host: Host,
    trust: Trust,
    transfers: TransfersSlot,
    shutdown: Shared<BoxFuture<'static, ()>>,
}

impl Service {
    /// A secret that is removed ends the connections that were made with it, too.
    fn session_of<T>(&self, call: &tonic::Request<T>) -> std::result::Result<Session, Status> {
        let caller = call.extensions().get::<Caller>().filter(|caller| self.keyring.find(&caller.key).is_some());
        Ok(caller.ok_or_else(|| Status::unauthenticated("it no longer has the secret of this connection"))?.session)
    }

    fn check_is_understood(&self, question: &Question) -> std::result::Result<(), Status> {
        if question.version > VERSION {
            let problem = format!("it speaks peer protocol {VERSION} and not {}; upgrade it", question.version);
            return Err(Status::unimplemented(problem));
        }
        if question.driver != self.host.driver {
            return Err(Status::invalid_argument(format!("it serves the driver {}; check the port", self.host.driver)));
        }
        Ok(())
    }

    fn check_is_meant(&self, question: &Question) -> Result<()> {
        let node = &self.host.node;
        if !question.node.is_empty() && question.node != node.as_str() {
            let cause = format!("its address now leads to {node}");
            return Err(Error::Unreachable { node: volume::Peer::named(&question.node), cause });
        }
        Ok(())
    }

    async fn answer(&self, question: Question, session: Session) -> Result<Box<serde_json::value::RawValue>> {
        self.check_is_meant(&question)?;
        let request: Message = serde_json::from_slice(&question.request)?;
        self.trust.check(Clearance::of(&request), &session, &question.signatures)?;
        tracing::debug!(?request, "answering a peer");
        match (&self.host.responder, request) {
            (Some(responder), request) => responder.answer(request).await,
            (None, Message::Hello) => Ok(reply::<Hello>(())?),
            (None, _) => Err(Error::NotOffered("pool")),
        }
    }

    async fn admit_transfer(&self, question: &Question, session: Session) -> Result<Arc<dyn Transfers>> {
        self.check_is_meant(question)?;
        self.trust.check(Clearance::Controller, &session, &question.signatures)?;
        Ok(self.transfers.wait().await.clone())
    }
}

#[tonic::async_trait]
impl Peer for Service {
    type RelayStream = relay::Pieces;

    async fn relay(
        &self,
        call: tonic::Request<Streaming<Piece>>,
    ) -> std::result::Result<Response<relay::Pieces>, Status> {
        let (session, mut pieces) = (self.session_of(&call)?, call.into_inner());
        let question = pieces.message().await?.and_then(|piece| piece.question).unwrap_or_default();
        self.check_is_understood(&question)?;
        let admitted = self.admit_transfer(&question, session).await;
        Ok(Response::new(relay::answer(admitted, question.request, pieces, self.shutdown.clone())))
    }

    async fn ask(&self, call: tonic::Request<Question>) -> std::result::Result<Response<Answer>, Status> {
        let (session, question) = (self.session_of(&call)?, call.into_inner());
        self.check_is_understood(&question)?;
        let outcome = self.answer(question, session).await.map_err(Refusal::from);
        let pool = self.host.responder.as_ref().map(|responder| &responder.pools.home);
        let (holds_data, forgotten) = OptionFuture::from(pool.map(Pool::summary)).await.unwrap_or_default();
        Ok(Response::new(Answer {
            node: self.host.node.to_string(),
            holds_data,
            forgotten: forgotten.iter().map(ToString::to_string).collect(),
            pool: pool.and_then(Pool::known_id).unwrap_or_default(),
            outcome: serde_json::to_vec(&outcome).map_err(|error| Status::internal(error.to_string()))?,
        }))
    }
}
