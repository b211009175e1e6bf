//! This node's way to one volume's server. The kernel's client connects to a loopback that only stowage can reach, and
//! each connection is carried to wherever the server is now.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::exports::{Admitted, Exports};
use super::forward::{self, Upstream};
use super::protocol::{self, Greeting, Operation, Route, Want};
use super::{Folder, NfsError, reclaim};
use crate::host::mount::{self, Mount};
use crate::host::nfs::{ADDRESS, client};
use crate::host::space::Space;
use crate::host::{Context, Network, Watchdog};
use crate::node::Node;
use crate::peers::Dialer;
use crate::volume::{Error, ErrorKind, Mutex, Peer, Refusal, Result, Size, VolumeId, uninterrupted};

/// How often the last known server is tried.
const REDIAL: Duration = Duration::from_millis(500);
/// How long a server that is connected may take to answer.
pub const HANG: Duration = Duration::from_secs(8);
const RENEWAL: Duration = Duration::from_secs(10);
const GREETING_TIME: Duration = Duration::from_secs(5);
/// The pause between two requests to the controller is the length of the outage, divided by this. Each may count
/// against a cloud's rate limit.
const PAUSE_DIVISOR: u32 = 20;
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// How long the controller must insist that the volume is gone, or not this node's, before waiting writes are failed.
const DISOWNED: Duration = Duration::from_secs(30);
/// How long calls are refused after the last unmount, for a container that still has a copy of the mount.
const LINGER: Duration = Duration::from_secs(60);

/// What all uplinks of a node share.
#[derive(Clone)]
pub struct NodeParts {
    pub node: Arc<Node>,
    pub exports: Arc<Exports>,
    /// `None` on a node with no peers.
    pub dialer: Option<Dialer>,
    /// To the controllers.
    pub wants: broadcast::Sender<Want>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    want: Want,
    route: Option<Route>,
}

#[derive(Default)]
struct State {
    route: Option<Route>,
    /// Since when the server has been sought, and when the controller is next asked.
    outage: Option<(Instant, Instant)>,
    /// The controller's last answer if it was no route, and when the first and the last of that kind came.
    refusal: Option<(Refusal, Range<Instant>)>,
    /// Why the last known server could not be reached.
    failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Carrying,
    Refusing,
    Closed,
}

pub struct Uplink {
    pub id: VolumeId,
    pub network: Network,
    /// For calls into the mounts, which hang while the server is away.
    watchdog: Watchdog,
    want: Mutex<Want>,
    folder: Folder,
    parts: NodeParts,
    state: watch::Sender<State>,
    phase: watch::Sender<Phase>,
    /// Tells of the end of a connection.
    lost: Notify,
}

impl Uplink {
    /// This blocks.
    pub fn create(want: Want, folder: Folder, parts: NodeParts) -> Result<Arc<Self>> {
        let uplink = Self::listen(Network::create()?, Record { want, route: None }, folder, parts)?;
        let pin = || Ok(uplink.folder.namespace.enter(|| uplink.network.pin(&uplink.folder.mount_point()))?);
        uplink.save().and_then(|()| pin()).inspect_err(|_| drop(uplink.close()))?;
        Ok(uplink)
    }

    /// `None` if a reboot has ended it. This blocks.
    pub fn resume(folder: Folder, parts: NodeParts) -> Result<Option<Arc<Self>>> {
        match folder.read()?.zip(folder.namespace.enter(|| Network::pinned_at(&folder.mount_point()))?) {
            Some((record, network)) => Self::listen(network, record, folder, parts).map(Some),
            None => remove(&folder).map(|()| None),
        }
    }

