//! The command lines of the drivers that stowage can stand in for, rewritten as its own.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::hcloud;

/// The program may be named by `argv[0]`, or by the first argument: Nomad passes a task's `command` to the image's
/// entry point.
pub fn rewrite(arguments: Vec<OsString>) -> Vec<OsString> {
    let program = |index: usize| arguments.get(index).and_then(|word| Path::new(word).file_name()?.to_str());
    let named = [1, 0].into_iter().find_map(|index| Some((index, program(index)?.strip_prefix("hcloud-csi-driver")?)));
    let (suffix, rest) = named.map_or(("", arguments.get(1..)), |(index, suffix)| (suffix, arguments.get(index + 1..)));
    let (roles, others): (Vec<_>, Vec<_>) = rest.unwrap_or_default().iter().partition(|word| role(word).is_some());
    let is_upstream =
        named.is_some() || rest.unwrap_or_default().first().map_or_else(is_monolith_job, |first| role(first).is_some());
    if !is_upstream {
        return arguments;
    }

    let has =
        |name| roles.iter().any(|word| role(word) == Some((name, true))) || suffix.strip_prefix('-') == Some(name);
    let mode = match (has("controller"), has("node")) {
        (true, false) => "controller",
        (false, true) => "node",
        // Release 1.x had no roles, and its controller jobs have no privileges.
        (false, false) if !crate::host::privileges::missing().is_empty() => "controller",
        _ => "all",
    };
    let own = ["stowage", "serve", "--backend", "hcloud", "--driver-name", hcloud::UPSTREAM_NAME, "--mode", mode];
    own.into_iter().map(OsString::from).chain(others.into_iter().cloned()).collect()
}

/// A token alone is no sign, since many a shell has one. One that a template left empty counts, so that it is reported.
fn is_monolith_job() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    is_set("CSI_ENDPOINT") && (is_set("HCLOUD_TOKEN") || is_set("HCLOUD_TOKEN_FILE"))
}

/// Go reads `-node`, `--node` and `-node=true` alike.
fn role(word: &OsStr) -> Option<(&'static str, bool)> {
    let flag = word.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
    Some((
        ["controller", "node"].into_iter().find(|role| *role == name)?,
        crate::volume::parse_switch(&value.to_lowercase())?,
    ))
}
