//! What the driver needs of the machine that it starts on: privileges, ports, a socket's path and a name.

use std::net::{Ipv6Addr, SocketAddr};

use tokio::net::{TcpListener, TcpSocket};

use crate::cli::container::Container;
use crate::cli::{Result, environment};
use crate::csi::transport::Endpoint;
use crate::host::{mount, privileges};
use crate::volume::NodeId;

const DEFAULT_ENDPOINT: &str = "/run/stowage/csi.sock";

/// "Any address" takes in IPv6 where the machine has it, since a pod may have no other.
pub async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let on_both_families = || {
        let socket = TcpSocket::new_v6()?;
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv6Addr::UNSPECIFIED, address.port()).into())?;
        socket.listen(1024)
    };
    if let Some(Ok(listener)) = address.ip().is_unspecified().then(on_both_families) {
        return Ok(listener);
    }
    Ok(TcpListener::bind(address)
        .await
        .map_err(|cause| format!("cannot listen on {address}: {cause}; give another {flag}"))?)
}

pub fn check(container: Option<&Container>) -> Result<()> {
    let missing = privileges::missing();
    if !missing.is_empty() {
        let missing = missing.join(", ");
        let fix =
            container.map_or("run it as root (sudo), or in a privileged container", Container::how_to_get_privileges);
        return Err(format!("this process lacks {missing}; {fix}").into());
    }
    if !mount::kernel_is_supported() {
        return Err("this kernel lacks mount_setattr; use Linux 5.12 or later".into());
    }
    Ok(())
}

pub fn endpoint_from_orchestrator() -> Result<Endpoint> {
    let given = environment::variable("CSI_ENDPOINT");
    Ok(given.as_deref().unwrap_or(DEFAULT_ENDPOINT).parse().map_err(|error| format!("CSI_ENDPOINT: {error}"))?)
}

pub fn host_name() -> Result<NodeId> {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Ok(name.parse().map_err(|_| "this machine has no host name; give --node-id")?)
}
