//! The Helm chart and the rendered manifests, against a real API server. No kubelet runs here, so no pod starts.

mod backups;
mod defaults;
mod pools;
mod secrets;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/stowage");
const SHARED: &str = "shared.enabled=true,shared.pool=/mnt/share/stowage";
const LINSTOR: &str = "linstor.enabled=true,linstor.controllers={http://one.test:3370,two.test}";
const MONITORING: &str =
    "monitoring.podMonitor.enabled=true,monitoring.prometheusRule.enabled=true,monitoring.dashboard.enabled=true";
const NAMESPACE: &str = "storage";

/// Runs `helm` with no cluster.
fn helm(arguments: &[&str]) -> Result<String> {
    run(Command::new("helm").env("KUBECONFIG", "/dev/null").args(arguments))
}

/// The release `stowage`, in a namespace that is not the kubeconfig's.
struct Release<'a> {
    api: &'a ApiServer,
    sandbox: &'a Sandbox,
}

impl Release<'_> {
    fn helm(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("helm");
        command.env("KUBECONFIG", self.api.kubeconfig()).env("HOME", self.sandbox.folder("helm")?);
        run(command.args(["--namespace", NAMESPACE]).args(arguments))
    }

    /// Installs or upgrades. Hooks are left out, since Helm would wait for their pods.
    fn set(&self, values: &str) -> Result<()> {
        let install = ["upgrade", "--install", "--create-namespace", "--reset-values", "--no-hooks", "stowage", CHART];
        self.helm(&[&install[..], &["--set", values]].concat()).map(drop)
    }

    fn get(&self, object: &str) -> Result<Value> {
        Ok(self.api.kubectl(&["get", object, "--namespace", NAMESPACE, "--output=json"])?.parse()?)
    }

    fn pod_of(&self, workload: &str) -> Result<Value> {
        Ok(self.get(workload)?["spec"]["template"]["spec"].take())
    }

    /// In the namespace `default`.
    fn create_pod(&self, name: &str, workload: &str) -> Result<()> {
        let spec = self.pod_of(workload)?;
        self.api.apply(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }))
    }

    fn names(&self, kinds: &str) -> Result<Vec<String>> {
        let objects = self.api.list(kinds)?;
        Ok(objects.iter().filter_map(|object| object["metadata"]["name"].as_str()).map(Into::into).collect())
    }

    fn may(&self, account: &str, request: &str) -> Result<bool> {
        let user = format!("--as=system:serviceaccount:{NAMESPACE}:{account}");
        let question: Vec<_> = ["auth", "can-i", &user].into_iter().chain(request.split(' ')).collect();
        match self.api.kubectl(&question) {
            Err(refusal) if refusal.to_string().lines().any(|line| line == "no") => Ok(false),
            answer => Ok(answer? == "yes"),
        }
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn named<'a>(list: &'a Value, name: &str) -> Result<&'a Value> {
    items(list).iter().find(|item| item["name"] == name).with_context(|| format!("no {name} is in {list}"))
}

fn has_argument(container: &Value, argument: &str) -> bool {
    items(&container["args"]).iter().any(|given| given == argument)
}

fn host_paths(pod: &Value) -> Vec<&str> {
    items(&pod["volumes"]).iter().filter_map(|volume| volume["hostPath"]["path"].as_str()).collect()
}

#[test]
fn the_chart_passes_lint() -> Result<()> {
    helm(&["lint", "--strict", CHART])?;
    helm(&["lint", "--strict", CHART, "--set", MONITORING, "--set", backups::S3])?;
    helm(&["lint", "--strict", CHART, "--set", LINSTOR, "--set", "linstor.caSecret=ca,linstor.loginSecret=login"])?;
    helm(&["lint", "--strict", CHART, "--set", SHARED, "--set", "shared.createPool=true,kubeletDir=/k"]).map(drop)
}

#[test]
fn the_rendered_manifests_are_what_the_chart_gives() -> Result<()> {
    cmd!(format!("{PROJECT}/scripts/render-manifests"), "--check").map(drop)
}

