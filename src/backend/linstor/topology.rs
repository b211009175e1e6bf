//! A satellite's topology, and from which nodes a volume may be used.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Api;
use super::model::{Node, StoragePool};
use crate::volume::{Result, Topology, parse_switch};

const HOSTNAME: &str = "linbit.com/hostname";
const POOL_PREFIX: &str = "linbit.com/sp-";
const ZONES: [&str; 2] = ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"];
/// Where the Piraeus operator keeps a node's labels.
const OPERATORS_NAMESPACE: &str = "Aux/topology";

/// What the flags say of [`Labelling`]. The rest follows from the satellites.
#[derive(Clone)]
pub struct LabellingFlags {
    /// `None` for `auto`.
    pub namespace: Option<String>,
    pub by_storage_pool: Option<bool>,
}

impl LabellingFlags {
    /// Properties such as `Aux/topology/kubernetes.io/hostname` show that the Piraeus operator is in use. Under `Aux` their
    /// keys would have two slashes, which no label has. It runs upstream without labels for pools.
    fn given(&self, satellites: &[Node]) -> Labelling {
        let is_operators =
            |key: &String| key.starts_with(&format!("{OPERATORS_NAMESPACE}/")) && key.matches('/').count() > 2;
        let has_operator =
            self.namespace.is_none() && satellites.iter().any(|node| node.props.keys().any(is_operators));
        let found = if has_operator { OPERATORS_NAMESPACE } else { "Aux" };
        Labelling {
            namespace: self.namespace.as_deref().unwrap_or(found).to_owned(),
            by_storage_pool: self.by_storage_pool.unwrap_or(!has_operator),
        }
    }

    pub async fn resolve(&self, api: &Api) -> Result<Labelling> {
        Ok(self.given(&if self.namespace.is_none() { api.satellites().await? } else { Vec::new() }))
    }
}

/// How LINSTOR's node properties become topology.
pub struct Labelling {
    /// The properties under this, such as `Aux` or `Aux/topology`, are the keys.
    pub namespace: String,
    pub by_storage_pool: bool,
}

impl Labelling {
    pub fn of_node(&self, node: &Node) -> Topology {
        let key = |property: &str| Some(property.strip_prefix(&self.namespace)?.strip_prefix('/')?.to_owned());
        let own = node.props.iter().filter_map(|(property, value)| Some((key(property)?, value.clone())));
        Topology(own.chain([(HOSTNAME.to_owned(), node.name.clone())]).collect())
    }

    pub fn with_pools(&self, node: &Node, pools: &[StoragePool]) -> Topology {
        let own = pools.iter().filter(|pool| self.by_storage_pool && pool.node_name == node.name);
        let labels = own.map(|pool| (format!("{POOL_PREFIX}{}", pool.storage_pool_name), "true".to_owned()));
        Topology(self.of_node(node).0.into_iter().chain(labels).collect())
    }

    /// The property that a class means by a topology key.
    pub fn property(&self, key: &str) -> String {
        if key.starts_with("Aux/") { key.to_owned() } else { format!("{}/{key}", self.namespace) }
    }

    /// The names of the nodes in any of these places.
    pub fn nodes_in(&self, nodes: &[Node], places: &[Topology]) -> Vec<String> {
        let is_in = |node: &Node, place: &Topology| match place.get(HOSTNAME) {
            Some(name) => name.trim().eq_ignore_ascii_case(&node.name),
            None => {
                let own = self.of_node(node);
                place.0.iter().all(|(key, value)| key.starts_with(POOL_PREFIX) || own.get(key) == Some(value))
            }
        };
        let inside = nodes.iter().filter(|node| places.iter().any(|place| is_in(node, place)));
        inside.map(|node| node.name.clone()).collect()
    }
}

/// `allowRemoteVolumeAccess`: a node may use a replica if, under any rule, the two agree in all of its keys.
#[derive(Clone, Debug, PartialEq)]
pub struct RemoteAccess(Vec<Rule>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Rule {
    #[serde(default)]
    from_same: Vec<String>,
}

impl RemoteAccess {
    pub const SYNTAX: &str = "true, false, or a YAML list such as [{fromSame: [topology.kubernetes.io/zone]}]";

    pub fn anywhere() -> Self {
        Self(vec![Rule::default()])
    }

    pub fn local_only() -> Self {
        Self(vec![Rule { from_same: vec![HOSTNAME.to_owned()] }])
    }

    pub fn same_zone() -> Self {
        Self(vec![Rule { from_same: ZONES.map(str::to_owned).into() }])
    }

    pub fn parse(text: &str) -> Option<Self> {
        match parse_switch(text) {
            Some(true) => Some(Self::anywhere()),
            Some(false) => Some(Self::local_only()),
            None => serde_saphyr::from_str(text).ok().filter(|rules: &Vec<_>| !rules.is_empty()).map(Self),
        }
    }

    /// The places that are within reach of any of these. One with no keys is everywhere.
    pub fn around<'a>(&self, places: impl IntoIterator<Item = &'a Topology>) -> Vec<Topology> {
        let narrowed = |place: &Topology, rule: &Rule| -> BTreeMap<_, _> {
            rule.from_same.iter().filter_map(|key| Some((key.clone(), place.get(key)?.to_owned()))).collect()
        };
        let all = places.into_iter().flat_map(|place| self.0.iter().map(move |rule| narrowed(place, rule)));
        all.collect::<BTreeSet<_>>().into_iter().map(Topology).collect()
    }
}

/// JSON is YAML too, so upstream reads it.
impl fmt::Display for RemoteAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            own if *own == Self::anywhere() => f.write_str("true"),
            own if *own == Self::local_only() => f.write_str("false"),
            Self(rules) => f.write_str(&serde_json::to_string(rules).map_err(|_| fmt::Error)?),
        }
    }
}
