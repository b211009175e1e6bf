//! A clone or a restore whose source lies on another node, or in another pool. It is fetched into `tmp`, and copied from there as usual.

use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::header::Header;
use super::{MoveError, on_own_thread};
use crate::host::Progress;
use crate::host::lock::Sharing;
use crate::pool::sync::Wire;
use crate::pool::{Entry, EntryKind, Key, Lock, OpenPool, Pool, VolumeOptions};
use crate::volume::{ContentSource, Guard, Job, Result, Tearing, Volume, VolumeSpec};

impl Pool {
    pub async fn send_copy(&self, source: ContentSource, mut wire: Wire) -> Result<()> {
        let (pool, volume) = (self.clone(), self.key(EntryKind::Volumes, source.id()).ok().flatten());
        let reading = OptionFuture::from(volume.as_ref().map(|key| self.lock_for_reading(key))).await.transpose();
        on_own_thread(move || {
            let sent = reading.and_then(|reading| pool.root()?.send_copy(&source, reading, &mut wire));
            sent.unwrap_or_else(|error| wire.fail(error));
            Ok(())
        })
        .await
    }

    /// Like `create`, with the source of `spec` read over the connection that `connect` makes.
    pub async fn create_from_peer(
        &self,
        spec: VolumeSpec,
        connect: impl FnOnce(Arc<Progress>) -> Result<Wire> + Send + 'static,
    ) -> Result<Volume> {
        let options = VolumeOptions::parse(spec.requirements.clone(), self)?;
        let (key, job) = (Key::new(EntryKind::Volumes, &spec.name), Job::for_volume(&spec)?);
        let (id, pool, progress) = (self.id(&key), self.clone(), job.progress.clone());
        let work = move |root: &OpenPool| {
            let scratch = Key::random(EntryKind::Snapshots)?;
            let fetch = || root.fetch(&scratch, &mut connect(progress.clone())?, &spec, &options).map(Some);
            let created = root.create_volume_from(&key, &spec, &options, &progress, fetch);
            let _lock = root.lock(&scratch, Sharing::Exclusive)?;
            created.and(root.clear_scratch(&scratch))
        };
        let subject = id.clone();
        self.jobs.run(id.clone(), job, async move { pool.change(subject, work).await }).await?;
        self.read(move |root| root.describe(&root.volume(&id.parse()?)?)).await
    }
}

impl OpenPool<'_> {
    /// A volume may be in use, so it is first copied here as it is at one instant.
    fn send_copy(&self, source: &ContentSource, reading: Option<Guard>, wire: &mut Wire) -> Result<()> {
        let send = |entry: &Entry, wire: &mut Wire| {
            let mut header = Header::of(entry)?;
            header.record = entry.record_as_found()?;
            header.send(wire, entry, false)
        };
        if let ContentSource::Snapshot(_) = source {
            let (snapshot, _lock) = self.locked(source)?;
            return send(&snapshot, wire);
        }
        let key = Key::random(EntryKind::Snapshots)?;
        let _lock = self.lock(&key, Sharing::Exclusive)?;
        let place = (&key, self.new_scratch(&key, "")?);
        let instant = self.snapshot_into(place, None, source, Tearing::Refuse, &wire.progress)?;
        drop(reading);
        send(&instant, wire).and(self.clear_scratch(&key))
    }

    fn fetch(&self, key: &Key, wire: &mut Wire, spec: &VolumeSpec, options: &VolumeOptions) -> Result<(Entry, Lock)> {
        let lock = self.lock(key, Sharing::Exclusive)?;
        let mut header = wire.receive_json::<Option<Header>>()?.ok_or(MoveError::NothingSent)?;
        header.key = key.clone();
        header.fit(self)?;
        // A request that cannot be met is refused before any data crosses.
        let (record, store) = options.record(self, spec, Some(&header.record))?;
        drop(self.admit_from(Some(&header.record), (&record, store), spec, options)?);
        Ok((header.receive(self, wire, self.new_scratch(key, "")?, true)?, lock))
    }
}
