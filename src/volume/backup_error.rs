//! The ways in which only a backup, or a restore from one, can fail.

use super::{BackupId, Error, ErrorKind, NodeLabel, VolumeId};

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("no backup repository is set; give the driver --backup-repository and --backup-password-file")]
    NotSet,
    #[error("{0} holds no backup repository yet; check --backup-repository, or make the first backup")]
    NoRepository(String),
    #[error(
        "{0} held a backup repository and holds none now; mount its folder, or to start anew, run `restic --repo {0} \
         init` with the same password and restart the driver"
    )]
    Vanished(String),
    #[error(
        "{0} does not hold the repository that the controller has opened; give all nodes the same one, mount its folder \
         on each, and if it was replaced on purpose, restart the driver"
    )]
    OtherRepository(String),
    #[error("the password does not open the backup repository {0}; give the one that it was made with")]
    WrongPassword(String),
    #[error("the backup repository {place} cannot be used: {problem}")]
    Refused { place: String, problem: String },
    #[error("the backup repository {place} cannot be reached: {cause}; check its address and its server")]
    Unreachable { place: String, cause: String },
    #[error("the backup repository is damaged: {0}; run `restic check --read-data`, and follow its advice")]
    Damaged(String),
    #[error("the backup repository is locked by {0}; wait for that, or if it has died, run `restic unlock`")]
    Locked(String),
    #[error("the lock on the backup repository was lost, so nothing was stored; try again")]
    LockLost,
    #[error("the backup worker ended unexpectedly ({0}); if it ran out of memory, raise the driver's limit")]
    WorkerDied(String),
    #[error("the backup worker failed: {0}")]
    WorkerFailed(String),

    #[error("the repository {place} holds no backup of the driver {driver}; check --backup-repository")]
    NoBackups { place: String, driver: String },
    #[error("backup {0} is not in the repository; see `stowage backup list`")]
    NoBackup(BackupId),
    #[error("backup {id} has no {path:?}; see `stowage backup files {id}`")]
    NoFile { id: BackupId, path: String },
    #[error(
        "backup {0} is torn: its files were written to while they were read, and a database may not recover from it; \
         choose another, or accept it with --allow-torn or the parameter allowTorn=true"
    )]
    Torn(BackupId),
    #[error(
        "backup {0} is of an encrypted volume, and would be restored without encryption; accept that with the \
         parameter allowUnencrypted=true, in a class that has no passphrase"
    )]
    Decrypted(BackupId),
    #[error(
        "backup {0} is of a disk that is raw, blank or encrypted, and Nomad hides a volume's secrets, so it would be \
         registered again with no passphrase; create a volume from its file instead, with `snapshot_id = \"{id}\"`. If \
         it has no passphrase, restore it in place with --no-passphrase",
        id = .0.snapshot_id()
    )]
    HiddenSecrets(BackupId),
    #[error("backup {0} holds files, which need a filesystem; ask for a volume that is not a raw device")]
    FilesAsBlock(BackupId),
    #[error("backup {0} holds a raw device, which cannot become a directory; ask for an image")]
    ImageAsDirectory(BackupId),

    #[error("volume {0} was needed for something else during its backup; try again")]
    Interrupted(VolumeId),
    #[error("volume {0} is not mounted on this node")]
    NotMounted(VolumeId),
    #[error(
        "volume {0} is written to faster than it can be read, and has no passing snapshot; load the module dm_snapshot \
         and restart its workload once, or for a raw disk, pause the workload"
    )]
    TooBusy(VolumeId),
    #[error(
        "volume {0} was written to by more than its node could spare room for during the backup; make room there, or \
         back it up when it is less busy"
    )]
    Overflow(VolumeId),
    #[error("node {0} cannot take part in backups; upgrade it, and give it the same --backup-repository")]
    NodeCannot(NodeLabel),
    #[error("no node that could open the volume answers; check the node plugins, and give the controller --peers")]
    NoNode,
}

impl BackupError {
    pub fn behind(error: &Error) -> Option<&Self> {
        let Error::Backend { cause, .. } = error else { return None };
        cause.downcast_ref()
    }
}

impl From<BackupError> for Error {
    fn from(error: BackupError) -> Self {
        use BackupError::*;
        let kind = match &error {
            NotSet | NoRepository(_) | OtherRepository(_) | WrongPassword(_) | Refused { .. } => ErrorKind::Blocked,
            Vanished(_) | NoBackups { .. } | Locked(_) | Torn(_) | Decrypted(_) | HiddenSecrets(_) | NodeCannot(_) => {
                ErrorKind::Blocked
            }
            FilesAsBlock(_) | ImageAsDirectory(_) => ErrorKind::Invalid,
            Unreachable { .. } | NoNode => ErrorKind::Unreachable,
            Damaged(_) => ErrorKind::Damaged,
            LockLost | Interrupted(_) => ErrorKind::Retry,
            NoBackup(_) | NoFile { .. } | NotMounted(_) => ErrorKind::NotFound,
            TooBusy(_) | Overflow(_) => ErrorKind::SourceChanged,
            WorkerDied(_) | WorkerFailed(_) => ErrorKind::Internal,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
