//! The two plugin jobs, run from their files as they are.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Allocation, CLIENTS, Context, LAB, Result, Value, api, ensure, eventually, shell};
pub use crate::lab::IMAGE;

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
            let job = format!("stowage-{backend}");
            ensure_secret(&job)?;
            apply_policy(&job)?;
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

pub fn apply_policy(job: &str) -> Result<()> {
    shell(&format!("nomad acl policy apply -namespace default -job {job} {job} deploy/nomad/plugin.policy.hcl"))
        .map(drop)
}

/// Installs or upgrades both, and waits until that is done.
pub fn run(image: &str) -> Result<()> {
    run_with(&format!("-var image={image}"))
}

pub fn run_with(variables: &str) -> Result<()> {
    shell(&format!(
        "timeout 5m nomad job run {variables} deploy/nomad/local.nomad.hcl &
         timeout 5m nomad job run {variables} -var pool={SHARED_POOL} deploy/nomad/shared.nomad.hcl
         wait $!"
    ))?;
    await_healthy(CLIENTS.len())
}

pub fn uninstall() -> Result<()> {
    doubt();
    for backend in BACKENDS {
        shell(&format!(
            "nomad job stop -purge -detach stowage-{backend}
             nomad var purge nomad/jobs/stowage-{backend}
             nomad acl policy delete stowage-{backend}"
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
    BACKENDS.iter().try_for_each(|backend| await_plugin(&format!("{backend}.stowage.csi"), clients, clients))
}

pub fn await_plugin(id: &str, controllers: usize, nodes: usize) -> Result<()> {
    eventually(|| {
        let plugin: Value = api(&format!("plugin/csi/{id}"))?;
        let healthy = [&plugin["ControllersHealthy"], &plugin["NodesHealthy"]];
        ensure!(healthy == [controllers, nodes], "{id} has {healthy:?} healthy controllers and nodes");
        Ok(())
    })
}

/// Prints each plugin's `VmHWM`, which leaves out the tools that it ran.
pub fn print_peak_memory() -> Result<()> {
    let script = r#"for pid in $(pgrep --exact stowage); do
                      echo $(grep VmHWM /proc/$pid/status) $(ps --pid $pid --format args= | cut -d ' ' -f 2,3,5)
                    done"#;
    for client in CLIENTS {
        println!("{client}:\n{}", LAB.shell(client, script)?);
    }
    Ok(())
}

pub fn allocations(job: &str) -> Result<Vec<Allocation>> {
    Allocation::all("default", job)
}

pub fn allocation_on(job: &str, client: &str) -> Result<String> {
    let found = allocations(job)?.into_iter().find(|one| one.client == client && one.is_running());
    Ok(found.with_context(|| format!("{job} does not run on {client}"))?.id)
}

/// The words that run `stowage` in the job's task on that client.
pub fn exec(job: &str, client: &str) -> Result<String> {
    Ok(format!("nomad alloc exec -t=false {} stowage", allocation_on(job, client)?))
}

/// The containers of the plugins on the three lasting clients. A restart changes them.
pub fn containers() -> Result<BTreeSet<String>> {
    let list = |client| LAB.shell(client, "docker ps --quiet --filter name=^stowage-");
    let lists = CLIENTS.into_iter().map(list).collect::<Result<Vec<_>>>()?;
    Ok(lists.iter().flat_map(|list| list.lines()).map(str::to_owned).collect())
}
