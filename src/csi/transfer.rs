//! The service behind `stowage volume export` and `import`.
//!
//! A transfer runs in a task of its own, which a hang-up or a shutdown asks to end and does not cancel.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;

use tonic::{Request, Response, Status, Streaming};

use super::call::{Answer, Call};
use super::transport::Slot;
use crate::admin::Admin;
use crate::transfer::{self, ExportRequest, ImportRequest};
use crate::volume::{Error, Result, TransferError};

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

    fn request<T: DeserializeOwned>(&self) -> Result<T> {
        let unknown = |_| Error::Unsupported("the driver does not know this request; upgrade it".into());
        serde_json::from_slice(&self.json).map_err(unknown)
    }
}

pub(super) struct Service(pub Arc<Admin>);

#[tonic::async_trait]
impl Transfer for Service {
    type ExportStream = BoxStream<'static, std::result::Result<Frame, Status>>;

    async fn export(&self, request: Request<Frame>) -> Answer<Self::ExportStream> {
        let (admin, (watch, present)) = (self.0.clone(), Watch::over(&request));
        let (sender, data) = mpsc::channel(1);
        let request = request.get_ref().request::<ExportRequest>();
        let call = Call::on("AdminExport", request.as_ref().map_or("", |request| request.subject.named()));
        let task = tokio::spawn(call.run(async move {
            let Watch { slot, caller } = watch;
            let report = transfer::export(&admin, request?, sender, interruption(&slot, caller)).await?;
            Ok(Frame::of_json(&report)?)
        }));
        let data = ReceiverStream::new(data).map(Frame::of_data).map(Ok);
        let report = stream::once(async { outcome(task, present).await.map(Response::into_inner) });
        Ok(Response::new(data.chain(report).boxed()))
    }

    async fn import(&self, request: Request<Streaming<Frame>>) -> Answer<Frame> {
        let (admin, (watch, present)) = (self.0.clone(), Watch::over(&request));
        let mut frames = request.into_inner();
        let request = frames.message().await?.unwrap_or_default().request::<ImportRequest>();
        let call = Call::on("AdminImport", request.as_ref().map_or("", |request| &request.name));
        let task = tokio::spawn(call.run(async move {
            // A stream that breaks off has merely ended, and the archive shows whether it is whole.
            let data = stream::unfold(frames, async |mut frames| Some((frames.message().await.ok()??.data, frames)));
            let Watch { slot, caller } = watch;
            let report = transfer::import(&admin, request?, data, interruption(&slot, caller)).await?;
            Ok(Frame::of_json(&report)?)
        }));
        outcome(task, present).await
    }
}

/// What can end a transfer early.
struct Watch {
    /// While this is kept, the driver does not exit.
    slot: Option<Arc<Slot>>,
    caller: oneshot::Receiver<()>,
}

/// Dropped when the caller hangs up.
type Present = oneshot::Sender<()>;

impl Watch {
    fn over<T>(request: &Request<T>) -> (Self, Present) {
        let (present, caller) = oneshot::channel();
        (Self { slot: request.extensions().get().cloned(), caller }, present)
    }
}

async fn interruption(slot: &Option<Arc<Slot>>, caller: oneshot::Receiver<()>) -> TransferError {
    tokio::select! {
        Some(()) = OptionFuture::from(slot.as_deref().map(Slot::shutdown)) => TransferError::Stopping,
        _ = caller => TransferError::HungUp,
    }
}

async fn outcome(task: JoinHandle<Answer<Frame>>, _present: Present) -> Answer<Frame> {
    task.await.map_err(|panic| Status::internal(Error::from(panic).to_string()))?
}
