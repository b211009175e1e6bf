//! Cloud volumes as the controller sees them.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::sync::OnceCell;

use super::attachments::Attached;
use super::first_use::NEVER_ATTACHED;
use super::model::{self, GIB};
use super::options::{self, VolumeOptions};
use super::{Labels, NewVolume, Operations, Topologies, scsi, server_number, topology};
use crate::volume::{
    AccessMode, Capability, Condition, Context, ControllerBackend, Description, Error, Expansion, HeldDisks, Holder,
    KeyedLock, Listing, MANY_NODES, NodeId, Page, Release, Requirements, Result, Size, SizeRange, UNFINISHED_IMPORT,
    Volume, VolumeId, VolumeSpec, VolumeType,
};

pub struct Cloud {
    pub operations: Arc<Operations>,
    pub topologies: Topologies,
    /// The labels of every new volume.
    pub labels: Labels,
    pub ignore_unknown_parameters: bool,
    pub own_location: OnceCell<String>,
    pub locks: KeyedLock,
}

impl Cloud {
    /// Runs `work` in its own task, so that a caller's retry queues behind the first try and does not ask Hetzner
    /// again.
    async fn change<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        subject: impl ToString,
        work: impl FnOnce(Arc<Operations>) -> F,
    ) -> Result<T> {
        self.locks.run_to_end(subject, work(self.operations.clone())).await
    }

    fn options(&self, requirements: Requirements) -> Result<VolumeOptions> {
        VolumeOptions::parse(requirements, &self.labels, self.ignore_unknown_parameters)
    }

    /// The volume to ask Hetzner for, and its context.
    async fn plan(&self, spec: &VolumeSpec) -> Result<(NewVolume, Context)> {
        if spec.origin.is_some() {
            return Err(Error::Unsupported("Hetzner volumes have no snapshots or clones; ask for an empty one".into()));
        }
        let VolumeOptions { labels, context } = self.options(spec.requirements.clone())?;
        let size = options::new_size(spec.size)?;
        let allowed = topology::locations(&spec.placement)?;
        let location = match allowed.first() {
            Some(best) => best,
            None => self.own_location.get_or_try_init(|| self.operations.identity.controller_location()).await?,
        };
        Ok((NewVolume { name: spec.name.clone(), size, location: location.clone(), labels }, context))
    }

    fn describe(&self, volume: model::Volume) -> Result<Volume> {
        let problem = match volume.importer() {
            Some(_) => Some(UNFINISHED_IMPORT),
            None => volume.is_being_created().then_some("Hetzner is still creating it"),
        };
        let label = |key| volume.labels.get(key).map(String::as_str);
        Ok(Volume {
            size: volume.bytes(),
            description: Description {
                name: Some(volume.own_name()),
                claim: Description::claim_of(label("pvc-namespace"), label("pvc-name")),
                kind: Some(VolumeType::Disk),
                many_nodes: label(MANY_NODES).map(|it| {
                    if it == options::READERS { AccessMode::ClusterReaders } else { AccessMode::ClusterWriters }
                }),
                location: Some(volume.location.name.clone()),
                ..Description::default()
            },
            topology: vec![self.topologies.of_volume(&volume.location.name)],
            condition: problem.map_or(Condition::Healthy, |problem| Condition::Abnormal(problem.into())),
            attached_to: volume.server.map(|server| server.to_string().parse()).into_iter().collect::<Result<_>>()?,
            ..Volume::new(volume.id.to_string().parse()?)
        })
    }
}

#[async_trait]
impl ControllerBackend for Cloud {
    fn held_disks(&self) -> Option<&dyn HeldDisks> {
        Some(self)
    }

    async fn check_health(&self) -> Result<()> {
        Ok(self.operations.api.check_token().await?)
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        let ((new, context), allowed) = (self.plan(&spec).await?, topology::locations(&spec.placement)?);
        let volume = self.change(format!("{:?}", spec.name), |cloud| async move { cloud.ensure(&new).await }).await?;
        Holder::Workload.check_may_use(&volume.id.to_string().parse()?, volume.importer())?;

        let is_elsewhere = !spec.placement.requisite.is_empty() && !allowed.contains(&volume.location.name);
        let difference = (!spec.size.admits(volume.bytes())).then_some("size").or(is_elsewhere.then_some("location"));
        match difference {
            Some(difference) => Err(Error::NameTaken { name: spec.name, difference }),
            None => Ok(Volume { context, ..self.describe(volume)? }),
        }
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.change(id.clone(), |cloud| async move { cloud.delete_if(&id, |_| true).await }).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.describe(self.operations.get(&id).await?)
    }

