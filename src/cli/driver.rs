//! The driver that a command has reached, and which calls that process can take.

use tonic::transport::Channel;

use super::{Exit, Failure, refuse};
use crate::admin::{DriverInfo, Inventory, SnapshotInfo, VolumeInfo, protocol};
use crate::cli::client::{Client, Options};
use crate::cli::output::Format;
use crate::proto::controller_client::ControllerClient;
use crate::proto::node_client::NodeClient;
use crate::settings::Result;
use crate::volume::{Backup, Features, JobInfo, MoveStatus};

pub struct Driver {
    pub client: Client,
    pub info: DriverInfo,
    pub output: Format,
}

impl Driver {
    pub async fn connect(options: &Options) -> Result<Self> {
        let client = options.connect().await?;
        Ok(Self { info: client.ask(protocol::Describe).await?, client, output: options.output })
    }

    pub fn controller(&self) -> Result<ControllerClient<Channel>> {
        if !self.info.serves_controller {
            return refuse("this process only mounts volumes (--mode node); run the command where the controller runs");
        }
        Ok(ControllerClient::new(self.client.channel.clone()))
    }

    pub fn node(&self) -> Result<NodeClient<Channel>> {
        if self.info.node.is_none() {
            return refuse("this process mounts nothing (--mode controller); run the command on the volume's node");
        }
        Ok(NodeClient::new(self.client.channel.clone()))
    }

    pub fn check_can_mount(&self) -> Result<()> {
        if self.attaches() && !(self.info.serves_controller && self.info.node.is_some()) {
            return refuse(format!(
                "{} volumes are attached by the controller and mounted by the node, and this process is only one of \
             them; use the socket of a `stowage serve --mode all`",
                self.info.backend
            ));
        }
        self.node().map(drop)
    }

    /// Empty in a process that mounts nothing.
    pub fn node_id(&self) -> String {
        self.info.node.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    /// Whether the backend's volumes are disks, which are attached before a mount and never staged.
    pub fn attaches(&self) -> bool {
        self.features().attaches
    }

    pub fn features(&self) -> Features {
        self.info.backend.features()
    }

    pub async fn volume(&self, named: &str) -> Result<VolumeInfo> {
        self.client.ask(protocol::Volume { named: named.into(), measure: false }).await
    }

    pub async fn volumes(&self) -> Result<Inventory<VolumeInfo>> {
        self.client.ask(protocol::Volumes { measure: false }).await
    }

    pub async fn snapshot(&self, named: &str) -> Result<SnapshotInfo> {
        self.check_has_snapshots(Exit::NotFound)?;
        self.client.ask(protocol::Snapshot { named: named.into() }).await
    }

    pub async fn snapshots(&self) -> Result<Inventory<SnapshotInfo>> {
        self.check_has_snapshots(Exit::Refused)?;
        self.client.ask(protocol::Snapshots).await
    }

    pub async fn backup(&self, named: &str) -> Result<Backup> {
        self.client.ask(protocol::FindBackup { named: named.into() }).await
    }

    /// Empty if the driver cannot say, as one of an earlier release cannot.
    pub async fn jobs(&self) -> Vec<JobInfo> {
        self.client.ask(protocol::Jobs).await.unwrap_or_default()
    }

    /// Empty if the driver cannot say.
    pub async fn moves(&self) -> Vec<MoveStatus> {
        self.client.ask(protocol::Moves).await.unwrap_or_default().items
    }

    /// The driver's own refusal is worded for an orchestrator.
    fn check_has_snapshots(&self, exit: Exit) -> Result<()> {
        if self.features().copies {
            Ok(())
        } else {
            Err(Failure::new(exit, format!("{} volumes have no snapshots; use `stowage backup`", self.info.backend))
                .into())
        }
    }
}
