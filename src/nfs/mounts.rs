//! This node's NFS mounts. A volume has an uplink for as long as it has a mount, or one is being made.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::protocol::{Operation, Want};
use super::uplink::{HANG, NodeParts, Uplink};
use super::{Folder, NfsError, reclaim};
use crate::host::nfs::client;
use crate::host::{Watchdog, files, mount};
use crate::node::{Content, Destination, MountPoint, Stats};
use crate::volume::{Condition, Error, ErrorKind, KeyedLock, Mutex, Result, Size, SizeRange, VolumeId, uninterrupted};

/// Less than the two minutes after which the kubelet and Nomad give up, so that they show the cause.
const SERVER_TIME: Duration = Duration::from_secs(100);
/// How long a mount waits for something else to let go of the volume, such as a backup.
const BLOCKED_TIME: Duration = Duration::from_secs(10);
/// How long the workloads of a machine that is going down have for their last writes.
const LAST_WRITES: Duration = Duration::from_secs(10);

/// Each mount that is being made has a clone of it.
type Count = Arc<()>;

pub struct Mounts {
    folder: Folder,
    parts: NodeParts,
    uplinks: Mutex<BTreeMap<VolumeId, (Arc<Uplink>, Count)>>,
    locks: KeyedLock,
}

/// Keeps an uplink for a mount that is being made, and clears up if its caller hangs up.
struct Hold {
    mounts: Arc<Mounts>,
    uplink: Arc<Uplink>,
    count: Option<Count>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.count.take().is_some() {
            let (mounts, id) = (self.mounts.clone(), self.uplink.id.clone());
            tokio::spawn(async move { mounts.close_if_unused(id).await });
        }
    }
}

impl Mounts {
    pub fn new(folder: Folder, parts: NodeParts) -> Arc<Self> {
        Self { folder, parts, uplinks: Mutex::default(), locks: KeyedLock::default() }.into()
    }

    /// This blocks.
    pub fn resume(self: &Arc<Self>) -> Result<()> {
        let resume = |folder| {
            let Some(uplink) = Uplink::resume(folder, self.parts.clone())? else { return Ok(()) };
            self.uplinks.lock().insert(uplink.id.clone(), (uplink.clone(), Arc::default()));
            let this = self.clone();
            tokio::spawn(async move { this.close_if_unused(uplink.id.clone()).await });
            Ok(())
        };
        // One that fails does not hold up the rest.
        self.folder.children()?.into_iter().map(resume).fold(Ok(()), Result::and)
    }

    pub fn uplink(&self, id: &VolumeId) -> Option<Arc<Uplink>> {
        self.uplinks.lock().get(id).map(|(uplink, _)| uplink.clone())
    }

    /// This blocks.
    pub fn points(&self, id: &VolumeId) -> Result<Vec<PathBuf>> {
        self.uplink(id).map_or(Ok(Vec::new()), |uplink| uplink.mount_points())
    }

    /// The wait for a server holds no lock, and ends with the call. So it cannot hold up or undo an unmount.
    pub async fn mount(self: &Arc<Self>, want: Want, at: Destination) -> Result<()> {
        let (id, place, server) = (want.id.clone(), at.clone(), reclaim::server_name(&want.id));
        let (this, guard, name) = (self.clone(), self.locks.lock(&id).await?, server.clone());
        let begin = move || if place.has(&name)? { Ok(None) } else { this.hold(want).map(Some) };
        let Some(mut hold) = uninterrupted(guard, begin).await? else { return Ok(()) };
        let (uplink, name) = (hold.uplink.clone(), reclaim::client_name(&self.parts.node.id.label()));
        let mount = async {
            reach(&uplink).await?;
            let options: Vec<_> = at.flags.options().iter().filter(|it| client::is_tunable(it)).cloned().collect();
            let (own, source) = (uplink.clone(), server.clone());
            let make = move || client::mount(&own.network, &source, &name, &options);
            let made = uninterrupted((), move || Ok(Watchdog::default().run(SERVER_TIME, make)?)).await?;
            let made = made.ok_or_else(|| NfsError::Hung(id.clone()))??;
            let guards = (self.locks.lock(&id).await?, hold.count.clone());
            uninterrupted(guards, move || if at.has(&server)? { Ok(()) } else { at.attach(made) }).await
        };
        let outcome = mount.await;
        hold.count = None;
        if outcome.is_err() {
            let _ = self.close_if_unused(id).await;
        }
        outcome
    }

    /// The caller holds the volume's lock. This blocks.
    fn hold(self: Arc<Self>, want: Want) -> Result<Hold> {
        if !client::is_in_kernel() {
            return Err(NfsError::NoClient.into());
        }
        let known = self.uplinks.lock().get(&want.id).cloned();
        let (uplink, count) = match known {
            Some(known) => known,
            None => (Uplink::create(want.clone(), self.folder.of(&want.id), self.parts.clone())?, Arc::default()),
        };
        uplink.renew(want);
        self.uplinks.lock().insert(uplink.id.clone(), (uplink.clone(), count.clone()));
        Ok(Hold { mounts: self, uplink, count: Some(count) })
    }

