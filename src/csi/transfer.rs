//! The service behind `stowage volume export` and `import`.

use std::sync::Arc;

use tonic::service::Routes;

use crate::admin::Admin;

pub(super) fn add_to(routes: Routes, _admin: Arc<Admin>) -> Routes {
    routes
}
