//! Where the peers' addresses come from.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;

use crate::volume::{Error, NodeLabel, Peer};

const LOOKUP_TIME: Duration = Duration::from_secs(2);

#[async_trait]
pub trait Discovery: Send + Sync {
    /// The addresses as they are now, and an error for each part of the list that cannot be found out.
    async fn addresses(&self) -> Vec<Result<SocketAddr, Error>>;

    /// The node that is at each address, where something more trustworthy than the node itself says so.
    fn nodes(&self) -> BTreeMap<IpAddr, NodeLabel> {
        BTreeMap::new()
    }

    /// The same, by the orchestrator's names for them.
    fn hosts(&self) -> BTreeMap<IpAddr, NodeLabel> {
        self.nodes()
    }

    /// Gives the nodes the controller's public keys, where there is a way to. It is safe to repeat.
    async fn publish(&self, _keys: &str) -> Result<(), String> {
        Ok(())
    }
}

/// Vouches for no node's name, since the storage may know a node by another than the orchestrator does.
pub struct Unnamed(pub Box<dyn Discovery>);

#[async_trait]
impl Discovery for Unnamed {
    async fn addresses(&self) -> Vec<Result<SocketAddr, Error>> {
        self.0.addresses().await
    }

    fn hosts(&self) -> BTreeMap<IpAddr, NodeLabel> {
        self.0.hosts()
    }

    async fn publish(&self, keys: &str) -> Result<(), String> {
        self.0.publish(keys).await
    }
}

/// An address or a DNS name, with or without a port.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerName {
    host: String,
    port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no peer address; write host, host:port or [IPv6 address]:port")]
pub struct BadPeerName(String);

impl FromStr for PeerName {
    type Err = BadPeerName;

    fn from_str(text: &str) -> Result<Self, BadPeerName> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self { host: address.ip().to_string(), port: Some(address.port()) });
        }
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self { host: address.to_string(), port: None });
        }
        let (host, port) = text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
        let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match port.map(str::parse).transpose() {
            Ok(port) if is_name => Ok(Self { host: host.to_ascii_lowercase(), port }),
            _ => Err(BadPeerName(text.to_owned())),
        }
    }
}

impl PeerName {
    /// Commas, spaces and new lines separate, and `#` starts a comment.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, BadPeerName> {
        let lines = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
        let words = lines.flat_map(|line| line.split(|c: char| c == ',' || c.is_whitespace()));
        words.filter(|word| !word.is_empty()).map(str::parse).collect()
    }
}

/// Names from the command line and from a file. The file is read, and each name looked up, at every use.
pub struct Listed {
    pub names: Vec<PeerName>,
    pub file: Option<PathBuf>,
    /// Gives the port for names that have none, and the address family for names that have both.
    pub like: SocketAddr,
}

impl Listed {
    /// Each address of a name is a peer. Only one address family is used, so that no peer counts twice.
    async fn look_up(&self, name: &PeerName) -> Vec<Result<SocketAddr, Error>> {
        let lookup = tokio::net::lookup_host((name.host.as_str(), name.port.unwrap_or(self.like.port())));
        match tokio::time::timeout(LOOKUP_TIME, lookup).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(found) => {
                let (alike, others): (Vec<_>, Vec<_>) = found.partition(|one| one.is_ipv4() == self.like.is_ipv4());
                if alike.is_empty() { others } else { alike }.into_iter().map(Ok).collect()
            }
            Err(cause) => vec![Err(Error::Unreachable { node: Peer::named(&name.host), cause: cause.to_string() })],
        }
    }

    pub fn read_file(&self) -> Result<Vec<PeerName>, Error> {
        let Some(file) = &self.file else { return Ok(Vec::new()) };
        let text = crate::host::files::read_text(file).map_err(|cause| cause.to_string());
        let names = text.and_then(|text| PeerName::parse_list(&text).map_err(|cause| cause.to_string()));
        names.map_err(|problem| Error::BadPeerFile { file: file.clone(), problem })
    }
}

#[async_trait]
impl Discovery for Listed {
    async fn addresses(&self) -> Vec<Result<SocketAddr, Error>> {
        let (from_file, failure) = self.read_file().map_or_else(|error| (Vec::new(), Some(error)), |all| (all, None));
        // A file that is being rewritten is empty for a moment, and a real list names at least this node.
        let is_empty = self.file.is_some() && self.names.is_empty() && from_file.is_empty();
        let failure = failure.or(is_empty.then_some(Error::NoPeers));
        let found = join_all(self.names.iter().chain(&from_file).map(|name| self.look_up(name))).await;
        found.into_iter().flatten().chain(failure.map(Err)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_however_it_was_typed() {
        let typed = "\u{feff}# peers\r\nNode-A:7000, 10.0.0.2 ,\r\n[::1]:7001\t::2 # spare\r\n\r\n";
        let name = |host: &str, port| PeerName { host: host.into(), port };
        let expected = [name("node-a", Some(7000)), name("10.0.0.2", None), name("::1", Some(7001)), name("::2", None)];
        assert_eq!(PeerName::parse_list(typed).unwrap(), expected);
    }

    #[test]
    fn a_url_or_a_bad_port_is_refused() {
        for bad in ["https://a:1", "a:70000", "a:", ":7000"] {
            assert!(PeerName::parse_list(bad).is_err(), "{bad}");
        }
    }
}
