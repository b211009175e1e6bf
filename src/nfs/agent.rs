//! A node's mounts as the CSI services see them. Those for many nodes go through NFS, and the rest straight to [`Node`].

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc};

use super::exports::{Admitted, Exports};
use super::mounts::Mounts;
use super::protocol::{self, ExportStatus, Want};
use super::turns::Turns;
use super::uplink::NodeParts;
use super::{Folder, Task, is_needed, reclaim};
use crate::host::machine;
use crate::host::nfs::client;
use crate::node::{Destination, MountPoint, Mounting, Node, PASSPHRASE, Publish, Stats, Step};
use crate::peers::{Dialer, Tunnel};
use crate::pool::Key;
use crate::volume::{
    Capability, Error, MANY_NODES, NodeContext, Refusal, Result, Size, SizeRange, TransferError, VolumeId,
    uninterrupted,
};

/// A want that a slow controller misses is repeated.
const WANTS_KEPT: usize = 16;
const GREETING_TIME: Duration = Duration::from_secs(5);

pub struct Agent {
    pub node: Arc<Node>,
    exports: Arc<Exports>,
    mounts: Arc<Mounts>,
    turns: Turns,
    wants: broadcast::Sender<Want>,
    has_peers: bool,
    is_controller: bool,
}

impl Agent {
    pub(super) fn new(node: Arc<Node>, folder: Folder, dialer: Option<Dialer>, is_controller: bool) -> Arc<Self> {
        let (exports, wants) = (Exports::new(node.clone(), folder.join("exports")), broadcast::Sender::new(WANTS_KEPT));
        let has_peers = dialer.is_some();
        let parts = NodeParts { node: node.clone(), exports: exports.clone(), dialer, wants: wants.clone() };
        let mounts = Mounts::new(folder.join("uplinks"), parts);
        Self { node, exports, mounts, turns: Turns::default(), wants, has_peers, is_controller }.into()
    }

    /// A failure is only logged, since the driver must still be able to unmount.
    pub(super) async fn resume(self: &Arc<Self>) {
        let this = self.clone();
        if let Err(error) = uninterrupted((), move || this.exports.resume().and(this.mounts.resume())).await {
            tracing::error!(%error, "cannot go on with all NFS exports and mounts");
        }
    }

    /// Mounts stay through a restart, but not through a shutdown of the machine.
    pub async fn stop(&self) {
        if machine::is_going_down(&self.exports.folder.namespace) {
            self.mounts.abandon().await;
        }
    }

    pub fn uses_nfs(&self, Mounting { id, capability, context }: &Mounting) -> bool {
        let (features, is_needed) = (self.node.features, is_needed(self.node.features, capability));
        if !features.is_node_local {
            // With no peers, a disk that another driver has made for many nodes can still be had by one at a time.
            return is_needed && self.has_peers;
        }
        // A writer beside the server would go behind its cache and its locks. A reader does no harm.
        let reads_here = capability.mode.only_reads() && Key::node_in(id.as_str()) == Some(self.node.id.label());
        let is_for_many = is_needed || context.volume_context.contains_key(MANY_NODES) && !capability.is_block();
        is_for_many && !reads_here
    }

    /// Where workloads have the volume on this node. This blocks.
    pub fn mount_points(&self, id: &VolumeId) -> Result<Vec<PathBuf>> {
        let mut points = self.node.mount_points(id)?;
        points.retain(|point| !self.exports.folder.contains(point));
        points.extend(self.mounts.points(id)?);
        Ok(points)
    }

    pub async fn stage(&self, request: Mounting, staging: MountPoint) -> Result<()> {
        if !self.uses_nfs(&request) {
            self.check_is_not_served(&request)?;
            return self.node.stage(request, staging).await;
        }
        let at = Destination { point: staging, flags: request.capability.flags(), step: Step::Stage };
        self.mounts.mount(self.want(request), at).await
    }

    pub async fn publish(&self, request: Publish) -> Result<()> {
        if !self.uses_nfs(&request.mounting) {
            self.check_is_not_served(&request.mounting)?;
            return self.node.publish(request).await;
        }
        let Publish { mounting, target, read_only, caller, .. } = request;
        let flags = mounting.capability.flags().read_only_if(read_only);
        self.mounts.mount(self.want(mounting), Destination { point: target, flags, step: Step::Publish(caller) }).await
    }

    fn check_is_not_served(&self, Mounting { id, capability, .. }: &Mounting) -> Result<()> {
        match !capability.mode.only_reads() && self.exports.serves(id) {
            true => Err(Error::Exported { id: id.clone(), node: self.node.id.clone() }),
            false => Ok(()),
        }
    }

    pub async fn unstage(&self, id: VolumeId, staging: MountPoint) -> Result<()> {
        self.unmount(&id, &staging).await?;
        self.node.unstage(id, staging).await
    }

    pub async fn unpublish(&self, id: VolumeId, target: MountPoint) -> Result<()> {
        self.unmount(&id, &target).await?;
        self.node.unpublish(id, target).await
    }

