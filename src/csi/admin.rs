//! The service behind stowage's own commands. It shares the CSI socket, and so its permissions.

use std::sync::Arc;

use tonic::Request;

use super::call::{Answer, Call};
use crate::admin::Admin;
use crate::admin::protocol::Message;
use crate::volume::Error;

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
        let request = serde_json::from_slice::<Message>(&request.into_inner().text);
        let call = Call::new(request.as_ref().map_or("AdminAsk", Message::method));
        call.run(async {
            let unknown = |_| Error::Unsupported("the driver does not know this request; upgrade it".into());
            Ok(Json { text: self.0.answer(request.map_err(unknown)?).await?.get().into() })
        })
        .await
    }
}
