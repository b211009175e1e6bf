//! The claims that `--claim` is making a volume for. The provisioner must not give them an empty one meanwhile.
//!
//! A hold outlasts a command that fails, since the claim's data has then not arrived either.

use kube::Client;
use serde_json::json;

use super::metadata::short_hash;
use super::records::{Records, entry};
use super::{Key, Result, Settings};

const DRIVER_LABEL: &str = "stowage.csi/held-for";
const NAMESPACE: &str = "namespace";
const NAME: &str = "name";

pub struct Holds {
    records: Records,
    driver: String,
}

impl Holds {
    pub fn new(client: &Client, settings: &Settings) -> Self {
        Self { records: Records::through(client.clone(), settings, DRIVER_LABEL), driver: settings.driver.clone() }
    }

    /// The claim need not exist yet.
    pub async fn add(&self, claim: &Key) -> Result<()> {
        if self.has(claim).await? {
            return Ok(());
        }
        self.records
            .add(
                self.record_name(claim),
                [(NAMESPACE.into(), claim.namespace.clone()), (NAME.into(), claim.name.clone())].into(),
            )
            .await
    }

    pub async fn list(&self) -> Result<Vec<Key>> {
        let claim = |record| Some(Key { namespace: entry(&record, NAMESPACE)?, name: entry(&record, NAME)? });
        Ok(self.records.list().await?.into_iter().filter_map(claim).collect())
    }

    pub async fn has(&self, claim: &Key) -> Result<bool> {
        self.records.has(&self.record_name(claim)).await
    }

    pub async fn remove(&self, claim: &Key) -> Result<()> {
        self.records.remove(&self.record_name(claim)).await
    }

    fn record_name(&self, claim: &Key) -> String {
        format!("stowage-hold-{}", short_hash(&json!([self.driver, claim.to_string()])))
    }
}
