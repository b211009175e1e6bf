//! The `backup` values.

use super::*;

pub const S3: &str = "backup.repository=s3:https://s3.test/bucket";

fn pods(values: &str) -> Result<[Value; 2]> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&helm(&["template", "stowage", CHART, "--set", values])?)?;
    let pod = |kind| Some(objects.iter().find(|it| it["kind"] == kind)?["spec"]["template"]["spec"].clone());
    Ok([pod("Deployment").context("no controller")?, pod("DaemonSet").context("no nodes")?])
}

#[test]
fn bad_values_are_refused_and_no_password_is_quoted() {
    for (values, named) in [
        ("backup.repository=rest:https://me:hunter2@host.test/", "RESTIC_REST_PASSWORD"),
        ("backup.repository=s3:https://host.test/bucket?key=hunter2", "has a bad value"),
        ("backup.repository=s3://bucket", "has a bad value"),
        ("backup.repository=backups", "has a bad value"),
        ("backup.repository=/backups", "that every node has mounted"),
        ("backup.repository=/var/lib/stowage/backups", "lies in local.pool"),
        ("backup.schedule=hourly", "no backups would be made"),
        (&format!("{S3},backup.password=hunter2"), "password"),
        (&format!("{S3},backup.schedule=false"), "schedule"),
        (&format!("{S3},node.resources.limits.memory=much"), "much is no amount of memory"),
    ] {
        let refusal = helm(&["template", CHART, "--set", values]).expect_err(values).to_string();
        // The first line repeats the command.
        let said = refusal.split_once('\n').unwrap_or_default().1;
        assert!(said.contains(named) && !said.contains("hunter2"), "{refusal}");
    }
}

#[test]
fn a_backup_s_memory_is_added_to_requests_and_limits() -> Result<()> {
    let [controller, node] = pods(&format!("{S3},backup.memory=100Mi,node.resources.limits.memory=1.5Gi"))?;
    let resources = |pod: &Value| pod["containers"][0]["resources"].clone();
    assert_eq!(resources(&controller), json!({ "requests": { "cpu": "10m", "memory": "164Mi" } }));
    let requests = json!({ "cpu": "10m", "memory": "132Mi" });
    assert_eq!(resources(&node), json!({ "requests": requests, "limits": { "memory": "1636Mi" } }));
    Ok(())
}

#[test]
fn kubernetes_never_makes_a_repository_s_folder() -> Result<()> {
    let [controller, node] = pods("backup.repository=local:/mnt/nas/backups/")?;
    let folder = |pod: &Value| named(&pod["volumes"], "backup-folder").map(|it| it["hostPath"].clone());
    assert_eq!(folder(&controller)?, json!({ "path": "/mnt/nas/backups", "type": "Directory" }));
    assert_eq!(folder(&node)?["path"], "/mnt/nas");
    Ok(())
}

pub(super) fn backups_need_their_secret_and_bring_rights_peers_and_classes(release: &Release) -> Result<()> {
    let values = format!("{S3},backup.schedule=6h,{LINSTOR},failover.enabled=false,hcloud.enabled=true");
    assert!(!release.may("stowage-controller", "create namespaces")?);
    assert!(!release.names("volumesnapshotclasses")?.iter().any(|name| name.ends_with("-backup")));
    let mut keys = json!({});
    for key in ["RESTIC_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        let refusal = release.set(&values).expect_err(key).to_string();
        assert!(refusal.contains(&format!("the key {key} in the Secret stowage-backup")), "{refusal}");
        keys[key] = json!("hunter2");
        let metadata = json!({ "name": "stowage-backup", "namespace": NAMESPACE });
        release.api.apply(json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": keys }))?;
    }

    release.set(&values)?;

    assert!(!release.helm(&["get", "all", "stowage"])?.contains("hunter2"));
    assert!(release.may("stowage-controller", "create namespaces")?);
    assert!(release.may("stowage-controller", "delete pods")?);
    assert!(!release.may("stowage-controller", "get secrets --namespace=storage")?);
    release.create_pod("restricted", "deployment/stowage-controller")?;

    release.set(&format!("{values},local.enabled=false"))?;

    assert!(!release.may("stowage-controller", "delete pods")?);
    let controller = release.pod_of("deployment/stowage-controller")?;
    for backend in ["hcloud", "linstor"] {
        let nodes = format!("stowage-{backend}-node");
        assert!(has_argument(named(&controller["containers"], backend)?, &format!("--peer-service={nodes}")));
        assert!(release.names("services")?.contains(&nodes));
        let node = release.pod_of(&format!("daemonset/{nodes}"))?;
        assert!(has_argument(&node["containers"][0], "--peer-listen=:9810"), "{node}");
        assert_eq!(secret_of(&node)?, ("stowage-peer-token", "token"));
        let key = named(&node["containers"][0]["env"], "AWS_SECRET_ACCESS_KEY")?;
        assert_eq!(key["valueFrom"]["secretKeyRef"]["name"], "stowage-backup");
        let class = release.get(&format!("volumesnapshotclass/stowage-{backend}-backup"))?;
        assert_eq!(class["parameters"], json!({ "backup": "true" }));
    }
    release.api.kubectl(&["delete", "secret", "stowage-backup", "--namespace", NAMESPACE]).map(drop)
}
