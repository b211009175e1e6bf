//! What the rewrites have in common.

use std::ffi::OsString;
use std::path::Path;

/// The rest of the program's name after `prefix`, and its arguments. It may be named by `argv[0]`, or by the first
/// argument: Nomad passes a task's `command` to the image's entry point.
pub fn called<'a>(arguments: &'a [OsString], prefix: &str) -> Option<(&'a str, &'a [OsString])> {
    let suffix = |index: usize| Path::new(arguments.get(index)?).file_name()?.to_str()?.strip_prefix(prefix);
    let is_flag = |index: usize| arguments[index].as_encoded_bytes().starts_with(b"-");
    [1, 0].into_iter().find_map(|index| Some((suffix(index).filter(|_| !is_flag(index))?, arguments.get(index + 1..)?)))
}

/// Upstream runs the same command everywhere, so only a lack of privileges shows a controller.
pub fn mode_by_privileges() -> &'static str {
    if crate::host::privileges::missing().is_empty() { "all" } else { "controller" }
}

pub fn serve(backend: &str, driver: &str, mode: &str, rest: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let own = ["stowage", "serve", "--backend", backend, "--driver-name", driver, "--mode", mode];
    own.into_iter().map(OsString::from).chain(rest).collect()
}
