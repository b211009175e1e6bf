//! Changes to volumes. Each looks at the volume, does what is missing, and looks again if the outcome is unclear.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::actions::{Actions, PATIENCE};
use super::api::required;
use super::model::{GIB, Volume};
use super::{Api, Error, Labels, VOLUMES_PER_SERVER};
use crate::backend::http::Backoff;
use crate::volume::{self, Queues, Result, Size, Turn, VolumeId};

/// With the pauses between them, about 15 s. Past that the orchestrator's own retries take over.
const ROUNDS: usize = 5;

pub struct Operations {
    pub api: Arc<Api>,
    actions: Actions,
    /// An attach or a detach locks its server, so a second one sent meanwhile is a wasted request.
    servers: Queues,
}

pub struct NewVolume {
    pub name: String,
    pub size: Size,
    pub location: String,
    pub labels: Labels,
}

/// An outcome after which looking again is the right thing: a lost reply, or another action in the way.
fn is_passing(error: &Error) -> bool {
    matches!(error, Error::NoAnswer(_))
        || ["locked", "conflict", "rate_limit_exceeded", "uniqueness_error", "volume_already_attached"]
            .iter()
            .any(|code| error.has_code(code))
}

struct Rounds {
    left: usize,
    backoff: Backoff,
}

impl Rounds {
    fn new() -> Self {
        Self { left: ROUNDS, backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(8)) }
    }

    fn is_first(&self) -> bool {
        self.left == ROUNDS
    }

    /// Returns when it is time to look again, or fails with `error`.
    async fn survive(&mut self, error: Error) -> Result<()> {
        self.left -= 1;
        if self.left == 0 || !is_passing(&error) {
            return Err(error.into());
        }
        self.backoff.wait().await;
        Ok(())
    }
}

impl Operations {
    pub fn new(api: Arc<Api>, polling_interval: Duration) -> Self {
        Self { actions: Actions::new(api.clone(), polling_interval), api, servers: Queues::default() }
    }

    pub async fn get(&self, id: &VolumeId) -> Result<Volume> {
        self.find(id).await?.ok_or_else(|| absent(id))
    }

