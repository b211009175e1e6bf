//! What a request asks of a volume, and the record that meets it.

use std::time::SystemTime;

use clap::ValueEnum;

use super::store::{Properties, Store, Stores};
use super::{OpenPool, Pool, Record};
use crate::host::filesystem::{FormatOptions, FsType};
use crate::host::{Owner, luks};
use crate::volume::{
    AccessMode, CIPHERTEXT_PARAMETER, Capability, Error, MOVE_ON_DRAIN, Policy, PoolName, Requirements, Result, Size,
    VolumeSpec, VolumeType,
};

const DEFAULT_SIZE: Size = Size(1 << 30);

/// The parameters and capabilities of a request, checked against each other.
#[derive(Clone)]
pub struct VolumeOptions {
    /// `type`: `directory`, `image` or `thin`. By default a copy is what its source is. Anything else is an image, or
    /// in a shared pool a directory, which can move between nodes. In an LVM pool, an image is a logical volume.
    kind: Option<VolumeType>,
    /// `uid`, `gid` and `mode`.
    pub owner: Owner,
    /// `preallocate`: `false` makes an image sparse. By default all its space is reserved, if the filesystem can and
    /// the volume is no read-only copy.
    preallocate: Option<bool>,
    /// `fsFormatOptions`: arguments for mkfs, such as `-i 4096`.
    format_options: Option<String>,
    /// `encrypted`: whether it holds LUKS. By default a copy is as its source is, and nothing else is encrypted.
    encrypted: Option<bool>,
    /// Whether the image that it is filled with is encrypted already.
    is_ciphertext: bool,
    /// `pool`.
    pool: Option<PoolName>,
    /// `backupSchedule` and `backupKeep`.
    backups: Policy,
    filesystem: Option<FsType>,
    capabilities: Vec<Capability>,
    is_shared: bool,
    stores: Stores,
}

impl VolumeOptions {
    pub fn parse(Requirements { capabilities, mut parameters }: Requirements, pool: &Pool) -> Result<Self> {
        let kind = parameters.take("type", "directory, image or thin", |text| VolumeType::from_str(text, true).ok())?;
        let owner = parameters.take_owner()?;
        let preallocate = parameters.take_switch("preallocate")?;
        let as_given = |text: &str| FormatOptions::parse(text).map(|_| text.to_owned());
        let format_options = parameters.take_exact("fsFormatOptions", FormatOptions::SYNTAX, as_given)?;
        let encrypted = parameters.take_switch("encrypted")?;
        let is_ciphertext = parameters.get(CIPHERTEXT_PARAMETER).is_some();
        let mut named_pool = None;
        if pool.owner().is_some() {
            parameters.take_switch(MOVE_ON_DRAIN)?;
            named_pool = PoolName::take_from(&mut parameters)?;
        }
        let backups = Policy::take_from(&mut parameters)?;
        parameters.finish()?;

        if preallocate == Some(true) && kind.is_some_and(|kind| !kind.is_device()) {
            return Err(Error::Unsupported("a directory cannot be preallocated; set type=image".into()));
        }
        if format_options.is_some() && kind.is_some_and(|kind| !kind.is_device()) {
            return Err(Error::Unsupported(
                "a directory is not formatted; leave out fsFormatOptions, or set type=image".into(),
            ));
        }
        if encrypted == Some(true) && kind.is_some_and(|kind| !kind.is_device()) {
            return Err(Error::Unsupported("a directory cannot be encrypted; set type=image".into()));
        }
        if preallocate == Some(false) && pool.stores.device().properties().always_reserves {
            let fix = "leave out preallocate, and to overcommit give the pool a share, as in NAME=lvm:VG/THINPOOL:200%";
            return Err(Error::Unsupported(format!("an LVM pool counts each volume at its whole size; {fix}")));
        }
        // Block access wins over `type`, so that one storage class can serve both block and filesystem claims.
        let needs_device = [preallocate, encrypted].contains(&Some(true))
            || format_options.is_some()
            || capabilities.iter().any(Capability::is_block);
        let kind = if needs_device { kind.filter(|kind| kind.is_device()).or(Some(VolumeType::Image)) } else { kind };
        let kind =
            kind.map(|kind| if kind == VolumeType::Image { pool.stores.device().properties().kind } else { kind });
        let mut filesystems = capabilities.iter().filter_map(Capability::filesystem);
        let filesystem = filesystems.next();
        if filesystems.any(|other| Some(other) != filesystem) {
            return Err(Error::Unsupported("the capabilities name different filesystems; name one".into()));
        }
        Ok(Self {
            kind,
            owner,
            preallocate,
            format_options,
            backups,
            filesystem,
            capabilities,
            is_shared: pool.owner().is_none(),
            encrypted,
            is_ciphertext,
            pool: named_pool,
            stores: pool.stores,
        })
    }

