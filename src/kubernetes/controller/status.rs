//! Writing down, in an object's status, how a call to the driver went.

use std::error::Error as _;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::metadata::Object;
use super::{Error, Result};
use crate::csi::NOTHING_MADE;

/// Merges `status` into the object's, unless another object has taken its name. Gives the object as it is afterwards.
pub async fn update<K: Object>(api: &Api<K>, object: &K, status: Value) -> Result<K> {
    patch(api, object, json!({ "metadata": { "uid": object.uid() }, "status": status })).await
}

pub async fn patch<K: Object>(api: &Api<K>, object: &K, change: Value) -> Result<K> {
    Ok(api.patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(change)).await?)
}

/// An error as attachments and snapshots carry it.
pub fn stamped(error: &Error) -> Value {
    json!({ "message": error.to_string(), "time": now() })
}

pub fn now() -> Time {
    Time(Timestamp::now())
}

/// The code of a call that is known to be over. `None` if the driver may be at work on it, or was never asked.
pub fn refusal(error: &Error) -> Option<Code> {
    let Error::Driver(status) = error else { return None };
    // A status with a source was made on this side, from a broken connection.
    let is_open = status.source().is_some()
        || matches!(status.code(), Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted);
    (!is_open).then(|| status.code())
}

/// Whether a refusal shows that the volume or snapshot does not exist. `is_repeat` says that an earlier call may have
/// made it.
pub fn settles(status: &Status, is_repeat: bool) -> bool {
    match status.code() {
        _ if status.source().is_some() => false,
        Code::InvalidArgument | Code::OutOfRange | Code::NotFound | Code::Unimplemented | Code::AlreadyExists => true,
        // These calls made nothing, but may have failed before looking for what an earlier call made.
        Code::ResourceExhausted
        | Code::FailedPrecondition
        | Code::PermissionDenied
        | Code::Unauthenticated
        | Code::DataLoss => !is_repeat || status.metadata().contains_key(NOTHING_MADE),
        _ => false,
    }
}
