//! The command lines of `linstor-csi` and `linstor-wait-until`.

use std::ffi::OsString;

use super::words::{called, mode_by_privileges, serve};
use crate::backend::linstor::UPSTREAM_NAME;
use crate::settings::Result;
use crate::volume::parse_switch;

const ENDPOINT: &str = "--endpoint=unix:///var/lib/kubelet/plugins/linstor.csi.linbit.com/csi.sock";

enum Meaning {
    Own(&'static str),
    /// It tunes something that stowage does not have, such as a cache.
    Idle,
    /// It turns on a feature that stowage lacks. The text says what happens instead.
    Lacking(&'static str),
    /// Stowage lacks this feature too, and running without it would be unsafe.
    Refused,
}

/// A name, and whether it is a switch, which in Go takes its value only after an equals sign.
type Flag = (&'static str, bool, Meaning);

const FLAGS: [Flag; 20] = [
    ("csi-endpoint", false, Meaning::Own("endpoint")),
    ("node", false, Meaning::Own("node-id")),
    ("log-level", false, Meaning::Own("log-level")),
    ("linstor-endpoint", false, Meaning::Own("linstor-endpoint")),
    ("linstor-skip-tls-verification", true, Meaning::Own("linstor-skip-tls-verification")),
    ("linstor-api-requests-per-second", false, Meaning::Own("linstor-api-requests-per-second")),
    ("linstor-api-burst", false, Meaning::Own("linstor-api-burst")),
    ("bearer-token", false, Meaning::Own("linstor-token-file")),
    ("property-namespace", false, Meaning::Own("linstor-property-namespace")),
    ("label-by-storage-pool", true, Meaning::Own("linstor-label-by-storage-pool")),
    ("default-remote-access-policy", false, Meaning::Own("linstor-remote-access")),
    ("node-cache-timeout", false, Meaning::Idle),
    ("resource-cache-timeout", false, Meaning::Idle),
    ("resync-after", false, Meaning::Idle),
    ("nfs-service-namespace", false, Meaning::Idle),
    ("nfs-reactor-config-map-name", false, Meaning::Idle),
    ("disable-rwx-block-validation", true, Meaning::Idle),
    ("enable-volume-snapshot-classes", true, Meaning::Idle),
    (
        "enable-rwx",
        true,
        Meaning::Lacking("ReadWriteMany filesystems need the peer port, which stowage's chart sets up"),
    ),
    ("enable-consistency-groups", true, Meaning::Refused),
];

/// For a word that is one of upstream's flags: its value, if that is attached, and the flag.
fn flag(word: &OsString) -> Option<(Option<&str>, &'static Flag)> {
    let text = word.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    Some((value, FLAGS.iter().find(|(known, ..)| *known == name)?))
}

pub fn rewrite(arguments: &[OsString]) -> Result<Option<Vec<OsString>>> {
    if let Some(("", rest)) = called(arguments, "linstor-wait-until") {
        return Ok(Some(["stowage".into(), "linstor-wait-until".into()].iter().chain(rest).cloned().collect()));
    }
    // Upstream's manifests give only the arguments. Hetzner's driver has a --node too, as a switch.
    let by_flags = arguments.get(1..).filter(|rest| {
        let is_telling = |word| flag(word).is_some_and(|(_, (name, ..))| !["node", "log-level"].contains(name));
        rest.first().and_then(flag).is_some() && rest.iter().any(is_telling)
    });
    let Some(rest) = called(arguments, "linstor-csi").map(|(_, rest)| rest).or(by_flags) else { return Ok(None) };

    let (mut words, mut own) = (rest.iter(), Vec::<OsString>::new());
    while let Some(word) = words.next() {
        let Some((value, (name, is_switch, meaning))) = flag(word) else {
            own.push(word.clone());
            continue;
        };
        let value = value.or_else(|| if *is_switch { Some("true") } else { words.next()?.to_str() });
        let value = value.ok_or_else(|| format!("--{name} needs a value"))?.trim();
        let is_on = parse_switch(value) != Some(false);
        match meaning {
            Meaning::Own(_) if value.is_empty() => {}
            Meaning::Own(own_name) => own.push(format!("--{own_name}={}", own_value(name, value)).into()),
            Meaning::Lacking(instead) if is_on => eprintln!("stowage: --{name} is not implemented; {instead}"),
            Meaning::Refused if is_on => return Err(format!("--{name} is not implemented; remove it").into()),
            Meaning::Idle | Meaning::Lacking(_) | Meaning::Refused => {}
        }
    }
    if !own.iter().any(|word| word.as_encoded_bytes().starts_with(b"--endpoint")) {
        own.push(ENDPOINT.into());
    }
    Ok(Some(serve("linstor", UPSTREAM_NAME, mode_by_privileges(), own)))
}

fn own_value(flag: &str, value: &str) -> String {
    match (flag, value.to_lowercase().as_str()) {
        ("log-level", "panic" | "fatal") => "error".into(),
        ("log-level", "warning") => "warn".into(),
        ("linstor-endpoint", _) => with_web_port(value).unwrap_or(value.into()),
        _ => value.into(),
    }
}

/// In this flag, unlike in LS_CONTROLLERS, a URL without a port means port 80 or 443.
fn with_web_port(text: &str) -> Option<String> {
    let url = reqwest::Url::parse(text).ok().filter(|url| url.port().is_none() && url.username().is_empty())?;
    Some(format!("{}://{}:{}{}", url.scheme(), url.host_str()?, url.port_or_known_default()?, url.path()))
}
