//! A backup repository for drivers to use, and the real restic to judge it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use aes256ctr_poly1305aes::Aes256CtrPoly1305Aes;
use aes256ctr_poly1305aes::aead::Aead;
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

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
    /// The master key of [`Self::with_cheap_key`].
    pub const CHEAP_KEY: [u8; 64] = [4; 64];

    /// In the sandbox's folder `repository`, which starts out empty.
    pub fn folder(sandbox: &Sandbox) -> Result<Self> {
        Self::at(sandbox, &sandbox.folder("repository")?.to_string_lossy())
    }

    /// Like [`Self::folder`], but it has been made already, with a key that takes no time to derive. In the guest, the
    /// usual key would take many seconds at each opening.
    pub fn with_cheap_key(sandbox: &Sandbox) -> Result<Self> {
        let (master, salt, mut derived) = (Self::CHEAP_KEY, [1; 64], [0; 64]);
        let cost = scrypt::Params::new(1, 1, 1).ok().context("a bad cost")?;
        scrypt::scrypt(Self::PASSWORD.as_bytes(), &salt, &cost, &mut derived).ok().context("no key")?;
        let seal = |key: &[u8; 64], value: Value| {
            let (cipher, nonce) = (Aes256CtrPoly1305Aes::new(key.into()), [2; 16]);
            let sealed = cipher.encrypt(&nonce.into(), value.to_string().as_bytes());
            anyhow::Ok([&nonce[..], &sealed.ok().context("cannot encrypt")?].concat())
        };
        let text = |bytes: &[u8]| BASE64_STANDARD.encode(bytes);
        let mac = json!({"k": text(&master[32..48]), "r": text(&master[48..])});
        let data = seal(&derived, json!({"encrypt": text(&master[..32]), "mac": mac}))?;
        let key =
            json!({"kdf": "scrypt", "N": 2, "r": 1, "p": 1, "salt": text(&salt), "data": text(&data)}).to_string();
        let config = json!({"version": 2, "id": hex::encode([3; 32]), "chunker_polynomial": "3da3358b4dc173"});
        for folder in ["data", "index", "keys", "locks", "snapshots"] {
            sandbox.folder(format!("repository/{folder}"))?;
        }
        fs::write(sandbox.path("repository/keys").join(hex::encode(digest(&SHA256, key.as_bytes()))), key)?;
        fs::write(sandbox.path("repository/config"), seal(&master, config)?)?;
        Self::folder(sandbox)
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
