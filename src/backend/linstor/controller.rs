//! LINSTOR's volumes as the controller sees them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::ids::{Address, ObjectName, SnapshotAddress};
use super::model::{Definition, KIB, Progress, Replica, VolumeDefinition};
use super::options::VolumeOptions;
use super::shipping::{Shipment, Stage};
use super::snapshot_options::Shipping;
use super::{Cluster, CreateRequest, Error as LinstorError};
use crate::volume::{
    AccessMode, Birth, Capability, Capacity, Condition, Context, ControllerBackend, Description, Error, ErrorKind,
    Expansion, Guard, HeldDisks, Holder, KeyedLock, Listing, NodeId, NodeInfo, Page, PoolUsage, Release, Requirements,
    Result, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Topology, UNFINISHED_IMPORT, Volume, VolumeId, VolumeSpec,
    VolumeType,
};

const HEALTH_TIME: Duration = Duration::from_secs(2);
const TOKEN_PREFIX: &str = "after:";

pub struct Linstor {
    cluster: Arc<Cluster>,
    locks: KeyedLock,
}

impl Linstor {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster: cluster.into(), locks: KeyedLock::default() }
    }

    async fn request(&self, spec: VolumeSpec, importer: Option<Holder>) -> Result<CreateRequest> {
        let VolumeSpec { name, size, requirements, origin, placement } = spec;
        let options = VolumeOptions::parse(requirements, &self.cluster).await?;
        Ok(CreateRequest { resource: options.resource_name(&name), name, size, options, origin, placement, importer })
    }

    /// The volume is not locked while its snapshot travels. `guard` is the lock on the snapshot's name.
    async fn ship(&self, shipment: Arc<Shipment>, guard: Guard) -> Result<Snapshot> {
        let (resource, begun) = (shipment.source.resource.clone(), shipment.clone());
        let begin = |cluster: Arc<Cluster>| async move { Ok((cluster.begin_shipment(&begun).await?, guard)) };
        let (stage, guard) = self.change(resource.clone(), begin).await?;
        let name = match stage {
            Stage::Local(name) => name,
            Stage::OnlyRemote(snapshot) => return Ok(*snapshot),
        };
        self.cluster.await_shipment(&shipment, &name).await?;
        self.change(resource, |cluster| async move {
            let _guard = guard;
            cluster.finish_shipment(&shipment, &name).await
        })
        .await
    }

    async fn change<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        resource: ObjectName,
        work: impl FnOnce(Arc<Cluster>) -> F,
    ) -> Result<T> {
        self.locks.run_to_end(resource.to_lowercase(), work(self.cluster.clone())).await
    }
}

#[async_trait]
impl ControllerBackend for Linstor {
    fn held_disks(&self) -> Option<&dyn HeldDisks> {
        Some(self)
    }

