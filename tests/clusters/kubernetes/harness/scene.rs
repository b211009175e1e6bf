//! One scenario's namespace.

use super::{Claim, Context, LAB, Pod, Result, Value, Volume, ensure, json, kubectl, list, text, unique};

pub struct Scene {
    pub namespace: String,
}

impl Scene {
    pub(super) fn play(scenario: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let scene = Self { namespace: unique("scene") };
        kubectl(&format!("create namespace {}", scene.namespace))
            .context("is the lab up? `scripts/test --clusters` starts it")?;
        scenario(&scene)?;
        scene.clear()
    }

    pub fn kubectl(&self, line: &str) -> Result<String> {
        kubectl(&format!("--namespace {} {line}", self.namespace))
    }

    pub fn field(&self, object: &str, path: &str) -> Result<String> {
        self.kubectl(&format!("get {object} --output jsonpath={{{path}}}"))
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        // A pod is refused until its namespace has been given a service account.
        self.kubectl("wait --for create serviceaccount/default")?;
        let apply = ["run", "kubectl", "apply", "--namespace", &self.namespace, "--filename", "-"];
        LAB.feed(&apply, &object.to_string()).map(drop)
    }

    pub fn claim(&self, claim: Claim) -> Result<()> {
        self.apply(&claim.0)
    }

    /// Returns once the pod runs.
    pub fn start(&self, pod: Pod) -> Result<()> {
        self.apply(&pod.0)?;
        self.await_pod(text(&pod.0, "/metadata/name"))
    }

    /// Starts a pod with a new claim of the same name.
    pub fn start_with_claim(&self, name: &str, class: &str, node: &str) -> Result<()> {
        self.claim(Claim::new(name, class))?;
        self.start(Pod::new(name, name).on(node))
    }

    pub fn await_pod(&self, pod: &str) -> Result<()> {
        self.kubectl(&format!("wait --for create pod/{pod} --timeout 3m"))?;
        self.kubectl(&format!("wait --for condition=Ready pod/{pod} --timeout 3m")).map(drop)
    }

    pub fn shell(&self, pod: &str, script: &str) -> Result<String> {
        LAB.call(&["run", "kubectl", "exec", "--namespace", &self.namespace, pod, "--", "sh", "-ec", script])
    }

    /// Writes something new to `/data/note`, and returns it.
    pub fn write_note(&self, pod: &str) -> Result<String> {
        let note = unique(pod);
        self.shell(pod, &format!("echo {note} >/data/note; sync /data/note"))?;
        Ok(note)
    }

    pub fn expect_note(&self, pod: &str, note: &str) -> Result<()> {
        let found = self.shell(pod, "cat /data/note")?;
        ensure!(found == note, "{pod} reads {found:?}, not {note:?}");
        Ok(())
    }

    pub fn data_mebibytes(&self, pod: &str) -> Result<u64> {
        Ok(self.shell(pod, "df -m /data | awk 'END { print $2 }'")?.parse()?)
    }

    pub fn request_size(&self, claim: &str, size: &str) -> Result<()> {
        let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}});
        self.kubectl(&format!("patch pvc {claim} --patch {patch}")).map(drop)
    }

    /// Returns once the claim says that it has the new size.
    pub fn expand(&self, claim: &str, size: &str) -> Result<()> {
        self.request_size(claim, size)?;
        self.await_size(claim, size)
    }

    pub fn await_size(&self, claim: &str, size: &str) -> Result<()> {
        self.kubectl(&format!("wait pvc/{claim} --for jsonpath={{.status.capacity.storage}}={size} --timeout 3m"))?;
        Ok(())
    }

    pub fn volume(&self, claim: &str) -> Result<Volume> {
        let found = self.volumes()?.into_iter().find(|volume| volume.claim == claim);
        found.with_context(|| format!("the claim {claim} has no volume"))
    }

    pub fn volumes(&self) -> Result<Vec<Volume>> {
        let is_ours = |volume: &&Value| text(volume, "/spec/claimRef/namespace") == self.namespace;
        Ok(list("persistentvolumes")?.iter().filter(is_ours).map(Volume::from).collect())
    }

    /// Deletes the workloads and claims, and waits until no trace of their volumes is left.
    pub fn clear(&self) -> Result<()> {
        let volumes = self.volumes()?;
        // First, or a ReplicaSet would outlive its Deployment for long enough to replace its pods.
        self.kubectl("delete deployments --all --cascade=foreground --timeout 3m")?;
        self.kubectl("delete statefulsets,pods,persistentvolumeclaims --all --timeout 3m")?;
        volumes.iter().try_for_each(Volume::await_gone)
    }
}

impl Drop for Scene {
    /// The test runner shows what is printed here only if the scenario has failed.
    fn drop(&mut self) {
        let reports = [
            self.kubectl("get pods,persistentvolumeclaims --output wide"),
            self.kubectl("events"),
            kubectl("get pods --namespace stowage --output wide"),
            kubectl("logs --namespace stowage --selector app.kubernetes.io/name=stowage --all-containers --prefix"),
            kubectl(&format!("delete namespace {} --wait=false", self.namespace)),
        ];
        for report in reports {
            println!("{}\n", report.unwrap_or_else(|error| error.to_string()));
        }
    }
}
