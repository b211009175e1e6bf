//! A backup as a restic snapshot. All that a list shows is in its tags, which restic's own commands keep.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::thread;

use jiff::tz::TimeZone;
use rustic_core::repofile::{SnapshotFile, SnapshotId, StringList};
use rustic_core::{Id, TreeId};
use serde::de::DeserializeOwned;

use super::opening::Opened;
use super::storage::{Kind, id_of};
use crate::volume::{
    Backup, BackupError, BackupId, BackupSource, ErrorKind, Format, NodeLabel, Result, Size, VolumeId,
};

/// A snapshot without this tag is someone else's, or a later release's, and is left alone.
const VERSION_TAG: &str = "stowage=1";
const READ_AT_ONCE: usize = 8;

pub struct Stored {
    /// The name of its file, which changes when restic tags or copies it.
    pub file: Id,
    pub snapshot: SnapshotFile,
    pub backup: Backup,
}

#[derive(Default)]
pub struct Snapshots {
    /// Oldest first.
    pub backups: Vec<Stored>,
    pub others: Vec<SnapshotFile>,
    /// The files that cannot be read.
    pub damaged: Vec<Id>,
}

impl Snapshots {
    pub fn roots(&self) -> Vec<TreeId> {
        self.backups.iter().map(|stored| &stored.snapshot).chain(&self.others).map(|snapshot| snapshot.tree).collect()
    }
}

impl Opened {
    pub fn snapshots(&self) -> Result<Snapshots> {
        let (listed, mut all) = (self.adapter.storage.list(Kind::Snapshot)?, Snapshots::default());
        // The inner `None` is for a file that is damaged, and the outer for one that was deleted meanwhile.
        let read = |id: Id| match self.adapter.find(Kind::Snapshot, &id, true) {
            Err(error) if error.kind() == ErrorKind::Damaged => Ok((id, Some(None))),
            found => Result::Ok((id, found?.map(|sealed| self.cipher.open_json::<SnapshotFile>(&sealed)))),
        };
        let read_all = |share: &[(Id, u32)]| share.iter().map(|(id, _)| read(*id)).collect::<Vec<_>>();
        let found: Vec<_> = thread::scope(|scope| {
            let shares = listed.chunks(listed.len().div_ceil(READ_AT_ONCE).max(1));
            let readers: Vec<_> = shares.map(|share| scope.spawn(|| read_all(share))).collect();
            readers
                .into_iter()
                .flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        for found in found {
            match found? {
                (_, None) => {}
                (file, Some(None)) => all.damaged.push(file),
                (file, Some(Some(snapshot))) => match backup_in(&file, &snapshot) {
                    Some(backup) => all.backups.push(Stored { file, snapshot, backup }),
                    None => all.others.push(snapshot),
                },
            }
        }
        all.backups.sort_by_key(|stored| stored.backup.created);
        Ok(all)
    }

    pub fn backup(&self, id: &BackupId) -> Result<Stored> {
        // Mostly its file still has its first name, and no list is needed.
        if let Ok(file) = id.0.parse::<Id>()
            && let Some(sealed) = self.adapter.find(Kind::Snapshot, &file, false)?
            && let Some(snapshot) = self.cipher.open_json(&sealed)
            && let Some(backup) = backup_in(&file, &snapshot)
        {
            return Ok(Stored { file, snapshot, backup });
        }
        let found = self.snapshots()?.backups.into_iter().rfind(|stored| stored.backup.id == *id);
        Ok(found.ok_or_else(|| BackupError::NoBackup(id.clone()))?)
    }

    /// Makes the backup appear. The id that it has on entry is ignored.
    pub fn save(&self, mut snapshot: SnapshotFile, backup: Backup) -> Result<Backup> {
        snapshot.time = backup.created.to_zoned(TimeZone::UTC);
        // Restic groups by host, and has a flag to choose one.
        (snapshot.hostname, snapshot.username) = (backup.of.label().into(), "stowage".into());
        snapshot.program_version = concat!("stowage ", env!("CARGO_PKG_VERSION")).into();
        (snapshot.tags, snapshot.id) = (tags(&backup), SnapshotId::default());
        let (sealed, lock) = (self.cipher.seal(&snapshot)?, self.adapter.lock()?);
        let file = id_of(&sealed);
        lock.renew()?;
        self.adapter.write(Kind::Snapshot, &file, sealed, true)?;
        // A prune may have come between, if the write took very long.
        lock.renew().inspect_err(|_| drop(self.adapter.storage.remove(Kind::Snapshot, &file)))?;
        Ok(Backup { id: BackupId(file.to_hex().to_string()), ..backup })
    }
}

/// These are a stored format: one may be added, and none renamed.
fn tags(backup: &Backup) -> StringList {
    let (Backup { of, .. }, mut tags) = (backup, StringList::default());
    let values = [
        ("series", Some(of.series.clone())),
        ("driver", Some(of.driver.clone())),
        ("volume", Some(of.volume_name.clone())),
        ("id", Some(of.volume.to_string())),
        ("claim", of.claim.clone()),
        ("node", of.node.as_ref().map(NodeLabel::to_string)),
        ("type", Some(of.kind.to_string())),
        ("size", Some(of.size_bytes.0.to_string())),
        ("name", of.name.clone()),
        ("next", of.next_due.map(|time| time.to_string())),
        ("format", Some(if backup.format == Format::Files { "files" } else { "image" }.into())),
        ("filesystem", backup.filesystem.map(|kind| kind.to_string())),
        ("data", Some(backup.data_bytes.0.to_string())),
        ("uploaded", Some(backup.uploaded_bytes.0.to_string())),
    ];
    values.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).for_each(|tag| tags.add(tag));
    let marks =
        [(VERSION_TAG, true), ("torn", backup.torn), ("decrypted", backup.decrypted), ("encrypted", of.encrypted)];
    marks.into_iter().filter(|(_, is_set)| *is_set).for_each(|(tag, _)| tags.add(tag.into()));
    tags
}

fn backup_in(file: &Id, snapshot: &SnapshotFile) -> Option<Backup> {
    fn parsed<T: FromStr>(text: Option<String>) -> Option<T> {
        text?.parse().ok()
    }
    fn named<T: DeserializeOwned>(text: Option<String>) -> Option<T> {
        serde_json::from_value(text?.into()).ok()
    }
    let tags = Some(&snapshot.tags).filter(|tags| tags.contains(VERSION_TAG))?;
    let values: BTreeMap<_, _> = tags.iter().filter_map(|tag| tag.split_once('=')).collect();
    let get = |key| values.get(key).map(|value| (*value).to_owned());
    let of = BackupSource {
        series: get("series")?,
        driver: get("driver")?,
        volume: VolumeId::made(get("id")?),
        volume_name: get("volume")?,
        claim: get("claim"),
        node: get("node").and_then(|name| NodeLabel::parse(&name)),
        kind: named(get("type"))?,
        size_bytes: Size(parsed(get("size"))?),
        encrypted: tags.contains("encrypted"),
        name: get("name"),
        next_due: parsed(get("next")),
    };
    Some(Backup {
        id: BackupId(snapshot.original.map_or(*file, SnapshotId::into_inner).to_hex().to_string()),
        of,
        created: snapshot.time.timestamp(),
        format: named(get("format"))?,
        filesystem: parsed(get("filesystem")),
        torn: tags.contains("torn"),
        decrypted: tags.contains("decrypted"),
        data_bytes: Size(parsed(get("data"))?),
        uploaded_bytes: Size(parsed(get("uploaded"))?),
    })
}
