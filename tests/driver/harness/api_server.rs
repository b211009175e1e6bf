//! A real `etcd` and `kube-apiserver` on the sandbox's loopback, driven through `kubectl`.
//!
//! Starting one is slow, so a test should tell a whole story. Objects are named as `kubectl` names them, such as
//! `pvc/data`, and are in the namespace `default`; [`ApiServer::kubectl`] reaches the others.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::driver::LOG_FILE;
use super::{Process, Sandbox, cmd, run, wait_until};

const ADMIN_TOKEN: &str = "admin";
const START_TIME_LIMIT: Duration = Duration::from_secs(240);
/// Each look starts a `kubectl`, which would starve what it waits for if it ran back to back.
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct ApiServer {
    home: PathBuf,
    url: String,
    etcd_url: String,
    processes: Vec<Process>,
}

impl ApiServer {
    /// Starts the server, with RBAC enforced and no controller, and waits until it is ready.
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        let address = sandbox.free_address();
        let home = sandbox.folder("kubernetes")?;
        // In memory, etcd never waits for a disk that other tests keep busy.
        cmd!("mount", "-t", "tmpfs", "tmpfs", sandbox.folder("kubernetes/etcd")?)?;
        fs::write(home.join("tokens.csv"), format!("{ADMIN_TOKEN},admin,admin,system:masters\n"))?;
        let etcd = format!("http://{}", sandbox.free_address());
        let mut server =
            Self { home, url: format!("https://{address}"), etcd_url: etcd.clone(), processes: Vec::new() };
        server.write_kubeconfig("admin", ADMIN_TOKEN)?;