    pub fn for_ciphertext(self, is_ciphertext: bool) -> Self {
        Self { is_ciphertext, ..self }
    }

    /// An image is stored as it comes, so it must be encrypted exactly if the volume is to be.
    pub fn check_takes_image(&self) -> Result<()> {
        match (self.encrypted, self.is_ciphertext) {
            (Some(true), false) => Err(plain_image()),
            (Some(false), true) => Err(Error::Unsupported("the image is encrypted; leave out encrypted=false".into())),
            _ => Ok(()),
        }
    }

    pub fn check_type_fits(&self) -> Result<()> {
        self.kind.map_or(Ok(()), |kind| self.stores.for_new(kind).map(drop))
    }

    pub fn names_another_pool(&self, pool: &Pool) -> bool {
        self.pool.as_ref().is_some_and(|name| name != pool.name())
    }

    /// Whether the volume is ever to hold a filesystem that stowage mounts.
    pub fn mounts(&self) -> bool {
        !self.capabilities.iter().all(Capability::is_block)
    }

    /// The kind of volume that meets these options, as a copy of `source` if there is one.
    pub fn kind(&self, source: Option<&Record>, is_copy: bool) -> Result<(VolumeType, &'static dyn Store)> {
        let kind = self.kind.or(source.map(|source| source.kind)).unwrap_or_else(|| self.default_kind());
        let store = self.stores.for_new(kind)?;
        let check = |capability| check_capability(store, capability, self.is_shared, is_copy && self.only_reads());
        self.capabilities.iter().try_for_each(check)?;
        Ok((kind, store))
    }

    /// A copy that is only read, as backup tools make from a snapshot, never needs more room than its data takes.
    pub fn only_reads(&self) -> bool {
        self.capabilities.iter().all(|capability| capability.mode.only_reads())
    }

    fn default_kind(&self) -> VolumeType {
        // Sidecars and job templates fill in ext4 unasked, so only another filesystem shows that one is wanted.
        let names_filesystem = self.filesystem.is_some_and(|kind| kind != FsType::default());
        let is_for_one_node = !self.capabilities.iter().any(|capability| capability.mode.spans_nodes());
        if !self.is_shared || names_filesystem && is_for_one_node {
            self.stores.device().properties().kind
        } else {
            VolumeType::Directory
        }
    }

    /// Whether a new volume of this type takes all its space at once.
    pub fn reserves(&self, pool: &OpenPool, kind: VolumeType, is_copy: bool) -> bool {
        let by_default = || !(is_copy && self.only_reads()) && pool.can_reserve();
        kind.is_device()
            && (self.stores.device().properties().always_reserves || self.preallocate.unwrap_or_else(by_default))
    }

    pub fn record(
        &self,
        pool: &OpenPool,
        spec: &VolumeSpec,
        source: Option<&Record>,
    ) -> Result<(Record, &'static dyn Store)> {
        pool.check_takes_volumes()?;
        let (kind, store) = self.kind(source, spec.origin.is_some())?;
        // The files of a directory can be put on a new filesystem.
        let is_crossing = source.is_some_and(|source| !source.kind.is_device()) && kind.is_device() && self.mounts();
        let encrypted = source.map_or(self.is_ciphertext || self.encrypted == Some(true), |source| source.encrypted);
        if self.encrypted.is_some_and(|asked| asked != encrypted) && source.is_some() {
            let state = if encrypted { "encrypted" } else { "not encrypted" };
            let fix = "ask for the same, or export its files and import them into the new volume";
            return Err(Error::Unsupported(format!("the source is {state}, and a copy is as its source is; {fix}")));
        }
        if let Some(source) = source.filter(|_| !is_crossing)
            && let Some(difference) = self.content_difference(source)
        {
            let noun = self.stores.of(source.kind).map_or("", |store| store.properties().noun);
            let nature = source.filesystem.map_or(noun.into(), |filesystem| format!("{noun} with {filesystem}"));
            return Err(Error::Unsupported(format!("the source is {nature}; ask for the same {difference}")));
        }
        let filesystem = self.filesystem.or(source.and_then(|source| source.filesystem));
        let filesystem = filesystem.filter(|_| kind.is_device());
        let header = if encrypted { luks::HEADER_BYTES } else { 0 };
        let smallest = Size(filesystem.unwrap_or_default().minimum_bytes() + header);
        let (default, minimum) = match source {
            // A directory's size is only a label, so its files may well fit in less.
            Some(source) if is_crossing => (source.size, (smallest, "the filesystem's minimum")),
            Some(source) => (source.size, (source.size, "the size of the source")),
            None if kind.is_device() && self.mounts() => (DEFAULT_SIZE, (smallest, "the filesystem's minimum")),
            None => (DEFAULT_SIZE, (Size(1 + header), "one block")),
        };
        let step = store.size_step()?;
        let size = spec.size.choose(default, step, minimum)?;
        let sector_bytes = match source.filter(|_| !is_crossing) {
            Some(source) => source.sector_bytes,
            None => store.sector_bytes(pool, self.mounts())?,
        };
        let record = Record {
            format: store.properties().record_format,
            name: spec.name.clone(),
            kind,
            size: source.map_or(Ok(size), |source| source.size_to_grow_to(spec.size, size, step))?,
            filesystem,
            owner: source.filter(|_| !self.owner.is_given()).map_or(self.owner, |source| source.owner),
            preallocate: self.reserves(pool, kind, spec.origin.is_some()),
            format_options: self.format_options.clone().or_else(|| source?.format_options.clone()),
            sector_bytes,
            encrypted,
            origin: spec.origin.clone(),
            created: SystemTime::now(),
            claim: spec.requirements.parameters.claim(),
            class: spec.requirements.parameters.class(),
            is_block: self.capabilities.iter().any(Capability::is_block) && !self.mounts(),
            former_nodes: Vec::new(),
            backups: self.backups.clone(),
            many_nodes: AccessMode::widest(&self.capabilities),
        };
        Ok((record.for_store(store.properties()), store))
    }