    async fn unmount(&self, id: &VolumeId, point: &MountPoint) -> Result<()> {
        while self.is_nfs(id, point).await? {
            self.mounts.unmount(id.clone(), point.clone()).await?;
        }
        // Someone may have unmounted it by hand.
        if self.mounts.uplink(id).is_some() { self.mounts.close_if_unused(id.clone()).await } else { Ok(()) }
    }

    pub async fn expand(
        &self,
        id: VolumeId,
        path: MountPoint,
        size: SizeRange,
        capability: Option<Capability>,
        context: NodeContext,
    ) -> Result<Size> {
        match self.is_nfs(&id, &path).await? {
            true => self.mounts.grow(&id, size, passphrase(&context)).await,
            false => self.node.expand(id, path, size, capability, context).await,
        }
    }

    pub async fn stats(&self, id: VolumeId, path: MountPoint) -> Result<Stats> {
        if self.is_nfs(&id, &path).await? {
            self.mounts.stats(&id, path).await
        } else {
            self.node.stats(id, path).await
        }
    }

    pub async fn health(&self, id: VolumeId, paths: Vec<MountPoint>) -> Result<Stats> {
        for path in &paths {
            if self.is_nfs(&id, path).await? {
                return self.mounts.stats(&id, path.clone()).await;
            }
        }
        self.node.health(id, paths).await
    }

    /// It costs a volume that has no uplink nothing.
    async fn is_nfs(&self, id: &VolumeId, point: &MountPoint) -> Result<bool> {
        if self.mounts.uplink(id).is_none() {
            return Ok(false);
        }
        let (point, server) = (point.clone(), reclaim::server_name(id));
        uninterrupted((), move || Ok(point.mount()?.is_some_and(|it| client::is_mount_of(&server, &it)))).await
    }

    fn want(&self, Mounting { id, capability, context }: Mounting) -> Want {
        let flags = capability.flags();
        let for_server = flags.options().iter().filter(|it| !client::is_tunable(it) && !client::is_implied(it));
        Want {
            id,
            node: self.node.id.label(),
            filesystem: capability.filesystem(),
            options: for_server.map(|option| option.spelt()).collect(),
            passphrase: passphrase(&context),
            volume_context: context.volume_context,
        }
    }

    pub(super) fn wants(&self) -> broadcast::Receiver<Want> {
        self.wants.subscribe()
    }

    /// `output` and `interruption` are for [`Task::Watch`].
    pub async fn run(
        &self,
        task: Task,
        output: mpsc::Sender<Vec<u8>>,
        interruption: impl Future<Output = TransferError>,
    ) -> Result<Box<RawValue>> {
        Ok(match task {
            Task::Watch if self.is_controller => to_raw_value(&()),
            Task::Watch => tokio::select! {
                outcome = self.send_wants(output) => to_raw_value(&outcome?),
                cause = interruption => return Err(cause.into()),
            },
            Task::Answer(id, answer) => match self.mounts.uplink(&id) {
                Some(uplink) => to_raw_value(&uplink.note_answer(answer).await?),
                None => to_raw_value(&()),
            },
            Task::Describe(id) => {
                let (serves, wants) = (self.exports.serves(&id), self.mounts.uplink(&id).is_some());
                to_raw_value(&ExportStatus { id: self.node.id.clone(), serves, wants })
            }
            Task::TakeTurn { id, taker } => to_raw_value(&self.turns.take(id, taker)),
            Task::EndTurn { taker } => to_raw_value(&self.turns.end(&taker)),
            Task::Serve(order) => to_raw_value(&self.exports.serve(*order).await?),
            Task::Revoke(id, node) => to_raw_value(&self.exports.revoke(&id, node.as_ref()).await?),
            Task::Bar { id, reason } => to_raw_value(&self.exports.bar(id, reason).await?),
            Task::Readmit { reason } => to_raw_value(&self.exports.readmit(&reason)),
        }?)
    }

    async fn send_wants(&self, output: mpsc::Sender<Vec<u8>>) -> Result<()> {
        let mut wants = self.wants();
        loop {
            match wants.recv().await {
                Ok(want) => output.send(serde_json::to_vec(&want)?).await.map_err(|_| TransferError::HungUp)?,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            }
        }
    }

    /// Answers another node's greeting, and then carries its NFS if it has asked for that.
    pub async fn carry(&self, mut tunnel: Tunnel) {
        let Ok(Ok(greeting)) = tokio::time::timeout(GREETING_TIME, protocol::receive(&mut tunnel)).await else {
            return;
        };
        let (reply, session) = match self.exports.admit(greeting).await {
            Ok(Admitted::Session(session)) => (Ok(None), Some(session)),
            Ok(Admitted::Done(size)) => (Ok(size), None),
            Err(error) => (Err(Refusal::from(error)), None),
        };
        if let (Ok(()), Some(session)) = (protocol::send(&mut tunnel, &reply).await, session) {
            session.carry(tunnel).await;
        }
    }
}

fn passphrase(context: &NodeContext) -> Option<String> {
    context.secrets.get(PASSPHRASE).map(|secret| secret.expose_secret().to_owned())
}
