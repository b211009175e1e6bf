//! The volumes that this node serves. An export begins when a controller asks, and ends when no node wants it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::export::{Export, Record};
use super::forward::Session;
use super::protocol::{Greeting, Operation, Order, Ticket, Want};
use super::{Folder, NfsError, reclaim};
use crate::host::mount::MountFlags;
use crate::host::nfs::{Ganesha, Squash};
use crate::node::{Mounting, Node, PASSPHRASE};
use crate::volume::{
    Access, AccessMode, Capability, Context, Error, KeyedLock, Mutex, NFS_SQUASH, NodeContext, NodeLabel, Parameters,
    Result, Size, SizeRange, VolumeId, uninterrupted,
};

/// A client that comes or goes this shortly before the node dies is not on record as such.
const RECORD_INTERVAL: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A shorter loss of quorum costs nothing.
const FAILED_CHECKS: u32 = 6;
/// Outlasts a detach, should its controller die.
const BAR_TIME: Duration = Duration::from_secs(120);

pub enum Admitted {
    Session(Session),
    Done(Option<Size>),
}

pub struct Exports {
    node: Arc<Node>,
    pub folder: Folder,
    all: Mutex<BTreeMap<VolumeId, Arc<Export>>>,
    /// By their reasons.
    bars: Mutex<BTreeMap<String, (VolumeId, Instant)>>,
    locks: KeyedLock,
}

impl Exports {
    pub fn new(node: Arc<Node>, folder: Folder) -> Arc<Self> {
        Self { node, folder, all: Mutex::default(), bars: Mutex::default(), locks: KeyedLock::default() }.into()
    }

    /// Takes up those whose mounts are still there. It needs no controller, since no other node can have had them.
    pub fn resume(self: &Arc<Self>) -> Result<()> {
        let resume = |folder: Folder| {
            let is_mounted = self.node.own_mount_point(&folder.mount_point())?.mount()?.is_some();
            let record = folder.read::<Record>()?.filter(|_| is_mounted).unwrap_or_default();
            let Some(id) = record.id.clone() else { return folder.remove() };
            Export::new(self.node.clone(), id, folder, record).map(|export| self.add(export.into()))
        };
        // One that fails does not hold up the rest.
        self.folder.children()?.into_iter().map(resume).fold(Ok(()), Result::and)
    }

    fn add(self: &Arc<Self>, export: Arc<Export>) {
        self.all.lock().insert(export.id.clone(), export.clone());
        let this = self.clone();
        tokio::spawn(async move { tokio::join!(this.keep_running(&export), this.keep_record(&export)) });
    }

    fn get(&self, id: &VolumeId) -> Option<Arc<Export>> {
        self.all.lock().get(id).cloned()
    }

    fn is_current(&self, export: &Arc<Export>) -> bool {
        self.get(&export.id).is_some_and(|current| Arc::ptr_eq(&current, export))
    }

    pub fn serves(&self, id: &VolumeId) -> bool {
        self.get(id).is_some_and(|export| export.is_wanted())
    }

    pub async fn serve(self: &Arc<Self>, order: Order) -> Result<Ticket> {
        let this = self.clone();
        self.locks.run_to_end(order.want.id.clone(), async move { this.serve_now(order).await }).await
    }

    async fn serve_now(self: Arc<Self>, Order { want, attachment, alive }: Order) -> Result<Ticket> {
        if self.bars.lock().values().any(|(id, until)| *id == want.id && *until > Instant::now()) {
            return Err(Error::Busy(want.id.to_string()));
        }
        if let Some(spent) = self.get(&want.id).filter(|export| !export.is_wanted()) {
            self.end(&spent, false).await?;
        }
        let node = want.node.clone();
        if let Some(export) = self.get(&want.id) {
            return uninterrupted((), move || export.start_server().and_then(|()| export.grant(node))).await;
        }
        Ganesha::check_installed()?;
        let (id, folder, (mounting, squash)) = (want.id.clone(), self.folder.of(&want.id), mounting(want, attachment)?);
        let export = Arc::new(Export::new(self.node.clone(), id, folder, Record { squash, ..Record::default() })?);
        let start = async {
            let own = self.node.clone();
            blocking(&export, move |export| own.check_has_no_writer(&export.id).and_then(|()| export.save())).await?;
            self.node.stage(mounting, export.point.clone()).await?;
            blocking(&export, move |export| export.inherit_clients(&alive)).await?;
            blocking(&export, |export| export.start_server().and_then(|()| export.grant(node))).await
        };
        let outcome = start.await;
        // One that has failed is wanted by nobody, and so is ended again.
        self.add(export.clone());
        match &outcome {
            Ok(_) => tracing::info!(volume = %export.id, "serving a volume over NFS"),
            Err(_) => drop(self.end(&export, false).await),
        }
        outcome
    }

    /// The caller holds the volume's lock. `is_final` says that no client is left to reclaim anything.
    async fn end(&self, export: &Arc<Export>, is_final: bool) -> Result<()> {
        let stop = move |export: &Export| {
            export.stop_server();
            if is_final { reclaim::clear(&export.root()?) } else { Ok(()) }
        };
        if let Err(error) = blocking(export, stop).await {
            tracing::warn!(volume = %export.id, %error, "the volume's next server will wait for clients that have left");
        }
        self.node.unstage(export.id.clone(), export.point.clone()).await?;
        blocking(export, |export| export.folder.remove()).await?;
        self.all.lock().remove(&export.id);
        tracing::info!(volume = %export.id, "no longer serving a volume");
        Ok(())
    }

