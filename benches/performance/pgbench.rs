//! PostgreSQL's commits in a default volume against a directory of the same pool.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{self, Context, GIB, Kind, Process, Result, Sandbox, cmd, ensure, wait_until};
use crate::report::{Row, Target};
use crate::turns::in_turns;
use crate::{Options, default_volume};

const ROUNDS: usize = 8;
/// About 150 MiB of tables.
const SCALE: u32 = 10;
const LOAD: [&str; 4] = ["--no-vacuum", "--client=4", "--jobs=2", "--time=3"];
/// Room for the tables and for the 1 GiB of log that PostgreSQL keeps by default.
const VOLUME_BYTES: i64 = 2 * GIB;
const DEBIAN_VERSIONS: &str = "/usr/lib/postgresql";
const USER: &str = "postgres";

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let driver = sandbox.driver().start()?;
    let image = driver.mount(&default_volume::create(&driver, "image", VOLUME_BYTES)?)?;
    let directory = driver.mount(&driver.create("directory", Kind::Directory)?)?;
    let inside = Server::start(sandbox.path("image-server"), &image, SCALE)?;
    let beside = Server::start(sandbox.path("directory-server"), &directory, SCALE)?;
    Ok(vec![inside.compare(&beside, "of a directory's rate", Target::AtLeast(0.9))?])
}

/// A server with PostgreSQL's default settings and pgbench's tables. It listens only on a Unix socket.
pub struct Server {
    /// Holds the socket and the log.
    home: PathBuf,
    process: Process,
}

impl Server {
    pub fn start(home: PathBuf, volume: &Path, scale: u32) -> Result<Self> {
        let mut initdb = program(&home, "initdb")?;
        let data = volume.join("data");
        cmd!("install", "--directory", "--mode=700", "--owner", USER, home, data)?;
        harness::run(initdb.args(["--auth=trust", "--pgdata"]).arg(&data))?;

        let log = home.join("log");
        let mut postgres = program(&home, "postgres")?;
        postgres.args(["-c", "listen_addresses=", "-k"]).arg(&home).arg("-D").arg(&data).stderr(File::create(&log)?);
        let mut server = Self { process: Process::spawn(&mut postgres)?, home };
        wait_until("PostgreSQL answers", || {
            ensure!(server.process.exit_status()?.is_none(), "PostgreSQL ended: {}", fs::read_to_string(&log)?);
            Ok(server.client("pg_isready", &[]).is_ok())
        })?;
        server.client("pgbench", &["--initialize", "--quiet", &format!("--scale={scale}")])?;
        // Or the tables would be written back during the other server's turn.
        server.client("psql", &["--command=checkpoint"])?;
        Ok(server)
    }

    pub fn compare(&self, baseline: &Self, unit: &str, target: Target) -> Result<Row> {
        let [ours, baseline] = in_turns(ROUNDS, [&mut || self.commit_rate(), &mut || baseline.commit_rate()])?;
        let row = Row::new("pgbench, 4 clients", ours.ratio_to(&baseline), unit, target);
        Ok(row.detail(format!("{:.0} against {:.0} commits a second", ours.median(), baseline.median())))
    }

    fn client(&self, name: &str, arguments: &[&str]) -> Result<String> {
        harness::run(program(&self.home, name)?.args(arguments))
    }

    /// Transactions a second.
    fn commit_rate(&self) -> Result<f64> {
        let report = self.client("pgbench", &LOAD)?;
        let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        rate.with_context(|| format!("pgbench gave no figure: {report}"))
    }
}

impl Drop for Server {
    /// A server that is killed leaves its shared memory on the machine.
    fn drop(&mut self) {
        if matches!(self.process.exit_status(), Ok(None)) && self.process.signal(Signal::QUIT).is_ok() {
            let _ = self.process.wait();
        }
    }
}

/// A program of the newest version that is installed, run as PostgreSQL's user. It knows only the server at `home`.
fn program(home: &Path, name: &str) -> Result<Command> {
    let versions = fs::read_dir(DEBIAN_VERSIONS).into_iter().flatten().flatten();
    let newest = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
    let folder = newest.context("this benchmark needs PostgreSQL; install Debian's package postgresql")?;
    let mut command = Command::new("setpriv");
    command.args(["--reuid", USER, "--regid", USER, "--clear-groups"]).arg(folder.join(name));
    command.env_clear().env("PGHOST", home).current_dir(home);
    Ok(command)
}
