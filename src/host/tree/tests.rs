//! Copies and removals on real filesystems. They need root.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::listing::Listing;
use super::*;
use crate::archive::{Writer, pack};
use crate::host::Progress;

/// A folder that holds `from/` and `to/`, in a mount namespace that belongs to the test's thread.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        // SAFETY: the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("run the tests as root");
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let scratch = Self(tempfile::tempdir().unwrap());
        // One lazy unmount of this takes away whatever a test mounts.
        mount::mount_bind(scratch.0.path(), scratch.0.path()).unwrap();
        scratch.sh("mkdir from to");
        scratch
    }

    fn on(filesystem: &str) -> Self {
        let scratch = Self::new();
        if filesystem == "ramfs" {
            mount::mount("none", scratch.0.path(), "ramfs", MountFlags::empty(), None).unwrap();
        } else {
            scratch.sh(&format!("truncate -s 320M disk; mkfs.{filesystem} -q disk; mount -o loop disk \"$PWD\""));
        }
        scratch.sh("mkdir from to");
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self, name: &str) -> File {
        File::open(self.path(name)).unwrap()
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(self.0.path()).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {errors} (needs acl, e2fsprogs, xfsprogs and btrfs-progs)");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn copy(&self) -> Fingerprint {
        self.copy_with(Neighbours::Some, &Progress::default()).unwrap()
    }

    fn copy_with(&self, neighbours: Neighbours, progress: &Progress) -> crate::host::Result<Fingerprint> {
        copy_reporting(self.open("from").as_fd(), self.open("to").as_fd(), neighbours, progress)
    }

    fn usage(&self) -> Used {
        usage(self.open("from").as_fd()).unwrap()
    }

    fn fingerprint(&self) -> Fingerprint {
        fingerprint(self.open("from").as_fd()).unwrap()
    }

    fn remove(&self, name: &str) -> crate::host::Result<()> {
        remove(self.open(".").as_fd(), name.as_ref(), &Progress::default())
    }

    fn listing(&self, folder: &str) -> String {
        self.sh(&format!(
            "cd {folder}; find . -printf '%p %y %m %U:%G %n %T@ %l\\n' | sort
             find . -type f -exec cksum {{}} + | sort; find . -type c -exec stat -c %t:%T {{}} +
             find . ! -type l | sort | xargs getfacl -n"
        ))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        while mount::unmount(self.0.path(), UnmountFlags::DETACH).is_ok() {}
    }
}

fn xattr(path: &Path, name: &str) -> Vec<u8> {
    let mut value = vec![0; 4096];
    let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
    value[..length].to_vec()
}

