//! Where the driver runs: the topology segments that it has registered on the cluster's nodes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::TopologySelectorTerm;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;

use super::Context;

/// Node labels that mark out one place, such as a node or a zone.
pub type Segment = BTreeMap<String, String>;

pub fn waits_for_consumer(class: &StorageClass) -> bool {
    class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")
}

/// `None` if the node is gone or the driver is not registered there.
pub fn of_node(context: &Context, name: &str) -> Option<Segment> {
    let (node, registry) = (context.nodes.named(name)?, context.csi_nodes.named(name)?);
    let driver = registry.spec.drivers.iter().find(|driver| driver.name == context.settings.driver)?;
    let keys = driver.topology_keys.as_ref().filter(|keys| !keys.is_empty())?;
    keys.iter().map(|key| Some((key.clone(), node.labels().get(key)?.clone()))).collect()
}

/// The segments of all nodes that the class allows.
pub fn allowed_by(context: &Context, class: &StorageClass) -> BTreeSet<Segment> {
    let mut nodes = context.nodes.all();
    nodes.retain(|node| allows(class, node.labels()));
    nodes.iter().filter_map(|node| of_node(context, &node.name_any())).collect()
}

/// Whether the class allows a node with these labels.
pub fn allows(class: &StorageClass, labels: &BTreeMap<String, String>) -> bool {
    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    terms.is_empty() || terms.iter().any(|term| satisfies(labels, term))
}

/// Whether any node is in the segment, even one that does not run the driver now.
pub fn has_nodes(context: &Context, segment: &Segment) -> bool {
    context.nodes.all().iter().any(|node| segment.iter().all(|(key, value)| node.labels().get(key) == Some(value)))
}

/// Yields when a class, or the segments that it allows, may have changed.
pub fn changes(context: &Context) -> impl Stream<Item = ()> + Send + Unpin + use<> {
    let nodes = context.nodes.changes_to(|node| node.labels().clone()).map(drop);
    let others = stream::select(context.csi_nodes.changes().map(drop), context.classes.changes().map(drop));
    stream::select(nodes, others)
}

fn satisfies(labels: &BTreeMap<String, String>, term: &TopologySelectorTerm) -> bool {
    let mut requirements = term.match_label_expressions.iter().flatten();
    requirements.all(|required| labels.get(&required.key).is_some_and(|value| required.values.contains(value)))
}
