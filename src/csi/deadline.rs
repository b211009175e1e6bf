//! Answers a caller before its deadline passes, when the copy that it waits for will take longer.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tonic::Request;

use crate::volume::{ControllerBackend, Error, JobKind, Name, Result};

/// This leaves time to ask for the jobs even while a node hangs.
const LONGEST_MARGIN: Duration = Duration::from_secs(5);
/// How often to look for a job that had not begun at the first look.
const POLL: Duration = Duration::from_millis(500);

/// When to stop waiting for a job. `None` for a caller that waits for as long as it takes.
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn of<T>(request: &Request<T>) -> Self {
        let timeout = request.metadata().get("grpc-timeout").and_then(|value| parse(value.to_str().ok()?));
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout - LONGEST_MARGIN.min(timeout / 4))))
    }

    /// Gives the outcome of `work`, or [`Error::StillCopying`] if time runs out while a job makes `name`.
    pub async fn limit<T>(
        self,
        backend: &dyn ControllerBackend,
        kind: JobKind,
        name: &Name,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let overdue = async {
            let Some(instant) = self.0 else { return pending().await };
            sleep_until(instant).await;
            loop {
                match backend.jobs().await.into_iter().find(|job| job.kind == kind && job.subject == name.as_str()) {
                    Some(job) => return job,
                    None => sleep(POLL).await,
                }
            }
        };
        tokio::select! {
            // An outcome that has arrived is not kept for the next caller, so it must reach this one.
            biased;
            outcome = work => outcome,
            job = overdue => Err(Error::StillCopying(job)),
        }
    }
}

/// The format is that of <https://github.com/grpc/grpc/blob/master/doc/PROTOCOL-HTTP2.md#requests>.
fn parse(timeout: &str) -> Option<Duration> {
    let (digits, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(60 * 60),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_every_unit_and_a_malformed_one_is_none() {
        assert_eq!(parse("2H"), Some(Duration::from_secs(7200)));
        for text in ["2M", "120S", "120000m", "120000000u"] {
            assert_eq!(parse(text), Some(Duration::from_secs(120)), "{text}");
        }
        assert_eq!(parse("5000n"), Some(Duration::from_micros(5)));
        for text in ["", "S", "5", "5s", "-5S", "5é", "99999999999H"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
