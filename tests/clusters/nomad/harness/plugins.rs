//! The two plugin jobs, run from their files as they are.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Allocation, CLIENTS, LAB, Result, Value, api, ensure, eventually, shell};

pub const IMAGE: &str = concat!("stowage:", env!("CARGO_PKG_VERSION"));
pub const LOCAL_POOL: &str = "/var/lib/stowage";
pub const SHARED_POOL: &str = "/srv/stowage";
pub const BACKENDS: [&str; 2] = ["local", "shared"];

fn installed() -> MutexGuard<'static, bool> {
    static INSTALLED: Mutex<bool> = Mutex::new(false);
    INSTALLED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() -> Result<()> {
    let mut installed = installed();
    if !*installed {
        // The lab's /srv is no network filesystem, so stowage must be told to use it.
        LAB.shell(
            "one",
            &format!("mkdir -p {SHARED_POOL}; cd {SHARED_POOL}; test -e pool.json || touch start-afresh"),
        )?;
        for backend in BACKENDS {
            ensure_secret(&format!("stowage-{backend}"))?;
        }
        run(IMAGE)?;
        *installed = true;
    }
    Ok(())
}

/// Has the next scenario install again.
pub fn doubt() {
    *installed() = false;
}

pub fn ensure_secret(job: &str) -> Result<()> {
    let path = format!("nomad/jobs/{job}");
    shell(&format!(
        "nomad var get {path} &>/dev/null || openssl rand -hex 32 | nomad var put -out=none {path} peer_secret=-"
    ))
    .map(drop)
}

/// Installs or upgrades both, and waits until that is done.
pub fn run(image: &str) -> Result<()> {
    shell(&format!(
        "timeout 5m nomad job run -var image={image} deploy/nomad/local.nomad.hcl &
         timeout 5m nomad job run -var image={image} -var pool={SHARED_POOL} deploy/nomad/shared.nomad.hcl
         wait $!"
    ))?;
    await_healthy(CLIENTS.len())
}

pub fn uninstall() -> Result<()> {
    doubt();
    for backend in BACKENDS {
        shell(&format!(
            "nomad job stop -purge -detach stowage-{backend}; nomad var purge nomad/jobs/stowage-{backend}"
        ))?;
    }
    eventually(|| {
        for client in CLIENTS {
            ensure!(LAB.shell(client, "pgrep --exact stowage || true")?.is_empty(), "stowage still runs on {client}");
        }
        Ok(())
    })
}

pub fn await_healthy(clients: usize) -> Result<()> {
    eventually(|| {
        for backend in BACKENDS {
            let plugin: Value = api(&format!("plugin/csi/{backend}.stowage.csi"))?;
            let healthy = [&plugin["ControllersHealthy"], &plugin["NodesHealthy"]];
            ensure!(healthy == [clients; 2], "{backend} has {healthy:?} healthy controllers and nodes");
        }
        Ok(())
    })
}

pub fn allocations(job: &str) -> Result<Vec<Allocation>> {
    Allocation::all("default", job)
}

/// The containers of the plugins on the three lasting clients. A restart changes them.
pub fn containers() -> Result<BTreeSet<String>> {
    let list = |client| LAB.shell(client, "docker ps --quiet --filter name=^stowage-");
    let lists = CLIENTS.into_iter().map(list).collect::<Result<Vec<_>>>()?;
    Ok(lists.iter().flat_map(|list| list.lines()).map(str::to_owned).collect())
}
