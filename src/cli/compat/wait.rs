//! `linstor-wait-until`.

use std::time::Duration;

use clap::{Args, Subcommand};

use crate::backend::linstor::Access;
use crate::settings::Result;

/// What the init containers in upstream's manifests wait for.
#[derive(Args)]
pub struct WaitUntil {
    #[command(subcommand)]
    condition: Condition,

    #[command(flatten)]
    access: Access,
}

#[derive(Subcommand)]
enum Condition {
    ApiOnline,
    SatelliteOnline { node: String },
}

pub async fn wait_until(WaitUntil { condition, access }: WaitUntil) -> Result<()> {
    let api = access.api()?;
    loop {
        let outcome = match &condition {
            Condition::ApiOnline => api.greet().await,
            Condition::SatelliteOnline { node } => api.online_node(node.trim()).await.map(drop),
        };
        let Err(error) = outcome else { return Ok(()) };
        eprintln!("stowage: waiting: {error}");
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}
