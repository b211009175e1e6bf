//! Copies and deletes that outlast their calls.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use crate::commands::{Outcome, stowage};
use crate::harness::proto::controller_client::ControllerClient;
use crate::harness::proto::{CreateSnapshotRequest, CreateVolumeRequest, Snapshot};
use crate::harness::*;
use crate::peers::cluster::three_and_a_controller;
use crate::shared::site::{Site, test_on};

const NOTHING_MADE: &str = "stowage-nothing-made";
const STILL_COPYING: &str = "the copy goes on";
/// The folder of a directory volume at which a [`Hold`] stops a walk.
const GATE: &str = "gate";

/// Withholds one answer to fanotify(7), whose calls Rust could make only with `unsafe`.
const HOLD_SCRIPT: &str = r#"
import ctypes, os, select, struct, sys, time
path, tmp, signs, delay = sys.argv[1:]
CLASS_CONTENT, MARK_ADD, OPEN_PERM, ACCESS_PERM, ONDIR, ALLOW, DENY = 4, 1, 0x10000, 0x20000, 0x40000000, 1, 2
libc = ctypes.CDLL(None, use_errno=True)
group = libc.fanotify_init(CLASS_CONTENT, os.O_RDONLY)
mask = OPEN_PERM | ONDIR if os.path.isdir(path) else ACCESS_PERM
if group < 0 or libc.fanotify_mark(group, MARK_ADD, ctypes.c_uint64(mask), -100, path.encode()) < 0:
    sys.exit("cannot use fanotify: " + os.strerror(ctypes.get_errno()))
def answer(event, verdict):
    os.write(group, struct.pack("iI", event, verdict))
    os.close(event)
def next_event():
    return struct.unpack("IBBHQii", os.read(group, 24))[5]
def is_at_work():
    return os.path.isdir(tmp) and os.listdir(tmp)
os.mkdir(signs + "/ready")
held, delay = None, int(delay)
while 0 not in select.select([group, 0], [], [])[0]:
    event = next_event()
    if held is not None or not is_at_work():
        answer(event, ALLOW)
    elif delay:
        time.sleep(delay)
        delay = 0
        answer(event, ALLOW)
    else:
        held = event
        os.mkdir(signs + "/held")
answer(held, DENY)
while is_at_work():
    if select.select([group], [], [], 0.01)[0]:
        answer(next_event(), DENY)
"#;

/// Stops the first copy that reaches a volume's or snapshot's data, while the driver serves on.
pub struct Hold {
    // Fields are dropped in order, and the script must die before it sees its input end.
    script: Process,
    input: PipeWriter,
    signs: tempfile::TempDir,
}

impl Hold {
    /// `id` is that of a volume that had [`fill`], or of its snapshot.
    pub fn on(node: &Driver, id: &str) -> Result<Self> {
        Self::after(0, node, id)
    }

    /// Uses up the time that a delete call has, and then stops the job that takes over.
    pub fn on_delete(node: &Driver, id: &str) -> Result<Self> {
        Self::after(4, node, id)
    }

    /// Unless `seconds` is zero, the first read is only delayed by that long.
    fn after(seconds: u32, node: &Driver, id: &str) -> Result<Self> {
        let key = id.split('@').next().unwrap_or(id);
        let folder = node.pool().join(if key.starts_with("snap-") { "snapshots" } else { "volumes" }).join(key);
        let image = folder.join("image");
        let path = if image.exists() { image } else { folder.join("data").join(GATE) };
        let (signs, (reader, input)) = (tempfile::tempdir()?, std::io::pipe()?);
        let mut python = Command::new("/usr/bin/python3");
        python.args(["-c", HOLD_SCRIPT]).arg(path).arg(node.pool().join("tmp")).arg(signs.path());
        python.arg(seconds.to_string()).stdin(reader);
        let hold = Self { script: Process::spawn(&mut python)?, input, signs };
        wait_until("the hold is set", || Ok(hold.signs.path().join("ready").exists()))?;
        Ok(hold)
    }

    pub fn wait(&self) -> Result<()> {
        wait_until("the job is held", || Ok(self.signs.path().join("held").exists()))
    }

    pub fn release(self) {}