#[test]
fn a_copy_keeps_everything_that_a_workload_can_see() {
    // Version 2, effective, CAP_NET_RAW.
    let capability = [[1, 0, 0, 2], [0, 0x20, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    let xattrs = [
        ("setuid", "security.capability", &capability[..]),
        ("a/old", "user.long", &[7; 300]),
        ("a", "user.empty", b""),
        (".", "user.root", b"top"),
        ("link", "trusted.link", b"on the link"),
        ("fifo", "trusted.fifo", b"on the fifo"),
    ];
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let scratch = Scratch::on(filesystem);
        scratch.sh("setfacl -m d:u:99:rwx,u:99:rwx to; cd from; mkdir -p a/b shut
             echo old > a/old; ln a/old a/b/second; ln a/old third; echo run > setuid; : > empty
             truncate -s 100M sparse; echo middle >> sparse; truncate -s 200M sparse
             ln -s /etc link; ln -s nowhere dangling; mkfifo fifo; ln fifo fifo2; mknod null c 1 3
             chown -h 12:34 . setuid link fifo a; chmod 6755 setuid; chmod 2770 .; chmod 0 shut
             setfacl -m u:56:r a/old fifo; setfacl -m d:g:78:rx a");
        std::os::unix::net::UnixListener::bind(scratch.path("from/socket")).unwrap();
        for (path, name, value) in xattrs {
            rustix::fs::lsetxattr(scratch.path("from").join(path), name, value, rustix::fs::XattrFlags::empty())
                .unwrap();
        }
        scratch.sh("cd from; touch -h -d @1000000000.123456789 . a a/old link fifo");

        assert_eq!(scratch.copy(), scratch.fingerprint());

        let atimes = scratch.sh("stat -c %.9X from from/a from/a/old to to/a to/a/old to/link");
        assert_eq!(atimes, "1000000000.123456789\n".repeat(7), "{filesystem}");
        assert_eq!(scratch.listing("to"), scratch.listing("from"), "{filesystem}");
        assert!(fs::metadata(scratch.path("to/sparse")).unwrap().blocks() < 1000);
        for (path, name, value) in xattrs {
            assert_eq!(xattr(&scratch.path("to").join(path), name), value, "{name} on {filesystem}");
        }
    }
}

#[test]
fn every_kind_of_change_alters_the_fingerprint() {
    let changes = ["echo new > a/f", "chmod 600 a/f", "mv a/f a/g", "rm a/f", "touch a/h", "ln a/f h", "chown 1 ."];
    for change in changes {
        let scratch = Scratch::new();
        scratch.sh("mkdir from/a; echo old > from/a/f");
        let copied = scratch.copy();
        assert_eq!(copied, scratch.fingerprint());
        scratch.sh(&format!("cd from; {change}"));
        assert_ne!(copied, scratch.fingerprint(), "{change}");
    }
}

#[test]
fn a_store_into_a_mapped_file_alters_the_fingerprint() {
    let overlay = "mkdir lower upper work; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none from";
    for cover in ["true", "mount -t tmpfs none from", "mount -t ramfs none from", overlay] {
        let scratch = Scratch::on("xfs");
        scratch.sh(cover);
        expect_a_mapped_store_to_show(&scratch, cover);
    }
}

fn expect_a_mapped_store_to_show(scratch: &Scratch, case: &str) {
    let file = File::create_new(scratch.path("from/mapped")).unwrap();
    file.set_len(4096).unwrap();
    scratch
        .sh("mount -t tmpfs none to; cd from; echo a >sparse; truncate -s 2M sparse; echo b >>sparse; ln sparse link");
    // SAFETY: the mapping is new and checked, and only its first byte is written before it is unmapped.
    let copied = unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 4096, libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(page, libc::MAP_FAILED);
        page.cast::<u8>().write_volatile(1);
        let copied = scratch.copy();
        let packed = pack(scratch.open("from").as_fd(), &mut Writer::new(Vec::new(), "test").unwrap()).unwrap();
        assert_eq!([copied, packed], [scratch.fingerprint(); 2], "{case}");
        page.cast::<u8>().write_volatile(2);
        libc::munmap(page, 4096);
        copied
    };
    assert_ne!(copied, scratch.fingerprint(), "{case}");
}

#[test]
fn entries_swapped_for_symlinks_and_fifos_never_lead_outside() {
    let scratch = Scratch::new();
    scratch.sh("mkdir -p outside from/folder/a/b from/other; echo private > outside/file; cd from; echo x > file
         ln -s \"$PWD/../outside\" to-folder; ln -s \"$PWD/../outside/file\" to-file; mkfifo fifo; touch folder/a/b/c");
    let (from, done) = (scratch.open("from"), AtomicBool::new(false));
    let swaps = [("folder/a", "other"), ("folder", "to-folder"), ("file", "to-file"), ("file", "fifo")];
    let copies: crate::host::Result<Vec<_>> = thread::scope(|scope| {
        scope.spawn(|| {
            for (a, b) in swaps.iter().cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                let _ = rustix::fs::renameat_with(&from, *a, &from, *b, RenameFlags::EXCHANGE);
            }
        });
        let copy_to = |round| {
            fs::create_dir(scratch.path(&format!("to/{round}"))).unwrap();
            copy_reporting(
                from.as_fd(),
                scratch.open(&format!("to/{round}")).as_fd(),
                Neighbours::Some,
                &Progress::default(),
            )
        };
        let copies = (0..10).map(copy_to).collect();
        done.store(true, Ordering::Relaxed);
        copies
    });
    copies.unwrap();
    assert_eq!(scratch.sh("grep -rl -D skip private ."), "./outside/file\n");
    scratch.remove("from").unwrap();
    assert_eq!(scratch.sh("cat outside/file"), "private\n");
}

#[test]
fn a_walk_does_not_follow_a_folder_to_where_it_was_moved() {
    let scratch = Scratch::new();
    scratch.sh("mkdir -p from/a/b");
    let mut walk = Walk::new(Entry::open(scratch.open("from").as_fd(), ".").unwrap()).unwrap();
    while let Some(Step::Found(name)) = walk.step().unwrap() {
        walk.enter(&name, walk.open(&name).unwrap().unwrap()).unwrap();
        if name == "b" {
            scratch.sh("mv from/a/b to/");
        }
    }
    assert_eq!(entry::stat(walk.directory()).unwrap().stx_ino, scratch.open("from/a").metadata().unwrap().ino());
}

