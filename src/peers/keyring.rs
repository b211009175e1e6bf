//! The peer secrets, and the key pair that each stands for.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::pbkdf2;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;

use crate::host::files;
use crate::volume::{Mutex, digest, secrets_in};

/// Anyone who can connect learns the public key and can test guesses against it, so each guess is made slow.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).expect("not zero");
const SALT: &[u8] = b"stowage peer key 1";

/// What comes before the seed in an Ed25519 private key (RFC 8410, section 7).
const PKCS8_START: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Debug, thiserror::Error)]
#[error("the {whose} secret file {file:?} {problem}; write a secret into it with: openssl rand -hex 32")]
pub struct BadSecret {
    whose: &'static str,
    file: PathBuf,
    problem: String,
}

/// Every holder of a secret derives the same pair, and proves that it holds the secret by signing with it.
#[derive(Clone, Debug)]
pub struct PeerKey {
    pub pair: Arc<CertifiedKey>,
    /// Derived from the public key alone, and sent as the TLS server name.
    pub name: String,
}

impl PeerKey {
    fn derive(secret: &[u8]) -> Option<Self> {
        let mut seed = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, SALT, secret, &mut seed);
        let private = PrivatePkcs8KeyDer::from([&PKCS8_START[..], &seed].concat());
        let signer = rustls::crypto::ring::sign::any_eddsa_type(&private).ok()?;
        let public = signer.public_key()?.to_vec();
        let name = format!("k{}.stowage", digest(&hex::encode(&public)));
        Some(Self { pair: Arc::new(CertifiedKey::new(vec![public.into()], signer)), name })
    }

    pub fn has_public_key(&self, public: &[u8]) -> bool {
        self.pair.cert.iter().any(|own| own.as_ref() == public)
    }
}

/// The text of the file, or why it has none.
type Content = Result<String, String>;

/// Each line of the file is a secret or a comment. The file is read at each use. Two processes can talk if they share a
/// secret.
pub struct Keyring {
    /// `peer` or `controller`, for messages.
    whose: &'static str,
    file: PathBuf,
    last: Mutex<(Content, Vec<PeerKey>)>,
}

impl Keyring {
    /// For a process that has no peers.
    pub fn empty() -> Self {
        let file = PathBuf::new();
        Self { whose: "peer", last: Mutex::new((read(&file), Vec::new())), file }
    }

    pub fn load(file: PathBuf) -> Result<Self, BadSecret> {
        Self::load_as("peer", file)
    }

    pub fn load_as(whose: &'static str, file: PathBuf) -> Result<Self, BadSecret> {
        let content = read(&file);
        match derive_all(&content) {
            Ok(keys) => Ok(Self { whose, file, last: Mutex::new((content, keys)) }),
            Err(problem) => Err(BadSecret { whose, file, problem }),
        }
    }

    /// A file that has gone missing or bad, as in the middle of a rewrite, leaves the last good keys in force.
    pub fn keys(&self) -> Vec<PeerKey> {
        let mut last = self.last.lock();
        let content = read(&self.file);
        if content != last.0 {
            match derive_all(&content) {
                Ok(keys) => {
                    tracing::info!(count = keys.len(), "the {} secrets have changed", self.whose);
                    last.1 = keys;
                }
                Err(problem) => {
                    tracing::error!(file = ?self.file, problem, "keeping the {} secrets as they were", self.whose)
                }
            }
            last.0 = content;
        }
        last.1.clone()
    }

    pub fn find(&self, name: &str) -> Option<PeerKey> {
        self.keys().into_iter().find(|key| key.name == name)
    }
}

fn read(file: &Path) -> Content {
    files::read_text(file).map_err(|cause| format!("cannot be read ({cause})"))
}

fn derive_all(content: &Content) -> Result<Vec<PeerKey>, String> {
    let secrets = secrets_in(content.as_ref().map_err(String::clone)?)?;
    secrets.into_iter().map(|secret| PeerKey::derive(secret.as_bytes()).ok_or_else(|| "gives no key".into())).collect()
}
