//! Whether this process can use the API server, as its own requests last showed.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use http::StatusCode;
use kube::runtime::watcher::{self, Event};

use crate::causes;
use crate::volume::Mutex;

/// A watch that recovers gives no sign until an object changes, and one that keeps failing does so within a minute.
const PROBLEM_LIFETIME: Duration = Duration::from_secs(75);
/// The use that every controller makes all the time, whether or not it leads.
pub const LEASE: &str = "its Lease";

/// The latest problem of each use that has one.
static PROBLEMS: Mutex<BTreeMap<String, (Instant, String)>> = Mutex::new(BTreeMap::new());

fn problems() -> MutexGuard<'static, BTreeMap<String, (Instant, String)>> {
    PROBLEMS.lock()
}

/// Why the controller cannot do its work. Always `None` in a process that has no use for the API server.
pub fn obstacle() -> Option<String> {
    let problems = problems();
    let current = problems.iter().filter(|(_, (seen, _))| seen.elapsed() < PROBLEM_LIFETIME);
    let (what, (_, problem)) = current.max_by_key(|(_, (seen, _))| *seen)?;
    Some(format!("the controller cannot use {what}: {problem}"))
}

/// Keeps a controller from counting as ready before its first answer.
pub fn expect_use() {
    note(LEASE, Some("the Kubernetes API has not answered yet".into()));
}

pub fn note(what: &str, problem: Option<String>) {
    match problem {
        Some(problem) => problems().insert(what.into(), (Instant::now(), problem)),
        None => problems().remove(what),
    };
}

/// For a watch that the controller cannot work without. A lost connection shows in the lease, and ends sooner there.
pub fn note_watch<K>(url: &str, event: &Result<Event<K>, watcher::Error>) {
    match event {
        // This comes before each try at a list.
        Ok(Event::Init) => {}
        Ok(_) => note(url, None),
        Err(error @ watcher::Error::InitialListFailed(_)) => note(url, Some(describe_watch(error))),
        Err(error) if status_of(error).is_some_and(|status| status.code == StatusCode::FORBIDDEN) => {
            note(url, Some(describe_watch(error)));
        }
        Err(_) => {}
    }
}

/// With all its causes, and with the fix if that is the operator's to make.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.code == StatusCode::UNAUTHORIZED => {
            format!("{}; check the token of the controller's service account", status.message)
        }
        kube::Error::Api(status) => status.message.clone(),
        kube::Error::Service(cause) => format!(
            "{}; check that the controller can reach the API server, and has the authority of its certificate",
            causes::explain(&**cause)
        ),
        other => causes::explain(other),
    }
}

pub fn describe_watch(error: &watcher::Error) -> String {
    match (status_of(error), request_error(error)) {
        (Some(status), _) if status.code == StatusCode::FORBIDDEN => {
            format!("{}; upgrade the chart, or add that right to the controller's roles", status.message)
        }
        (_, Some(cause)) => describe(cause),
        _ => causes::explain(error),
    }
}

fn request_error(error: &watcher::Error) -> Option<&kube::Error> {
    std::error::Error::source(error)?.downcast_ref()
}

fn status_of(error: &watcher::Error) -> Option<&kube::core::Status> {
    match (error, request_error(error)) {
        (watcher::Error::WatchError(status), _) | (_, Some(kube::Error::Api(status))) => Some(status),
        _ => None,
    }
}
