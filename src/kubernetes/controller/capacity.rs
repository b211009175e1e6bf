//! Tells the scheduler how much room there is: one CSIStorageCapacity for each class and topology segment.
//!
//! The objects exist while the CSIDriver object sets `storageCapacity`. It owns them, so an uninstall removes them.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use k8s_openapi::api::storage::v1::{CSIDriver, CSIStorageCapacity, StorageClass};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::class::Parameters;
use super::metadata::{is_deleted, merge, short_hash};
use super::quantity::{bytes, quantity};
use super::topology::{self, Segment};
use super::{Cache, Context, Error, Key, Result, queue, status};
use crate::csi::proto::{GetCapacityRequest, GetCapacityResponse, Topology};

const DRIVER_LABEL: &str = "csi.storage.k8s.io/drivername";
const MANAGER_LABEL: &str = "csi.storage.k8s.io/managed-by";
const MANAGER: &str = "stowage";
/// Writing into a volume changes no object, so only asking again shows it.
const PERIOD: Duration = Duration::from_secs(60);
/// A node can register before the driver can reach it, so after a change the pause starts short, and doubles.
const FOLLOW_UP: Duration = Duration::from_secs(4);
/// A burst of changes gives one refresh.
const SETTLING: Duration = Duration::from_secs(1);

const BOUNDLESS: i64 = 1 << 60;

/// One object, whether it exists or ought to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Item {
    name: String,
    class: String,
    segment: Segment,
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} at {:?}", self.class, self.segment)
    }
}

struct Publisher<'a> {
    context: &'a Context,
    published: Cache<CSIStorageCapacity>,
    owners: Cache<CSIDriver>,
}

pub async fn run(context: &Context) {
    let driver = &context.settings.driver;
    let api = Api::namespaced(context.client.clone(), &context.settings.namespace);
    let own = Config::default().labels(&selector(driver));
    let named = Config::default().fields(&format!("metadata.name={driver}"));
    let published = Cache::selecting(api, own);
    let job = Publisher { context, published, owners: Cache::selecting(Api::all(context.client.clone()), named) };
    tokio::join!(job.published.watch(), job.owners.watch(), job.publish());
}

