//! Whether the scheduler's fixed rules would let a pod onto a node. Free CPU and memory, and spread, are not judged.

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodAffinityTerm, Taint, Toleration,
};
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::kubernetes::controller::metadata::is_deleted;
use crate::kubernetes::controller::{Strings, pods};

/// A Node, without its large status.
pub struct Host {
    pub name: String,
    pub labels: Strings,
    /// It is neither cordoned nor unready.
    pub is_open: bool,
    /// Those that keep pods off.
    taints: Vec<Taint>,
}

impl Host {
    pub fn of(node: Node) -> Self {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let is_unready = conditions.any(|it| it.type_ == "Ready" && it.status != "True");
        let (name, labels, is_going) = (node.name_any(), node.labels().clone(), is_deleted(&node));
        let spec = node.spec.unwrap_or_default();
        let taints = spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule").collect();
        Self { name, labels, is_open: !is_unready && !is_going && spec.unschedulable != Some(true), taints }
    }

    pub fn admits(&self, pod: &Pod) -> bool {
        let Some(spec) = &pod.spec else { return true };
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        !names_its_node(pod)
            && spec.node_selector.iter().flatten().all(|(key, value)| self.labels.get(key) == Some(value))
            && required.is_none_or(|selector| self.matches(selector))
            && self.taints.iter().all(|taint| spec.tolerations.iter().flatten().any(|it| tolerates(it, taint)))
    }

    pub fn has_only_taints_of(&self, other: Option<&Self>) -> bool {
        let is_shared = |taint: &Taint| {
            other.iter().flat_map(|it| &it.taints).any(|it| (&it.key, &it.value) == (&taint.key, &taint.value))
        };
        self.taints.iter().all(is_shared)
    }

    /// A term with no requirement matches no node.
    pub fn matches(&self, selector: &NodeSelector) -> bool {
        let satisfies = |term: &NodeSelectorTerm| {
            let labels = term.match_expressions.iter().flatten().map(|it| meets(it, self.labels.get(&it.key)));
            let fields = term.match_fields.iter().flatten().map(|it| meets(it, Some(&self.name)));
            labels.chain(fields).reduce(|one, other| one && other).unwrap_or(false)
        };
        selector.node_selector_terms.iter().any(satisfies)
    }
}

/// Judges the required affinities between `pod` and the `others` of its namespace.
pub fn suits_neighbours(pod: &Pod, host: &Host, others: &[&Pod], hosts: &[Host]) -> bool {
    let placed = || {
        let staying = others.iter().filter(|other| !is_deleted(**other));
        staying.filter_map(|other| Some((*other, hosts.iter().find(|it| Some(&*it.name) == pods::node(other))?)))
    };
    let is_near = |term: &PodAffinityTerm, other: &Host| {
        host.labels.get(&term.topology_key).is_some_and(|own| other.labels.get(&term.topology_key) == Some(own))
    };
    let repels = |one: &Pod, other: &Pod, place: &Host| {
        shuns(one).iter().any(|term| selects(term, other) && is_near(term, place))
    };
    // A term that selects no pod here may be about another namespace.
    let is_met = |term: &PodAffinityTerm| {
        let wanted = placed().filter(|(other, _)| selects(term, other));
        wanted.map(|(_, place)| is_near(term, place)).reduce(|one, other| one || other).unwrap_or(true)
    };
    seeks(pod).iter().all(is_met)
        && !placed().any(|(other, place)| repels(pod, other, place) || repels(other, pod, place))
}

fn seeks(pod: &Pod) -> &[PodAffinityTerm] {
    let affinity = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_affinity.as_ref());
    affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_deref()).unwrap_or_default()
}

fn shuns(pod: &Pod) -> &[PodAffinityTerm] {
    let affinity = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.as_ref());
    affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_deref()).unwrap_or_default()
}

/// `pod` is in the namespace of the term's owner.
fn selects(term: &PodAffinityTerm, pod: &Pod) -> bool {
    let named = term.namespaces.as_deref().unwrap_or_default();
    let is_in_scope =
        named.is_empty() || term.namespace_selector.is_some() || pod.namespace().is_some_and(|it| named.contains(&it));
    let selector = term.label_selector.clone().and_then(|it| Selector::try_from(it).ok());
    is_in_scope && selector.is_some_and(|it| it.matches(pod.labels()))
}

/// The scheduler's binding leaves no managed field, so one for `nodeName` shows that the pod was made with it.
fn names_its_node(pod: &Pod) -> bool {
    let mut fields = pod.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref());
    fields.any(|fields| fields.0.pointer("/f:spec/f:nodeName").is_some())
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |given: &Option<String>, own: &str| given.as_deref().is_none_or(|it| it.is_empty() || it == own);
    let has_value = match toleration.operator.as_deref().unwrap_or_default() {
        "Exists" => true,
        "Equal" | "" => toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default(),
        _ => false,
    };
    covers(&toleration.key, &taint.key) && covers(&toleration.effect, &taint.effect) && has_value
}
