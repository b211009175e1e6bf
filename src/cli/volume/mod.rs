//! `stowage volume`.

use clap::Args;

use super::Result;
use super::client::Options;

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    options: Options,
}

pub async fn run(command: Command) -> Result<()> {
    command.options.connect().await.map(drop)
}
