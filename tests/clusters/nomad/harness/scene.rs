//! One scenario's namespace, and the volumes in it.

use std::cell::RefCell;

use super::plugins::{LOCAL_POOL, SHARED_POOL};
use super::{CLIENTS, Context, LAB, Result, Value, api, ensure, eventually, feed, shell, unique};

#[derive(Clone)]
pub struct Volume {
    pub namespace: String,
    pub id: String,
    name: String,
    pub access_mode: &'static str,
    pub attachment_mode: &'static str,
    plugin: &'static str,
    kind: &'static str,
    parameter: &'static str,
    settings: String,
}

/// The `topology_request` for one client.
pub fn on_client(client: &str) -> String {
    format!(r#"topology_request {{ required {{ topology {{ segments = {{ "stowage.csi/node" = "{client}" }} }} }} }}"#)
}

impl Volume {
    pub fn shared(self, access_mode: &'static str) -> Self {
        Self { plugin: "shared.stowage.csi", access_mode, ..self }
    }

    pub fn in_hcloud(self) -> Self {
        Self { plugin: "csi.hetzner.cloud", ..self }
    }

    pub fn in_linstor(self) -> Self {
        Self { plugin: "linstor.csi.linbit.com", parameter: r#"storagePool = "pool_k8s""#, ..self }
    }

    /// `directory`, the filesystem of an image, or `default` to name neither a type nor a filesystem.
    pub fn of_kind(self, kind: &'static str) -> Self {
        Self { kind, ..self }
    }

    pub fn raw(self) -> Self {
        Self { attachment_mode: "block-device", ..self }
    }

    /// The same specification, with the same name, in another namespace.
    pub fn copied_to(&self, scene: &Scene) -> Self {
        Self { namespace: scene.namespace.clone(), ..self.clone() }
    }

    pub fn with_parameter(self, parameter: &'static str) -> Self {
        Self { parameter, ..self }
    }

    /// Adds a line to the specification.
    pub fn with(self, setting: &str) -> Self {
        Self { settings: format!("{}\n{setting}", self.settings), ..self }
    }

    pub fn create(self) -> Result<Self> {
        self.submit("create")
    }

    pub fn submit(self, verb: &str) -> Result<Self> {
        let Self { namespace, id, name, access_mode, attachment_mode, plugin, kind, parameter, settings } = &self;
        let (kind, filesystem) = match *kind {
            "default" => ("", ""),
            "directory" => (r#"type = "directory""#, ""),
            filesystem => (r#"type = "image""#, filesystem),
        };
        let kind = if plugin.ends_with(".stowage.csi") { kind } else { "" };
        let specification = format!(
            r#"type      = "csi"
               plugin_id = "{plugin}"
               namespace = "{namespace}"
               id        = "{id}"
               name      = "{name}"
               capability {{
                 access_mode     = "{access_mode}"
                 attachment_mode = "{attachment_mode}"
               }}
               parameters {{
                 {kind}
                 {parameter}
                 uid  = "1000"
                 gid  = "2000"
                 mode = "0750"
               }}
               mount_options {{
                 fs_type     = "{filesystem}"
                 mount_flags = ["discard", "defaults", "noatime"]
               }}
               {settings}"#
        );
        feed(&format!("nomad volume {verb} -"), &specification)?;
        Ok(self)
    }

    pub fn status(&self) -> Result<Value> {
        let id = self.id.replace('[', "%5B").replace(']', "%5D");
        api(&format!("volume/csi/{id}?namespace={}", self.namespace))
    }

    pub fn external_id(&self) -> Result<String> {
        Ok(self.status()?["ExternalID"].as_str().context("no external id")?.to_owned())
    }

    /// Whether a loop device shows its image.
    pub fn is_attached(&self) -> Result<bool> {
        Ok(LAB.call(&["loops"])?.contains(key_of(&self.external_id()?)))
    }

    /// The clients whose own pool has the volume's folder.
    pub fn holders(&self) -> Result<Vec<&'static str>> {
        let key = key_of(&self.external_id()?).to_owned();
        let listings =
            CLIENTS.into_iter().map(|client| Ok((client, LAB.shell(client, &format!("ls {LOCAL_POOL}/volumes"))?)));
        let listings = listings.collect::<Result<Vec<_>>>()?;
        Ok(listings.into_iter().filter(|(_, names)| names.contains(&key)).map(|(client, _)| client).collect())
    }
}

fn key_of(external_id: &str) -> &str {
    external_id.split('@').next().unwrap_or(external_id)
}

pub struct Scene {
    namespace: String,
    /// Of the volumes that were deleted.
    keys: RefCell<Vec<String>>,
}

impl Scene {
    pub fn play(scenario: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let scene = Self { namespace: unique("test"), keys: RefCell::default() };
        shell(&format!("nomad namespace apply {}", scene.namespace))?;
        let outcome = scenario(&scene).inspect_err(|_| scene.show_allocations());
        outcome.and(scene.clear()).and_then(|()| eventually(|| scene.expect_nothing_left()))
    }

    /// A local directory for user 1000 and group 2000, with the mount flags that people put on every volume.
    pub fn volume(&self, id: &str) -> Volume {
        let (namespace, access_mode) = (self.namespace.clone(), "single-node-writer");
        Volume {
            name: format!("{namespace}-{id}"),
            namespace,
            id: id.into(),
            access_mode,
            attachment_mode: "file-system",
            plugin: "local.stowage.csi",
            kind: "directory",
            parameter: "",
            settings: String::new(),
        }
    }

    pub fn shell(&self, script: &str) -> Result<String> {
        shell(&format!("export NOMAD_NAMESPACE={}\n{script}", self.namespace))
    }

    /// Waits for Nomad to let go of the volume first.
    pub fn delete(&self, volume: &Volume) -> Result<()> {
        self.keys.borrow_mut().push(key_of(&volume.external_id()?).to_owned());
        eventually(|| self.shell(&format!("nomad volume delete '{}'", volume.id))).map(drop)
    }

    fn ids(&self, path: &str) -> Result<Vec<String>> {
        let list: Option<Vec<Value>> = api(&format!("{path}namespace={}", self.namespace))?;
        Ok(list.iter().flatten().filter_map(|item| item["ID"].as_str()).map(str::to_owned).collect())
    }

    fn clear(&self) -> Result<()> {
        for job in self.ids("jobs?")? {
            self.shell(&format!("nomad job stop -detach {job}"))?;
        }
        self.ids("volumes?type=csi&")?.iter().try_for_each(|id| self.delete(&self.volume(id)))
    }

    fn expect_nothing_left(&self) -> Result<()> {
        let mut traces = LAB.call(&["loops"])?;
        for client in CLIENTS {
            traces +=
                &LAB.shell(client, &format!("cat /proc/1/mountinfo; ls {LOCAL_POOL}/volumes {SHARED_POOL}/volumes"))?;
        }
        let keys = self.keys.borrow();
        let is_ours = |line: &&str| line.contains(&self.namespace) || keys.iter().any(|key| line.contains(key));
        let left: Vec<_> = traces.lines().filter(is_ours).collect();
        ensure!(left.is_empty(), "left over: {left:#?}");
        Ok(())
    }

    fn show_allocations(&self) {
        for id in self.ids("allocations?").unwrap_or_default() {
            println!("{}", self.shell(&format!("nomad alloc status {id}")).unwrap_or_else(|error| error.to_string()));
        }
    }
}
