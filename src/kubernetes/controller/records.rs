//! The ConfigMaps in which a job keeps what a later leader must know.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};

use super::{Context, Result, Settings, Strings};

pub const LIST_RETRY: Duration = Duration::from_secs(5);

/// The records lie in the controller's namespace, and have a `label` whose value is the driver's name.
pub struct Records {
    pub api: Api<ConfigMap>,
    label: &'static str,
    driver: String,
}

impl Records {
    pub fn new(context: &Context, label: &'static str) -> Self {
        Self::through(context.client.clone(), &context.settings, label)
    }

    pub fn through(client: Client, settings: &Settings, label: &'static str) -> Self {
        Self { api: Api::namespaced(client, &settings.namespace), label, driver: settings.driver.clone() }
    }

    pub async fn list(&self) -> kube::Result<Vec<ConfigMap>> {
        Ok(self.api.list(&ListParams::default().labels(&format!("{}={}", self.label, self.driver))).await?.items)
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        Ok(self.api.get_metadata_opt(name).await?.is_some())
    }

    pub async fn add(&self, name: String, data: Strings) -> Result<()> {
        let labels = Some([(self.label.into(), self.driver.clone())].into());
        let metadata = ObjectMeta { name: Some(name), labels, ..Default::default() };
        let record = ConfigMap { metadata, data: Some(data), ..Default::default() };
        Ok(self.api.create(&PostParams::default(), &record).await.map(drop)?)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        Ok(self.api.delete_opt(name, &DeleteParams::default()).await.map(drop)?)
    }
}

pub fn entry(record: &ConfigMap, key: &str) -> Option<String> {
    record.data.as_ref()?.get(key).cloned()
}
