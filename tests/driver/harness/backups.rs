//! A backup repository for drivers to use, and the real restic to judge it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{DriverBuilder, Sandbox, run};

#[derive(Clone, Debug)]
pub struct Repository {
    /// As `--backup-repository` and restic take it.
    pub location: String,
    pub password_file: PathBuf,
    pub credentials: Vec<(&'static str, String)>,
}

impl Repository {
    pub const PASSWORD: &str = "the password of the backups";

    /// In the sandbox's folder `repository`, which starts out empty.
    pub fn folder(sandbox: &Sandbox) -> Result<Self> {
        Self::at(sandbox, &sandbox.folder("repository")?.to_string_lossy())
    }

    pub fn at(sandbox: &Sandbox, location: &str) -> Result<Self> {
        let password_file = sandbox.path("backup.password");
        fs::write(&password_file, format!("{}\n", Self::PASSWORD))?;
        Ok(Self { location: location.into(), password_file, credentials: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.location)
    }

    /// Turns backups on with no schedule. The flag `--backup-schedule` gives one.
    pub fn on(&self, driver: DriverBuilder) -> DriverBuilder {
        let driver = driver
            .env("STOWAGE_BACKUP_REPOSITORY", &self.location)
            .env("STOWAGE_BACKUP_PASSWORD_FILE", &self.password_file)
            .env("STOWAGE_BACKUP_SCHEDULE", "off");
        self.credentials.iter().fold(driver, |driver, (name, value)| driver.env(name, value))
    }

    pub fn restic(&self) -> Command {
        let mut command = Command::new("restic");
        command.args(["--no-cache", "--repo", &self.location, "--password-file"]).arg(&self.password_file);
        command.envs(self.credentials.iter().cloned());
        command
    }

    /// Fails unless restic reads all data and finds no damage.
    pub fn expect_sound(&self) -> Result<()> {
        run(self.restic().args(["check", "--read-data", "--no-lock"])).map(drop)
    }
}
