//! Puts the `linstor` backend together, from the flags and from the `LS_*` variables of LINBIT's clients.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgAction, Args};

use super::connection::{Connection, RateLimit, parse_controllers};
use super::controller::Linstor;
use super::fence::Quorum;
use super::node::Satellite;
use super::{Api, Cluster, LabellingFlags, RemoteAccess};
use crate::backend::{Backend, Context, Definition, Secret, attached};
use crate::settings::{Result, path, switch, variable};
use crate::volume::Features;

pub const DEFINITION: Definition = Definition {
    features: Features {
        attaches: true,
        attaches_to_many_readers: true,
        fails_over_by_default: true,
        node_needs_api: true,
        uses_drbd: true,
        ..Features::BASE
    },
    log_level: || None,
    build: |context| Box::pin(async { build(context) }),
};

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    access: Access,

    /// The node properties that are reported as topology. `auto` is Aux/topology under the Piraeus operator, and else Aux.
    #[arg(long, env = "STOWAGE_LINSTOR_PROPERTY_NAMESPACE", value_name = "NAME", default_value = "Aux")]
    linstor_property_namespace: String,

    /// Have nodes report linbit.com/sp-<pool> for each of their storage pools [default: true, unless `auto` finds the operator]
    #[arg(long, env = "STOWAGE_LINSTOR_LABEL_BY_STORAGE_POOL", value_name = "BOOL")]
    #[arg(value_parser = switch, action = ArgAction::Set)]
    linstor_label_by_storage_pool: Option<bool>,

    /// allowRemoteVolumeAccess, for a class that has none.
    #[arg(long, env = "STOWAGE_LINSTOR_REMOTE_ACCESS", value_name = "POLICY", default_value = "true")]
    #[arg(value_parser = |text: &str| RemoteAccess::parse(text).ok_or(format!("give {}", RemoteAccess::SYNTAX)))]
    linstor_remote_access: RemoteAccess,
}

#[derive(Args)]
pub struct Access {
    /// The controllers, as host, host:port or URL, with commas between [default: $LS_CONTROLLERS, or localhost]
    #[arg(long, env = "STOWAGE_LINSTOR_ENDPOINT", value_name = "A,B", hide_env_values = true)]
    linstor_endpoint: Option<String>,

    /// A file with a bearer token [default: $LS_BEARER_TOKEN_FILE]
    #[arg(long, env = "STOWAGE_LINSTOR_TOKEN_FILE", value_name = "FILE", value_parser = path)]
    linstor_token_file: Option<PathBuf>,

    /// Accept any certificate from the controller.
    #[arg(long, env = "STOWAGE_LINSTOR_SKIP_TLS_VERIFICATION", value_name = "BOOL", default_value = "false")]
    #[arg(value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    linstor_skip_tls_verification: bool,

    /// The most requests to send in a second, or 0 for no limit.
    #[arg(long, env = "STOWAGE_LINSTOR_API_REQUESTS_PER_SECOND", value_name = "RATE", default_value = "0")]
    #[arg(value_parser = |text: &str| text.trim().parse::<f64>(), allow_negative_numbers = true)]
    linstor_api_requests_per_second: f64,

    /// How many requests may go out at once under that limit.
    #[arg(long, env = "STOWAGE_LINSTOR_API_BURST", value_name = "COUNT", default_value = "1")]
    #[arg(value_parser = |text: &str| text.trim().parse::<u32>())]
    linstor_api_burst: u32,
}

impl Access {
    pub fn api(&self) -> Result<Arc<Api>> {
        let pem = |name: &str| {
            let file = variable(&format!("{name}_FILE")).map(|path| Secret::File(path.into()));
            file.or_else(|| variable(name).map(|text| Secret::Given(text.into())))
        };
        let identity = match (pem("LS_USER_CERTIFICATE"), pem("LS_USER_KEY")) {
            (None, None) => None,
            (certificate, key) => Some(certificate.zip(key).ok_or("set both LS_USER_CERTIFICATE and LS_USER_KEY")?),
        };
        let root_ca = pem("LS_ROOT_CA");
        let given = self.linstor_endpoint.clone().filter(|list| !list.trim().is_empty());
        let list = given.or_else(|| variable("LS_CONTROLLERS")).unwrap_or("localhost".into());
        let token_file = self.linstor_token_file.clone().or_else(|| variable("LS_BEARER_TOKEN_FILE").map(Into::into));
        let interval = Duration::try_from_secs_f64(self.linstor_api_requests_per_second.recip()).ok();
        let rate_limit = |interval: Duration| RateLimit {
            interval: interval.min(Duration::from_secs(60)),
            burst: self.linstor_api_burst.max(1),
        };
        let connection = Connection {
            controllers: parse_controllers(&list, root_ca.is_some() || identity.is_some())?,
            user: variable("LS_USERNAME").map(|name| (name, variable("LS_PASSWORD").unwrap_or_default().into())),
            token: token_file.map(Secret::File),
            root_ca,
            identity,
            skips_verification: self.linstor_skip_tls_verification,
            rate_limit: interval.map(rate_limit),
        };
        Ok(Api::new(connection)?.into())
    }
}

/// Asks LINSTOR nothing, so that a node can unmount while the controller is down.
fn build(mut context: Context) -> Result<Backend> {
    let (flags, mut node) = (context.linstor, None);
    let api = flags.access.api()?;
    let namespace = flags.linstor_property_namespace.trim().trim_end_matches('/').to_owned();
    let namespace = Some(namespace).filter(|name| name != "auto");
    let labelling = LabellingFlags { namespace, by_storage_pool: flags.linstor_label_by_storage_pool };
    let remote_access = flags.linstor_remote_access.clone();
    let cluster = Cluster { api: api.clone(), labelling: labelling.clone(), remote_access, groups: Default::default() };
    let controller = context.mode.serves_controller().then(|| Arc::new(Linstor::new(cluster)));
    let fence = controller.is_some().then(|| Arc::new(Quorum::new(api.clone())) as _);
    if context.mode.serves_node() {
        let id = context.node_id()?;
        node = Some(context.node(id.clone(), Satellite::new(api, id, labelling, &context)?));
    }
    Ok(Backend { fence, ..attached::build(&mut context, controller, node, "LS_CONTROLLERS") })
}
