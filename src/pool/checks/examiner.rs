//! Has each pool of a running driver checked, and the key that they share.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{MOUNTED, Timeouts, Use, check};
use crate::doctor::{self, Check, Finding};
use crate::host::container::Container;
use crate::pool::encryption::check_key_file;
use crate::pool::{Pool, Pools};

const KEY: Check = Check("pool.key");

pub struct Examiner(Vec<(Pool, Arc<Timeouts>)>);

impl Examiner {
    pub fn new(pools: Option<Pools>) -> Self {
        Self(pools.iter().flat_map(Pools::all).map(|pool| (pool.clone(), Arc::default())).collect())
    }

    pub async fn run(&self, container: Option<Container>) -> Vec<Finding> {
        let Some((home, _)) = self.0.first() else { return vec![MOUNTED.skipped("this process keeps no pool")] };
        let of_pools = self.0.iter().map(|(pool, timeouts)| examine(pool.clone(), timeouts.clone(), container.clone()));
        let of_key = home.key_file.iter().flat_map(|file| {
            let key = match check_key_file(file) {
                Ok(()) => KEY.ok(format!("{file:?} holds a key")),
                Err(problem) => KEY.failed_with(problem, "put the key there"),
            };
            [vec![key], doctor::examine_encryption()].concat()
        });
        join_all(of_pools).await.into_iter().flatten().chain(of_key).collect()
    }
}

async fn examine(pool: Pool, timeouts: Arc<Timeouts>, container: Option<Container>) -> Vec<Finding> {
    let (path, name, mounts_in_sight) = (pool.path().to_owned(), pool.name().clone(), pool.scope().serves_node());
    // Where there is a marker, opening makes no pool, and shows whether this driver may use it. An extra pool is made
    // as soon as it has its disk.
    let open = move || match pool.ownership()?.is_some() || pool.home().is_some() {
        true => pool.open_folder().map(|_| Some(pool.clone())),
        false => Ok(None),
    };
    let findings = check(path, open, container, Use { may_be_served: true, mounts_in_sight, timeouts }).await;
    let name_it = |finding: Finding| Finding {
        subject: finding.subject.or(Some(name.to_string())),
        message: format!("pool {name}: {}", finding.message),
        ..finding
    };
    if name.is_default() { findings } else { findings.into_iter().map(name_it).collect() }
}
