//! What a class asks of a volume, in the upstream driver's spellings.

use std::collections::BTreeMap;

use super::group::{Filter, GroupOptions};
use super::model::{KIB, Properties};
use super::{Cluster, Labelling, ObjectName, RemoteAccess, context, qos};
use crate::host::filesystem::{FormatOptions, FsType, XfsCommand};
use crate::host::mount::MountFlags;
use crate::host::nfs::Squash;
use crate::volume::{
    AccessMode, Capability, Context, Error, NFS_SQUASH, Name, Parameters, Requirements, Result, Size, SizeRange,
};

pub const PREFIX: &str = "linstor.csi.linbit.com/";
const DEFAULT_SIZE: Size = Size(1 << 30);
const LAYERS: [&str; 6] = ["DRBD", "STORAGE", "LUKS", "NVME", "CACHE", "WRITECACHE"];

/// Upstream ignores the first. The rest set up its own NFS server.
const WITHOUT_EFFECT: [&str; 4] = ["sizeKiB", "nfsConfigTemplate", "nfsServiceName", "nfsRecoveryVolumeSize"];

pub struct VolumeOptions {
    pub group: GroupOptions,
    pub policy: Policy,
    pub access: RemoteAccess,
    pub labelling: Labelling,
    /// `overProvision`: how many times their size the pools are reported to hold, such as `2.5`.
    pub over_provision: Option<f64>,
    /// `qos.linbit.com/*`, as properties of the definition.
    pub limits: Properties,
    /// `None` for a block volume.
    pub filesystem: Option<FsType>,
    /// Whether many nodes are to write to the filesystem.
    pub is_exported: bool,
    /// `fsOpts`, such as `-E lazy_itable_init=0`.
    pub format_options: String,
    pub context: Context,
    /// The namespace and name of the claim.
    claim: Option<(String, String)>,
    /// `usePvcName`: the resource is called `<namespace>-<claim>`.
    is_named_after_claim: bool,
}

/// `placementPolicy`.
pub enum Policy {
    /// One replica on or near the preferred node, and the rest where the topology allows.
    AutoPlaceTopology,
    /// Wherever LINSTOR likes.
    AutoPlace,
    /// On the preferred nodes, in order.
    FollowTopology,
    /// One replica in the emptiest pool of the preferred node's zone, and the rest wherever LINSTOR likes.
    Balanced,
    Manual(Manual),
}

/// `nodeList`, `clientList` and `disklessStoragePool`.
pub struct Manual {
    pub with_disk: Vec<String>,
    pub without: Vec<String>,
    pub diskless_pool: Option<String>,
}

impl Manual {
    /// Without a `nodeList`, any node may that is not to be a client.
    pub fn may_hold_data(&self, node: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case(node));
        if self.with_disk.is_empty() { !is_in(&self.without) } else { is_in(&self.with_disk) }
    }
}

