//! Copies of a claim: through the standard snapshot resources, and as a clone.

use super::harness::*;

const CLASSES: [(&str, &str); 4] = [
    ("stowage-local", "stowage-local"),
    ("directory", "stowage-local"),
    ("xfs", "stowage-local"),
    ("stowage-shared", "stowage-shared"),
];

/// The snapshot parts come after stowage, as they often do. An upgrade then adds the snapshot classes.
pub fn install_with_snapshots(values: Value) -> Result<()> {
    release::install(values.clone())?;
    LAB.call(&["snapshots"])?;
    release::submit(&values)
}

/// Returns the data source that restores it.
pub fn take_snapshot(scene: &Scene, name: &str, class: &str, claim: &str) -> Result<Value> {
    scene.apply(&json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "metadata": {"name": name},
        "spec": {"volumeSnapshotClassName": class, "source": {"persistentVolumeClaimName": claim}},
    }))?;
    scene.kubectl(&format!("wait volumesnapshot/{name} --for jsonpath={{.status.readyToUse}}=true --timeout 3m"))?;
    Ok(json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name}))
}

/// Checks that the pools on `k0s` hold `count` snapshots, and none once the scene's are deleted.
fn delete_snapshots(scene: &Scene, pools: &[&str], count: usize) -> Result<()> {
    let in_pools = || LAB.shell("k0s", &format!("find {} -name 'snap-*' -type d", pools.join(" ")));
    assert_eq!(in_pools()?.lines().count(), count);
    scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
    eventually(|| {
        let left = in_pools()? + &kubectl("get volumesnapshotcontents --output name")?;
        ensure!(left.is_empty(), "left over: {left}");
        Ok(())
    })
}

/// The copy must hold what the source held then, and the source, mounted beside it, what it was given since.
fn expect_copy(scene: &Scene, class: &str, source: Value, copied: &str, current: &str) -> Result<()> {
    let copy = format!("{class}-copy");
    scene.claim(Claim::new(&copy, class).with("dataSource", source))?;
    scene.start(Pod::new(&copy, &copy).on("k0s"))?;
    scene.expect_note(&copy, copied)?;
    scene.write_note(&copy)?;
    scene.expect_note(class, current)
}

#[test]
fn a_snapshot_restores_what_its_claim_held() -> Result<()> {
    alone(|scene| {
        install_with_snapshots(release::usual_values())?;

        for (class, snapshot_class) in CLASSES {
            scene.start_with_claim(class, class, "k0s")?;
            let old = scene.write_note(class)?;
            let snapshot = take_snapshot(scene, class, snapshot_class, class)?;
            let new = scene.write_note(class)?;

            expect_copy(scene, class, snapshot, &old, &new)?;
        }

        delete_snapshots(scene, &[release::LOCAL_POOL, release::SHARED_POOL], CLASSES.len())
    })
}

/// Each transaction gives all 64 rows the next turn, so a torn copy has rows of two turns, or is corrupt.
const BUSY_DATABASE: &str = "
    sqlite3 -bail /data/db 'pragma journal_mode = wal;
        create table pages as select 0 as turn, randomblob(4000) as noise from generate_series(1, 64)'
    touch /tmp/started
    yes 'update pages set turn = turn + 1, noise = randomblob(4000);' | sqlite3 -bail /data/db";
const ONE_TURN: &str = "pragma integrity_check; select count(*), turn from pages group by turn";
/// It starts over at 64 MiB, so that a volume with no limit would not fill the lab's disk.
const FLOOD: &str = "while :; do dd if=/dev/zero of=/data/flood bs=1M count=64 conv=notrunc || sleep 0.2; done";

#[test]
fn by_default_a_busy_database_gets_twelve_whole_snapshots_while_its_neighbour_runs_out_of_space() -> Result<()> {
    alone(|scene| {
        install_with_snapshots(json!({}))?;
        let claim = |name: &str| Claim::new(name, "stowage-local").sized("32Mi");
        let pod = |name| Pod::new(name, name).on("k0s").without_root();
        scene.claim(claim("neighbour").sized("10Mi"))?;
        scene.start(pod("neighbour").running(FLOOD))?;
        scene.claim(claim("db"))?;
        scene.start(pod("db").running(BUSY_DATABASE))?;
        eventually(|| scene.shell("db", "test -e /tmp/started"))?;

        let copies: Vec<_> = (1..=12).map(|number| format!("copy-{number}")).collect();
        for copy in &copies {
            scene.claim(claim(copy).with("dataSource", take_snapshot(scene, copy, "stowage-local", "db")?))?;
        }

        let volumes = copies.iter().map(|copy| json!({"name": copy, "persistentVolumeClaim": {"claimName": copy}}));
        let mounts = copies.iter().map(|copy| json!({"name": copy, "mountPath": format!("/{copy}")}));
        scene
            .start(pod("reader").with("volumes", volumes.collect()).with_container("volumeMounts", mounts.collect()))?;
        let mut last_turn = 0;
        for copy in &copies {
            let found = scene.shell("reader", &format!("sqlite3 -bail /{copy}/db '{ONE_TURN}'"))?;
            let turn = found.strip_prefix("ok\n64|").and_then(|turn| turn.parse::<u64>().ok());
            let turn = turn.with_context(|| format!("{copy} is torn: {found}"))?;
            ensure!(turn > last_turn, "nothing was written between turn {last_turn} and {copy}");
            last_turn = turn;
        }
        scene.shell("db", "pidof sqlite3").context("a write to the database failed")?;
        await_text("No space left on device", || scene.kubectl("logs neighbour --tail 10"))?;
        let flood: u64 = scene.shell("neighbour", "stat -c %s /data/flood")?.parse()?;
        ensure!((4 << 20..10 << 20).contains(&flood), "a claim of 10Mi took {flood} bytes");

        delete_snapshots(scene, &[release::LOCAL_POOL], copies.len())
    })
}

#[test]
fn a_clone_starts_as_its_source_and_goes_its_own_way() -> Result<()> {
    alongside(|scene| {
        CLASSES.into_iter().try_for_each(|(class, _)| {
            scene.start_with_claim(class, class, "k0s")?;
            let note = scene.write_note(class)?;

            expect_copy(scene, class, json!({"kind": "PersistentVolumeClaim", "name": class}), &note, &note)
        })
    })
}

#[test]
fn a_pod_that_names_no_node_follows_its_clone_to_the_source_s() -> Result<()> {
    alongside(|scene| {
        scene.start_with_claim("source", "stowage-local", "microk8s")?;
        let note = scene.write_note("source")?;

        let source = json!({"kind": "PersistentVolumeClaim", "name": "source"});
        scene.claim(Claim::new("clone", "stowage-local").with("dataSource", source))?;
        scene.start(Pod::new("clone", "clone"))?;

        scene.expect_note("clone", &note)
    })
}
