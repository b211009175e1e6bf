//! The command lines of `hcloud-csi-driver`.

use std::ffi::{OsStr, OsString};

use super::words::{called, mode_by_privileges, serve};
use crate::backend::hcloud::UPSTREAM_NAME;

pub fn rewrite(arguments: &[OsString]) -> Option<Vec<OsString>> {
    let by_flags =
        arguments.get(1..).filter(|rest| rest.first().map_or_else(is_monolith_job, |first| role(first).is_some()));
    let (suffix, rest) = called(arguments, "hcloud-csi-driver").or(by_flags.map(|rest| ("", rest)))?;
    let (roles, others): (Vec<_>, Vec<_>) = rest.iter().partition(|word| role(word).is_some());
    let has =
        |name| roles.iter().any(|word| role(word) == Some((name, true))) || suffix.strip_prefix('-') == Some(name);
    let mode = match (has("controller"), has("node")) {
        (true, false) => "controller",
        (false, true) => "node",
        (true, true) => "all",
        // Release 1.x had no roles.
        (false, false) => mode_by_privileges(),
    };
    Some(serve("hcloud", UPSTREAM_NAME, mode, others.into_iter().cloned()))
}

/// A token alone proves nothing, since many shells have one. An empty token counts, so that it is reported later.
fn is_monolith_job() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    is_set("CSI_ENDPOINT") && (is_set("HCLOUD_TOKEN") || is_set("HCLOUD_TOKEN_FILE"))
}

/// Go reads `-node`, `--node` and `-node=true` alike.
fn role(word: &OsStr) -> Option<(&'static str, bool)> {
    let flag = word.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
    Some((["controller", "node"].into_iter().find(|role| *role == name)?, crate::volume::parse_switch(value)?))
}