    /// Makes reads fail with `EPERM` until the job has ended.
    pub fn fail(self) -> Result<()> {
        let Self { mut script, input, .. } = self;
        drop(input);
        ensure!(script.wait()?.success(), "the hold failed");
        Ok(())
    }
}

/// An unmounted volume on `node` whose payload is its name.
pub fn filled(controller: &Client, node: &Driver, wish: NewVolume) -> Result<Volume> {
    let name = wish.request.name.clone();
    let volume = controller.create_with(wish)?;
    fill(node, &volume, &name).map(|()| volume)
}

pub fn fill(node: &Driver, volume: &Volume, label: &str) -> Result<()> {
    let target = node.mount(volume)?;
    write_payload(&target, label)?;
    if target.is_dir() {
        fs::create_dir(target.join(GATE))?;
        write_payload(&target.join(GATE), label)?;
    }
    Ok(node.unmount(volume)?)
}

fn source(driver: &Driver, kind: Kind) -> Result<Volume> {
    filled(driver, driver, NewVolume::new("source", kind))
}

#[derive(Clone, PartialEq, prost::Message)]
struct Json {
    #[prost(string, tag = "1")]
    text: String,
}

async fn ask(driver: &Client, request: Json) -> Reply<Response<Json>> {
    let mut grpc = tonic::client::Grpc::new(driver.channel());
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let path = http::uri::PathAndQuery::from_static("/stowage.admin.Admin/Ask");
    grpc.unary(Request::new(request), path, ProstCodec::default()).await
}

/// Sends a request of the commands' own protocol, without the checks that a command makes first.
pub fn admin(driver: &Client, request: Value) -> Reply<Value> {
    let answer = block_on(ask(driver, Json { text: request.to_string() }))?;
    serde_json::from_str(&answer.into_inner().text).map_err(|error| Status::from_error(error.into()))
}

/// Such as `snapshot nightly`.
pub fn jobs(driver: &Client) -> Result<Vec<String>> {
    let jobs: Vec<Value> = serde_json::from_value(admin(driver, json!("jobs"))?)?;
    let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
    Ok(jobs.iter().map(|job| format!("{} {}", text(&job["kind"]), text(&job["subject"]))).collect())
}

pub fn wait_until_idle(node: &Driver) -> Result<()> {
    wait_until("no job or draft is left", || Ok(jobs(node)?.is_empty() && node.pool_entries("tmp")?.is_empty()))
}

/// Waits until a job is cancelled, as shown by two requests about jobs since the driver's log was `before`.
pub fn wait_until_cancelled(driver: &Driver, before: &str) -> Result<()> {
    wait_until("the job is cancelled", || Ok(driver.log()?[before.len()..].matches("AdminJobs").count() > 1))
}

fn with_deadline<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(Duration::from_secs(4));
    request
}

/// The driver answers a second before the deadline, which a busy machine may take from it.
fn in_a_hurry<T>(call: impl Fn() -> Reply<T>) -> Reply<()> {
    let is_late = |reply: &Reply<T>| {
        reply.as_ref().is_err_and(|it| matches!(it.code(), Code::Cancelled | Code::DeadlineExceeded))
    };
    (0..2).map(|_| call()).find(|reply| !is_late(reply)).unwrap_or_else(&call).map(drop)
}

fn create_in_a_hurry(driver: &Client, request: &CreateVolumeRequest) -> Reply<()> {
    in_a_hurry(|| block_on(ControllerClient::new(driver.channel()).create_volume(with_deadline(request.clone()))))
}

fn snapshot_in_a_hurry(driver: &Client, request: &CreateSnapshotRequest) -> Reply<()> {
    in_a_hurry(|| block_on(ControllerClient::new(driver.channel()).create_snapshot(with_deadline(request.clone()))))
}

fn expect_source_in(controller: &Client, node: &Driver, snapshot: &Snapshot, kind: Kind) -> Result<()> {
    expect_payload(&node.mount(&controller.create_with(NewVolume::new("check", kind).restoring(snapshot))?)?, "source")
}

