//! Puts the `hcloud` backend together, from the flags and from the upstream driver's variables.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;

use super::Result;
use super::assembly::{Assembly, Surroundings};
use super::environment::{parsed, switch, variable};
use super::settings::{self, Mode, Serve};
use crate::backend::Secret;
use crate::backend::hcloud::{Api, Cloud, Disks, Identity, Labels, PowerFence, Settings, Topologies};

pub const UPSTREAM_NAME: &str = "csi.hetzner.cloud";
const API: &str = "https://api.hetzner.cloud/v1";
const POLLING_SECONDS: u64 = 1;

pub fn log_level() -> Option<tracing::Level> {
    variable("HCLOUD_DEBUG").map(|_| tracing::Level::DEBUG).or_else(|| variable("LOG_LEVEL")?.parse().ok())
}

/// Upstream serves metrics unless told not to, and so does stowage under its name.
fn metrics_address(is_drop_in: bool) -> Result<Option<SocketAddr>> {
    let address = parsed("METRICS_ENDPOINT", "an address, such as :9189", |text| settings::listen_address(text).ok())?;
    Ok(switch("ENABLE_METRICS")?.unwrap_or(is_drop_in).then(|| address.unwrap_or(([0, 0, 0, 0], 9189).into())))
}

fn api(metrics: &mut Registry) -> Result<Arc<Api>> {
    let given = variable("HCLOUD_TOKEN").map(|token| Secret::Given(token.into()));
    let token = given.or(variable("HCLOUD_TOKEN_FILE").map(|path| Secret::File(path.into())));
    let token = token.ok_or("the controller needs a token; set HCLOUD_TOKEN or HCLOUD_TOKEN_FILE")?;
    let endpoint = parsed("HCLOUD_ENDPOINT", "an http or https URL", |text| settings::url(text).ok())?;
    Ok(Api::new(endpoint.as_deref().unwrap_or(API), token, metrics)?.into())
}

pub async fn assemble(settings: &Serve, around: Surroundings<'_>) -> Result<Assembly> {
    let is_drop_in = around.driver.as_str() == UPSTREAM_NAME;
    let mut metrics = Registry::default();
    let api = (settings.mode != Mode::Node).then(|| api(&mut metrics)).transpose()?;
    let given_id = settings.node_id.as_ref().and_then(|id| id.as_str().parse().ok());
    let identity = Identity {
        server_id: given_id.or(parsed("HCLOUD_SERVER_ID", "the server's number", |text| text.parse().ok())?),
        server_name: variable("KUBE_NODE_NAME"),
        location: variable("HCLOUD_VOLUME_DEFAULT_LOCATION").map(|name| name.to_lowercase()),
        api: api.clone(),
        metadata_url: settings.hcloud.hcloud_metadata_url.clone(),
    };
    let has_region = settings.hcloud.hcloud_region_topology.unwrap_or(settings.kubernetes.kubernetes);
    let with_provider = switch("ENABLE_PROVIDED_BY_TOPOLOGY")?.unwrap_or(false);
    let topologies = Topologies { with_provider, nodes_have_region: Arc::new(has_region.into()) };

    let mut assembly =
        Assembly { has_topology: true, metrics_listen: metrics_address(is_drop_in)?, ..Assembly::default() };
    if let Some(api) = api {
        let mut labels = Labels::default();
        labels.set("managed-by", "csi-driver");
        labels.extend(parsed("HCLOUD_VOLUME_EXTRA_LABELS", Labels::SYNTAX, Labels::parse)?.unwrap_or_default());
        let seconds = |text: &str| text.parse().ok().filter(|seconds| (1..=3600).contains(seconds));
        let seconds = parsed("HCLOUD_POLLING_INTERVAL_SECONDS", "a whole number from 1 to 3600", seconds)?;
        if let Err(error) = api.check_token().await {
            tracing::error!(%error, "serving without the API until this is put right");
        }
        let settings = Settings {
            identity: identity.clone(),
            topologies: topologies.clone(),
            labels,
            polling_interval: Duration::from_secs(seconds.unwrap_or(POLLING_SECONDS)),
            ignore_unknown_parameters: is_drop_in,
        };
        let cloud = Arc::new(Cloud::new(api.clone(), settings));
        assembly.fence = Some(Arc::new(PowerFence::new(api, cloud.clone())));
        assembly.volumes = Some(cloud);
    }
    if settings.mode != Mode::Controller {
        if let Some(kubelet) = around.kubelet {
            kubelet.on_label_collision(topologies.nodes_have_region.clone());
        }
        let id = match given_id {
            Some(id) => id,
            None => identity.node_id().await?,
        };
        let location = identity.node_location().await?;
        let Surroundings { namespace, lasting_folder, .. } = around;
        assembly.node =
            Some((id.to_string().parse()?, Arc::new(Disks { location, topologies, namespace, lasting_folder })));
    }
    Ok(Assembly { metrics, ..assembly })
}