#[test]
fn a_mount_point_is_copied_empty_and_stops_a_removal() {
    let scratch = Scratch::new();
    scratch.sh("mkdir outside from/mounted; echo kept > outside/file; touch from/file
         mount --bind outside from/mounted; mount --bind outside/file from/file");
    let copied = scratch.copy();
    scratch.sh("touch outside/file outside/new");
    assert_eq!(copied, scratch.fingerprint());
    assert_eq!(scratch.sh("find to -empty | sort"), "to/file\nto/mounted\n");

    let refused = |result: crate::host::Result<()>| assert!(result.unwrap_err().to_string().contains("unmount it"));
    refused(remove(scratch.open("from").as_fd(), "file".as_ref(), &Progress::default()));
    refused(remove(scratch.open("from").as_fd(), "mounted".as_ref(), &Progress::default()));
    scratch.sh("umount from/file");
    refused(scratch.remove("from"));
    assert_eq!(scratch.sh("cat outside/file"), "kept\n");
}

#[test]
fn ten_thousand_levels_are_copied_and_removed_within_1024_descriptors() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) }).unwrap();
    let scratch = Scratch::on("ramfs");
    let down = |folder: OwnedFd| rustix::fs::openat(folder, "d", OFlags::CLOEXEC, Mode::empty()).unwrap();
    let bottom = (0..10_000).fold(OwnedFd::from(scratch.open("from")), |folder, _| {
        rustix::fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
        down(folder)
    });
    rustix::fs::symlinkat("x", &bottom, "first").unwrap();
    rustix::fs::linkat(&bottom, "first", &bottom, "second", rustix::fs::AtFlags::empty()).unwrap();
    drop(bottom);

    assert_eq!(scratch.copy(), scratch.fingerprint());
    let bottom = (0..10_000).fold(OwnedFd::from(scratch.open("to")), |folder, _| down(folder));
    assert_eq!(Entry::open(bottom.as_fd(), "second").unwrap().stat.stx_nlink, 2);
    drop(bottom);

    scratch.remove("from").unwrap();
    scratch.remove("to").unwrap();
    assert_eq!(scratch.sh("ls"), "");
}

#[test]
fn two_threads_can_remove_the_same_tree() {
    let scratch = Scratch::new();
    scratch.sh("cd from; for d in $(seq 40); do mkdir -p $d/a/b; (cd $d/a; touch $(seq 40)); done");
    thread::scope(|scope| {
        scope.spawn(|| scratch.remove("from").unwrap());
        scratch.remove("from").unwrap();
    });
    assert_eq!(scratch.sh("ls"), "to\n");
    scratch.remove("from").unwrap();
}

#[test]
fn immutable_and_append_only_entries_are_removed() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let scratch = Scratch::on(filesystem);
        scratch.sh("cd from; mkdir i a; touch i/i i/a a/plain; chattr +i i/i i .; chattr +a i/a a");
        scratch.remove("from").unwrap();
        assert!(!scratch.path("from").exists());
    }
}