        server.spawn(
            "etcd",
            &[
                "--data-dir=etcd/data",
                &format!("--listen-client-urls={etcd}"),
                &format!("--advertise-client-urls={etcd}"),
                &format!("--listen-peer-urls=http://{}", sandbox.free_address()),
            ],
        )?;
        server.spawn(
            "kube-apiserver",
            &[
                &format!("--etcd-servers={etcd}"),
                &format!("--secure-port={}", address.port()),
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--cert-dir=.",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                "--allow-privileged",
                // The server makes this key for its certificate before it reads it for tokens.
                "--service-account-key-file=apiserver.key",
                "--service-account-signing-key-file=apiserver.key",
                "--service-account-issuer=https://kubernetes.default.svc",
                // Each of these leaves work for a controller that does not run here.
                "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition",
                "--enable-priority-and-fairness=false",
            ],
        )?;
        server.wait_until_ready().inspect_err(|_| server.show_logs())?;
        Ok(server)
    }

    /// Runs the named parts of `kube-controller-manager`, such as `persistentvolume-binder`.
    pub fn start_controllers(&mut self, names: &[&str]) -> Result<()> {
        let controllers = format!("--controllers={}", names.join(","));
        let flags = ["--leader-elect=false", "--secure-port=0", "--pvclaimbinder-sync-period=1s", &controllers];
        self.start_client("kube-controller-manager", &flags)
    }

    /// Runs a program that takes `--kubeconfig`, as the administrator, for as long as the server lives.
    pub fn start_client(&mut self, program: &str, flags: &[&str]) -> Result<()> {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig().display());
        self.spawn(program, &[&[kubeconfig.as_str()], flags].concat())
    }

    pub fn etcd_url(&self) -> &str {
        &self.etcd_url
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.home.join("admin.kubeconfig")
    }

    /// A kubeconfig with no more rights than an existing service account has.
    pub fn kubeconfig_of(&self, namespace: &str, service_account: &str) -> Result<PathBuf> {
        let token = self.kubectl(&["create", "token", service_account, "--namespace", namespace])?;
        self.write_kubeconfig(&format!("{namespace}.{service_account}"), &token)
    }

    /// Runs `kubectl` as the administrator and returns its output.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        run(Command::new("kubectl").env("KUBECONFIG", self.kubeconfig()).env("HOME", &self.home).args(arguments))
    }

    /// Creates or updates objects, given as YAML text or as a JSON value.
    pub fn apply(&self, manifest: impl Display) -> Result<()> {
        let mut file = NamedTempFile::new_in(&self.home)?;
        write!(file, "{manifest}")?;
        self.apply_path(file.path())
    }

    /// Applies a file, or each file in a folder.
    pub fn apply_path(&self, path: &Path) -> Result<()> {
        let path = path.to_string_lossy();
        self.kubectl(&["apply", "--server-side", "--force-conflicts", "--filename", &path]).map(drop)
    }

    pub fn find(&self, object: &str) -> Result<Option<Value>> {
        let found = self.kubectl(&["get", object, "--ignore-not-found", "--output=json"])?;
        Ok(if found.is_empty() { None } else { Some(serde_json::from_str(&found)?) })
    }

    pub fn get(&self, object: &str) -> Result<Value> {
        self.find(object)?.with_context(|| format!("{object} does not exist"))
    }

    /// Every object of a kind, in all namespaces.
    pub fn list(&self, kind: &str) -> Result<Vec<Value>> {
        let mut list: Value = self.kubectl(&["get", kind, "--all-namespaces", "--output=json"])?.parse()?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Sends a JSON merge patch.
    pub fn patch(&self, object: &str, patch: Value) -> Result<()> {
        self.kubectl(&["patch", object, "--type=merge", "--patch", &patch.to_string()]).map(drop)
    }

    /// Merges `status` into the object's status.
    pub fn patch_status(&self, object: &str, status: Value) -> Result<()> {
        let patch = json!({ "status": status }).to_string();
        self.kubectl(&["patch", object, "--subresource=status", "--type=merge", "--patch", &patch]).map(drop)
    }

    /// Asks for deletion, and does not wait for finalizers.
    pub fn delete(&self, object: &str) -> Result<()> {
        self.kubectl(&["delete", object, "--wait=false"]).map(drop)
    }

    /// Waits until the object exists and `condition` holds, and returns it. `what` is such as "is bound".
    pub fn wait_for(&self, object: &str, what: &str, condition: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut last = Value::Null;
        let waited = look_until(&format!("{object} {what}"), || {
            last = self.find(object)?.unwrap_or_default();
            Ok(!last.is_null() && condition(&last))
        });
        waited.with_context(|| format!("last saw {last:#}"))?;
        Ok(last)
    }

    pub fn wait_until_gone(&self, object: &str) -> Result<()> {
        look_until(&format!("{object} is gone"), || Ok(self.find(object)?.is_none()))
            .with_context(|| format!("last saw {:?}", self.find(object)))
    }

    /// Waits for an Event with this reason about the object called `name`, and returns its message.
    pub fn wait_for_event(&self, name: &str, reason: &str) -> Result<String> {
        let mut found = None;
        look_until(&format!("{name} has the event {reason}"), || {
            let wanted = |event: &Value| event["involvedObject"]["name"] == name && event["reason"] == reason;
            found = self.list("events")?.into_iter().rfind(wanted);
            Ok(found.is_some())
        })?;
        Ok(found.unwrap_or_default()["message"].as_str().unwrap_or_default().to_owned())
    }

    fn write_kubeconfig(&self, user: &str, token: &str) -> Result<PathBuf> {
        let cluster = json!({ "server": self.url, "certificate-authority": self.home.join("apiserver.crt") });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": user, "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": user, "namespace": "default" } }],
            "current-context": "test",
        });
        let path = self.home.join(format!("{user}.kubeconfig"));
        fs::write(&path, config.to_string())?;
        Ok(path)
    }

    fn spawn(&mut self, program: &str, flags: &[&str]) -> Result<()> {
        let log = File::create(self.home.join(format!("{program}.log")))?;
        let mut command = Command::new(program);
        command.args(flags).current_dir(&self.home).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.processes.push(Process::spawn(&mut command)?);
        Ok(())
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            let ready = self.kubectl(&["get", "--raw=/readyz"]);
            let Err(error) = ready.and_then(|_| self.kubectl(&["get", "--raw=/api/v1/namespaces/default"])) else {
                return Ok(());
            };
            for process in &mut self.processes {
                if let Some(status) = process.exit_status()? {
                    bail!("etcd or kube-apiserver ended with {status}");
                }
            }
            ensure!(start.elapsed() < START_TIME_LIMIT, "the API server never became ready: {error:#}");
            sleep(2 * PAUSE_BETWEEN_LOOKS);
        }
    }

    /// Puts the servers' logs where the sandbox shows them after a failure.
    fn show_logs(&self) {
        let read = |name| fs::read_to_string(self.home.join(name)).unwrap_or_default();
        let _ = fs::write(self.home.join(LOG_FILE), read("etcd.log") + &read("kube-apiserver.log"));
    }
}

fn look_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_until(what, || {
        let holds = condition()?;
        if !holds {
            sleep(PAUSE_BETWEEN_LOOKS);
        }
        Ok(holds)
    })
}
