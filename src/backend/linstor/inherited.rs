//! The value that a DRBD option has on each node, in the order of `ConfFileBuilder` in LINSTOR's satellite: that of the
//! replica, its definition, its group, its node, the controller.

use super::model::{Definition, Node, Properties, Replica};
use super::{Api, group};
use crate::volume::Result;

#[derive(Default)]
pub struct Inherited {
    key: &'static str,
    /// Of the definition or its group.
    shared: Option<String>,
    nodes: Vec<Node>,
    controller: Option<String>,
}

impl Inherited {
    /// Asks LINSTOR only for the levels that can matter.
    pub async fn read(api: &Api, definition: &Definition, key: &'static str) -> Result<Self> {
        let shared = match definition.props.get(key) {
            Some(own) => Some(own.clone()),
            None => group::properties(api, &definition.resource_group_name).await?.remove(key),
        };
        if let Some(value) = shared {
            return Ok(Self::of_definition(key, &value));
        }
        let controller = api.get::<Properties>(&["controller", "properties"], &[]).await?.remove(key);
        Ok(Self { key, shared: None, nodes: api.satellites().await?, controller })
    }

    pub fn of_definition(key: &'static str, value: &str) -> Self {
        Self { key, shared: Some(value.to_owned()), ..Self::default() }
    }

    /// In lower case. `None` stands for DRBD's default.
    pub fn on(&self, replica: &Replica) -> Option<String> {
        let of_node = || self.nodes.iter().find(|node| replica.is_on(&node.name))?.props.get(self.key);
        let value = replica.props.get(self.key).or(self.shared.as_ref()).or_else(of_node).or(self.controller.as_ref());
        value.map(|value| value.to_lowercase())
    }
}