    /// Ends in bounded time, whatever has become of the server.
    pub async fn unmount(self: &Arc<Self>, id: VolumeId, point: MountPoint) -> Result<()> {
        let (this, volume) = (self.clone(), id.clone());
        let unmount = move || {
            let is_silent = |uplink: &Uplink| matches!(uplink.measure(point.path().into()), Ok(None));
            let is_away = this.uplink(&volume).is_none_or(|uplink| uplink.problem().is_some() || is_silent(&uplink));
            // Processes that wait for the server cannot be killed, and would keep the mount busy.
            let (namespace, path) = (this.folder.namespace.clone(), point.path().to_owned());
            let work = move || namespace.enter(|| if is_away { mount::detach(&path) } else { mount::unmount(&path) });
            // The mount leaves the table at once. What may hang is the goodbye to the server, which the uplink's end fails.
            let wait = if is_away { HANG / 8 } else { HANG };
            let is_left = || Result::Ok(point.mount()?.is_some());
            match Watchdog::default().run(wait, work)? {
                None if is_left()? => Err(NfsError::Hung(volume).into()),
                outcome => Ok(outcome.transpose().map(drop)?),
            }
        };
        uninterrupted(self.locks.lock(&id).await?, unmount).await?;
        self.close_if_unused(id).await
    }

    pub async fn close_if_unused(self: &Arc<Self>, id: VolumeId) -> Result<()> {
        let (this, subject) = (self.clone(), id.clone());
        let close = async move {
            let held = this.uplinks.lock().get(&id).map(|(uplink, count)| (uplink.clone(), Arc::strong_count(count)));
            let Some((uplink, 1)) = held else { return Ok(()) };
            let (own, closing) = (this.clone(), uplink.clone());
            let close = move || own.points(&closing.id)?.is_empty().then(|| closing.close()).transpose();
            if uninterrupted((), close).await?.is_some() {
                this.uplinks.lock().remove(&id);
                // If this fails, the ticket lapses.
                let _ = timeout(HANG, uplink.send(Operation::Leave)).await;
            }
            Ok(())
        };
        self.locks.run_to_end(subject, close).await
    }

    pub async fn grow(&self, id: &VolumeId, size: SizeRange, passphrase: Option<String>) -> Result<Size> {
        let uplink = self.uplink(id).ok_or(NfsError::NotServed)?;
        Ok(uplink.send(Operation::Grow { size, passphrase }).await?.1.unwrap_or_default())
    }

    pub async fn stats(&self, id: &VolumeId, point: MountPoint) -> Result<Stats> {
        let uplink = self.uplink(id).ok_or(NfsError::NotServed)?;
        let measure = move || {
            let space =
                || uplink.measure(point.path().into())?.ok_or_else(|| Error::from(NfsError::Hung(uplink.id.clone())));
            Ok(uplink.problem().map_or_else(|| space().map_err(|error| error.to_string()), Err))
        };
        Ok(match uninterrupted((), measure).await? {
            Ok(space) => Stats {
                content: Some(Content::Filesystem(space)),
                condition: Condition::Healthy,
                is_inaccessible: false,
            },
            Err(problem) => Stats { content: None, condition: Condition::Abnormal(problem), is_inaccessible: true },
        })
    }

    /// For a machine that is going down. A mount that outlived this process would hold that up.
    pub async fn abandon(self: &Arc<Self>) {
        let uplinks: Vec<_> = self.uplinks.lock().values().map(|(uplink, _)| uplink.clone()).collect();
        let abandon = async |uplink: Arc<Uplink>| {
            sleep(LAST_WRITES).await;
            let (this, id) = (self.clone(), uplink.id.clone());
            let flush = move || {
                let (points, namespace) = (this.points(&id)?, this.folder.namespace.clone());
                let sync = |path: &PathBuf| files::sync_filesystem(files::open_folder(path)?);
                let all = points.clone();
                Watchdog::default().run(HANG, move || namespace.enter(|| all.iter().try_for_each(sync)))?;
                Ok(points)
            };
            for path in uninterrupted((), flush).await? {
                let point = self.parts.node.own_mount_point(&path)?;
                if self.unmount(uplink.id.clone(), point.clone()).await.is_err() {
                    uplink.give_up();
                    self.unmount(uplink.id.clone(), point).await?;
                }
            }
            // The kernel connects again, and has what still waits refused.
            sleep(HANG / 2).await;
            Result::Ok(())
        };
        for error in join_all(uplinks.into_iter().map(abandon)).await.into_iter().filter_map(Result::err) {
            tracing::error!(%error, "an NFS mount may hold up the shutdown");
        }
    }
}

/// Waits until the volume has a server that admits this node.
async fn reach(uplink: &Uplink) -> Result<()> {
    let retry_period = |kind| match kind {
        ErrorKind::Retry | ErrorKind::Unreachable => None,
        ErrorKind::Blocked => Some(BLOCKED_TIME),
        _ => Some(Duration::ZERO),
    };
    tokio::select! {
        _ = uplink.connect() => Ok(()),
        error = uplink.refused(retry_period) => Err(error),
        () = sleep(SERVER_TIME) => {
            Err(NfsError::NoServer { id: uplink.id.clone(), cause: uplink.problem().unwrap_or_default() }.into())
        }
    }
}