/// A file server may give root no extra rights.
#[test]
fn closed_folders_are_removed_by_a_root_with_no_extra_rights() {
    let scratch = Scratch::new();
    scratch.sh("cd from; for owner in 0 999; do for mode in 0555 0000 0300 0600 0700 0755 1777; do
            mkdir -p $owner-$mode/inner; touch $owner-$mode/file $owner-$mode/inner/file
            chown -R $owner $owner-$mode; chown 1000 $owner-$mode/file; chmod -R $mode $owner-$mode
        done; done; chown 999 .; chmod 0500 .");
    let parent = File::open(scratch.0.path()).unwrap();
    let without_rights = || {
        let mut sets = rustix::thread::capabilities(None).unwrap();
        sets.effective = CapabilitySet::SETUID;
        sets.permitted = CapabilitySet::SETUID;
        rustix::thread::set_capabilities(None, sets).unwrap();
        remove(parent.as_fd(), "from".as_ref(), &Progress::default())
    };

    thread::scope(|scope| scope.spawn(without_rights).join()).unwrap().unwrap();

    assert!(!scratch.0.path().join("from").exists());
}

#[test]
fn only_the_name_of_one_entry_can_be_removed() {
    let scratch = Scratch::new();
    scratch.sh("mkdir from/a");
    for name in ["", ".", "..", "a/", "../to"] {
        assert!(remove(scratch.open("from").as_fd(), name.as_ref(), &Progress::default()).is_err(), "{name:?}");
    }
    assert_eq!(scratch.sh("find . | sort"), ".\n./from\n./from/a\n./to\n");
}

/// Like most FUSE filesystems, ramfs reports a whole file as data.
#[test]
fn a_file_copy_replaces_the_destination_and_keeps_holes() {
    use Method::{Bytes, Reflink};
    for (filesystem, method) in [("ext4", Bytes), ("ramfs", Bytes), ("xfs", Reflink), ("btrfs", Reflink)] {
        let scratch = Scratch::on(filesystem);
        scratch.sh("truncate -s 5000000 a; seq 100000 >> a; truncate -s 9000001 a; yes | head -c 10M > b");
        let destination = File::options().write(true).open(scratch.path("b")).unwrap();
        assert_eq!(copy_file(&scratch.open("a"), &destination).unwrap(), method);
        destination.sync_all().unwrap();
        assert!(destination.metadata().unwrap().blocks() * 512 < 2 << 20, "{filesystem}");
        assert!(copy_file(&scratch.open("b"), &destination).is_err());
        scratch.sh("cmp a b");
    }
}

#[test]
fn a_mirror_catches_up_with_writes_holes_and_reserved_space() {
    use rustix::fs::{FallocateFlags, fallocate};
    const LENGTH: u64 = (16 << 20) + 512;
    let scratch = Scratch::on("xfs");
    let [source, copy] = ["a", "b"].map(|name| File::create_new(scratch.path(name)).unwrap());
    source.set_len(LENGTH).unwrap();
    let mirror = Mirror::new(&source, &copy).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for (round, changes) in [1500, 0, 1, 10, 100, 1000, 3].into_iter().enumerate() {
        for _ in 0..changes {
            let (offset, size) = (random.u64(..LENGTH - 9000), random.u64(1..9000));
            match random.u8(..6) {
                0 => fallocate(&source, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, size).unwrap(),
                1 => fallocate(&source, FallocateFlags::ZERO_RANGE, offset, size).unwrap(),
                _ => source.write_all_at(&vec![random.u8(1..); size as usize], offset).unwrap(),
            }
        }
        source.write_all_at(&[round as u8], LENGTH - 1).unwrap();
        if round % 2 == 1 {
            // Blocks that are shared with a third file are not yet the copy's.
            scratch.sh("cp --reflink=always a other");
        }
        mirror.catch_up().unwrap();
        scratch.sh("cmp a b");
    }
}

#[test]
fn there_is_no_mirror_on_xfs_without_reflinks() {
    let scratch = Scratch::new();
    scratch.sh("truncate -s 320M disk; mkfs.xfs -q -m reflink=0 disk; mount -o loop disk to; truncate -s 1M to/a");
    assert!(Mirror::new(&scratch.open("to/a"), &File::create_new(scratch.path("to/b")).unwrap()).is_none());
}

#[test]
fn many_files_are_copied_whole_whichever_thread_fills_them() {
    let scratch = Scratch::new();
    scratch.sh("cd from; for d in a b c; do mkdir $d; seq 30000 | split -l 100 - $d/; ln $d/aa $d/zz; done
         chown -R 12:34 a; chmod -R 6750 b; setfacl -R -m u:56:r,d:u:78:r c");
    assert_eq!(scratch.copy(), scratch.fingerprint());
    assert_eq!(scratch.listing("to"), scratch.listing("from"));
}

#[test]
fn one_file_that_fails_among_many_fails_the_copy_and_is_named() {
    for position in [0, 20, 50, 99] {
        let scratch = Scratch::on("xfs");
        scratch.sh("cd from; touch $(seq 0 99); mount -t ramfs none ../to");
        // ramfs takes no extended attributes.
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::lsetxattr(scratch.path(&format!("from/{position}")), "user.a", b"", flags).unwrap();
        let error = scratch.copy_with(Neighbours::Some, &Progress::default()).unwrap_err();
        assert!(error.to_string().contains(&format!("copy \"{position}\"")), "{error}");
    }
}

#[test]
fn one_set_byte_anywhere_means_not_blank() {
    let length = (3 << 20) + 1;
    for scratch in [Scratch::new(), Scratch::on("ramfs")] {
        let file = File::create_new(scratch.path("image")).unwrap();
        file.set_len(length).unwrap();
        for offset in [0, 4095, 1 << 20, length - 1] {
            assert!(is_blank(&file).unwrap());
            file.write_all_at(&[1], offset).unwrap();
            assert!(!is_blank(&file).unwrap(), "at {offset}");
            file.write_all_at(&[0], offset).unwrap();
        }
        let unreadable = File::options().write(true).open(scratch.path("image")).unwrap();
        assert!(is_blank(&unreadable).is_err());
    }
}

#[test]
fn a_block_device_is_read_to_its_end_and_one_without_a_disk_is_an_error() {
    let scratch = Scratch::new();
    let name = scratch.sh("truncate -s 2M image; losetup --find --show image");
    let device = File::options().read(true).write(true).open(name.trim()).unwrap();
    // The device now goes away with its last descriptor.
    scratch.sh(&format!("losetup --detach {name}"));
    assert!(is_blank(&device).unwrap());
    device.write_all_at(&[1], (2 << 20) - 1).unwrap();
    assert!(!is_blank(&device).unwrap());
    scratch.sh(&format!("truncate -s 0 image; losetup --set-capacity {name}"));
    assert!(is_blank(&device).is_err());
}

#[test]
fn clearing_zeroes_what_was_there_up_to_a_length_and_fills_no_hole() {
    let scratch = Scratch::new();
    let device = File::create_new(scratch.path("device")).unwrap();
    for offset in [0, 300_000, (4 << 20) - 2] {
        device.write_all_at(b"left", offset).unwrap();
    }

    assert!(clear(&device, 4 << 20, || Err(std::io::ErrorKind::BrokenPipe.into())).is_err());
    clear(&device, 4 << 20, || Ok(())).unwrap();

    assert!(fs::read(scratch.path("device")).unwrap() == [&vec![0; 4 << 20][..], b"ft"].concat());
    assert!(device.metadata().unwrap().blocks() < 1024);
}

#[test]
fn a_listing_in_parts_gives_each_name_once_while_names_are_replaced_and_added() {
    for filesystem in ["ext4", "xfs", "btrfs", "ramfs"] {
        let scratch = Scratch::on(filesystem);
        scratch.sh("cd from; touch $(seq 2000)");
        let folder = Entry::open(scratch.open("from").as_fd(), ".").unwrap();
        let (mut listing, mut seen) = (Listing::of(&folder, 4096).unwrap(), BTreeSet::new());
        while let Some(name) = listing.next(&folder).unwrap() {
            // A late part has the added names too, and its room doubles. All names at once would take 40 KiB.
            assert!(listing.held_bytes() < 30_000, "{filesystem}");
            let path = scratch.path("from").join(&name);
            fs::write(scratch.path("new"), "").unwrap();
            fs::rename(scratch.path("new"), &path).unwrap();
            fs::write(path.with_added_extension("x"), "").unwrap();
            assert!(seen.insert(name), "{path:?} came twice on {filesystem}");
        }
        assert!((1..=2000).all(|number| seen.contains(&OsString::from(number.to_string()))), "{filesystem}");
    }
}

#[test]
fn a_walk_does_not_list_the_rest_of_a_moved_folder_in_another() {
    let scratch = Scratch::on("ramfs");
    // The names are too many for one part.
    scratch.sh("mkdir -p from/a; cd from/a; seq -f %0250g 20000 | xargs mkdir");
    let mut walk = Walk::new(Entry::open(scratch.open("from").as_fd(), ".").unwrap()).unwrap();
    for _ in 0..2 {
        let Some(Step::Found(name)) = walk.step().unwrap() else { panic!("a folder is missing") };
        walk.enter(&name, walk.open(&name).unwrap().unwrap()).unwrap();
    }
    let inner = scratch.path("from").join(walk.trail().collect::<PathBuf>());
    fs::rename(inner, scratch.path("to/inner")).unwrap();
    scratch.sh("mv from/a to/; cd from; touch $(seq 100)");

    while let Some(step) = walk.step().unwrap() {
        assert!(matches!(step, Step::Left(_)));
    }
}

#[test]
fn usage_and_progress_count_as_du_does() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let scratch = Scratch::on(filesystem);
        scratch.sh("cd from; mkdir a b; seq 30000 | split -l 100 - a/; ln a/* b/; seq 500000 > large; ln -s a link
             truncate -s 50M sparse; fallocate -l 1M reserved; sync -f .");
        let du = |flags: &str| -> u64 {
            scratch.sh(&format!("cd from; du -c {flags} * | tail -1 | cut -f1")).trim().parse().unwrap()
        };
        let (used, copied, removed) = (scratch.usage(), Progress::default(), Progress::default());

        scratch.copy_with(Neighbours::Some, &copied).unwrap();

        assert_eq!(used, Used { bytes: du("-B1"), inodes: du("--inodes") }, "{filesystem}");
        assert_eq!(copied.done_and_total().0, used.bytes, "{filesystem}");
        assert_eq!(scratch.listing("to"), scratch.listing("from"), "{filesystem}");
        remove(scratch.open(".").as_fd(), "to".as_ref(), &removed).unwrap();
        assert_eq!(removed.done_and_total().0, 606, "{filesystem}");
    }
}

#[test]
fn hard_links_in_two_subvolumes_are_not_confused() {
    let scratch = Scratch::on("btrfs");
    scratch
        .sh("cd from; btrfs subvolume create a; echo a > a/1; ln a/1 a/2; btrfs subvolume snapshot a b; echo b > b/1");
    scratch.copy();
    assert_eq!(scratch.sh("cat to/*/*"), "a\na\nb\nb\n");
    assert_eq!(scratch.usage().inodes, 4);
}

#[test]
fn a_cancelled_copy_stops_within_a_file() {
    let scratch = Scratch::on("ramfs");
    // ramfs reports holes as data, so this takes minutes to read.
    scratch.sh("echo start > from/large; truncate -s 1T from/large");
    let progress = Progress::default();
    let outcome = thread::scope(|scope| {
        let copy = scope.spawn(|| scratch.copy_with(Neighbours::None, &progress));
        while progress.done_and_total().0 == 0 && !copy.is_finished() {
            thread::yield_now();
        }
        progress.cancel();
        copy.join().unwrap()
    });
    assert_eq!(outcome.unwrap_err().errno(), Some(Errno::CANCELED));
    assert!(fs::metadata(scratch.path("to/large")).unwrap().len() < 1 << 20);
}

#[test]
fn a_cancelled_removal_stops() {
    let (scratch, progress) = (Scratch::new(), Progress::default());
    scratch.sh("cd from; touch $(seq 500)");
    progress.cancel();
    let error = remove(scratch.open(".").as_fd(), "from".as_ref(), &progress).unwrap_err();
    assert_eq!((error.errno(), scratch.usage().inodes), (Some(Errno::CANCELED), 500));
}

#[test]
fn only_a_copy_without_neighbours_may_fill_its_destination() {
    let scratch = Scratch::new();
    scratch.sh("yes | head -c 31M > from/file; mount -t tmpfs -o size=32M none to");
    assert_eq!(scratch.copy_with(Neighbours::Some, &Progress::default()).unwrap_err().errno(), Some(Errno::NOSPC));
    scratch.sh("rm to/file");
    scratch.copy_with(Neighbours::None, &Progress::default()).unwrap();
    scratch.sh("cmp from/file to/file");
}

#[test]
fn a_copy_into_a_new_ext4_replaces_its_lost_and_found_only_with_the_sources() {
    for (script, expected) in [("true", ""), ("mkdir from/lost+found; touch from/lost+found/kept", "kept\n")] {
        let scratch = Scratch::new();
        scratch.sh(&format!("truncate -s 32M disk; mkfs.ext4 -q disk; mount -o loop disk to; {script}"));
        scratch.copy_with(Neighbours::None, &Progress::default()).unwrap();
        assert_eq!(scratch.sh("ls to/lost+found"), expected);
    }
}

#[test]
fn protected_entries_and_mount_points_among_many_files_are_treated_as_when_alone() {
    let scratch = Scratch::on("ext4");
    scratch.sh("echo kept > to/file; cd from; touch $(seq 1000); mkdir -p a/b mounted; touch a/b/c $(seq 1001 2000)
         chattr +i 500 a/b/c; ln -s ../to link; mount --bind ../to mounted");
    assert!(scratch.remove("from").unwrap_err().to_string().contains("unmount it"));
    scratch.sh("umount from/mounted");
    scratch.remove("from").unwrap();
    assert_eq!(scratch.sh("ls; cat to/file"), "lost+found\nto\nkept\n");
}
