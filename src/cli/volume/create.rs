//! `stowage volume create`, which also restores and clones.

use std::collections::BTreeMap;

use clap::Args;
use futures_util::future::OptionFuture;

use super::report::{backup_label, check_whole, label, summary};
use crate::admin::protocol;
use crate::backend::BackendKind;
use crate::cli::arguments::{Storage, name, parameter, parameter_map};
use crate::cli::claim::ForClaim;
use crate::cli::jobs::Job;
use crate::cli::{Driver, bad_arguments, refuse, size};
use crate::host::filesystem::FsType;
use crate::proto::volume_capability::access_mode::Mode;
use crate::proto::{self, CapacityRange, CreateVolumeRequest, TopologyRequirement, VolumeCapability};
use crate::settings::{Result, choice};
use crate::volume::{
    ALLOW_TORN, Backup, BackupError, ContentSource, Format, JobKind, Name, NodeId, ORCHESTRATOR_PREFIX, Parameters,
    Size, Topology, UNFINISHED_IMPORT, VolumeType, parse_switch,
};

/// A disk does not store these parameters. Only an orchestrator passes them to the node, so here they would be lost.
const KEPT_BY_ORCHESTRATORS: [&str; 7] =
    ["uid", "gid", "mode", "fsFormatOptions", "mountOpts", "backupSchedule", "backupKeep"];

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume create data --size 10G
  stowage volume create db --size 20GiB --filesystem xfs --parameter uid=999
  stowage volume create cache --type directory
  stowage volume create uploads --many-nodes
  stowage volume create secrets --pool fast --encrypted
  stowage volume create db-again --from-snapshot before-upgrade
  stowage volume create db-again --from-backup db
  stowage volume create db --size 20GiB --node worker-2 --claim shop/data-postgres-0")]
pub struct Create {
    /// A name that no other volume has.
    #[arg(value_parser = name)]
    name: Name,

    /// Such as 10G or 512MiB [default: 1GiB, the backend's minimum, or the size of the source]
    #[arg(long, value_parser = size::parse)]
    size: Option<Size>,

    /// image, thin in an LVM pool, or directory, whose size takes a quota to enforce [default: that of the source, or image, or on shared directory]
    #[arg(long = "type", value_name = "TYPE", value_parser = choice::<VolumeType>)]
    kind: Option<VolumeType>,

    /// ext4, xfs or btrfs. Implies --type image.
    #[arg(long, conflicts_with = "block")]
    filesystem: Option<FsType>,

    /// For use as a raw device, with no filesystem. Implies --type image.
    #[arg(long)]
    block: bool,

    /// Let many nodes write to it at once, as with ReadWriteMany.
    #[arg(long, conflicts_with = "block")]
    many_nodes: bool,

    /// The node that is to keep a local volume [default: this one, if it has room]
    #[arg(long)]
    node: Option<NodeId>,

    #[command(flatten)]
    storage: Storage,

    /// Fill it from this snapshot.
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "from_volume")]
    from_snapshot: Option<String>,

    /// Fill it from this volume.
    #[arg(long, value_name = "VOLUME")]
    from_volume: Option<String>,

    /// Fill it from this backup, or from the latest of this volume. It gets that volume's parameters too.
    #[arg(long, value_name = "BACKUP", conflicts_with_all = ["from_snapshot", "from_volume"])]
    from_backup: Option<String>,

    /// Accept a backup that is torn.
    #[arg(long, requires = "from_backup")]
    allow_torn: bool,

    /// A parameter as in a storage class, such as uid=1000. May be repeated.
    #[arg(long = "parameter", short, value_name = "NAME=VALUE", value_parser = parameter)]
    parameters: Vec<(String, String)>,

    #[command(flatten)]
    claim: ForClaim,
}

