//! The requests of stowage's own commands, each with its reply.
//!
//! A command may be of another release than the driver, so a field may be added, with a default, and none renamed.

use super::{BackupList, DriverInfo, Inventory, MoveList, SnapshotInfo, Status, VolumeInfo};
use crate::backup::{Recovery, RecoveryOrder, RecoveryPlan};
use crate::doctor::Finding;
use crate::requests::requests;
use crate::restic::protocol::FileInfo;
use crate::volume::{
    Absence, Adoption, Backup, BackupId, JobInfo, JobKind, Move, NodeId, NodeInfo, NodeLabel, Order, Parameters, Plan,
    Recipe, Reference, Referent, Size, SnapshotId, VolumeId,
};

requests! {
    without_arguments {
        Describe -> DriverInfo;
        Snapshots -> Inventory<SnapshotInfo>;
        Nodes -> Vec<NodeInfo>;
        Checkup -> Vec<Finding>;
        CheckNodes -> Vec<Finding>;
        Overview -> Status;
        Jobs -> Vec<JobInfo>;
        Moves -> MoveList;
        PruneBackups -> Size;
    }
    /// Measuring a directory reads all of it.
    Volumes { measure: bool } -> Inventory<VolumeInfo>;
    /// Finds one by its id, its name or its claim.
    Volume { named: String, measure: bool } -> VolumeInfo;
    /// Finds one by its id, its name or its VolumeSnapshot.
    Snapshot { named: String } -> SnapshotInfo;
    ListReferences(Referent) -> Vec<Reference>;
    Forget { node: NodeId, undo: bool } -> Vec<NodeLabel>;
    ForgetLostPool { node: NodeId } -> Vec<NodeLabel>;
    Release { node: NodeId, absence: Absence } -> Vec<VolumeId>;
    Restore { volume: VolumeId, snapshot: SnapshotId } -> VolumeInfo;
    CancelJob { kind: JobKind, subject: String } -> ();
    PlanMoves(Order) -> Plan;
    BeginMoves(Order) -> Plan;
    CancelMove(Move) -> ();
    ReopenNode(NodeLabel) -> ();
    /// Claims are `namespace/name`.
    HoldClaim { claim: String, class: Option<String> } -> ();
    Bind { volume: VolumeId, claim: String } -> ();
    Adopt { is_trial: bool } -> Inventory<Adoption>;
    Backups { of: Option<String> } -> BackupList;
    /// Finds one by its id, or a volume's latest.
    FindBackup { named: String } -> Backup;
    BackupRecipe(BackupId) -> Recipe;
    BackupFiles { backup: BackupId, path: String } -> Vec<FileInfo>;
    BackUp(VolumeId) -> Backup;
    DeleteBackups(Vec<BackupId>) -> ();
    CheckBackups { reads_data: bool } -> usize;
    /// The parameters are those that accept a risk.
    RestoreBackup { volume: VolumeId, backup: BackupId, parameters: Parameters } -> VolumeInfo;
    PlanRecovery(RecoveryOrder) -> RecoveryPlan;
    Recover(Box<Recovery>) -> VolumeInfo;
}

impl Message {
    /// For the log and the metrics.
    pub fn method(&self) -> &'static str {
        match self {
            Self::Describe => "AdminDescribe",
            Self::Volumes(_) | Self::Volume(_) => "AdminVolumes",
            Self::Snapshots | Self::Snapshot(_) => "AdminSnapshots",
            Self::Nodes => "AdminNodes",
            Self::Release(_) => "AdminRelease",
            Self::Forget(_) | Self::ForgetLostPool(_) => "AdminForget",
            Self::Restore(_) | Self::RestoreBackup(_) => "AdminRestore",
            Self::Backups(_) | Self::FindBackup(_) | Self::BackupRecipe(_) | Self::BackupFiles(_) => "AdminBackups",
            Self::BackUp(_) => "AdminBackUp",
            Self::DeleteBackups(_) | Self::CheckBackups(_) | Self::PruneBackups => "AdminRepository",
            Self::PlanRecovery(_) | Self::Recover(_) => "AdminRecover",
            Self::Jobs | Self::CancelJob(_) => "AdminJobs",
            Self::Moves | Self::PlanMoves(_) | Self::BeginMoves(_) | Self::CancelMove(_) | Self::ReopenNode(_) => {
                "AdminMoves"
            }
            Self::HoldClaim(_) | Self::Bind(_) | Self::Adopt(_) => "AdminBind",
            Self::Checkup | Self::CheckNodes => "AdminCheckup",
            Self::Overview | Self::ListReferences(_) => "AdminStatus",
        }
    }
}
