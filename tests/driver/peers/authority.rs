//! Nodes that obey only a controller, as the Helm chart's node pods.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use super::cluster::{ADDRESSES, NODES, bare_controller, member, on, replace, stored};
use crate::commands::transfer::{export, import, volume_of};
use crate::commands::{Outcome, stowage};
use crate::harness::*;
use crate::kubernetes::cluster::charts_permissions;

const OWN_SECRET: &str = "a secret that no node has";

fn key_file(sandbox: &Sandbox) -> PathBuf {
    sandbox.path("controller.key")
}

fn node_pods(sandbox: &Sandbox) -> Result<[Driver; 2]> {
    let start = |index: usize| {
        let node = member(sandbox, NODES[index])?.flags(["--mode", "node", "--peer-listen", ADDRESSES[index]]);
        node.env("STOWAGE_CONTROLLER_KEY_FILE", key_file(sandbox)).start()
    };
    Ok([start(0)?, start(1)?])
}

/// A controller that has only what a node has, as one of release 68c652e does.
fn plain_controller(sandbox: &Sandbox, name: &str) -> Result<DriverBuilder> {
    Ok(member(sandbox, name)?.flags(["--mode", "controller", "--peers", &ADDRESSES[..2].join(",")]))
}

fn with_secret(sandbox: &Sandbox, controller: DriverBuilder, secret: &str) -> Result<DriverBuilder> {
    replace(&sandbox.path("own.secret"), secret)?;
    Ok(controller.env("STOWAGE_CONTROLLER_SECRET_FILE", sandbox.path("own.secret")))
}

fn logged_key(controller: &Driver) -> Result<String> {
    controller.probe()?;
    Ok(controller.log()?.split("keys=\"").nth(1).and_then(|rest| rest.get(..64)).context("no key is logged")?.into())
}

#[test]
fn until_a_node_has_the_key_volumes_are_made_and_deleted_but_no_contents_pass() -> Result<()> {
    sandbox(|sandbox| {
        let (nodes, archive) = (node_pods(sandbox)?, sandbox.path("data.tar"));
        let controller = with_secret(sandbox, plain_controller(sandbox, "controller")?, OWN_SECRET)?.start()?;
        let unsigned = plain_controller(sandbox, "unsigned")?.start()?;
        for driver in [&controller, &unsigned] {
            driver.create_with(on("node-a", "brief"))?;
            stowage(driver, ["volume", "delete", "brief", "--yes"]).text()?;
        }
        controller.create_with(on("node-a", "data"))?;
        export(&nodes[0], "data", &archive).text()?;

        export(&controller, "data", "-").assert_exits(4, "lacks the controller's key");
        import(&controller, "copy", &archive).assert_exits(4, "lacks the controller's key");
        stowage(&controller, ["volume", "move", "data", "--to", "node-b"])
            .assert_exits(4, "lacks the controller's key");
        assert_eq!(stored(&nodes)?, 1);

        replace(&key_file(sandbox), &logged_key(&controller)?)?;
        import(&controller, "copy", &archive).text()?;
        assert_eq!(stored(&nodes)?, 2);
        Ok(())
    })
}

#[test]
fn the_peer_secret_alone_gets_nothing_from_a_node_that_has_the_key() -> Result<()> {
    sandbox(|sandbox| {
        let (nodes, archive) = (node_pods(sandbox)?, sandbox.path("data.tar"));
        let controller = with_secret(sandbox, plain_controller(sandbox, "controller")?, OWN_SECRET)?.start()?;
        replace(&key_file(sandbox), &logged_key(&controller)?)?;
        let volume = controller.create_with(on("node-a", "data"))?;
        write_payload(&nodes[0].mount(&volume)?, "private")?;
        nodes[0].unmount(&volume)?;
        let unsigned = plain_controller(sandbox, "unsigned")?.start()?;
        let expect_refusals = |driver: &Driver, why: &str| {
            export(driver, &volume.id, "-").assert_exits(4, why);
            stowage(driver, ["volume", "delete", &volume.id, "--yes"]).assert_exits(4, why);
            let refusal = driver.delete(&volume).expect_err("it was deleted");
            assert!(refusal.to_string().contains(why), "{refusal}");
        };

        expect_refusals(&unsigned, "only from a controller");
        fs::remove_file(key_file(sandbox))?;
        expect_refusals(&unsigned, "only from a controller");
        replace(&sandbox.path("own.secret"), "some other long secret")?;
        expect_refusals(&controller, "another key");

        replace(&sandbox.path("own.secret"), &format!("some other long secret\n{OWN_SECRET}"))?;
        export(&controller, "data", &archive).text()?;
        let copy = import(&controller, "copy", &archive).args(["--node", "node-b"]).json()?;
        expect_payload(&nodes[1].mount(&volume_of(&copy, Kind::Directory)?)?, "private")?;
        assert!(!controller.log()?.contains(OWN_SECRET));
        Ok(())
    })
}

#[test]
fn a_controller_refuses_the_peer_secret_as_its_own() -> Result<()> {
    sandbox(|sandbox| {
        let controller = with_secret(sandbox, plain_controller(sandbox, "controller")?, super::cluster::SECRET)?;
        let (status, said) = controller.run_to_exit()?;
        assert!(!status.success() && said.contains("also a peer secret"), "{said}");
        Ok(())
    })
}

#[test]
fn on_kubernetes_the_key_is_published_and_a_node_must_be_the_one_that_its_pod_is_on() -> Result<()> {
    sandbox(|sandbox| {
        let (api, map) = (ApiServer::start(sandbox)?, "configmap/nodes-controller-key");
        // An EndpointSlice may hold no loopback address. These exist only in the sandbox's network.
        let (hosts, mut nodes) = (["192.0.2.11", "192.0.2.12"], Vec::new());
        for (name, host) in NODES.into_iter().zip(hosts) {
            cmd!("ip", "address", "add", format!("{host}/32"), "dev", "lo")?;
            let node = member(sandbox, name)?.flags(["--mode=node", &format!("--peer-listen={host}:9810")]);
            nodes.push(node.env("STOWAGE_CONTROLLER_KEY_FILE", key_file(sandbox)).start()?);
        }
        let owner = json!({ "apiVersion": "v1", "kind": "Service", "name": "nodes", "uid": "1234" });
        api.apply(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": { "name": "nodes", "labels": { "kubernetes.io/service-name": "nodes" }, "ownerReferences": [owner] },
            "ports": [{ "port": 9810 }],
            "endpoints": [{ "addresses": [hosts[0]], "nodeName": "node-a" }, { "addresses": [hosts[1]], "nodeName": "node-c" }],
        }))?;
        api.kubectl(&["create", "configmap", "nodes-controller-key", "--from-literal=key=stale"])?;

        let flags = ["--kubernetes", "--namespace=default", "--peer-service=nodes"];
        let controller = bare_controller(sandbox)?.flags(flags).env("KUBECONFIG", charts_permissions(&api)?);
        let controller = with_secret(sandbox, controller, OWN_SECRET)?.start()?;

        let key = logged_key(&controller)?;
        wait_until("the key is published", || Ok(api.get(map).is_ok_and(|it| it["data"]["key"] == key)))?;
        assert_eq!(api.get(map)?["metadata"]["ownerReferences"], json!([owner]));
        replace(&key_file(sandbox), &key)?;
        controller.create_with(on("node-a", "data"))?;
        let refusal = controller.create_with(on("node-b", "astray")).expect_err("it was made");
        assert!(refusal.message().contains("it answers as node-b, but its pod is on node-c"), "{refusal}");
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}
