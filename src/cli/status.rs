//! `stowage status`.

use clap::Args;

use super::doctor::{self, report::rows};
use super::output::{or_dash, printable, table};
use super::{Driver, Options, jobs, moves, node, size};
use crate::admin::{Status, VolumeStatus, protocol};
use crate::backup::age;
use crate::settings::Result;
use crate::volume::PoolUsage;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage status
  kubectl stowage status --output json

It changes nothing, and exits with 1 if something that needs attention is a failure.")]
pub struct Command {
    #[command(flatten)]
    options: Options,
}

pub async fn run(Command { options }: Command) -> Result<()> {
    let driver = Driver::connect(&options).await?;
    driver.controller()?;
    let status = driver.client.ask(protocol::Overview).await?;
    options.output.print(&status, for_people)?;
    doctor::check_passed(&status.attention)
}

fn for_people(status: &Status) -> String {
    let Status { driver, attention, nodes, pools, volumes, makes_backups, jobs, moves } = status;
    let lead = match attention.as_slice() {
        [] => format!("Driver {driver}: nothing needs attention"),
        _ => format!("Driver {driver} needs attention\n{}", table(attention.iter().flat_map(rows))),
    };
    let running: Vec<_> = jobs.iter().map(jobs::describe).chain(moves.iter().map(moves::sentence)).collect();
    let sections = [
        Some(lead),
        section(node::HEADER, nodes.iter().map(node::row)),
        section(["POOL", "NODE", "SIZE", "GRANTED", "USED", "FREE", "GRANTABLE"], pools.iter().map(pool_row)),
        section(["VOLUME", "TYPE", "NODE", "SIZE", "LAST BACKUP", "USED BY"], volumes.iter().map(volume_row))
            .or(Some("There are no volumes.".into())),
        (!running.is_empty()).then(|| running.join("\n")),
        (!makes_backups).then(|| "No backups are made, since no repository is set.".into()),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn section<const N: usize>(header: [&str; N], rows: impl ExactSizeIterator<Item = [String; N]>) -> Option<String> {
    (rows.len() > 0).then(|| table([header.map(String::from)].into_iter().chain(rows)))
}

fn pool_row(pool: &PoolUsage) -> [String; 7] {
    let [size, granted, used, free] =
        [pool.size_bytes, pool.granted_bytes, pool.used_bytes, pool.free_bytes].map(size::show);
    let grantable = or_dash(pool.grantable_bytes.map(size::show));
    [pool.name.clone(), or_dash(pool.node.as_ref()), size, granted, used, free, grantable]
}

fn volume_row(VolumeStatus { volume, users, last_backup }: &VolumeStatus) -> [String; 6] {
    let list = |names: &[String]| or_dash((!names.is_empty()).then(|| names.join(", ")));
    let (label, size) = (printable(volume.label()), size::show(volume.size_bytes));
    let place = list(&volume.nodes) + &volume.pool.as_ref().map(|pool| format!(" ({pool})")).unwrap_or_default();
    [label, or_dash(volume.kind), place, size, or_dash(last_backup.map(age)), list(users)]
}
