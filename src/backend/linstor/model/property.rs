//! The properties that stowage reads and writes, most of which it shares with the upstream driver.

/// Written last. Upstream takes a volume for finished if the value starts with `linstor-csi`.
pub const COMPLETED_BY: &str = "Aux/csi-provisioning-completed-by";
/// Written first and removed last. A restore copies `COMPLETED_BY` from its source, so that alone proves nothing.
pub const UNFINISHED: &str = "Aux/stowage-unfinished";
pub const ORIGIN: &str = "Aux/stowage-origin";
/// The start of the value of `ORIGIN` for a restored snapshot. Its id follows.
pub const FROM_SNAPSHOT: &str = "snapshot ";
/// The start of the value of `UNFINISHED` during an import. The importer follows.
pub const IMPORT_BY: &str = "import by ";
/// A node's name follows. The value is the holder of that node's diskless resource, unless that is a workload, or
/// says that the node serves the volume to others.
pub const HOLDER_ON: &str = "Aux/stowage-holder/";
/// On a filesystem that was made for many writers.
pub const MANY_NODES: &str = "Aux/stowage-many-nodes";
/// The name that was asked for, on a resource that is called after its claim instead.
pub const REQUESTED_NAME: &str = "Aux/stowage-name";
/// JSON, from upstream's first releases.
pub const LEGACY: &str = "Aux/csi-volume-annotations";
pub const CLAIM_NAME: &str = "Aux/csi.storage.k8s.io/pvc/name";
pub const CLAIM_NAMESPACE: &str = "Aux/csi.storage.k8s.io/pvc/namespace";
/// On each volume of a consistency group.
pub const MEMBER: &str = "Aux/csi-volume-name";
pub const CREATED_FOR: &str = "Aux/csi-created-for";
pub const FILESYSTEM: &str = "FileSystem/Type";
pub const FORMAT_OPTIONS: &str = "FileSystem/MkfsParams";
pub const QUORUM: &str = "DrbdOptions/Resource/quorum";
pub const TWO_PRIMARIES: &str = "DrbdOptions/Net/allow-two-primaries";
pub const ROLE_CONFLICT: &str = "DrbdOptions/Net/rr-conflict";
pub const OUTDATED_PRIMARY: &str = "DrbdOptions/Resource/on-suspended-primary-outdated";
pub const ON_NO_QUORUM: &str = "DrbdOptions/Resource/on-no-quorum";
pub const ON_NO_DATA: &str = "DrbdOptions/Resource/on-no-data-accessible";

/// Stands for `UNFINISHED` on the definition of this name, and means nothing on any other.
pub fn unfinished_clone(name: &str) -> String {
    format!("Aux/stowage-unfinished-clone/{name}")
}

/// Whether DRBD reads this value of an option as "no".
pub fn is_off(value: &str) -> bool {
    ["no", "false"].iter().any(|off| value.eq_ignore_ascii_case(off))
}
