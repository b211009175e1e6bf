//! The values for extra pools and for the encryption key.

use super::*;

pub fn only_local_nodes_get_extra_pools_and_only_nodes_the_key(release: &Release) -> Result<()> {
    let pools = "local.extraPools.fast_1=/mnt/nvme/,local.extraPools.big=lvm:vg0/thin:200%";
    release.set(&format!("{SHARED},{pools},encryption.existingSecret=key"))?;

    let local = release.pod_of("daemonset/stowage-local-node")?;
    let variables = items(&local["containers"][0]["env"]);
    let extra = variables.iter().find(|it| it["name"] == "STOWAGE_EXTRA_POOL").context("no extra pools")?;
    assert_eq!(extra["value"], "big=lvm:vg0/thin:200%,fast_1=/mnt/nvme/");
    for folder in ["/mnt/nvme", "/run/lock/lvm"] {
        let volume = items(&local["volumes"]).iter().find(|it| it["hostPath"]["path"] == folder).context(folder)?;
        let mounts = items(&local["containers"][0]["volumeMounts"]);
        assert!(mounts.iter().any(|it| it["name"] == volume["name"] && it["mountPath"] == folder), "{folder}");
    }
    for (workload, has_pools, has_key) in [
        ("daemonset/stowage-local-node", true, true),
        ("daemonset/stowage-shared-node", false, true),
        ("deployment/stowage-controller", false, false),
    ] {
        let pod = release.pod_of(workload)?.to_string();
        assert_eq!([pod.contains("EXTRA_POOL"), pod.contains("encryption-passphrase")], [has_pools, has_key]);
    }
    for bad in ["local.extraPools.default=/a", "local.extraPools.fast=mnt"] {
        assert!(release.set(bad).is_err(), "{bad}");
    }
    Ok(())
}
