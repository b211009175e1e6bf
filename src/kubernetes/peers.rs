//! The node pods' addresses, from the EndpointSlices of their headless Service. No cluster DNS is needed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};

use super::{access, controller_key};
use crate::peers::Discovery;
use crate::volume::{Error, NodeId, NodeLabel, Peer};

const FIRST_LIST_TIME: Duration = Duration::from_secs(5);

pub struct ServiceDiscovery {
    service: String,
    slices: Store<EndpointSlice>,
    maps: Api<ConfigMap>,
}

impl ServiceDiscovery {
    /// Starts watching, and goes on for as long as the runtime does.
    pub fn watch(client: Client, namespace: &str, service: &str) -> Self {
        let maps = Api::namespaced(client.clone(), namespace);
        let (slices, writer) = reflector::store();
        let selection = watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        let events =
            watcher(Api::<EndpointSlice>::namespaced(client, namespace), selection).default_backoff().reflect(writer);
        tokio::spawn(events.for_each(async |event| {
            access::note_watch("the node pods' EndpointSlices", &event);
            if let Err(error) = event {
                tracing::warn!(error = access::describe_watch(&error), "cannot watch the node pods' EndpointSlices");
            }
        }));
        Self { service: service.to_owned(), slices, maps }
    }
}

#[async_trait]
impl Discovery for ServiceDiscovery {
    /// Pods that are not ready count too: a node that is down still has its volumes.
    async fn addresses(&self) -> Vec<Result<SocketAddr, Error>> {
        if !matches!(tokio::time::timeout(FIRST_LIST_TIME, self.slices.wait_until_ready()).await, Ok(Ok(()))) {
            let cause = "the API server has not listed its EndpointSlices".into();
            let node = Peer::Unresolved(format!("behind the Service {}", self.service));
            return vec![Err(Error::Unreachable { node, cause })];
        }
        let mut addresses: Vec<_> = self.slices.state().iter().flat_map(|slice| addresses_in(slice)).collect();
        // A dual-stack Service lists each pod once for each family.
        let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
        addresses.retain(|address| address.is_ipv4() == has_v4);
        addresses.into_iter().map(Ok).collect()
    }

    fn nodes(&self) -> BTreeMap<IpAddr, NodeLabel> {
        let place = |endpoint: &Endpoint| {
            let node: NodeId = endpoint.node_name.as_ref()?.parse().ok()?;
            Some((endpoint.addresses.first()?.parse().ok()?, node.label()))
        };
        self.slices.state().iter().flat_map(|slice| slice.endpoints.iter().filter_map(place)).collect()
    }

    async fn publish(&self, keys: &str) -> Result<(), String> {
        // The slices name the owner, and on a fresh install they may come a moment after this process.
        let started = Instant::now();
        while self.slices.is_empty() && started.elapsed() < FIRST_LIST_TIME {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let slices = self.slices.state();
        let owner = slices.iter().flat_map(|slice| slice.owner_references()).find(|it| it.kind == "Service").cloned();
        controller_key::publish(&self.maps, &self.service, owner, keys).await.map_err(|error| access::describe(&error))
    }
}

fn addresses_in(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
    let hosts = slice.endpoints.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
    hosts.filter_map(|host| Some(SocketAddr::new(host, port?))).collect()
}
