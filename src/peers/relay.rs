//! An export or an import that one process runs for the command of another.
//!
//! The caller marks the end of its input with an empty piece, and keeps its stream open until it has the outcome. So a
//! stream that ends is a hang-up, and is never taken for the end of an archive.

use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::Tunnel;
use super::link::Link;
use super::proto::Piece;
use super::proto::peer_client::PeerClient;
use crate::volume::{Error, NodeLabel, Peer, Refusal, Result, TransferError};

/// What a node does with a relayed request.
#[async_trait]
pub trait Transfers: Send + Sync {
    /// Ends soon after `interruption`, once it has cleaned up.
    async fn run(
        &self,
        request: &[u8],
        input: BoxStream<'static, Vec<u8>>,
        output: mpsc::Sender<Vec<u8>>,
        interruption: BoxFuture<'static, TransferError>,
    ) -> Result<Box<RawValue>>;

    /// Whoever has made the tunnel has only shown the peer secret.
    async fn carry(&self, tunnel: Tunnel);
}

pub type Pieces = BoxStream<'static, std::result::Result<Piece, Status>>;

fn of_data(data: Vec<u8>) -> Piece {
    Piece { data, ..Piece::default() }
}

fn of_outcome(outcome: Result<Box<RawValue>>) -> std::result::Result<Piece, Status> {
    let outcome = serde_json::to_vec(&outcome.map_err(Refusal::from));
    Ok(Piece { outcome: outcome.map_err(|error| Status::internal(error.to_string()))?, ..Piece::default() })
}

/// The work has a task of its own, so that a hang-up lets it clean up.
pub(super) fn answer(
    admitted: Result<Arc<dyn Transfers>>,
    request: Vec<u8>,
    mut pieces: Streaming<Piece>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Pieces {
    let ((feed, input), (output, data)) = (mpsc::channel(1), mpsc::channel(1));
    let (present, caller) = oneshot::channel::<()>();
    let (listening, hung_up) = oneshot::channel::<()>();
    tokio::spawn(async move {
        // Reading on after a failure keeps the stream from being reset before the caller has the outcome.
        while let Ok(Some(Piece { data, .. })) = pieces.message().await {
            let _ = feed.send(data).await;
        }
        drop(listening);
    });
    let input = ReceiverStream::new(input).chain(stream::pending());
    let input = input.take_while(|data: &Vec<u8>| std::future::ready(!data.is_empty())).boxed();
    let interruption = async {
        tokio::select! {
            () = shutdown => TransferError::Stopping,
            _ = hung_up => TransferError::HungUp,
            _ = caller => TransferError::HungUp,
        }
    };
    let work = tokio::spawn(async move { admitted?.run(&request, input, output, interruption.boxed()).await });
    let outcome = async move {
        let _present = present;
        of_outcome(work.await.unwrap_or_else(|panic| Err(panic.into())))
    };
    ReceiverStream::new(data).map(of_data).map(Ok).chain(stream::once(outcome)).boxed()
}

impl Link {
    /// Has `node` run `request`, or else whichever node is there. Dropping this hangs up, and so does an error in `input`.
    pub async fn relay(
        &self,
        node: Option<&NodeLabel>,
        request: Vec<u8>,
        input: impl Stream<Item = Result<Vec<u8>>>,
        output: Option<mpsc::Sender<Vec<u8>>>,
    ) -> Result<Box<RawValue>> {
        let broken = |cause: &str| Error::Unreachable {
            node: node.map_or(Peer::At(self.address), |node| Peer::NamedAt(node.clone(), self.address)),
            cause: format!("the transfer broke off ({cause})"),
        };
        let connection = self.connect_for_transfer().await.map_err(|cause| broken(&cause))?;
        let question = Some(self.signed(self.question(node, request), &connection));
        let (sender, pieces) = mpsc::channel(1);
        let pieces = stream::iter([Piece { question, ..Piece::default() }]).chain(ReceiverStream::new(pieces));
        let send = async {
            let mut input = pin!(input);
            while let Some(data) = input.next().await.transpose()? {
                if !data.is_empty() && sender.send(of_data(data)).await.is_err() {
                    return std::future::pending().await;
                }
            }
            let _ = sender.send(Piece::default()).await;
            std::future::pending().await
        };
        let receive = async {
            let reply = PeerClient::new(connection.channel.clone()).relay(pieces).await;
            let mut pieces = reply.map_err(|status| broken(status.message()))?.into_inner();
            loop {
                let piece = pieces.message().await.map_err(|status| broken(status.message()))?;
                let Piece { data, outcome, .. } = piece.ok_or_else(|| broken("it gave no outcome"))?;
                if !outcome.is_empty() {
                    let outcome: std::result::Result<_, Refusal> = serde_json::from_slice(&outcome)?;
                    return outcome.map_err(|Refusal { kind, message }| match node.cloned() {
                        Some(node) => Error::Remote { node, kind, message },
                        None => Error::Backend { kind, cause: message.into() },
                    });
                }
                if let Some(output) = &output {
                    output.send(data).await.map_err(|_| TransferError::HungUp)?;
                }
            }
        };
        tokio::select! {
            outcome = receive => outcome,
            failure = send => failure,
        }
    }
}
