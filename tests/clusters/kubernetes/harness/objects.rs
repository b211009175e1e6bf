//! The claims and pods that scenarios make.

use serde_json::{Value, json};

/// Read-write on one node, and large enough for any filesystem.
pub struct Claim(pub Value);

impl Claim {
    pub fn new(name: &str, class: &str) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {
                "storageClassName": class,
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "320Mi"}},
            },
        }))
    }

    /// Sets a field of the spec.
    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    pub fn sized(self, size: &str) -> Self {
        self.with("resources", json!({"requests": {"storage": size}}))
    }
}

/// Idles, with a claim at `/data`.
pub struct Pod(pub Value);

impl Pod {
    pub fn new(name: &str, claim: &str) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "automountServiceAccountToken": false,
                "dnsPolicy": "Default",
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "main",
                    "image": "lab.test/workload:1",
                    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                }],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
            },
        }))
    }

    /// Sets a field of the spec.
    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    /// Sets a field of the container.
    pub fn with_container(mut self, field: &str, value: Value) -> Self {
        self.0["spec"]["containers"][0][field] = value;
        self
    }

    /// By way of the scheduler, which is what has a waiting claim provisioned.
    pub fn on(self, node: &str) -> Self {
        self.with("nodeSelector", json!({"kubernetes.io/hostname": node}))
    }

    /// As a user that owns nothing, and with no `fsGroup`.
    pub fn without_root(self) -> Self {
        self.with("securityContext", json!({"runAsUser": 1000, "runAsGroup": 1000}))
    }

    /// Runs a script in place of idling. The pod ends with the script, and is not restarted.
    pub fn running(self, script: &str) -> Self {
        self.with("restartPolicy", json!("Never")).with_container("command", json!(["sh", "-ec", script]))
    }

    /// Takes the claim as the device `/dev/data` instead.
    pub fn raw(self) -> Self {
        self.with_container("volumeMounts", json!([]))
            .with_container("volumeDevices", json!([{"name": "data", "devicePath": "/dev/data"}]))
    }
}