impl VolumeOptions {
    pub async fn parse(Requirements { capabilities, parameters }: Requirements, cluster: &Cluster) -> Result<Self> {
        let Cluster { api, labelling, remote_access, .. } = cluster;
        let mut given = parameters.with_optional_prefix(PREFIX);
        for name in WITHOUT_EFFECT {
            given.discard(name);
        }
        let labelling = labelling.resolve(api).await?;
        let claim = given.set_by_orchestrator("pvc/namespace").zip(given.set_by_orchestrator("pvc/name"));
        let claim = claim.map(|(namespace, name)| (namespace.to_owned(), name.to_owned()));
        let (group, policy) = (take_group(&mut given, &labelling)?, take_policy(&mut given)?);
        let layers = group.layers(api).await?;
        let has_layer = |name: &str| layers.iter().any(|layer| layer == name);
        let is_networked = has_layer("DRBD") || has_layer("NVME");
        // Upstream ignores this switch, and so would leave the data readable.
        if given.take_switch("encryption")? == Some(true) && !has_layer("LUKS") {
            let expected = "it only with luks in layerList, which is what encrypts";
            return Err(Error::BadParameter { name: "encryption".into(), expected });
        }
        let usual_access = match policy {
            _ if !is_networked => RemoteAccess::local_only(),
            Policy::Balanced if *remote_access == RemoteAccess::anywhere() => RemoteAccess::same_zone(),
            _ => remote_access.clone(),
        };
        let access = given.take_exact("allowRemoteVolumeAccess", RemoteAccess::SYNTAX, RemoteAccess::parse)?;
        let access = access.unwrap_or(usual_access);

        let checked = |text: &str| FormatOptions::parse(text).map(|_| text.to_owned());
        let format_options = given.take_exact("fsOpts", FormatOptions::SYNTAX, checked)?.unwrap_or_default();
        let mount_options = given.take_exact("mountOpts", "", any_text)?.unwrap_or_default();
        MountFlags::parse(&[&mount_options])?;
        let checked = |text: &str| XfsCommand::parse(text).map(|_| text.to_owned());
        let xfs_command = given.take_exact("postMountXfsOpts", XfsCommand::SYNTAX, checked)?.unwrap_or_default();
        let ratio = |text: &str| text.parse().ok().filter(|ratio: &f64| *ratio >= 0.0);
        let over_provision = given.take("overProvision", "a ratio such as 2.5", ratio)?;
        let limits = qos::take(&mut given)?;
        let mut context = given.context_of(&["uid", "gid", "mode", NFS_SQUASH]);
        given.take(NFS_SQUASH, Squash::SYNTAX, Squash::parse)?;
        let is_exported = capabilities.iter().any(|it| it.mode == AccessMode::ClusterWriters && !it.is_block());
        // Upstream opens the root of such a volume to all.
        if !given.take_owner()?.is_given() && is_exported {
            context.insert("mode".into(), "0777".into());
        }
        context.extend(context::for_volume(&mount_options, &xfs_command, &access));
        let is_named_after_claim = given.take_switch("usePvcName")?.unwrap_or(false);
        given.without_foreign().finish()?;

        let filesystem = filesystem_for(&capabilities, &layers)?;
        Ok(Self {
            group,
            policy,
            access,
            labelling,
            over_provision,
            limits,
            filesystem,
            is_exported,
            format_options,
            context,
            claim,
            is_named_after_claim,
        })
    }

    pub fn resource_name(&self, name: &Name) -> ObjectName {
        let claim = self.claim().filter(|_| self.is_named_after_claim);
        let after_claim = claim.and_then(|(namespace, name)| ObjectName::parse(&format!("{namespace}-{name}")));
        after_claim.unwrap_or_else(|| ObjectName::for_request("vol", name))
    }

    pub fn claim(&self) -> Option<(&str, &str)> {
        self.claim.as_ref().map(|(namespace, name)| (namespace.as_str(), name.as_str()))
    }

    pub fn size_within(&self, range: SizeRange, source: Option<Size>) -> Result<Size> {
        match (source, self.filesystem) {
            (Some(source), _) => range.choose(source, KIB, (source, "the size of its source")),
            (None, Some(kind)) => range.choose(DEFAULT_SIZE, KIB, (Size(kind.minimum_bytes()), "for its filesystem")),
            (None, None) => range.choose(DEFAULT_SIZE, KIB, (Size(4 * KIB), "one block")),
        }
    }
}

fn filesystem_for(capabilities: &[Capability], layers: &[String]) -> Result<Option<FsType>> {
    let refuse = |problem: &str| Err(Error::Unsupported(problem.into()));
    let mut kinds = capabilities.iter().map(|one| (!one.is_block()).then(|| one.filesystem().unwrap_or_default()));
    let first = kinds.next().flatten();
    let has_many_writers = capabilities.iter().any(|one| one.mode == AccessMode::ClusterWriters);
    if kinds.any(|kind| kind != first) {
        refuse("the capabilities name different access types or filesystems; ask for one")
    } else if first == Some(FsType::Btrfs) {
        refuse("LINSTOR cannot format btrfs; ask for ext4 or xfs")
    } else if has_many_writers && first.is_none() && layers.first().is_none_or(|top| top != "DRBD") {
        refuse("only DRBD lets two nodes write to one device; start layerList with drbd")
    } else {
        Ok(first)
    }
}

