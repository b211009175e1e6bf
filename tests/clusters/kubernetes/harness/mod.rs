//! Gives each scenario a namespace in the one cluster, and checks that deleting its claims leaves nothing.

mod guest;
mod objects;
pub mod release;
mod scene;
mod volume;

use std::sync::{PoisonError, RwLock};

pub use anyhow::{Context, Result, ensure};
pub use guest::Guest;
pub use objects::{Claim, Pod};
pub use scene::Scene;
pub use serde_json::{Value, json};
pub use volume::Volume;

use crate::lab::Lab;
pub use crate::lab::{await_text, eventually, patiently, unique};

pub const LAB: Lab = Lab("kubernetes");
pub const NODES: [&str; 3] = ["stock", "k0s", "microk8s"];

static CLUSTER: RwLock<()> = RwLock::new(());

/// Runs beside other scenarios, on the chart with [`release::usual_values`].
pub fn alongside(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    let _turn = CLUSTER.read().unwrap_or_else(PoisonError::into_inner);
    Scene::play(|scene| release::install(release::usual_values()).and_then(|()| scenario(scene)))
}

/// Has the cluster to itself, and installs what it needs.
pub fn alone(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    let _turn = CLUSTER.write().unwrap_or_else(PoisonError::into_inner);
    Scene::play(scenario)
}

/// Runs kubectl with arguments that have no spaces in them.
pub fn kubectl(line: &str) -> Result<String> {
    LAB.call(&["run", "kubectl"].into_iter().chain(line.split_whitespace()).collect::<Vec<_>>())
}

/// The objects that `kubectl get` lists.
pub fn list(line: &str) -> Result<Vec<Value>> {
    let mut list: Value = serde_json::from_str(&kubectl(&format!("get {line} --output json"))?)?;
    Ok(serde_json::from_value(list["items"].take())?)
}

/// The string at a JSON pointer, or an empty one.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
