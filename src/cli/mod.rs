//! The command line: flags, prompts and tables.

mod adopt;
mod arguments;
mod backup;
mod claim;
mod client;
mod compat;
mod delete;
mod doctor;
mod driver;
mod evacuate;
mod exec;
mod failure;
mod jobs;
mod moves;
mod node;
mod output;
mod recover;
#[cfg(test)]
mod reference;
mod referenced;
mod size;
mod snapshot;
mod status;
mod transfer;
mod volume;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use client::Options;
use driver::Driver;
use failure::{Exit, Failure, bad_arguments, is_not_found, refuse};

use crate::restic::worker;
use crate::settings::Result;

/// A CSI storage driver for Kubernetes and Nomad.
#[derive(Parser)]
#[command(name = "stowage", version, after_help = failure::EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve volumes on a CSI socket, until SIGTERM or SIGINT.
    Serve(Box<crate::driver::Settings>),
    /// Show the nodes, pools and volumes, and first what needs attention.
    Status(status::Command),
    /// Check this node, or from a controller every node, and say how to fix what is wrong.
    Doctor(doctor::Command),
    /// List, make, mount, move, restore, export and delete volumes.
    Volume(volume::Command),
    /// List, take, export and delete snapshots.
    Snapshot(snapshot::Command),
    /// List, make, read, check and delete backups.
    Backup(backup::Command),
    /// List the nodes, empty one, or recover from one that is gone for good.
    Node(node::Command),
    /// Make the volumes that a rebuilt cluster does not know known to it again.
    Adopt(adopt::Command),
    /// Print the completions for a shell.
    #[command(after_help = "Example:\n  stowage completions bash >/etc/bash_completion.d/stowage")]
    Completions {
        /// bash, elvish, fish, powershell or zsh.
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Wait for LINSTOR, in the init containers of its own driver's manifests.
    #[command(hide = true)]
    LinstorWaitUntil(compat::WaitUntil),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == worker::COMMAND) {
        return worker::run();
    }
    let result = compat::rewrite(std::env::args_os().collect()).and_then(|words| Arguments::parse_from(words).run());
    let code = result.map_or_else(failure::report, |()| ExitCode::SUCCESS);
    exec::wait_for_reader();
    code
}

impl Arguments {
    fn run(self) -> Result<()> {
        match self.command {
            Command::Serve(settings) => crate::driver::run(*settings),
            Command::Status(command) => client::block_on(status::run(command)),
            Command::Doctor(command) => client::block_on(doctor::run(command)),
            Command::Volume(command) => client::block_on(volume::run(command)),
            Command::Snapshot(command) => client::block_on(snapshot::run(command)),
            Command::Backup(command) => client::block_on(backup::run(command)),
            Command::Node(command) => client::block_on(node::run(command)),
            Command::Adopt(command) => client::block_on(adopt::run(command)),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "stowage", &mut script);
                output::print(String::from_utf8_lossy(&script).trim_end())
            }
            Command::LinstorWaitUntil(settings) => client::block_on(compat::wait_until(settings)),
        }
    }
}
