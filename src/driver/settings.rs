//! The flags of `stowage serve`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::backend::{BackendKind, hcloud, linstor};
use crate::backup;
use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::peers;
use crate::pool::{ExtraPool, Headroom};
use crate::settings::{List, Mode, choice, listen_address, path, switch};
use crate::volume::NodeId;

#[derive(Args)]
pub struct Settings {
    /// Where volumes are kept: local, shared, linstor or hcloud.
    #[arg(long, env = "STOWAGE_BACKEND", default_value = "local", value_parser = choice::<BackendKind>)]
    pub backend: BackendKind,

    /// The socket to listen on, as unix:///path or a path [default: $CSI_ENDPOINT, or /run/stowage/csi.sock]
    #[arg(long, env = "STOWAGE_ENDPOINT", value_name = "URL")]
    pub endpoint: Option<Endpoint>,

    /// This node's name. Local volumes carry it in their ids, so it must not change [default: the host name]
    #[arg(long, env = "STOWAGE_NODE_ID", value_name = "NAME")]
    pub node_id: Option<NodeId>,

    /// The folder that holds the volumes.
    #[arg(long, env = "STOWAGE_POOL", value_name = "DIR", default_value = "/var/lib/stowage", value_parser = path)]
    pub pool: PathBuf,

    /// A further pool of the local backend, as NAME=DIR or NAME=lvm:VG/THINPOOL. A node that lacks its disk does without. May be repeated.
    #[arg(long, env = "STOWAGE_EXTRA_POOL", value_name = "NAME=PLACE", value_parser = ExtraPool::parse_list)]
    extra_pool: Vec<List<ExtraPool>>,

    /// The key of the encrypted volumes that have no CSI secret. Any further lines are earlier keys, which it replaces.
    #[arg(long, env = "STOWAGE_ENCRYPTION_KEY_FILE", value_name = "FILE", value_parser = path)]
    pub encryption_key_file: Option<PathBuf>,

    /// The space that reservations and copies leave free, such as 5G or 10% [default: 20% beside a kubelet, else 1% up to 1GiB]
    #[arg(long, env = "STOWAGE_HEADROOM", value_name = "SIZE")]
    pub headroom: Option<Headroom>,

    /// Which CSI services to run: all, controller or node.
    #[arg(long, env = "STOWAGE_MODE", default_value = "all", value_parser = choice::<Mode>)]
    pub mode: Mode,

    /// The name that the orchestrator knows the driver by [default: <backend>.stowage.csi]
    #[arg(long, env = "STOWAGE_DRIVER_NAME", value_name = "NAME")]
    pub driver_name: Option<DriverName>,

    /// The least severe lines to log: error, warn, info or debug. Each call is one line, at info if it succeeds [default: info]
    #[arg(long, env = "STOWAGE_LOG_LEVEL", value_name = "LEVEL", value_parser = level)]
    pub log_level: Option<tracing::Level>,

    /// text, for people, or json, for one object a line.
    #[arg(long, env = "STOWAGE_LOG_FORMAT", value_name = "FORMAT", default_value = "text", value_parser = choice::<LogFormat>)]
    pub log_format: LogFormat,

    /// The address to serve /healthz, /readyz and /metrics on, such as :9808.
    #[arg(long, env = "STOWAGE_HEALTH_LISTEN", value_name = "ADDR", value_parser = listen_address::<9808>)]
    pub health_listen: Option<SocketAddr>,

    #[command(flatten, next_help_heading = "Peers")]
    pub peers: peers::Flags,

    #[command(
        flatten,
        next_help_heading = "Backups (credentials come from restic's AWS_* and RESTIC_REST_* variables)"
    )]
    pub backups: backup::Flags,

    #[command(flatten, next_help_heading = "Kubernetes")]
    pub kubernetes: Kubernetes,

    #[command(flatten, next_help_heading = "LINSTOR (credentials come from the LS_* variables)")]
    pub linstor: linstor::Flags,

    #[command(flatten, next_help_heading = "Hetzner Cloud (the token and the rest come from the HCLOUD_* variables)")]
    pub hcloud: hcloud::Flags,
}

impl Settings {
    pub fn extra_pools(&self) -> Result<Vec<ExtraPool>, String> {
        let (all, features) = (self.extra_pool.concat(), self.backend.features());
        if !all.is_empty() && !features.is_node_local {
            return Err(format!(
                "only the local backend has extra pools, and this is {}; leave out --extra-pool",
                self.backend
            ));
        }
        if self.encryption_key_file.is_some() && features.attaches {
            return Err(format!(
                "{} volumes take their key from a CSI secret only; leave out --encryption-key-file",
                self.backend
            ));
        }
        ExtraPool::check_apart(&all, &self.pool).map(|()| all)
    }
}

#[derive(Args)]
pub struct Kubernetes {
    /// Register a node with its kubelet, and have a controller do the jobs of the CSI sidecars.
    #[arg(long, env = "STOWAGE_KUBERNETES", value_parser = switch)]
    pub kubernetes: bool,

    /// The kubelet's directory, mounted into the pod at the same path [default: found through hostPID]
    #[arg(long, env = "STOWAGE_KUBELET_DIR", value_name = "DIR", value_parser = path)]
    pub kubelet_dir: Option<PathBuf>,

    /// This pod's metadata.uid, by which the kubelet is recognised.
    #[arg(long, env = "STOWAGE_POD_UID", value_name = "UID", value_parser = object_name)]
    pub pod_uid: Option<String>,

    /// Where the controller keeps its Lease and capacities [default: the pod's namespace]
    #[arg(long, env = "STOWAGE_NAMESPACE", value_name = "NAME", value_parser = object_name)]
    pub namespace: Option<String>,

    /// The headless Service, in that namespace, whose pods are the controller's peers.
    #[arg(long, env = "STOWAGE_PEER_SERVICE", value_name = "NAME", value_parser = object_name)]
    pub peer_service: Option<String>,

    /// Restart a lost node's pods elsewhere, once the storage proves that it cannot write [default: for linstor]
    #[arg(long, env = "STOWAGE_FAILOVER", value_name = "BOOL", value_parser = switch)]
    pub failover: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    is_valid.then_some(name).ok_or("use letters, digits and dashes")
}

fn level(text: &str) -> Result<tracing::Level, &'static str> {
    text.trim().parse().map_err(|_| "use one of: error, warn, info, debug")
}
