//! `stowage volume delete`.

use clap::Args;

use super::report::{check_unmounted, label, summary};
use crate::admin::{VolumeInfo, protocol};
use crate::cli::delete::{self, Deletable};
use crate::cli::output::Confirmation;
use crate::cli::referenced::Force;
use crate::cli::{Driver, refuse};
use crate::proto::DeleteVolumeRequest;
use crate::settings::Result;
use crate::volume::{JobKind, Referent};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume delete data
  stowage volume delete scratch-1 scratch-2 --yes")]
pub struct Delete {
    /// Their names, claims, Nomad ids or ids.
    #[arg(required = true, value_name = "VOLUME")]
    volumes: Vec<String>,

    #[command(flatten)]
    confirmation: Confirmation,

    #[command(flatten)]
    force: Force,
}

impl Delete {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        delete::run::<VolumeInfo>(driver, &self.volumes, &self.confirmation, &self.force).await
    }
}

impl Deletable for VolumeInfo {
    const NOUN: &str = "volume";
    const MADE_BY: JobKind = JobKind::Volume;
    const REFERENT: Referent = Referent::Volumes;

    async fn find(driver: &Driver, named: &str) -> Result<Self> {
        let volume = driver.client.ask(protocol::Volume { named: named.into(), measure: true }).await?;
        check_unmounted(&volume)?;
        if volume.name.is_none() && volume.is_directory() {
            // The driver would report success, and keep the folder.
            let name = label(&volume);
            return refuse(format!(
                "{name} is a folder that stowage did not make, and never deletes; remove it yourself"
            ));
        }
        Ok(volume)
    }

    async fn delete(&self, driver: &Driver) -> Result<()> {
        let request = DeleteVolumeRequest { volume_id: self.id.to_string(), ..Default::default() };
        Ok(driver.controller()?.delete_volume(request).await.map(drop)?)
    }

    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn label(&self) -> String {
        label(self)
    }

    fn loss(&self, may_be_referred_to: bool) -> String {
        let warning = "It was made for a Kubernetes claim. If that claim still exists, its pods will no longer start.";
        if self.claim.is_some() && may_be_referred_to {
            format!("{}\n    {warning}", summary(self))
        } else {
            summary(self)
        }
    }
}
