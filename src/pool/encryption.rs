//! The keys of a pool's encrypted volumes, and opening a volume with them.

use std::fs::File;
use std::path::Path;

use secrecy::{ExposeSecret, SecretString};

use super::{Entry, OpenPool};
use crate::host::luks::{self, Version};
use crate::host::{device_mapper, files, tree};
use crate::node::{Decrypted, Encryption, PASSPHRASE};
use crate::volume::{Disk, Error, Result, secrets_in};

/// The first is the current one.
struct Keys(Vec<SecretString>);

impl Keys {
    fn parse(text: &str) -> std::result::Result<Self, String> {
        Ok(Self(secrets_in(text)?.into_iter().map(SecretString::from).collect()))
    }

    fn in_file(file: &Path) -> std::result::Result<Self, String> {
        let text = files::read_text(file).map_err(|cause| format!("cannot be read ({cause})"));
        let fix = "put the key there, or, if no volume has one yet, make one with: openssl rand -hex 32";
        text.and_then(|text| Self::parse(&text)).map_err(|problem| format!("the key file {file:?} {problem}; {fix}"))
    }
}

/// The error names the cause and the fix.
pub fn check_key_file(file: &Path) -> std::result::Result<(), String> {
    Keys::in_file(file).map(drop)
}

impl OpenPool<'_> {
    /// The disk as a workload sees it. With no secret, a view that is open is joined: only staging may have the secret.
    pub(super) fn decrypt(
        &self,
        volume: &Entry,
        disk: Box<dyn Disk>,
        secret: Option<&SecretString>,
    ) -> Result<Box<dyn Disk>> {
        if !volume.record.encrypted {
            return Ok(disk);
        }
        let id = &volume.volume_id()?;
        let encryption = Encryption { id, version: Version::Two, name: luks::name_over(disk.device().name()) };
        let mapping = match encryption.find_open(&*disk)? {
            Some(open) if secret.is_none() => open,
            open => {
                let Keys(keys) =
                    self.keys_for(secret).map_err(|reason| Error::Unsuitable { id: id.clone(), reason })?;
                let (key, earlier) = keys.split_first().ok_or(Error::Missing("key"))?;
                let mapping = encryption.unlock(&*disk, key, earlier)?;
                if open.is_none() {
                    device_mapper::remove_when_closed(&encryption.name)?;
                }
                mapping
            }
        };
        Ok(Box::new(Decrypted::new(mapping, disk)?))
    }

    /// The two sources are never mixed, or a mistyped secret would take the place of the file's key.
    fn keys_for(&self, secret: Option<&SecretString>) -> std::result::Result<Keys, String> {
        match (secret, &self.pool.key_file) {
            (Some(secret), _) => Keys::parse(secret.expose_secret())
                .map_err(|problem| format!("its {PASSPHRASE} {problem}; make one with: openssl rand -hex 32")),
            (None, Some(file)) => Keys::in_file(file),
            (None, None) => Err(format!(
                "it is encrypted, and no key was given; give its {PASSPHRASE} in the node-stage secret, or start its \
                 node's driver with --encryption-key-file"
            )),
        }
    }
}

/// For an image that was said to be encrypted already. A volume that was never mounted has no header yet.
pub fn check_is_ciphertext(image: &File) -> Result<()> {
    if luks::is_on(image)? || tree::is_blank(image)? {
        return Ok(());
    }
    Err(Error::Unsupported("the image is marked as encrypted, but has no LUKS header; export it again".into()))
}
