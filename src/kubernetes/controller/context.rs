//! What all jobs share for one term as leader.

use std::future::ready;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, Node, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSINode, StorageClass, VolumeAttachment};
use kube::core::PartialObjectMeta;
use kube::{Api, Client};

use super::events::Events;
use super::metadata::Object;
use super::{Ability, Cache, Driver, Settings, summary};
use crate::pool;

pub struct Context {
    pub client: Client,
    pub driver: Driver,
    pub settings: Settings,
    pub events: Events,
    pub claims: Cache<PersistentVolumeClaim, summary::Claim>,
    pub volumes: Cache<PersistentVolume, summary::Volume>,
    pub classes: Cache<StorageClass>,
    /// Metadata only: a node's status is large, and changes often.
    pub nodes: Cache<PartialObjectMeta<Node>>,
    pub csi_nodes: Cache<CSINode>,
    /// Stays empty unless the driver attaches.
    pub attachments: Cache<VolumeAttachment, summary::Attachment>,
}

impl Context {
    pub fn new(client: Client, driver: Driver, settings: Settings) -> Self {
        Self {
            events: Events::new(client.clone(), &settings),
            claims: summaries(&client, &settings, summary::Claim::of),
            volumes: summaries(&client, &settings, summary::Volume::of),
            classes: Cache::new(Api::all(client.clone())),
            nodes: Cache::new(Api::all(client.clone())),
            csi_nodes: Cache::new(Api::all(client.clone())),
            attachments: summaries(&client, &settings, summary::Attachment::of),
            client,
            driver,
            settings,
        }
    }

    /// Keeps the caches current, and never returns.
    pub async fn watch(&self) {
        tokio::join!(
            self.claims.watch_as_essential(),
            self.volumes.watch_as_essential(),
            self.classes.watch_as_essential(),
            self.nodes.watch_as_essential(),
            self.csi_nodes.watch_as_essential(),
            self.if_attaching(self.attachments.watch_as_essential()),
        );
    }

    pub async fn ready(&self) {
        self.claims.ready().await;
        self.volumes.ready().await;
        self.classes.ready().await;
        self.nodes.ready().await;
        self.csi_nodes.ready().await;
        self.if_attaching(self.attachments.ready()).await;
    }

    async fn if_attaching(&self, work: impl Future<Output = ()>) {
        if self.driver.can(Ability::PublishUnpublishVolume) {
            work.await;
        }
    }

    pub fn claim_api(&self, namespace: &str) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// What the driver calls a node, if it is registered there.
    pub fn node_id(&self, node: &str) -> Option<String> {
        let registered = self.csi_nodes.named(node)?;
        let entry = registered.spec.drivers.iter().find(|entry| entry.name == self.settings.driver)?;
        Some(entry.node_id.clone())
    }

    pub fn own_source<'a>(&self, volume: &'a PersistentVolume) -> Option<&'a CSIPersistentVolumeSource> {
        summary::own_source(&self.settings.driver, volume)
    }

    /// The id that a volume's PersistentVolume has now, if the volume has moved since it had `id`.
    pub fn id_after_move(&self, id: &str) -> Option<String> {
        let key = pool::Key::in_id(id)?;
        let same = self.volumes.matching(|it| it.handle.as_deref().and_then(pool::Key::in_id).as_ref() == Some(&key));
        let handles: Vec<_> = same.iter().filter_map(|volume| volume.handle.clone()).collect();
        handles.first().filter(|_| handles.iter().all(|handle| handle != id)).cloned()
    }

    /// The name of each PersistentVolume that `is_due` after a change to it, or when an attachment of it comes or goes.
    pub fn due_volumes(&self, is_due: fn(&summary::Volume) -> bool) -> BoxStream<'_, String> {
        let changed = self.volumes.changes().map(|volume| Some(volume.name.clone()));
        let attached = self.attachments.changes_to(|_| ()).map(|attachment| attachment.volume.clone());
        let is_due = move |name: &String| self.volumes.named(name).is_some_and(|volume| is_due(&volume));
        stream::select(changed, attached).filter_map(move |name| ready(name.filter(is_due))).boxed()
    }

    /// A node that the PersistentVolume has an attachment to.
    pub fn node_attached_to(&self, volume: &str) -> Option<String> {
        self.attachments.matching(|one| one.volume.as_deref() == Some(volume)).first().map(|one| one.node.clone())
    }
}

fn summaries<K, V>(client: &Client, settings: &Settings, of: fn(&str, &K) -> V) -> Cache<K, V>
where
    K: Object<DynamicType = ()>,
    V: Send + Sync + 'static,
{
    let driver = settings.driver.clone();
    Cache::keeping(Api::all(client.clone()), move |object| of(&driver, &object))
}
