//! Restic's encryption, of files and of blobs.

use aes256ctr_poly1305aes::Aes256CtrPoly1305Aes;
use aes256ctr_poly1305aes::aead::Aead;
use bytes::Bytes;
use rustic_core::repofile::MasterKey;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{self, Context};
use crate::volume::{BackupError, Result};

const KEY_BYTES: usize = 64;
const NONCE_BYTES: usize = 16;
/// The first byte of a file of JSON that is compressed.
const COMPRESSED: u8 = 2;

pub struct Cipher(Aes256CtrPoly1305Aes);

impl Cipher {
    pub fn new(key: &[u8]) -> Result<Self> {
        let key = <&[u8; KEY_BYTES]>::try_from(key).map_err(|_| BackupError::Damaged("its key is malformed".into()))?;
        Ok(Self(Aes256CtrPoly1305Aes::new(key.into())))
    }

    pub fn of(key: &MasterKey) -> Result<Self> {
        Self::new(&[&key.encrypt[..], &key.mac.k, &key.mac.r].concat())
    }

    pub fn seal(&self, value: &impl Serialize) -> Result<Bytes> {
        self.seal_bytes(&serde_json::to_vec(value)?)
    }

    pub fn seal_compressed(&self, value: &impl Serialize) -> Result<Bytes> {
        let mut stored = vec![COMPRESSED];
        zstd::stream::copy_encode(&*serde_json::to_vec(value)?, &mut stored, 1).doing(|| "compress an index".into())?;
        self.seal_bytes(&stored)
    }

    pub fn seal_bytes(&self, plain: &[u8]) -> Result<Bytes> {
        let nonce: [u8; NONCE_BYTES] = host::random_bytes()?;
        let sealed = self.0.encrypt(&nonce.into(), plain);
        Ok([&nonce[..], &sealed.map_err(|_| BackupError::Damaged("its key does not encrypt".into()))?].concat().into())
    }

    /// `None` if it has been changed, or is of another key.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        self.0.decrypt(nonce.into(), rest).ok()
    }

    pub fn open_json<T: DeserializeOwned>(&self, sealed: &[u8]) -> Option<T> {
        match &self.open(sealed)?[..] {
            [COMPRESSED, rest @ ..] => serde_json::from_slice(&zstd::decode_all(rest).ok()?).ok(),
            plain => serde_json::from_slice(plain).ok(),
        }
    }
}