    /// The volume of that name, new or not. Names are unique, so a repeated request makes no second one.
    pub async fn ensure(&self, new: &NewVolume) -> Result<Volume> {
        let body = json!({"name": new.name, "size": new.size.0 / GIB, "location": new.location, "labels": new.labels});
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
            if (is_passing(&error) || error.has_code("resource_limit_exceeded"))
                && let Some(existing) = self.api.volume_named(&new.name).await?
            {
                return self.once_created(existing).await;
            }
            rounds.survive(error).await?;
        }
    }

    /// With the first reply its action's id was lost too.
    async fn once_created(&self, mut volume: Volume) -> Result<Volume> {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        while volume.is_being_created() {
            if tokio::time::Instant::now() > deadline {
                return Err(Error::StillRunning(format!("creating volume {}", volume.id)).into());
            }
            backoff.wait().await;
            volume = self.api.volume(volume.id).await?.ok_or(Error::NoAnswer("the new volume has vanished".into()))?;
        }
        Ok(volume)
    }

    /// An attached volume may be mounted, so it is refused and not detached.
    pub async fn delete(&self, id: &VolumeId) -> Result<()> {
        let mut rounds = Rounds::new();
        while let Some(volume) = self.find(id).await? {
            if let Some(server) = volume.server {
                return Err(attached(id, server));
            }
            match self.api.delete(&format!("volumes/{}", volume.id)).await {
                Err(error) if !error.has_code("not_found") => rounds.survive(error).await?,
                _ => break,
            }
        }
        Ok(())
    }

    pub async fn attach(&self, id: &VolumeId, server: u64, _turn: Turn) -> Result<Volume> {
        let mut rounds = Rounds::new();
        loop {
            let volume = self.look(id, &rounds, |volume| volume.server.is_none()).await?.ok_or_else(|| absent(id))?;
            match volume.server {
                Some(holder) if holder == server => return Ok(volume),
                Some(holder) => {
                    self.api.server(server).await?.ok_or(Error::NoServer(server.to_string()))?;
                    return Err(attached(id, holder));
                }
                None => {}
            }
            match self.act(&volume, "attach", json!({"server": server, "automount": false})).await {
                Ok(()) => return Ok(volume),
                Err(error) if is_passing(&error) => rounds.survive(error).await?,
                Err(error) => return Err(self.explain_refused_attach(id, &volume, server, error).await),
            }
        }
    }

    /// The API's codes for these cases are not documented, so the server is looked at instead.
    async fn explain_refused_attach(&self, id: &VolumeId, volume: &Volume, server: u64, error: Error) -> volume::Error {
        if !matches!(error, Error::Refused { .. } | Error::ActionFailed { .. }) || error.has_code("rate_limit_exceeded")
        {
            return error.into();
        }
        match self.api.server(server).await {
            Ok(None) => Error::NoServer(server.to_string()).into(),
            Ok(Some(found)) if found.volumes.len() >= VOLUMES_PER_SERVER as usize => Error::ServerFull(server).into(),
            Ok(Some(found)) if found.location.name != volume.location.name => {
                let (here, there) = (&volume.location.name, found.location.name);
                let reason = format!("it is in {here} and server {server} in {there}; run the workload in {here}");
                volume::Error::Unsuitable { id: id.clone(), reason }
            }
            _ => error.into(),
        }
    }

    /// Leaves alone a volume that another server than `from` has.
    pub async fn detach(&self, id: &VolumeId, from: Option<u64>, _turn: Option<Turn>) -> Result<()> {
        let mut rounds = Rounds::new();
        let is_held = |volume: &Volume| volume.server.is_some_and(|holder| from.is_none_or(|from| from == holder));
        while let Some(volume) = self.look(id, &rounds, is_held).await?.filter(is_held) {
            match self.act(&volume, "detach", json!({})).await {
                Ok(()) => break,
                Err(error) => rounds.survive(error).await?,
            }
        }
        Ok(())
    }

    /// Returns the size that the volume has then.
    pub async fn grow(&self, id: &VolumeId, size_for: impl Fn(Size) -> Result<Size>) -> Result<Size> {
        let mut rounds = Rounds::new();
        loop {
            let volume = self.look(id, &rounds, |_| true).await?.ok_or_else(|| absent(id))?;
            let size = size_for(volume.bytes())?;
            if size == volume.bytes() {
                return Ok(size);
            }
            match self.act(&volume, "resize", json!({"size": size.0 / GIB})).await {
                Ok(()) => return Ok(size),
                Err(error) => rounds.survive(error).await?,
            }
        }
    }

    async fn find(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let Ok(number) = super::number(id) else { return Ok(None) };
        Ok(self.api.volume(number).await?)
    }

    /// The volume as it will stay. An action whose reply was lost, or that an earlier process started, may be about
    /// to change it, and "nothing to do" would then be a lie. A first look that finds work to do needs no such care,
    /// since Hetzner refuses that work while an action runs.
    async fn look(&self, id: &VolumeId, rounds: &Rounds, has_work: impl Fn(&Volume) -> bool) -> Result<Option<Volume>> {
        let Ok(number) = super::number(id) else { return Ok(None) };
        if rounds.is_first() {
            let found = self.api.volume(number).await?;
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
        Ok(self.api.volume(number).await?)
    }

    /// Waits longer than a queue does by itself, since up to sixteen volumes may be in line. The caller itself waits,
    /// so that an attach which it has given up on is not sent minutes later.
    pub async fn turn_at(&self, server: u64) -> Result<Turn> {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            match self.servers.turn(format!("server {server}")).await {
                Err(_) if tokio::time::Instant::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }

    async fn act(&self, volume: &Volume, verb: &str, body: Value) -> std::result::Result<(), Error> {
        let reply = self.api.post(&format!("volumes/{}/actions/{verb}", volume.id), body).await?;
        self.actions.finish(required(reply.action)?).await
    }
}

fn absent(id: &VolumeId) -> volume::Error {
    volume::Error::NoVolume(id.clone())
}

fn attached(id: &VolumeId, server: u64) -> volume::Error {
    volume::Error::InUse { id: id.clone(), place: format!("on server {server}, which it is attached to") }
}
