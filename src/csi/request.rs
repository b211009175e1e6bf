//! Converts requests into the model's types.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use super::proto::volume_capability::access_mode::Mode;
use super::proto::volume_capability::{AccessType, MountVolume};
use super::proto::{self, volume_content_source};
use crate::host::mount::MountFlags;
use crate::volume::{
    Access, AccessMode, Capability, ContentSource, Context, Error, NodeContext, Page, Placement, Requirements, Result,
    SizeRange, SnapshotSpec, Topology, VolumeSpec,
};

impl TryFrom<proto::CreateVolumeRequest> for VolumeSpec {
    type Error = Error;

    fn try_from(request: proto::CreateVolumeRequest) -> Result<Self> {
        let name = request.name.parse()?;
        if !request.mutable_parameters.is_empty() {
            return Err(Error::Unsupported("stowage has no mutable parameters; remove them".into()));
        }
        Ok(Self {
            name,
            size: size_range(request.capacity_range)?,
            requirements: requirements(request.volume_capabilities, request.parameters)?,
            origin: request.volume_content_source.map(ContentSource::try_from).transpose()?,
            placement: request.accessibility_requirements.map(Placement::from).unwrap_or_default(),
        })
    }
}

impl TryFrom<proto::CreateSnapshotRequest> for SnapshotSpec {
    type Error = Error;

    fn try_from(request: proto::CreateSnapshotRequest) -> Result<Self> {
        let (name, source) = (request.name.parse()?, request.source_volume_id.parse()?);
        let secrets = request.secrets.into_iter().map(|(name, value)| (name, value.into())).collect();
        Ok(Self { name, source, parameters: request.parameters.into(), secrets })
    }
}

impl TryFrom<proto::VolumeContentSource> for ContentSource {
    type Error = Error;

    fn try_from(source: proto::VolumeContentSource) -> Result<Self> {
        match source.r#type.ok_or(Error::Missing("snapshot or volume in volume_content_source"))? {
            volume_content_source::Type::Snapshot(source) => source.snapshot_id.parse().map(Self::Snapshot),
            volume_content_source::Type::Volume(source) => source.volume_id.parse().map(Self::Volume),
        }
    }
}

impl From<proto::TopologyRequirement> for Placement {
    fn from(requirement: proto::TopologyRequirement) -> Self {
        let convert = |places: Vec<proto::Topology>| places.into_iter().filter_map(place).collect();
        Self { requisite: convert(requirement.requisite), preferred: convert(requirement.preferred) }
    }
}

/// A topology with no segments says nothing.
pub fn place(topology: proto::Topology) -> Option<Topology> {
    (!topology.segments.is_empty()).then_some(Topology(topology.segments))
}

pub fn capability(capability: Option<proto::VolumeCapability>) -> Result<Capability> {
    let capability = capability.ok_or(Error::Missing("volume_capability"))?;
    let access = match capability.access_type.ok_or(Error::Missing("access_type, block or mount"))? {
        AccessType::Block(_) => Access::Block,
        AccessType::Mount(MountVolume { fs_type, mount_flags, .. }) => Access::Mount {
            filesystem: given(&fs_type).map(str::parse).transpose()?,
            flags: MountFlags::parse(&mount_flags)?,
        },
    };
    let mode = match capability.access_mode.unwrap_or_default().mode() {
        Mode::Unknown => return Err(Error::Missing("known access_mode")),
        // Orchestrators that lack the two finer modes send SINGLE_NODE_WRITER for volumes that workloads share.
        Mode::SingleNodeWriter | Mode::SingleNodeMultiWriter => AccessMode::NodeWriters,
        Mode::SingleNodeSingleWriter => AccessMode::SoleWriter,
        Mode::SingleNodeReaderOnly => AccessMode::NodeReaders,
        Mode::MultiNodeReaderOnly => AccessMode::ClusterReaders,
        Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter => AccessMode::ClusterWriters,
    };
    Ok(Capability { access, mode })
}

/// Kubernetes sends a pod's `fsGroup` here.
pub fn mount_group(capability: Option<&proto::VolumeCapability>) -> Result<Option<u32>> {
    let Some(AccessType::Mount(mount)) = capability.and_then(|given| given.access_type.as_ref()) else {
        return Ok(None);
    };
    let bad = || Error::BadField {
        field: "volume_mount_group",
        problem: "is no group's number; give one such as 999".into(),
    };
    // chown reads the largest number as "leave unchanged".
    let parse = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX).ok_or_else(bad);
    given(&mount.volume_mount_group).map(parse).transpose()
}

pub fn requirements(
    capabilities: Vec<proto::VolumeCapability>,
    parameters: BTreeMap<String, String>,
) -> Result<Requirements> {
    if capabilities.is_empty() {
        return Err(Error::Missing("volume_capabilities"));
    }
    let capabilities = capabilities.into_iter().map(Some).map(capability).collect::<Result<_>>()?;
    Ok(Requirements { capabilities, parameters: parameters.into() })
}

/// Where a capability is optional, orchestrators also send one with no access mode, which says nothing.
pub fn optional_capability(given: Option<proto::VolumeCapability>) -> Result<Option<Capability>> {
    let complete = given.filter(|given| given.access_mode.is_some_and(|access| access.mode() != Mode::Unknown));
    complete.map(Some).map(capability).transpose()
}

pub fn capacity_requirements(
    capabilities: Vec<proto::VolumeCapability>,
    parameters: BTreeMap<String, String>,
) -> Result<Requirements> {
    let capabilities = capabilities.into_iter().filter_map(|given| optional_capability(Some(given)).transpose());
    Ok(Requirements { capabilities: capabilities.collect::<Result<_>>()?, parameters: parameters.into() })
}

pub fn node_context(
    volume_context: Context,
    publish_context: Context,
    secrets: BTreeMap<String, String>,
) -> NodeContext {
    let given = secrets.into_iter().filter(|(_, value)| !value.is_empty());
    NodeContext { volume_context, publish_context, secrets: given.map(|(name, value)| (name, value.into())).collect() }
}

pub fn size_range(range: Option<proto::CapacityRange>) -> Result<SizeRange> {
    range.map_or(Ok(SizeRange::default()), |range| SizeRange::new(range.required_bytes, range.limit_bytes))
}

pub fn page(max_entries: i32, starting_token: &str) -> Result<Page> {
    let negative = |_| Error::BadField { field: "max_entries", problem: "is negative; give zero for no limit".into() };
    let limit = NonZeroUsize::new(max_entries.try_into().map_err(negative)?);
    Ok(Page { token: given(starting_token).map(str::to_owned), limit })
}

/// Reads the request of one of stowage's own commands, which may be of a newer release than the driver.
pub fn from_json<T: serde::de::DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text)
        .map_err(|_| Error::Unsupported("the driver does not know this request; upgrade it".into()))
}

/// Reads an optional string field, where blank means absent.
pub fn given(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}
