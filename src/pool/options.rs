//! What a request asks of a volume, and the record that meets it.

use std::time::SystemTime;

use clap::ValueEnum;

use super::store::{self, Properties, Store};
use super::{Pool, Record};
use crate::host::Owner;
use crate::host::filesystem::FsType;
use crate::volume::{AccessMode, Capability, Error, Requirements, Result, Size, VolumeSpec, VolumeType};

const DEFAULT_SIZE: Size = Size(1 << 30);

/// The parameters and capabilities of a request, checked against each other.
pub struct VolumeOptions {
    /// `type`: `directory` or `image`. By default a copy is what its source is, and anything else is a directory.
    kind: Option<VolumeType>,
    /// `uid`, `gid` and `mode`.
    pub owner: Owner,
    /// `preallocate`: `true` reserves all of an image's space at once. By default an image is sparse.
    preallocate: bool,
    filesystem: Option<FsType>,
    capabilities: Vec<Capability>,
    is_shared: bool,
}

impl VolumeOptions {
    pub fn parse(Requirements { capabilities, mut parameters }: Requirements, pool: &Pool) -> Result<Self> {
        let kind = parameters.take("type", "directory or image", |text| VolumeType::from_str(text, true).ok())?;
        let owner = parameters.take_owner()?;
        let preallocate = parameters.take_switch("preallocate")?.unwrap_or(false);
        parameters.finish()?;

        if preallocate && kind.is_some_and(|kind| !kind.is_device()) {
            return Err(Error::Unsupported("a directory cannot be preallocated; set type=image".into()));
        }
        // Block access wins over `type`, so that one storage class can serve both block and filesystem claims.
        let needs_device = preallocate || capabilities.iter().any(Capability::is_block);
        let kind = if needs_device { kind.filter(|kind| kind.is_device()).or(Some(VolumeType::Image)) } else { kind };
        let mut filesystems = capabilities.iter().filter_map(Capability::filesystem);
        let filesystem = filesystems.next();
        if filesystems.any(|other| Some(other) != filesystem) {
            return Err(Error::Unsupported("the capabilities name different filesystems; name one".into()));
        }
        Ok(Self { kind, owner, preallocate, filesystem, capabilities, is_shared: pool.owner().is_none() })
    }

    /// Whether the volume is ever to hold a filesystem that stowage mounts.
    pub fn mounts(&self) -> bool {
        !self.capabilities.iter().all(Capability::is_block)
    }

    /// The kind of volume that meets these options, as a copy of `source` if there is one.
    pub fn kind(&self, source: Option<&Record>) -> Result<(VolumeType, &'static dyn Store)> {
        let kind = self.kind.or(source.map(|source| source.kind)).unwrap_or(VolumeType::Directory);
        let store = store::of(kind).ok_or(Error::NotOffered("store for this type"))?;
        self.capabilities.iter().try_for_each(|capability| check_capability(store, capability, self.is_shared))?;
        Ok((kind, store))
    }

    pub fn record(&self, spec: &VolumeSpec, source: Option<&Record>) -> Result<(Record, &'static dyn Store)> {
        let (kind, store) = self.kind(source)?;
        if let Some(source) = source
            && let Some(difference) = self.content_difference(source)
        {
            let noun = store::of(source.kind).map_or("", |store| store.properties().noun);
            let nature = source.filesystem.map_or(noun.into(), |filesystem| format!("{noun} with {filesystem}"));
            return Err(Error::Unsupported(format!("the source is {nature}; ask for the same {difference}")));
        }
        let filesystem = self.filesystem.or(source.and_then(|source| source.filesystem));
        let filesystem = filesystem.filter(|_| kind.is_device());
        let (default, minimum) = match source {
            Some(source) => (source.size, (source.size, "the size of the source")),
            None if kind.is_device() && self.mounts() => {
                (DEFAULT_SIZE, (Size(filesystem.unwrap_or_default().minimum_bytes()), "the filesystem's minimum"))
            }
            None => (DEFAULT_SIZE, (Size(1), "one block")),
        };
        let record = Record {
            format: store.properties().record_format,
            name: spec.name.clone(),
            kind,
            size: spec.size.choose(default, store.properties().size_step, minimum)?,
            filesystem,
            owner: source.filter(|_| !self.owner.is_given()).map_or(self.owner, |source| source.owner),
            preallocate: self.preallocate,
            origin: spec.origin.clone(),
            created: SystemTime::now(),
            claim: spec.requirements.parameters.claim(),
            many_nodes: [AccessMode::ClusterWriters, AccessMode::ClusterReaders]
                .into_iter()
                .find(|mode| self.capabilities.iter().any(|capability| capability.mode == *mode)),
        };
        Ok((record, store))
    }

    /// How an existing volume differs from the one that `spec` would make.
    pub fn difference(&self, spec: &VolumeSpec, existing: &Record) -> Result<Option<&'static str>> {
        let (kind, _) = self.kind(spec.origin.as_ref().map(|_| existing))?;
        let differences = [
            (spec.origin != existing.origin, "source"),
            (kind != existing.kind, "type"),
            (!spec.size.admits(existing.size), "size"),
            (self.owner != existing.owner && (self.owner.is_given() || spec.origin.is_none()), "uid, gid or mode"),
            (self.preallocate != existing.preallocate, "preallocate"),
        ];
        let first = differences.into_iter().find_map(|(differs, what)| differs.then_some(what));
        Ok(first.or(self.content_difference(existing)))
    }

    /// Why an existing volume cannot be used as asked. What the options leave open is not held against it.
    pub fn validate(&self, existing: &Record) -> Option<String> {
        let other_owner = self.owner.is_given() && self.owner != existing.owner;
        match self.content_difference(existing).or(other_owner.then_some("uid, gid or mode")) {
            Some(difference) => Some(format!("the volume was made with another {difference}")),
            None => self.kind(Some(existing)).err().map(|error| error.to_string()),
        }
    }

    fn content_difference(&self, existing: &Record) -> Option<&'static str> {
        if self.kind.is_some_and(|kind| kind != existing.kind) {
            return Some("type");
        }
        self.filesystem.zip(existing.filesystem).filter(|(asked, has)| asked != has).map(|_| "filesystem")
    }
}

pub fn check_capability(store: &dyn Store, capability: &Capability, is_shared: bool) -> Result<()> {
    let Properties { noun, allows_many_nodes, .. } = store.properties();
    let (problem, fix) = match (capability.mode.spans_nodes(), is_shared, allows_many_nodes) {
        (true, false, _) => ("a local volume can be used on one node only".into(), "use the shared backend"),
        (true, true, false) => (format!("{noun} can be used on one node at a time"), "for type=directory"),
        _ => return store.check_capability(capability),
    };
    Err(Error::Unsupported(format!("{problem}; ask for a single-node access mode (ReadWriteOnce), or {fix}")))
}
