//! Makes a volume and its PersistentVolume for each claim that waits for one.
//!
//! An [`Order`] is stored before the driver is called, and removed once the PersistentVolume exists or the driver has
//! refused. The PersistentVolume is made even if the claim has gone meanwhile: Kubernetes then releases it, and its
//! reclaim policy applies as usual. Only a copy that is still running is cancelled instead.

mod create;
mod earlier;
mod order;
mod plan;
mod source;

use std::collections::BTreeSet;
use std::fmt;
use std::future::ready;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolumeClaim};
use kube::api::PostParams;
use kube::{Resource, ResourceExt};
use tokio::sync::Mutex;

use super::metadata::{annotate, annotation, is_deleted};
use super::records::LIST_RETRY;
use super::summary::claim::{SELECTED_NODE, class_of, is_unplaced_reader, is_waiting, volume_name};
use super::{Ability, Context, Error, Key, Result, Strings, queue, reclaim, secrets, topology};
use create::Outcome;
use earlier::EarlierVolumes;
use order::Order;
pub use order::Orders;
use plan::Plan;

/// How often to look whether the scheduler has room for the read-only copies that wait for it.
const READERS_POLL: Duration = Duration::from_secs(5);

/// One claim. The uid tells it from a later claim of the same name.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    claim: Key,
    uid: String,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.claim.fmt(formatter)
    }
}

pub async fn run(context: &Context) {
    let (orders, earlier) = (Orders::new(&context.client, &context.settings), EarlierVolumes::new(context));
    let job = &Provisioner { context, orders, earlier, protecting: Mutex::new(()), in_hand: Default::default() };
    let changed =
        context.claims.changes_to(|claim| claim.request.clone()).filter(|claim| ready(claim.request.is_some()));
    let unblocked = topology::changes(context).ready_chunks(1024);
    let unblocked = unblocked.flat_map(|_| stream::iter(context.claims.matching(|claim| claim.request.is_some())));
    let readers = stream::repeat(()).then(|()| tokio::time::sleep(READERS_POLL)).flat_map(|()| {
        stream::iter(context.claims.matching(|claim| job.may_place(claim.unplaced_reader_of.as_deref())))
    });
    // A claim that has failed keeps its backoff.
    let readers = readers.filter(|claim| ready(!job.in_hand.lock().contains(&claim.uid)));
    let waiting = stream::select(stream::select(changed, unblocked), readers)
        .map(|claim| Target { claim: claim.key.clone(), uid: claim.uid.clone() });
    let inherited = stream::once(job.inherited()).flat_map(stream::iter);
    let targets = stream::select(inherited, waiting);
    queue::work("provision", targets.boxed(), |target| job.reconcile(target)).await;
}

struct Provisioner<'a> {
    context: &'a Context,
    orders: Orders,
    earlier: EarlierVolumes<'a>,
    /// Orders can share a source and so its finalizer, which the last of them must remove.
    protecting: Mutex<()>,
    /// The uids of the claims that the queue is at work on, or will retry.
    in_hand: crate::volume::Mutex<BTreeSet<String>>,
}

