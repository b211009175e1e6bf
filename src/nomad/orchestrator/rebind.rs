//! Takes a volume out of Nomad and puts it back. Each change is noted before it is made, so that any plugin can go on.

use std::slice;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Session;
use super::jobs::Allocation;
use super::notes::Note;
use super::specification::Specification;
use crate::nomad::api::Result;
use crate::nomad::error::Error;
use crate::pool::Key;
use crate::volume::{Volume, VolumeId};

/// How long one call waits for the scheduler to act on a stop.
const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Session<'_> {
    /// Stops the allocations and deregisters the volumes, or returns what is in the way.
    ///
    /// The scheduler replaces an allocation in the step that stops it, and the replacement would fail on the old client.
    /// So that client is ineligible until the volumes are deregistered, which does not wait for the tasks to end.
    pub(super) async fn withdraw(&self, volumes: &[VolumeId]) -> Result<Option<String>> {
        let mut notes = Vec::new();
        let (all, mut registered) = (self.registrations().await?, Vec::new());
        for volume in volumes {
            let mut note = self.read_note(volume).await?.unwrap_or_default();
            for one in all.iter().filter(|one| one.is_of(volume)) {
                if let Some(shown) = self.specification(&one.namespace, &one.id).await? {
                    note.keep(shown.clone().restored()?);
                    registered.push(shown);
                }
            }
            notes.extend((!note.registrations.is_empty()).then_some((volume, note)));
        }
        if let Some(obstacle) = self.stop_users(&registered, &mut notes).await? {
            return Ok(Some(obstacle));
        }
        for it in &registered {
            self.deregister(it).await?;
        }
        for (volume, note) in &mut notes {
            self.reopen(volume, note).await?;
        }
        Ok(None)
    }

    async fn stop_users(
        &self,
        registered: &[Specification],
        notes: &mut [(&VolumeId, Note)],
    ) -> Result<Option<String>> {
        let Some((first, _)) = notes.first().filter(|_| !registered.is_empty()) else { return Ok(None) };
        let (node, plugin) = (Key::node_in(first.as_str()), self.task.plugin_id());
        let client = self.clients().await?.into_iter().find(|client| client.label(plugin) == node);
        let id = client.as_ref().map(|client| client.id.as_str());
        let users = async || {
            let mut users = self.users(id, registered).await?;
            users.retain(Allocation::is_wanted);
            Result::Ok(users)
        };
        let running = users().await?;
        if let Some(batch) = running.iter().find(|it| it.is_batch()) {
            return Ok(Some(format!("the batch allocation {} must finish, or be stopped", batch.label())));
        }
        for it in &running {
            if let Some(obstacle) = self.deployment_obstacle(it).await? {
                return Ok(Some(obstacle));
            }
        }
        let to_close = id.filter(|_| !running.is_empty() && client.as_ref().is_some_and(|it| it.takes_work()));
        for (volume, note) in notes.iter_mut() {
            note.client = id.map(str::to_owned).or(note.client.take());
            note.has_closed_client |= to_close.is_some();
            self.write_note(volume, note).await?;
        }
        if let Some(id) = to_close {
            self.close_client(id).await?;
        }

        let (began, mut asked) = (Instant::now(), Vec::new());
        loop {
            let running = users().await?;
            let Some(first) = running.first() else { return Ok(None) };
            // One that was placed just now is left to the next call, which closes the client for it.
            let is_open = to_close.is_none() && client.as_ref().is_some_and(|it| it.takes_work());
            if is_open || began.elapsed() > SCHEDULER_TIMEOUT {
                return Ok(Some(format!("Nomad has yet to stop the allocation {}", first.label())));
            }
            for it in running {
                if !asked.contains(&it.id) {
                    self.stop_allocation(&it).await?;
                    asked.push(it.id);
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn rebind(&self, from: &VolumeId, to: &Volume) -> Result<()> {
        // Someone may have registered it again meanwhile.
        if let Some(obstacle) = self.withdraw(slice::from_ref(from)).await? {
            return Err(Error::StillBound(obstacle));
        }
        let Some(mut note) = self.read_note(from).await? else { return Ok(()) };
        note.registrations.iter_mut().for_each(|it| it.point_at(to));
        self.write_note(from, &note).await?;
        for it in self.missing(&note).await? {
            self.register(it).await?;
        }
        Ok(())
    }

    pub(super) async fn resume(&self, volumes: &[VolumeId]) -> Result<()> {
        let mut notes = Vec::new();
        for volume in volumes {
            let Some(mut note) = self.read_note(volume).await? else { continue };
            self.reopen(volume, &mut note).await?;
            self.put_back(&note).await?;
            notes.push((volume, note));
        }
        let all = || notes.iter().flat_map(|(_, note)| &note.registrations);
        let mut namespaces: Vec<_> = all().map(|it| it.namespace.as_str()).collect();
        namespaces.dedup();
        for namespace in namespaces {
            let ids: Vec<_> = all().filter(|it| it.namespace == namespace).map(|it| it.id.as_str()).collect();
            self.evaluate_users(namespace, &ids).await?;
        }
        for (volume, _) in &notes {
            self.remove_note(volume).await?;
        }
        Ok(())
    }

    async fn put_back(&self, note: &Note) -> Result<()> {
        for it in self.missing(note).await? {
            // A new registration has no claims, so Nomad would start a second writer beside one that is still ending.
            let users = self.users(note.client.as_deref(), slice::from_ref(it)).await?;
            if let Some(stopping) = users.iter().find(|user| !user.has_ended() && !user.is_wanted()) {
                return Err(Error::StillStopping(stopping.label()));
            }
            match self.register(it).await {
                // Nomad passes on the plugin's answer only as text.
                Err(Error::Api { cause, .. }) if cause.contains("code = NotFound") => {
                    tracing::info!(volume = it.label(), "deleted meanwhile, so it is not registered again");
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Those of the note's registrations whose Nomad id is free.
    async fn missing<'a>(&self, note: &'a Note) -> Result<Vec<&'a Specification>> {
        let mut missing = Vec::new();
        for it in &note.registrations {
            match self.specification(&it.namespace, &it.id).await? {
                None => missing.push(it),
                Some(found) if found.external_id == it.external_id => {}
                Some(_) => tracing::warn!(
                    volume = it.external_id,
                    taken = it.label(),
                    "another volume was given its id in Nomad during the move; register it under a new one"
                ),
            }
        }
        Ok(missing)
    }

    async fn users(&self, client: Option<&str>, volumes: &[Specification]) -> Result<Vec<Allocation>> {
        let Some(client) = client else { return Ok(Vec::new()) };
        let mut all = self.allocations_on(client).await?;
        all.retain(|it| volumes.iter().any(|volume| it.uses(&volume.namespace, &volume.id)));
        Ok(all)
    }

    async fn reopen(&self, volume: &VolumeId, note: &mut Note) -> Result<()> {
        let Some(client) = note.client.as_ref().filter(|_| note.has_closed_client) else { return Ok(()) };
        self.open_client(client).await?;
        note.has_closed_client = false;
        self.write_note(volume, note).await
    }
}
