//! Guards creating, deleting and detaching, the calls in which Nomad names no namespace.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::attempts::{Attempt, Existing};
use super::error::Error;
use super::{Registration, Registrations, Task};
use crate::volume::{
    ControllerBackend, ErrorKind, KeyedLock, NodeId, Result, Volume, VolumeId, VolumeSpec, uninterrupted,
};

pub struct ControllerGuard {
    task: Arc<Task>,
    backend: Arc<dyn ControllerBackend>,
    attempts: PathBuf,
    names: KeyedLock,
}

impl ControllerGuard {
    pub fn new(task: Arc<Task>, backend: Arc<dyn ControllerBackend>, lasting_folder: &Path) -> Self {
        Self { task, backend, attempts: lasting_folder.join("unanswered-creates"), names: KeyedLock::default() }
    }

    /// Never returns a volume that an earlier, answered call made. Nomad does not repeat a create for a volume that it
    /// has registered, so such a call is meant for a different volume.
    ///
    /// `create` is the backend's call. It keeps the caller's deadline itself, because giving up on this method could
    /// end the record of a call whose volume Nomad never gets.
    pub async fn create(&self, spec: &VolumeSpec, create: impl Future<Output = Result<Volume>>) -> Result<Volume> {
        let name = spec.name.clone();
        let guard = Arc::new(self.names.lock(format!("{name:?}")).await?);
        let registered = match self.task.registrations().await? {
            Registrations::Visible(all) => all,
            Registrations::Hidden(_) => Vec::new(),
        };
        let taken_by = |holder: &Registration| Error::NameRegistered { name: name.clone(), holder: holder.to_string() };
        if let Some(holder) = registered.iter().find(|one| one.name == name.as_str()) {
            return Err(taken_by(holder).into());
        }

        let attempt = Arc::new(Attempt::new(&self.attempts, spec)?);
        let present = Existing::list(&*self.backend).await?;
        let (begun, backend) = (attempt.clone(), self.backend.clone());
        let earlier = uninterrupted(guard.clone(), move || begun.begin(&*backend, present)).await?;
        let outcome = create.await;
        let was_refused = |kind| matches!(kind, ErrorKind::Invalid | ErrorKind::OutOfRange | ErrorKind::Conflict);
        if outcome.as_ref().err().is_none_or(|error| error.proves_absence() || was_refused(error.kind())) {
            uninterrupted(guard.clone(), move || Ok(attempt.end()?)).await?;
        }

        let volume = outcome?;
        if let Some(holder) = registered.iter().find(|one| one.is_of(&volume.id)) {
            Err(taken_by(holder).into())
        } else if earlier.ids.contains(&volume.id) {
            Err(Error::NameExists { name, id: volume.id }.into())
        } else if !earlier.covers(self.backend.node_of(volume.id.as_str())) {
            Err(Error::NameUncertain(name).into())
        } else {
            Ok(volume)
        }
    }

    /// Nomad deletes before it deregisters, so the caller's own registration is among those listed.
    pub async fn delete(&self, id: VolumeId) -> Result<()> {
        match self.task.registrations().await?.of(&id) {
            // A folder that stowage did not make is never deleted, and so may be registered any number of times.
            Some(holders) if holders.len() > 1 && self.may_have_data(&id).await => {
                Err(Error::RegisteredTwice { id, holders: Registration::list(&holders) }.into())
            }
            // If the volume cannot be read, the delete fails for the same reason and reports it.
            None if self.backend.get(id.clone()).await.is_ok_and(|volume| volume.is_contested) => {
                Err(Error::Contested(id).into())
            }
            _ => self.backend.delete(id).await,
        }
    }

    async fn may_have_data(&self, id: &VolumeId) -> bool {
        !self.backend.is_foreign(id)
            && self.backend.get(id.clone()).await.err().is_none_or(|error| error.kind() != ErrorKind::NotFound)
    }

    /// When a refused allocation ends, Nomad detaches its volume, though the owner may have that mounted. The last
    /// registration to let go detaches it instead.
    pub async fn detach(&self, id: VolumeId, node: Option<NodeId>) -> Result<()> {
        let holders = self.task.registrations().await?.of(&id).unwrap_or_default();
        if holders.iter().filter(|one| one.is_in_use()).count() > 1 {
            tracing::warn!(volume = %id, holders = Registration::list(&holders), "left attached for the other holder");
            return Ok(());
        }
        self.backend.detach(id, node).await
    }
}