#[test]
fn bad_values_are_refused_by_name() {
    let class = "local.storageClasses.fast";
    for (values, named) in [
        ("kubeletdir=/k", "kubeletdir"),
        ("kubeletDir=var/lib/kubelet", "kubeletDir"),
        ("local.pool=/", "pool"),
        ("local.pool=/var/..", "pool"),
        ("local.enabled=yes", "enabled"),
        ("local.enabled=false", "no backend is enabled"),
        ("local.driverName=my driver", "driverName"),
        ("forgetNodes=one", "forgetNodes"),
        ("logLevel=loud", "logLevel"),
        ("logFormat=xml", "logFormat"),
        ("monitoring.podmonitor.enabled=true", "podmonitor"),
        ("monitoring.podMonitor.interval=often", "interval"),
        (&format!("{MONITORING},monitoring.prometheusRule.disabledAlerts={{PoolFull}}"), "PoolFull, which is no alert"),
        ("controller.replicas=-1", "replicas"),
        ("existingSecret=mine,controller.existingSecret=mine", "which every node can read"),
        (&format!("{class}.reclaimPolicy=Recycle"), "reclaimPolicy"),
        (&format!("{class}.type=image"), "type"),
        (&format!("{class}.parameters.mode=504"), "mode"),
        ("local.storageClasses.Fast.default=true", "Fast"),
        ("shared.enabled=true", "shared.pool is empty"),
        ("shared.enabled=true,shared.pool=/var/lib/stowage/", "both have the pool /var/lib/stowage"),
        (&format!("{SHARED},shared.driverName=local.stowage.csi"), "both have the driverName"),
        (&format!("{SHARED},shared.storageClasses.stowage-local.default=true"), "both have stowage-local"),
        ("linstor.enabled=true", "linstor.controllers is empty"),
        ("linstor.enabled=true,linstor.controllers=http://me:word@one.test", "use linstor.loginSecret"),
        (&format!("{LINSTOR},linstor.loginSecret=a,linstor.tokenSecret=b"), "are both set"),
        (&format!("{LINSTOR},linstor.caSecret=My CA"), "caSecret"),
        (&format!("{LINSTOR},failover.enabled=auto"), "enabled"),
        ("failover.enabled=true", "only linstor and hcloud"),
    ] {
        let refusal = helm(&["template", CHART, "--set", values]).expect_err(values).to_string();
        // The first line repeats the command.
        assert!(refusal.lines().skip(1).any(|line| line.contains(named)), "{refusal}");
    }
}

#[test]
fn one_release_goes_through_each_mix_of_values() -> Result<()> {
    sandbox(|sandbox| {
        let release = Release { api: &ApiServer::start(sandbox)?, sandbox };
        let secret = secrets::an_upgrade_and_a_rollback_keep_an_earlier_charts_secret(&release)?;

        the_defaults_name_no_kubelet_directory(&release)?;
        only_the_controller_has_rights_and_few(&release)?;
        backends_come_and_go(&release)?;
        stowage_takes_the_arguments(&release)?;
        the_controller_is_admitted_where_pods_are_restricted(&release)?;
        a_kubelet_directory_replaces_host_pid(&release)?;
        stowage_takes_the_arguments(&release)?;
        classes_come_from_values(&release)?;
        pools::only_local_nodes_get_extra_pools_and_only_nodes_the_key(&release)?;
        the_shared_pool_is_created_once(&release)?;
        assert!(release.get("secret/stowage-peers")?["data"] == secret, "an upgrade changed the peer secret");
        an_existing_secret_is_used(&release)?;
        hcloud_attaches_and_keeps_its_token_off_the_nodes(&release)?;
        failover_brings_its_rights_and_a_standby(&release)?;
        linstor_is_reached_from_the_controller_and_the_nodes(&release)?;
        stowage_takes_the_arguments(&release)?;

        release.set("")?;
        assert_eq!(secret_of(&release.pod_of("daemonset/stowage-local-node")?)?, ("stowage-peer-token", "token"));
        backups::backups_need_their_secret_and_bring_rights_peers_and_classes(&release)?;
        stowage_takes_the_arguments(&release)?;
        release.helm(&["uninstall", "stowage"])?;
        assert_eq!(release.names("daemonsets,deployments,secrets,storageclasses,csidrivers")?, [""; 0]);
        Ok(())
    })
}