test_each_kind!(a_call_returns_before_its_deadline_and_a_repeat_joins_the_copy: Directory, Reserved);
fn a_call_returns_before_its_deadline_and_a_repeat_joins_the_copy(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = source(&driver, kind)?;
    let (hold, clone) = (Hold::on(&driver, &source.id)?, NewVolume::new("clone", kind).cloning(&source));
    let patient = driver.spawn(clone.request.clone());
    hold.wait()?;
    let drafts = driver.pool_entries("tmp")?;

    let status = create_in_a_hurry(&driver, &clone.request).assert_fails(Code::Aborted, STILL_COPYING);

    assert!(status.message().contains("on node node-a") && !status.metadata().contains_key(NOTHING_MADE));
    assert!(!driver.log()?.contains("call failed"));
    assert_eq!((jobs(&driver)?, driver.pool_entries("tmp")?), (vec!["volume clone".into()], drafts));
    assert_eq!(driver.list()?, [source.id.as_str()]);
    assert!(!patient.is_finished());
    hold.release();
    let made = driver.create_with(clone)?;
    assert_eq!(patient.wait()?.volume.as_ref(), Some(&made.created));
    expect_payload(&driver.mount(&made)?, "source")
}

#[test]
fn a_call_that_joins_a_copy_does_not_get_what_another_asked_for() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (source, other) = (source(&driver, Kind::Directory)?, driver.create("other", Kind::Directory)?);
        let hold = Hold::on(&driver, &source.id)?;
        let first = driver.spawn(snapshot_request("copy", &source));
        hold.wait()?;

        let second = driver.spawn(snapshot_request("copy", &other));
        // This gives the second call time to arrive.
        snapshot_in_a_hurry(&driver, &snapshot_request("copy", &source)).assert_fails(Code::Aborted, STILL_COPYING);
        hold.release();

        assert_eq!(first.wait()?.snapshot.map(|it| it.source_volume_id), Some(source.id));
        let refusal = second.wait().err().context("it got the snapshot of another volume")?;
        assert!(matches!(refusal.code(), Code::AlreadyExists | Code::Aborted), "{refusal:?}");
        Ok(())
    })
}

/// `controller` may be `node` itself.
fn expect_a_failure_to_be_kept(controller: &Client, node: &Driver, source: &Volume) -> Result<()> {
    let hold = Hold::on(node, &source.id)?;
    snapshot_in_a_hurry(controller, &snapshot_request("copy", source)).assert_fails(Code::Aborted, STILL_COPYING);
    assert_eq!(jobs(controller)?, ["snapshot copy"]);
    hold.wait()?;

    hold.fail()?;
    wait_until_idle(node)?;

    // Nothing stands in the way of a new copy, so this can only be the failure of the first.
    controller.snapshot("copy", source).assert_fails(Code::FailedPrecondition, "not permitted");
    assert_eq!(controller.list_snapshots()?, []);
    expect_source_in(controller, node, &controller.snapshot("copy", source)?, source.kind)
}

test_each_kind!(a_failure_that_nobody_heard_reaches_the_next_caller_and_no_other: Directory, Reserved);
fn a_failure_that_nobody_heard_reaches_the_next_caller_and_no_other(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    expect_a_failure_to_be_kept(&driver, &driver, &source(&driver, kind)?)
}

#[test]
fn a_failure_is_kept_for_a_controller_with_peers() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, b, _c], controller) = three_and_a_controller(sandbox)?;
        let source = filled(&controller, &b, NewVolume::new("source", Kind::Directory).requisite(&["node-b"]))?;
        expect_a_failure_to_be_kept(&controller, &b, &source)
    })
}

test_on!(a_failure_is_kept_in_a_shared_pool: Bind);
fn a_failure_is_kept_in_a_shared_pool(site: &mut Site) -> Result<()> {
    let [a, _b, _c] = site.start()?;
    expect_a_failure_to_be_kept(&a, &a, &source(&a, Kind::Directory)?)
}

test_on!(a_controller_finds_a_copy_again_in_a_shared_pool: Bind);
fn a_controller_finds_a_copy_again_in_a_shared_pool(site: &mut Site) -> Result<()> {
    let ([a, _b, _c], controller) = site.start_as_peers()?;
    let source = source(&a, Kind::Directory)?;
    let (hold, request) = (Hold::on(&a, &source.id)?, snapshot_request("copy", &source));

    for _ in 0..3 {
        snapshot_in_a_hurry(&controller, &request).assert_fails(Code::Aborted, STILL_COPYING);
        assert_eq!(jobs(&controller)?, ["snapshot copy"]);
    }

    hold.release();
    expect_source_in(&controller, &a, &controller.snapshot("copy", &source)?, Kind::Directory)
}

