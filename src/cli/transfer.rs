//! `stowage volume export` and `import`, and `stowage snapshot export`.

use clap::Args;

use super::Result;
use super::client::Options;

#[derive(Args)]
pub struct Export {}

#[derive(Args)]
pub struct Import {}

pub async fn export_volume(_options: &Options, _export: Export) -> Result<()> {
    Ok(())
}

pub async fn export_snapshot(_options: &Options, _export: Export) -> Result<()> {
    Ok(())
}

pub async fn import(_options: &Options, _import: Import) -> Result<()> {
    Ok(())
}
