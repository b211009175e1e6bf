//! Finds the pods, of any CSI driver, that write to the node's own disk and not to their volume.
//!
//! A container gets whatever is at its volume's folder when it starts. So both are looked at: whether the kubelet has a
//! mount there now, and whether a container holds the bare folder.

use std::fs::File;
use std::os::fd::AsFd;

use crate::doctor::{Check, Finding, Timeout, bytes, shell_word};
use crate::host::mount::{self, Location};
use crate::host::{self, Context, files, tree};
use crate::kubernetes::kubelet::Home;
use crate::kubernetes::kubelet::pods::{self, PodVolume};
use crate::volume::Result;

pub const MOUNTS: Check = Check("pods.mounts");

static READING: Timeout = Timeout::of_seconds(20);
static MEASURING: Timeout = Timeout::of_seconds(5);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Mounted,
    /// The pod is starting or has finished.
    Idle,
    /// The volume ends with its pod, and its driver may well write plain files.
    Plain,
    /// A container has the bare folder.
    Writing,
    /// The volume was mounted after a container had got the bare folder.
    WritingBeneath,
    /// The containers still have the volume, and the next to start will not.
    Lost,
    /// No container is seen, and the bare folder has files.
    Written,
    Unknown,
}

struct Case {
    volume: PodVolume,
    state: State,
    /// The folder on the node's own disk.
    bare: Option<File>,
    pod: String,
    delete_pod: String,
}

pub async fn check(home: Home) -> Vec<Finding> {
    let unseen = match home.process {
        Some(_) => "",
        None => "; the containers are out of sight, so one that started before its mount would not show",
    };
    let cases = match READING.run(move || survey(&home)).await {
        Ok(cases) => cases,
        Err(error) => return vec![MOUNTS.cannot_tell(error)],
    };
    let count = |state| cases.iter().flatten().filter(|case| case.state == state).count();
    let summary = match (count(State::Mounted), count(State::Idle)) {
        (mounted, 0) => format!("CSI volumes of pods, all mounted: {mounted}"),
        (mounted, idle) => {
            format!("CSI volumes of pods: {mounted} mounted, {idle} of pods that are starting or finished")
        }
    };
    let mut findings = Vec::new();
    for case in cases {
        match case {
            Ok(case) => findings.extend(case.finding().await),
            Err(error) => findings.push(MOUNTS.cannot_tell(error)),
        }
    }
    MOUNTS.ok_unless(findings, summary + unseen)
}

/// The containers are looked at first. A pod that runs by then has had its mounts made.
fn survey(home: &Home) -> Result<Vec<host::Result<Case>>> {
    let (namespace, path) = (home.namespace(), home.directory.join("pods"));
    let folder = namespace.enter(|| Location::of(File::open(&path).doing(|| format!("open {path:?}"))?.as_fd()))?;
    let running = pods::running(&folder)?;
    namespace.enter(|| {
        let examine = |volume: PodVolume| {
            let held = running.get(&volume.pod_uid).map(Vec::as_slice);
            let state = state_of(&volume, &volume.bare_folder(&folder), held, home.process.is_some())?;
            Ok(Case::new(volume, state))
        };
        Ok(PodVolume::all(&home.directory)?.into_iter().map(examine).collect())
    })
}

/// `held` lists the parts of the pod's folder that its containers have mounted. It is `None` if none is seen to run.
fn state_of(volume: &PodVolume, bare: &Location, held: Option<&[Location]>, sees_all: bool) -> host::Result<State> {
    let holds_bare = held.into_iter().flatten().any(|place| bare.contains(place));
    if let Some(mount) = mount::at(&volume.target)? {
        // Some drivers bind the folder onto itself.
        return Ok(if holds_bare && !bare.contains(&mount.root) { State::WritingBeneath } else { State::Mounted });
    }
    let is_plain = volume.record.as_ref().is_some_and(pods::Record::is_ephemeral) || volume.target.is_symlink();
    let first_file = || {
        std::fs::read_dir(&volume.target).map(|mut files| files.next()).doing(|| format!("list {:?}", volume.target))
    };
    let has_files = || host::Result::Ok(volume.target.is_dir() && first_file()?.is_some());
    Ok(match held {
        _ if is_plain => State::Plain,
        Some(_) if holds_bare => State::Writing,
        Some(_) => State::Lost,
        None if has_files()? => State::Written,
        None if !sees_all && volume.pod_has_started()? => State::Unknown,
        None => State::Idle,
    })
}

impl Case {
    fn new(volume: PodVolume, state: State) -> Self {
        let bare = match state {
            State::Writing | State::Written | State::Lost => files::open_folder(&volume.target).ok(),
            State::WritingBeneath => mount::open_covered(&volume.target),
            State::Mounted | State::Idle | State::Plain | State::Unknown => None,
        };
        let uid = &volume.pod_uid;
        let (pod, delete_pod) = match (volume.pod_name(), volume.pod_host_name()) {
            (Some((namespace, name)), _) => (
                format!("pod {namespace}/{name}"),
                format!("run `kubectl delete pod -n {} {}`", shell_word(&namespace), shell_word(&name)),
            ),
            (None, Some(host_name)) => (format!("pod {host_name} (uid {uid})"), "delete the pod".into()),
            (None, None) => (format!("the pod with the uid {uid}"), "delete the pod".into()),
        };
        Self { volume, state, bare, pod, delete_pod }
    }

    async fn finding(self) -> Option<Finding> {
        let Self { volume: PodVolume { name, target, record, .. }, state, bare, pod, delete_pod } = self;
        let driver = record.map(|record| record.driver_name).filter(|name| !name.is_empty());
        let volume = format!("volume {name} ({})", driver.as_deref().unwrap_or("driver unknown"));
        let written = written_to(bare).await;
        let save = |source: &str| format!("copy what you need out of {source}, then {delete_pod}");
        let folder = shell_word(&target);
        let finding = match state {
            State::Mounted | State::Idle => return None,
            State::Plain => {
                MOUNTS.skipped(format!("{volume} of {pod} is ephemeral or a link, and need not be a mount"))
            }
            State::Writing => MOUNTS.failure(
                format!("{pod} writes to the node's own disk, as its {volume} is not mounted: {written}"),
                save(&folder),
            ),
            State::WritingBeneath => MOUNTS.failure(
                format!(
                    "{pod} writes to the node's own disk, as it started before its {volume} was mounted: {written}"
                ),
                save("the pod with `kubectl cp`"),
            ),
            State::Written => MOUNTS.failure(
                format!("{pod} has files on the node's own disk, where its {volume} is not mounted: {written}"),
                save(&folder),
            ),
            State::Lost => MOUNTS.failure(
                format!(
                    "{pod} runs, and its {volume} is not mounted for the kubelet, so the next container to start will \
                     write to the node's own disk: {written}"
                ),
                format!("{delete_pod}, to have the volume mounted anew"),
            ),
            State::Unknown => MOUNTS.cannot_tell(format!(
                "{volume} of {pod} is not mounted, and whether the pod runs is out of sight; run this on the host, or \
                 in a pod with hostPID"
            )),
        };
        Some(finding.about(target.display()))
    }
}

/// Measuring has a time limit, so that a large folder cannot hold up the finding.
async fn written_to(folder: Option<File>) -> String {
    let unknown = || "how much is there cannot be measured".to_owned();
    let Some(folder) = folder else { return unknown() };
    let used = MEASURING.run(move || Ok(tree::used_bytes(folder.as_fd())?)).await;
    used.map_or_else(|_| unknown(), |used| format!("{} written there", bytes(used)))
}
