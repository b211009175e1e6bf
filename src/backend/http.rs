//! What the backends that talk to a REST API have in common.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::ClientBuilder;
use secrecy::{ExposeSecret, SecretString};

/// Follows no redirect, so that credentials go only where they were meant to.
pub fn client() -> ClientBuilder {
    // This fails only if it has been done already.
    let _ = super::peers::crypto_provider().install_default();
    let agent = concat!("stowage/", env!("CARGO_PKG_VERSION"));
    ClientBuilder::new().user_agent(agent).redirect(reqwest::redirect::Policy::none())
}

/// The error with all its causes, and without its URL, which may hold a password.
pub fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// A token, a certificate or a key.
pub enum Secret {
    Given(SecretString),
    /// Read at each request, so that it can be replaced.
    File(PathBuf),
}

/// Each backend words this in its own way.
pub(super) struct Unreadable {
    pub path: PathBuf,
    pub cause: std::io::Error,
}

impl Secret {
    /// Without the byte order mark and the white space that editors put around it.
    pub(super) fn read(&self) -> Result<SecretString, Unreadable> {
        let text = match self {
            Self::Given(text) => text.clone(),
            Self::File(path) => {
                std::fs::read_to_string(path).map_err(|cause| Unreadable { path: path.clone(), cause })?.into()
            }
        };
        Ok(text.expose_secret().trim_start_matches('\u{feff}').trim().into())
    }
}

/// Whether it can go into an `Authorization` header as one word.
pub fn is_token(text: &SecretString) -> bool {
    let text = text.expose_secret();
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic())
}

/// Pauses that double, each lengthened by up to a quarter so that callers who failed together do not retry together.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        self.next = (self.next * 2).min(self.longest);
    }
}