    /// A token is the last id of the page before, since the API's own page numbers shift when volumes come and go.
    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        let last: u64 = page.token.as_ref().map_or(Ok(0), |token| token.parse()).map_err(|_| Error::BadToken)?;
        let found = self.operations.api.volumes().await?.filter(|one| one.id > last);
        page.fill(found.map(|volume| self.describe(volume)), |volume| volume.id.to_string())
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        self.operations.get(&id).await?;
        Ok(self.options(requirements).err().map(|error| error.to_string()))
    }

    async fn expand(&self, id: VolumeId, range: SizeRange) -> Result<Expansion> {
        let size_for = move |present: Size| range.grow(present, GIB);
        let size = self.change(id.clone(), |cloud| async move { cloud.grow(&id, size_for).await }).await?;
        Ok(Expansion { size, continues_on_node: true })
    }

    async fn attach(&self, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context> {
        self.attach_for(Holder::Workload, id, node, capability).await
    }

    async fn detach(&self, id: VolumeId, node: Option<NodeId>) -> Result<()> {
        // A node whose id is no number is no server, and so has nothing attached.
        let Ok(server) = node.as_ref().map(server_number).transpose() else { return Ok(()) };
        let guard = OptionFuture::from(server.map(|server| self.operations.lock_server(server))).await.transpose()?;
        self.change(id.clone(), |cloud| async move {
            let _guard = guard;
            cloud.detach(&id, server).await
        })
        .await
    }
}

#[async_trait]
impl HeldDisks for Cloud {
    async fn attach_for(&self, holder: Holder, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context> {
        options::check_capability(&capability)?;
        let server = server_number(&node)?;
        let guard = self.operations.lock_server(server).await?;
        let attached = self.change(id.clone(), |cloud| async move {
            let _guard = guard;
            cloud.attach(&id, server, &holder).await
        });
        let Attached { volume, is_first } = attached.await?;
        let path = volume.linux_device.unwrap_or_else(|| scsi::usual_link(volume.id).display().to_string());
        let mut context = Context::from([(scsi::DEVICE_PATH.to_owned(), path)]);
        context.extend(is_first.then(|| (NEVER_ATTACHED.to_owned(), "true".to_owned())));
        Ok(context)
    }

    async fn release(&self, holder: Holder, id: VolumeId, node: NodeId, how: Release) -> Result<bool> {
        let server = server_number(&node)?;
        let guard = self.operations.lock_server(server).await?;
        self.change(id.clone(), |cloud| async move {
            let _guard = guard;
            cloud.release(&id, server, &holder, how).await
        })
        .await
    }

    async fn holders(&self) -> Result<Vec<(VolumeId, NodeId, Holder)>> {
        let held = self.operations.api.volumes().await?.filter_map(|volume| Some((volume.id, volume.holder()?)));
        held.map(|(id, (server, holder))| Ok((id.to_string().parse()?, server.to_string().parse()?, holder))).collect()
    }

    async fn exporters(&self, id: VolumeId) -> Result<Vec<NodeId>> {
        self.operations.get(&id).await?.exporter().iter().map(|server| server.to_string().parse()).collect()
    }

    async fn begin_import(&self, importer: Holder, spec: VolumeSpec) -> Result<Option<Volume>> {
        let (new, context) = self.plan(&spec).await?;
        let made =
            self.change(format!("{:?}", spec.name), |cloud| async move { cloud.begin_import(new, &importer).await });
        made.await?.map(|volume| Ok(Volume { context, ..self.describe(volume)? })).transpose()
    }

    async fn finish_import(&self, importer: Holder, id: VolumeId, node: NodeId) -> Result<bool> {
        let server = server_number(&node)?;
        self.change(id.clone(), |cloud| async move { cloud.finish_import(&id, server, &importer).await }).await
    }

    async fn discard_import(&self, importer: Holder, id: VolumeId) -> Result<()> {
        self.change(id.clone(), |cloud| async move { cloud.discard_import(&id, &importer).await }).await
    }
}
