//! The API client under faults: what it retries, what it waits for, and what it reports.

use serde_json::{Value, json};

use super::cloud::*;
use crate::harness::*;

/// The pauses between the requests of one route, by the stand-in's clock. Load only lengthens them.
fn pauses(cloud: &Cloud, route: &str) -> Result<Vec<f64>> {
    let requests = cloud.requests()?.into_iter().filter(|request| request["route"] == route);
    let times: Vec<_> = requests.filter_map(|request| request["seconds"].as_f64()).collect();
    Ok(times.windows(2).map(|pair| pair[1] - pair[0]).collect())
}

/// Takes a volume through its life with `fault` on the first of each change, and returns how often each was sent.
fn life_under(cloud: &Cloud, fault: Value) -> Result<[usize; 5]> {
    let driver = cloud.driver(FIRST)?;
    let changes = [CREATE, ATTACH, RESIZE, DETACH, DELETE];
    changes.iter().try_for_each(|route| cloud.inject(route, fault.clone()))?;

    let volume = driver.provision("data")?;
    assert_eq!((cloud.volumes()?.len(), &cloud.record(&volume)?["status"]), (1, &json!("available")));
    driver.attach(&volume, FIRST)?;
    assert_eq!(cloud.holder(&volume)?, Some(FIRST));
    driver.expand(&volume, 11 * GIB)?;
    assert_eq!(cloud.record(&volume)?["size"], 11);
    driver.detach(&volume, FIRST)?;
    assert_eq!(cloud.holder(&volume)?, None);
    driver.delete(&volume)?;
    assert_eq!(cloud.volumes()?.len(), 0);
    let counts = cloud.counts()?;
    Ok(changes.map(|route| counts[route]))
}

#[test]
fn after_a_lost_reply_the_driver_looks_and_does_not_post_again() -> Result<()> {
    in_cloud(|cloud| {
        assert_eq!(life_under(cloud, json!({"lose_reply": true, "action_seconds": 1.5}))?, [1, 1, 1, 1, 2]);
        Ok(())
    })
}

#[test]
fn a_gateway_error_after_the_work_was_done_is_a_lost_reply() -> Result<()> {
    in_cloud(|cloud| {
        assert_eq!(life_under(cloud, json!({"status": 504, "takes_effect": true}))?, [1, 1, 1, 1, 2]);
        Ok(())
    })
}

#[test]
fn a_change_that_a_server_error_prevented_is_sent_again() -> Result<()> {
    in_cloud(|cloud| {
        assert_eq!(life_under(cloud, json!({"status": 500, "code": "server_error"}))?, [2; 5]);
        Ok(())
    })
}

#[test]
fn a_reply_that_never_comes_is_given_up_and_the_volume_is_found_by_name() -> Result<()> {
    in_cloud(|cloud| {
        cloud.inject(CREATE, json!({"delay": 600}))?;

        let volume = cloud.driver(FIRST)?.provision("data")?;

        assert_eq!(cloud.record(&volume)?["name"], "data");
        assert_eq!((cloud.count(CREATE)?, cloud.count(DELETE)?), (1, 0));
        Ok(())
    })
}

#[test]
fn a_lock_is_waited_out() -> Result<()> {
    in_cloud(|cloud| {
        assert_eq!(life_under(cloud, json!({"status": 423, "code": "locked"}))?, [2; 5]);
        Ok(())
    })
}

#[test]
fn a_lock_that_stays_is_unavailable_after_a_few_tries() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        cloud.inject(ATTACH, json!({"status": 423, "code": "locked", "times": -1}))?;

        driver.attach(&volume, FIRST).assert_fails(Code::Unavailable, "another action is running");

        assert_eq!(cloud.count(ATTACH)?, 5);
        Ok(())
    })
}

#[test]
fn a_refusal_gets_its_csi_code_and_is_not_retried() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let refusals = [
            (422, "invalid_input", Code::InvalidArgument),
            (403, "resource_limit_exceeded", Code::ResourceExhausted),
            (422, "no_space_left_in_location", Code::ResourceExhausted),
            (423, "resource_locked", Code::FailedPrecondition),
            (412, "resource_unavailable", Code::Unavailable),
            (422, "a_code_of_the_future", Code::Internal),
        ];
        for (status, name, code) in refusals {
            cloud.inject(CREATE, json!({"status": status, "code": name}))?;
            driver.provision("data").assert_fails(code, name);
        }
        assert_eq!(cloud.count(CREATE)?, refusals.len());

        let volume = driver.provision("data")?;
        cloud.inject(DELETE, json!({"status": 423, "code": "protected"}))?;
        driver.delete(&volume).assert_fails(Code::FailedPrecondition, "delete protection");
        Ok(())
    })
}

