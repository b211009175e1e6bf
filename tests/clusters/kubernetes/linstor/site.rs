//! Three nodes with `tests/standins/linstor` as their LINSTOR, and a release that says only how to reach it.

use super::super::harness::*;

pub const DRIVER: &str = "linstor.csi.linbit.com";
pub const CLASS: &str = "replicated";
/// The longest that DRBD's defaults let a silent peer go unnoticed: `ping-int` and then `ping-timeout`.
pub const DRBD_SECONDS: f64 = 10.5;
/// LINSTOR's controller pings each satellite every second, and gives up on one that is five seconds behind.
const SATELLITE_SECONDS: f64 = 6.0;
const CONTROLLERS: &str = "--namespace stowage --selector app.kubernetes.io/component=controller";

pub struct Site;

impl Site {
    pub fn install() -> Result<Self> {
        release::uninstall()?;
        let url = LAB.call(&["linstor", "start"])?;
        Self.with_release(json!({"enabled": true, "controllers": [url]}))
    }

    /// LINSTOR asks for a client certificate and a token, which one Secret holds.
    pub fn install_guarded() -> Result<Self> {
        release::uninstall()?;
        let (url, site) = (LAB.call(&["linstor", "start-guarded"])?, Self);
        let make_secret = "kubectl create namespace stowage --dry-run=client --output yaml | kubectl apply --filename -
                           kubectl create secret generic keys --namespace stowage --from-file $LAB/linstor-keys";
        LAB.call(&["run", "sh", "-ec", make_secret])?;
        site.with_release(json!({
            "enabled": true, "controllers": [url], "caSecret": "keys", "clientSecret": "keys", "tokenSecret": "keys",
        }))
    }

    /// The volumes' devices are in the emulated node's kernel, so no other node gets a plugin.
    pub fn install_on(emulated: &Guest) -> Result<Self> {
        let (url, site) = (LAB.call(&["linstor", "start-on", &emulated.0])?, Self);
        release::install_beside_emulated(json!({
            "local": {"enabled": false},
            "linstor": {"enabled": true, "controllers": [url], "nodeSelector": {"kubernetes.io/hostname": emulated.0}},
            // Its questions would keep the emulated stand-in too busy for any other.
            "failover": {"enabled": false},
        }))?;
        site.with_class()
    }

    fn with_release(self, values: Value) -> Result<Self> {
        release::install(json!({"linstor": values}))?;
        self.with_class()
    }

    fn with_class(self) -> Result<Self> {
        let class = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": CLASS},
            "provisioner": DRIVER,
            "parameters": {"autoPlace": "3", "storagePool": "pool_k8s"},
        });
        LAB.feed(&["run", "kubectl", "apply", "--filename", "-"], &class.to_string())?;
        self.notice_losses_after(DRBD_SECONDS)?;
        Ok(self)
    }

    pub fn notice_losses_after(&self, drbd_seconds: f64) -> Result<()> {
        let delays = json!({"drbd_seconds": drbd_seconds, "satellite_seconds": SATELLITE_SECONDS});
        LAB.call(&["linstor", "ask", "settings", &delays.to_string()]).map(drop)
    }

    /// What the stand-in knows of each resource, by name.
    pub fn resources(&self) -> Result<Value> {
        Ok(LAB.call(&["linstor", "ask", "state"])?.parse::<Value>()?["resources"].take())
    }

    /// The node of the controller that holds the Lease.
    pub fn leader(&self) -> Result<String> {
        eventually(|| Ok(text(&leading_pod()?, "/spec/nodeName").to_owned()))
    }

    /// Leaves it to the chart where the standby goes.
    pub fn lead_from(&self, node: &str) -> Result<()> {
        scheduling_only_on(node, || {
            kubectl(&format!("delete pods {CONTROLLERS}"))?;
            release::await_ready()
        })?;
        let leader = eventually(leading_pod)?;
        let standby = format!("--field-selector metadata.name!={}", text(&leader, "/metadata/name"));
        kubectl(&format!("delete pods {CONTROLLERS} {standby}"))?;
        release::await_ready()
    }

    /// Waits until the node takes pods again: ready, with no taint, and with its plugins running.
    pub fn await_in_service(&self, node: &str) -> Result<()> {
        eventually(|| {
            let taints = taints_of(node)?;
            ensure!(taints.is_empty(), "{node} has the taints {taints}");
            let drivers = kubectl(&format!("get csinode {node} --output jsonpath={{.spec.drivers[*].name}}"))?;
            ensure!(drivers.contains(DRIVER), "{node} has only the drivers {drivers}");
            Ok(())
        })?;
        release::await_ready()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let steps = [
            kubectl(
                "logs --namespace stowage --selector app.kubernetes.io/name=stowage --all-containers --prefix --tail 40",
            ),
            kubectl("events --namespace default"),
            release::uninstall().map(|()| String::new()),
            kubectl(&format!("delete storageclass {CLASS}")),
            kubectl("delete secret keys --namespace stowage --ignore-not-found"),
            LAB.call(&["linstor", "stop"]),
        ];
        for step in steps {
            println!("{}", step.unwrap_or_else(|error| error.to_string()));
        }
    }
}

fn leading_pod() -> Result<Value> {
    let lease = DRIVER.replace('.', "-");
    let holder = kubectl(&format!("get lease {lease} --namespace stowage --output jsonpath={{.spec.holderIdentity}}"))?;
    let found =
        list(&format!("pods {CONTROLLERS}"))?.into_iter().find(|pod| holder.contains(text(pod, "/metadata/name")));
    found.with_context(|| format!("no pod is the leader {holder:?}"))
}

pub fn taints_of(node: &str) -> Result<String> {
    kubectl(&format!("get node {node} --output jsonpath={{.spec.taints[*].key}}"))
}

/// Puts the pods that `start` makes on one node, with nothing in their spec to hold them there.
pub fn scheduling_only_on<T>(node: &str, start: impl FnOnce() -> Result<T>) -> Result<T> {
    let others = format!("--selector kubernetes.io/hostname!={node}");
    kubectl(&format!("cordon {others}"))?;
    let outcome = start();
    kubectl(&format!("uncordon {others}"))?;
    outcome
}
