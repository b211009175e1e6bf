//! Where a volume can be used.

use std::collections::BTreeMap;

use super::NodeLabel;

/// Orchestrators store this with every volume, so it can never change.
const NODE_KEY: &str = "stowage.csi/node";

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Topology(pub BTreeMap<String, String>);

impl Topology {
    pub fn of_node(node: &NodeLabel) -> Self {
        Self([(NODE_KEY.to_owned(), node.to_string())].into())
    }

    /// The specification makes keys case-insensitive.
    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(wanted)).map(|(_, value)| value.as_str())
    }

    pub fn node(&self) -> Option<NodeLabel> {
        Some(self.get(NODE_KEY)?.parse::<super::NodeId>().ok()?.label())
    }
}

/// The allowed and the preferred places for a new volume.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Placement {
    /// Empty allows any place.
    pub requisite: Vec<Topology>,
    pub preferred: Vec<Topology>,
}

impl Placement {
    pub fn allows(&self, node: &NodeLabel) -> bool {
        self.requisite.is_empty() || self.requisite.iter().any(|place| place.node().as_ref() == Some(node))
    }
}
