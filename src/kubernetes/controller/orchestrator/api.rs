//! What the orchestrator reads from the API server.

use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::kubernetes::controller::holds::Holds;
use crate::kubernetes::controller::metadata::Object;
use crate::kubernetes::controller::parking::Parking;
use crate::kubernetes::controller::provision::Orders;
use crate::kubernetes::controller::summary::volume::{claim_of, own_source};
use crate::kubernetes::controller::{Key, Result, Settings, pods};
use crate::volume::{Mutex, NodeId, NodeLabel, VolumeId};

pub struct Cluster {
    pub client: Client,
    pub settings: Settings,
    pub volumes: Api<PersistentVolume>,
    pub parking: Parking,
    pub holds: Holds,
    pub orders: Orders,
    /// The PersistentVolumes of the volumes whose pods are being stopped, so that a long wait lists them only once.
    pub names: Mutex<BTreeMap<VolumeId, Option<String>>>,
    /// Since when an eviction has been refused for a volume that is parked.
    pub refusals: Mutex<BTreeMap<VolumeId, Instant>>,
}

/// A PersistentVolume, in the cluster or parked.
pub struct Known {
    pub name: String,
    /// `None` if the volume is another driver's.
    pub handle: Option<String>,
    pub claim: Option<Key>,
    /// Kubernetes has not bound it to that claim yet.
    pub is_reserved: bool,
    /// That claim has been deleted, and another may have its name.
    pub is_released: bool,
    pub class: Option<String>,
    /// Only that of another driver's volume.
    pub affinity: Option<NodeSelector>,
}

impl Cluster {
    pub fn new(client: Client, settings: Settings) -> Self {
        let (volumes, parking) = (Api::all(client.clone()), Parking::new(&client, &settings));
        let (holds, orders) = (Holds::new(&client, &settings), Orders::new(&client, &settings));
        Self { client, settings, volumes, parking, holds, orders, names: Mutex::default(), refusals: Mutex::default() }
    }

    pub fn claims(&self, namespace: &str) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub async fn known(&self) -> Result<Vec<Known>> {
        let summary = |volume: PersistentVolume| {
            let handle = own_source(&self.settings.driver, &volume).map(|source| source.volume_handle.clone());
            let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
            let is_released = matches!(phase, Some("Released" | "Failed"));
            let (name, claim, spec) = (volume.name_any(), claim_of(&volume), volume.spec?);
            let affinity = spec.node_affinity.and_then(|it| it.required).filter(|_| handle.is_none());
            let is_reserved = spec.claim_ref.is_some_and(|claim| claim.uid.is_none());
            Some(Known { name, handle, claim, is_reserved, is_released, class: spec.storage_class_name, affinity })
        };
        // The records are read before and after, so that one which is parked or put back meanwhile is not missed.
        let before = self.parking.list().await?;
        let present = self.all(summary).await?;
        let parked = before.into_iter().chain(self.parking.list().await?).filter_map(|it| summary(it.volume));
        let by_name: BTreeMap<_, _> = parked.chain(present).map(|it| (it.name.clone(), it)).collect();
        Ok(by_name.into_values().collect())
    }

    /// This driver's.
    pub async fn classes(&self) -> Result<Vec<StorageClass>> {
        self.all(|class: StorageClass| (class.provisioner == self.settings.driver).then_some(class)).await
    }

    /// The nodes on which the driver is registered, by the names of their objects.
    pub async fn registered(&self) -> Result<BTreeMap<String, NodeLabel>> {
        let label = |node: CSINode| {
            let own = node.spec.drivers.iter().find(|driver| driver.name == self.settings.driver)?;
            Some((node.name_any(), own.node_id.parse::<NodeId>().ok()?.label()))
        };
        Ok(self.all(label).await?.into_iter().collect())
    }

    pub async fn all<K: Object<DynamicType = ()>, V>(&self, keep: impl FnMut(K) -> Option<V>) -> Result<Vec<V>> {
        pods::list(&Api::all(self.client.clone()), ListParams::default(), keep).await
    }
}