fn the_defaults_name_no_kubelet_directory(release: &Release) -> Result<()> {
    let node = release.pod_of("daemonset/stowage-local-node")?;
    assert_eq!(host_paths(&node), ["/dev", "/var/lib/stowage"]);
    assert_eq!(node["hostPID"], true);
    assert_eq!(node["tolerations"], json!([{ "operator": "Exists" }]));
    assert_eq!(items(&node["containers"]).len(), 1);
    assert_eq!(node["containers"][0]["image"], concat!("stowage:", env!("CARGO_PKG_VERSION")));
    assert_eq!(release.names("storageclasses")?, ["stowage-local"]);
    Ok(())
}

fn only_the_controller_has_rights_and_few(release: &Release) -> Result<()> {
    assert_eq!(release.pod_of("daemonset/stowage-local-node")?["automountServiceAccountToken"], false);
    assert!(!release.may("stowage-node", "get persistentvolumes")?);
    assert!(!release.may("stowage-authority", "get configmaps --namespace=storage")?);
    assert!(release.may("stowage-controller", "create persistentvolumes")?);
    assert!(release.may("stowage-controller", "create leases --namespace=storage")?);
    assert!(release.may("stowage-controller", "create pods --subresource=eviction")?);
    let writes =
        ["create pods", "delete pods", "patch nodes", "delete pvc", "create leases", "patch storageclass/other"];
    for request in writes.into_iter().chain(["get secrets --namespace=storage"]) {
        assert!(!release.may("stowage-controller", request)?, "the controller may {request}");
    }
    Ok(())
}

fn backends_come_and_go(release: &Release) -> Result<()> {
    for (local, backends) in [(false, &["shared"][..]), (true, &["local", "shared"])] {
        release.set(&format!("{SHARED},local.enabled={local},forgetNodes={{lost-1,lost-2}},logFormat=json"))?;

        let each = |pattern: &str| backends.iter().map(|name| pattern.replace('*', name)).collect::<Vec<_>>();
        let expected = [each("stowage-*-node"), each("*.stowage.csi"), each("stowage-*")].concat();
        assert_eq!(release.names("daemonsets,csidrivers,storageclasses")?, expected);
        let controller = release.pod_of("deployment/stowage-controller")?;
        assert_eq!(items(&controller["containers"]).len(), backends.len());
        for (container, nodes) in items(&controller["containers"]).iter().zip(each("stowage-*-node")) {
            assert!(has_argument(container, &format!("--peer-service={nodes}")), "{container}");
            assert!(has_argument(container, "--forget-nodes=lost-1,lost-2"), "{container}");
            assert!(has_argument(container, "--log-format=json"), "{container}");
            let selected = &release.get(&format!("daemonset/{nodes}"))?["spec"]["selector"]["matchLabels"];
            assert_eq!(&release.get(&format!("service/{nodes}"))?["spec"]["selector"], selected);
        }
    }
    let shared = release.pod_of("daemonset/stowage-shared-node")?;
    assert!(has_argument(&shared["containers"][0], "--forget-nodes=lost-1,lost-2"), "{shared}");
    Ok(())
}

/// `--help` comes last, so that all before it is parsed and nothing starts.
fn stowage_takes_the_arguments(release: &Release) -> Result<()> {
    for workload in release.api.list("daemonsets,deployments")? {
        for container in items(&workload["spec"]["template"]["spec"]["containers"]) {
            let arguments = items(&container["args"]).iter().filter_map(Value::as_str);
            let help = run(Command::new(STOWAGE).args(arguments).arg("--help"))?;
            let names = items(&container["env"]).iter().filter_map(|variable| variable["name"].as_str());
            // The storage's own variables stand for no flag.
            for name in names.filter(|name| name.starts_with("STOWAGE_")) {
                let is_read = ['=', ']'].iter().any(|end| help.contains(&format!("[env: {name}{end}")));
                assert!(is_read, "stowage does not read {name}");
            }
        }
    }
    Ok(())
}

