//! Makes a request for a volume fit the backup that it is to be filled from.

use std::sync::Arc;

use super::Manager;
use crate::host::filesystem::FsType;
use crate::restic::Lane;
use crate::restic::protocol::{Describe, ReadRecipe};
use crate::volume::{
    ALLOW_TORN, Access, AccessMode, Backup, BackupError, BackupId, Capability, Claim, ClaimObjects, ContentSource,
    Error, ErrorKind, Format, Job, Parameters, Placement, Policy, Recipe, Requirements, Result, Size, SizeRange,
    Volume, VolumeId, VolumeSpec, VolumeType, parse_switch,
};

pub const ALLOW_UNENCRYPTED: &str = "allowUnencrypted";
/// Only for a restore in place.
pub const NO_PASSPHRASE: &str = "noPassphrase";

/// The risks of a restore that a user has accepted by name.
pub(super) struct Consent {
    torn: bool,
    unencrypted: bool,
}

impl Consent {
    fn check(&self, backup: &Backup) -> Result<()> {
        match backup {
            Backup { torn: true, id, .. } if !self.torn => Err(BackupError::Torn(id.clone()).into()),
            Backup { decrypted: true, id, .. } if !self.unencrypted => Err(BackupError::Decrypted(id.clone()).into()),
            _ => Ok(()),
        }
    }
}

impl Manager {
    /// Checks and takes out the parameters that the backend does not know. A pool records a volume's own policy, and
    /// for a disk the orchestrator does.
    pub(super) fn take_own(&self, parameters: &mut Parameters) -> Result<Consent> {
        let mut switch = |name| parameters.clone().take_switch(name).inspect(|_| _ = parameters.discard(name));
        let (torn, unencrypted) = (switch(ALLOW_TORN)? == Some(true), switch(ALLOW_UNENCRYPTED)? == Some(true));
        if self.kind.features().attaches {
            Policy::take_from(parameters)?;
        }
        Ok(Consent { torn, unencrypted })
    }

    pub(super) async fn create(self: &Arc<Self>, mut spec: VolumeSpec) -> Result<Volume> {
        let consent = self.take_own(&mut spec.requirements.parameters)?;
        let Some(id) = BackupId::in_origin(spec.origin.as_ref()) else { return self.inner.create(spec).await };
        let backup = match self.repository()?.ask(Lane::Quick, Describe(id)).await {
            // A volume that exists needs its backup no longer.
            Err(error) if error.kind() == ErrorKind::NotFound && !self.kind.features().attaches => {
                return self.inner.create(spec).await;
            }
            other => other?,
        };
        consent.check(&backup)?;
        self.fit(&mut spec, &backup)?;
        if !self.kind.features().attaches {
            return self.inner.create(spec).await;
        }
        let (this, job) = (self.clone(), Job::for_volume(&spec)?);
        let (name, progress) = (format!("{:?}", spec.name), job.progress.clone());
        self.restores.run(name, job, async move { this.restore_disk(spec, backup, &progress).await }).await
    }

    /// What the request leaves open is as the backed up volume had it.
    fn fit(&self, spec: &mut VolumeSpec, backup: &Backup) -> Result<()> {
        let (Requirements { capabilities, parameters }, was_device) =
            (&mut spec.requirements, backup.of.kind.is_device());
        if backup.format == Format::Files && capabilities.iter().any(Capability::is_block) {
            return Err(BackupError::FilesAsBlock(backup.id.clone()).into());
        }
        // Orchestrators fill in ext4 unasked.
        let names_filesystem =
            capabilities.iter().filter_map(Capability::filesystem).any(|kind| kind != FsType::default());
        let wants_image = names_filesystem
            || ["preallocate", "fsFormatOptions"].iter().any(|name| parameters.get(name).is_some())
            || parameters.get("encrypted").and_then(parse_switch) == Some(true);
        let needs_directory = !self.kind.features().exports && AccessMode::widest(capabilities).is_some();
        let is_exported = self.kind.features().exports && capabilities.iter().any(Capability::spans_nodes_with_files);
        if !self.kind.features().attaches && parameters.get("type").is_none() {
            let is_image =
                backup.format == Format::Image || is_exported || (was_device || wants_image) && !needs_directory;
            parameters.set("type", if is_image { VolumeType::Image } else { VolumeType::Directory });
        }
        for capability in capabilities {
            if let Access::Mount { filesystem, .. } = &mut capability.access {
                *filesystem = filesystem.or(backup.filesystem);
            }
        }
        let (had, data) = (backup.of.size_bytes, backup.data_bytes.0);
        let is_directory = parameters.get("type").is_some_and(|kind| kind.eq_ignore_ascii_case("directory"));
        // A directory's size is only a label, which its files may have outgrown.
        let default = if was_device || is_directory { had } else { had.max(Size(data.saturating_add(data / 4))) };
        let least = if backup.format == Format::Image { had } else { Size(1) };
        if spec.size.required().is_none_or(|required| required < least) {
            spec.size =
                SizeRange::new(spec.size.choose(default, 1, (least, "the size of the backed up device"))?.into(), 0)?;
        }
        Ok(())
    }

