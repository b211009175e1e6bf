//! Parses flags and environment variables. Each part of the driver declares its own flags with these.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::ValueEnum;

use crate::host::machine;
use crate::volume::NodeId;

pub const DEFAULT_PEER_PORT: u16 = 9810;

/// By default the error is a message for the operator, which ends the program.
pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mode {
    All,
    Controller,
    Node,
}

impl Mode {
    pub fn serves_controller(self) -> bool {
        self != Self::Node
    }

    pub fn serves_node(self) -> bool {
        self != Self::Controller
    }
}

pub fn host_name() -> Result<NodeId> {
    Ok(machine::host_name().parse().map_err(|_| "this machine has no host name; give --node-id")?)
}

/// For a variable of another program's, which has no flag. An empty one, as a template leaves it, counts as none.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

pub fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    variable(name)
        .map(|text| parse(&text).ok_or_else(|| format!("{name} has a bad value; give {expected}").into()))
        .transpose()
}

pub fn switch_variable(name: &str) -> Result<Option<bool>> {
    parsed(name, "true or false", crate::volume::parse_switch)
}

/// A value from a file or a template often comes with a newline, or in capitals.
pub fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("use one of: {}", values.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(", "))
    })
}

/// The value of a flag that is itself a list. Clap would take a plain `Vec` for the values of a repeated flag.
pub type List<T> = Vec<T>;

pub fn path(text: &str) -> std::io::Result<PathBuf> {
    Ok(std::path::absolute(text.trim())?.components().collect())
}

pub fn url(text: &str) -> Result<String, &'static str> {
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(String::from).ok_or("write an http or https URL")
}

/// An address with no port gets `PORT`.
pub fn listen_address<const PORT: u16>(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let any_host = text.trim_start_matches(':').parse().ok().filter(|_| !text.starts_with("::"));
    let address = any_host.map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
    let address = address.or_else(|| Some((text.parse::<IpAddr>().ok()?, PORT).into()));
    address
        .or_else(|| text.to_socket_addrs().ok()?.min())
        .ok_or(format!("write an address and a port, such as 0.0.0.0:{PORT}"))
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    crate::volume::parse_switch(text).ok_or("use true or false")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_with_no_port_gets_that_of_its_own_flag() {
        assert_eq!(listen_address::<9808>("127.0.0.1"), Ok(([127, 0, 0, 1], 9808).into()));
        assert_eq!(listen_address::<9808>(":1234"), Ok(([0, 0, 0, 0], 1234).into()));
        assert!(listen_address::<9189>("").is_err_and(|message| message.ends_with(":9189")));
    }
}
