//! Two classes on two disks, of which one node lacks the second.

use super::harness::*;

const FAST: &str = "/var/lib/fast";
const WITH_DISK: [&str; 2] = ["stock", "k0s"];
const WITHOUT: &str = "microk8s";

fn has_image(node: &str, pool: &str) -> Result<bool> {
    Ok(!LAB.shell(node, &format!("find {pool} -name image"))?.is_empty())
}

#[test]
fn two_classes_use_two_disks_and_the_node_that_lacks_one_gets_none_of_its_claims() -> Result<()> {
    alone(|scene| {
        let add_disk = format!(
            "mkdir -p {FAST}; mountpoint -q {FAST} || {{ mkfs.ext4 -qF {FAST}.disk 2G; mount -o loop {FAST}.disk {FAST}; }}"
        );
        WITH_DISK.iter().try_for_each(|node| LAB.shell(node, &add_disk).map(drop))?;
        let classes = json!({"fast": {"parameters": {"pool": "fast"}}});
        release::install(json!({"local": {"extraPools": {"fast": FAST}, "storageClasses": classes}}))?;

        // It would be the scheduler's first choice.
        let wish =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [WITHOUT]}]});
        let wishes = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": wish}]});
        for name in ["fast", "stowage-local"] {
            scene.claim(Claim::new(name, name).sized("64Mi"))?;
            scene.start(Pod::new(name, name).with("affinity", json!({"nodeAffinity": wishes})))?;
        }

        let (node, note) = (scene.field("pod/fast", ".spec.nodeName")?, scene.write_note("fast")?);
        ensure!(WITH_DISK.contains(&node.as_str()), "the pod is on {node}");
        assert_eq!(scene.field("pod/stowage-local", ".spec.nodeName")?, WITHOUT);
        assert!(has_image(&node, FAST)? && !scene.volume("fast")?.holds(&node, &note)?);
        assert_eq!(LAB.shell(WITHOUT, &format!("ls -A {FAST}"))?, "");

        let id = scene.volume("fast")?.name;
        let stowage = "exec --namespace stowage deployment/stowage-controller --container local -- stowage";
        eventually(|| kubectl(&format!("{stowage} node evacuate {node} --cancel")))?;
        scene.kubectl("delete pod/fast")?;
        kubectl(&format!("{stowage} volume move {id} --pool default"))?;

        scene.start(Pod::new("fast", "fast"))?;
        scene.expect_note("fast", &note)?;
        await_text("", || LAB.shell(&node, &format!("find {FAST} -name image")))
    })
}
