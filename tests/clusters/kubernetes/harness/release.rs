//! The one installation of stowage, in the namespace `stowage`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Context, LAB, Result, Value, ensure, eventually, json, kubectl, list, patiently, text};

pub const LOCAL_POOL: &str = "/var/lib/stowage";
pub const SHARED_POOL: &str = "/srv/stowage";

/// The values of the release, while it is known to be ready with them.
fn installed() -> MutexGuard<'static, Option<Value>> {
    static INSTALLED: Mutex<Option<Value>> = Mutex::new(None);
    INSTALLED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Both backends, and the local classes `directory` and `xfs` beside the chart's own.
pub fn usual_values() -> Value {
    json!({
        "local": {"storageClasses": {
            "directory": {"parameters": {"type": "directory"}},
            "xfs": {"parameters": {"csi.storage.k8s.io/fstype": "xfs"}},
        }},
        "shared": {"enabled": true, "pool": SHARED_POOL, "createPool": true},
    })
}

/// Installs or upgrades, unless the release has these values already, and waits until all its pods are ready.
pub fn install(values: Value) -> Result<()> {
    let mut installed = installed();
    if installed.take().as_ref() != Some(&values) {
        helm_upgrade(&values)?;
        await_ready()?;
    }
    *installed = Some(values);
    Ok(())
}

/// Has one controller, keeps it off the emulated node, and gives its plugin the time that it needs.
pub fn install_beside_emulated(mut values: Value) -> Result<()> {
    values["controller"] = json!({"replicas": 1, "nodeSelector": {"kubernetes.io/hostname": "stock"}});
    submit(&values)?;
    patiently(await_ready)
}

/// Upgrades even to the same values, and does not wait.
pub fn submit(values: &Value) -> Result<()> {
    installed().take();
    helm_upgrade(values)
}

fn helm_upgrade(values: &Value) -> Result<()> {
    let line = "run helm upgrade --install stowage deploy/helm/stowage --namespace stowage --create-namespace \
                --reset-values --values -";
    LAB.feed(&line.split_whitespace().collect::<Vec<_>>(), &values.to_string()).map(drop)
}

pub fn uninstall() -> Result<()> {
    installed().take();
    LAB.call(&["run", "helm", "uninstall", "stowage", "--namespace", "stowage", "--ignore-not-found"])?;
    await_no_pods()
}

pub fn await_no_pods() -> Result<()> {
    eventually(|| {
        let pods = kubectl("get pods --namespace stowage --output name")?;
        ensure!(pods.is_empty(), "left over: {pods}");
        Ok(())
    })
}

pub fn await_ready() -> Result<()> {
    kubectl("rollout status daemonset,deployment --namespace stowage --timeout 3m").map(drop)
}

/// The `local` backend's pod on a node.
pub fn plugin_on(node: &str) -> Result<Value> {
    let selectors = format!("--selector app.kubernetes.io/component=local-node --field-selector spec.nodeName={node}");
    list(&format!("pods --namespace stowage {selectors}"))?.pop().with_context(|| format!("{node} has no plugin pod"))
}

pub fn await_plugin_on(node: &str) -> Result<Value> {
    eventually(|| {
        let pod = plugin_on(node)?;
        ensure!(pod["status"]["containerStatuses"][0]["ready"] == true, "not ready: {}", pod["status"]);
        Ok(pod)
    })
}

pub fn restart_plugin_on(node: &str) -> Result<()> {
    kubectl(&format!("delete pod --namespace stowage {}", text(&plugin_on(node)?, "/metadata/name")))?;
    await_plugin_on(node).map(drop)
}
