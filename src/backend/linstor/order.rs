//! A request for a volume, and whether one that exists meets it.

use super::ids::ObjectName;
use super::model::{Definition, VolumeDefinition, property};
use super::wish::Wish;
use crate::volume::{Error, Name, Origin, Placement, SizeRange};

pub struct Order {
    pub name: Name,
    pub resource: ObjectName,
    pub size: SizeRange,
    pub wish: Wish,
    pub origin: Option<Origin>,
    pub placement: Placement,
}

impl Order {
    pub fn origin_text(&self) -> String {
        match &self.origin {
            None => "empty".into(),
            Some(Origin::Snapshot(id)) => format!("snapshot {id}"),
            Some(Origin::Volume(id)) => format!("volume {id}"),
        }
    }

    pub fn taken(&self, difference: &'static str) -> Error {
        Error::NameTaken { name: self.name.clone(), difference }
    }

    /// How a finished volume of this name differs from the order.
    pub fn difference(&self, definition: &Definition, volume: &VolumeDefinition) -> Option<&'static str> {
        let is_ours = definition.property(property::COMPLETED_BY).is_some_and(|maker| maker.contains("stowage"));
        let origin = definition.property(property::ORIGIN).unwrap_or("empty");
        let filesystem = definition.filesystem(volume).filter(|_| self.origin.is_none());
        let differences = [
            (!self.size.admits(volume.size()), "size"),
            (!self.wish.group.name.is(&definition.resource_group_name), "resource group"),
            (filesystem.zip(self.wish.filesystem).is_some_and(|(has, wanted)| has != wanted.name()), "filesystem"),
            (is_ours && origin != self.origin_text(), "source"),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}
