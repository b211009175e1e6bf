//! Changes to volumes. Each looks at the volume, does what is missing, and looks again if the outcome is unclear.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::actions::{Actions, TIMEOUT};
use super::model::{GIB, Volume};
use super::{Api, Error, Identity, Labels, error, names, required};
use crate::http::backoff;
use crate::volume::{self, Guard, KeyedLock, Mutex, Name, Result, Size, VolumeId};

/// The rounds and their pauses take 15 to 30 s. After that the orchestrator's retries take over.
const ROUNDS: usize = 5;

pub struct Operations {
    pub api: Arc<Api>,
    pub identity: Identity,
    own_server: OnceCell<u64>,
    /// The volumes whose first attachment this process has made, so that a repeated call gives the same answer.
    pub first_attached: Mutex<HashSet<u64>>,
    actions: Actions,
    /// An attach or a detach locks its server, so a second one sent meanwhile is a wasted request.
    servers: KeyedLock,
}

pub struct NewVolume {
    pub name: Name,
    pub size: Size,
    pub location: String,
    pub labels: Labels,
}

/// Whether the failure is worth another round: a reply was lost, or another action was in the way.
pub fn is_transient(error: &Error) -> bool {
    matches!(error, Error::NoAnswer(_))
        || ["locked", "conflict", "rate_limit_exceeded", "uniqueness_error", "volume_already_attached"]
            .iter()
            .any(|code| error.has_code(code))
}

pub struct Rounds {
    left: usize,
    pauses: ExponentialBackoff,
}

impl Rounds {
    pub fn new() -> Self {
        Self { left: ROUNDS, pauses: Self::pauses().build() }
    }

    pub fn pauses() -> ExponentialBuilder {
        backoff(Duration::from_secs(1), Duration::from_secs(8)).with_max_times(ROUNDS - 1)
    }

    fn is_first(&self) -> bool {
        self.left == ROUNDS
    }

    /// Counts a round whose change succeeded. Fails when no round is left.
    pub fn next(&mut self, id: &VolumeId) -> Result<()> {
        self.left -= 1;
        if self.left == 0 { Err(volume::Error::Busy(id.to_string())) } else { Ok(()) }
    }

    /// Returns when it is time to look again, or fails with `error`.
    pub async fn retry(&mut self, error: Error) -> Result<()> {
        self.left -= 1;
        if self.left == 0 || !is_transient(&error) {
            return Err(error.into());
        }
        tokio::time::sleep(self.pauses.next().unwrap_or_default()).await;
        Ok(())
    }
}

impl Operations {
    pub fn new(api: Arc<Api>, identity: Identity, polling_interval: Duration) -> Self {
        let (actions, own_server) = (Actions::new(api.clone(), polling_interval), OnceCell::new());
        Self { api, identity, own_server, first_attached: Mutex::default(), actions, servers: KeyedLock::default() }
    }

    pub async fn get(&self, id: &VolumeId) -> Result<Volume> {
        self.find(id).await?.ok_or_else(|| absent(id))
    }

    /// The volume of that name, new or not. Names are unique, so a repeated request makes no second one.
    pub async fn ensure(&self, new: &NewVolume) -> Result<Volume> {
        let (name, mut labels) = (names::cloud_name(&new.name), new.labels.clone());
        names::record(&new.name, &mut labels);
        let body = json!({"name": name, "size": new.size.0 / GIB, "location": new.location, "labels": labels});
        let mut rounds = Rounds::new();
        loop {
            let error = match self.api.post("volumes", body.clone()).await {
                Ok(reply) => {
                    let volume = required(reply.volume)?;
                    let Some(action) = reply.action else { return self.once_created(volume).await };
                    self.actions.finish(action).await?;
                    return Ok(Volume { status: "available".into(), ..volume });
                }
                Err(error) => error,
            };
            // A project at its limit may say so before it notices the name.
            if (is_transient(&error) || error.has_code("resource_limit_exceeded"))
                && let Some(existing) = self.api.volume_named(&name).await?
            {
                if !existing.was_made_for(&new.name) {
                    let difference = "name, which is spelt the same at Hetzner";
                    return Err(volume::Error::NameTaken { name: new.name.clone(), difference });
                }
                return self.once_created(existing).await;
            }
            rounds.retry(error).await?;
        }
    }

    /// Polls the volume itself, since the id of its action was lost with the first reply.
    async fn once_created(&self, mut volume: Volume) -> Result<Volume> {
        let deadline = Instant::now() + TIMEOUT;
        let mut pauses = backoff(Duration::from_secs(1), Duration::from_secs(10)).build();
        while volume.is_being_created() {
            if Instant::now() > deadline {
                return Err(Error::StillRunning(format!("creating volume {}", volume.id)).into());
            }
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            volume = self.api.volume(volume.id).await?.ok_or(Error::NoAnswer("the new volume has vanished".into()))?;
        }
        Ok(volume)
    }

