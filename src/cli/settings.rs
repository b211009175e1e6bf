//! The flags of `stowage serve`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::volume::NodeId;

#[derive(Args)]
pub struct Serve {
    /// Where volumes are kept: local.
    #[arg(long, env = "STOWAGE_BACKEND", default_value = "local", value_parser = choice::<Backend>)]
    pub backend: Backend,

    /// The socket to listen on, as unix:///path or a path [default: $CSI_ENDPOINT, or /run/stowage/csi.sock]
    #[arg(long, env = "STOWAGE_ENDPOINT", value_name = "URL")]
    pub endpoint: Option<Endpoint>,

    /// This node's name. Local volumes carry it in their ids, so it must not change [default: the host name]
    #[arg(long, env = "STOWAGE_NODE_ID", value_name = "NAME")]
    pub node_id: Option<NodeId>,

    /// The folder that holds the volumes.
    #[arg(long, env = "STOWAGE_POOL", value_name = "DIR", default_value = "/var/lib/stowage", value_parser = path)]
    pub pool: PathBuf,

    /// Which CSI services to run: all, controller or node.
    #[arg(long, env = "STOWAGE_MODE", default_value = "all", value_parser = choice::<Mode>)]
    pub mode: Mode,

    /// The name that the orchestrator knows the driver by [default: <backend>.stowage.csi]
    #[arg(long, env = "STOWAGE_DRIVER_NAME", value_name = "NAME")]
    pub driver_name: Option<DriverName>,

    /// The least severe lines to log: error, warn, info or debug. Each call is one line, at info if it succeeds.
    #[arg(long, env = "STOWAGE_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = level)]
    pub log_level: tracing::Level,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    Local,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mode {
    All,
    Controller,
    Node,
}

/// A value from a file or a template often comes with a newline, or in capitals.
fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("use one of: {}", values.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(", "))
    })
}

fn path(text: &str) -> std::io::Result<PathBuf> {
    Ok(std::path::absolute(text.trim())?.components().collect())
}

fn level(text: &str) -> Result<tracing::Level, &'static str> {
    text.trim().parse().map_err(|_| "use one of: error, warn, info, debug")
}
