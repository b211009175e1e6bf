//! Growing a volume on all its replicas.

use serde_json::json;

use super::cluster::Cluster;
use super::error::Error as LinstorError;
use super::ids::Address;
use super::model::{KIB, VolumeDefinition};
use super::queries::DEFINITIONS;
use crate::volume::{Result, Size};

impl Cluster {
    /// Also takes up a resize that an earlier call left unfinished.
    pub async fn resize(
        &self,
        Address { resource, number }: &Address,
        volume: &VolumeDefinition,
        size: Size,
    ) -> Result<()> {
        if size == volume.size() && !volume.is_resizing() {
            return Ok(());
        }
        let path = [DEFINITIONS, resource, "volume-definitions", &number.to_string()];
        self.api.put(&path, json!({ "size_kib": size.0 / KIB })).await?;
        let definition = self.api.definition(resource).await?;
        if definition.as_ref().and_then(|found| found.volume(*number)).is_some_and(VolumeDefinition::is_resizing) {
            return Err(
                LinstorError::StillRunning(format!("resizing {resource}, which needs all its satellites")).into()
            );
        }
        Ok(())
    }
}
