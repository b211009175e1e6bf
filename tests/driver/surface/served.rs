//! The part of the surface that a running driver shows.

use serde_json::Value;

use super::Names;
use crate::commands::stowage;
use crate::harness::*;
use crate::hcloud::cloud::{Cloud, FIRST};
use crate::linstor::cluster::Cluster;

/// A backend that refuses an unknown parameter lists those that it knows.
pub fn parameters(sandbox: &Sandbox) -> Result<Names> {
    let known = |owner: &str, refusal: Option<tonic::Status>| -> Result<Vec<String>> {
        let refusal = refusal.context("an unknown parameter was accepted")?;
        let (_, names) = refusal.message().split_once("use one of: ").with_context(|| refusal.to_string())?;
        Ok(names.split(", ").map(|name| format!("{owner} {name}")).collect())
    };
    let refusal = |driver: &Driver| driver.create_with(NewVolume::new("odd", Kind::Ext4).parameter("odd", "1")).err();

    let pool = sandbox.driver().start()?;
    let mut snapshot = snapshot_request("odd", &pool.create("data", Kind::Directory)?);
    snapshot.parameters.insert("odd".into(), "1".into());
    let mut found = [known("pool", refusal(&pool))?, known("pool-snapshot", pool.call(snapshot).err())?].concat();
    found.extend(known("linstor", refusal(&Cluster::start(sandbox)?.driver("n1")?))?);
    found.extend(known("hcloud", refusal(&Cloud::start(sandbox)?.driver(FIRST)?))?);
    Ok(found.into_iter().collect())
}

pub fn json_keys(sandbox: &Sandbox) -> Result<Names> {
    let driver = Repository::with_cheap_key(sandbox)?.on(sandbox.driver()).flags(["--log-format", "json"]).start()?;
    let lines = [
        "volume create data",
        "volume mount data point",
        "volume show data",
        "volume list",
        "status",
        "backup create data",
        "backup list",
        "backup check",
        "volume unmount point",
        "volume resize data 2G",
        "volume export data data.tar",
        "volume import copy data.tar",
        "snapshot create data nightly",
        "snapshot show nightly",
        "snapshot list",
        "snapshot export nightly nightly.tar",
        "volume restore data --from-snapshot nightly --yes",
        "snapshot delete nightly --yes",
        "volume delete data --yes",
        "node recover --all --yes",
        "backup delete --volume data --yes",
        "backup prune",
        "node list",
        "node forget gone --undo",
        "doctor",
    ];
    let mut found = Names::new();
    for line in lines {
        // Doctor's exit code depends on the machine.
        let output = stowage(&driver, line.split(' ')).arg("--output=json").current_dir(sandbox.root()).output()?;
        let printed = serde_json::from_slice(&output.stdout).with_context(|| format!("{line}: {output:?}"))?;
        let command = line.split(' ').take(2).collect::<Vec<_>>().join(" ");
        found.extend(keys(&printed, &format!("{command} ")));
    }
    driver.create("", Kind::Directory).assert_fails(Code::InvalidArgument, "name");
    for line in driver.log()?.lines().filter(|line| line.contains("CreateVolume")) {
        found.extend(keys(&serde_json::from_str(line)?, "log "));
    }
    Ok(found)
}

fn keys(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| keys(item, &format!("{path}[]"))).collect(),
        Value::Object(fields) => {
            let below = |(name, field)| {
                let path = format!("{path}.{name}");
                keys(field, &path).into_iter().chain([path])
            };
            fields.iter().flat_map(below).collect()
        }
        _ => Vec::new(),
    }
}