    /// How an existing volume differs from what `spec` asks for. It may have been made under other defaults.
    pub fn difference(&self, spec: &VolumeSpec, existing: &Record) -> Result<Option<&'static str>> {
        let differences = [
            (spec.origin != existing.origin, "source"),
            (self.kind.is_some_and(|kind| kind != existing.kind), "type"),
            (!spec.size.admits(existing.size), "size"),
            (self.owner != existing.owner && (self.owner.is_given() || spec.origin.is_none()), "uid, gid or mode"),
            (self.preallocate.is_some_and(|asked| asked != existing.preallocate), "preallocate"),
            (self.format_options.is_some() && self.format_options != existing.format_options, "fsFormatOptions"),
        ];
        let first = differences.into_iter().find_map(|(differs, what)| differs.then_some(what));
        match first.or(self.content_difference(existing)) {
            None => self.kind(Some(existing), existing.origin.is_some()).map(|_| None),
            difference => Ok(difference),
        }
    }

    /// Why an existing volume cannot be used as asked. What the options leave open is not held against it.
    pub fn validate(&self, existing: &Record) -> Option<String> {
        let other_owner = self.owner.is_given() && self.owner != existing.owner;
        match self.content_difference(existing).or(other_owner.then_some("uid, gid or mode")) {
            Some(difference) => Some(format!("the volume was made with another {difference}")),
            None => self.kind(Some(existing), existing.origin.is_some()).err().map(|error| error.to_string()),
        }
    }

    fn content_difference(&self, existing: &Record) -> Option<&'static str> {
        if self.kind.is_some_and(|kind| kind != existing.kind) {
            return Some("type");
        }
        if self.encrypted.is_some_and(|asked| asked != existing.encrypted) {
            return Some("encryption");
        }
        self.filesystem.zip(existing.filesystem).filter(|(asked, has)| asked != has).map(|_| "filesystem")
    }
}

pub fn plain_image() -> Error {
    let fix = "export it with `--format files` and import that, or leave out encrypted";
    Error::Unsupported(format!("an image that is not encrypted cannot go into an encrypted volume; {fix}"))
}

/// With `admits_readers`, `ReadOnlyMany` passes although the readers must share one node.
pub fn check_capability(
    store: &dyn Store,
    capability: &Capability,
    is_shared: bool,
    admits_readers: bool,
) -> Result<()> {
    let Properties { kind, noun, allows_many_nodes, .. } = store.properties();
    let spans_nodes = capability.mode.spans_nodes() && !(admits_readers && capability.mode.only_reads());
    let (problem, fix) = match (spans_nodes, is_shared, allows_many_nodes) {
        (true, false, _) if capability.is_block() => {
            ("a local raw device can be used on one node only".into(), "for a filesystem")
        }
        // NFS could not keep another node within the folder.
        (true, false, _) if !kind.is_device() => {
            ("a local directory can be used on one node only".into(), "for type=image")
        }
        (true, true, false) => (format!("{noun} can be used on one node at a time"), "for type=directory"),
        _ => return store.check_capability(capability),
    };
    Err(Error::Unsupported(format!("{problem}; ask for a single-node access mode (ReadWriteOnce), or {fix}")))
}
