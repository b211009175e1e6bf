//! Nomad's clients, and whether they take work.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Session;
use super::specification::Place;
use crate::nomad::api::{Call, Result, nullable};
use crate::volume::{NodeId, NodeLabel, Topology};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Client {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub datacenter: String,
    pub node_class: String,
    pub node_pool: String,
    status: String,
    scheduling_eligibility: String,
    drain: bool,
    #[serde(deserialize_with = "nullable")]
    pub attributes: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub meta: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    drivers: BTreeMap<String, Part>,
    #[serde(deserialize_with = "nullable")]
    pub host_volumes: BTreeMap<String, IgnoredAny>,
    #[serde(rename = "CSINodePlugins", deserialize_with = "nullable")]
    plugins: BTreeMap<String, Part>,
}

/// A task driver or a plugin.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Part {
    healthy: bool,
    node_info: Option<NodeInfo>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeInfo {
    accessible_topology: Option<Place>,
}

impl Client {
    /// What volume ids call it. While the plugin is away, only the client's name tells.
    pub fn label(&self, plugin: &str) -> Option<NodeLabel> {
        let place = self.plugins.get(plugin).and_then(|it| it.node_info.as_ref()?.accessible_topology.as_ref());
        let reported = place.and_then(|place| Topology(place.segments.clone()).node());
        reported.or_else(|| Some(self.name.parse::<NodeId>().ok()?.label()))
    }

    pub fn takes_work(&self) -> bool {
        self.status == "ready" && self.scheduling_eligibility == "eligible" && !self.drain
    }

    pub fn has_driver(&self, name: &str) -> bool {
        self.drivers.get(name).is_some_and(|it| it.healthy)
    }

    pub fn has_plugin(&self, id: &str) -> bool {
        self.plugins.get(id).is_some_and(|it| it.healthy)
    }
}

impl Session<'_> {
    /// Leaves out those that are down, since a client that was set up afresh leaves its name to one.
    pub(super) async fn clients(&self) -> Result<Vec<Client>> {
        let mut clients = Vec::new();
        for listed in self.api.list::<Client>(Call::get("list the clients", &["nodes"])).await? {
            if listed.status != "down" {
                clients.extend(self.client(&listed.id).await?);
            }
        }
        Ok(clients)
    }

    async fn client(&self, id: &str) -> Result<Option<Client>> {
        self.api.find(Call::get("read a client", &["node", id])).await
    }

    pub(super) async fn close_client(&self, id: &str) -> Result<()> {
        self.set_eligibility(id, "ineligible").await
    }

    /// A client that has been told to drain meanwhile stays as it is.
    pub(super) async fn open_client(&self, id: &str) -> Result<()> {
        match self.client(id).await? {
            Some(client) if !client.drain => self.set_eligibility(id, "eligible").await,
            _ => Ok(()),
        }
    }

    async fn set_eligibility(&self, id: &str, to: &str) -> Result<()> {
        let body = json!({"NodeID": id, "Eligibility": to});
        self.api.run(Call::put(format!("make the client {id} {to}"), &["node", id, "eligibility"], body)).await
    }
}
