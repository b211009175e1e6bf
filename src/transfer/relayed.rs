//! The transfers and checks that a node runs for a controller. It never passes one on.

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::mpsc;

use super::ImportRequest;
use super::export::{Found, export_here};
use super::import::import_here;
use crate::admin::{Admin, CheckupOrder};
use crate::backup::Task;
use crate::nfs;
use crate::peers::{Transfers, Tunnel};
use crate::volume::{Result, TransferError};

/// This crosses the peer port, under the same rule as [`crate::peers::protocol`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Relayed {
    Export(Found),
    Import(ImportRequest),
    Backup(Task),
    Checkup(CheckupOrder),
    Nfs(nfs::Task),
}

#[async_trait]
impl Transfers for Admin {
    async fn run(
        &self,
        request: &[u8],
        input: BoxStream<'static, Vec<u8>>,
        output: mpsc::Sender<Vec<u8>>,
        interruption: BoxFuture<'static, TransferError>,
    ) -> Result<Box<RawValue>> {
        Ok(match serde_json::from_slice(request)? {
            Relayed::Export(found) => {
                tracing::info!(id = found.source.id(), "exporting for a controller");
                to_raw_value(&export_here(self, found, output, interruption).await?)
            }
            Relayed::Import(request) => {
                tracing::info!(name = request.name, "importing for a controller");
                to_raw_value(&import_here(self, request, input, interruption).await?)
            }
            Relayed::Checkup(order) => to_raw_value(&self.checkup.for_controller(order).await),
            Relayed::Backup(task) => {
                Ok(self.backups.agent.as_ref().ok_or(TransferError::NoNode)?.run(task, output, interruption).await?)
            }
            Relayed::Nfs(task) => {
                Ok(self.nfs.agent.as_ref().ok_or(TransferError::NoNode)?.run(task, output, interruption).await?)
            }
        }?)
    }

    async fn carry(&self, tunnel: Tunnel) {
        if let Some(agent) = &self.nfs.agent {
            agent.carry(tunnel).await;
        }
    }
}
