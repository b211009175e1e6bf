//! Puts the `hcloud` backend together, from the flags and from the upstream driver's variables.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use clap::Args;
use futures_util::FutureExt;
use prometheus_client::registry::Registry;

use super::fence::PowerFence;
use super::metrics::ApiMetrics;
use super::node::Disks;
use super::{Api, Cloud, Identity, Labels, Operations, Topologies, VOLUMES_PER_SERVER};
use crate::backend::{Backend, Context, Definition, Secret, attached};
use crate::settings::{self, Result, parsed, switch, switch_variable, url, variable};
use crate::volume::Features;

pub const UPSTREAM_NAME: &str = "csi.hetzner.cloud";
const API: &str = "https://api.hetzner.cloud/v1";
const METADATA_URL: &str = "http://169.254.169.254/hetzner/v1/metadata";
const POLLING_SECONDS: u64 = 1;

pub const DEFINITION: Definition = Definition {
    features: Features {
        attaches: true,
        copies: false,
        reports_capacity: false,
        records_filesystem: false,
        size_step: 1 << 30,
        max_volumes_per_node: Some(VOLUMES_PER_SERVER),
        uses_luks: true,
        ..Features::BASE
    },
    log_level: || {
        variable("HCLOUD_DEBUG").map(|_| tracing::Level::DEBUG).or_else(|| variable("LOG_LEVEL")?.parse().ok())
    },
    build: |context| Box::pin(build(context)),
};

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Where a server learns its own id and location.
    #[arg(long, env = "STOWAGE_HCLOUD_METADATA_URL", value_name = "URL", value_parser = url, default_value = METADATA_URL)]
    hcloud_metadata_url: String,

    /// Have nodes report topology.kubernetes.io/region, for volumes of upstream 2.0.0 [default: with --kubernetes]
    #[arg(long, env = "STOWAGE_HCLOUD_REGION_TOPOLOGY", value_name = "BOOL", value_parser = switch)]
    hcloud_region_topology: Option<bool>,
}

/// Upstream serves metrics unless told not to, and so does stowage under its name.
fn metrics_address(is_drop_in: bool) -> Result<Option<SocketAddr>> {
    const PORT: u16 = 9189;
    let parse = |text: &str| settings::listen_address::<PORT>(text).ok();
    let address = parsed("METRICS_ENDPOINT", "an address, such as :9189", parse)?;
    Ok(switch_variable("ENABLE_METRICS")?.unwrap_or(is_drop_in).then(|| address.unwrap_or(([0, 0, 0, 0], PORT).into())))
}

fn api(metrics: &mut Registry) -> Result<Arc<Api>> {
    let given = variable("HCLOUD_TOKEN").map(|token| Secret::Given(token.into()));
    let token = given.or(variable("HCLOUD_TOKEN_FILE").map(|path| Secret::File(path.into())));
    let token = token.ok_or("the controller needs a token; set HCLOUD_TOKEN or HCLOUD_TOKEN_FILE")?;
    let endpoint = parsed("HCLOUD_ENDPOINT", "an http or https URL", |text| settings::url(text).ok())?;
    Ok(Api::new(endpoint.as_deref().unwrap_or(API), token, metrics)?.into())
}

async fn build(mut context: Context<'_>) -> Result<Backend> {
    let is_drop_in = context.driver == UPSTREAM_NAME;
    let mut metrics = Registry::default();
    let api = context.mode.serves_controller().then(|| api(&mut metrics)).transpose()?;
    let given_id = context.given_node_id.and_then(|id| id.as_str().parse().ok());
    let identity = Identity {
        server_id: given_id.or(parsed("HCLOUD_SERVER_ID", "the server's number", |text| text.parse().ok())?),
        server_name: variable("KUBE_NODE_NAME"),
        location: variable("HCLOUD_VOLUME_DEFAULT_LOCATION").map(|name| name.to_lowercase()),
        api: api.clone(),
        metadata_url: context.hcloud.hcloud_metadata_url.clone(),
    };
    let has_region = context.hcloud.hcloud_region_topology.unwrap_or(context.on_kubernetes);
    let with_provider = switch_variable("ENABLE_PROVIDED_BY_TOPOLOGY")?.unwrap_or(false);
    let topologies = Topologies { with_provider, nodes_have_region: Arc::new(has_region.into()) };

    let (metrics_address, mut cloud, mut node) = (metrics_address(is_drop_in)?, None, None);
    if let Some(api) = &api {
        let mut labels = Labels::default();
        labels.set("managed-by", "csi-driver");
        labels.extend(parsed("HCLOUD_VOLUME_EXTRA_LABELS", Labels::SYNTAX, Labels::parse)?.unwrap_or_default());
        let seconds = |text: &str| text.parse().ok().filter(|seconds| (1..=3600).contains(seconds));
        let seconds = parsed("HCLOUD_POLLING_INTERVAL_SECONDS", "a whole number from 1 to 3600", seconds)?;
        if let Err(error) = api.check_token().await {
            tracing::error!(%error, "serving without the API until this is put right");
        }
        let interval = Duration::from_secs(seconds.unwrap_or(POLLING_SECONDS));
        cloud = Some(Arc::new(Cloud {
            operations: Operations::new(api.clone(), identity.clone(), interval).into(),
            topologies: topologies.clone(),
            labels,
            ignore_unknown_parameters: is_drop_in,
            own_location: Default::default(),
            locks: Default::default(),
        }));
    }
    if context.mode.serves_node() {
        // The kubelet tries again after such a refusal, and the driver then leaves the key out.
        if let Some(collision) = context.label_collision.take() {
            let has_region = topologies.nodes_have_region.clone();
            tokio::spawn(collision.map(move |()| has_region.store(false, Ordering::Relaxed)));
        }
        let id = match given_id {
            Some(id) => id,
            None => identity.node_id().await?,
        };
        let (namespace, lasting_folder) = (context.namespace.clone(), context.lasting_folder.clone());
        let (location, backs_up) = (identity.node_location().await?, context.restorer.is_some());
        let disks = Disks { location, topologies, namespace, lasting_folder, backs_up };
        node = Some(context.node(id.to_string().parse()?, disks));
    }
    let metrics = ApiMetrics(metrics.into());
    if let Some(address) = metrics_address {
        tokio::spawn(metrics.clone().serve(address));
    }
    Ok(Backend {
        fence: cloud.clone().map(|cloud| Arc::new(PowerFence::new(cloud)) as _),
        metrics: Some(Box::new(metrics)),
        ..attached::build(&mut context, cloud, node, "HCLOUD_ENDPOINT")
    })
}
