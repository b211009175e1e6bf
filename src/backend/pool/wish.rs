//! What a request asks of a volume, and the record that meets it.

use std::time::SystemTime;

use super::Pool;
use super::record::{FORMAT, Kind, Record};
use crate::host::filesystem::FsType;
use crate::volume::{Access, AccessMode, Capability, Error, Owner, Result, Size, SizeRange, Usage, VolumeSpec};

const DEFAULT_SIZE: Size = Size(1 << 30);
const IMAGE_STEP_BYTES: u64 = 4096;

/// The parameters and capabilities of a request, checked against each other.
pub struct Wish {
    /// `type`: `directory` or `image`. By default a copy is what its source is, and anything else is a directory.
    kind: Option<Kind>,
    /// `uid`, `gid` and `mode`.
    pub owner: Owner,
    /// `preallocate`: `true` reserves all of an image's space at once. By default an image is sparse.
    preallocate: bool,
    filesystem: Option<FsType>,
    capabilities: Vec<Capability>,
    is_shared: bool,
}

impl Wish {
    pub fn parse(Usage { capabilities, mut parameters }: Usage, pool: &Pool) -> Result<Self> {
        let kind = parameters.take("type", "directory or image", |text| match text {
            "directory" => Some(Kind::Directory),
            "image" => Some(Kind::Image),
            _ => None,
        })?;
        let owner = Owner::take_from(&mut parameters)?;
        let preallocate = parameters.take_switch("preallocate")?.unwrap_or(false);
        parameters.finish()?;

        if preallocate && kind == Some(Kind::Directory) {
            return Err(Error::Unsupported("a directory cannot be preallocated; set type=image".into()));
        }
        // Block access wins over `type`, so that one storage class can serve both kinds of claim.
        let kind = if preallocate || capabilities.iter().any(Capability::is_block) { Some(Kind::Image) } else { kind };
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

    /// The kind of volume that meets the wish, as a copy of `source` if there is one.
    pub fn kind(&self, source: Option<&Record>) -> Result<Kind> {
        let kind = self.kind.or(source.map(|source| source.kind)).unwrap_or(Kind::Directory);
        self.capabilities.iter().try_for_each(|capability| check_capability(kind, capability, self.is_shared))?;
        Ok(kind)
    }

    pub fn record(&self, spec: &VolumeSpec, source: Option<&Record>) -> Result<Record> {
        let kind = self.kind(source)?;
        if let Some(source) = source
            && let Some(difference) = self.content_difference(source)
        {
            let nature = match (source.kind, source.filesystem) {
                (Kind::Directory, _) => "a directory".to_owned(),
                (Kind::Image, None) => "an image".to_owned(),
                (Kind::Image, Some(filesystem)) => format!("an image with {filesystem}"),
            };
            return Err(Error::Unsupported(format!("the source is {nature}; ask for the same {difference}")));
        }
        let filesystem = self.filesystem.or(source.and_then(|source| source.filesystem));
        let filesystem = filesystem.filter(|_| kind == Kind::Image);
        let (default, minimum) = match source {
            Some(source) => (source.size, (source.size, "the size of the source")),
            None if kind == Kind::Image && self.mounts() => {
                (DEFAULT_SIZE, (Size(filesystem.unwrap_or_default().minimum_bytes()), "the filesystem's minimum"))
            }
            None => (DEFAULT_SIZE, (Size(1), "one block")),
        };
        Ok(Record {
            format: FORMAT,
            name: spec.name.clone(),
            kind,
            size: spec.size.choose(default, step_bytes(kind), minimum)?,
            filesystem,
            owner: source.filter(|_| !self.owner.is_given()).map_or(self.owner, |source| source.owner),
            preallocate: self.preallocate,
            origin: spec.origin.clone(),
            created: SystemTime::now(),
            claim: spec.usage.parameters.claim(),
            many_nodes: [AccessMode::ClusterWriters, AccessMode::ClusterReaders]
                .into_iter()
                .find(|mode| self.capabilities.iter().any(|capability| capability.mode == *mode)),
        })
    }

    /// How an existing volume differs from the one that `spec` would make.
    pub fn difference(&self, spec: &VolumeSpec, existing: &Record) -> Result<Option<&'static str>> {
        let kind = self.kind(spec.origin.as_ref().map(|_| existing))?;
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

    /// Why an existing volume cannot be used as wished. What the wish leaves open is not held against it.
    pub fn objection(&self, existing: &Record) -> Option<String> {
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
        self.filesystem.zip(existing.filesystem).filter(|(wished, has)| wished != has).map(|_| "filesystem")
    }
}

pub fn check_capability(kind: Kind, capability: &Capability, is_shared: bool) -> Result<()> {
    let problem = match (&capability.access, kind) {
        _ if capability.mode.spans_nodes() && !is_shared => {
            "a local volume can be used on one node only; ask for a single-node access mode (ReadWriteOnce), or use \
             the shared backend"
        }
        (_, Kind::Image) if capability.mode.spans_nodes() => {
            "an image can be used on one node at a time; ask for a single-node access mode (ReadWriteOnce), or for \
             type=directory"
        }
        (Access::Block, Kind::Directory) => "a directory has no block device; make the volume with type=image",
        (Access::Mount { flags, .. }, Kind::Directory) => return Ok(flags.check_known()?),
        (_, Kind::Image) => return Ok(()),
    };
    Err(Error::Unsupported(problem.into()))
}

pub fn expanded_size(record: &Record, range: SizeRange) -> Result<Size> {
    range.grow(record.size, step_bytes(record.kind))
}

fn step_bytes(kind: Kind) -> u64 {
    match kind {
        Kind::Directory => 1,
        Kind::Image => IMAGE_STEP_BYTES,
    }
}