test_each_kind!(a_cancelled_copy_leaves_nothing_and_says_so: Directory, Reserved);
fn a_cancelled_copy_leaves_nothing_and_says_so(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let ([_a, b, _c], controller) = three_and_a_controller(sandbox)?;
    let source = filled(&controller, &b, NewVolume::new("source", kind).requisite(&["node-b"]))?;
    let (hold, clone) = (Hold::on(&b, &source.id)?, NewVolume::new("clone", kind).cloning(&source));
    let call = controller.spawn(clone.request.clone());
    hold.wait()?;

    admin(&controller, json!({ "cancel_job": { "kind": "volume", "subject": "clone" } }))?;
    hold.release();

    let status = call.wait().assert_fails(Code::FailedPrecondition, "cancelled");
    assert!(status.metadata().contains_key(NOTHING_MADE));
    wait_until_idle(&b)?;
    assert_eq!(controller.list()?, [source.id.as_str()]);
    expect_payload(&b.mount(&controller.create_with(clone)?)?, "source")
}

#[test]
fn deleting_by_id_cancels_the_copy() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = source(&driver, Kind::Directory)?;
        // The id follows from the name.
        let earlier = driver.snapshot("copy", &source)?;
        driver.delete_snapshot(&earlier)?;
        let hold = Hold::on(&driver, &source.id)?;
        let call = driver.spawn(snapshot_request("copy", &source));
        hold.wait()?;

        // The copy cannot end while it is held, so the delete may have to be repeated.
        let first = driver.delete_snapshot(&earlier);
        assert!(first.as_ref().err().is_none_or(|status| status.code() == Code::Aborted), "{first:?}");
        hold.release();

        call.wait().assert_fails(Code::FailedPrecondition, "cancelled");
        driver.delete_snapshot(&earlier)?;
        wait_until_idle(&driver)?;
        assert_eq!(driver.list_snapshots()?, []);
        Ok(())
    })
}

// Nomad tries a mount once, and fails the allocation if it is refused.
test_each_kind!(one_try_at_mounting_the_source_of_a_snapshot_succeeds: Directory, Ext4, Reserved, Block);
fn one_try_at_mounting_the_source_of_a_snapshot_succeeds(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = source(&driver, kind)?;
    let hold = Hold::on(&driver, &source.id)?;
    let call = driver.spawn(snapshot_request("copy", &source));
    hold.wait()?;

    let target = driver.mount(&source)?;

    expect_payload(&target, "source")?;
    write_payload(&target, "later")?;
    hold.release();
    let snapshot = call.wait()?.snapshot.context("no snapshot")?;
    expect_payload(&target, "later")?;
    let check = driver.create_with(NewVolume::new("check", kind).restoring(&snapshot))?;
    let copy = driver.mount(&check)?;
    expect_payload(&copy, "source").or_else(|_| expect_payload(&copy, "later"))?;
    driver.unmount(&check)?;
    if matches!(kind, Kind::Ext4 | Kind::Reserved) { check_filesystem(&driver.image(&check), kind) } else { Ok(()) }
}

test_each_kind!(the_source_of_a_clone_can_be_used_but_not_deleted_or_grown: Directory, Reserved);
fn the_source_of_a_clone_can_be_used_but_not_deleted_or_grown(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = source(&driver, kind)?;
    let (hold, clone) = (Hold::on(&driver, &source.id)?, NewVolume::new("clone", kind).cloning(&source));
    let call = driver.spawn(clone.request.clone());
    hold.wait()?;

    expect_payload(&driver.mount(&source)?, "source")?;
    driver.unmount(&source)?;
    driver.delete(&source).assert_fails(Code::Aborted, "");
    driver.expand(&source, 64 * MIB).assert_fails(Code::Aborted, "");
    driver.use_once("bystander", kind)?;

    hold.release();
    call.wait()?;
    driver.delete(&source)?;
    expect_payload(&driver.mount(&driver.create_with(clone)?)?, "source")
}