impl Create {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let mut controller = driver.controller()?;
        let backup =
            OptionFuture::from(self.from_backup.as_ref().map(|named| driver.backup(named))).await.transpose()?;
        let mut parameters = self.parameters(driver)?;
        if let Some(backup) = &backup {
            self.inherit(driver, backup, &mut parameters).await?;
        }
        let is_block = self.block || backup.as_ref().is_some_and(Backup::is_raw);
        let origin = backup.as_ref().map(|backup| ContentSource::Snapshot(backup.id.snapshot_id()));
        let mode = if self.many_nodes { Mode::MultiNodeMultiWriter } else { Mode::SingleNodeWriter };
        let capability = VolumeCapability::new(is_block, self.filesystem, Vec::new(), mode);
        let request = CreateVolumeRequest {
            name: self.name.as_str().into(),
            capacity_range: self.size.map(at_least),
            volume_capabilities: vec![capability],
            parameters: parameters.into_iter().chain(self.claim.parameters()).collect(),
            accessibility_requirements: self.placement(driver).await?,
            volume_content_source: origin.or(self.origin(driver).await?).map(ContentSource::into),
            ..Default::default()
        };
        // For a name that is taken, CSI returns the old volume, which would look new or freshly restored.
        let mut earlier = driver.volumes().await?.items;
        let taken = || refuse(format!("a volume named {:?} exists already; choose another name", self.name));
        // A restore takes the place of one that was killed.
        earlier.retain(|other| {
            backup.is_none() || !other.problem.as_ref().is_some_and(|it| it.contains(UNFINISHED_IMPORT))
        });
        if earlier.iter().any(|other| other.name.as_deref() == Some(self.name.as_str())) {
            return taken();
        }
        self.claim.hold(&driver.client).await?;
        let call = async { Ok(controller.create_volume(request).await?.into_inner().volume.unwrap_or_default()) };
        let job = Job { driver, kind: JobKind::Volume, subject: self.name.as_str() };
        let created = match &backup {
            Some(backup) => {
                eprintln!("restoring {}", backup_label(backup));
                job.follow(call).await?
            }
            None if self.from_snapshot.is_some() || self.from_volume.is_some() => job.follow_copy(call).await?,
            None => call.await?,
        };
        // LINSTOR lists a name that is invalid there as a hash, which the check above misses.
        if earlier.iter().any(|other| other.id.as_str() == created.volume_id) {
            return taken();
        }
        let volume = driver.volume(&created.volume_id).await?;
        self.claim.bind(&driver.client, &volume.id).await?;
        driver.output.print(&volume, |volume| format!("created volume {}: {}", label(volume), summary(volume)))
    }

    fn parameters(&self, driver: &Driver) -> Result<BTreeMap<String, String>> {
        if driver.attaches() {
            self.check_suits_a_disk(driver.info.backend)?;
            return parameter_map(self.parameters.iter().cloned().chain(self.storage.parameters()));
        }
        let needs_device = self.block || self.filesystem.is_some();
        if needs_device && self.kind.is_some_and(|kind| !kind.is_device()) {
            return bad_arguments("a directory has no filesystem or device of its own; give --type image");
        }
        let kind = self.kind.or(needs_device.then_some(VolumeType::Image));
        parameter_map(
            self.parameters
                .iter()
                .cloned()
                .chain(self.storage.parameters())
                .chain(kind.map(|kind| ("type".into(), kind.to_string()))),
        )
    }

    /// Adds the parameters of the backed up volume, unless the new one is to be of another kind.
    async fn inherit(&self, driver: &Driver, backup: &Backup, given: &mut BTreeMap<String, String>) -> Result<()> {
        let own = Parameters::from(given.clone());
        check_whole(backup, self.allow_torn || own.get(ALLOW_TORN).and_then(parse_switch) == Some(true))?;
        if backup.format == Format::Image && self.kind.is_some_and(|kind| !kind.is_device()) {
            return bad_arguments(BackupError::ImageAsDirectory(backup.id.clone()).to_string());
        }
        let recipe = driver.client.ask(protocol::BackupRecipe(backup.id.clone())).await?;
        let is_alike =
            self.filesystem.is_none() && own.get("type").is_none_or(|kind| kind == backup.of.kind.to_string());
        let mut inherited =
            recipe.parameters_for(&if is_alike { driver.info.backend.to_string() } else { String::new() });
        // The type of a logical volume goes with its pool.
        if own.get("pool").is_some() && backup.of.kind == VolumeType::Thin {
            inherited.remove("type");
        }
        inherited.retain(|name, _| !name.starts_with(ORCHESTRATOR_PREFIX) && own.get(name).is_none());
        given.extend(inherited.into_iter().chain(self.allow_torn.then(|| (ALLOW_TORN.into(), "true".into()))));
        Ok(())
    }

    fn check_suits_a_disk(&self, backend: BackendKind) -> Result<()> {
        let is_lost = |name: &str| {
            let bare = name.rsplit_once('/').map_or(name, |(_prefix, bare)| bare);
            KEPT_BY_ORCHESTRATORS.iter().any(|lost| lost.eq_ignore_ascii_case(bare))
        };
        if self.kind.is_some() {
            bad_arguments(format!("every volume of the {backend} backend is a disk; leave out --type"))
        } else if self.filesystem.is_some() && !backend.features().records_filesystem && self.from_backup.is_none() {
            bad_arguments(format!(
                "a {backend} volume is formatted at its first mount; give --filesystem to that command"
            ))
        } else if let Some((name, _)) = self.parameters.iter().find(|(name, _)| is_lost(name)) {
            bad_arguments(format!(
                "only an orchestrator can keep the parameter {name:?} for a disk; leave it out, and use `stowage \
                 volume mount --flags`, chown or chmod"
            ))
        } else {
            Ok(())
        }
    }

    /// A volume that is made by hand is mostly mounted by hand, on the same node. A copy stays beside its source.
    async fn placement(&self, driver: &Driver) -> Result<Option<TopologyRequirement>> {
        let is_copy = self.from_snapshot.is_some() || self.from_volume.is_some();
        match (&self.node, driver.node()) {
            (Some(node), _) if driver.features().is_node_local => {
                let requisite = vec![Topology::of_node(&node.label()).into()];
                Ok(Some(TopologyRequirement { requisite, preferred: Vec::new() }))
            }
            (Some(_), _) => {
                bad_arguments(format!("{} volumes are not tied to one node; leave out --node", driver.info.backend))
            }
            (None, Ok(_)) if is_copy && driver.features().is_node_local => Ok(None),
            (None, Ok(mut node)) => {
                let here = node.node_get_info(proto::NodeGetInfoRequest {}).await?.into_inner().accessible_topology;
                Ok(here.map(|here| TopologyRequirement { requisite: Vec::new(), preferred: vec![here] }))
            }
            (None, Err(_)) => Ok(None),
        }
    }

    async fn origin(&self, driver: &Driver) -> Result<Option<ContentSource>> {
        Ok(match (&self.from_snapshot, &self.from_volume) {
            (Some(named), _) => Some(ContentSource::Snapshot(driver.snapshot(named).await?.id)),
            (None, Some(named)) => Some(ContentSource::Volume(driver.volume(named).await?.id)),
            (None, None) => None,
        })
    }
}

pub fn at_least(size: Size) -> CapacityRange {
    CapacityRange { required_bytes: size.into(), limit_bytes: 0 }
}
