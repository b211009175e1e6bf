//! Attaching and detaching, with other servers, other volumes and unfinished actions in the way.

use reqwest::Method;
use serde_json::json;

use super::cloud::*;
use crate::harness::*;

fn with_volume(body: impl FnOnce(&Cloud, &mut Driver, &Volume) -> Result<()>) -> Result<()> {
    in_cloud(|cloud| {
        let mut driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        body(cloud, &mut driver, &volume)
    })
}

#[test]
fn a_volume_stays_with_the_server_that_has_it() -> Result<()> {
    with_volume(|cloud, driver, volume| {
        let attached = driver.attach(volume, FIRST)?;
        assert_eq!(attached.publish_context["devicePath"], format!("/dev/disk/by-id/scsi-0HC_Volume_{}", volume.id));

        assert_eq!(driver.attach(volume, FIRST)?, attached);
        driver.attach(volume, SECOND).assert_fails(Code::FailedPrecondition, "server 41");
        driver.detach(volume, SECOND)?;

        assert_eq!((cloud.holder(volume)?, cloud.count(ATTACH)?, cloud.count(DETACH)?), (Some(FIRST), 1, 0));
        Ok(())
    })
}

#[test]
fn an_attach_that_cannot_work_says_why() -> Result<()> {
    with_volume(|cloud, driver, volume| {
        driver.attach(volume, 99).assert_fails(Code::NotFound, "server 99");
        driver.attach(&Volume::with_id("7", Kind::Ext4), FIRST).assert_fails(Code::NotFound, "volume 7");
        driver.attach(volume, FAR).assert_fails(Code::FailedPrecondition, "run the workload in fsn1");

        for number in 0..16 {
            driver.attach(&driver.provision(&format!("other-{number}"))?, SECOND)?;
        }
        driver.attach(volume, SECOND).assert_fails(Code::ResourceExhausted, "16 volumes");

        cloud.inject(ATTACH, json!({"action_error": "action_failed", "action_seconds": 0.1}))?;
        driver.attach(volume, FIRST).assert_fails(Code::Internal, "attach_volume failed");
        driver.attach(volume, FIRST)?;
        Ok(())
    })
}

#[test]
fn the_volume_of_a_destroyed_node_moves_on_with_no_node_call() -> Result<()> {
    with_volume(|cloud, doomed, volume| {
        write_payload(&doomed.bring_up(volume)?, "survives")?;
        doomed.kill()?;
        cloud.destroy(FIRST)?;
        let survivor = cloud.driver(SECOND)?;

        survivor.detach(volume, FIRST)?;

        expect_payload(&survivor.bring_up(volume)?, "survives")
    })
}

#[test]
fn the_volume_of_a_dead_node_whose_server_still_exists_is_taken_from_it() -> Result<()> {
    with_volume(|cloud, dead, volume| {
        let old_target = dead.bring_up(volume)?;
        write_payload(&old_target, "survives")?;
        dead.kill()?;
        let survivor = cloud.driver(SECOND)?;

        survivor.detach(volume, FIRST)?;

        assert!(write_payload(&old_target, "too late").is_err());
        expect_payload(&survivor.bring_up(volume)?, "survives")
    })
}

/// Leaves an action running that the restarted driver knows nothing of, and ends it once the driver waits for it.
fn overtake<A: Rpc, B: Rpc>(cloud: &Cloud, driver: &mut Driver, route: &str, first: A, second: B) -> Result<()> {
    cloud.inject(route, json!({"action_seconds": 600}))?;
    let _cut_short = driver.spawn(first);
    cloud.wait_for(route, 1)?;
    driver.restart()?;
    cloud.forget_requests()?;

    let call = driver.spawn(second);
    wait_until("the driver waits or answers", || Ok(call.is_finished() || cloud.count(POLL)? > 0))?;
    cloud.finish_actions()?;
    call.wait()?;
    wait_until("no server is locked", || {
        Ok(cloud.control(Method::GET, "state", json!({}))?["servers"][0]["locked"] == false)
    })
}

#[test]
fn an_unfinished_detach_does_not_undo_a_later_attach() -> Result<()> {
    with_volume(|cloud, driver, volume| {
        driver.attach(volume, FIRST)?;
        overtake(cloud, driver, DETACH, detach_request(volume, FIRST), attach_request(volume, FIRST))?;
        assert_eq!(cloud.holder(volume)?, Some(FIRST));
        Ok(())
    })
}

#[test]
fn an_unfinished_attach_does_not_undo_a_later_detach() -> Result<()> {
    with_volume(|cloud, driver, volume| {
        overtake(cloud, driver, ATTACH, attach_request(volume, FIRST), detach_request(volume, FIRST))?;
        assert_eq!(cloud.holder(volume)?, None);
        Ok(())
    })
}

#[test]
fn six_slow_attaches_at_once_all_succeed_and_never_meet_the_servers_lock() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volumes = (0..6).map(|number| driver.provision(&format!("data-{number}"))).collect::<Reply<Vec<_>>>()?;
        cloud.set(json!({"action_seconds": 2}))?;
        cloud.forget_requests()?;

        let calls: Vec<_> = volumes.iter().map(|volume| driver.spawn(attach_request(volume, FIRST))).collect();
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;

        assert!(cloud.volumes()?.iter().all(|volume| volume["server"] == FIRST));
        assert_eq!(cloud.count(ATTACH)?, 6);
        assert!(cloud.requests()?.len() <= 6 * 6, "{:?}", cloud.counts());
        Ok(())
    })
}

#[test]
fn attaches_recover_unaided_from_the_rate_limit() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volumes = (0..6).map(|number| driver.provision(&format!("data-{number}"))).collect::<Reply<Vec<_>>>()?;
        cloud.set(json!({"action_seconds": 0.5, "remaining": 0, "refill_per_second": 0}))?;
        cloud.forget_requests()?;

        let calls: Vec<_> = volumes.iter().map(|volume| driver.spawn(attach_request(volume, FIRST))).collect();
        cloud.wait_for(GET, 1)?;
        cloud.set(json!({"refill_per_second": 1}))?;
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;

        assert!(cloud.volumes()?.iter().all(|volume| volume["server"] == FIRST));
        let refused = cloud.requests()?.iter().filter(|request| request["status"] == 429).count();
        assert!((1..=4).contains(&refused), "{refused} requests were refused");
        Ok(())
    })
}
