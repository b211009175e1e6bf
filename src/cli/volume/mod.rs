//! `stowage volume`. It reads through the admin service, and makes changes by the calls that an orchestrator makes.

mod create;
mod delete;
mod ledger;
mod mount;
mod moving;
mod place;
pub mod report;
mod resize;
mod restore;
mod teardown;
mod unmount;

use clap::{Args, Subcommand};

use super::{Driver, Options, failure, transfer};
use crate::settings::Result;
use crate::transfer::Subject;

#[derive(Args)]
#[command(after_help = failure::EXIT_CODES)]
pub struct Command {
    #[command(flatten)]
    options: Options,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the volumes of all nodes, and the copies that are running.
    List(report::List),
    /// Show one volume, and where this node has it mounted.
    Show(report::Show),
    /// Make a volume: empty, restored from a snapshot or a backup, or as a copy of another.
    Create(create::Create),
    /// Delete volumes, with all their data, or cancel those that are still being made.
    Delete(delete::Delete),
    /// Mount a volume on this node.
    Mount(mount::Mount),
    /// Take away what `stowage volume mount` mounted.
    #[command(alias = "umount")]
    Unmount(unmount::Unmount),
    /// Take a local volume to another node, with its snapshots.
    Move(moving::Command),
    /// Grow a volume, and its filesystem.
    Resize(resize::Resize),
    /// Put a volume that is not in use back to one of its snapshots, or to a backup.
    Restore(restore::Restore),
    /// Write a volume's data to a file or to standard output.
    Export(transfer::Export),
    /// Make a volume from an export or a folder.
    Import(transfer::Import),
}

pub async fn run(Command { options, action }: Command) -> Result<()> {
    let driver = Driver::connect(&options);
    match action {
        Action::List(list) => list.run(&driver.await?).await,
        Action::Show(show) => show.run(&driver.await?).await,
        Action::Create(create) => create.run(&driver.await?).await,
        Action::Delete(delete) => delete.run(&driver.await?).await,
        Action::Mount(mount) => mount.run(&driver.await?).await,
        Action::Unmount(unmount) => unmount.run(&driver.await?).await,
        Action::Move(command) => command.run(&driver.await?).await,
        Action::Resize(resize) => resize.run(&driver.await?).await,
        Action::Restore(restore) => restore.run(&driver.await?).await,
        Action::Export(export) => export.run(&options, Subject::Volume).await,
        Action::Import(import) => transfer::import(&options, import).await,
    }
}
