//! The connection from a command to a running driver.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use hyper_util::rt::TokioIo;

use tokio::net::UnixStream;
use tonic::transport::Channel;

use super::output::Format;
use super::{Exit, Failure};
use crate::admin::protocol::Request;
use crate::csi::COMMAND_AGENT;
use crate::csi::admin::{AdminClient, Json};
use crate::csi::transport::Endpoint;
use crate::settings::Result;

/// A list of 100,000 volumes fits.
const MAX_ANSWER_BYTES: usize = 128 << 20;
const START_TIME: Duration = Duration::from_millis(300);

/// The flags of every command that is a client of the socket.
#[derive(Args)]
pub struct Options {
    /// The driver's socket [default: $CSI_ENDPOINT, or /run/stowage/csi.sock]
    #[arg(long, global = true, env = "STOWAGE_ENDPOINT", value_name = "URL")]
    pub endpoint: Option<Endpoint>,

    /// table, for people, or json, for scripts.
    #[arg(long, short, global = true, env = "STOWAGE_OUTPUT", value_name = "FORMAT", default_value = "table")]
    #[arg(value_parser = crate::settings::choice::<Format>)]
    pub output: Format,
}

pub struct Client {
    pub channel: Channel,
    pub socket: PathBuf,
}

impl Options {
    pub async fn connect(&self) -> Result<Client> {
        let endpoint = Endpoint::or_default(self.endpoint.clone())?;
        let socket = std::path::absolute(endpoint.path())?;
        let stream = reach(endpoint.path()).await.map_err(|cause| no_driver(&endpoint, &cause))?;
        // One connection only: a command must not go on with a driver that has restarted under it.
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the driver has stopped")));
        let driver = tonic::transport::Endpoint::from_static("http://stowage").user_agent(COMMAND_AGENT)?;
        let channel = driver.connect_with_connector(once).await?;
        Ok(Client { channel, socket })
    }
}

impl Client {
    pub async fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        let mut admin = AdminClient::new(self.channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES);
        let answer = admin.ask(Json { text: serde_json::to_vec(&request.into())? }).await.map_err(Failure::from)?;
        Ok(serde_json::from_slice(&answer.into_inner().text)?)
    }
}

/// Waits a moment for a driver that was started just before, as by `stowage serve &`.
async fn reach(socket: &Path) -> io::Result<UnixStream> {
    let deadline = Instant::now() + START_TIME;
    loop {
        match UnixStream::connect(socket).await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(START_TIME / 20).await,
            outcome => return outcome,
        }
    }
}

fn no_driver(endpoint: &Endpoint, cause: &io::Error) -> Failure {
    let fix = match cause.kind() {
        io::ErrorKind::PermissionDenied => "run this as root (sudo)",
        _ => "start one with `stowage serve`, or give its socket with --endpoint",
    };
    Failure::new(Exit::Unreachable, format!("no driver answers at {endpoint}: {cause}; {fix}"))
}

/// Runs a command that talks to the driver.
pub fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A read of standard input cannot be cancelled, and must not keep the command from ending.
    runtime.shutdown_background();
    outcome
}