    fn listen(network: Network, Record { want, route }: Record, folder: Folder, parts: NodeParts) -> Result<Arc<Self>> {
        let action = || "listen for the kernel's NFS client".to_owned();
        let listener = network.enter(|| std::net::TcpListener::bind(ADDRESS).doing(action))?;
        let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into()).doing(action)?;
        let (state, phase) =
            (watch::Sender::new(State { route, ..State::default() }), watch::Sender::new(Phase::Carrying));
        let (id, want, watchdog) = (want.id.clone(), Mutex::new(want), Watchdog::default());
        let uplink = Arc::new(Self { id, network, watchdog, want, folder, parts, state, phase, lost: Notify::new() });
        tokio::spawn(uplink.clone().accept(listener));
        tokio::spawn(uplink.clone().keep_in_touch());
        Ok(uplink)
    }

    fn save(&self) -> Result<()> {
        let want = self.want.lock();
        let route = self.state.borrow().route.clone();
        if *self.phase.borrow() == Phase::Closed {
            return Ok(());
        }
        self.folder.write(&Record { want: Want { passphrase: None, ..want.clone() }, route })
    }

    /// For each new mount, whose request has the passphrase that a restart has lost.
    pub fn renew(&self, want: Want) {
        let mut own = self.want.lock();
        // A class may give it only to the stage.
        *own = Want { passphrase: want.passphrase.or(own.passphrase.take()), ..want };
        self.state.send_modify(|state| (state.outage, state.refusal) = (None, None));
        self.phase.send_if_modified(|phase| std::mem::replace(phase, Phase::Carrying) != Phase::Carrying);
    }

    pub async fn note_answer(self: Arc<Self>, answer: std::result::Result<Route, Refusal>) -> Result<()> {
        self.state.send_modify(|state| match answer {
            Ok(route) => (state.route, state.refusal) = (Some(route), None),
            // It came late, and must not count towards the next outage.
            Err(_) if state.outage.is_none() => {}
            Err(refusal) => {
                let earlier = state.refusal.take().filter(|(earlier, _)| earlier.kind == refusal.kind);
                let now = Instant::now();
                state.refusal = Some((refusal, earlier.map_or(now, |(_, times)| times.start)..now));
            }
        });
        uninterrupted((), move || self.save()).await
    }

    /// Why the server is out of reach, if it is.
    pub fn problem(&self) -> Option<String> {
        if *self.phase.borrow() != Phase::Carrying {
            return Some("its server has been given up, so all I/O fails; restart the workload".into());
        }
        let state = self.state.borrow();
        let refusal = state.refusal.as_ref().map(|(refusal, _)| refusal.message.clone());
        let silence = "no controller has answered; check that one runs, and that it reaches this node's peer port";
        state.outage.map(|_| refusal.or(state.failure.clone()).unwrap_or(silence.into()))
    }

    /// Completes with the controller's refusal, once it has been repeated for long enough that waiting is of no use.
    pub async fn refused(&self, retry_period: impl Fn(ErrorKind) -> Option<Duration>) -> Error {
        let has_held = |(refusal, times): &&(Refusal, Range<Instant>)| {
            retry_period(refusal.kind).is_some_and(|it| times.end - times.start >= it)
        };
        loop {
            if let Some((Refusal { kind, message }, _)) = self.state.borrow().refusal.as_ref().filter(has_held) {
                return Error::Backend { kind: *kind, cause: message.clone().into() };
            }
            sleep(REDIAL / 10).await;
        }
    }

    /// Waits for as long as it takes.
    pub async fn connect(&self) -> Upstream {
        let mut changes = self.state.subscribe();
        loop {
            let tried = changes.borrow_and_update().route.clone();
            let moved = async { drop(changes.wait_for(|state| state.route != tried).await) };
            let attempt = async {
                match timeout(GREETING_TIME, self.send(Operation::Connect)).await {
                    Ok(Ok((Some(upstream), _))) => return Some(upstream),
                    Ok(Err(error)) => self.note_failure(tried.as_ref().map(|_| error.to_string())),
                    _ => self.note_failure(Some(NfsError::Hung(self.id.clone()).to_string())),
                }
                sleep(REDIAL).await;
                None
            };
            tokio::select! {
                upstream = attempt => if let Some(upstream) = upstream {
                    self.state.send_modify(|state| (state.outage, state.refusal, state.failure) = (None, None, None));
                    return upstream;
                },
                () = moved => {}
            }
        }
    }

    /// Asks the controller for a route, if that is due.
    fn note_failure(&self, failure: Option<String>) {
        // A backup that has the disk attached gives way.
        self.parts.node.announce_demand(&self.id);
        let want = self.want.lock().clone();
        self.state.send_modify(|state| {
            let now = Instant::now();
            let (since, due) = state.outage.get_or_insert_with(|| {
                failure.iter().for_each(|cause| tracing::warn!(volume = %self.id, cause, "a volume's server is away"));
                (now, now)
            });
            if *due <= now && self.parts.wants.send(want).is_ok() {
                *due = now + ((now - *since) / PAUSE_DIVISOR).clamp(PAUSES.0, PAUSES.1);
            }
            state.failure = failure;
        });
    }

    /// Goes to the last known server. Only [`Operation::Connect`] gives an upstream.
    pub async fn send(&self, operation: Operation) -> Result<(Option<Upstream>, Option<Size>)> {
        let Route { server, address, ticket } = self.state.borrow().route.clone().ok_or(NfsError::NotServed)?;
        let greeting = Greeting { id: self.id.clone(), ticket, operation };
        let Some(address) = address else {
            return Ok(match self.parts.exports.admit(greeting).await? {
                Admitted::Session(session) => (Some(Upstream::Here(session)), None),
                Admitted::Done(size) => (None, size),
            });
        };
        let dialer = self.parts.dialer.as_ref().ok_or(NfsError::NoPeers)?;
        let exchange = async {
            let mut tunnel = dialer.dial(address).await?;
            protocol::send(&mut tunnel, &greeting).await?;
            std::io::Result::Ok((protocol::receive::<std::result::Result<_, Refusal>>(&mut tunnel).await?, tunnel))
        };
        let node = || Peer::NamedAt(server.clone(), address);
        match exchange.await.map_err(|cause| NfsError::Away { node: node(), cause })? {
            (Ok(size), tunnel) => Ok((Some(Upstream::Peer(tunnel.into())), size)),
            (Err(Refusal { kind, message }), _) => Err(Error::Remote { node: server, kind, message }),
        }
    }

    /// Fails all calls from now on. Writes that the server has not confirmed are lost.
    pub fn give_up(&self) {
        self.phase.send_if_modified(|phase| {
            *phase == Phase::Carrying && {
                *phase = Phase::Refusing;
                true
            }
        });
    }

    /// This blocks.
    pub fn close(&self) -> Result<()> {
        let _no_save = self.want.lock();
        self.phase.send_replace(Phase::Closed);
        remove(&self.folder)
    }

    /// This blocks.
    pub fn mount_points(&self) -> Result<Vec<PathBuf>> {
        let server = reclaim::server_name(&self.id);
        let is_own = |mount: &Mount| client::is_mount_of(&server, mount);
        let table = self.folder.namespace.mounts_covering(is_own)?;
        Ok(table.iter().filter(|mount| is_own(mount)).map(|mount| mount.point.clone()).collect())
    }

    /// `None` if the server does not answer. This blocks.
    pub fn measure(&self, path: PathBuf) -> Result<Option<Space>> {
        let namespace = self.folder.namespace.clone();
        Ok(self.watchdog.run(HANG, move || namespace.enter(|| Space::at(&path)))?.transpose()?)
    }

    /// An idle client would renew its lease only when little of it is left for a restart of this driver, and would keep
    /// a new server's other clients waiting for its reclaim.
    async fn keep_in_touch(self: Arc<Self>) {
        while *self.phase.borrow() != Phase::Closed {
            let this = self.clone();
            let call = move || this.mount_points()?.pop().map(|path| this.measure(path)).transpose();
            // The runtime's threads would not do, because a shutdown waits for those.
            let _ = std::thread::Builder::new().spawn(call);
            let _ = timeout(RENEWAL, self.lost.notified()).await;
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let (mut connections, mut phase) = (JoinSet::new(), self.phase.subscribe());
        let mut end = std::pin::pin!(async {
            drop(phase.wait_for(|phase| *phase == Phase::Closed).await);
            sleep(LINGER).await;
        });
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((client, _)) => drop(connections.spawn(self.clone().carry(client))),
                    Err(_) => sleep(REDIAL).await,
                },
                Some(_) = connections.join_next() => {}
                () = &mut end => return,
            }
        }
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream) {
        let (mut phase, _) = (self.phase.subscribe(), client.set_nodelay(true));
        let is_carrying = *phase.borrow_and_update() == Phase::Carrying;
        let work = async {
            if !is_carrying {
                return drop(forward::refuse(&mut client).await);
            }
            let upstream = tokio::select! {
                upstream = self.connect() => upstream,
                // The kernel resets a connection that nobody reads, and makes another.
                _ = client.ready(Interest::ERROR) => return,
                error = self.refused(|kind| (kind == ErrorKind::NotFound).then_some(DISOWNED)) => {
                    tracing::error!(volume = %self.id, %error, "failing the I/O that waits for a volume");
                    return self.give_up();
                }
            };
            upstream.carry(&mut client).await;
            self.lost.notify_one();
        };
        // A change ends the connection, since it may come in the middle of a call.
        tokio::select! {
            () = work => {}
            _ = phase.changed() => {}
        }
    }
}

fn remove(folder: &Folder) -> Result<()> {
    let pin = folder.mount_point();
    folder.namespace.enter(|| mount::at(&pin)?.map_or(Ok(()), |_| mount::detach(&pin)))?;
    folder.remove()
}
