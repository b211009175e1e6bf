//! Finds the kubelet's directory, and examines what all CSI drivers have done in it.

mod leaks;
mod pods;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use crate::doctor::propagation::{self, PROPAGATION};
use crate::doctor::{Check, Finding, Status, Timeout, shell_word, skip_all};
use crate::host::mount::Mount;
use crate::host::{Context, files};
use crate::kubernetes::kubelet::Home;
use crate::kubernetes::kubelet::pods::PodVolume;
use crate::volume::Result;

const DIRECTORY: Check = Check("kubelet.directory");

static FINDING: Timeout = Timeout::of_seconds(10);
static READING: Timeout = Timeout::of_seconds(20);

/// `given` is taken to be in this process's namespace, unless a kubelet in sight has it. The error says why there is
/// nothing to examine.
pub async fn find(given: Option<PathBuf>) -> std::result::Result<Home, Vec<Finding>> {
    let directory = given.clone();
    let finding = FINDING.run(move || {
        let in_sight = Home::in_sight(directory.as_deref())?;
        let Some(directory) = directory.filter(|_| in_sight.is_none()) else { return Ok(in_sight) };
        Ok(files::exists(&directory.join("pods"))?.then_some(Home { directory, process: None }))
    });
    let problem = match (finding.await, given) {
        (Ok(Some(home)), _) => return Ok(home),
        (Ok(None), Some(path)) => {
            let fix = "give --kubelet-dir the kubelet's --root-dir, or leave it out to have it found";
            let problem = format!("{path:?} is no kubelet's directory, as it has no pods");
            DIRECTORY.failure(problem, fix).about(path.display())
        }
        (Ok(None), None) => {
            DIRECTORY.skipped("no kubelet is in sight; on a node, run this as root or give --kubelet-dir")
        }
        (Err(error), _) => DIRECTORY.cannot_tell(error),
    };
    Err([vec![problem], skip_all(&[pods::MOUNTS, leaks::KUBELET_MOUNTS], "there is no kubelet's directory")].concat())
}

/// `earlier` is what the drivers have found.
pub async fn examine(home: Home, earlier: &[Finding]) -> Vec<Finding> {
    let path = home.directory.clone();
    let whose =
        home.process.as_ref().map_or("whose process is out of sight".into(), |(pid, _)| format!("process {pid}"));
    let mut findings = vec![DIRECTORY.ok(format!("{path:?} is that of the kubelet, {whose}")).about(path.display())];
    let is_proven = earlier.iter().any(|finding| finding.id == PROPAGATION.0 && finding.status != Status::Skipped);
    let namespace = home.namespace();
    let reading = READING.run(move || {
        namespace.enter(|| {
            let directory = path.canonicalize().doing(|| format!("resolve {path:?}"))?;
            let propagation = (!is_proven).then(|| is_shared(&directory)).transpose()?;
            let leaks =
                leaks::KUBELET_MOUNTS.or_cannot_tell(leaks::of_kubelet(&directory, &PodVolume::all(&directory)?));
            Ok(propagation.into_iter().chain(leaks).collect())
        })
    });
    let (mounts, pods) = tokio::join!(reading, pods::check(home));
    findings.extend(leaks::KUBELET_MOUNTS.or_cannot_tell(mounts).into_iter().chain(pods));
    findings
}

/// `folder` is the driver's own, in the kubelet's `directory`.
pub fn propagation(directory: &Path, folder: &Path) -> Result<Finding> {
    let process = Home::in_sight(Some(directory))?.and_then(|home| home.process).map(|(process, _)| process);
    let fix = "leave the chart's kubeletDir out, or mount that directory with mountPropagation: Bidirectional and run \
               `mount --make-rshared /` on the host";
    propagation::check(folder, process, "the kubelet", fix)
}

/// The host's half of propagation, which every driver in a container needs unless it enters the kubelet's namespace.
fn is_shared(directory: &Path) -> Result<Finding> {
    let folder = File::open(directory.join("pods")).doing(|| format!("open {directory:?}"))?;
    let Mount { peers, point, .. } = Mount::holding(folder.as_fd())?;
    let finding = match peers {
        Some(_) => PROPAGATION.ok(format!("the kubelet's directory lies on {point:?}, a shared mount")),
        None => PROPAGATION.failure(
            format!(
                "the kubelet's directory lies on {point:?}, which is not shared, so no container's mount reaches it"
            ),
            format!("run `mount --make-rshared {}` on the host, and restart the CSI drivers", shell_word(&point)),
        ),
    };
    Ok(finding.about(directory.display()))
}