fn the_controller_is_admitted_where_pods_are_restricted(release: &Release) -> Result<()> {
    release.api.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"])?;
    release.create_pod("controller", "deployment/stowage-controller")?;
    let refusal = release.create_pod("node", "daemonset/stowage-local-node").expect_err("nothing is restricted");
    assert!(refusal.to_string().contains("violates PodSecurity"), "{refusal}");
    Ok(())
}

fn a_kubelet_directory_replaces_host_pid(release: &Release) -> Result<()> {
    release.set("kubeletDir=/var/lib/k0s/kubelet/")?;
    let node = release.pod_of("daemonset/stowage-local-node")?;
    let container = &node["containers"][0];
    assert_eq!(node["hostPID"], Value::Null);
    assert!(has_argument(container, "--kubelet-dir=/var/lib/k0s/kubelet"), "{container}");
    assert!(host_paths(&node).contains(&"/var/lib/k0s/kubelet"), "{node}");
    let mount = json!({ "name": "kubelet", "mountPath": "/var/lib/k0s/kubelet", "mountPropagation": "Bidirectional" });
    assert!(items(&container["volumeMounts"]).contains(&mount), "{container}");
    Ok(())
}

fn classes_come_from_values(release: &Release) -> Result<()> {
    release.api.apply(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": "volumesnapshotclasses.snapshot.storage.k8s.io",
            "annotations": { "api-approved.kubernetes.io": "unapproved, a stand-in" },
        },
        "spec": {
            "group": "snapshot.storage.k8s.io",
            "scope": "Cluster",
            "names": { "plural": "volumesnapshotclasses", "kind": "VolumeSnapshotClass" },
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": { "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } },
            }],
        },
    }))?;
    release.api.kubectl(&["wait", "--for=condition=established", "customresourcedefinitions", "--all"])?;
    let parameters = json!({ "type": "image", "uid": 1000660000, "preallocate": true, "mode": "0770" });
    let mut fast = json!({ "default": true, "allowVolumeExpansion": false, "parameters": parameters });
    (fast["annotations"], fast["labels"]) = (json!({ "owner": "a: b" }), json!({ "tier": "1" }));
    let classes = json!({ "stowage-local": null, "fast": fast, "plain": {} });
    let file = release.sandbox.path("values.json");
    fs::write(&file, json!({ "local": { "storageClasses": classes } }).to_string())?;

    release.helm(&["upgrade", "stowage", CHART, "--values", &file.to_string_lossy()])?;

    assert_eq!(release.names("storageclasses")?, ["fast", "plain"]);
    let fast = release.get("storageclass/fast")?;
    let as_text = json!({ "type": "image", "uid": "1000660000", "preallocate": "true", "mode": "0770" });
    assert_eq!(fast["parameters"], as_text);
    assert_eq!(fast["allowVolumeExpansion"], false);
    assert_eq!(fast["volumeBindingMode"], "WaitForFirstConsumer");
    assert_eq!(fast["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"], "true");
    assert_eq!([&fast["metadata"]["annotations"]["owner"], &fast["metadata"]["labels"]["tier"]], ["a: b", "1"]);
    assert_eq!(release.get("volumesnapshotclass/stowage-local")?["driver"], "local.stowage.csi");
    Ok(())
}

fn the_shared_pool_is_created_once(release: &Release) -> Result<()> {
    let hooks_after = |values: &str| {
        release.set(&format!("{SHARED},shared.createPool=true,{values}"))?;
        release.helm(&["get", "hooks", "stowage"])
    };
    let first = hooks_after("logLevel=info")?;
    assert!(first.contains("start-afresh"), "{first}");
    release.api.apply(first)?;
    assert_eq!(hooks_after("logLevel=debug")?, "");
    assert!(hooks_after("shared.pool=/mnt/other")?.contains("/mnt/other"));
    Ok(())
}