#[test]
fn nomad_gets_the_volume_when_it_repeats_a_create_that_ran_out_of_time() -> Result<()> {
    sandbox(|sandbox| {
        let task = sandbox.driver().env("NOMAD_ALLOC_ID", "alloc").env("NOMAD_SECRETS_DIR", sandbox.folder("secrets")?);
        let driver = task.start()?;
        let source = driver.create("source", Kind::Directory)?;
        fs::create_dir(driver.content(&source).join(GATE))?;
        let (hold, clone) = (Hold::on(&driver, &source.id)?, NewVolume::new("clone", Kind::Directory).cloning(&source));
        create_in_a_hurry(&driver, &clone.request).assert_fails(Code::Aborted, STILL_COPYING);
        hold.release();
        wait_until("the copy is finished", || Ok(driver.list()?.len() == 2))?;

        driver.create_with(clone.clone())?;

        driver.create_with(clone).assert_fails(Code::FailedPrecondition, "exists already");
        Ok(())
    })
}

pub fn typed(driver: &Client, line: &str) -> Command {
    stowage(driver, line.split(' '))
}

/// A command that runs in the background on a terminal.
pub struct OnTerminal {
    pub process: Process,
    pub keyboard: File,
    shown: PathBuf,
}

impl OnTerminal {
    pub fn start(sandbox: &Sandbox, mut command: Command) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags)?);
        unlockpt(&keyboard)?;
        let terminal = ioctl_tiocgptpeer(&keyboard, flags)?;
        command.env("TERM", "xterm").stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
        let (mut file, shown) = tempfile::NamedTempFile::new_in(sandbox.root())?.keep()?;
        let mut screen = keyboard.try_clone()?;
        thread::spawn(move || std::io::copy(&mut screen, &mut file));
        Ok(Self { process: Process::spawn(&mut command)?, keyboard, shown })
    }

    pub fn wait_for(&self, words: &str) -> Result<()> {
        let shown = || fs::read(&self.shown).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        wait_until(&format!("the terminal shows {words:?}"), || Ok(shown()?.contains(words)))
            .with_context(|| format!("it shows {:?}", shown()))
    }

    /// Presses Ctrl-C once a bar shows, and expects advice with these words.
    pub fn interrupt(mut self, advice: &str) -> Result<()> {
        // A bar that is drawn again begins by clearing its line.
        self.wait_for("\x1b[2K")?;
        self.process.signal(Signal::INT)?;
        self.wait_for(advice)?;
        assert_eq!(self.process.wait()?.code(), Some(1));
        Ok(())
    }
}

fn standard_error(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn commands_show_a_copy_leave_it_running_and_cancel_it_by_name() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = source(&driver, Kind::Directory)?;
        // Its name differs only in case, so a lookup of the unfinished volume finds it.
        driver.create("COPY", Kind::Directory)?;
        let cases = [
            ("volume", "snapshot", "volume create copy --from-volume source"),
            ("snapshot", "volume", "snapshot create source copy"),
        ];
        for (noun, other, line) in cases {
            let hold = Hold::on(&driver, &source.id)?;
            let making = OnTerminal::start(sandbox, typed(&driver, line))?;
            hold.wait()?;

            making.interrupt(&format!("`stowage {noun} list`, or cancel it with `stowage {noun} delete copy`"))?;

            let list = |noun| typed(&driver, &format!("{noun} list"));
            assert!(standard_error(&mut list(noun))?.contains(&format!("{noun} copy is being")));
            let job = list(noun).json()?["jobs"][0].take();
            assert_eq!([&job["kind"], &job["subject"], &job["node"]], [noun, "copy", "node-a"]);
            assert_eq!(list(other).json()?["jobs"], json!([]));
            typed(&driver, &format!("{noun} delete copy")).assert_exits(4, "still being made");

            let log = driver.log()?;
            let mut deleting = OnTerminal::start(sandbox, typed(&driver, &format!("{noun} delete copy --yes")))?;
            wait_until_cancelled(&driver, &log)?;
            hold.release();
            deleting.wait_for(&format!("cancelled {noun} copy"))?;
            assert!(deleting.process.wait()?.success());
            wait_until_idle(&driver)?;
            assert_eq!((driver.list()?.len(), driver.list_snapshots()?.len()), (2, 0));

            // Nobody was waiting to hear of the cancellation, and it must not count against a new request.
            typed(&driver, line).text()?;
            typed(&driver, &format!("{noun} delete copy --yes")).text()?;
        }
        Ok(())
    })
}

