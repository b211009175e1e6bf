//! The life of the gRPC server, from the first connection to the last answer.

use std::io;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio_stream::StreamExt;
use tonic::service::Routes;
use tonic::transport::Server;

use super::admission::Admission;
use super::authority::MAX_FRAME_BYTES;
use super::connection::ClientStream;
use super::{Error, Listener};

/// How long clients get to read their last answers and hang up. A silent client never does.
const LINGER: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(250);

/// How many calls a client may cancel before the server has read them. Past that, its connection is closed with all its
/// other calls, and the default of 20 is within reach of a busy kubelet while the driver is short of CPU.
const MAX_CANCELLED_UNSEEN: usize = 1024;

/// Serves until `shutdown` completes, then gives up the socket, finishes the calls in flight and returns.
pub async fn serve(listener: Listener, routes: Routes, shutdown: impl Future<Output = ()> + Send) -> Result<(), Error> {
    let admission = Admission::new(routes);
    let admitting = admission.clone();
    let service = tower::service_fn(move |request| admitting.call(request));
    let stop_accepting = Notify::new();
    let server = Server::builder()
        // With a limit on streams, clients would queue their calls where `Admission` cannot refuse them.
        .max_concurrent_streams(None)
        .http2_max_pending_accept_reset_streams(Some(MAX_CANCELLED_UNSEEN))
        .max_frame_size(MAX_FRAME_BYTES as u32)
        .serve_with_incoming_shutdown(service, listener.then(accepted), stop_accepting.notified());
    let drained = async {
        shutdown.await;
        stop_accepting.notify_one();
        admission.drain().await;
        tokio::time::sleep(LINGER).await;
    };
    let outcome = tokio::select! {
        outcome = server => outcome,
        () = drained => Ok(()),
    };
    // The server ends with its last connection, and work whose caller has hung up may still be tidying.
    admission.drain().await;
    Ok(outcome?)
}

async fn accepted(socket: io::Result<UnixStream>) -> io::Result<ClientStream> {
    if let Err(error) = &socket {
        // Running out of descriptors lasts a while, and tonic would retry in a tight loop.
        tracing::warn!(%error, "cannot accept a connection");
        tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
    }
    socket.map(ClientStream::new)
}