    /// Takes all tickets back if no node is named.
    pub async fn revoke(self: &Arc<Self>, id: &VolumeId, node: Option<&NodeLabel>) -> Result<()> {
        let Some(export) = self.get(id) else { return Ok(()) };
        export.revoke(node);
        self.with_lock(&export, async |this, export| match export.is_wanted() {
            true => blocking(&export, Export::save).await,
            false => this.end(&export, true).await,
        })
        .await
    }

    /// Does nothing if the export has ended meanwhile.
    async fn with_lock<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        export: &Arc<Export>,
        work: impl FnOnce(Arc<Self>, Arc<Export>) -> F,
    ) -> Result<()> {
        let (this, own, work) = (self.clone(), export.clone(), work(self.clone(), export.clone()));
        self.locks.run_to_end(&export.id, async move { if this.is_current(&own) { work.await } else { Ok(()) } }).await
    }

    pub async fn bar(&self, id: VolumeId, reason: String) -> Result<bool> {
        let _guard = self.locks.lock(&id).await?;
        match self.get(&id) {
            Some(export) if export.is_wanted() => return Ok(false),
            Some(_) => return Err(Error::Busy(id.to_string())),
            None => {}
        }
        let (mut bars, now) = (self.bars.lock(), Instant::now());
        bars.retain(|_, (_, until)| *until > now);
        bars.insert(reason, (id, now + BAR_TIME));
        Ok(true)
    }

    pub fn readmit(&self, reason: &str) {
        self.bars.lock().remove(reason);
    }

    pub async fn admit(self: &Arc<Self>, Greeting { id, ticket, operation }: Greeting) -> Result<Admitted> {
        let export = self.get(&id).ok_or(NfsError::NotServed)?;
        let (node, revoked) = export.admit(&ticket)?;
        Ok(match operation {
            Operation::Connect => {
                Admitted::Session(Session { server: blocking(&export, Export::connect).await?, revoked })
            }
            Operation::Grow { size, passphrase } => Admitted::Done(Some(self.grow(&export, size, passphrase).await?)),
            Operation::Leave => self.revoke(&id, Some(&node)).await.map(|()| Admitted::Done(None))?,
        })
    }

    async fn grow(&self, export: &Export, size: SizeRange, passphrase: Option<String>) -> Result<Size> {
        let context = with_passphrase(passphrase);
        self.node.expand(export.id.clone(), export.point.clone(), size, None, context).await
    }

    /// Starts a server that has died again. It gives up a filesystem that has failed, so that the volume is mounted anew,
    /// here or elsewhere.
    async fn keep_running(self: &Arc<Self>, export: &Arc<Export>) {
        let mut failed_checks = 0;
        while self.is_current(export) {
            let node = self.node.clone();
            let failure = blocking(export, move |it| node.failure_of(&it.id, &it.point)).await.ok().flatten();
            failed_checks = if failure.is_some() { failed_checks + 1 } else { 0 };
            if failed_checks == FAILED_CHECKS {
                tracing::error!(volume = %export.id, failure, "giving up an export");
            }
            let has_failed = failed_checks >= FAILED_CHECKS;
            if has_failed {
                export.revoke(None);
            }
            if !export.is_wanted() || failed_checks == 0 && !export.is_serving() {
                let tend = async move |this: Arc<Self>, export: Arc<Export>| match export.is_wanted() {
                    true => blocking(&export, Export::start_server).await,
                    false => this.end(&export, !has_failed).await,
                };
                if let Err(error) = self.with_lock(export, tend).await {
                    tracing::warn!(volume = %export.id, %error, "an export is held up; retrying");
                }
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// It runs beside the checks, since a write to the volume may hang.
    async fn keep_record(self: &Arc<Self>, export: &Arc<Export>) {
        let mut recorded = None;
        while self.is_current(export) {
            let present = blocking(export, |export| Ok(export.present_clients())).await.ok().flatten();
            if let Some(clients) = present.clone().filter(|_| present != recorded) {
                let record = async |_, export| blocking(&export, |export| export.record_clients(clients)).await;
                let outcome = self.with_lock(export, record).await;
                recorded = present.filter(|_| outcome.is_ok());
                if let Err(error) = outcome {
                    tracing::warn!(volume = %export.id, %error, "locks may be lost if this node fails; retrying");
                    sleep(CHECK_INTERVAL * FAILED_CHECKS).await;
                }
            }
            sleep(RECORD_INTERVAL).await;
        }
    }
}

async fn blocking<T: Send + 'static>(
    export: &Arc<Export>,
    work: impl FnOnce(&Export) -> Result<T> + Send + 'static,
) -> Result<T> {
    let export = export.clone();
    uninterrupted((), move || work(&export)).await
}

fn with_passphrase(passphrase: Option<String>) -> NodeContext {
    let secrets = passphrase.map(|passphrase| (PASSPHRASE.into(), passphrase.into())).into_iter().collect();
    NodeContext { secrets, ..NodeContext::default() }
}

/// The server is the volume's one writer.
fn mounting(want: Want, publish_context: Context) -> Result<(Mounting, Squash)> {
    let Want { id, filesystem, options, volume_context, passphrase, .. } = want;
    let squash = Parameters::from(volume_context.clone()).take(NFS_SQUASH, Squash::SYNTAX, Squash::parse)?;
    let access = Access::Mount { filesystem, flags: MountFlags::parse(&options)? };
    let context = NodeContext { volume_context, publish_context, ..with_passphrase(passphrase) };
    let capability = Capability { access, mode: AccessMode::NodeWriters };
    Ok((Mounting { id, capability, context }, squash.unwrap_or_default()))
}
