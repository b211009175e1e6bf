//! Listening on a TCP port.

use std::net::{Ipv6Addr, SocketAddr};

use tokio::net::{TcpListener, TcpSocket};

/// An unspecified address includes IPv6 where the machine has it, since a pod may have no IPv4 address.
pub async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener, String> {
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
    TcpListener::bind(address)
        .await
        .map_err(|cause| format!("cannot listen on {address}: {cause}; give another {flag}"))
}
