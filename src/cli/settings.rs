//! The flags of `stowage serve`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::backend::peers::{DEFAULT_PORT, PeerName};
use crate::csi::DriverName;
use crate::csi::transport::Endpoint;
use crate::volume::{NodeId, NodeLabel};

#[derive(Args)]
pub struct Serve {
    /// Where volumes are kept: local, shared, linstor or hcloud.
    #[arg(long, env = "STOWAGE_BACKEND", default_value = "local", value_parser = choice::<Backend>)]
    pub backend: Backend,

    /// The socket to listen on, as unix:///path or a path [default: $CSI_ENDPOINT, or /run/stowage/csi.sock]
    #[arg(long, env = "STOWAGE_ENDPOINT", value_name = "URL")]
    pub endpoint: Option<Endpoint>,

    /// This node's name. Local volumes carry it in their ids, so it must not change [default: the host name]
    #[arg(long, env = "STOWAGE_NODE_ID", value_name = "NAME")]
    pub node_id: Option<NodeId>,

    /// The folder that holds the volumes.
    #[arg(long, env = "STOWAGE_POOL", value_name = "DIR", default_value = "/var/lib/stowage", value_parser = path)]
    pub pool: PathBuf,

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
    #[arg(long, env = "STOWAGE_HEALTH_LISTEN", value_name = "ADDR", value_parser = listen_address)]
    pub health_listen: Option<SocketAddr>,

    #[command(flatten, next_help_heading = "Peers")]
    pub peers: Peers,

    #[command(flatten, next_help_heading = "Kubernetes")]
    pub kubernetes: Kubernetes,

    #[command(flatten, next_help_heading = "LINSTOR (credentials come from the LS_* variables)")]
    pub linstor: super::linstor::Flags,

    #[command(flatten, next_help_heading = "Hetzner Cloud (the token and the rest come from the HCLOUD_* variables)")]
    pub hcloud: Hcloud,
}

#[derive(Args)]
pub struct Hcloud {
    /// Where a server learns its own id and location.
    #[arg(long, env = "STOWAGE_HCLOUD_METADATA_URL", value_name = "URL", value_parser = url, default_value = METADATA_URL)]
    pub hcloud_metadata_url: String,

    /// Have nodes report topology.kubernetes.io/region, for volumes of upstream 2.0.0 [default: with --kubernetes]
    #[arg(long, env = "STOWAGE_HCLOUD_REGION_TOPOLOGY", value_name = "BOOL", value_parser = switch)]
    pub hcloud_region_topology: Option<bool>,
}

const METADATA_URL: &str = "http://169.254.169.254/hetzner/v1/metadata";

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

#[derive(Args)]
pub struct Peers {
    /// The address to answer other nodes on, such as 0.0.0.0:9810 or :9810.
    #[arg(long, env = "STOWAGE_PEER_LISTEN", value_name = "ADDR", value_parser = listen_address)]
    pub peer_listen: Option<SocketAddr>,

    /// The nodes, as host or host:port, with commas between. A DNS name stands for all its addresses.
    #[arg(long = "peers", id = "peer_names", env = "STOWAGE_PEERS", value_name = "A,B,C", value_parser = PeerName::parse_list)]
    pub names: Option<List<PeerName>>,

    /// A file that lists nodes in the same way, and may change while stowage runs.
    #[arg(long, env = "STOWAGE_PEERS_FILE", value_name = "FILE", value_parser = path)]
    pub peers_file: Option<PathBuf>,

    /// A file with the secret that all nodes share. While it is being rotated, the old and the new, a line each.
    #[arg(long, env = "STOWAGE_PEER_SECRET_FILE", value_name = "FILE", value_parser = path)]
    pub peer_secret_file: Option<PathBuf>,

    /// Nodes that are gone for good. Their local volumes count as deleted, and their shared ones as unmounted.
    #[arg(long, env = "STOWAGE_FORGET_NODES", value_name = "A,B", value_parser = nodes)]
    pub forget_nodes: Option<BTreeSet<NodeLabel>>,
}

/// Under its own name, clap would take a `Vec` for a flag that is repeated.
type List<T> = Vec<T>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    Local,
    Shared,
    Linstor,
    Hcloud,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Shared => "shared",
            Self::Linstor => "linstor",
            Self::Hcloud => "hcloud",
        }
    }

    pub fn fails_over_by_default(self) -> bool {
        match self {
            Self::Linstor => true,
            Self::Local | Self::Shared | Self::Hcloud => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mode {
    All,
    Controller,
    Node,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// A value from a file or a template often comes with a newline, or in capitals.
pub fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("use one of: {}", values.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(", "))
    })
}

pub fn path(text: &str) -> std::io::Result<PathBuf> {
    Ok(std::path::absolute(text.trim())?.components().collect())
}

pub fn url(text: &str) -> Result<String, &'static str> {
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(String::from).ok_or("write an http or https URL")
}

pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let any_host = text.trim_start_matches(':').parse().ok().filter(|_| !text.starts_with("::"));
    let address = any_host.map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
    let address = address.or_else(|| Some((text.parse::<IpAddr>().ok()?, DEFAULT_PORT).into()));
    address.or_else(|| text.to_socket_addrs().ok()?.min()).ok_or("write an address and a port, such as 0.0.0.0:9810")
}

fn nodes(text: &str) -> crate::volume::Result<BTreeSet<NodeLabel>> {
    let names = text.split([',', '\n']).filter(|name| !name.trim().is_empty());
    names.map(|name| Ok(name.parse::<NodeId>()?.label())).collect()
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    crate::volume::parse_switch(text).ok_or("use true or false")
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    is_valid.then_some(name).ok_or("use letters, digits and dashes")
}

fn level(text: &str) -> Result<tracing::Level, &'static str> {
    text.trim().parse().map_err(|_| "use one of: error, warn, info, debug")
}
