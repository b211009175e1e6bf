//! Keeps a command from deleting what the orchestrator still refers to.

use clap::Args;

use super::output::printable;
use super::{Driver, refuse};
use crate::admin::{References, protocol};
use crate::settings::Result;
use crate::volume::{Reference, Referent};

#[derive(Args)]
pub struct Force {
    /// Delete even what Kubernetes or Nomad still refers to, or may.
    #[arg(long)]
    force: bool,
}

impl Force {
    pub fn checks(&self, driver: &Driver) -> bool {
        !self.force && driver.info.is_orchestrated
    }

    /// Empty unless it checks.
    pub async fn references(&self, driver: &Driver, to: Referent) -> Result<References> {
        if !self.checks(driver) {
            return Ok(References::default());
        }
        match driver.client.ask(protocol::ListReferences(to)).await {
            Ok(all) => Ok(References::new(to, all)),
            Err(error) => refuse(format!("cannot tell what is still referred to: {error}, or else give --force")),
        }
    }
}

/// `what` is such as "volume data".
pub fn check_none(what: &str, reference: Option<&Reference>) -> Result<()> {
    let Some(Reference { holder, removal, .. }) = reference else { return Ok(()) };
    refuse(printable(&format!(
        "{holder} still refers to {what}; run `{removal}` first, or give --force to leave it without its data"
    )))
}
