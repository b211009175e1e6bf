//! The service behind `stowage volume export` and `import`.
//!
//! A transfer runs in its own task. A hang-up or a shutdown asks that task to end, but does not cancel it.

use std::sync::Arc;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{self, BoxStream, StreamExt};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::call::{Answer, Call};
use super::request::from_json;
use super::transport::Slot;
use crate::admin::Admin;
use crate::transfer::{self, ExportRequest, ImportRequest};
use crate::volume::{self, Error, TransferError};

mod proto {
    tonic::include_proto!("stowage.transfer");
}

pub use proto::Frame;
pub use proto::transfer_client::TransferClient;
use proto::transfer_server::Transfer;
pub(super) use proto::transfer_server::TransferServer;

impl Frame {
    pub fn of_json(value: &impl Serialize) -> serde_json::Result<Self> {
        Ok(Self { json: serde_json::to_vec(value)?, data: Vec::new() })
    }

    pub fn of_data(data: Vec<u8>) -> Self {
        Self { json: Vec::new(), data }
    }
}

type Frames = BoxStream<'static, Result<Frame, Status>>;

pub(super) struct Service(pub Arc<Admin>);

#[tonic::async_trait]
impl Transfer for Service {
    type ExportStream = Frames;
    type GetFileStream = Frames;

    async fn export(&self, request: Request<Frame>) -> Answer<Frames> {
        let (admin, parsed) = (self.0.clone(), from_json::<ExportRequest>(&request.get_ref().json));
        let call = Call::on("AdminExport", parsed.as_ref().map_or("", |request| request.subject.named()));
        download(&request, call, |out, interruption| async move {
            transfer::export(&admin, parsed?, out, interruption).await
        })
    }

    async fn get_file(&self, request: Request<Frame>) -> Answer<Frames> {
        let (admin, parsed) = (self.0.clone(), from_json(&request.get_ref().json));
        let work = |out, interruption| async move { transfer::get_file(&admin, parsed?, out, interruption).await };
        download(&request, Call::new("AdminBackups"), work)
    }

    async fn import(&self, request: Request<Streaming<Frame>>) -> Answer<Frame> {
        let (admin, slot) = (self.0.clone(), request.extensions().get().cloned());
        let (present, caller) = oneshot::channel();
        let mut frames = request.into_inner();
        let request = from_json::<ImportRequest>(&frames.message().await?.unwrap_or_default().json);
        let call = Call::on("AdminImport", request.as_ref().map_or("", |request| &request.name));
        let task = tokio::spawn(call.run(async move {
            // A stream that breaks off has merely ended, and the archive shows whether it is whole.
            let data = stream::unfold(frames, async |mut frames| Some((frames.message().await.ok()??.data, frames)));
            let report = transfer::import(&admin, request?, data, interruption(&slot, caller)).await?;
            Ok(Frame::of_json(&report)?)
        }));
        outcome(task, present).await
    }
}

/// Gives the data that `work` sends, and then its report.
fn download<T: Serialize, F: Future<Output = volume::Result<T>> + Send + 'static>(
    request: &Request<Frame>,
    call: Call,
    work: impl FnOnce(mpsc::Sender<Vec<u8>>, BoxFuture<'static, TransferError>) -> F,
) -> Answer<Frames> {
    let (slot, (present, caller), (sender, data)) =
        (request.extensions().get::<Arc<Slot>>().cloned(), oneshot::channel(), mpsc::channel(1));
    let work = work(
        sender,
        Box::pin({
            let slot = slot.clone();
            async move { interruption(&slot, caller).await }
        }),
    );
    let task = tokio::spawn(call.run(async move {
        let _slot = slot;
        Ok(Frame::of_json(&work.await?)?)
    }));
    let data = ReceiverStream::new(data).map(Frame::of_data).map(Ok);
    let report = stream::once(async { outcome(task, present).await.map(Response::into_inner) });
    Ok(Response::new(data.chain(report).boxed()))
}

/// The task keeps the `slot` until it ends, so that the driver does not exit under it.
async fn interruption(slot: &Option<Arc<Slot>>, caller: oneshot::Receiver<()>) -> TransferError {
    tokio::select! {
        Some(()) = OptionFuture::from(slot.as_deref().map(Slot::shutdown)) => TransferError::Stopping,
        _ = caller => TransferError::HungUp,
    }
}

/// A hang-up drops this future and with it `_present`, which tells the task.
async fn outcome(task: JoinHandle<Answer<Frame>>, _present: oneshot::Sender<()>) -> Answer<Frame> {
    task.await.map_err(|panic| Status::internal(Error::from(panic).to_string()))?
}