impl Publisher<'_> {
    async fn publish(&self) {
        self.published.ready().await;
        self.owners.ready().await;
        let Context { volumes, claims, .. } = self.context;
        let changes = stream::select_all([
            topology::changes(self.context).boxed(),
            self.owners.changes().map(drop).boxed(),
            self.published.changes_to(|_| ()).map(drop).boxed(),
            volumes.changes_to(|volume| volume.size).map(drop).boxed(),
            // A claim that is sent back to the scheduler shows that a figure was too high.
            claims.changes_to(|claim| claim.is_placed).map(drop).boxed(),
        ]);
        let refreshes = stream::unfold((changes, FOLLOW_UP), |(mut changes, pause)| async move {
            let has_changed = timeout(pause, changes.next()).await.is_ok();
            let pause = if has_changed { FOLLOW_UP } else { PERIOD.min(pause * 2) };
            sleep(SETTLING).await;
            while let Some(Some(())) = tokio::task::unconstrained(changes.next()).now_or_never() {}
            Some((stream::iter(self.items()), (changes, pause)))
        });
        queue::work("capacity", refreshes.flatten().boxed(), |item| self.reconcile(item)).await;
    }

    fn items(&self) -> BTreeSet<Item> {
        let existing = self.published.all().into_iter().map(|object| Item {
            name: object.name_any(),
            class: object.storage_class_name.clone(),
            segment: object.node_topology.clone().and_then(|nodes| nodes.match_labels).unwrap_or_default(),
        });
        self.context.classes.all().iter().flat_map(|class| self.wanted_for(class)).chain(existing).collect()
    }

    /// The scheduler looks at capacity only for claims that wait for it.
    fn segments_for(&self, class: &StorageClass) -> BTreeSet<Segment> {
        if class.provisioner != self.context.settings.driver || !topology::waits_for_consumer(class) {
            return BTreeSet::new();
        }
        if self.context.driver.has_topology {
            topology::allowed_by(self.context, class)
        } else {
            [Segment::new()].into()
        }
    }

    fn wanted_for(&self, class: &StorageClass) -> Vec<Item> {
        let (driver, segments) = (&self.context.settings.driver, self.segments_for(class));
        let item = |segment| {
            let name = format!("stowage-{}", short_hash(&json!([driver, class.name_any(), segment])));
            Item { name, class: class.name_any(), segment }
        };
        segments.into_iter().map(item).collect()
    }

    async fn reconcile(&self, item: Item) -> Result<()> {
        let key = Key::new(&self.context.settings.namespace, &item.name);
        let class =
            self.context.classes.named(&item.class).filter(|class| self.segments_for(class).contains(&item.segment));
        let owner = self.owners.named(&self.context.settings.driver);
        let owner = owner.filter(|owner| owner.spec.storage_capacity == Some(true) && !is_deleted(&**owner));
        let Some((class, owner)) = class.zip(owner) else {
            if self.published.get(&key).is_some() {
                self.published.api.delete_opt(&item.name, &DeleteParams::default()).await?;
            }
            return Ok(());
        };

        // With no figure the scheduler never picks a node, so no claim would get an Event that says why.
        let room = self.measure(&class, &item.segment).await;
        let room = self.context.events.on_failure(&class.object_ref(&()), "CapacityUnknown", room).await;
        // The last good figure would go on drawing claims to a node that cannot serve them.
        let (room, outcome) = match room {
            Ok(room) => (room, Ok(())),
            // The scheduler would blame a lack of room. Once it has chosen a node, the claim gets the real cause.
            Err(error) if is_fault_of_class(&error) => {
                (GetCapacityResponse { available_capacity: BOUNDLESS, maximum_volume_size: None }, Err(error))
            }
            Err(error) if self.published.get(&key).is_none() => return Err(error),
            Err(error) => (GetCapacityResponse { available_capacity: 0, maximum_volume_size: Some(0) }, Err(error)),
        };
        let labels = [(DRIVER_LABEL.into(), owner.name_any()), (MANAGER_LABEL.into(), MANAGER.into())];
        let object = CSIStorageCapacity {
            metadata: ObjectMeta {
                name: Some(item.name.clone()),
                labels: Some(labels.into()),
                owner_references: Some(owner.owner_ref(&()).into_iter().collect()),
                ..Default::default()
            },
            storage_class_name: item.class,
            node_topology: Some(LabelSelector { match_labels: Some(item.segment), match_expressions: None }),
            capacity: Some(quantity(room.available_capacity)),
            maximum_volume_size: room.maximum_volume_size.map(quantity),
        };
        match self.published.get(&key) {
            Some(old) if says_the_same(&old, &object) => return outcome,
            Some(_) => {
                let mut change = json!(object);
                change["maximumVolumeSize"] = json!(object.maximum_volume_size);
                merge(&self.published.api, &item.name, change).await?
            }
            None => self.published.api.create(&PostParams::default(), &object).await?,
        };
        outcome
    }

    async fn measure(&self, class: &StorageClass, segment: &Segment) -> Result<GetCapacityResponse> {
        let request = GetCapacityRequest {
            volume_capabilities: Vec::new(),
            parameters: Parameters::of(class)?.for_driver,
            accessible_topology: (!segment.is_empty()).then(|| Topology { segments: segment.clone() }),
        };
        Ok(self.context.driver.controller().get_capacity(request).await?.into_inner())
    }
}

/// Whether the figures that are published for the class keep the scheduler from choosing any node for this size.
pub async fn rules_out(context: &Context, class: &str, size: i64) -> Result<bool> {
    let api = Api::<CSIStorageCapacity>::namespaced(context.client.clone(), &context.settings.namespace);
    let mut all = api.list(&ListParams::default().labels(&selector(&context.settings.driver))).await?.items;
    all.retain(|object| object.storage_class_name == class);
    let limits = all.iter().filter_map(|object| object.maximum_volume_size.as_ref().or(object.capacity.as_ref()));
    Ok(limits.filter_map(|limit| bytes(limit).ok()).max().is_some_and(|largest| largest < size))
}

fn selector(driver: &str) -> String {
    format!("{DRIVER_LABEL}={driver},{MANAGER_LABEL}={MANAGER}")
}

fn is_fault_of_class(error: &Error) -> bool {
    matches!(error, Error::Unusable(_)) || status::refusal(error) == Some(Code::InvalidArgument)
}

fn says_the_same(old: &CSIStorageCapacity, new: &CSIStorageCapacity) -> bool {
    let figures = |object: &CSIStorageCapacity| {
        [&object.capacity, &object.maximum_volume_size].map(|figure| figure.as_ref().and_then(|one| bytes(one).ok()))
    };
    figures(old) == figures(new) && old.owner_references() == new.owner_references()
}
