//! Takes a volume through its life as an orchestrator would, against a running `stowage serve`.
//!
//! Usage: `cargo run --example first_volume [SOCKET]`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use stowage::proto::controller_client::ControllerClient;
use stowage::proto::node_client::NodeClient;
use stowage::proto::volume_capability::{AccessMode, AccessType, access_mode};
use stowage::proto::volume_content_source::{SnapshotSource, Type};
use stowage::proto::*;
use tonic::transport::{Channel, Endpoint};

struct Orchestrator {
    controller: ControllerClient<Channel>,
    node: NodeClient<Channel>,
    folder: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let socket = std::env::args().nth(1).unwrap_or("/run/stowage/csi.sock".into());
    let channel = Endpoint::try_from(format!("unix:{socket}"))?.connect().await;
    let channel = channel.with_context(|| format!("nothing answers on {socket}; start stowage serve, and be root"))?;
    let folder = std::env::temp_dir().join(format!("stowage-first-volume-{}", std::process::id()));
    let mut csi =
        Orchestrator { controller: ControllerClient::new(channel.clone()), node: NodeClient::new(channel), folder };

    let (volume, path) = csi.create_and_mount("first-volume", None).await?;
    fs::write(path.join("greeting"), "hello")?;

    let (name, source_volume_id) = ("first-snapshot".into(), volume.clone());
    let reply = csi.controller.create_snapshot(CreateSnapshotRequest { name, source_volume_id, ..Default::default() });
    let snapshot_id = reply.await?.into_inner().snapshot.context("no snapshot in the reply")?.snapshot_id;
    println!("wrote a file and took the snapshot {snapshot_id}");

    let source = Type::Snapshot(SnapshotSource { snapshot_id: snapshot_id.clone() });
    let (restored, path) = csi.create_and_mount("first-restore", Some(source)).await?;
    println!("the restored file says {:?}", fs::read_to_string(path.join("greeting"))?);

    csi.unmount_and_delete(volume).await?;
    csi.unmount_and_delete(restored).await?;
    csi.controller.delete_snapshot(DeleteSnapshotRequest { snapshot_id, ..Default::default() }).await?;
    Ok(fs::remove_dir(csi.folder)?)
}

impl Orchestrator {
    /// The staging path and the target path.
    fn paths(&self, volume_id: &str) -> [String; 2] {
        ["staging", "target"].map(|role| format!("{}/{volume_id}.{role}", self.folder.display()))
    }

    async fn create_and_mount(&mut self, name: &str, source: Option<Type>) -> Result<(String, PathBuf)> {
        let capability = VolumeCapability {
            access_type: Some(AccessType::Mount(Default::default())),
            access_mode: Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() }),
        };
        let create = CreateVolumeRequest {
            name: name.into(),
            volume_capabilities: vec![capability.clone()],
            volume_content_source: source.map(|source| VolumeContentSource { r#type: Some(source) }),
            ..Default::default()
        };
        let id = self.controller.create_volume(create).await?.into_inner().volume.context("no volume")?.volume_id;

        // Stowage stages a volume that is published without it.
        let [staging_target_path, target_path] = self.paths(&id);
        let path = Path::new(&target_path).to_owned();
        let (volume_id, volume_capability) = (id.clone(), Some(capability));
        let publish = NodePublishVolumeRequest {
            volume_id,
            staging_target_path,
            target_path,
            volume_capability,
            ..Default::default()
        };
        self.node.node_publish_volume(publish).await?;
        println!("created {id} and mounted it at {}", path.display());
        Ok((id, path))
    }

    async fn unmount_and_delete(&mut self, id: String) -> Result<()> {
        let [staging, target_path] = self.paths(&id);
        self.node.node_unpublish_volume(NodeUnpublishVolumeRequest { volume_id: id.clone(), target_path }).await?;
        let unstage = NodeUnstageVolumeRequest { volume_id: id.clone(), staging_target_path: staging.clone() };
        self.node.node_unstage_volume(unstage).await?;
        fs::remove_dir(staging)?;
        self.controller.delete_volume(DeleteVolumeRequest { volume_id: id.clone(), ..Default::default() }).await?;
        println!("unmounted and deleted {id}");
        Ok(())
    }
}
