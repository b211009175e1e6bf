//! The orchestrator's side of one driver's socket: short calls for the usual, and whole requests for the rest.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use stowage::proto::*;
use tokio::net::UnixStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use super::command::PATIENCE;
use super::rpc::RUNTIME;
use super::{Kind, NewVolume, Pending, Reply, Rpc, Volume, at_least, block_on, snapshot_request};

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    kubelet: PathBuf,
    channel: Arc<Mutex<Option<Channel>>>,
    passing_failure: Arc<OnceLock<&'static str>>,
}

/// Sending any request.
impl Client {
    pub fn new(socket: &Path, kubelet: &Path) -> Self {
        Self {
            socket: socket.into(),
            kubelet: kubelet.into(),
            channel: Arc::default(),
            passing_failure: Arc::default(),
        }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn channel(&self) -> Channel {
        let _runtime = RUNTIME.enter();
        let socket = self.socket.clone();
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        let connect =
            || Endpoint::from_static("http://localhost").timeout(PATIENCE).connect_with_connector_lazy(connector);
        self.cached_channel().get_or_insert_with(connect).clone()
    }

    /// Makes the next call open a new connection.
    pub fn reconnect(&self) {
        self.cached_channel().take();
    }

    fn cached_channel(&self) -> MutexGuard<'_, Option<Channel>> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn call<R: Rpc>(&self, request: R) -> Reply<R::Response> {
        block_on(self.send(request))
    }

    pub fn spawn<R: Rpc>(&self, request: R) -> Pending<R::Response> {
        Pending(RUNTIME.spawn(self.send(request)))
    }

    /// From now on, a call that fails with these words is made again, as an orchestrator would.
    pub fn retry_on(&self, words: &'static str) {
        self.passing_failure.get_or_init(|| words);
    }

    fn send<R: Rpc>(&self, request: R) -> impl Future<Output = Reply<R::Response>> + use<R> {
        let (channel, words, start) = (self.channel(), self.passing_failure.get().copied(), Instant::now());
        async move {
            while let Some(words) = words.filter(|_| start.elapsed() < PATIENCE) {
                match request.clone().send(channel.clone()).await {
                    Err(status) if status.message().contains(words) => {}
                    reply => return reply,
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            request.send(channel).await
        }
    }
}

/// The identity and controller services.
impl Client {
    pub fn probe(&self) -> Reply<ProbeResponse> {
        self.call(ProbeRequest {})
    }

    pub fn create(&self, name: &str, kind: Kind) -> Reply<Volume> {
        self.create_with(NewVolume::new(name, kind))
    }

    pub fn create_with(&self, NewVolume { kind, request }: NewVolume) -> Reply<Volume> {
        let capability = request.volume_capabilities.first().cloned().unwrap_or_default();
        let created = present(self.call(request)?.volume)?;
        Ok(Volume { id: created.volume_id.clone(), kind, capability, created })
    }

    pub fn delete(&self, volume: &Volume) -> Reply<()> {
        self.call(DeleteVolumeRequest { volume_id: volume.id.clone(), ..Default::default() }).map(drop)
    }

    pub fn get(&self, volume: &Volume) -> Reply<ControllerGetVolumeResponse> {
        self.call(ControllerGetVolumeRequest { volume_id: volume.id.clone() })
    }

    /// The ids of all volumes, from every page.
    pub fn list(&self) -> Reply<Vec<String>> {
        all_pages(|starting_token| {
            let page = self.call(ListVolumesRequest { starting_token, max_entries: 0 })?;
            Ok((page.entries.into_iter().map(|entry| Some(entry.volume?.volume_id)).collect(), page.next_token))
        })
    }

    /// What the driver says that it can grant to a volume with no parameters.
    pub fn capacity(&self) -> Reply<i64> {
        Ok(self.call(GetCapacityRequest::default())?.available_capacity)
    }

    pub fn expand(&self, volume: &Volume, bytes: i64) -> Reply<ControllerExpandVolumeResponse> {
        self.call(ControllerExpandVolumeRequest {
            volume_id: volume.id.clone(),
            capacity_range: at_least(bytes),
            volume_capability: Some(volume.capability.clone()),
            ..Default::default()
        })
    }

    pub fn snapshot(&self, name: &str, source: &Volume) -> Reply<Snapshot> {
        present(self.call(snapshot_request(name, source))?.snapshot)
    }

    pub fn delete_snapshot(&self, snapshot: &Snapshot) -> Reply<()> {
        self.call(DeleteSnapshotRequest { snapshot_id: snapshot.snapshot_id.clone(), ..Default::default() }).map(drop)
    }

    /// All snapshots, from every page.
    pub fn list_snapshots(&self) -> Reply<Vec<Snapshot>> {
        all_pages(|starting_token| {
            let page = self.call(ListSnapshotsRequest { starting_token, ..Default::default() })?;
            Ok((page.entries.into_iter().map(|entry| entry.snapshot).collect(), page.next_token))
        })
    }
}

/// The node service.
impl Client {
    pub fn kubelet(&self) -> &Path {
        &self.kubelet
    }

    pub fn staging(&self, volume: &Volume) -> PathBuf {
        self.kubelet.join("staging").join(folder_name(volume))
    }

    /// Where `pod` gets the volume. [`Self::mount`] uses the pod `pod`.
    pub fn target(&self, volume: &Volume, pod: &str) -> PathBuf {
        self.kubelet.join("pods").join(pod).join(folder_name(volume))
    }

    /// Also makes the staging folder, which is the orchestrator's duty.
    pub fn stage_request(&self, volume: &Volume) -> NodeStageVolumeRequest {
        fs::create_dir_all(self.staging(volume)).expect("a staging folder");
        NodeStageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&self.staging(volume)),
            volume_capability: Some(volume.capability.clone()),
            volume_context: volume.created.volume_context.clone(),
            ..Default::default()
        }
    }

