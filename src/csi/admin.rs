//! The service behind stowage's own commands. It shares the CSI socket, and so its permissions.

use std::sync::Arc;

use tonic::Request;

use super::call::{Answer, Call};
use crate::admin::Admin;
use crate::admin::protocol::Message;

mod proto {
    tonic::include_proto!("stowage.admin");
}

pub use proto::Json;
pub use proto::admin_client::AdminClient;
pub(super) use proto::admin_server::AdminServer;

pub(super) struct Service(pub Arc<Admin>);

#[tonic::async_trait]
impl proto::admin_server::Admin for Service {
    async fn ask(&self, request: Request<Json>) -> Answer<Json> {
        let request = super::request::from_json::<Message>(&request.into_inner().text);
        let call = Call::new(request.as_ref().map_or("AdminAsk", Message::method));
        call.run(async { Ok(Json { text: self.0.answer(request?).await?.get().into() }) }).await
    }
}
