use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use proptest::prelude::*;

use super::proto::step::Kind;
use super::proto::{Batch, Leave, Link, Open, Special, Step, frame};
use super::*;
use crate::host::tree::Neighbours;
use crate::seeded;
use crate::volume::Result;

const OPTIONS: ReceiveOptions = ReceiveOptions { neighbours: Neighbours::None, reads_back: true };

/// Returns how much data crossed.
fn pass(
    send: impl FnOnce(&mut Wire) -> Result<()> + Send,
    receive: impl FnOnce(&mut Wire) -> Result<()>,
) -> Result<u64> {
    let (one, other) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| send(&mut Wire::new(one, Arc::default())));
        let mut wire = Wire::new(other, Arc::default());
        receive(&mut wire).map(|()| wire.data_bytes)
    })
}

fn pass_tree(source: &Path, copy: &Path, earlier: Option<&Path>) -> u64 {
    fs::create_dir(copy).unwrap();
    let open = |path| File::open(path).unwrap();
    pass(|wire| send_tree(wire, &open(source)), |wire| receive_tree(wire, &open(copy), earlier.map(open), OPTIONS))
        .unwrap()
}

/// GNU tar is the judge: names, contents, links, owners, modes, times and extended attributes.
fn as_tar(folder: &Path) -> Vec<u8> {
    let options = ["-c", "--sort=name", "--xattrs", "--format=pax", "--pax-option=delete=atime,delete=ctime", "."];
    let output = Command::new("tar").args(options).current_dir(folder).output().unwrap();
    assert!(output.status.success());
    output.stdout
}

#[derive(Clone, Debug)]
enum Change {
    Write(String, u64, usize, u8),
    Resize(String, u64),
    Folder(String),
    Remove(String),
    Rename(String, String),
    Link(String, String),
    Symlink(String),
    Mark(String, bool),
}

impl Change {
    fn any() -> impl Strategy<Value = Self> {
        let path = || "[ab](/[ab]){0,2}";
        prop_oneof![
            4 => (path(), 0..600_000u64, 0..400_000usize, 0..3u8).prop_map(|(a, b, c, d)| Self::Write(a, b, c, d)),
            1 => (path(), 0..900_000u64).prop_map(|(path, length)| Self::Resize(path, length)),
            2 => path().prop_map(Self::Folder),
            1 => path().prop_map(Self::Remove),
            1 => (path(), path()).prop_map(|(from, to)| Self::Rename(from, to)),
            2 => (path(), path()).prop_map(|(from, to)| Self::Link(from, to)),
            1 => path().prop_map(Self::Symlink),
            1 => (path(), any::<bool>()).prop_map(|(path, is_set)| Self::Mark(path, is_set)),
        ]
    }