    /// An outage of LINSTOR is not the driver's fault, so it counts as healthy.
    async fn check_health(&self) -> Result<()> {
        match tokio::time::timeout(HEALTH_TIME, self.cluster.api.greet()).await {
            Ok(Err(error @ (LinstorError::BadCredentials(_) | LinstorError::BadSetting(_)))) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        let request = self.request(spec, None).await?;
        self.change(request.resource.clone(), |cluster| async move { cluster.create(&request).await }).await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        let Ok(address) = Address::of(&id) else { return Ok(()) };
        self.change(address.resource.clone(), |cluster| async move { cluster.delete(&address).await }).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        let (api, address) = (&self.cluster.api, Address::of(&id)?);
        let (definition, volume) = api.volume_or_import(&address).await?;
        if definition.progress().is_under_way() && definition.importer().is_none() {
            return Err(Error::NoVolume(id));
        }
        describe(&address, &definition, &volume, &api.replicas_with_volumes(Some(&address.resource)).await?)
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        let definitions = self.cluster.api.definitions().await?;
        let mut replicas = self.cluster.api.replicas_with_volumes(None).await?;
        replicas.sort_by(|one, other| one.name.cmp(&other.name));
        let mut volumes = Vec::new();
        let is_listed = |one: &&Definition| one.progress() == Progress::Finished || one.importer().is_some();
        for definition in definitions.iter().filter(is_listed) {
            let Some(resource) = ObjectName::parse(&definition.name) else { continue };
            for volume in definition.volumes().filter(|volume| volume.is_csi_volume()) {
                let address = Address { resource: resource.clone(), number: volume.volume_number };
                volumes.push(describe(&address, definition, volume, replicas_of(definition, &replicas))?);
            }
        }
        paged(&page, volumes, |volume| volume.id.as_str())
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        self.cluster.api.volume(&Address::of(&id)?).await?;
        match VolumeOptions::parse(requirements, &self.cluster).await {
            Err(error) if error.kind() == ErrorKind::Invalid => Ok(Some(error.to_string())),
            other => other.map(|_| None),
        }
    }

    async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<Capacity> {
        self.cluster.capacity(&VolumeOptions::parse(requirements, &self.cluster).await?, at).await
    }

    async fn pools(&self) -> Result<Vec<PoolUsage>> {
        self.cluster.pool_usage().await
    }

    async fn storage_nodes(&self) -> Result<Vec<NodeInfo>> {
        self.cluster.node_states().await
    }

    async fn expand(&self, id: VolumeId, range: SizeRange) -> Result<Expansion> {
        let address = Address::of(&id)?;
        self.change(address.resource.clone(), |cluster| async move {
            let (_, volume) = cluster.api.volume(&address).await?;
            let size = range.grow(volume.size(), KIB)?;
            cluster.resize(&address, &volume, size).await?;
            Ok(Expansion { size, continues_on_node: true })
        })
        .await
    }

    async fn attach(&self, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context> {
        self.attach_for(Holder::Workload, id, node, capability).await
    }

    async fn detach(&self, id: VolumeId, node: Option<NodeId>) -> Result<()> {
        let Ok(address) = Address::of(&id) else { return Ok(()) };
        self.change(address.resource.clone(), |cluster| async move { cluster.detach(&address, node.as_ref()).await })
            .await
    }

    async fn create_snapshot(
        &self,
        SnapshotSpec { name, source, parameters, secrets }: SnapshotSpec,
    ) -> Result<Snapshot> {
        let shipping = Shipping::parse(parameters, secrets)?;
        let (source, own_name) = (Address::of(&source)?, ObjectName::for_request("snapshot", &name));
        // LINSTOR would let two volumes each have a snapshot of this name.
        let guard = self.locks.lock(format!("snapshot {}", own_name.to_lowercase())).await?;
        if let Some(how) = shipping {
            return self.ship(Shipment { given_name: name, name: own_name, source, how }.into(), guard).await;
        }
        self.change(source.resource.clone(), |cluster| async move {
            let _guard = guard;
            cluster.take_snapshot(&name, &own_name, &source).await
        })
        .await
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        let Ok(address) = SnapshotAddress::of(&id) else { return Ok(()) };
        let address = self.cluster.locate(address).await?;
        let subject = address.source.as_ref().map_or(&address.name, |source| &source.resource).clone();
        self.change(subject, |cluster| async move { cluster.delete_snapshot(&address).await }).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.cluster.get_snapshot(id).await
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        let Ok(source) = of.as_ref().map(Address::of).transpose() else { return Ok(Listing::default()) };
        let mut all = self.cluster.list_snapshots(source.as_ref().map(|source| &source.resource)).await?;
        all.retain(|one| source.as_ref().is_none_or(|source| source.id() == one.source));
        paged(&page, all, |one| one.id.as_str())
    }
}

#[async_trait]
impl HeldDisks for Linstor {
    async fn attach_for(&self, holder: Holder, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context> {
        let address = Address::of(&id)?;
        let resource = address.resource.clone();
        self.change(resource, |cluster| async move { cluster.attach(&address, &node, &capability, &holder).await })
            .await
    }

    async fn release(&self, holder: Holder, id: VolumeId, node: NodeId, how: Release) -> Result<bool> {
        let address = Address::of(&id)?;
        let resource = address.resource.clone();
        self.change(resource, |cluster| async move { cluster.release(&address, node.as_str(), &holder, how).await })
            .await
    }

    async fn holders(&self) -> Result<Vec<(VolumeId, NodeId, Holder)>> {
        let mut all = Vec::new();
        for definition in self.cluster.api.definitions().await? {
            let Some(resource) = ObjectName::parse(&definition.name) else { continue };
            for volume in definition.volumes().filter(|volume| volume.is_csi_volume()) {
                let id = Address { resource: resource.clone(), number: volume.volume_number }.id();
                all.extend(definition.holders().filter_map(|(node, it)| Some((id.clone(), node.parse().ok()?, it))));
            }
        }
        Ok(all)
    }

    async fn exporters(&self, id: VolumeId) -> Result<Vec<NodeId>> {
        self.cluster.api.volume(&Address::of(&id)?).await?.0.exporters().map(str::parse).collect()
    }

    async fn begin_import(&self, importer: Holder, spec: VolumeSpec) -> Result<Option<Volume>> {
        let request = self.request(spec, Some(importer)).await?;
        self.change(request.resource.clone(), |cluster| async move { cluster.begin_import(&request).await }).await
    }

    async fn finish_import(&self, importer: Holder, id: VolumeId, _: NodeId) -> Result<bool> {
        let address = Address::of(&id)?;
        let resource = address.resource.clone();
        self.change(resource, |cluster| async move { cluster.finish_import(&address, &importer).await }).await
    }

    async fn discard_import(&self, importer: Holder, id: VolumeId) -> Result<()> {
        let address = Address::of(&id)?;
        let resource = address.resource.clone();
        self.change(resource, |cluster| async move { cluster.discard_import(&address, &importer).await }).await
    }
}

fn paged<T>(page: &Page, mut items: Vec<T>, id: impl Fn(&T) -> &str) -> Result<Listing<T>> {
    let last = page.token.as_ref().map_or(Some(""), |token| token.strip_prefix(TOKEN_PREFIX)).ok_or(Error::BadToken)?;
    items.retain(|item| id(item) > last);
    items.sort_by(|one, other| id(one).cmp(id(other)));
    page.fill(items.into_iter().map(Ok), |item| format!("{TOKEN_PREFIX}{}", id(item)))
}

fn replicas_of<'a>(definition: &Definition, sorted: &'a [Replica]) -> &'a [Replica] {
    let rest = &sorted[sorted.partition_point(|replica| replica.name < definition.name)..];
    &rest[..rest.partition_point(|replica| replica.name == definition.name)]
}

fn describe(
    address: &Address,
    definition: &Definition,
    volume: &VolumeDefinition,
    replicas: &[Replica],
) -> Result<Volume> {
    let live = || replicas.iter().filter(|replica| !replica.flags.is_deleted());
    let mut problems: Vec<_> = live().filter_map(|replica| problem(replica, address.number)).collect();
    problems.extend((!live().any(Replica::holds_data)).then(|| "it has no replica".to_owned()));
    problems.extend(definition.importer().map(|_| UNFINISHED_IMPORT.to_owned()));
    let condition = if problems.is_empty() { Condition::Healthy } else { Condition::Abnormal(problems.join("; ")) };
    let attached_to = live().filter(|one| one.is_in_use()).map(|one| one.node_name.parse()).collect::<Result<_>>()?;
    let diskful: Vec<_> = live().filter(|one| one.holds_data()).map(|one| one.node_name.as_str()).collect();
    let (namespace, claim) = definition.claim().unzip();
    let description = Description {
        name: Some(definition.name.clone()),
        claim: Description::claim_of(namespace, claim),
        kind: Some(VolumeType::Disk),
        many_nodes: definition.is_for_many_nodes().then_some(AccessMode::ClusterWriters),
        birth: definition.uuid.clone().map(Birth::Id),
        location: (!diskful.is_empty()).then(|| format!("replicas on {}", diskful.join(", "))),
        ..Description::default()
    };
    Ok(Volume { size: volume.size(), condition, attached_to, description, ..Volume::new(address.id()) })
}

fn problem(replica: &Replica, number: u16) -> Option<String> {
    let node = &replica.node_name;
    let volume = replica.volumes.iter().find(|volume| volume.volume_number == number);
    let disk = volume.and_then(|volume| volume.state.as_ref()?.disk_state.as_deref());
    if !replica.is_online() {
        return Some(format!("the satellite on {node} is offline"));
    }
    let drbd = replica.drbd()?;
    if drbd.promotion_score == Some(0) {
        Some(format!("{node} lacks quorum or up-to-date data"))
    } else if let Some((peer, _)) = drbd.peers().find(|(_, is_connected)| !is_connected) {
        Some(format!("{node} has lost its connection to {peer}"))
    } else {
        disk.filter(|&state| replica.holds_data() && state != "UpToDate")
            .map(|state| format!("the replica on {node} is {state}"))
    }
}
