//! Gives each scenario a namespace in the one cluster, and checks that deleting its volumes leaves nothing.

mod job;
pub mod plugins;
mod scene;

use std::sync::{PoisonError, RwLock};

pub use anyhow::{Context, Result, ensure};
pub use job::{Allocation, Job};
pub use scene::{Scene, Volume, on_client};
pub use serde_json::Value;

use crate::lab::Lab;
pub use crate::lab::{await_text, eventually, unique};

pub const LAB: Lab = Lab("nomad");
pub const CLIENTS: [&str; 3] = ["one", "two", "three"];

static CLUSTER: RwLock<()> = RwLock::new(());

/// Runs beside other scenarios, with both plugins installed.
pub fn alongside(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    let _turn = CLUSTER.read().unwrap_or_else(PoisonError::into_inner);
    plugins::install()?;
    Scene::play(scenario)
}

/// Has the cluster to itself, with both plugins installed.
pub fn alone(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    let _turn = CLUSTER.write().unwrap_or_else(PoisonError::into_inner);
    plugins::install()?;
    Scene::play(scenario).inspect_err(|_| plugins::doubt())
}

/// Runs commands with a management token, in the namespace `default`.
pub fn shell(script: &str) -> Result<String> {
    feed(script, "")
}

pub fn feed(script: &str, input: &str) -> Result<String> {
    LAB.feed(&["run", "bash", "-eo", "pipefail", "-c", script], input)
}

pub fn api<T: serde::de::DeserializeOwned>(path: &str) -> Result<T> {
    Ok(serde_json::from_str(&shell(&format!("nomad operator api -X GET '/v1/{path}'"))?)?)
}

pub fn client_id(name: &str) -> Result<String> {
    let clients: Vec<Value> = api("nodes")?;
    let client = clients.iter().find(|client| client["Name"] == name);
    Ok(client.and_then(|client| client["ID"].as_str()).with_context(|| format!("no client is named {name}"))?.into())
}

/// Runs `scenario` once the client has only its plugins left.
pub fn while_drained(client: &str, scenario: impl FnOnce() -> Result<()>) -> Result<()> {
    let id = client_id(client)?;
    let outcome =
        shell(&format!("timeout 3m nomad node drain -enable -ignore-system -yes {id}")).and_then(|_| scenario());
    shell(&format!("nomad node drain -disable -yes {id}"))?;
    outcome
}

/// Runs `scenario` with a fourth client, which it may destroy, and then takes that out of the cluster.
pub fn with_new_client(docker_settings: &[&str], scenario: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let name = unique("new");
    LAB.call(&[&["join", &name], docker_settings].concat())?;
    let outcome = scenario(&name);
    if LAB.shell(&name, "true").is_ok() {
        LAB.call(&["destroy", &name])?;
    }
    if let Ok(id) = client_id(&name) {
        shell(&format!("nomad operator api -X POST /v1/node/{id}/purge"))?;
    }
    outcome.and_then(|()| plugins::await_healthy(CLIENTS.len()))
}
