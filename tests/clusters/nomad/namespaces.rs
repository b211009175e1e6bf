//! One name, or one external id, in two namespaces: with the plugins' policy, without it, and with no identity.

use std::fs;

use super::harness::*;

fn expect_refusal<T>(outcome: Result<T>, words: &str) -> Result<()> {
    let refusal = outcome.err().with_context(|| format!("it succeeded, and did not say {words:?}"))?;
    ensure!(format!("{refusal:#}").contains(words), "{refusal:#}");
    Ok(())
}

/// Has a second namespace ask for `volume`, which a task has used, by its name and then by its external id. `then` runs
/// while both have it registered.
pub fn expect_kept_from_others(volume: &Volume, then: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    Scene::play(|other| {
        expect_refusal(volume.copied_to(other).create(), "choose another name")?;

        let external_id = format!(r#"external_id = "{}""#, volume.external_id()?);
        let twin = volume.copied_to(other).with(&external_id).submit("register")?;
        let job = Job::using(&twin);
        let outcome = job.submit().and_then(|()| await_text("belongs to another namespace", || job.events()));
        job.stop()?;
        let outcome = outcome.and_then(|()| then(other));
        eventually(|| other.shell(&format!("nomad volume deregister {}", twin.id)))?;
        outcome
    })
}

fn data_stays_in_its_namespace(volume: Volume, refusal_to_delete: &str) -> Result<()> {
    let volume = volume.create()?;
    let writer = Job::using(&volume).start()?;
    writer.append("before", &["before"])?;

    expect_kept_from_others(&volume, |other| {
        expect_refusal(other.shell(&format!("nomad volume delete {}", volume.id)), refusal_to_delete)
    })?;

    writer.append("after", &["before", "after"])
}

#[test]
fn with_the_policy_no_other_namespace_gets_or_deletes_a_volume() -> Result<()> {
    alongside(|scene| {
        let refusal = "registered more than once";
        data_stays_in_its_namespace(scene.volume("local").with(&on_client("two")), refusal)?;
        data_stays_in_its_namespace(scene.volume("shared").shared("multi-node-multi-writer"), refusal)
    })
}

#[test]
fn with_the_policy_a_volume_moves_to_another_namespace() -> Result<()> {
    alongside(|scene| {
        let volume = scene.volume("data").with(&on_client("one")).create()?;
        let (job, external_id) = (Job::using(&volume), format!(r#"external_id = "{}""#, volume.external_id()?));
        job.start()?.append("old", &["old"])?;
        job.stop()?;
        eventually(|| scene.shell("nomad volume deregister data"))?;

        Scene::play(|other| {
            let moved = volume.copied_to(other).with(&external_id).submit("register")?;
            Job::using(&moved).start()?.append("new", &["old", "new"])
        })
    })
}

#[test]
fn without_the_policy_or_an_identity_no_other_namespace_gets_or_deletes_a_volume() -> Result<()> {
    alone(|scene| {
        plugins::doubt();
        shell("nomad acl policy delete stowage-shared")?;
        let job = fs::read_to_string("deploy/nomad/local.nomad.hcl")?;
        let bare = job.replace("identity {\n        file = true\n      }", "");
        ensure!(bare != job, "the job has no identity to take out");
        feed(&format!("timeout 5m nomad job run -var image={} -", plugins::IMAGE), &bare)?;
        plugins::await_healthy(CLIENTS.len())?;

        let refusal = "two namespaces have asked";
        data_stays_in_its_namespace(scene.volume("local").with(&on_client("two")), refusal)?;
        data_stays_in_its_namespace(scene.volume("shared").shared("multi-node-multi-writer"), refusal)?;

        plugins::install()
    })
}
