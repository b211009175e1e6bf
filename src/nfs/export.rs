//! One volume that this node serves: its mount, its NFS server, and the nodes that may reach that.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::protocol::Ticket;
use super::{Folder, NfsError, reclaim};
use crate::host::nfs::{Ganesha, Squash};
use crate::host::{self, Context};
use crate::node::{MountPoint, Node};
use crate::volume::{Mutex, NodeLabel, Result, VolumeId, digest};

/// How long a ticket lasts before its first use.
const UNUSED: Duration = Duration::from_secs(30);
/// How long it lasts with no connection. Its node has lost its locks by then, and can ask for another.
const ABSENT: Duration = Duration::from_secs(120);

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub id: Option<VolumeId>,
    pub squash: Squash,
    pub tickets: BTreeMap<NodeLabel, Ticket>,
    /// As [`reclaim`] has them, unless the volume was too full for that.
    pub clients: BTreeSet<String>,
}

struct Grant {
    ticket: Ticket,
    /// Each connection has a receiver, and ends when this is dropped.
    connections: watch::Sender<()>,
    until: Instant,
}

impl Grant {
    fn new(ticket: Ticket, lifetime: Duration) -> Self {
        Self { ticket, connections: watch::Sender::new(()), until: Instant::now() + lifetime }
    }
}

/// Every method that returns a `Result` may block.
pub struct Export {
    pub id: VolumeId,
    pub point: MountPoint,
    pub folder: Folder,
    node: Arc<Node>,
    squash: Squash,
    server: Mutex<Option<Ganesha>>,
    grants: Mutex<BTreeMap<NodeLabel, Grant>>,
    /// Held while the record is written.
    clients: Mutex<BTreeSet<String>>,
}

impl Export {
    /// Starts nothing.
    pub fn new(node: Arc<Node>, id: VolumeId, folder: Folder, record: Record) -> Result<Self> {
        let Record { squash, tickets, clients, .. } = record;
        let grants = tickets.into_iter().map(|(node, ticket)| (node, Grant::new(ticket, ABSENT))).collect();
        let (point, grants) = (node.own_mount_point(&folder.mount_point())?, Mutex::new(grants));
        Ok(Self { id, point, folder, node, squash, server: Mutex::default(), grants, clients: Mutex::new(clients) })
    }

    pub fn save(&self) -> Result<()> {
        let clients = self.clients.lock();
        let tickets = self.grants.lock().iter().map(|(node, grant)| (node.clone(), grant.ticket.clone())).collect();
        self.folder.write(&Record { id: Some(self.id.clone()), squash: self.squash, tickets, clients: clients.clone() })
    }

    /// Learns from the volume who had it from its last server.
    pub fn inherit_clients(&self, alive: &BTreeSet<NodeLabel>) -> Result<()> {
        let is_alive = |node: &NodeLabel| *node == self.node.id.label() || alive.contains(node);
        *self.clients.lock() = reclaim::read(&self.root()?, &self.id, is_alive)?;
        Ok(())
    }

    /// Does nothing while the server runs.
    pub fn start_server(&self) -> Result<()> {
        if let Some(ended) = self.server.lock().take_if(|server| server.has_ended()) {
            tracing::warn!(volume = %self.id, error = %ended.stop(), "starting an NFS server again");
        }
        if !self.is_serving() {
            let clients = self.clients.lock().clone();
            let mount = self.node.copy_for_export(&self.id, &self.point)?;
            let server = Ganesha::start(mount, &reclaim::server_name(&self.id), self.squash, clients)?;
            *self.server.lock() = Some(server);
        }
        Ok(())
    }

    /// Ends all connections at once, though the server may hang on its disk.
    pub fn stop_server(&self) {
        self.grants.lock().clear();
        let server = self.server.lock().take();
        server.map(Ganesha::stop);
    }

    pub fn is_serving(&self) -> bool {
        self.server.lock().as_ref().is_some_and(|server| !server.has_ended())
    }

    pub fn root(&self) -> Result<File> {
        Ok(self.node.copy_for_export(&self.id, &self.point)?.open_root()?)
    }

    /// `None` while no server runs.
    pub fn present_clients(&self) -> Option<BTreeSet<String>> {
        self.server.lock().as_ref().filter(|server| !server.has_ended())?.clients().ok()
    }

    pub fn record_clients(&self, clients: BTreeSet<String>) -> Result<()> {
        *self.clients.lock() = clients.clone();
        let saved = self.save();
        reclaim::write(&self.root()?, &self.id, &self.node.id.label(), clients).and(saved)
    }

    /// A node that asks again gets the same ticket.
    pub fn grant(&self, node: NodeLabel) -> Result<Ticket> {
        let new = Grant::new(Ticket(hex::encode(host::random_bytes::<16>()?)), UNUSED);
        let ticket = {
            let (mut grants, until) = (self.grants.lock(), new.until);
            let grant = grants.entry(node).or_insert(new);
            grant.until = grant.until.max(until);
            grant.ticket.clone()
        };
        self.save().map(|()| ticket)
    }

    /// Takes all tickets back if no node is named.
    pub fn revoke(&self, node: Option<&NodeLabel>) {
        self.grants.lock().retain(|holder, _| node.is_some_and(|node| node != holder));
    }

    /// Also lets the tickets lapse that are due.
    pub fn is_wanted(&self) -> bool {
        let (mut grants, now) = (self.grants.lock(), Instant::now());
        grants.values_mut().filter(|grant| !grant.connections.is_closed()).for_each(|grant| grant.until = now + ABSENT);
        grants.retain(|_, grant| grant.until > now);
        !grants.is_empty()
    }

    /// The ticket's node, and what shows when the ticket is taken back.
    pub fn admit(&self, ticket: &Ticket) -> Result<(NodeLabel, watch::Receiver<()>)> {
        // Digests are compared, so that the time taken tells nothing of a ticket.
        let (shown, grants) = (digest(&ticket.0), self.grants.lock());
        let (node, grant) =
            grants.iter().find(|(_, grant)| digest(&grant.ticket.0) == shown).ok_or(NfsError::NotServed)?;
        Ok((node.clone(), grant.connections.subscribe()))
    }

    pub fn connect(&self) -> Result<tokio::net::TcpStream> {
        let stream = self.server.lock().as_ref().ok_or(NfsError::NotServed)?.connect()?;
        let ready = stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true));
        Ok(ready.and_then(|()| stream.try_into()).doing(|| "connect to the NFS server".into())?)
    }
}
