//! A snapshot, and its backup in S3.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;

use super::{Flags, Properties, VolumeDefinition};

const UPLOADS: &str = "BackupShipping/Source/";
const DOWNLOAD: &str = "BackupShipping/Target/";

#[derive(Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub resource_name: String,
    #[serde(default)]
    pub nodes: Vec<String>,
    #[serde(default)]
    pub flags: Flags,
    #[serde(default)]
    pub volume_definitions: Vec<VolumeDefinition>,
    #[serde(default)]
    snapshots: Vec<SnapshotOnNode>,
    /// Before LINSTOR 1.30 this is all there is. It includes the properties of the resource definition.
    #[serde(default)]
    props: Properties,
    #[serde(default)]
    snapshot_definition_props: Properties,
}

#[derive(Deserialize)]
struct SnapshotOnNode {
    /// In milliseconds.
    create_timestamp: Option<u64>,
}

/// How far a snapshot has come on its way to or from a remote.
#[derive(Clone, Copy, PartialEq)]
pub enum ShippingState {
    Running,
    Done,
    Failed,
}

impl Snapshot {
    pub fn has_failed(&self) -> bool {
        self.flags.has_any(&["FAILED_DEPLOYMENT", "FAILED_DISCONNECT"])
    }

    /// One that is being fetched is `SUCCESSFUL` before it has its data.
    pub fn is_ready(&self) -> bool {
        let has_data = self.download().is_none_or(|state| state == ShippingState::Done);
        self.flags.has_any(&["SUCCESSFUL"]) && has_data && !self.has_failed() && !self.flags.is_deleted()
    }

    pub fn created(&self) -> SystemTime {
        let milliseconds = self.snapshots.iter().filter_map(|one| one.create_timestamp).min();
        UNIX_EPOCH + Duration::from_millis(milliseconds.unwrap_or(0))
    }

    pub fn volume(&self, number: u16) -> Option<VolumeDefinition> {
        self.volume_definitions.iter().find(|volume| volume.volume_number == number).cloned()
    }

    /// The name of the remote that it came from or was sent to.
    pub fn remote(&self) -> Option<&str> {
        let own = &self.snapshot_definition_props;
        let sent = own.iter().find(|(key, _)| key.starts_with(UPLOADS) && key.ends_with("/BackupTargetRemote"));
        let old = |key| self.props.get(key).filter(|_| self.flags.has_any(&["BACKUP"]));
        let name = own.get(&format!("{DOWNLOAD}BackupSrcRemote")).or(sent.map(|(_, name)| name));
        let name = name.or(old("BackupShipping/BackupSrcRemote")).or(old("BackupShipping/BackupTargetRemote"));
        name.map(String::as_str)
    }

    pub fn upload_to(&self, remote: &str) -> Option<ShippingState> {
        let is_own = self.remote().is_some_and(|its| its.eq_ignore_ascii_case(remote));
        self.transfer_under(&format!("{UPLOADS}{remote}/")).or(self.transfer_by_flags().filter(|_| is_own))
    }

    /// Before LINSTOR 1.33 the flags do not tell the direction, so an upload counts too.
    pub fn download(&self) -> Option<ShippingState> {
        self.transfer_under(DOWNLOAD).or(self.transfer_by_flags())
    }

    /// A transfer that is queued has no status yet.
    fn transfer_under(&self, namespace: &str) -> Option<ShippingState> {
        let is_inside = |key: &str| key.get(..namespace.len()).is_some_and(|it| it.eq_ignore_ascii_case(namespace));
        let own = || self.snapshot_definition_props.iter().filter(|(key, _)| is_inside(key));
        own().next()?;
        Some(match own().find(|(key, _)| key.ends_with("/ShippingStatus")).map(|(_, status)| status.as_str()) {
            Some("Success") => ShippingState::Done,
            Some("Failed" | "Aborted") => ShippingState::Failed,
            _ => ShippingState::Running,
        })
    }

    fn transfer_by_flags(&self) -> Option<ShippingState> {
        let is_new =
            self.snapshot_definition_props.keys().any(|it| it.starts_with(UPLOADS) || it.starts_with(DOWNLOAD));
        let has = |flag| self.flags.has_any(&[flag]);
        (has("BACKUP") && !is_new).then(|| match (has("SHIPPED"), has("SHIPPING")) {
            (true, _) => ShippingState::Done,
            (false, true) => ShippingState::Running,
            (false, false) => ShippingState::Failed,
        })
    }
}

#[derive(Deserialize)]
pub struct Backup {
    pub id: String,
    pub origin_rsc: String,
    #[serde(default)]
    pub origin_snap: String,
    /// All its parts are in the bucket.
    #[serde(default)]
    pub restorable: bool,
    /// In milliseconds.
    start_timestamp: Option<u64>,
    based_on_id: Option<String>,
}

impl Backup {
    pub fn created(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.start_timestamp.unwrap_or(0))
    }

    /// The id of the backup that this one is an increment of. LINSTOR gives the name of a file instead.
    pub fn base(&self) -> Option<&str> {
        self.based_on_id.as_deref().map(|file| file.strip_suffix(".meta").unwrap_or(file))
    }
}