fn an_existing_secret_is_used(release: &Release) -> Result<()> {
    release.set("existingSecret=mine,existingSecretKey=key")?;
    assert!(!release.names("secrets")?.contains(&"stowage-peers".into()));
    for workload in ["daemonset/stowage-local-node", "deployment/stowage-controller"] {
        assert_eq!(secret_of(&release.pod_of(workload)?)?, ("mine", "key"));
    }
    Ok(())
}

fn hcloud_attaches_and_keeps_its_token_off_the_nodes(release: &Release) -> Result<()> {
    assert!(!release.may("stowage-controller", "patch volumeattachments")?);

    release.set("hcloud.enabled=true,local.enabled=false,hcloud.env.HCLOUD_POLLING_INTERVAL_SECONDS=3")?;

    let expected = ["stowage-hcloud-node", "csi.hetzner.cloud", "hcloud-volumes"];
    assert_eq!(release.names("daemonsets,csidrivers,storageclasses")?, expected);
    assert_eq!(release.get("csidriver/csi.hetzner.cloud")?["spec"]["attachRequired"], true);
    assert!(release.may("stowage-controller", "patch volumeattachments")?);
    assert_eq!(release.get("csidriver/csi.hetzner.cloud")?["spec"]["seLinuxMount"], true);
    let token = json!({ "secretKeyRef": { "name": "hcloud", "key": "token" } });
    for (workload, has_token) in [("deployment/stowage-controller", true), ("daemonset/stowage-hcloud-node", false)] {
        let pod = release.pod_of(workload)?;
        let variables = items(&pod["containers"][0]["env"]);
        assert!(variables.contains(&json!({ "name": "HCLOUD_POLLING_INTERVAL_SECONDS", "value": "3" })), "{pod}");
        assert_eq!(variables.iter().any(|variable| variable["valueFrom"] == token), has_token, "{pod}");
    }
    Ok(())
}

fn linstor_is_reached_from_the_controller_and_the_nodes(release: &Release) -> Result<()> {
    let files = [
        ("LS_BEARER_TOKEN_FILE", "api", "token"),
        ("LS_ROOT_CA_FILE", "authority", "ca.crt"),
        ("LS_USER_CERTIFICATE_FILE", "client", "tls.crt"),
        ("LS_USER_KEY_FILE", "client", "tls.key"),
    ];
    let pods = || ["deployment/stowage-controller", "daemonset/stowage-linstor-node"].map(|name| release.pod_of(name));
    let secrets = "linstor.caSecret=authority,linstor.clientSecret=client,linstor.tokenSecret=api";

    release.set(&format!("{LINSTOR},local.enabled=false,{secrets}"))?;

    let expected = ["stowage-linstor-node", "linstor.csi.linbit.com", "stowage-linstor"];
    assert_eq!(release.names("daemonsets,csidrivers,storageclasses")?, expected);
    assert_eq!(release.get("csidriver/linstor.csi.linbit.com")?["spec"]["attachRequired"], true);
    assert_eq!(release.get("volumesnapshotclass/stowage-linstor")?["driver"], "linstor.csi.linbit.com");
    for pod in pods() {
        let pod = pod?;
        let container = &pod["containers"][0];
        assert_eq!(named(&container["env"], "LS_CONTROLLERS")?["value"], "http://one.test:3370,two.test");
        let folder = named(&container["volumeMounts"], "linstor")?["mountPath"].as_str().context("no path")?;
        let sources = items(&named(&pod["volumes"], "linstor")?["projected"]["sources"]);
        for (variable, secret, key) in files {
            assert_eq!(named(&container["env"], variable)?["value"], format!("{folder}/{key}"));
            let source = json!({ "secret": { "name": secret, "items": [{ "key": key, "path": key }] } });
            assert!(sources.contains(&source), "{pod}");
        }
    }

    release.set("linstor.enabled=true,linstor.controllers=one.test,linstor.loginSecret=login")?;

    for pod in pods() {
        let variables = &pod?["containers"][0]["env"];
        assert_eq!(named(variables, "LS_CONTROLLERS")?["value"], "one.test");
        for (variable, key) in [("LS_USERNAME", "username"), ("LS_PASSWORD", "password")] {
            assert_eq!(
                named(variables, variable)?["valueFrom"]["secretKeyRef"],
                json!({ "name": "login", "key": key })
            );
        }
    }
    Ok(())
}

