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

pub fn wait_until(WaitUntil { condition, access }: WaitUntil) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let api = access.api()?;
    loop {
        let outcome = match &condition {
            Condition::ApiOnline => runtime.block_on(api.greet()),
            Condition::SatelliteOnline { node } => runtime.block_on(api.online_node(node.trim())).map(drop),
        };
        let Err(error) = outcome else { return Ok(()) };
        eprintln!("stowage: waiting: {error}");
        std::thread::sleep(Duration::from_secs(2));
    }
}
