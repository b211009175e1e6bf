//! Counts the calls in flight, and refuses those for which there is no room.

use std::convert::Infallible;
use std::sync::Arc;

use http::{Request, Response};
use tokio::sync::watch;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::csi::call::watch_until_handled;

/// The largest request that a service decodes.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// How many calls may run at once, over all connections. Identity calls are exempt, so a busy driver still passes its
/// health checks.
pub const MAX_CALLS_IN_FLIGHT: usize = 256;

#[derive(Clone)]
pub struct Admission {
    routes: Routes,
    load: watch::Sender<Load>,
}

#[derive(Default)]
struct Load {
    limited: usize,
    exempt: usize,
    draining: bool,
}

impl Load {
    fn count(&mut self, exempt: bool) -> &mut usize {
        if exempt { &mut self.exempt } else { &mut self.limited }
    }
}

impl Admission {
    pub fn new(routes: Routes) -> Self {
        Self { routes: routes.prepare(), load: watch::Sender::default() }
    }

    /// Refuses new calls from now on, and waits for those in flight.
    pub async fn drain(&self) {
        self.load.send_modify(|load| load.draining = true);
        // This fails only once every sender is gone, and `self` holds one.
        let _ = self.load.subscribe().wait_for(|load| load.limited + load.exempt == 0).await;
    }

    fn admit(&self, path: &str) -> Result<Slot, Status> {
        let exempt = path.starts_with("/csi.v1.Identity/");
        let mut verdict = Ok(());
        self.load.send_modify(|load| {
            if load.draining {
                verdict = Err(Status::unavailable("stowage is shutting down; retry once it is back"));
            } else if !exempt && load.limited >= MAX_CALLS_IN_FLIGHT {
                verdict = Err(Status::resource_exhausted(format!(
                    "the limit of {MAX_CALLS_IN_FLIGHT} calls in flight is reached; retry once some have finished"
                )));
            } else {
                *load.count(exempt) += 1;
            }
        });
        verdict.map(|()| Slot { load: self.load.clone(), exempt })
    }

    pub fn call(&self, mut request: Request<Body>) -> impl Future<Output = Result<Response<Body>, Infallible>> + use<> {
        let path = request.uri().path().to_owned();
        let (slot, routes) = (self.admit(&path), self.routes.clone());
        let response = async move {
            match slot.map(Arc::new) {
                Ok(slot) => {
                    request.extensions_mut().insert(slot.clone());
                    routes.oneshot(request).await.unwrap_or_else(|never| match never {})
                }
                Err(status) => status.into_http(),
            }
        };
        async move { Ok(watch_until_handled(&path, response).await) }
    }
}

/// One call's share of the load, given back when the call ends or its caller hangs up.
///
/// Each request's extensions hold its slot. Work that outlasts the handler keeps the slot, so a shutdown waits for it.
pub struct Slot {
    load: watch::Sender<Load>,
    exempt: bool,
}

impl Slot {
    /// Completes when the driver starts to shut down.
    pub async fn shutdown(&self) {
        let _ = self.load.subscribe().wait_for(|load| load.draining).await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.load.send_modify(|load| *load.count(self.exempt) -= 1);
    }
}
