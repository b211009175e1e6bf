//! Makes Nomad register a plugin that started without its storage, so that its volumes can still be unmounted.
//!
//! Nomad registers a plugin at the first probe that says "ready". It then sends node calls once a probe has ended
//! without an error, even if that one says "not ready".

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Task;
use crate::host::mount::MountTable;
use crate::volume::{Result, uninterrupted};

pub struct Probes {
    task: Arc<Task>,
    was_probed: AtomicBool,
}

impl Probes {
    pub fn new(task: Arc<Task>) -> Self {
        Self { task, was_probed: AtomicBool::new(false) }
    }

    /// Whether the plugin is ready. With no volume mounted, this is just the outcome of `health`.
    pub async fn answer(&self, health: impl Future<Output = Result<()>>) -> Result<bool> {
        // The check of a pool that hangs takes longer than Nomad waits.
        if !self.was_probed.swap(true, Ordering::Relaxed) && self.has_mounts().await? {
            return Ok(true);
        }
        match health.await {
            Err(error) if self.has_mounts().await? => {
                tracing::warn!(%error, "not ready, but for unmounting");
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    async fn has_mounts(&self) -> Result<bool> {
        let Some(folder) = self.task.plugin.as_ref().map(|plugin| plugin.folder.clone()) else { return Ok(false) };
        let is_volume = move |point: &std::path::Path| point.starts_with(&folder) && point != folder;
        uninterrupted((), move || Ok(MountTable::own()?.iter().any(|mount| is_volume(&mount.point)))).await
    }
}
