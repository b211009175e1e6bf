//! A driver of any backend as Nomad's plugin, and the calls that Nomad makes of it.

use std::fs;
use std::path::PathBuf;

use axum::http::StatusCode;

use super::task_api::TaskApi;
use crate::harness::proto::node_service_capability::{Type, rpc};
use crate::harness::proto::*;
use crate::harness::{Volume, *};
use crate::hcloud::cloud::{self, FIRST, in_cloud};
use crate::linstor::cluster::{self, in_cluster};
use crate::shared::site::{Filesystem, Site};

const USAGE: &str = "rw-file-system-single-node-writer";

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Local,
    Shared,
    Hcloud,
    Linstor,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    WithPolicy,
    WithoutPolicy,
    WithoutIdentity,
}

pub fn in_task(driver: DriverBuilder) -> DriverBuilder {
    driver.env("NOMAD_ALLOC_ID", "5f1d6c0e-7a42-4b0c-9d55-0c1b6f3e8a27")
}

pub struct Plugin {
    pub driver: Driver,
    pub api: TaskApi,
    backend: Backend,
}

pub fn with_plugin(backend: Backend, job: Job, body: impl FnOnce(&mut Plugin) -> Result<()>) -> Result<()> {
    let run = |sandbox: &Sandbox, driver| body(&mut Plugin::start(sandbox, driver, backend, job)?);
    match backend {
        Backend::Local => sandbox(|sandbox| run(sandbox, sandbox.driver())),
        Backend::Shared => sandbox(|sandbox| run(sandbox, Site::new(sandbox, Filesystem::Bind)?.node("node-a"))),
        Backend::Hcloud => in_cloud(|cloud| run(cloud.sandbox, cloud.settings(FIRST)?)),
        Backend::Linstor => in_cluster(|cluster| run(cluster.sandbox, cluster.settings("n1"))),
    }
}

impl Plugin {
    pub fn start(sandbox: &Sandbox, driver: DriverBuilder, backend: Backend, job: Job) -> Result<Self> {
        let secrets = sandbox.folder("secrets")?;
        let api = TaskApi::start(&secrets, job != Job::WithoutIdentity)?;
        api.servers().failure = (job == Job::WithoutPolicy).then_some(StatusCode::FORBIDDEN);
        Ok(Self { driver: ready(in_task(driver).env("NOMAD_SECRETS_DIR", secrets))?, api, backend })
    }

    pub fn request(&self, name: &str) -> NewVolume {
        match self.backend {
            Backend::Local | Backend::Shared => NewVolume::new(name, Kind::Directory),
            Backend::Hcloud => cloud::wish(name, Kind::Ext4),
            Backend::Linstor => cluster::wish(name, Kind::Ext4),
        }
    }

    pub fn create(&self, namespace: &str, name: &str) -> Reply<Volume> {
        let volume = self.driver.create_with(self.request(name))?;
        self.register(namespace, name, &volume).map(|()| volume)
    }

    pub fn register(&self, namespace: &str, name: &str, volume: &Volume) -> Reply<()> {
        self.api.register(&self.driver.call(GetPluginInfoRequest {})?.name, namespace, name, volume);
        Ok(())
    }

    pub fn target(&self, namespace: &str) -> PathBuf {
        self.driver.kubelet().join(format!("per-alloc/allocation-in-{namespace}/data/{USAGE}"))
    }

    /// Empty if the plugin asks for no staging.
    fn staging(&self, namespace: &str) -> Reply<String> {
        let stages = |one: &NodeServiceCapability| {
            one.r#type.is_some_and(|Type::Rpc(call)| call.r#type() == rpc::Type::StageUnstageVolume)
        };
        if !self.driver.call(NodeGetCapabilitiesRequest {})?.capabilities.iter().any(stages) {
            return Ok(String::new());
        }
        let path = self.driver.kubelet().join(format!("staging/{namespace}/data/{USAGE}"));
        fs::create_dir_all(&path)?;
        Ok(path.display().to_string())
    }

    pub fn node_id(&self) -> Reply<String> {
        Ok(self.driver.call(NodeGetInfoRequest {})?.node_id)
    }

    pub fn mount(&self, namespace: &str, volume: &Volume) -> Reply<PathBuf> {
        self.publish(namespace, volume, false)
    }

    pub fn mount_read_only(&self, namespace: &str, volume: &Volume) -> Reply<PathBuf> {
        self.publish(namespace, volume, true)
    }

    fn publish(&self, namespace: &str, volume: &Volume, readonly: bool) -> Reply<PathBuf> {
        let (driver, target) = (&self.driver, self.target(namespace));
        let mut publish = NodePublishVolumeRequest { readonly, ..driver.publish_request(volume, &target) };
        if self.attaches() {
            let request =
                ControllerPublishVolumeRequest { node_id: self.node_id()?, ..cloud::attach_request(volume, 0) };
            publish.publish_context = driver.call(request)?.publish_context;
        }
        publish.staging_target_path = self.staging(namespace)?;
        if !publish.staging_target_path.is_empty() {
            let staging_target_path = publish.staging_target_path.clone();
            driver.call(NodeStageVolumeRequest { staging_target_path, ..driver.stage_request(volume) })?;
        }
        driver.call(publish).map(|_| target)
    }

    pub fn unmount(&self, namespace: &str, volume: &Volume) -> Reply<()> {
        self.driver.unpublish(volume, &self.target(namespace))?;
        let staging_target_path = self.staging(namespace)?;
        if !staging_target_path.is_empty() {
            self.driver.call(NodeUnstageVolumeRequest { volume_id: volume.id.clone(), staging_target_path })?;
        }
        if self.attaches() { self.detach(volume) } else { Ok(()) }
    }

    pub fn detach(&self, volume: &Volume) -> Reply<()> {
        let request = ControllerUnpublishVolumeRequest { node_id: self.node_id()?, ..cloud::detach_request(volume, 0) };
        self.driver.call(request).map(drop)
    }

    pub fn attaches(&self) -> bool {
        matches!(self.backend, Backend::Hcloud | Backend::Linstor)
    }

    /// A volume of the namespace `shop`, with the payload `orders`, that is not mounted.
    pub fn used_volume(&self) -> Result<Volume> {
        let volume = self.create("shop", "data")?;
        write_payload(&self.mount("shop", &volume)?, "orders")?;
        self.unmount("shop", &volume)?;
        Ok(volume)
    }

    pub fn expect_orders(&self, namespace: &str, volume: &Volume) -> Result<()> {
        expect_payload(&self.mount(namespace, volume)?, "orders")?;
        Ok(self.unmount(namespace, volume)?)
    }
}
