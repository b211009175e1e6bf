//! Tells a controller from a node that merely holds the peer secret.
//!
//! A controller has a secret of its own, and nodes know only its public key. It signs a value that both ends derive
//! from their TLS session (RFC 8446, section 7.5), so a node that is shown the signature can use it nowhere else.

use std::io::ErrorKind;
use std::path::PathBuf;

use ring::signature::{ED25519, ED25519_PUBLIC_KEY_LEN, UnparsedPublicKey};
use rustls::{ConnectionCommon, SignatureScheme};

use super::protocol::Message;
use super::{Keyring, PeerError};
use crate::host::files;
use crate::volume::{MAX_SECRETS, Mutex, Result};

const LABEL: &[u8] = b"EXPORTER-stowage-controller-1";

type PublicKey = [u8; ED25519_PUBLIC_KEY_LEN];

/// The same at both ends of one connection, and different for every other.
#[derive(Clone, Copy)]
pub struct Session([u8; 32]);

impl Session {
    pub fn of<Side>(connection: &ConnectionCommon<Side>) -> std::io::Result<Self> {
        connection.export_keying_material([0; 32], LABEL, None).map(Self).map_err(std::io::Error::other)
    }

    fn statement(&self) -> Vec<u8> {
        [LABEL, &self.0].concat()
    }
}

/// The controller's secrets. It signs with each, so that they are rotated as the peer secrets are.
pub struct Signer(pub Keyring);

impl Signer {
    pub fn sign(&self, session: &Session) -> Vec<Vec<u8>> {
        let signers = self.0.keys().into_iter().filter_map(|it| it.pair.key.choose_scheme(&[SignatureScheme::ED25519]));
        signers.filter_map(|signer| signer.sign(&session.statement()).ok()).collect()
    }

    /// The content of a node's `--controller-key-file`.
    pub fn public_keys(&self) -> String {
        let keys = self.0.keys();
        // The key itself is the end of its DER form (RFC 8410, section 4).
        let bare = keys.iter().filter_map(|key| key.pair.cert.first()?.last_chunk::<ED25519_PUBLIC_KEY_LEN>());
        bare.map(hex::encode).collect::<Vec<_>>().join("\n")
    }
}

/// Who may make a request of a node that tells controllers from nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Clearance {
    AnyPeer,
    /// Any peer until the node has the key, since a controller of release 68c652e signs nothing and publishes no key.
    ControllerOnceKnown,
    /// For all that carries contents or moves them.
    Controller,
}

impl Clearance {
    pub fn of(message: &Message) -> Self {
        use Message::*;
        match message {
            Hello => Self::AnyPeer,
            Holdings | Pools | Jobs | Outgoing | Incoming | Survey(_) | Propose(_) | Withdraw(_) | Forget(_)
            | ReleaseNode(_) | Announce(_) | SetCatalog(_) | DropCatalog(_) | ReplacePools(_) | Create(_)
            | Delete(_) | Get(_) | List(_) | Used(_) | Objection(_) | Capacity(_) | Expand(_) | Restore(_)
            | CancelJob(_) | CreateSnapshot(_) | DeleteSnapshot(_) | GetSnapshot(_) | ListSnapshots(_) | Weigh(_)
            | RecordClaim(_) => Self::ControllerOnceKnown,
            Offer(_) | CreateFrom(_) | SetEvacuating(_) | BeginMove(_) | TakeLead(_) | GiveUpLead(_)
            | AdvanceMove(_) | ReceiveMove(_) | MoveWithin(_) | Arrive(_) | Depart(_) | DropIncoming(_)
            | Supersede(_) => Self::Controller,
        }
    }
}

/// Whom a node takes for a controller.
pub enum Trust {
    /// Every holder of the peer secret, as where each node is a controller too.
    AllPeers,
    /// Nobody: this is a node pod that was given no file.
    Unset,
    /// Whoever signs with a key in this file, which may appear and change at any time.
    KeysIn(PathBuf, Mutex<Option<Vec<PublicKey>>>),
}

impl Trust {
    pub fn check(&self, clearance: Clearance, session: &Session, signatures: &[Vec<u8>]) -> Result<()> {
        let (keys, if_none) = match self {
            Self::AllPeers => return Ok(()),
            Self::Unset => (None, PeerError::NoKeyFile),
            Self::KeysIn(file, last) => {
                let mut last = last.lock();
                // A file that goes missing must not open the node to all peers again.
                match files::read_text(file) {
                    Ok(text) => *last = Some(parse(&text)),
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        tracing::error!(?file, %error, "the file of controller keys admits nobody");
                        *last = Some(Vec::new());
                    }
                    Err(_) => {}
                }
                (last.clone(), PeerError::NoKeyYet(file.clone()))
            }
        };
        let has_signed = |key: &PublicKey| {
            let (key, statement) = (UnparsedPublicKey::new(&ED25519, key), session.statement());
            signatures.iter().take(MAX_SECRETS).any(|signature| key.verify(&statement, signature).is_ok())
        };
        match (clearance, keys) {
            (Clearance::AnyPeer, _) | (Clearance::ControllerOnceKnown, None) => Ok(()),
            (Clearance::Controller, None) => Err(if_none.into()),
            (_, Some(keys)) if keys.iter().any(has_signed) => Ok(()),
            (_, Some(_)) if signatures.is_empty() => Err(PeerError::NotTheController.into()),
            (_, Some(_)) => Err(PeerError::OtherKey.into()),
        }
    }
}

/// A line that is no key admits nobody.
fn parse(text: &str) -> Vec<PublicKey> {
    let key = |line: &str| hex::decode(line.trim()).ok()?.try_into().ok();
    text.lines().filter_map(key).collect()
}