    /// An attached volume may be mounted, so it is refused and not detached, unless only its unfinished import has it.
    pub async fn delete_if(&self, id: &VolumeId, is_meant: impl Fn(&Volume) -> bool) -> Result<()> {
        let mut rounds = Rounds::new();
        while let Some(volume) = self.find(id).await?.filter(&is_meant) {
            volume.check_not_exported()?;
            match volume.server {
                Some(server) if volume.is_attached_for_its_import() => {
                    // The import can still finish until the disk is detached, so the loop checks again.
                    self.detach(id, Some(server)).await?;
                    rounds.next(id)?;
                    continue;
                }
                Some(server) => return Err(attached(id, server)),
                None => {}
            }
            match self.api.delete(&format!("volumes/{}", volume.id)).await {
                Err(error) if !error.has_code("not_found") => rounds.retry(error).await?,
                _ => break,
            }
        }
        Ok(())
    }

    /// Returns the size that the volume has then.
    pub async fn grow(&self, id: &VolumeId, size_for: impl Fn(Size) -> Result<Size>) -> Result<Size> {
        let mut rounds = Rounds::new();
        loop {
            let volume = self.look(id, None, &rounds, |_| true).await?.ok_or_else(|| absent(id))?;
            let size = size_for(volume.bytes())?;
            if size == volume.bytes() {
                return Ok(size);
            }
            match self.act(&volume, "resize", json!({"size": size.0 / GIB})).await {
                Ok(()) => return Ok(size),
                Err(error) => rounds.retry(error).await?,
            }
        }
    }

    pub async fn find(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let Ok(number) = super::number(id) else { return Ok(None) };
        self.fetch(number, None).await
    }

    /// `None` only if the token is for the right project, as far as can be told. `server` is one that the caller named.
    async fn fetch(&self, number: u64, server: Option<u64>) -> Result<Option<Volume>> {
        let found = self.api.volume(number).await?;
        if found.is_none() {
            self.confirm_project(server).await?;
        }
        Ok(found)
    }

    /// Call this when something was not found: with another project's token, every volume and server looks deleted. The
    /// project must have `server`, or the server that this process runs on. The answer is not cached, since the token
    /// can be replaced.
    pub async fn confirm_project(&self, server: Option<u64>) -> error::Result<()> {
        if let Some(server) = server
            && self.api.server(server).await?.is_some()
        {
            return Ok(());
        }
        if let Ok(&own) = self.own_server.get_or_try_init(async || self.identity.own_server().await.ok_or(())).await {
            let missing = || Error::OtherProject(format!("it does not have server {own}, on which this runs"));
            return self.api.server(own).await?.map(drop).ok_or_else(missing);
        }
        let servers = required(self.api.get("servers", &[("per_page", "1".into())]).await?.servers)?;
        if servers.is_empty() { Err(Error::OtherProject("it has no server".into())) } else { Ok(()) }
    }

    /// Reads the volume once its running actions have ended. An action whose reply was lost, or that an earlier process
    /// started, could otherwise change it after we found nothing to do. A first round that finds work does not wait,
    /// since Hetzner refuses that work while an action runs.
    pub async fn look(
        &self,
        id: &VolumeId,
        server: Option<u64>,
        rounds: &Rounds,
        has_work: impl Fn(&Volume) -> bool,
    ) -> Result<Option<Volume>> {
        let Ok(number) = super::number(id) else { return Ok(None) };
        if rounds.is_first() {
            let found = self.fetch(number, server).await?;
            if found.as_ref().is_none_or(has_work) {
                return Ok(found);
            }
        }
        for action in self.api.running_actions(number).await? {
            match self.actions.finish(action).await {
                Ok(()) | Err(Error::ActionFailed { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.fetch(number, server).await
    }

    /// Waits beyond `LOCK_TIMEOUT`, since up to sixteen volumes may be in line. It runs in the caller's task, so that
    /// an attach that the caller has given up on is not sent minutes later.
    pub async fn lock_server(&self, server: u64) -> Result<Guard> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.servers.lock(format!("server {server}")).await {
                Err(_) if Instant::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn act(&self, volume: &Volume, verb: &str, body: Value) -> error::Result<()> {
        let reply = self.api.post(&format!("volumes/{}/actions/{verb}", volume.id), body).await?;
        self.actions.finish(required(reply.action)?).await
    }
}

pub fn absent(id: &VolumeId) -> volume::Error {
    volume::Error::NoVolume(id.clone())
}

pub fn attached(id: &VolumeId, server: u64) -> volume::Error {
    volume::Error::InUse { id: id.clone(), place: format!("on server {server}, which it is attached to") }
}
