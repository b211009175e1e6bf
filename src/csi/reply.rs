//! Converts the model's types into responses.

use super::proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use super::proto::{self, volume_usage};
use crate::host::space;
use crate::node::{Content, Stats};
use crate::volume::{Condition, ContentSource, Size, Snapshot, Topology, Volume};

impl From<Size> for i64 {
    fn from(size: Size) -> Self {
        signed(size.0)
    }
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl From<Volume> for proto::Volume {
    fn from(volume: Volume) -> Self {
        Self {
            accessible_topology: volume.reach().iter().cloned().map(Topology::into).collect(),
            capacity_bytes: volume.size.into(),
            volume_id: volume.id.to_string(),
            volume_context: volume.context,
            content_source: volume.origin.map(ContentSource::into),
        }
    }
}

impl From<&Volume> for proto::VolumeStatus {
    fn from(volume: &Volume) -> Self {
        Self {
            published_node_ids: volume.attached_to.iter().map(ToString::to_string).collect(),
            volume_condition: Some(volume.condition.clone().into()),
        }
    }
}

impl From<ContentSource> for proto::VolumeContentSource {
    fn from(origin: ContentSource) -> Self {
        let source = match origin {
            ContentSource::Snapshot(id) => Type::Snapshot(SnapshotSource { snapshot_id: id.to_string() }),
            ContentSource::Volume(id) => Type::Volume(VolumeSource { volume_id: id.to_string() }),
        };
        Self { r#type: Some(source) }
    }
}

impl From<Topology> for proto::Topology {
    fn from(topology: Topology) -> Self {
        Self { segments: topology.0 }
    }
}

impl From<Condition> for proto::VolumeCondition {
    fn from(condition: Condition) -> Self {
        match condition {
            Condition::Healthy => Self { abnormal: false, message: "healthy".into() },
            Condition::Abnormal(message) => Self { abnormal: true, message },
        }
    }
}

impl From<Snapshot> for proto::Snapshot {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            size_bytes: snapshot.size.into(),
            snapshot_id: snapshot.id.to_string(),
            source_volume_id: snapshot.source.to_string(),
            creation_time: Some(snapshot.created.into()),
            ready_to_use: true,
        }
    }
}

impl From<Stats> for proto::NodeGetVolumeStatsResponse {
    fn from(stats: Stats) -> Self {
        let row = |unit: volume_usage::Unit, usage: space::Usage| proto::VolumeUsage {
            available: signed(usage.available),
            total: signed(usage.total),
            used: signed(usage.used),
            unit: unit.into(),
        };
        let usage = match stats.content {
            None => Vec::new(),
            Some(Content::Raw(Size(total))) => {
                vec![row(volume_usage::Unit::Bytes, space::Usage { total, used: 0, available: 0 })]
            }
            Some(Content::Filesystem(space)) => {
                vec![row(volume_usage::Unit::Bytes, space.bytes), row(volume_usage::Unit::Inodes, space.inodes)]
            }
        };
        Self { usage, volume_condition: Some(stats.condition.into()) }
    }
}
