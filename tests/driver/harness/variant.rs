//! What stands in for images in a test: the guest runs the same tests on logical volumes, and with encryption.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Result, bail, ensure};

use super::{DriverBuilder, GIB, Kind, Sandbox, ThinPool};

/// Chooses for all tests: `thin` or `encrypted`.
const VARIABLE: &str = "TEST_VARIANT";

/// Each test has a process of its own.
static CHOSEN: OnceLock<Variant> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variant {
    Plain,
    Thin,
    Encrypted,
}

impl Variant {
    pub const KEY: &str = "the key of this test's volumes";

    pub fn current() -> Self {
        CHOSEN.get().copied().unwrap_or(Self::Plain)
    }

    pub(super) fn choose_by_variable(sandbox: &Sandbox) -> Result<()> {
        match env::var(VARIABLE).unwrap_or_default().as_str() {
            "" => Ok(()),
            "thin" => Self::choose_thin(sandbox, 2 * GIB).map(drop),
            "encrypted" => Self::choose_encrypted(sandbox).map(drop),
            other => bail!("{VARIABLE} is {other}; set it to thin or encrypted"),
        }
    }

    pub fn choose_thin(sandbox: &Sandbox, bytes: i64) -> Result<ThinPool> {
        ensure!(CHOSEN.set(Self::Thin).is_ok(), "a test has one variant");
        ThinPool::create(sandbox, bytes)
    }

    /// Returns the key file.
    pub fn choose_encrypted(sandbox: &Sandbox) -> Result<PathBuf> {
        ensure!(CHOSEN.set(Self::Encrypted).is_ok(), "a test has one variant");
        fs::write(key_file(sandbox), format!("{}\n", Self::KEY))?;
        Ok(key_file(sandbox))
    }

    /// Directories stay as they are.
    pub(super) fn of(kind: Kind) -> Self {
        if kind.has_device() { Self::current() } else { Self::Plain }
    }

    pub(super) fn equip(self, sandbox: &Sandbox, driver: DriverBuilder) -> DriverBuilder {
        match self {
            Self::Plain => driver,
            Self::Thin => driver.flags([ThinPool::flag(sandbox)]),
            Self::Encrypted => driver.env("STOWAGE_ENCRYPTION_KEY_FILE", key_file(sandbox)),
        }
    }

    /// The folder with its volumes' records.
    pub(super) fn pool(self, default: &Path) -> PathBuf {
        if self == Self::Thin { default.join("pools/lvm") } else { default.into() }
    }
}

fn key_file(sandbox: &Sandbox) -> PathBuf {
    sandbox.path("volumes.key")
}
