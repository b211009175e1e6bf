//! The flags that turn backups on.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use clap::Args;

use crate::restic::Repository;
use crate::settings::{Result, path};
use crate::volume::{Error, Retention, Schedule};

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// A folder, s3:https://HOST/BUCKET/PREFIX or rest:https://HOST/PATH. Every volume is then backed up there.
    // It is parsed later, since an error from here would quote it, with any password.
    #[arg(long, env = "STOWAGE_BACKUP_REPOSITORY", value_name = "PLACE", hide_env_values = true)]
    backup_repository: Option<String>,

    /// A file with the password that encrypts the backups. Keep a copy outside the cluster.
    #[arg(long, env = "STOWAGE_BACKUP_PASSWORD_FILE", value_name = "FILE", value_parser = path)]
    backup_password_file: Option<PathBuf>,

    /// For volumes that do not choose their own: nightly, hourly, weekly, an interval, a cron line in UTC, or off.
    #[arg(long, env = "STOWAGE_BACKUP_SCHEDULE", value_name = "WHEN", default_value = "nightly", value_parser = policy::<Schedule>)]
    pub(super) backup_schedule: Schedule,

    /// Which scheduled backups to keep, for volumes that do not choose their own.
    #[arg(long, env = "STOWAGE_BACKUP_KEEP", value_name = "COUNTS", value_parser = policy::<Retention>)]
    #[arg(default_value = "7 last, 7 daily, 4 weekly, 6 monthly")]
    pub(super) backup_keep: Retention,
}

fn policy<T: FromStr<Err = Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| match error {
        Error::BadParameter { expected, .. } => format!("give {expected}"),
        other => other.to_string(),
    })
}

impl Flags {
    /// It opens nothing, since a repository that is away must not keep volumes from being mounted.
    pub fn repository(&self, lasting_folder: &Path) -> Result<Option<Arc<Repository>>> {
        let Some(text) = self.backup_repository.as_ref().filter(|text| !text.trim().is_empty()) else {
            return Ok(None);
        };
        let location = text.parse().map_err(|fix| format!("--backup-repository has a bad value; {fix}"))?;
        let password_file =
            self.backup_password_file.clone().ok_or("backups are encrypted; give --backup-password-file")?;
        Ok(Some(Repository::new(location, password_file, lasting_folder).into()))
    }
}
