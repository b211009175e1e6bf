//! What is refused under Nomad, and the way out of each.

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
         volume deregister` instead, or `stowage volume delete --force` to destroy it for both, or {APPLY_POLICY}"
    )]
    Contested(VolumeId),
    #[error("cannot {doing}: {cause}; retry when Nomad's servers answer")]
    Api { doing: String, cause: String },
    #[error("the plugin cannot reach Nomad: {0}; run its job from deploy/nomad")]
    NoApi(&'static str),
    #[error("the plugin cannot see Nomad's volumes: {0}; {APPLY_POLICY}")]
    Hidden(&'static str),
    #[error("no ACL policy lets the plugin {0}")]
    Denied(String),
    #[error(
        "the plugin may not {doing}; with a management token, run `nomad acl policy apply -namespace {namespace} -job \
         {job} {job}-rebind deploy/nomad/rebind.policy.hcl`"
    )]
    LacksPolicy { doing: String, namespace: String, job: String },
    #[error("Nomad's API cannot address {0:?}; use an id that has no slash and is not only dots")]
    BadId(String),
    #[error(
        "Nomad hides the mount flags of {0}, so a move or a recovery would lose them; repeat them in the volume's file, \
         with spaces between, as in `context {{ mount_flags = \"noatime nodev\" }}`, and run `nomad volume create` or \
         `register` on it again. Its job may keep running"
    )]
    HiddenFlags(String),
    #[error("`mount_flags` in the context of {0} is no list of mount flags; correct it, with spaces between the flags")]
    BadFlags(String),
    #[error("allocation {0} is still stopping; the volume is registered again when it has")]
    StillStopping(String),
    #[error("the volume was registered again by its old id, and {0}")]
    StillBound(String),
    #[error("{0}")]
    CannotRegister(String),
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
            | Error::Contested(_)
            | Error::NoApi(_)
            | Error::Hidden(_)
            | Error::Denied(_)
            | Error::LacksPolicy { .. }
            | Error::HiddenFlags(_)
            | Error::BadFlags(_)
            | Error::CannotRegister(_) => ErrorKind::Blocked,
            Error::BadId(_) => ErrorKind::Invalid,
            Error::NameUncertain(_) | Error::StillStopping(_) | Error::StillBound(_) => ErrorKind::Retry,
            Error::Api { .. } => ErrorKind::Unreachable,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
