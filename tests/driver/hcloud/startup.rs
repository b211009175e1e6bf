//! Every way that the upstream driver is started, and how a process learns which server it is on.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::cloud::*;
use crate::harness::proto::*;
use crate::harness::*;

const UPSTREAM: &str = "csi.hetzner.cloud";
/// Of the capabilities that a container has by default, the one that the test's folders may call for.
const UNPRIVILEGED: &str = "setpriv --inh-caps=-all --bounding-set=-all,+dac_override";

/// Whether the process serves the controller, and the node.
fn roles(driver: &Driver) -> Result<(bool, bool)> {
    assert_eq!(driver.call(GetPluginInfoRequest {})?.name, UPSTREAM);
    Ok((driver.list().is_ok(), driver.call(NodeGetInfoRequest {}).is_ok()))
}

fn install_under_upstream_names(cloud: &Cloud) -> Result<String> {
    let bin = cloud.sandbox.folder("bin")?;
    for suffix in ["", "-controller", "-node"] {
        symlink(STOWAGE, bin.join(format!("hcloud-csi-driver{suffix}")))?;
    }
    Ok(bin.display().to_string())
}

fn scrape(address: &str) -> Result<String> {
    wait_until("metrics are served", || Ok(TcpStream::connect(address).is_ok()))?;
    let (mut connection, mut text) = (TcpStream::connect(address)?, String::new());
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    connection.read_to_string(&mut text)?;
    Ok(text)
}

