//! `stowage status` on LINSTOR.

use serde_json::Value;

use super::cluster::{class, in_cluster};
use crate::commands::status::Status;
use crate::harness::*;

#[test]
fn status_shows_the_satellites_and_the_pools_of_those_that_are_up() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let on_n2 = [("nodeList", "n2"), ("storagePool", "pool_k8s")];
        driver.create_with(class("data", Kind::Block, &on_n2).size(4 * GIB))?;
        assert_eq!(Status::of(&driver)?.ids(), [""; 0]);
        cluster.node("n3", "down")?;

        let status = Status::of(&driver)?;

        let row = |pool: &Value| {
            let [size, granted] = ["size_bytes", "granted_bytes"].map(|key| pool[key].as_i64().unwrap_or(-GIB) / GIB);
            format!("{} {} {size} {granted}", pool["node"], pool["name"]).replace('"', "")
        };
        let pools: Vec<_> = status.items("pools").map(row).collect();
        assert_eq!(pools, ["n1 pool_k8s 10 0", "n2 pool_k8s 10 4"]);
        assert!(status.items("nodes").any(|node| node["name"] == "bare" && node["answers"] == true));
        assert_eq!(status.ids(), ["node.down"]);
        status.expect("node.down", &["satellite n3 as OFFLINE", "linstor node list"]);
        Ok(())
    })
}
