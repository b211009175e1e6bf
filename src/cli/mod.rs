//! The command line: flags and environment variables into typed settings, and the commands that use them.

mod assembly;
mod compat;
mod container;
mod environment;
mod hcloud;
mod health;
mod kubernetes;
mod linstor;
mod pools;
mod serve;
mod settings;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Each message is for the operator, and nothing handles one.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A CSI storage driver for Kubernetes and Nomad.
#[derive(Parser)]
#[command(name = "stowage", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve volumes on a CSI socket, until SIGTERM or SIGINT.
    Serve(Box<settings::Serve>),
    /// Wait for LINSTOR, in the init containers of its own driver's manifests.
    #[command(hide = true)]
    LinstorWaitUntil(linstor::WaitUntil),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let result =
        compat::rewrite(std::env::args_os().collect()).and_then(|words| match Arguments::parse_from(words).command {
            Command::Serve(settings) => serve::run(*settings),
            Command::LinstorWaitUntil(settings) => linstor::wait_until(settings),
        });
    result.inspect_err(|error| eprintln!("stowage: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
