//! Finds out beforehand what the plugin may do. Nomad has no call for that, but it checks the right before the request,
//! so each probe is a request that cannot succeed.

use serde_json::json;

use super::Session;
use super::notes::FOLDER;
use crate::nomad::api::{Call, Result};

impl Session<'_> {
    /// What every move needs, whatever the namespace of its volumes.
    pub(super) async fn check_may_move(&self) -> Result<()> {
        let (path, own) = ([&FOLDER[..], &["probe"]].concat(), &self.task.namespace);
        let (doing, no_such_index) = ("keep notes on moves in variables", i64::MAX.to_string());
        let write = Call::put(doing, &path, json!({"Items": {"note": "{}"}})).with("cas", &no_such_index);
        for call in [Call::get(doing, &path), write, Call::delete(doing, &path).with("cas", &no_such_index)] {
            self.api.probe(call.within(own)).await?;
        }
        let no_client = ["node", "00000000-0000-0000-0000-000000000000", "eligibility"];
        self.api.probe(Call::put("make a client ineligible", &no_client, json!({}))).await
    }

    pub(super) async fn check_may_register(&self, namespace: &str) -> Result<()> {
        let no_id = json!({"Volumes": [{"Namespace": namespace}]});
        let register = Call::put(format!("register volumes in namespace {namespace}"), &["volume", "csi", "-"], no_id);
        // No job has a space in its id.
        let no_job = ["job", "no job", "evaluate"];
        let evaluate =
            Call::put(format!("evaluate jobs in namespace {namespace}"), &no_job, json!({"JobID": "no job"}));
        let read = Call::get(format!("read jobs in namespace {namespace}"), &no_job[..2]);
        let list = Call::get(format!("list jobs in namespace {namespace}"), &["jobs"]).with("prefix", "no job");
        for call in [register, evaluate, read, list] {
            self.api.probe(call.within(namespace)).await?;
        }
        Ok(())
    }

    /// Signalling takes the same right as stopping, and no task has a slash in its name.
    pub(super) async fn check_may_stop(&self, namespace: &str, allocation: &str) -> Result<()> {
        let (path, no_task) =
            (["client", "allocation", allocation, "signal"], json!({"Task": "/", "Signal": "SIGCONT"}));
        let call = Call::put(format!("stop allocations in namespace {namespace}"), &path, no_task);
        self.api.probe(call.within(namespace)).await
    }
}
