//! The metrics of requests to the stand-ins for Hetzner and LINSTOR.

use std::collections::BTreeSet;

use serde_json::json;

use super::scrape::{Port, watched};
use crate::harness::*;
use crate::hcloud::cloud::{FIRST, GET, in_cloud};
use crate::linstor::cluster::in_cluster;

const REQUESTS: &str = "stowage_backend_requests_total";

#[test]
fn hetzner_s_answers_are_counted_by_outcome_beside_its_rate_limit() -> Result<()> {
    in_cloud(|cloud| {
        let upstream = Port(cloud.sandbox.free_address());
        let settings = cloud.settings(FIRST)?.env("ENABLE_METRICS", "true");
        let (driver, port) = watched(cloud.sandbox, settings.env("METRICS_ENDPOINT", upstream.0.to_string()))?;
        cloud.set(json!({ "rate_limit": 5000, "remaining": 1000, "refill_per_second": 0 }))?;
        let missing = Volume::with_id("999", Kind::Ext4);
        for fault in [json!({ "status": 503 }), json!({ "status": 429 })] {
            cloud.inject(GET, fault)?;
        }
        driver.get(&missing).assert_fails(Code::NotFound, "999");
        cloud.inject(GET, json!({ "status": 401, "code": "unauthorized" }))?;
        driver.get(&missing).expect_err("the token is refused");
        driver.get(&missing).assert_fails(Code::NotFound, "999");

        let scrape = port.scrape()?;

        let outcomes = ["no_answer", "rate_limited", "refused", "unauthorized"];
        let counts = outcomes.map(|outcome| scrape.value(REQUESTS, &[("method", "get"), ("outcome", outcome)]));
        assert_eq!(counts, [1, 1, 2, 1].map(Some));
        let all = Some(cloud.requests()?.len().try_into()?);
        assert_eq!(scrape.value(REQUESTS, &[]), all);
        assert_eq!(scrape.value("stowage_backend_request_duration_seconds_count", &[]), all);
        assert_eq!(scrape.value("stowage_hcloud_rate_limit", &[]), Some(5000));
        assert!(matches!(scrape.value("stowage_hcloud_rate_limit_remaining", &[]), Some(990..1000)), "{}", scrape.text);

        let released = ["hcloud_api_requests_total{api_endpoint,code,method}", "stowage_hcloud_rate_limit_remaining{}"];
        assert_eq!(upstream.scrape()?.shapes().collect::<BTreeSet<_>>(), released.map(String::from).into());
        Ok(())
    })
}

#[test]
fn linstor_s_answers_are_counted_by_outcome() -> Result<()> {
    in_cluster(|cluster| {
        let (driver, port) = watched(cluster.sandbox, cluster.settings("n1"))?;
        let volume = driver.create_with(crate::linstor::cluster::wish("data", Kind::Ext4))?;
        for status in [502, 401] {
            cluster.inject("GET /v1/resource-definitions", json!({ "status": status }))?;
            driver.get(&volume).expect_err("the fault is not in force");
        }

        let scrape = port.scrape()?;

        let count = |method, outcome| scrape.value(REQUESTS, &[("method", method), ("outcome", outcome)]);
        assert_eq!([count("get", "no_answer"), count("get", "unauthorized")], [Some(1); 2]);
        assert!(count("get", "refused").is_some(), "the resource group was looked for: {}", scrape.text);
        let changes = ["post", "put", "delete"].into_iter().filter_map(|method| count(method, "ok"));
        assert_eq!(changes.sum::<i64>(), i64::try_from(cluster.changes()?.len())?);
        Ok(())
    })
}
