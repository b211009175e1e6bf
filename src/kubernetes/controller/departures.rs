//! Frees the shared volumes of a node that is deleted or has the `out-of-service` taint.
//!
//! A pool may also serve machines that were never in this cluster, so a node that the cluster does not know proves
//! nothing. Each node that has run the driver therefore gets a ConfigMap, so that a controller that starts after
//! the node's deletion still learns of it.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::metadata::short_hash;
use super::records::{LIST_RETRY, Records, entry};
use super::{Ability, Cache, Context, Error, Result, queue};
use crate::volume::Absence;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
const DRIVER_LABEL: &str = "stowage.csi/node-of";
const NAME: &str = "node";
const ID: &str = "id";

struct Member {
    name: String,
    is_out_of_service: bool,
}

impl Member {
    fn of(node: Node) -> Self {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        Self { name: node.name_any(), is_out_of_service: taints.any(|taint| taint.key == OUT_OF_SERVICE) }
    }
}

struct Departures<'a> {
    context: &'a Context,
    nodes: Cache<Node, Member>,
    records: Records,
}

pub async fn run(context: &Context) {
    // Kubernetes itself detaches what is attached, and a volume with a topology has nowhere else to go.
    if context.driver.can(Ability::PublishUnpublishVolume) || context.driver.has_topology {
        return;
    }
    let job = Departures {
        context,
        nodes: Cache::keeping(Api::all(context.client.clone()), Member::of),
        records: Records::new(context, DRIVER_LABEL),
    };
    tokio::join!(job.nodes.watch(), job.follow());
}

impl Departures<'_> {
    async fn follow(&self) {
        self.nodes.ready().await;
        let names = stream::select_all([
            self.nodes.changes_to(|node| node.is_out_of_service).map(|node| node.name.clone()).boxed(),
            self.context.csi_nodes.changes().map(|node| node.name_any()).boxed(),
            stream::once(self.recorded_nodes()).flat_map(stream::iter).boxed(),
        ]);
        queue::work("departures", names, |name| self.reconcile(name)).await;
    }

    async fn recorded_nodes(&self) -> Vec<String> {
        loop {
            match self.records.list().await {
                Ok(records) => return records.iter().filter_map(|record| entry(record, NAME)).collect(),
                Err(error) => tracing::warn!(%error, "cannot list the nodes that have run the driver; retrying"),
            }
            tokio::time::sleep(LIST_RETRY).await;
        }
    }

    async fn reconcile(&self, name: String) -> Result<()> {
        let record_name = format!("stowage-node-{}", short_hash(&json!([self.context.settings.driver, name])));
        let recorded = self.records.api.get_opt(&record_name).await?.and_then(|record| entry(&record, ID));
        let Some(id) = self.context.node_id(&name).or(recorded.clone()) else { return Ok(()) };
        let Some(node) = self.nodes.named(&name) else {
            // The id may live on under another name. A retry would then succeed while that node's driver restarts.
            if let Err(error) = self.release(&id, Absence::Unexplained).await
                && !self.is_in_use(&id)
            {
                return Err(error);
            }
            return self.records.remove(&record_name).await;
        };
        if recorded.as_ref() != Some(&id) {
            self.records.remove(&record_name).await?;
            self.records.add(record_name, [(NAME.into(), name), (ID.into(), id.clone())].into()).await?;
        }
        if node.is_out_of_service { self.release(&id, Absence::Off).await } else { Ok(()) }
    }

    fn is_in_use(&self, id: &str) -> bool {
        self.nodes.all().iter().any(|node| self.context.node_id(&node.name).as_deref() == Some(id))
    }

    /// Fails while the node still reaches the pool.
    async fn release(&self, id: &str, absence: Absence) -> Result<()> {
        let node = id.parse().map_err(|error| Error::unusable(format!("the node's id is unusable: {error}")))?;
        self.context.driver.release_node(node, absence).await
    }
}
