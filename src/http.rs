//! What the clients of HTTP APIs have in common.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::ExponentialBuilder;
use reqwest::ClientBuilder;
use secrecy::{ExposeSecret, SecretString};

/// Follows no redirect, so that credentials go only where they were meant to.
pub fn client() -> ClientBuilder {
    // This fails only if it has been done already.
    let _ = crate::peers::crypto_provider().install_default();
    let agent = concat!("stowage/", env!("CARGO_PKG_VERSION"));
    ClientBuilder::new().user_agent(agent).redirect(reqwest::redirect::Policy::none())
}

/// The error with all its causes, and without its URL, which may hold a password.
pub fn explain(error: reqwest::Error) -> String {
    crate::causes::explain(&error.without_url())
}

/// A token, a certificate or a key.
pub enum Secret {
    Given(SecretString),
    /// Read at each request, so that it can be replaced.
    File(PathBuf),
}

impl Secret {
    /// Strips the byte order mark and the white space that editors add.
    pub fn read<E>(&self, unreadable: impl FnOnce(&Path, io::Error) -> E) -> Result<SecretString, E> {
        let text = match self {
            Self::Given(text) => text.clone(),
            Self::File(path) => crate::host::files::read_text(path).map_err(|cause| unreadable(path, cause))?.into(),
        };
        Ok(text.expose_secret().trim_start_matches('\u{feff}').trim().into())
    }
}

/// Whether it can go into an `Authorization` header as one word.
pub fn is_token(text: &SecretString) -> bool {
    let text = text.expose_secret();
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic())
}

/// Pauses that double without end. They have jitter, so that callers who failed together do not retry together.
pub fn backoff(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).with_jitter().without_max_times()
}
