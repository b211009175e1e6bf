//! What the tests against a stand-in for a backend's API have in common.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::proto::GetPluginInfoRequest;
use super::{Driver, DriverBuilder};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs one of `tests/standins`, which keeps its volumes in `state`.
pub fn stand_in(name: &str, state: &Path) -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.arg(repository("tests/standins").join(name)).arg("--state").arg(state);
    command
}

/// For plain HTTP on loopback.
pub fn http_client() -> Result<reqwest::Client> {
    #[expect(deprecated, reason = "it is the provider that stowage is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?)
}

/// The socket is there before the driver has asked who it is.
pub fn ready(settings: DriverBuilder) -> Result<Driver> {
    let driver = settings.start()?;
    driver.call(GetPluginInfoRequest {})?;
    Ok(driver)
}
