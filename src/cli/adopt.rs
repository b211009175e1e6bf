//! `stowage adopt`, which makes volumes known to a cluster that has lost them.

use clap::Args;

use super::claim::Claim;
use super::output::{or_dash, printable, table};
use super::{Driver, Exit, Failure, Options, refuse};
use crate::admin::{Inventory, protocol};
use crate::settings::Result;
use crate::volume::Adoption;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage adopt --dry-run
  stowage adopt
  stowage adopt old-data --claim shop/data-postgres-0")]
pub struct Command {
    /// Only this volume, by its name or id [default: all that Kubernetes or Nomad does not know]
    #[arg(requires = "claim")]
    volume: Option<String>,

    /// Bind that volume to this Kubernetes claim, which is made if it does not exist, or register it with Nomad under this id.
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "volume")]
    claim: Option<Claim>,

    /// Show what would be adopted, and change nothing.
    #[arg(long, conflicts_with = "volume")]
    dry_run: bool,

    #[command(flatten)]
    options: Options,
}

pub async fn run(Command { volume, claim, dry_run, options }: Command) -> Result<()> {
    let driver = Driver::connect(&options).await?;
    let outcome = match volume.zip(claim) {
        Some((named, claim)) => adopt_one(&driver, &named, claim.to_string()).await?,
        None => driver.client.ask(protocol::Adopt { is_trial: dry_run }).await?,
    };
    driver.output.print(&outcome, |outcome| describe(outcome, dry_run))?;
    if !outcome.gaps.is_empty() {
        let gaps = printable(&outcome.gaps.join("; "));
        return Err(
            Failure::new(Exit::Unreachable, format!("volumes may be missing, so run this again: {gaps}")).into()
        );
    }
    match outcome.items.iter().filter(|it| it.problem.is_some()).count() {
        0 => Ok(()),
        count => refuse(format!("left out {count} of {}", outcome.items.len())),
    }
}

async fn adopt_one(driver: &Driver, named: &str, claim: String) -> Result<Inventory<Adoption>> {
    let volume = driver.volume(named).await?;
    driver.client.ask(protocol::Bind { volume: volume.id.clone(), claim: claim.clone() }).await?;
    let adoption = Adoption { volume: volume.id, name: volume.name, known_as: Some(claim), problem: None };
    Ok(Inventory { items: vec![adoption], gaps: Vec::new() })
}

fn describe(outcome: &Inventory<Adoption>, is_trial: bool) -> String {
    if outcome.items.is_empty() {
        return "there is nothing to adopt".into();
    }
    let row = |it: &Adoption| {
        let done = if is_trial { "would be adopted" } else { "adopted" };
        let result = it.problem.as_ref().map_or(done.into(), |problem| format!("left out: {problem}"));
        [or_dash(it.known_as.as_ref()), it.name.clone().unwrap_or_else(|| it.volume.to_string()), result]
    };
    table([["KNOWN AS", "VOLUME", "RESULT"].map(String::from)].into_iter().chain(outcome.items.iter().map(row)))
}