fn take_group(given: &mut Parameters, labelling: &Labelling) -> Result<GroupOptions> {
    let mut count = |name| {
        given.take(name, "a number up to 32, or 0 for the group's", |text| text.parse().ok().filter(|n| *n <= 32))
    };
    let place_count = match (count("autoPlace")?, count("placementCount")?) {
        (Some(one), Some(other)) if one != other => {
            return Err(Error::BadParameter { name: "autoPlace".into(), expected: "it or placementCount, not both" });
        }
        (one, other) => one.or(other),
    };
    let property = |key: &str| labelling.property(key);
    let mut properties_in = |name| Result::Ok(take_words(given, name)?.iter().map(|key| property(key)).collect());
    let (replicas_on_same, replicas_on_different) =
        (properties_in("replicasOnSame")?, properties_in("replicasOnDifferent")?);
    let spread = |text: &str| serde_saphyr::from_str::<BTreeMap<String, u32>>(text).ok();
    let spread = given.take_exact("xReplicasOnDifferent", "a YAML map such as {zone: 2}", spread)?.unwrap_or_default();
    let layers = |text: &str| {
        let layers: Vec<_> = text.split_whitespace().map(str::to_uppercase).collect();
        layers.iter().all(|layer| LAYERS.contains(&layer.as_str())).then_some(layers)
    };
    let known_layers = "some of drbd, luks, nvme, cache, writecache and storage, with spaces between";
    let filter = Filter {
        place_count,
        storage_pool_list: take_words(given, "storagePool")?,
        not_place_with_rsc_regex: given.take_exact("doNotPlaceWithRegex", "", any_text)?,
        replicas_on_same,
        replicas_on_different,
        x_replicas_on_different_map: spread.into_iter().map(|(key, count)| (property(&key), count)).collect(),
        layer_stack: given.take("layerList", known_layers, layers)?.unwrap_or_default(),
        diskless_on_remaining: given.take_switch("disklessOnRemaining")?.unwrap_or(false),
    };
    let drbd = given.take_under("DrbdOptions/").into_iter().map(|(key, value)| (format!("DrbdOptions/{key}"), value));
    let properties = drbd.chain(given.take_under(&format!("property.{PREFIX}"))).collect();
    let name =
        given.take_exact("resourceGroup", "2 to 48 letters, digits, dashes and underscores", ObjectName::parse)?;
    GroupOptions::new(name, filter, properties)
}

fn take_policy(given: &mut Parameters) -> Result<Policy> {
    let (with_disk, without) = (take_words(given, "nodeList")?, take_words(given, "clientList")?);
    let diskless_pool = given.take_exact("disklessStoragePool", "", any_text)?;
    let named = given.take("placementPolicy", "", any_text)?;
    let bad = |name: &str, expected| Err(Error::BadParameter { name: name.into(), expected });
    match named.as_deref() {
        _ if !with_disk.is_empty() || !without.is_empty() => {
            Ok(Policy::Manual(Manual { with_disk, without, diskless_pool }))
        }
        Some("manual") => bad("nodeList", "the nodes that are to hold the data"),
        Some("balanced") => Ok(Policy::Balanced),
        None | Some("autoplacetopology") => Ok(Policy::AutoPlaceTopology),
        Some("autoplace") => Ok(Policy::AutoPlace),
        Some("followtopology") => Ok(Policy::FollowTopology),
        Some(_) => bad("placementPolicy", "AutoPlaceTopology, AutoPlace, FollowTopology, Balanced or Manual"),
    }
}

fn any_text(text: &str) -> Option<String> {
    Some(text.to_owned())
}

fn take_words(given: &mut Parameters, name: &'static str) -> Result<Vec<String>> {
    let words = |text: &str| Some(text.split_whitespace().map(str::to_owned).collect());
    Ok(given.take_exact(name, "", words)?.unwrap_or_default())
}