    /// Also makes the target's parent, which is the orchestrator's duty.
    pub fn publish_request(&self, volume: &Volume, target: &Path) -> NodePublishVolumeRequest {
        fs::create_dir_all(target.parent().unwrap_or(target)).expect("a folder for the target");
        NodePublishVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&self.staging(volume)),
            target_path: text(target),
            volume_capability: Some(volume.capability.clone()),
            volume_context: volume.created.volume_context.clone(),
            ..Default::default()
        }
    }

    pub fn unpublish_request(&self, volume: &Volume, target: &Path) -> NodeUnpublishVolumeRequest {
        NodeUnpublishVolumeRequest { volume_id: volume.id.clone(), target_path: text(target) }
    }

    pub fn unstage_request(&self, volume: &Volume) -> NodeUnstageVolumeRequest {
        NodeUnstageVolumeRequest { volume_id: volume.id.clone(), staging_target_path: text(&self.staging(volume)) }
    }

    pub fn stage(&self, volume: &Volume) -> Reply<()> {
        self.call(self.stage_request(volume)).map(drop)
    }

    /// Returns the target path.
    pub fn publish(&self, volume: &Volume, pod: &str) -> Reply<PathBuf> {
        let target = self.target(volume, pod);
        self.call(self.publish_request(volume, &target)).map(|_| target)
    }

    pub fn publish_read_only(&self, volume: &Volume, pod: &str) -> Reply<PathBuf> {
        let target = self.target(volume, pod);
        self.call(NodePublishVolumeRequest { readonly: true, ..self.publish_request(volume, &target) }).map(|_| target)
    }

    pub fn unpublish(&self, volume: &Volume, target: &Path) -> Reply<()> {
        self.call(self.unpublish_request(volume, target)).map(drop)
    }

    pub fn unstage(&self, volume: &Volume) -> Reply<()> {
        self.call(self.unstage_request(volume)).map(drop)
    }

    /// Stages and publishes, and returns the target path.
    pub fn mount(&self, volume: &Volume) -> Reply<PathBuf> {
        self.stage(volume)?;
        self.publish(volume, "pod")
    }

    /// Creates and mounts a volume whose payload is its name, and returns it with its target path.
    pub fn mounted(&self, name: &str, kind: Kind) -> anyhow::Result<(Volume, PathBuf)> {
        let volume = self.create(name, kind)?;
        let target = self.mount(&volume)?;
        super::write_payload(&target, name)?;
        Ok((volume, target))
    }

    /// Undoes [`Self::mount`].
    pub fn unmount(&self, volume: &Volume) -> Reply<()> {
        self.unpublish(volume, &self.target(volume, "pod"))?;
        self.unstage(volume)
    }

    /// Takes a new volume through its whole life, with a write, a read and its stats on the way.
    pub fn use_once(&self, name: &str, kind: Kind) -> anyhow::Result<()> {
        let (volume, target) = self.mounted(name, kind)?;
        super::expect_payload(&target, name)?;
        self.stats(&volume, &target)?;
        self.unmount(&volume)?;
        Ok(self.delete(&volume)?)
    }

    pub fn node_expand(&self, volume: &Volume, path: &Path, bytes: i64) -> Reply<NodeExpandVolumeResponse> {
        self.call(NodeExpandVolumeRequest {
            volume_id: volume.id.clone(),
            volume_path: text(path),
            capacity_range: at_least(bytes),
            staging_target_path: text(&self.staging(volume)),
            volume_capability: Some(volume.capability.clone()),
            ..Default::default()
        })
    }

    pub fn stats(&self, volume: &Volume, path: &Path) -> Reply<NodeGetVolumeStatsResponse> {
        let volume_id = volume.id.clone();
        self.call(NodeGetVolumeStatsRequest { volume_id, volume_path: text(path), ..Default::default() })
    }
}

/// Safe as a path whatever a test puts in the id.
fn folder_name(volume: &Volume) -> String {
    let kept = volume.id.chars().filter(char::is_ascii_alphanumeric).take(64);
    "pv-".chars().chain(kept).collect()
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn present<T>(field: Option<T>) -> Reply<T> {
    field.ok_or_else(|| Status::unknown("the response lacks a required field"))
}

/// `fetch` turns a token into one page's items and the next token.
fn all_pages<T>(fetch: impl Fn(String) -> Reply<(Option<Vec<T>>, String)>) -> Reply<Vec<T>> {
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let (page, next_token) = fetch(token)?;
        items.extend(present(page)?);
        if next_token.is_empty() {
            return Ok(items);
        }
        token = next_token;
    }
}