fn failover_brings_its_rights_and_a_standby(release: &Release) -> Result<()> {
    let rights = ["delete pods", "patch nodes --subresource=status", "watch leases --namespace=kube-node-lease"];
    for (values, failing_over, replicas) in [
        (LINSTOR, &["linstor"][..], 2),
        ("linstor.enabled=false", &[], 1),
        (&format!("{LINSTOR},failover.enabled=false,controller.replicas=0"), &[], 0),
        (&format!("{LINSTOR},failover.enabled=true,controller.replicas=3"), &["hcloud", "linstor"], 3),
    ] {
        release.set(&format!("hcloud.enabled=true,{values}"))?;

        let controller = &release.get("deployment/stowage-controller")?["spec"];
        assert_eq!(controller["replicas"], replicas, "{values}");
        for container in items(&controller["template"]["spec"]["containers"]) {
            let is_on = failing_over.iter().any(|backend| container["name"] == *backend);
            let argument = format!("--failover={is_on}");
            assert_eq!(has_argument(container, &argument), container["name"] != "local", "{values}: {container}");
        }
        for right in rights {
            assert_eq!(release.may("stowage-controller", right)?, !failing_over.is_empty(), "{values}: {right}");
        }
    }
    Ok(())
}

#[test]
fn only_disks_are_said_to_take_an_selinux_context_and_only_hcloud_avoids_robot_servers() -> Result<()> {
    let terms = "node.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let own = format!("{terms}[0].matchExpressions[0].key=a,{terms}[1].matchExpressions[0].key=b");
    let robot = ["instance.hetzner.cloud/is-root-server", "instance.hetzner.cloud/provided-by"];
    let with = |key| [key, robot[0], robot[1]];
    for (version, affinity, declaring, of_hcloud, of_others) in [
        ("1.26.0", "", json!([]), json!([robot]), json!([])),
        ("1.27.0+k3s1", &own, json!(["hcloud", "linstor"]), json!([with("a"), with("b")]), json!([["a"], ["b"]])),
    ] {
        let values = format!("{SHARED},{LINSTOR},hcloud.enabled=true,{affinity}");
        let rendered = helm(&["template", "stowage", CHART, "--kube-version", version, "--set", &values])?;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;

        let component = |object: &Value| object["metadata"]["labels"]["app.kubernetes.io/component"].clone();
        assert_eq!(
            objects.iter().filter(|it| it["spec"]["seLinuxMount"] == true).map(component).collect::<Value>(),
            declaring
        );
        for nodes in objects.iter().filter(|it| it["kind"] == "DaemonSet") {
            let affinity = &nodes["spec"]["template"]["spec"]["affinity"]["nodeAffinity"];
            let terms = items(&affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]);
            let keys =
                |term: &Value| items(&term["matchExpressions"]).iter().map(|it| it["key"].clone()).collect::<Value>();
            let expected = if component(nodes) == "hcloud-node" { &of_hcloud } else { &of_others };
            assert_eq!(&terms.iter().map(keys).collect::<Value>(), expected);
        }
    }
    Ok(())
}

