//! What the guards refuse, and the way out of each.

use crate::volume::{self, ErrorKind, Name, VolumeId};

pub const APPLY_POLICY: &str = "run the plugin's job from deploy/nomad, and attach plugin.policy.hcl to it";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the name {name:?} is that of the Nomad volume {holder}, and all namespaces have one set of names; choose \
         another name"
    )]
    NameRegistered { name: Name, holder: String },
    #[error(
        "a volume named {name:?} exists already, and may be another namespace's; choose another name, or, if its data \
         is yours, use `nomad volume register` with the external id {id}"
    )]
    NameExists { name: Name, id: VolumeId },
    #[error("a node returned meanwhile, and may have had a volume named {0:?} already; repeat the command")]
    NameUncertain(Name),
    #[error(
        "volume {id} belongs to another namespace than {namespace:?}; run `nomad volume deregister` here, not \
         `delete`, and create a volume with another name. To move it, deregister it in the other namespace and \
         {APPLY_POLICY}"
    )]
    OtherNamespace { id: VolumeId, namespace: String },
    #[error(
        "cannot tell which namespace volume {0} belongs to: it is raw, full, read-only or in use, and so gets no mark, \
         and the plugin does not see its registration; unless Nomad's servers are down, {APPLY_POLICY}"
    )]
    UnknownNamespace(VolumeId),
    #[error(
        "volume {id} is registered more than once, as {holders}, and all would lose their data; run `nomad volume \
         deregister` on all but one"
    )]
    RegisteredTwice { id: VolumeId, holders: String },
    #[error(
        "two namespaces have asked for volume {0}, and the plugin cannot see whether both still have it; run `nomad \
         volume deregister` instead, or `stowage volume delete` to destroy it for both, or {APPLY_POLICY}"
    )]
    Contested(VolumeId),
    #[error("cannot read Nomad's list of volumes: {0}; retry when its servers answer")]
    Api(String),
}

impl From<Error> for volume::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            // Nomad would explain a conflict as one of parameters.
            Error::NameRegistered { .. }
            | Error::NameExists { .. }
            | Error::OtherNamespace { .. }
            | Error::UnknownNamespace(_)
            | Error::RegisteredTwice { .. }
            | Error::Contested(_) => ErrorKind::Blocked,
            Error::NameUncertain(_) => ErrorKind::Retry,
            Error::Api(_) => ErrorKind::Unreachable,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
