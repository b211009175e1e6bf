//! Plugin jobs and clients that are set up wrongly, and what the operator is told.

use std::fs;

use super::harness::*;

const POOL_MOUNT: &str = r#"["${var.pool}:/pool:rslave"]"#;

/// The `local` job under another name, on the client `one` alone, with its own pool and port.
struct Variant {
    name: String,
    specification: String,
}

impl Variant {
    fn new(edits: &[(&str, &str)]) -> Result<Self> {
        let name = unique("stowage-variant");
        let only_on_one = "constraint {\nattribute = node.unique.name\nvalue = \"one\"\n}";
        let renames = [
            ("stowage-local", name.as_str()),
            ("local.stowage.csi", &name),
            ("static = var.peer_port", ""),
            ("node_pool = var.node_pool", only_on_one),
        ];
        let mut specification = fs::read_to_string("deploy/nomad/local.nomad.hcl")?;
        for (old, new) in renames.iter().chain(edits) {
            ensure!(specification.contains(old), "the job no longer has {old:?}");
            specification = specification.replace(old, new);
        }
        plugins::ensure_secret(&name)?;
        Ok(Self { name, specification })
    }

    /// Runs the job until its log has all of `words`.
    fn expect_log(&self, words: &[&str]) -> Result<()> {
        let Self { name, specification } = self;
        feed(&format!("nomad job run -detach -var image={} -var pool=/var/{name} -", plugins::IMAGE), specification)?;
        let log = || shell(&format!("nomad alloc logs -stderr -job {name}"));
        let outcome = words.iter().try_for_each(|word| await_text(word, log));
        shell(&format!("nomad job stop -purge -detach {name}"))?;
        outcome
    }
}

#[test]
fn a_pool_that_would_die_with_the_container_is_refused_with_the_fix() -> Result<()> {
    alongside(|_| {
        for (edit, place) in [
            ((POOL_MOUNT, "[]"), "the container's own filesystem"),
            ((POOL_MOUNT, r#"["data:/pool"]"#), "deletes with the allocation"),
            (("--pool=/pool", "--pool=/alloc/data"), "deletes with the allocation"),
            (("--pool=/pool", "--pool=/local/pool"), "deletes with the allocation"),
            (("--pool=/pool", "--pool=/secrets/pool"), "in memory"),
        ] {
            Variant::new(&[edit])?.expect_log(&[place, "volumes = ["])?;
        }
        Ok(())
    })
}

#[test]
fn a_task_that_is_not_privileged_is_told_both_settings() -> Result<()> {
    alongside(|_| {
        let job = Variant::new(&[("privileged   = true", "")])?;
        job.expect_log(&["privileged = true in the task's config", "allow_privileged = true"])
    })
}

#[test]
fn a_new_allocation_makes_no_pool_where_a_disk_is_missing() -> Result<()> {
    alongside(|_| {
        let job = Variant::new(&[])?;
        let pool = format!("/var/{}", job.name);
        LAB.shell("one", &format!("mkdir {pool} {pool}-disk; mount --bind {pool}-disk {pool}"))?;
        job.expect_log(&["serving"])?;
        eventually(|| LAB.shell("one", &format!("test -e {pool}/pool.json; umount {pool}")))?;

        job.expect_log(&["its disk is probably not mounted"])?;

        ensure!(LAB.shell("one", &format!("ls {pool}"))?.is_empty(), "the bare folder was written to");
        Ok(())
    })
}

#[test]
fn a_client_without_allow_privileged_is_told_the_fix_and_the_fix_works() -> Result<()> {
    alone(|_| {
        with_new_client(&["volumes { enabled = true }"], |client| {
            await_text("error calling sprig_fail: set allow_privileged = true", || {
                let mut allocations = plugins::allocations("stowage-local")?.into_iter();
                let failed = allocations.find(|one| one.client == client && one.has_failed());
                shell(&format!("nomad alloc status {}", failed.context("nothing has failed there")?.id))
            })?;

            LAB.call(&["restart", client])?;
            // A client that is back before it was missed brings no evaluation of its own.
            shell("nomad job eval -detach stowage-local && nomad job eval -detach stowage-shared")?;

            plugins::await_healthy(CLIENTS.len() + 1)
        })
    })
}