/// What `seLinuxMount` promises. Every backend mounts a disk as a pool mounts an image.
#[test]
fn the_kernel_gets_a_quoted_selinux_context_whole_and_without_its_quotes() -> Result<()> {
    const CONTEXT: &str = "system_u:object_r:container_file_t:s0:c1,c2";
    sandbox(|sandbox| {
        let calls = sandbox.path("calls").to_string_lossy().into_owned();
        let strace = ["strace", "-f", "--seccomp-bpf", "--trace=fsconfig", "-s", "99", "-o", &calls];
        let driver = sandbox.driver().wrapper(strace).start()?;
        let volume = driver.create("data", Kind::Ext4)?.mount_flags(&[&format!("context=\"{CONTEXT}\"")]);

        // A kernel without SELinux refuses the option.
        let outcome = driver.stage(&volume).map(drop);

        let calls = fs::read_to_string(calls)?;
        assert!(calls.contains(&format!("FSCONFIG_SET_STRING, \"context\", \"{CONTEXT}\"")), "{outcome:?}: {calls}");
        Ok(())
    })
}

/// `helm upgrade --reuse-values` keeps the values of the installed chart, and adds none of the new one's.
#[test]
fn the_values_of_a_chart_without_linstor_and_failover_still_render() -> Result<()> {
    let rendered = helm(&["template", CHART, "--set", "linstor=null,failover=null,controller.replicas=1"])?;
    assert!(rendered.contains("replicas: 1") && !rendered.contains("linstor"), "{rendered}");
    Ok(())
}

/// The objects of the chart, with the values that it had before it had monitoring and backups.
fn render_after_upgrade(values: &str) -> Result<Vec<Value>> {
    let folder = tempfile::tempdir()?;
    cmd!("cp", "--recursive", CHART, folder.path())?;
    let chart = folder.path().join("stowage");
    let mut defaults: Value = serde_saphyr::from_str(&fs::read_to_string(chart.join("values.yaml"))?)?;
    defaults
        .as_object_mut()
        .context("no values")?
        .retain(|key, _| !["monitoring", "logFormat", "backup"].contains(&&**key));
    fs::write(chart.join("values.yaml"), defaults.to_string())?;
    Ok(serde_saphyr::from_multiple(&helm(&["template", "stowage", &chart.to_string_lossy(), "--set", values])?)?)
}

#[test]
fn monitoring_is_off_until_asked_for_and_then_covers_every_container() -> Result<()> {
    let is_monitoring = |object: &Value| object["metadata"]["labels"]["app.kubernetes.io/component"] == "monitoring";
    assert!(!helm(&["template", CHART])?.contains("monitoring"));
    assert!(!render_after_upgrade("")?.iter().any(is_monitoring));
    assert!(!helm(&["template", CHART, "--set", MONITORING])?.contains("StowageBackup"));
    let choices = "monitoring.podMonitor.labels.release=mine,monitoring.prometheusRule.disabledAlerts={StowageDown}";

    let objects =
        render_after_upgrade(&[MONITORING, choices, SHARED, LINSTOR, "hcloud.enabled=true", backups::S3].join(","))?;

    let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).context("it is not made");
    let monitor = of_kind("PodMonitor")?;
    assert_eq!(monitor["metadata"]["labels"]["release"], "mine");
    let selector = monitor["spec"]["selector"]["matchLabels"].as_object().context("no selector")?;
    let pods: Vec<_> = objects.iter().filter_map(|object| object["spec"].get("template")).collect();
    assert_eq!(pods.len(), 5);
    for pod in pods {
        assert!(selector.iter().all(|(label, value)| pod["metadata"]["labels"][label] == *value), "{pod}");
        for container in items(&pod["spec"]["containers"]) {
            let endpoints = items(&monitor["spec"]["podMetricsEndpoints"]).iter();
            let ports = endpoints.filter_map(|endpoint| named(&container["ports"], endpoint["port"].as_str()?).ok());
            let [port] = ports.collect::<Vec<_>>()[..] else { bail!("not scraped exactly once: {container}") };
            assert!(has_argument(container, &format!("--health-listen=:{}", port["containerPort"])), "{container}");
        }
    }
    let file = |name: &str| fs::read_to_string(format!("{CHART}/monitoring/{name}"));
    let mut alerts: Value = serde_saphyr::from_str(&file("alerts.yaml")?)?;
    alerts["groups"][0]["rules"].as_array_mut().context("no rules")?.retain(|rule| rule["alert"] != "StowageDown");
    assert_eq!(of_kind("PrometheusRule")?["spec"], alerts);
    let dashboard = of_kind("ConfigMap")?;
    assert_eq!(dashboard["data"]["stowage.json"], file("dashboard.json")?);
    assert_eq!(dashboard["metadata"]["labels"]["grafana_dashboard"], "1");
    Ok(())
}