impl Provisioner<'_> {
    /// The claims of the orders that earlier leaders left.
    async fn inherited(&self) -> Vec<Target> {
        let target = |claim: ObjectReference| Target {
            claim: Key { namespace: claim.namespace.unwrap_or_default(), name: claim.name.unwrap_or_default() },
            uid: claim.uid.unwrap_or_default(),
        };
        loop {
            match self.orders.list().await {
                Ok(orders) => return orders.into_iter().map(|order| target(order.claim)).collect(),
                Err(error) => tracing::warn!(%error, "cannot list unfinished volumes; retrying"),
            }
            tokio::time::sleep(LIST_RETRY).await;
        }
    }

    /// Whether a read-only copy of this class may need a volume before Kubernetes hands its claim to the driver.
    fn may_place(&self, class: Option<&str>) -> bool {
        let Context { classes, driver, settings, .. } = self.context;
        let class = class.and_then(|name| classes.named(name)).filter(|_| !driver.can(Ability::PublishUnpublishVolume));
        class.is_some_and(|class| class.provisioner == settings.driver && topology::waits_for_consumer(&class))
    }

    async fn reconcile(&self, target: Target) -> Result<()> {
        self.in_hand.lock().insert(target.uid.clone());
        self.attempt(&target).await.inspect(|()| _ = self.in_hand.lock().remove(&target.uid))
    }

    async fn attempt(&self, target: &Target) -> Result<()> {
        let claim = self.context.claim_api(&target.claim.namespace).get_opt(&target.claim.name).await?;
        let claim = claim.filter(|claim| claim.metadata.uid.as_ref() == Some(&target.uid));
        let claim = claim.filter(|claim| {
            let is_reader = is_unplaced_reader(claim) && self.may_place(class_of(claim));
            (is_reader || is_waiting(&self.context.settings.driver, claim)) && !is_deleted(claim)
        });
        let outcome = self.advance(&volume_name(&target.uid), claim.as_ref()).await;
        match claim {
            Some(claim) => self.context.events.on_failure(&claim.object_ref(&()), "ProvisioningFailed", outcome).await,
            None => outcome,
        }
    }

    /// `claim` is given if it still wants the volume.
    async fn advance(&self, volume: &str, claim: Option<&PersistentVolumeClaim>) -> Result<()> {
        let Context { events, settings, .. } = self.context;
        let order = self.orders.get(volume).await?;
        if self.context.volumes.api.get_metadata_opt(volume).await?.is_some() {
            return if let Some(order) = order { self.close(&order).await } else { Ok(()) };
        }
        if let Some(order) = order {
            let secrets = match self.secrets(&order).await {
                // The Secret may have gone with the claim's namespace.
                Err(error) if error.is_not_found() && claim.is_none() => Strings::new(),
                loaded => loaded?,
            };
            return self.fulfil(&order, claim, secrets, true).await;
        }

        let Some(claim) = claim else { return Ok(()) };
        match plan::plan(self.context, claim).await? {
            Plan::WaitForScheduler => Ok(()),
            Plan::LeaveToPopulator => {
                let message = "Leaving the claim to the populator of its data source";
                events.normal(&claim.object_ref(&()), "Provisioning", message).await;
                Ok(())
            }
            Plan::Reschedule(node) => {
                self.reschedule(claim, &node).await?;
                let driver = &settings.driver;
                Err(Error::unusable(format!(
                    "{driver} does not run on node {node}, or the class does not allow it; another node is to be chosen"
                )))
            }
            Plan::Make(order) => {
                self.earlier.check(claim, &self.orders).await?;
                let secrets = self.secrets(&order).await?;
                self.orders.add(&order).await?;
                let message = format!("Making volume {volume}");
                let news = events.normal(&order.claim, "Provisioning", &message);
                tokio::join!(news, self.fulfil(&order, Some(claim), secrets, false)).1
            }
        }
    }

    async fn fulfil(
        &self,
        order: &Order,
        claim: Option<&PersistentVolumeClaim>,
        secrets: Strings,
        is_repeat: bool,
    ) -> Result<()> {
        if let Some(source) = &order.source {
            let _guard = self.protecting.lock().await;
            source.protect(self.context).await?;
        }
        let (refusal, wrong_node) = match create::create(self.context, order, secrets, is_repeat).await? {
            Outcome::Made(volume) => {
                self.context.volumes.api.create(&PostParams::default(), &volume).await?;
                tracing::info!(volume = volume.name_any(), claim = order.claim.name, "provisioned");
                if claim.is_some() {
                    let message = format!("Successfully provisioned volume {}", volume.name_any());
                    self.context.events.normal(&order.claim, "ProvisioningSucceeded", &message).await;
                }
                return self.close(order).await;
            }
            Outcome::Abandoned => return self.close(order).await,
            Outcome::Refused(error) => (error, None),
            Outcome::NotThere(error) => (error, order.pinned_to.as_ref()),
        };
        self.close(order).await?;
        let Some(claim) = claim else { return Ok(()) };
        if let Some(node) = wrong_node {
            self.reschedule(claim, node).await?;
        }
        Err(refusal)
    }

    async fn secrets(&self, order: &Order) -> Result<Strings> {
        secrets::load(&self.context.client, reclaim::deletion_secret(&order.volume).as_ref()).await
    }

    /// The scheduler chooses again when its choice is taken off the claim.
    async fn reschedule(&self, claim: &PersistentVolumeClaim, from: &str) -> Result<()> {
        if annotation(claim, SELECTED_NODE) == Some(from) {
            let api = self.context.claim_api(&claim.namespace().unwrap_or_default());
            annotate(&api, claim, SELECTED_NODE, None).await?;
        }
        Ok(())
    }

    async fn close(&self, order: &Order) -> Result<()> {
        let Some(source) = &order.source else { return self.orders.remove(order).await };
        let _guard = self.protecting.lock().await;
        let shares_it = |other: &Order| other.source == order.source && other.claim.uid != order.claim.uid;
        if !self.orders.list().await?.iter().any(shares_it) {
            source.release(self.context).await?;
        }
        self.orders.remove(order).await
    }
}
