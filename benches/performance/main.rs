//! Measures stowage against baselines that run in turns with it. See `docs/performance.md`.
//!
//! As root: `cargo bench --bench performance [-- --peer PATH] [NAME...]`.

#[path = "../../tests/driver/harness/mod.rs"]
mod harness;
#[allow(dead_code)]
#[path = "../../tests/guest/hosts.rs"]
mod hosts;
#[allow(dead_code)]
#[path = "../../tests/clusters/lab.rs"]
mod lab;
#[allow(dead_code)]
#[path = "../../tests/driver/linstor/cluster.rs"]
mod linstor;
#[allow(dead_code)]
#[path = "../../tests/guest/machine.rs"]
mod machine;

#[allow(dead_code)]
#[path = "../../tests/guest/nfs/site.rs"]
mod site;

mod callers;
mod containers;
mod copies;
mod default_volume;
mod io;
mod kubernetes_controller;
mod kubernetes_lab;
mod kubernetes_objects;
mod large_folder;
mod lifecycle;
mod many_nodes;
mod pgbench;
mod report;
mod scale;
mod thin;
mod turns;

use std::env;
use std::path::PathBuf;
use std::process::Command;

use clap::Parser;
use harness::{Result, Sandbox, ensure, sandbox};
use report::Row;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("scale", Benchmark::Sandboxed(scale::run)),
    ("callers", Benchmark::Sandboxed(callers::run)),
    ("pauses", Benchmark::Sandboxed(copies::pauses)),
    ("copies", Benchmark::Sandboxed(copies::without_reflinks)),
    ("io", Benchmark::Sandboxed(io::run)),
    ("pgbench", Benchmark::Sandboxed(pgbench::run)),
    ("default-life", Benchmark::Sandboxed(default_volume::life)),
    ("default-memory", Benchmark::Sandboxed(default_volume::memory)),
    ("large-folder", Benchmark::Sandboxed(large_folder::run)),
    ("kubernetes-controller", Benchmark::Sandboxed(kubernetes_controller::run)),
    ("thin", Benchmark::InGuest(thin::run)),
    ("many-nodes", Benchmark::InGuest(many_nodes::speed)),
    ("many-nodes-stalls", Benchmark::InGuest(many_nodes::stalls)),
    ("kubernetes-node", Benchmark::InLab(kubernetes_lab::node_memory)),
    ("kubernetes-pods", Benchmark::InLab(kubernetes_lab::first_writes)),
];

enum Benchmark {
    Sandboxed(fn(&Sandbox, &Options) -> Result<Vec<Row>>),
    /// Needs the guest's kernel and disks, so it runs only when it is named.
    InGuest(fn(&Sandbox, &Options) -> Result<Vec<Row>>),
    /// Needs a lab that is up, so it runs only when it is named.
    InLab(fn(&Options) -> Result<Vec<Row>>),
}

#[derive(Parser)]
struct Options {
    /// The binary of the upstream hostpath driver, to measure as a second baseline.
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    peer: Option<PathBuf>,
    /// The benchmarks to run. The default is all that need no lab and no guest.
    #[arg(ignore_case = true, value_parser = BENCHMARKS.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
    names: Vec<String>,
    /// Runs this benchmark in this process. A process has one sandbox, so each benchmark gets its own.
    #[arg(long, hide = true)]
    child: Option<String>,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some((name, benchmark)) = BENCHMARKS.iter().find(|(name, _)| options.child.as_deref() == Some(name)) {
        return match benchmark {
            Benchmark::Sandboxed(run) | Benchmark::InGuest(run) => {
                sandbox(|sandbox| report::save(name, &run(sandbox, &options)?))
            }
            Benchmark::InLab(run) => report::save(name, &run(&options)?),
        };
    }

    let is_chosen = |name: &str, benchmark: &Benchmark| match options.names.as_slice() {
        [] => matches!(benchmark, Benchmark::Sandboxed(_)),
        names => names.iter().any(|chosen| chosen.eq_ignore_ascii_case(name)),
    };
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for (name, _) in BENCHMARKS.iter().filter(|(name, benchmark)| is_chosen(name, benchmark)) {
        println!("running {name}");
        if Command::new(env::current_exe()?).args(["--child", name]).args(env::args_os().skip(1)).status()?.success() {
            rows.extend(report::load(name)?);
        } else {
            failed.push(name);
        }
    }
    report::print(&rows)?;
    ensure!(failed.is_empty(), "{failed:?} failed; the output above says why");
    Ok(())
}
