//! A request for a volume, and whether one that exists meets it.

use super::ObjectName;
use super::model::{Definition, VolumeDefinition, property};
use super::options::VolumeOptions;
use crate::volume::{ContentSource, Error, Holder, Name, Placement, SizeRange};

pub const EMPTY: &str = "empty";

pub struct CreateRequest {
    pub name: Name,
    pub resource: ObjectName,
    pub size: SizeRange,
    pub options: VolumeOptions,
    pub origin: Option<ContentSource>,
    pub placement: Placement,
    /// The import that must fill the volume before it counts as finished.
    pub importer: Option<Holder>,
}

impl CreateRequest {
    pub fn origin_text(&self) -> String {
        match (&self.origin, &self.importer) {
            (_, Some(importer)) => format!("{}{importer}", property::IMPORT_BY),
            (None, _) => EMPTY.into(),
            (Some(ContentSource::Snapshot(id)), _) => format!("{}{id}", property::FROM_SNAPSHOT),
            (Some(ContentSource::Volume(id)), _) => format!("volume {id}"),
        }
    }

    pub fn is_named_after_claim(&self) -> bool {
        self.resource != ObjectName::for_request("vol", &self.name)
    }

    /// Under `usePvcName` the claims `a-b/c` and `a/b-c` ask for one resource, and so do a claim and its successor.
    pub fn is_for_other_claim(&self, definition: &Definition) -> bool {
        let its_claim = definition.claim();
        let is_after_its_claim = its_claim.is_some_and(|(space, name)| self.resource.is(&format!("{space}-{name}")));
        match definition.property(property::REQUESTED_NAME).filter(|_| is_after_its_claim) {
            Some(requested) => requested != self.name.as_str(),
            None => (is_after_its_claim || self.is_named_after_claim()) && its_claim != self.options.claim(),
        }
    }

    pub fn taken(&self, difference: &'static str) -> Error {
        Error::NameTaken { name: self.name.clone(), difference }
    }

    /// How a finished volume of this name differs from the request.
    pub fn difference(&self, definition: &Definition, volume: &VolumeDefinition) -> Option<&'static str> {
        let is_ours = definition.property(property::COMPLETED_BY).is_some_and(|maker| maker.contains("stowage"));
        let origin = definition.property(property::ORIGIN).unwrap_or(EMPTY);
        let filesystem = definition.filesystem(volume).filter(|_| self.origin.is_none());
        let differences = [
            (!self.size.admits(volume.size()), "size"),
            (!self.options.group.name.is(&definition.resource_group_name), "resource group"),
            (filesystem.zip(self.options.filesystem).is_some_and(|(has, wanted)| has != wanted.name()), "filesystem"),
            (is_ours && origin != self.origin_text(), "source"),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}
