//! `stowage volume delete`. Nothing is deleted unless every name is found and the question is answered.

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::report::{label, summary};
use crate::admin::{VolumeInfo, protocol};
use crate::cli::output::Confirmation;
use crate::cli::{Driver, refuse};
use crate::proto::DeleteVolumeRequest;
use crate::settings::Result;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume delete data
  stowage volume delete scratch-1 scratch-2 --yes")]
pub struct Delete {
    /// Their names, claims or ids.
    #[arg(required = true, value_name = "VOLUME")]
    volumes: Vec<String>,

    #[command(flatten)]
    confirmation: Confirmation,
}

impl Delete {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let mut controller = driver.controller()?;
        let mut volumes: Vec<VolumeInfo> = Vec::new();
        for named in &self.volumes {
            let volume = driver.client.ask(protocol::Volume { named: named.clone(), measure: true }).await?;
            check_deletable(&volume)?;
            if volumes.iter().all(|other| other.id != volume.id) {
                volumes.push(volume);
            }
        }
        self.confirmation.ask(&question(volumes.iter().map(loss)))?;
        let delete = async |volume: &VolumeInfo| {
            let request = DeleteVolumeRequest { volume_id: volume.id.to_string(), ..Default::default() };
            controller.delete_volume(request).await.map(drop)
        };
        delete_each(driver, &volumes, delete, |volume| format!("volume {}", label(volume))).await
    }
}

fn check_deletable(volume: &VolumeInfo) -> Result<()> {
    let name = label(volume);
    if let Some(path) = volume.mounts.iter().flatten().last() {
        refuse(format!("volume {name} is still mounted at {path:?}; unmount it, or stop the workload that uses it"))
    } else if volume.name.is_none() && volume.is_directory() {
        // The driver would report success, and keep the folder.
        refuse(format!("{name} is a folder that stowage did not make, and never deletes; remove it yourself"))
    } else {
        Ok(())
    }
}

fn loss(volume: &VolumeInfo) -> String {
    let line = format!("volume {}: {}", label(volume), summary(volume));
    let warning = "It was made for a Kubernetes claim. If that claim still exists, its pods will no longer start.";
    if volume.claim.is_some() { format!("{line}\n    {warning}") } else { line }
}

pub fn question(losses: impl Iterator<Item = String>) -> String {
    let lines: Vec<_> = losses.collect();
    format!("This destroys for good:\n  {}\nDelete?", lines.join("\n  "))
}

/// Stops at the first failure. What was deleted until then is printed in any case.
pub async fn delete_each<T: Serialize>(
    driver: &Driver,
    items: &[T],
    mut delete: impl AsyncFnMut(&T) -> tonic::Result<()>,
    title: impl Fn(&T) -> String,
) -> Result<()> {
    let (mut deleted, mut outcome) = (Vec::new(), Ok(()));
    for item in items {
        outcome = delete(item).await;
        if outcome.is_err() {
            break;
        }
        deleted.push(item);
    }
    if !deleted.is_empty() {
        let lines: Vec<_> = deleted.iter().map(|item| format!("deleted {}", title(item))).collect();
        driver.output.print(&json!({ "items": deleted }), |_| lines.join("\n"))?;
    }
    Ok(outcome?)
}