    fn apply(&self, root: &Path) -> std::io::Result<()> {
        let open = |path| File::options().write(true).create(true).truncate(false).open(root.join(path));
        match self {
            Self::Write(path, offset, length, byte) => open(path)?.write_all_at(&vec![*byte; *length], *offset),
            Self::Resize(path, length) => open(path)?.set_len(*length),
            Self::Folder(path) => fs::create_dir_all(root.join(path)),
            Self::Remove(path) => fs::remove_file(root.join(path)).or_else(|_| fs::remove_dir_all(root.join(path))),
            Self::Rename(from, to) => fs::rename(root.join(from), root.join(to)),
            Self::Link(from, to) => fs::hard_link(root.join(from), root.join(to)),
            Self::Symlink(path) => symlink("no/such/place", root.join(path)),
            Self::Mark(path, true) => {
                Ok(rustix::fs::setxattr(root.join(path), "user.mark", b"1", rustix::fs::XattrFlags::empty())?)
            }
            Self::Mark(path, false) => Ok(rustix::fs::removexattr(root.join(path), "user.mark")?),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn after_any_changes_a_pass_makes_the_trees_equal_and_the_next_sends_nothing(
        rounds in prop::collection::vec(prop::collection::vec(Change::any(), 0..12), 3),
    ) {
        let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (source, mut earlier) = (home.path().join("source"), None);
        fs::create_dir(&source).unwrap();
        for (round, changes) in rounds.iter().enumerate() {
            // Many make no sense in the tree as it is, and those change nothing.
            changes.iter().for_each(|change| drop(change.apply(&source)));
            let copy = home.path().join(round.to_string());
            pass_tree(&source, &copy, earlier.as_deref());
            prop_assert!(as_tar(&source) == as_tar(&copy));
            earlier.replace(copy).iter().for_each(|old| fs::remove_dir_all(old).unwrap());
        }
        let (sent, has_links) = (pass_tree(&source, &home.path().join("last"), earlier.as_deref()), rounds.concat().iter().any(|it| matches!(it, Change::Link(..))));
        // A file with several names may be met first under another of them.
        prop_assert!(sent == 0 || has_links);
    }
}

#[test]
fn of_an_image_only_the_data_is_sent_and_then_only_the_changes() {
    let (source, copy) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    let run =
        |is_blank| pass(|wire| send_file(wire, &source), |wire| receive_file(wire, &copy, is_blank, OPTIONS)).unwrap();
    let read = |file: &File| {
        let mut all = vec![0; 32 << 20];
        file.read_exact_at(&mut all, 0).map(|()| all).unwrap()
    };
    rustix::fs::fallocate(&source, rustix::fs::FallocateFlags::empty(), 0, 32 << 20).unwrap();
    source.write_all_at(&vec![7; 5 << 20], 1 << 20).unwrap();
    assert_eq!(run(true), 5 << 20);

    source.write_all_at(b"changed", 2 << 20).unwrap();
    source.write_all_at(&vec![0; 1 << 20], 3 << 20).unwrap();
    crate::host::space::punch_hole(&source, 5 << 20..6 << 20).unwrap();
    copy.write_all_at(b"rot", 4 << 20).unwrap();

    assert_eq!(run(false), 2 * chunks::CHUNK as u64);
    assert!(read(&source) == read(&copy));
    assert_eq!(run(false), 0);
}

#[test]
fn a_tree_of_many_batches_arrives_whole() {
    let home = tempfile::tempdir().unwrap();
    let source = home.path().join("source");
    for number in 0..700 {
        let folder = source.join((number % 7).to_string());
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(number.to_string()), [1; 100])).unwrap();
    }

    assert_eq!(pass_tree(&source, &home.path().join("copy"), None), 70_000);
    assert!(as_tar(&source) == as_tar(&home.path().join("copy")));
}

#[test]
fn no_step_of_a_peer_leads_out_of_the_copy() {
    let home = tempfile::tempdir().unwrap();
    let secret = home.path().join("secret");
    fs::write(&secret, "kept").unwrap();
    let attributes = Some(proto::Attributes { mode: 0o120_777, ..Default::default() });
    let up =
        || Kind::Special(Special { name: "up".into(), attributes: attributes.clone(), target: "..".into(), device: 0 });
    let open = |name: &str| Kind::Open(Open { name: name.into(), length: 0 });
    let link = |path: [&str; 2]| Kind::Link(Link { name: "new".into(), path: path.map(Into::into).into() });
    let leave = || Kind::Leave(Leave::default());
    let attempts = [
        vec![open("../secret")],
        vec![Kind::Enter("..".into()), open("secret")],
        vec![leave(), leave(), open("secret")],
        vec![up(), Kind::Enter("up".into()), open("secret")],
        vec![up(), link(["up", "secret"]), leave()],
        vec![link(["..", "secret"]), leave()],
    ];
    for (number, steps) in attempts.into_iter().enumerate() {
        let copy = home.path().join(number.to_string());
        fs::create_dir(&copy).unwrap();
        let batch = Batch { steps: steps.into_iter().map(|kind| Step { kind: Some(kind) }).collect(), is_last: true };

        let outcome = pass(
            |wire| wire.send(frame::Kind::Batch(batch)).and_then(|()| wire.receive().map(drop)),
            |wire| receive_tree(wire, &File::open(&copy).unwrap(), None, OPTIONS),
        );

        assert!(outcome.is_err(), "{number}");
        assert_eq!((fs::read(&secret).unwrap(), secret.metadata().unwrap().nlink()), ("kept".into(), 1));
    }
}
