//! `stowage volume resize`. Repeating it finishes a growth that was cut short.

use std::path::Path;

use clap::Args;

use super::create::at_least;
use super::report::{label, summary};
use crate::admin::VolumeInfo;
use crate::cli::{Driver, Failure, refuse, size};
use crate::proto::{ControllerExpandVolumeRequest, NodeExpandVolumeRequest};
use crate::settings::Result;
use crate::volume::Size;

#[derive(Args)]
#[command(after_help = "Example:\n  stowage volume resize data 20G")]
pub struct Resize {
    /// Its name, claim or id.
    volume: String,

    /// The new size, such as 20G or 1.5TiB. A volume never shrinks.
    #[arg(value_parser = size::parse)]
    size: Size,
}

impl Resize {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let mut volume = driver.volume(&self.volume).await?;
        let (name, present) = (label(&volume), volume.size_bytes);
        // The driver rounds sizes up, so asking for the same size again does not mean to shrink.
        if Size(self.size.0.next_multiple_of(driver.features().size_step)) < present {
            return refuse(format!("volume {name} has {present}, and cannot shrink to {}", self.size));
        }
        if self.size > present {
            let (volume_id, capacity_range) = (volume.id.to_string(), Some(at_least(self.size)));
            let request = ControllerExpandVolumeRequest { volume_id, capacity_range, ..Default::default() };
            let grown = driver.controller()?.controller_expand_volume(request).await?.into_inner();
            volume.size_bytes = Size(grown.capacity_bytes.unsigned_abs());
        }
        let remark = match volume.mounts.iter().flatten().next() {
            _ if volume.is_directory() => "",
            Some(path) => grow_mounted(driver, &volume, path).await.map(|()| "")?,
            None if volume.many_nodes => "\nif it is in use, run this again on a node that has it mounted",
            None => "\nit is not mounted here, so a filesystem in it grows at the next mount",
        };
        if volume.claim.is_some() {
            eprintln!("stowage: the orchestrator does not learn of this; give {name} the new size there too");
        }
        driver.output.print(&volume, |volume| format!("resized volume {name}: {}{remark}", summary(volume)))
    }
}

async fn grow_mounted(driver: &Driver, volume: &VolumeInfo, path: &Path) -> Result<()> {
    let request = NodeExpandVolumeRequest {
        volume_id: volume.id.to_string(),
        volume_path: path.display().to_string(),
        capacity_range: Some(at_least(volume.size_bytes)),
        ..Default::default()
    };
    let Err(failure) = driver.node()?.node_expand_volume(request).await.map_err(Failure::from) else { return Ok(()) };
    let (name, size) = (label(volume), size::show(volume.size_bytes));
    let message = format!("volume {name} now has {size}, but its mount at {path:?} has not grown: {failure}");
    Err(Failure::new(failure.exit, message).into())
}
