//! What a snapshot class asks for, in the upstream driver's spellings.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::SignedDuration;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::ids::{Remote, RemoteKind};
use crate::volume::{Error, Parameters, Result};

const PREFIX: &str = "snap.linstor.csi.linbit.com/";

/// Where a snapshot is sent, and how.
pub struct Shipping {
    /// `type` and `remote-name`.
    pub remote: Remote,
    /// `delete-local`: the cluster keeps no copy once the remote has one.
    pub deletes_local: bool,
    /// `allow-incremental`. `None` makes every backup a full one.
    pub chain: Option<ChainLimits>,
    /// `linstor-target-storage-pool`.
    pub target_pool: Option<String>,
    /// The settings of a remote that does not exist yet, under LINSTOR's names.
    settings: Value,
    /// `access-key` and `secret-key`.
    keys: Option<(SecretString, SecretString)>,
}

/// When a chain of incremental backups gives way to a full one.
pub struct ChainLimits {
    /// `max-increments`.
    pub increments: Option<usize>,
    /// `full-snapshot-after`, such as `168h`.
    pub age: Option<Duration>,
}

impl Shipping {
    /// `None` for a snapshot that stays in the cluster.
    pub fn parse(given: Parameters, mut secrets: BTreeMap<String, SecretString>) -> Result<Option<Self>> {
        let mut given = given.with_optional_prefix(PREFIX);
        let kind = given.take("type", "InCluster, S3 or Linstor", RemoteKind::parse)?.flatten();
        let name = given.take_exact("remote-name", Remote::SYNTAX, Remote::parse_name)?;
        let deletes_local = given.take_switch("delete-local")?.unwrap_or(false);
        let is_incremental = given.take_switch("allow-incremental")?.unwrap_or(false);
        let increments = given.take("max-increments", "a number, or 0 for no limit", |text| text.parse().ok())?;
        let age = given.take("full-snapshot-after", "a time such as 168h, or 0 for no limit", duration)?;
        let (increments, age) = (increments.filter(|&count| count > 0), age.filter(|age| !age.is_zero()));
        let path_style = given.take_switch("s3-use-path-style")?.unwrap_or(false);
        let mut text = |name| given.take_exact(name, "", |text| Some(text.to_owned()));
        let s3 = json!({
            "endpoint": text("s3-endpoint")?, "bucket": text("s3-bucket")?, "region": text("s3-signing-region")?,
            "use_path_style": path_style,
        });
        let cluster = json!({ "url": text("linstor-target-url")?, "cluster_id": text("linstor-target-cluster-id")? });
        let target_pool = text("linstor-target-storage-pool")?;
        given.without_foreign().finish()?;

        let bad = |name, expected| Err(Error::BadParameter { name: format!("{PREFIX}{name}"), expected });
        let remote = match (kind, name) {
            (None, _) if deletes_local => return bad("delete-local", "it only with the type S3 or Linstor"),
            (None, _) => return Ok(None),
            (Some(_), None) => return bad("remote-name", "the LINSTOR remote that is to get the snapshot"),
            (Some(kind), Some(name)) => Remote { kind, name },
        };
        Ok(Some(Self {
            settings: if remote.kind == RemoteKind::S3 { s3 } else { cluster },
            keys: secrets.remove("access-key").zip(secrets.remove("secret-key")),
            chain: is_incremental.then_some(ChainLimits { increments, age }),
            remote,
            deletes_local,
            target_pool,
        }))
    }

    /// The request that creates the remote. It holds the keys.
    pub fn new_remote(&self) -> Result<Value> {
        let lacking = |what: &str| {
            let name = &self.remote.name;
            Error::Unsupported(format!("LINSTOR has no remote {name:?}; create it, or give the snapshot class {what}"))
        };
        let mut request = self.settings.clone();
        let has_all = |names: &[&str]| names.iter().all(|name| !self.settings[name].is_null());
        match (self.remote.kind, &self.keys) {
            (RemoteKind::S3, Some((access, secret))) if has_all(&["endpoint", "bucket", "region"]) => {
                request["access_key"] = access.expose_secret().trim().into();
                request["secret_key"] = secret.expose_secret().trim().into();
            }
            (RemoteKind::S3, _) => {
                return Err(lacking(
                    "s3-endpoint, s3-bucket, s3-signing-region, and a secret with access-key and secret-key",
                ));
            }
            (RemoteKind::Linstor, _) if has_all(&["url"]) => {}
            (RemoteKind::Linstor, _) => return Err(lacking("linstor-target-url")),
        }
        request["remote_name"] = self.remote.name.as_str().into();
        Ok(request)
    }
}

fn duration(text: &str) -> Option<Duration> {
    if text == "0" { Some(Duration::ZERO) } else { text.parse::<SignedDuration>().ok()?.try_into().ok() }
}
