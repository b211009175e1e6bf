//! A resource definition and its volumes.

use serde::Deserialize;

use super::{Flags, KIB, Properties, property};
use crate::volume::{Error, Holder, Result, Size, VolumeId};

#[derive(Deserialize)]
pub struct Definition {
    pub name: String,
    pub uuid: Option<String>,
    #[serde(default)]
    pub resource_group_name: String,
    #[serde(default)]
    pub props: Properties,
    #[serde(default)]
    pub flags: Flags,
    #[serde(default)]
    volume_definitions: Vec<VolumeDefinition>,
}

#[derive(Clone, Deserialize)]
pub struct VolumeDefinition {
    pub volume_number: u16,
    size_kib: u64,
    #[serde(default, alias = "volume_definition_props")]
    pub props: Properties,
    #[serde(default)]
    pub flags: Flags,
}

impl VolumeDefinition {
    pub fn size(&self) -> Size {
        Size(self.size_kib.saturating_mul(KIB))
    }

    /// LINSTOR stores the size first, and keeps this flag until every replica has it.
    pub fn is_resizing(&self) -> bool {
        self.flags.has_any(&["RESIZE"])
    }

    pub fn is_member(&self) -> bool {
        self.props.contains_key(property::MEMBER)
    }

    /// Any other volume holds the state of upstream's NFS server.
    pub fn is_csi_volume(&self) -> bool {
        self.volume_number == 0 || self.is_member()
    }
}

/// How far the making of a definition has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// Under way, and no driver can have given out its id.
    Incomplete,
    /// Under way, yet marked as completed. It is a restore, which copies the mark from its source, or a volume that
    /// upstream finished and that may hold data by now.
    InDoubt,
    Finished,
    /// Made by hand, or begun by upstream, which marks only what it has finished.
    Unmarked,
}

impl Progress {
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Incomplete | Self::InDoubt)
    }
}

impl Definition {
    pub fn property(&self, name: &str) -> Option<&str> {
        self.props.get(name).map(String::as_str)
    }

    pub fn volumes(&self) -> impl DoubleEndedIterator<Item = &VolumeDefinition> {
        self.volume_definitions.iter().filter(|volume| !volume.flags.is_deleted() && !self.flags.is_deleted())
    }

    pub fn volume(&self, number: u16) -> Option<&VolumeDefinition> {
        self.volumes().find(|volume| volume.volume_number == number)
    }

    pub fn has_volumes(&self) -> bool {
        self.volumes().next().is_some()
    }

    /// The source that stowage is making the volume from. `None` once it is finished.
    pub fn begun_from(&self) -> Option<&str> {
        self.property(property::UNFINISHED).or(self.property(&property::unfinished_clone(&self.name)))
    }

    /// Whether it is an unfinished clone of a LINSTOR before 1.32.
    pub fn has_clone_mark(&self) -> bool {
        self.props.contains_key(&property::unfinished_clone(&self.name))
    }

    /// The holder of an unfinished import. If upstream has since marked the volume as completed, it may hold a
    /// workload's data and no longer counts as an import.
    pub fn importer(&self) -> Option<Holder> {
        let begun_from = self.begun_from().filter(|_| self.progress() == Progress::Incomplete)?;
        begun_from.strip_prefix(property::IMPORT_BY).map(Holder::parse)
    }

    /// Each recorded holder, with its node's name in lower case.
    pub fn holders(&self) -> impl Iterator<Item = (&str, Holder)> {
        self.props
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(property::HOLDER_ON)?, Holder::parse(value))))
    }

    pub fn exporters(&self) -> impl Iterator<Item = &str> {
        self.holders().filter(|(_, holder)| *holder == Holder::Export).map(|(node, _)| node)
    }

    pub fn check_not_exported(&self, id: VolumeId) -> Result<()> {
        self.exporters().next().map_or(Ok(()), |node| Err(Error::Exported { id, node: node.parse()? }))
    }

    /// Upstream gives such a volume a second one, for the state of its own NFS server.
    pub fn is_for_many_nodes(&self) -> bool {
        self.props.contains_key(property::MANY_NODES) || self.volumes().any(|volume| !volume.is_csi_volume())
    }

    /// The namespace and the name of the claim that it was made for.
    pub fn claim(&self) -> Option<(&str, &str)> {
        self.property(property::CLAIM_NAMESPACE).zip(self.property(property::CLAIM_NAME))
    }

    pub fn progress(&self) -> Progress {
        let is_under_way = self.begun_from().is_some() || self.flags.has_any(&["CLONING"]);
        match is_under_way {
            true if self.has_clone_mark() && self.flags.has_any(&["CLONING", "FAILED"]) => Progress::Incomplete,
            true if self.props.contains_key(property::COMPLETED_BY) => Progress::InDoubt,
            true => Progress::Incomplete,
            false if self.is_made_by_a_driver() => Progress::Finished,
            false => Progress::Unmarked,
        }
    }

    pub fn is_made_by_a_driver(&self) -> bool {
        self.begun_from().is_some()
            || [property::COMPLETED_BY, property::LEGACY].iter().any(|key| self.props.contains_key(*key))
    }

    pub fn filesystem<'a>(&'a self, volume: &'a VolumeDefinition) -> Option<&'a str> {
        volume.props.get(property::FILESYSTEM).map(String::as_str).or_else(|| self.property(property::FILESYSTEM))
    }
}
