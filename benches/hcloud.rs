//! Counts the requests that the Hetzner stand-in gets. As root: `cargo bench --bench hcloud --profile dev`.

#[allow(dead_code)]
#[path = "../tests/driver/hcloud/cloud.rs"]
mod cloud;
#[path = "../tests/driver/harness/mod.rs"]
mod harness;

use std::time::Instant;

use cloud::*;
use harness::*;
use serde_json::json;

/// How long each of Hetzner's actions takes.
const ACTION_SECONDS: [f64; 2] = [0.5, 5.0];

fn measure(cloud: &Cloud, what: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    cloud.forget_requests()?;
    let start = Instant::now();
    work()?;
    println!("  {what}: {} requests in {:.0?}", cloud.requests()?.len(), start.elapsed());
    cloud.counts()?.iter().for_each(|(route, count)| println!("    {count:3} {route}"));
    Ok(())
}

fn whole_life(driver: &Driver) -> Result<()> {
    let volume = driver.provision("life")?;
    write_payload(&driver.bring_up(&volume)?, "data")?;
    driver.expand(&volume, 20 * GIB)?;
    driver.take_down(&volume)?;
    Ok(driver.delete(&volume)?)
}

fn main() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volumes = (0..6).map(|number| driver.provision(&format!("data-{number}"))).collect::<Reply<Vec<_>>>()?;
        let own_servers: Vec<u64> = (51..57).collect();
        for id in &own_servers {
            cloud.control(reqwest::Method::POST, "servers", json!({"id": id}))?;
        }

        for seconds in ACTION_SECONDS {
            println!("actions of {seconds} s");
            cloud.set(json!({"action_seconds": seconds}))?;
            measure(cloud, "create, attach, mount, expand, unmount, detach, delete", || whole_life(&driver))?;
            for (what, servers) in [("to one server", &vec![FIRST; 6]), ("to six servers", &own_servers)] {
                let pairs = || volumes.iter().zip(servers.iter().copied());
                cloud.set(json!({"action_seconds": seconds}))?;
                measure(cloud, &format!("six attaches at once, {what}"), || {
                    let calls: Vec<_> = pairs().map(|(volume, to)| driver.spawn(attach_request(volume, to))).collect();
                    Ok(calls.into_iter().try_for_each(|call| call.wait().map(drop))?)
                })?;
                cloud.set(json!({"action_seconds": 0}))?;
                pairs().try_for_each(|(volume, from)| driver.detach(volume, from))?;
            }
        }
        Ok(())
    })
}
