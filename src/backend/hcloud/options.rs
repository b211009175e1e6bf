//! What a request asks of a cloud volume.

use super::Labels;
use super::model::GIB;
use crate::host::Owner;
use crate::host::filesystem::FormatOptions;
use crate::volume::{
    AccessMode, Capability, Context, Error, MANY_NODES, Parameters, Requirements, Result, Size, SizeRange,
};

const MINIMUM: Size = Size(10 * GIB);
/// The value of the label [`MANY_NODES`] for a volume that has no writers.
pub const READERS: &str = "readers";
const FORMAT_OPTIONS: &str = "fsFormatOptions";

/// The labels that name a volume's claim, and the parameters that they come from.
const CLAIM_LABELS: [(&str, &str); 3] =
    [("pvc-name", "pvc/name"), ("pvc-namespace", "pvc/namespace"), ("pv-name", "pv/name")];

/// The parameters that the node needs. They reach it in the volume's context.
#[derive(Clone, Default)]
pub struct FirstUse {
    /// `fsFormatOptions`: further arguments for mkfs, such as `-i 8192`.
    pub format_options: FormatOptions,
    /// `uid`, `gid` and `mode`.
    pub owner: Owner,
}

impl FirstUse {
    pub fn take_from(parameters: &mut Parameters) -> Result<Self> {
        let format_options = parameters.take_exact(FORMAT_OPTIONS, FormatOptions::SYNTAX, FormatOptions::parse)?;
        Ok(Self { format_options: format_options.unwrap_or_default(), owner: parameters.take_owner()? })
    }
}

pub struct VolumeOptions {
    /// `labels`, such as `team=db,tier=gold`, over those of the claim and the driver.
    pub labels: Labels,
    pub context: Context,
}

impl VolumeOptions {
    /// The upstream driver lets unknown parameters pass, so its users' classes may have some.
    pub fn parse(requirements: Requirements, base: &Labels, ignore_unknown: bool) -> Result<Self> {
        let Requirements { capabilities, mut parameters } = requirements;
        capabilities.iter().filter(|capability| capability.is_block()).try_for_each(check_capability)?;
        let mut labels = base.clone();
        if let Some(mode) = AccessMode::widest(&capabilities) {
            labels.set(MANY_NODES, if mode.only_reads() { READERS } else { "true" });
        }
        for (label, parameter) in CLAIM_LABELS {
            parameters.set_by_orchestrator(parameter).and_then(|value| labels.set(label, value));
        }
        labels.extend(parameters.take_exact("labels", Labels::SYNTAX, Labels::parse)?.unwrap_or_default());
        let context = parameters.context_of(&[FORMAT_OPTIONS, "uid", "gid", "mode"]);
        FirstUse::take_from(&mut parameters)?;
        match parameters.finish() {
            Err(error) if ignore_unknown => tracing::warn!(%error, "ignoring a parameter"),
            other => other?,
        }
        Ok(Self { labels, context })
    }
}

/// For the disk itself. Other nodes get its files over NFS.
pub fn check_capability(capability: &Capability) -> Result<()> {
    if capability.mode.spans_nodes() {
        let problem =
            "a Hetzner volume attaches to one server at a time; ask for a single-node access mode (ReadWriteOnce)";
        return Err(Error::Unsupported(problem.into()));
    }
    Ok(())
}

pub fn new_size(range: SizeRange) -> Result<Size> {
    range.choose(MINIMUM, GIB, (MINIMUM, "the smallest Hetzner volume"))
}
