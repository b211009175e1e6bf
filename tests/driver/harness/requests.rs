//! The volumes that tests ask for, and builders for the requests that describe them.

use stowage::proto::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use stowage::proto::volume_content_source::{SnapshotSource, Type as Source, VolumeSource};
use stowage::proto::*;

use super::{Kind, Mode, Variant};

pub const MIB: i64 = 1 << 20;
pub const GIB: i64 = 1 << 30;

impl Kind {
    pub fn capability(self) -> VolumeCapability {
        let access_type = match self.has_files() {
            false => AccessType::Block(BlockVolume {}),
            true => AccessType::Mount(MountVolume { fs_type: self.fs_type().into(), ..Default::default() }),
        };
        VolumeCapability { access_type: Some(access_type), access_mode: None }.mode(Mode::SingleNodeWriter)
    }

    /// What asks a pool for this kind.
    pub fn parameters(self) -> Vec<(&'static str, &'static str)> {
        let preallocate = ("preallocate", if self.is_reserved() { "true" } else { "false" });
        let more = match Variant::of(self) {
            Variant::Plain => Vec::from_iter(self.has_device().then_some(preallocate)),
            Variant::Thin => vec![("pool", "lvm")],
            Variant::Encrypted => vec![preallocate, ("encrypted", "true")],
        };
        [vec![("type", self.store())], more].concat()
    }
}

/// Changes the capability in a request or a volume.
pub trait Capability: Sized {
    fn capability_mut(&mut self) -> &mut VolumeCapability;

    fn mode(mut self, mode: Mode) -> Self {
        self.capability_mut().access_mode = Some(AccessMode { mode: mode.into() });
        self
    }

    fn mount_flags(mut self, flags: &[&str]) -> Self {
        let Some(AccessType::Mount(mount)) = &mut self.capability_mut().access_type else {
            panic!("only mounted volumes have mount flags");
        };
        mount.mount_flags = flags.iter().map(ToString::to_string).collect();
        self
    }
}

impl Capability for VolumeCapability {
    fn capability_mut(&mut self) -> &mut VolumeCapability {
        self
    }
}

/// Builds a `CreateVolumeRequest`. Set the fields of `request` for anything that has no method.
#[derive(Clone, Debug)]
pub struct NewVolume {
    pub kind: Kind,
    pub request: CreateVolumeRequest,
}

impl NewVolume {
    pub fn new(name: &str, kind: Kind) -> Self {
        let request = CreateVolumeRequest {
            name: name.into(),
            volume_capabilities: vec![kind.capability()],
            ..Default::default()
        };
        let volume = Self { kind, request }.size(kind.small_size());
        kind.parameters().into_iter().fold(volume, |volume, (name, value)| volume.parameter(name, value))
    }

    /// A request that names no parameter and no filesystem, as a claim of a bare class does.
    pub fn by_default(name: &str) -> Self {
        Self { kind: Kind::Reserved, ..Self::new(name, Kind::Directory).without_parameters() }
    }

    /// Leaves the type and the reservation to the driver.
    pub fn without_parameters(mut self) -> Self {
        self.request.parameters.clear();
        self
    }

    pub fn size(self, bytes: i64) -> Self {
        self.range(bytes, 0)
    }

    pub fn range(mut self, required_bytes: i64, limit_bytes: i64) -> Self {
        self.request.capacity_range = Some(CapacityRange { required_bytes, limit_bytes });
        self
    }

    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        self.request.parameters.insert(name.into(), value.into());
        self
    }

    pub fn restoring(self, snapshot: &Snapshot) -> Self {
        self.source(Source::Snapshot(SnapshotSource { snapshot_id: snapshot.snapshot_id.clone() }))
    }

    pub fn cloning(self, volume: &Volume) -> Self {
        self.source(Source::Volume(VolumeSource { volume_id: volume.id.clone() }))
    }

    fn source(mut self, source: Source) -> Self {
        self.request.volume_content_source = Some(VolumeContentSource { r#type: Some(source) });
        self
    }

    pub fn requisite(mut self, nodes: &[&str]) -> Self {
        self.request.accessibility_requirements.get_or_insert_default().requisite = topologies(nodes);
        self
    }

    pub fn preferred(mut self, nodes: &[&str]) -> Self {
        self.request.accessibility_requirements.get_or_insert_default().preferred = topologies(nodes);
        self
    }
}

impl Capability for NewVolume {
    fn capability_mut(&mut self) -> &mut VolumeCapability {
        &mut self.request.volume_capabilities[0]
    }
}

/// A created volume, with the capability that later calls on it send.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub id: String,
    pub kind: Kind,
    pub capability: VolumeCapability,
    /// What `CreateVolume` returned.
    pub created: stowage::proto::Volume,
}

impl Volume {
    /// A volume that is known only by its id, which need not exist.
    pub fn with_id(id: &str, kind: Kind) -> Self {
        Self { id: id.into(), kind, capability: kind.capability(), created: Default::default() }
    }

    /// The name of its folder in the pool.
    pub fn key(&self) -> &str {
        self.id.split_once('@').map_or(&self.id, |(key, _node)| key)
    }
}

impl Capability for Volume {
    fn capability_mut(&mut self) -> &mut VolumeCapability {
        &mut self.capability
    }
}

pub fn at_least(required_bytes: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes, limit_bytes: 0 })
}

pub fn topology(segments: &[(&str, &str)]) -> Topology {
    Topology { segments: segments.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect() }
}

pub fn node_topology(node: &str) -> Topology {
    topology(&[("stowage.csi/node", node)])
}

fn topologies(nodes: &[&str]) -> Vec<Topology> {
    nodes.iter().copied().map(node_topology).collect()
}

pub fn snapshot_request(name: &str, source: &Volume) -> CreateSnapshotRequest {
    CreateSnapshotRequest { name: name.into(), source_volume_id: source.id.clone(), ..Default::default() }
}
