//! Attaching and detaching, and keeping track of who an attachment is for.

use serde_json::json;

use super::first_use::times_attached;
use super::model::Volume;
use super::operations::{Operations, Rounds, absent, attached, is_transient};
use super::{Error, VOLUMES_PER_SERVER};
use crate::volume::{self, Holder, Release, Result, VolumeId};

pub struct Attached {
    pub volume: Volume,
    /// No server has had the volume before this attachment.
    pub is_first: bool,
}

impl Operations {
    pub async fn attach(&self, id: &VolumeId, server: u64, holder: &Holder) -> Result<Attached> {
        let mut rounds = Rounds::new();
        // The attach was refused, so an attachment that turns up is someone else's, whatever the label says.
        let (mut was_refused, mut may_have_attached) = (false, false);
        loop {
            let found = self.look(id, Some(server), &rounds, |volume| volume.server.is_none()).await?;
            let volume = found.ok_or_else(|| absent(id))?;
            holder.check_may_use(id, volume.importer())?;
            if holder.minds_exports() {
                volume.check_not_exported()?;
            }
            match volume.server {
                Some(present) if present == server => match volume.holder_on(server) {
                    // The old holder may be detaching it just now, so the loop checks again.
                    Some(other) if holder.replaces(&other) => self.set_holder(&volume, Some((server, holder))).await?,
                    Some(own) if own == *holder && was_refused && !may_have_attached => {
                        self.set_holder(&volume, None).await?;
                    }
                    _ => return Ok(Attached { is_first: self.is_still_first(&volume).await?, volume }),
                },
                Some(other) => {
                    self.api.server(server).await?.ok_or(Error::NoServer(server.to_string()))?;
                    // Nothing shows whether a transfer still runs, and one that loses its disk only fails.
                    if holder.is_transfer() || !volume.holder_on(other).is_some_and(|its| its.is_transfer()) {
                        return Err(attached(id, other));
                    }
                    self.detach(id, Some(other)).await?;
                }
                None => {
                    let is_first = self.prepare(&volume, server, holder).await?;
                    match self.act(&volume, "attach", json!({"server": server, "automount": false})).await {
                        Ok(()) => {
                            return self.reassert(id, server, holder).await.map(|()| Attached { volume, is_first });
                        }
                        Err(error) if is_transient(&error) => {
                            was_refused = true;
                            may_have_attached |= matches!(error, Error::NoAnswer(_));
                            rounds.retry(error).await?;
                            continue;
                        }
                        Err(error) => return Err(self.explain_refused_attach(id, &volume, server, error).await),
                    }
                }
            }
            rounds.next(id)?;
        }
    }

    /// Records the holder of a volume that is about to be attached, and says whether that is for the first time.
    async fn prepare(&self, volume: &Volume, server: u64, holder: &Holder) -> Result<bool> {
        if *holder != Holder::Workload {
            self.set_holder(volume, Some((server, holder))).await?;
        } else if volume.names_a_holder() {
            self.set_holder(volume, None).await?;
        }
        let is_first = self.times_attached(volume).await? == Some(0);
        self.remember_first(volume, is_first);
        Ok(is_first)
    }

    /// A controller that has lost the race for an export may have written its label last.
    async fn reassert(&self, id: &VolumeId, server: u64, holder: &Holder) -> Result<()> {
        if *holder == Holder::Export
            && let Some(volume) = self.find(id).await?
            && volume.server == Some(server)
            && volume.exporter().is_none()
        {
            self.set_holder(&volume, Some((server, holder))).await?;
        }
        Ok(())
    }

    /// An attachment that another process made does not count, since anything may have written through it.
    async fn is_still_first(&self, volume: &Volume) -> Result<bool> {
        let was_first = self.first_attached.lock().contains(&volume.id);
        Ok(was_first && self.times_attached(volume).await? == Some(1))
    }

    fn remember_first(&self, volume: &Volume, is_first: bool) {
        let mut volumes = self.first_attached.lock();
        if is_first {
            volumes.insert(volume.id)
        } else {
            volumes.remove(&volume.id)
        };
    }

    pub async fn times_attached(&self, volume: &Volume) -> Result<Option<usize>> {
        Ok(self.api.history(volume.id).await?.and_then(|history| times_attached(&history)))
    }

    /// The API's codes for these cases are not documented, so the server is looked at instead.
    async fn explain_refused_attach(&self, id: &VolumeId, volume: &Volume, server: u64, error: Error) -> volume::Error {
        let was_refused = matches!(error, Error::Refused { .. } | Error::ActionFailed { .. });
        if !was_refused || error.has_code("rate_limit_exceeded") {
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

    /// Does nothing if the volume is attached to a server other than `from`.
    pub async fn detach(&self, id: &VolumeId, from: Option<u64>) -> Result<()> {
        let mut rounds = Rounds::new();
        let is_held = |volume: &Volume| volume.server.is_some_and(|server| from.is_none_or(|from| from == server));
        while let Some(volume) = self.look(id, from, &rounds, is_held).await? {
            volume.check_not_exported()?;
            if !is_held(&volume) {
                break;
            }
            self.remember_first(&volume, false);
            match self.act(&volume, "detach", json!({})).await {
                Ok(()) if volume.names_a_holder() => return self.forget_holder_if_free(id).await,
                Ok(()) => break,
                Err(error) => rounds.retry(error).await?,
            }
        }
        Ok(())
    }

    async fn forget_holder_if_free(&self, id: &VolumeId) -> Result<()> {
        match self.find(id).await? {
            Some(volume) if volume.server.is_none() => self.set_holder(&volume, None).await,
            _ => Ok(()),
        }
    }

    /// Says whether the server still had the volume.
    pub async fn release(&self, id: &VolumeId, server: u64, holder: &Holder, how: Release) -> Result<bool> {
        let (mut rounds, mut has_detached) = (Rounds::new(), false);
        while let Some(volume) = self.look(id, Some(server), &rounds, |volume| volume.server == Some(server)).await? {
            let is_here = volume.server == Some(server);
            match volume.holder_on(server) {
                Some(own) if own == *holder && is_here && how == Release::Detach => {
                    has_detached = true;
                    self.remember_first(&volume, false);
                    match self.act(&volume, "detach", json!({})).await {
                        Ok(()) => rounds.next(id)?,
                        Err(error) => rounds.retry(error).await?,
                    }
                    continue;
                }
                Some(own) if own == *holder => self.set_holder(&volume, None).await?,
                // The API has no conditional detach, and another holder took over just before ours took effect.
                Some(successor) if has_detached && volume.server.is_none() => {
                    drop(self.attach(id, server, &successor).await?)
                }
                _ => {}
            }
            return Ok(is_here || has_detached);
        }
        Ok(false)
    }
}