#[test]
fn each_upstream_command_line_gives_its_roles() -> Result<()> {
    in_cloud(|cloud| {
        let bin = install_under_upstream_names(cloud)?;
        let (both, controller, node) = ((true, true), (true, false), (false, true));
        let styles = [
            ("$0", both),
            ("BIN/hcloud-csi-driver", both),
            ("BIN/hcloud-csi-driver -controller -node", both),
            ("BIN/hcloud-csi-driver -controller", controller),
            ("BIN/hcloud-csi-driver --node=true -controller=false", node),
            ("BIN/hcloud-csi-driver -node=F -controller=t", controller),
            ("BIN/hcloud-csi-driver-controller", controller),
            ("../bin/hcloud-csi-driver-node", node),
            ("$0 -controller", controller),
            ("$0 -node -controller", both),
            ("$0 bin/hcloud-csi-driver-controller", controller),
            ("$0 /bin/hcloud-csi-driver-controller", controller),
            ("$0 bin/hcloud-csi-driver-node", node),
            ("$0 /bin/hcloud-csi-driver-node", node),
            ("$0 /bin/hcloud-csi-driver -controller -node", both),
        ];
        for (number, (command, expected)) in styles.into_iter().enumerate() {
            let words = command.replace("$0", r#""$0""#).replace("BIN", &bin);
            let driver =
                cloud.process(&format!("style-{number}"), FIRST, &words)?.env("HCLOUD_TOKEN", TOKEN).start()?;
            assert_eq!(roles(&driver)?, expected, "{command}");
        }
        Ok(())
    })
}

#[test]
fn a_monolith_with_no_command_serves_a_nomad_volume_and_metrics() -> Result<()> {
    in_cloud(|cloud| {
        let job = cloud.process("job", FIRST, r#""$0""#)?.env("ENABLE_METRICS", "true").env("HCLOUD_TOKEN", TOKEN);
        let driver = job.start()?;

        let volume = driver.create_with(wish("data", Kind::Ext4).mount_flags(&["discard,defaults"]))?;
        let target = driver.bring_up(&volume)?;

        assert!(mounts_at(&target)?[0].has_option("discard"));
        let node = driver.call(NodeGetInfoRequest {})?;
        assert_eq!((node.node_id.as_str(), node.max_volumes_per_node), ("41", 16));
        let created = r#"hcloud_api_requests_total{code="201",method="post",api_endpoint="/volumes"} 1"#;
        assert!(scrape("127.0.0.1:9189")?.contains(created));
        Ok(())
    })
}

#[test]
fn an_unprivileged_controller_and_nodes_without_a_token_move_data_between_servers() -> Result<()> {
    in_cloud(|cloud| {
        let command = format!(r#"{UNPRIVILEGED} "$0" bin/hcloud-csi-driver-controller"#);
        let controller = cloud.process("controller", FIRST, &command)?.env("HCLOUD_TOKEN", TOKEN).start()?;
        let node = |server| cloud.process(&format!("node-{server}"), server, r#""$0" bin/hcloud-csi-driver-node"#);
        let (first, second) = (node(FIRST)?.start()?, node(SECOND)?.start()?);
        let volume = controller.provision("data")?;
        let target = first.bring_up_through(&controller, &volume)?;
        write_payload(&target, "moves")?;

        first.unpublish(&volume, &target)?;
        controller.detach(&volume, FIRST)?;

        expect_payload(&second.bring_up_through(&controller, &volume)?, "moves")
    })
}

#[test]
fn the_upstream_sidecars_are_offered_what_they_go_by() -> Result<()> {
    use controller_service_capability::rpc::Type as Controller;
    use node_service_capability::rpc::Type as Node;
    in_cloud(|cloud| {
        let command = r#""$0" /bin/hcloud-csi-driver -controller -node"#;
        let driver = cloud.process("pod", FIRST, command)?.env("HCLOUD_TOKEN", TOKEN).start()?;

        assert_eq!(driver.probe()?.ready, Some(true));
        let offered = driver.call(ControllerGetCapabilitiesRequest {})?.capabilities.into_iter();
        let offered = offered.filter_map(|one| one.r#type);
        let controller: Vec<_> = offered.map(|controller_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect();
        for needed in [Controller::CreateDeleteVolume, Controller::PublishUnpublishVolume, Controller::ExpandVolume] {
            assert!(controller.contains(&needed), "{needed:?}");
        }
        assert!(!controller.contains(&Controller::CreateDeleteSnapshot));
        let offered = driver.call(NodeGetCapabilitiesRequest {})?.capabilities.into_iter().filter_map(|one| one.r#type);
        let node: Vec<_> = offered.map(|node_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect();
        assert!(node.contains(&Node::ExpandVolume) && !node.contains(&Node::StageUnstageVolume), "{node:?}");
        Ok(())
    })
}

#[test]
fn a_token_in_the_shell_does_not_make_a_bare_stowage_serve() -> Result<()> {
    in_cloud(|cloud| {
        let shell = cloud.process("shell", FIRST, r#"env -u CSI_ENDPOINT "$0""#)?.env("HCLOUD_TOKEN", TOKEN);

        let (status, output) = shell.run_to_exit()?;

        assert!(!status.success() && output.contains("Usage:"), "{output}");
        assert_eq!(cloud.requests()?.len(), 0);
        Ok(())
    })
}

#[test]
fn a_bad_variable_stops_the_start_and_is_named() -> Result<()> {
    in_cloud(|cloud| {
        let bad = [
            ("HCLOUD_TOKEN", " \n"),
            ("HCLOUD_SERVER_ID", "web-1"),
            ("HCLOUD_POLLING_INTERVAL_SECONDS", "0"),
            ("HCLOUD_VOLUME_EXTRA_LABELS", "team=two words"),
            ("ENABLE_METRICS", "perhaps"),
        ];
        for (number, (name, value)) in bad.into_iter().enumerate() {
            let job = cloud.process(&format!("job-{number}"), FIRST, r#""$0""#)?.env("HCLOUD_TOKEN", TOKEN);
            let (status, output) = job.env(name, value).run_to_exit()?;
            assert!(!status.success() && output.contains(name), "{name}: {output}");
        }
        Ok(())
    })
}

#[test]
fn a_node_believes_its_metadata_and_starts_while_the_api_is_down() -> Result<()> {
    in_cloud(|cloud| {
        cloud.inject("GET /(servers|volumes).*", json!({"status": 503, "times": -1}))?;
        let inherited = cloud.settings(FAR)?.env("HCLOUD_SERVER_ID", "41").env("KUBE_NODE_NAME", "server-41");

        let node = inherited.start()?.call(NodeGetInfoRequest {})?;

        assert_eq!(node.node_id, "43");
        assert_eq!(node.accessible_topology, Some(topology(&[(LOCATION, "hel1")])));
        Ok(())
    })
}

#[test]
fn without_metadata_a_node_goes_by_its_variables_or_says_which_to_set() -> Result<()> {
    in_cloud(|cloud| {
        cloud.inject("GET /metadata/.*", json!({"status": 503, "times": -1}))?;
        let (status, output) = cloud.settings(FAR)?.run_to_exit()?;
        assert!(!status.success() && output.contains("set HCLOUD_SERVER_ID"), "{output}");

        for (name, value) in [("HCLOUD_SERVER_ID", "43\n"), ("KUBE_NODE_NAME", "server-43")] {
            let node = cloud.settings(FAR)?.env(name, value).start()?.call(NodeGetInfoRequest {})?;
            assert_eq!(node.node_id, "43");
            assert_eq!(node.accessible_topology, Some(topology(&[(LOCATION, "hel1")])));
        }
        Ok(())
    })
}

#[test]
fn a_controllers_default_location_comes_from_the_upstream_variables() -> Result<()> {
    in_cloud(|cloud| {
        let cases = [
            ("HCLOUD_VOLUME_DEFAULT_LOCATION", " NBG1\n", "nbg1"),
            ("HCLOUD_SERVER_ID", "43", "hel1"),
            ("KUBE_NODE_NAME", "server-43", "hel1"),
            ("KUBE_NODE_NAME", "not-a-servers-name", "fsn1"),
        ];
        for (number, (name, value, location)) in cases.into_iter().enumerate() {
            let controller = cloud.settings(FIRST)?.env("STOWAGE_MODE", "controller").env(name, value).start()?;
            let volume = controller.provision(&format!("data-{number}"))?;
            assert_eq!(cloud.record(&volume)?["location"]["name"], location, "{name}");
        }
        Ok(())
    })
}