    /// A request for a volume like the one that was backed up, under this name.
    pub(super) fn spec_like(
        &self,
        name: &str,
        backup: &Backup,
        recipe: &Recipe,
        placement: Placement,
    ) -> Result<VolumeSpec> {
        let is_block =
            backup.is_raw() || recipe.claim.as_ref().is_some_and(|claim| claim.is_block && backup.is_ciphertext());
        let mut capability = if is_block { Capability::block() } else { Capability::mount(None) };
        // A local directory could have only readers, which its topology kept on one node.
        let can_span = !self.kind.features().exports || !is_block && backup.of.kind.is_device();
        let many_nodes = recipe.claim.as_ref().and_then(|claim| claim.many_nodes);
        capability.mode = many_nodes.filter(|_| can_span).unwrap_or(capability.mode);
        Ok(VolumeSpec {
            name: name.parse()?,
            size: SizeRange::default(),
            requirements: Requirements {
                capabilities: vec![capability],
                parameters: recipe.parameters_for(&self.kind.to_string()).into(),
            },
            origin: Some(ContentSource::Snapshot(backup.id.snapshot_id())),
            placement,
        })
    }

    /// A pool puts the backup's data in place of the volume's. A disk cannot be replaced whole or not at all, so a new one
    /// takes its place in the orchestrator, and the old one stays.
    pub async fn restore_in_place(
        self: &Arc<Self>,
        id: VolumeId,
        backup: BackupId,
        mut given: Parameters,
    ) -> Result<Volume> {
        let repository = self.repository()?;
        let backup = repository.ask(Lane::Quick, Describe(backup)).await?;
        self.take_own(&mut given.clone())?.check(&backup)?;
        if !self.kind.features().attaches {
            return self.inner.restore(id, backup.id.snapshot_id()).await;
        }
        if let Some(orchestrator) = &self.orchestrator {
            orchestrator.prepare_recovery(&id, None).await?;
        }
        let (old, claim) = (self.inner.get(id.clone()).await?, self.claim(&id).await?);
        let unbound = "a disk is restored by giving its claim a new one, and this has no claim; run `stowage volume create \
                       NAME --from-backup`";
        let (orchestrator, claim) = self.orchestrator.as_ref().zip(claim).ok_or(Error::Unsupported(unbound.into()))?;
        let check_unused = |volume: &Volume| match volume.attached_to.first() {
            Some(node) => Err(Error::InUse { id: id.clone(), place: format!("on node {node}") }),
            None if claim.is_block && backup.format == Format::Files => {
                Err(BackupError::FilesAsBlock(backup.id.clone()).into())
            }
            None => Ok(()),
        };
        if given.take_switch(NO_PASSPHRASE)? != Some(true) {
            self.check_needs_no_secret(&backup, &claim)?;
        }
        check_unused(&old)?;
        let parameters = claim.parameters.clone();
        let recipe = Recipe { backend: self.kind.to_string(), parameters, claim: Some(claim.clone()) };
        let name = format!("restored-{}", crate::volume::digest(&format!("{id} {}", backup.id.0)));
        let mut spec = self.spec_like(
            &name,
            &backup,
            &recipe,
            Placement { requisite: old.topology.clone(), preferred: Vec::new() },
        )?;
        spec.size = SizeRange::new(old.size.into(), 0)?;
        if !claim.is_block && backup.format == Format::Files {
            spec.requirements.capabilities = vec![Capability::mount(claim.filesystem)];
        }
        for name in [ALLOW_TORN, ALLOW_UNENCRYPTED] {
            spec.requirements.parameters.set(name, given.take_switch(name)?.unwrap_or_default());
        }
        let new = self.create(spec).await?;
        check_unused(&self.inner.get(id.clone()).await?)?;
        orchestrator.recover(&id, &new, None).await?;
        self.inner.get(new.id).await
    }

    /// Nomad shows nobody a volume's secrets, so a new registration has none. An encrypted disk would then not mount,
    /// and a blank one would be formatted without encryption. Only a backup of files shows that it was neither.
    pub(super) fn check_needs_no_secret(&self, backup: &Backup, claim: &Claim) -> Result<()> {
        let may_need_one = self.kind.features().uses_luks && backup.filesystem.is_none() && backup.of.kind.is_device();
        match claim.objects {
            ClaimObjects::Nomad(_) if may_need_one => Err(BackupError::HiddenSecrets(backup.id.clone()).into()),
            _ => Ok(()),
        }
    }

    pub async fn recipe(&self, id: BackupId) -> Result<Recipe> {
        self.repository()?.ask(Lane::Quick, ReadRecipe(id)).await
    }
}
