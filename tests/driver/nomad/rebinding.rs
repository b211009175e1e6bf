//! What a plugin says when its job is not set up to change registrations. The cluster suite has the rest.

use super::plugin::{Backend, Job, with_plugin};
use crate::harness::*;

fn expect_adopt_refused(job: Job, fix: &str) -> Result<()> {
    with_plugin(Backend::Local, job, |plugin| {
        let refusal = cmd!(STOWAGE, "adopt", "--endpoint", plugin.driver.socket()).err().context("it succeeded")?;
        assert!(refusal.to_string().contains(fix), "{refusal}");
        Ok(())
    })
}

#[test]
fn without_an_identity_the_refusal_names_the_job_file() -> Result<()> {
    expect_adopt_refused(Job::WithoutIdentity, "has no identity; run its job from deploy/nomad")
}

#[test]
fn without_a_policy_the_refusal_gives_the_command_that_attaches_it() -> Result<()> {
    expect_adopt_refused(Job::WithoutPolicy, "-rebind deploy/nomad/rebind.policy.hcl")
}