#[test]
fn a_copy_that_is_finished_while_delete_asks_is_deleted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = source(&driver, Kind::Directory)?;
        let hold = Hold::on(&driver, &source.id)?;
        let call = driver.spawn(snapshot_request("copy", &source));
        hold.wait()?;
        let mut deleting = OnTerminal::start(sandbox, typed(&driver, "snapshot delete copy"))?;
        deleting.wait_for("[y/N]")?;
        hold.release();
        call.wait()?;

        deleting.keyboard.write_all(b"y\n")?;

        deleting.wait_for("deleted snapshot copy")?;
        assert_eq!(driver.list_snapshots()?, []);
        Ok(())
    })
}

#[test]
fn a_slow_delete_returns_and_says_that_its_space_is_still_being_freed() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = source(&driver, Kind::Directory)?;
        let snapshot = driver.snapshot("source", &source)?;
        for (noun, id) in [("volume", &source.id), ("snapshot", &snapshot.snapshot_id)] {
            let hold = Hold::on_delete(&driver, id)?;

            let said = standard_error(&mut typed(&driver, &format!("{noun} delete source --yes")))?;

            assert!(said.contains("still being freed"), "{said}");
            let listed = typed(&driver, &format!("{noun} list")).json()?;
            assert_eq!((&listed["items"], &listed["jobs"][0]["subject"]), (&json!([]), &json!(id)));
            hold.release();
            wait_until_idle(&driver)?;
        }
        driver.create("quick", Kind::Directory)?;
        assert_eq!(standard_error(&mut typed(&driver, "volume delete quick --yes"))?, "");
        Ok(())
    })
}

#[test]
fn an_import_keeps_the_type_of_its_export_and_a_plain_tar_needs_a_size_to_become_an_image() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (plain, export) = (sandbox.path("plain.tar"), sandbox.path("export.tar"));
        cmd!("tar", "-cf", plain, "-C", driver.content(&source(&driver, Kind::Directory)?), ".")?;
        typed(&driver, "volume export source").arg(&export).text()?;

        for (line, archive, kind) in [
            ("volume import a", &plain, "directory"),
            ("volume import b --size 32MiB", &plain, "image"),
            ("volume import c", &export, "directory"),
            ("volume import d --size 64MiB", &export, "directory"),
        ] {
            assert_eq!(typed(&driver, line).arg(archive).json()?["type"], kind, "{line}");
        }
        Ok(())
    })
}

/// Passes the commands' requests on to `driver`, and refuses those about jobs as an earlier release does.
fn serve_without_jobs(driver: Client, socket: &Path) -> Result<()> {
    let listener = block_on(async { tokio::net::UnixListener::bind(socket) })?;
    let answer = tower::service_fn(move |request: Request<Json>| {
        let (driver, request) = (driver.clone(), request.into_inner());
        async move {
            match request.text.as_str() {
                r#""jobs""# => Err(Status::invalid_argument("the driver does not know this request; upgrade it")),
                _ => ask(&driver, request).await,
            }
        }
    });
    let service = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let answer = answer.clone();
        async move { Ok::<_, Infallible>(tonic::server::Grpc::new(ProstCodec::default()).unary(answer, request).await) }
    });
    let server = tonic::transport::Server::builder();
    thread::spawn(move || block_on(server.serve_with_incoming(service, UnixListenerStream::new(listener))));
    Ok(())
}

#[test]
fn lists_work_with_a_driver_that_knows_no_jobs() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.snapshot("data", &driver.create("data", Kind::Directory)?)?;
        let earlier = Client::new(&sandbox.path("earlier.sock"), sandbox.root());
        serve_without_jobs(driver.client(), earlier.socket())?;

        for line in ["volume list", "snapshot list"] {
            let listed = typed(&earlier, line).json()?;
            assert_eq!((&listed["items"][0]["name"], &listed["jobs"]), (&json!("data"), &json!([])));
        }
        Ok(())
    })
}