#[test]
fn a_proxys_not_found_is_never_taken_for_a_volume_that_is_gone() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (free, held) = (driver.provision("free")?, driver.provision("held")?);
        driver.attach(&held, FIRST)?;
        cloud.inject(GET, json!({"status": 404, "times": -1}))?;

        let detach = driver.spawn(detach_request(&held, FIRST));

        driver.delete(&free).assert_fails(Code::Unavailable, "404");
        detach.wait().assert_fails(Code::Unavailable, "404");
        cloud.heal()?;
        driver.delete(&free)?;
        Ok(())
    })
}

#[test]
fn running_actions_are_polled_together_and_ever_more_seldom() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        cloud.set(json!({"action_seconds": 600}))?;
        let create = |number| driver.spawn(wish(&format!("data-{number}"), Kind::Ext4).request);
        let calls: Vec<_> = (0..30).map(create).collect();
        cloud.wait_for(CREATE, 30)?;
        cloud.forget_requests()?;

        wait_until("the pause has doubled twice", || Ok(pauses(cloud, POLL)?.iter().any(|&pause| pause >= 3.9)))?;
        cloud.finish_actions()?;
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;

        let ids = |request: &Value| request["query"].as_str().unwrap_or_default().matches("id=").count();
        let batches: Vec<_> = cloud.requests()?.iter().map(ids).collect();
        assert!(batches.windows(2).any(|pair| pair == [25, 5]) && batches.len() <= 12, "{batches:?}");
        Ok(())
    })
}

#[test]
fn a_wait_outlasts_failed_polls() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        cloud.set(json!({"action_seconds": 0.1}))?;
        cloud.inject(POLL, json!({"status": 404, "code": "not_found"}))?;
        cloud.inject(POLL, json!({"status": 502}))?;

        driver.provision("data")?;

        assert_eq!((cloud.count(CREATE)?, cloud.count(DELETE)?), (1, 0));
        Ok(())
    })
}

#[test]
fn a_slow_create_is_not_deleted_when_its_caller_gives_up_or_the_driver_dies() -> Result<()> {
    in_cloud(|cloud| {
        let mut driver = cloud.driver(FIRST)?;
        cloud.inject(CREATE, json!({"action_seconds": 600}))?;
        let call = driver.spawn(wish("data", Kind::Ext4).request);
        cloud.wait_for(POLL, 1)?;
        call.hang_up();
        cloud.wait_for(POLL, 2)?;
        driver.restart()?;

        let retry = driver.spawn(wish("data", Kind::Ext4).request);
        cloud.wait_for(GET, 1)?;
        assert!(!retry.is_finished());
        cloud.finish_actions()?;

        assert_eq!(retry.wait()?.volume.context("no volume")?.volume_id, cloud.volumes()?[0]["id"].to_string());
        assert_eq!((cloud.volumes()?.len(), cloud.count(DELETE)?), (1, 0));
        Ok(())
    })
}

#[test]
fn a_failed_create_is_reported_and_can_be_repeated() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        cloud.inject(CREATE, json!({"action_error": "no_space_left_in_location", "action_seconds": 0.1}))?;

        driver.provision("data").assert_fails(Code::ResourceExhausted, "create_volume failed");

        assert_eq!(cloud.record(&driver.provision("data")?)?["status"], "available");
        assert_eq!(cloud.count(DELETE)?, 0);
        Ok(())
    })
}

#[test]
fn with_few_requests_left_the_driver_slows_down_before_it_is_refused() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        cloud.set(json!({"remaining": 3}))?;
        let volume = driver.provision("data")?;

        (0..6).try_for_each(|_| driver.get(&volume).map(drop))?;

        assert!(cloud.requests()?.iter().all(|request| request["status"] != 429));
        Ok(())
    })
}