#[test]
fn only_the_controller_mounts_its_secret_and_rendering_again_changes_nothing() -> Result<()> {
    for (own, secret, key) in [("", "stowage-authority", "token"), ("ours", "ours", "secret")] {
        let values = format!("existingSecret=mine,controller.existingSecret={own}");
        let render = || helm(&["template", "stowage", CHART, "--set", &values]);
        let rendered = render()?;
        assert_eq!(render()?, rendered);

        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;
        let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).context("it is not made");
        let [controller, node] =
            [of_kind("Deployment")?, of_kind("DaemonSet")?].map(|it| &it["spec"]["template"]["spec"]);
        assert_eq!(of_kind("Secret").is_ok(), own.is_empty());
        let mounted = &named(&controller["volumes"], "controller-secret")?["secret"];
        assert_eq!((&mounted["secretName"], &mounted["items"][0]["key"]), (&json!(secret), &json!(key)));
        assert!(items(&node["volumes"]).iter().all(|volume| volume["secret"]["secretName"] != secret), "{node}");
        let published = json!({ "name": "stowage-local-node-controller-key", "optional": true });
        assert_eq!(named(&node["volumes"], "controller-key")?["configMap"], published);
    }
    Ok(())
}

/// The name and the key of the Secret that a pod needs for its peer secret.
fn secret_of(pod: &Value) -> Result<(&str, &str)> {
    let volume = named(&pod["volumes"], "peers")?;
    let (plain, projected) = (&volume["secret"], &volume["projected"]["sources"][0]["secret"]);
    let mut secrets = [(plain, "secretName"), (projected, "name")].into_iter();
    let found = secrets.find_map(|(secret, name)| secret[name].as_str().zip(secret["items"][0]["key"].as_str()));
    found.context("the pod mounts no secret")
}

#[test]
fn kustomize_alone_ends_with_a_peer_secret_and_keeps_it() -> Result<()> {
    sandbox(|sandbox| {
        let mut api = ApiServer::start(sandbox)?;
        let tokens = ["--controllers=serviceaccount-token", "--service-account-private-key-file=apiserver.key"];
        let alone = ["--leader-elect=false", "--secure-port=0"];
        api.start_client("kube-controller-manager", &[tokens, alone].concat())?;
        let apply = || api.kubectl(&["apply", "--kustomize", &format!("{PROJECT}/deploy/kubernetes")]);

        apply()?;

        let nodes = api.list("daemonsets")?;
        let (name, key) = secret_of(&nodes[0]["spec"]["template"]["spec"])?;
        let path = format!("--output=jsonpath={{.data.{key}}}");
        let read = || api.kubectl(&["get", "secret", name, "--namespace=stowage", &path]);
        wait_until("the cluster fills the secret", || Ok(!read()?.is_empty()))?;
        let secret = read()?;
        apply()?;
        assert!(read()? == secret, "a second apply changed the peer secret");
        let own = || api.kubectl(&["get", "secret", "stowage-authority", "--namespace=stowage", &path]);
        wait_until("the cluster fills the controller's secret", || Ok(!own()?.is_empty()))?;
        assert!(own()? != secret, "the nodes have the controller's secret");
        secrets::the_token_is_no_credential(&api, "stowage", name)?;

        secrets::an_install_with_no_values_gets_secrets_that_open_nothing(&Release { api: &api, sandbox })
    })
}
