//! A real SQLite database that is written to all the time, through everything that an operator does to a cluster.

use super::harness::*;

const NODE: &str = "microk8s";
const POD: &str = "db-0";
const CLAIM: &str = "data-db-0";
const SQLITE: &str = "sqlite3 -bail -cmd '.timeout 60000' /data/db";

struct Database<'a> {
    scene: &'a Scene,
    survived: Vec<String>,
}

impl<'a> Database<'a> {
    /// The container ends at the first write that fails.
    fn start(scene: &'a Scene) -> Result<Self> {
        let tick = "create table if not exists ticks(noise); insert into ticks values(randomblob(4096))";
        let writer = json!(["sh", "-ec", format!("while :; do {SQLITE} '{tick}'; sleep 0.2; done")]);
        let pod = Pod::new(POD, CLAIM).on(NODE).with("volumes", json!([])).with_container("command", writer);
        scene.apply(&json!({
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": "db"},
            "spec": {
                "selector": {"matchLabels": {"app": "db"}},
                "template": {"metadata": {"labels": {"app": "db"}}, "spec": pod.0["spec"]},
                "volumeClaimTemplates": [Claim::new("data", "xfs").0],
            },
        }))?;
        scene.await_pod(POD)?;
        let mut database = Self { scene, survived: Vec::new() };
        database.query("create table events(name)")?;
        database.expect_intact_after("the start")?;
        Ok(database)
    }

    fn query(&self, sql: &str) -> Result<String> {
        eventually(|| self.scene.shell(POD, "true"))?;
        self.scene.shell(POD, &format!("{SQLITE} \"{sql}\""))
    }

    fn expect_intact_after(&mut self, event: &str) -> Result<()> {
        assert_eq!(self.query("pragma integrity_check")?, "ok", "after {event}");
        assert_eq!(self.query("select name from events order by rowid")?, self.survived.join("\n"), "after {event}");
        let restarts = self.scene.field(&format!("pod/{POD}"), ".status.containerStatuses[0].restartCount")?;
        assert_eq!(restarts, "0", "a write failed during {event}");
        self.query(&format!("insert into events values('{event}')"))?;
        self.survived.push(event.to_owned());
        Ok(())
    }

    fn replace_pod(&self) -> Result<()> {
        self.scene.kubectl(&format!("delete pod {POD}"))?;
        self.scene.await_pod(POD)
    }
}

fn with_database(scenario: impl FnOnce(&Scene, &mut Database) -> Result<()>) -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        scenario(scene, &mut Database::start(scene)?)
    })
}

#[test]
fn outlives_its_pod_and_an_expansion() -> Result<()> {
    with_database(|scene, database| {
        database.replace_pod()?;
        database.expect_intact_after("the deletion of its pod")?;

        let before = scene.data_mebibytes(POD)?;
        scene.expand(CLAIM, "640Mi")?;
        assert_eq!(scene.data_mebibytes(POD)?, before + 320);
        database.expect_intact_after("an expansion")
    })
}

#[test]
fn outlives_ten_restarts_of_the_plugin_which_add_no_mount() -> Result<()> {
    with_database(|_, database| {
        let before = LAB.mounts(NODE)?.len();

        (0..10).try_for_each(|_| release::restart_plugin_on(NODE))?;

        // The kubelet takes a moment to clear up after the last pod.
        eventually(|| {
            let mounts = LAB.mounts(NODE)?;
            ensure!(mounts.len() == before, "there were {before} mounts, and now {}: {mounts:#?}", mounts.len());
            Ok(())
        })?;
        database.expect_intact_after("ten restarts of the plugin")?;
        database.replace_pod()?;
        database.expect_intact_after("a new mount by the last of them")
    })
}

#[test]
fn outlives_a_restart_of_the_kubelet() -> Result<()> {
    with_database(|_, database| {
        LAB.call(&["kubelet", "restart", NODE])?;

        database.expect_intact_after("a restart of the kubelet")?;
        database.replace_pod()?;
        database.expect_intact_after("a new mount for the new kubelet")
    })
}

#[test]
fn outlives_a_helm_upgrade_which_keeps_the_peer_secret() -> Result<()> {
    with_database(|_, database| {
        let secret = || kubectl("get secret stowage-peer-token -n stowage --output jsonpath={.data.token}");
        let plugin = || Result::<_>::Ok(release::plugin_on(NODE)?["metadata"]["uid"].take());
        let (old_secret, old_plugin) = (secret()?, plugin()?);
        let mut values = release::usual_values();
        values["logLevel"] = json!("debug");

        release::install(values)?;

        assert_ne!(plugin()?, old_plugin);
        assert!(secret()? == old_secret, "the upgrade changed the peer secret");
        database.expect_intact_after("an upgrade")?;
        database.replace_pod()?;
        database.expect_intact_after("a new mount by the upgraded plugin")
    })
}
