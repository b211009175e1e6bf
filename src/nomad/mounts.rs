//! Staging and publishing, the only calls that show a namespace.

use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use super::error::Error;
use super::marks::{self, Mark};
use super::{Registration, Task};
use crate::nfs::Agent;
use crate::node::{MountPoint, Mounting, Node, Publish};
use crate::volume::{self, KeyedLock, Result, VolumeId, uninterrupted};

/// Passes on unchanged every call whose staging path is not Nomad's.
pub struct MountGuard {
    agent: Arc<Agent>,
    node: Arc<Node>,
    task: Option<Arc<Task>>,
    /// Keeps two namespaces from both finding a disk unmarked.
    disks: KeyedLock,
}

impl MountGuard {
    pub fn new(agent: Arc<Agent>, task: Option<Arc<Task>>) -> Self {
        Self { node: agent.node.clone(), agent, task, disks: KeyedLock::default() }
    }

    /// Under Nomad every backend offers staging, because only the staging path shows the namespace.
    pub fn stages(&self) -> bool {
        !self.node.features.attaches || self.task.is_some()
    }

    pub async fn stage(&self, request: Mounting, staging: MountPoint) -> Result<()> {
        if self.task.is_some() && self.node.features.attaches {
            return Ok(());
        }
        if let Some(namespace) = namespace_in(staging.path()).filter(|_| !self.node.features.attaches) {
            self.check(&request, namespace, staging.path()).await?;
        }
        self.agent.stage(request, staging).await
    }

    pub async fn publish(&self, request: Publish, staging: &Path) -> Result<()> {
        let Some(namespace) = namespace_in(staging) else { return self.agent.publish(request).await };
        if self.node.features.attaches && !self.agent.uses_nfs(&request.mounting) {
            return self.publish_disk(request, namespace).await;
        }
        self.check(&request.mounting, namespace, staging).await?;
        self.agent.publish(request).await
    }

    /// An NFS client can read no mark.
    async fn check(&self, request: &Mounting, namespace: &str, staging: &Path) -> Result<()> {
        match self.agent.uses_nfs(request) {
            true => admit(namespace, &request.id, Ok(None), &self.holders(&request.id).await),
            false => self.check_in_pool(&request.id, namespace, staging).await,
        }
    }

    async fn check_in_pool(&self, id: &VolumeId, namespace: &str, staging: &Path) -> Result<()> {
        let nomad_id = staging.parent().and_then(Path::file_name).map(|id| id.to_string_lossy().into_owned());
        let (holders, asking) = (self.holders(id).await, namespace.to_owned());
        let (node, volume, known) = (self.node.clone(), id.clone(), holders.clone());
        let check = move || {
            node.with_namespace_folder(&volume, |folder| {
                // A volume has no mark if it has stayed mounted since a release that wrote none.
                let points = node.mount_points(&volume)?;
                let users: Vec<_> =
                    points.iter().filter_map(|point| point.ancestors().find_map(namespace_in)).collect();
                let first_user = users.first().filter(|_| !users.contains(&&*asking)).copied().unwrap_or(&asking);
                let owner = Mark::Folder(folder).settle(&asking, &known, Some(first_user))?;
                if let Some(nomad_id) = nomad_id.as_ref().filter(|_| owner.as_ref() == Some(&asking)) {
                    marks::note_id(folder, nomad_id);
                }
                Ok(owner)
            })
        };
        // The mount itself refuses a volume that the pool lacks.
        uninterrupted((), check).await.transpose().map_or(Ok(()), |marked| admit(namespace, id, marked, &holders))
    }

    /// The mark can be read only once the disk is mounted. No task starts before the call has succeeded.
    async fn publish_disk(&self, request: Publish, namespace: &str) -> Result<()> {
        let (id, target) = (request.mounting.id.clone(), request.target.clone());
        let holders = self.holders(&id).await;
        if request.mounting.capability.is_block() {
            admit(namespace, &id, Ok(None), &holders)?;
            return self.node.publish(request).await;
        }
        let guard = self.disks.lock(&id).await?;
        // If a disk has stayed mounted since a release that wrote no marks, its namespace is unknown.
        let is_first = holders.is_empty() && !self.is_mounted_beside(&id, &target).await?;
        self.node.publish(request).await?;
        let (volume, root, asking, known) =
            (id.clone(), target.path().to_owned(), namespace.to_owned(), holders.clone());
        let marked = uninterrupted(guard, move || {
            Mark::Attribute { root: &root, id: &volume }.settle(&asking, &known, is_first.then_some(&asking))
        });
        let verdict = admit(namespace, &id, marked.await, &holders);
        if verdict.is_err() {
            self.node.unpublish(id, target).await?;
        }
        verdict
    }

    async fn is_mounted_beside(&self, id: &VolumeId, target: &MountPoint) -> Result<bool> {
        let (node, id, target) = (self.node.clone(), id.clone(), target.path().to_owned());
        uninterrupted((), move || Ok(node.mount_points(&id)?.iter().any(|point| *point != target))).await
    }

    /// Empty if they cannot be seen. Nomad never repeats a mount, so the mark alone decides while its servers are down.
    async fn holders(&self, id: &VolumeId) -> Vec<Registration> {
        let Some(task) = &self.task else { return Vec::new() };
        let all = task.registrations().await.inspect_err(|error| tracing::warn!(%error, "going by the volume's mark"));
        all.ok().and_then(|all| all.of(id)).unwrap_or_default()
    }
}

/// A volume with no mark belongs to its oldest registration. If that is unknown too, the mount is refused.
fn admit(namespace: &str, id: &VolumeId, marked: Result<Option<String>>, holders: &[Registration]) -> Result<()> {
    let is_unwritable = |errno| matches!(errno, Errno::NOSPC | Errno::DQUOT | Errno::ROFS | Errno::NOTSUP);
    let marked = match marked {
        Err(volume::Error::Host(error)) if error.errno().is_some_and(is_unwritable) => {
            tracing::warn!(volume = %id, %error, "cannot mark the volume with its namespace");
            None
        }
        other => other?,
    };
    match marked.as_ref().or(holders.first().map(|oldest| &oldest.namespace)) {
        Some(owner) if owner == namespace => Ok(()),
        Some(_) => Err(Error::OtherNamespace { id: id.clone(), namespace: namespace.into() }.into()),
        None => Err(Error::UnknownNamespace(id.clone()).into()),
    }
}

/// Nomad stages at `staging/<namespace>/<volume id>/<usage>`, with a usage such as `rw-file-system-single-node-writer`.
fn namespace_in(staging: &Path) -> Option<&str> {
    let mut parts = staging.iter().rev().map(|part| part.to_str());
    let (usage, _id, namespace, top) = (parts.next()??, parts.next()?, parts.next()??, parts.next()??);
    let attachment = usage.strip_prefix("rw-").or(usage.strip_prefix("ro-"))?;
    let is_usage = attachment.starts_with("file-system-") || attachment.starts_with("block-device-");
    (is_usage && top == "staging").then_some(namespace)
}
