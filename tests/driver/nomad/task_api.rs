//! A stand-in for the list of volumes in Nomad's Task API.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::{Value, json};

use crate::harness::*;

const TOKEN: &str = "a.workload.identity";

#[derive(Default)]
pub struct Servers {
    pub volumes: Vec<Value>,
    pub failure: Option<StatusCode>,
    index: u64,
}

#[derive(Clone, Default)]
pub struct TaskApi(Arc<Mutex<Servers>>);

impl TaskApi {
    /// Nomad makes the socket for every task, and the token only for one with an `identity` block.
    pub fn start(secrets: &Path, has_identity: bool) -> Result<Self> {
        if has_identity {
            fs::write(secrets.join("nomad_token"), TOKEN)?;
        }
        let (api, listener) = (Self::default(), UnixListener::bind(secrets.join("api.sock"))?);
        listener.set_nonblocking(true)?;
        let routes = axum::Router::new().route("/v1/volumes", axum::routing::get(list));
        // The plugin's policy allows no more.
        let routes = routes.fallback(async || StatusCode::FORBIDDEN).with_state(api.clone());
        block_on(async {
            tokio::spawn(axum::serve(tokio::net::UnixListener::from_std(listener)?, routes).into_future());
            Ok(api)
        })
    }

    pub fn servers(&self) -> MutexGuard<'_, Servers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn register(&self, driver: &str, namespace: &str, name: &str, volume: &Volume) {
        let mut servers = self.servers();
        servers.index += 1;
        let stub = json!({
            "ID": "data", "Namespace": namespace, "Name": name, "ExternalID": volume.id, "PluginID": driver,
            "Provider": driver, "CurrentReaders": 0, "CurrentWriters": 0, "CreateIndex": servers.index,
        });
        servers.volumes.push(stub);
        servers.volumes.sort_by_key(|one| one["Namespace"].to_string());
    }

    pub fn deregister(&self, namespace: &str) {
        self.servers().volumes.retain(|one| one["Namespace"] != namespace);
    }
}

async fn list(State(api): State<TaskApi>, uri: Uri, headers: HeaderMap) -> Result<String, StatusCode> {
    let has = |pair: &str| uri.query().is_some_and(|query| query.split('&').any(|given| given == pair));
    if headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let servers = api.servers();
    let shown = servers.volumes.iter().filter(|one| has("namespace=*") || one["Namespace"] == "default");
    servers.failure.map_or_else(|| Ok(json!(shown.filter(|_| has("type=csi")).collect::<Vec<_>>()).to_string()), Err)
}
