//! The secrets that the cluster makes, and the one that an earlier chart made.

use super::*;

/// All that matters here of the chart of 68c652e.
const EARLIER_SECRET: &str = "
apiVersion: v1
kind: Secret
metadata:
  name: stowage-peers
  labels: {app.kubernetes.io/component: peers}
data:
  secret: {{ randAlphaNum 48 | b64enc }}
";

#[test]
fn rendering_again_gives_the_same_manifests_with_no_secret_in_them() -> Result<()> {
    let all = [SHARED, LINSTOR, MONITORING, backups::S3, "hcloud.enabled=true,shared.createPool=true"].join(",");
    for values in ["", &all] {
        let render = || helm(&["template", "stowage", CHART, "--set", values]);
        let rendered = render()?;
        assert_eq!(render()?, rendered);

        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;
        let secrets: Vec<_> = objects.iter().filter(|object| object["kind"] == "Secret").collect();
        assert_eq!(secrets.len(), 2);
        assert!(secrets.iter().all(|secret| secret.get("data").or(secret.get("stringData")).is_none()));
    }
    Ok(())
}

/// Leaves the present chart installed, and returns the Secret's data.
pub(super) fn an_upgrade_and_a_rollback_keep_an_earlier_charts_secret(release: &Release) -> Result<Value> {
    fs::write(release.sandbox.folder("earlier/templates")?.join("secret.yaml"), EARLIER_SECRET)?;
    fs::write(release.sandbox.path("earlier/Chart.yaml"), "{apiVersion: v2, name: stowage, version: 0.0.1}")?;
    release.helm(&["install", "--create-namespace", "stowage", &release.sandbox.path("earlier").to_string_lossy()])?;
    let read = || Result::<_>::Ok(release.get("secret/stowage-peers")?["data"].take());
    let secret = read()?;

    for step in [["upgrade", "stowage", CHART], ["rollback", "stowage", "1"], ["upgrade", "stowage", CHART]] {
        release.helm(&step)?;
        assert!(read()? == secret, "{step:?} changed the peer secret");
    }

    // Its key is the name of the file, and the last source wins.
    for workload in ["daemonset/stowage-local-node", "deployment/stowage-controller"] {
        let pod = release.pod_of(workload)?;
        let last = items(&named(&pod["volumes"], "peers")?["projected"]["sources"]).last();
        assert_eq!(last, Some(&json!({ "secret": { "name": "stowage-peers", "optional": true } })));
    }
    Ok(secret)
}

/// The cluster must run the controller that fills tokens, and have the manifests of `deploy/kubernetes`.
pub(super) fn an_install_with_no_values_gets_secrets_that_open_nothing(release: &Release) -> Result<()> {
    release.helm(&["install", "--create-namespace", "--take-ownership", "--force-conflicts", "stowage", CHART])?;
    let names = ["stowage-peer-token", "stowage-authority"];
    let read = || names.map(|name| Some(release.get(&format!("secret/{name}")).ok()?["data"].get("token")?.clone()));
    wait_until("the cluster fills the secrets", || Ok(read().iter().all(Option::is_some)))?;
    let tokens = read();

    release.set("logLevel=debug")?;

    assert!(read() == tokens && tokens[0] != tokens[1], "the secrets changed, or are the same");
    names.iter().try_for_each(|name| the_token_is_no_credential(release.api, NAMESPACE, name))
}

pub(super) fn the_token_is_no_credential(api: &ApiServer, namespace: &str, secret: &str) -> Result<()> {
    let decoded = "--output=go-template={{.data.token | base64decode}}";
    let token = api.kubectl(&["get", "secret", secret, "--namespace", namespace, decoded])?;
    let review = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": { "token": token } });
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, review.to_string())?;

    let verdict =
        api.kubectl(&["create", "--output=jsonpath={.status}", "--filename", &file.path().to_string_lossy()])?;

    assert!(verdict.contains("has been marked invalid"), "{verdict}");
    Ok(())
}
