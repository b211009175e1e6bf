//! What a workload finds on a volume: its owner, its filesystem and its figures.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::commands::transfer::import;
use crate::harness::*;
use crate::hcloud::cloud::{FIRST, Orchestrate, in_cloud};

fn sparse(name: &str, kind: Kind) -> NewVolume {
    NewVolume::new(name, kind).parameter("type", "image").parameter("preallocate", "false")
}

fn reserved(name: &str, kind: Kind) -> NewVolume {
    NewVolume::new(name, kind).parameter("type", "image").parameter("preallocate", "true")
}

fn directory(name: &str) -> NewVolume {
    NewVolume::new(name, Kind::Directory).parameter("type", "directory")
}

fn mounted(driver: &Driver, wish: NewVolume) -> Result<(Volume, PathBuf)> {
    let volume = driver.create_with(wish)?;
    let target = driver.mount(&volume)?;
    Ok((volume, target))
}

fn owner_of(path: &Path) -> Result<(u32, u32, u32)> {
    let status = fs::metadata(path)?;
    Ok((status.uid(), status.gid(), status.mode() & 0o7777))
}

fn allocated(image: &Path) -> Result<i64> {
    Ok((fs::metadata(image)?.blocks() * 512).try_into()?)
}

fn fill(path: &Path, bytes: i64) -> Result<()> {
    fs::write(path, vec![1; bytes.try_into()?])?;
    Ok(File::open(path)?.sync_all()?)
}

/// The message of the volume's condition, if that is abnormal.
fn problem(driver: &Driver, volume: &Volume, path: &Path) -> Result<Option<String>> {
    let condition = driver.stats(volume, path)?.volume_condition.context("no condition")?;
    Ok(condition.abnormal.then_some(condition.message))
}

mod owners {
    use super::*;
    use crate::commands::Outcome;

    test_each_kind!(a_new_root_is_open_to_all_until_the_workload_closes_it: Ext4, Xfs, Btrfs);
    fn a_new_root_is_open_to_all_until_the_workload_closes_it(sandbox: &Sandbox, kind: Kind) -> Result<()> {
        let driver = sandbox.driver().start()?;
        let (volume, target) = mounted(&driver, sparse("data", kind))?;
        assert_eq!(owner_of(&target)?, (0, 0, 0o777));

        cmd!("chmod", "755", target)?;
        driver.unmount(&volume)?;

        assert_eq!(owner_of(&driver.mount(&volume)?)?, (0, 0, 0o755));
        Ok(())
    }

    #[test]
    fn a_filesystem_that_a_workload_made_on_the_raw_device_keeps_its_root() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (raw, device) = mounted(&driver, sparse("data", Kind::Block))?;
            write_payload(&sandbox.folder("files")?, "private")?;
            cmd!("mkfs.ext4", "-q", "-d", sandbox.path("files"), device)?;
            driver.unmount(&raw)?;

            assert_eq!(owner_of(&driver.mount(&Volume::with_id(&raw.id, Kind::Ext4))?)?, (0, 0, 0o755));
            Ok(())
        })
    }

    #[test]
    fn an_import_keeps_the_mode_of_its_archives_root() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (files, archive) = (sandbox.folder("files")?, sandbox.path("files.tar"));
            cmd!("chmod", "755", files)?;
            cmd!("tar", "-cf", archive, "-C", files, ".")?;

            let flags = ["--size=32MiB", "--type=image", "--parameter=preallocate=true"];
            let report = import(&driver, "data", &archive).args(flags).json()?;

            let volume = Volume::with_id(report["id"].as_str().context("no id")?, Kind::Ext4);
            assert_eq!(owner_of(&driver.mount(&volume)?)?, (0, 0, 0o755));
            Ok(())
        })
    }

    #[test]
    fn a_raw_device_takes_its_owner_and_leaves_the_file_in_dev_alone() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let cases = [
                (&[("uid", "999")][..], (999, 0, 0o600)),
                (&[("gid", "998")], (0, 998, 0o660)),
                (&[("uid", "999"), ("gid", "998"), ("mode", "0640")], (999, 998, 0o640)),
            ];
            for (parameters, owner) in cases {
                let wish = parameters
                    .iter()
                    .fold(sparse("data", Kind::Block), |wish, (name, value)| wish.parameter(name, value));
                let (volume, writer) = mounted(&driver, wish)?;
                write_payload(&writer, "data")?;
                let reader = driver.publish_read_only(&volume, "reader")?;

                for target in [&writer, &reader] {
                    assert_eq!(owner_of(target)?, owner);
                    let shared = Path::new("/dev").join(mounts_at(target)?[0].root.strip_prefix("/")?);
                    assert_eq!(fs::metadata(&shared)?.rdev(), fs::metadata(target)?.rdev());
                    assert!(!matches!(owner_of(&shared)?, (999, ..) | (_, 998, _)));
                    expect_payload(target, "data")?;
                    assert_eq!(driver.stats(&volume, target)?.usage[0].total, Kind::Block.small_size());
                }
                write_payload(&reader, "refused").expect_err("the view is read-only");
                driver.publish(&volume, "pod")?;
                driver.delete(&volume).assert_fails(Code::FailedPrecondition, "in use");
                driver.unpublish(&volume, &reader)?;
                driver.unmount(&volume)?;
                driver.expect_nothing_attached(sandbox)?;
                driver.delete(&volume)?;
            }
            Ok(())
        })
    }
}

mod figures {
    use super::*;

    #[test]
    fn a_directory_reports_its_own_use_and_is_abnormal_past_its_size() -> Result<()> {
        sandbox(|sandbox| {
            let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
            let driver = sandbox.driver().pool(disk.path()).start()?;
            let (volume, target) = mounted(&driver, directory("data").size(10 * MIB))?;
            let (_, neighbour) = mounted(&driver, directory("neighbour").size(10 * MIB))?;
            let bytes = || -> Result<_> {
                Ok(driver.stats(&volume, &target)?.usage.first().map(|row| (row.total, row.used, row.available)))
            };
            fill(&neighbour.join("file"), 8 * MIB)?;
            fill(&target.join("file"), 3 * MIB)?;

            assert_eq!(bytes()?, Some((10 * MIB, 3 * MIB, 7 * MIB)));
            assert_eq!(driver.stats(&volume, &target)?.usage[1].used, 1);
            assert_eq!(problem(&driver, &volume, &target)?, None);

            fill(&neighbour.join("more"), disk.free()? - 2 * MIB)?;
            assert_eq!(bytes()?, Some((10 * MIB, 3 * MIB, 2 * MIB)));

            fs::remove_file(neighbour.join("more"))?;
            fill(&target.join("more"), 9 * MIB)?;
            assert_eq!(bytes()?, Some((10 * MIB, 12 * MIB, 0)));
            assert!(problem(&driver, &volume, &target)?.context("it is healthy")?.contains("more than its size"));

            driver.expand(&volume, 20 * MIB)?;
            assert_eq!(bytes()?, Some((20 * MIB, 12 * MIB, 8 * MIB)));
            assert_eq!(problem(&driver, &volume, &target)?, None);
            Ok(())
        })
    }

    #[test]
    fn a_slow_measurement_holds_up_neither_stats_nor_an_unmount_and_ends_with_the_mount() -> Result<()> {
        sandbox(|sandbox| {
            let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
            let mut driver = sandbox.driver().pool(disk.path()).start()?;
            let (volume, target) = mounted(&driver, directory("data"))?;
            let slow = driver.content(&volume).join("slow");
            fs::create_dir(&slow)?;
            driver.terminate()?;
            // Only the listing of a folder that is known by this path is delayed.
            let strace = ["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=getdents64", "-P", "/slow"];
            let delay = ["-e", "inject=getdents64:delay_enter=100s"];
            let driver = driver.settings().wrapper(strace).wrapper(delay).start()?;

            assert!(driver.stats(&volume, &target)?.usage.is_empty());
            driver.unmount(&volume)?;

            fs::remove_dir(&slow)?;
            let target = driver.mount(&volume)?;
            fill(&target.join("file"), MIB)?;
            wait_until("the new mount is measured", || {
                Ok(driver.stats(&volume, &target)?.usage.first().is_some_and(|row| row.used == MIB))
            })
        })
    }
}

mod space {
    use super::*;

    test_each_kind!(a_sparse_image_gives_deleted_files_back_to_its_pool: Ext4, Xfs, Btrfs);
    fn a_sparse_image_gives_deleted_files_back_to_its_pool(sandbox: &Sandbox, kind: Kind) -> Result<()> {
        let driver = sandbox.driver().start()?;
        let (volume, target) = mounted(&driver, sparse("data", kind).size(320 * MIB))?;
        fill(&target.join("file"), 40 * MIB)?;
        let before = allocated(&driver.image(&volume))?;

        fs::remove_file(target.join("file"))?;

        wait_until("the pool has the space back", || {
            rustix::fs::syncfs(File::open(&target)?)?;
            Ok(allocated(&driver.image(&volume))? < before - 30 * MIB)
        })
    }

    // The last release staged sparse images without `discard`, as this does.
    test_each_kind!(an_image_that_was_staged_without_discards_is_published_as_it_is: Ext4, Xfs, Btrfs);
    fn an_image_that_was_staged_without_discards_is_published_as_it_is(sandbox: &Sandbox, kind: Kind) -> Result<()> {
        let driver = sandbox.driver().start()?;
        let volume = driver.create_with(sparse("data", kind))?;
        driver.stage(&volume.clone().mount_flags(&["nodiscard"]))?;

        let target = driver.mount(&volume)?;

        assert!(!mounts_at(&target)?[0].has_option("discard"));
        write_payload(&target, "data")
    }

    #[test]
    fn an_attached_disk_is_not_mounted_with_discards() -> Result<()> {
        in_cloud(|cloud| {
            let driver = cloud.driver(FIRST)?;
            let target = driver.bring_up(&driver.provision("data")?)?;

            assert!(!mounts_at(&target)?[0].has_option("discard"));
            Ok(())
        })
    }

    test_each_kind!(a_reserved_image_keeps_its_blocks_through_small_writes_deletes_and_growth: Ext4, Xfs, Btrfs);
    fn a_reserved_image_keeps_its_blocks_through_small_writes_deletes_and_growth(
        sandbox: &Sandbox,
        kind: Kind,
    ) -> Result<()> {
        let driver = sandbox.driver().start()?;
        // With this flag, ext4 zeroes a short unwritten extent when a part of it is written.
        let flags: &[&str] = if kind == Kind::Ext4 { &["dioread_lock"] } else { &[] };
        let (volume, target) = mounted(&driver, reserved("data", kind).mount_flags(flags))?;
        let expect_reserved = |size| allocated(&driver.image(&volume)).map(|found| assert!(found >= size, "{found}"));

        for number in 0..64 {
            let file = File::create_new(target.join(number.to_string()))?;
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, 32 << 10)?;
            file.write_all_at(&[1; 4096], 0)?;
        }
        fill(&target.join("file"), 8 * MIB)?;
        fs::remove_file(target.join("file"))?;
        rustix::fs::syncfs(File::open(&target)?)?;
        expect_reserved(kind.small_size())?;
        // Newer kernels punch no holes once a loop device takes no discards, so check that none is asked for.
        if kind == Kind::Ext4 {
            assert!(mounts_at(&target)?[0].has_option("noinit_itable"));
            assert!(cmd!("filefrag", "-v", target.join("5"))?.contains("unwritten"));
        }

        driver.unmount(&volume)?;
        driver.expand(&volume, 512 * MIB)?;
        assert!(visible_size(&driver.mount(&volume)?)? > 400 * MIB);
        driver.unmount(&volume)?;
        expect_reserved(512 * MIB)?;
        check_filesystem(&driver.image(&volume), kind)
    }

    #[test]
    fn a_small_btrfs_gets_all_the_growth_that_it_is_granted() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (volume, target) = mounted(&driver, sparse("data", Kind::Btrfs).size(128 * MIB))?;
            driver.node_expand(&volume, &target, 128 * MIB)?;

            let granted = driver.expand(&volume, 200 * MIB)?.capacity_bytes;
            driver.node_expand(&volume, &target, 200 * MIB)?;

            assert_eq!((granted, visible_size(&target)?), (256 * MIB, 256 * MIB));
            Ok(())
        })
    }

    #[test]
    fn a_btrfs_that_the_last_release_grew_too_little_names_the_size_that_works() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (volume, target) = mounted(&driver, sparse("data", Kind::Btrfs).size(128 * MIB))?;
            cmd!("truncate", "--size=200M", driver.image(&volume))?;

            driver.node_expand(&volume, &target, 200 * MIB).assert_fails(Code::FailedPrecondition, "less than 256");
            Ok(())
        })
    }
}

mod formats {
    use super::*;

    /// Formats a volume, and returns what a tool says of its image.
    fn described(driver: &Driver, wish: NewVolume, tool: &str) -> Result<String> {
        let (volume, _) = mounted(driver, wish)?;
        driver.unmount(&volume)?;
        cmd!("sh", "-c", format!(r#"{tool} "$0""#), driver.image(&volume))
    }

    fn with_options(kind: Kind, options: &str) -> NewVolume {
        sparse(options, kind).parameter("fsFormatOptions", options)
    }

    #[test]
    fn ext4_has_the_same_features_whatever_the_defaults_of_mkfs() -> Result<()> {
        const FEATURES: &str = "has_journal ext_attr resize_inode dir_index filetype extent 64bit flex_bg sparse_super \
            large_file huge_file dir_nlink extra_isize metadata_csum\n";
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (odd, newer) = (sandbox.path("odd.conf"), sandbox.path("newer.conf"));
            fs::write(&odd, "[defaults]\ninode_size = 128\n[fs_types]\next4 = {\nfeatures = fast_commit\n}\n")?;
            fs::write(
                &newer,
                "[fs_types]\next4 = {\nfeatures = has_journal,metadata_csum,metadata_csum_seed,orphan_file\n}\n",
            )?;
            cmd!("mount", "--bind", odd, "/etc/mke2fs.conf")?;

            let plain = described(&driver, sparse("plain", Kind::Ext4), "dumpe2fs -h")?;
            assert!(plain.contains(FEATURES) && plain.contains("extra isize"), "{plain}");

            let _mkfs = driver.script_tool("mkfs.ext4", &format!(r#"MKE2FS_CONFIG={newer:?} exec "$real" "$@""#))?;
            assert!(described(&driver, sparse("newer", Kind::Ext4), "dumpe2fs -h")?.contains(FEATURES));
            let chosen = described(&driver, with_options(Kind::Ext4, "-O ^huge_file,inline_data"), "dumpe2fs -h")?;
            assert!(chosen.contains(" inline_data sparse_super large_file dir_nlink "), "{chosen}");
            Ok(())
        })
    }

    #[test]
    fn xfs_gets_a_feature_of_later_kernels_only_when_it_is_asked_for() -> Result<()> {
        const NEWER: &str =
            r#"case "$*" in *nrext64=*|*options=*) ;; *) set -- -i nrext64=1 "$@";; esac; exec "$real" "$@""#;
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let _mkfs = driver.script_tool("mkfs.xfs", NEWER)?;
            cmd!("mount", "-t", "tmpfs", "presets", "/usr/share/xfsprogs/mkfs")?;
            fs::write("/usr/share/xfsprogs/mkfs/newer.conf", "[inode]\nnrext64=1\n")?;

            for (options, expected) in [
                ("-L plain", "nrext64=0"),
                ("-f -i size=1024", "nrext64=0"),
                ("-i size=1024,nrext64=1", "nrext64=1"),
                ("-c options=/usr/share/xfsprogs/mkfs/newer.conf", "nrext64=1"),
            ] {
                let found = described(&driver, with_options(Kind::Xfs, options), "xfs_db -r -c info")?;
                assert!(found.contains(expected), "{options}: {found}");
            }
            Ok(())
        })
    }

    #[test]
    fn btrfs_gets_a_feature_of_later_kernels_only_when_it_is_asked_for() -> Result<()> {
        // This mkfs claims that one of its defaults needs Linux 6.1, as block-group-tree does.
        const NEWER: &str = r#"case "$*" in
            *list-all*) "$real" "$@" 2>&1 | sed '/^no-holes/s/compat=3.14/compat=6.1/' >&2;;
            *) exec "$real" "$@";;
        esac"#;
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let _mkfs = driver.script_tool("mkfs.btrfs", NEWER)?;

            for (options, has_it) in [("-L plain", false), ("-O no-holes", true)] {
                let found =
                    described(&driver, with_options(Kind::Btrfs, options), "btrfs inspect-internal dump-super")?;
                assert_eq!((found.contains("NO_HOLES"), found.contains("SKINNY_METADATA")), (has_it, true), "{found}");
            }
            Ok(())
        })
    }

    #[test]
    fn a_users_options_add_to_the_defaults() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            for options in ["-i 4096", "-T news -E stride=4", "-Ediscard,nodiscard -i4096"] {
                let wish = reserved(options, Kind::Ext4).size(128 * MIB).parameter("fsFormatOptions", options);
                let (volume, target) = mounted(&driver, wish)?;

                let found = rustix::fs::statvfs(&target)?;
                assert!(found.f_bsize == 4096 && found.f_ffree >= found.f_bavail, "{options}");
                assert!(allocated(&driver.image(&volume))? >= 128 * MIB);
            }
            Ok(())
        })
    }

    #[test]
    fn the_inode_tables_and_the_journal_of_a_reserved_ext4_are_not_written() -> Result<()> {
        sandbox(|sandbox| {
            let disk = sandbox.disk("disk", "xfs", 4 * GIB)?;
            let driver = sandbox.driver().pool(disk.path()).start()?;
            let before = allocated(disk.image()?)?;

            let (volume, _) = mounted(&driver, reserved("data", Kind::Ext4).size(GIB))?;
            driver.unmount(&volume)?;

            let written = allocated(disk.image()?)? - before;
            assert!(written < 4 * MIB, "{written} bytes were written");
            check_filesystem(&driver.image(&volume), Kind::Ext4)
        })
    }
}

mod freezes {
    use super::*;

    test_each_kind!(a_frozen_volume_is_reported_until_its_unstage_thaws_it: Ext4, Xfs, Btrfs);
    fn a_frozen_volume_is_reported_until_its_unstage_thaws_it(sandbox: &Sandbox, kind: Kind) -> Result<()> {
        let driver = sandbox.driver().start()?;
        let (volume, target) = mounted(&driver, sparse("data", kind).mount_flags(&["noatime", "nodiratime"]))?;
        let reader = driver.publish_read_only(&volume, "reader")?;
        let accessed = fs::metadata(&target)?.accessed()?;
        assert_eq!(problem(&driver, &volume, &reader)?, None);
        assert!(kind == Kind::Btrfs || fs::metadata(&target)?.accessed()? == accessed, "the stats wrote to it");

        cmd!("fsfreeze", "--freeze", target)?;
        assert!(problem(&driver, &volume, &reader)?.context("it is healthy")?.contains("frozen"));
        driver.unpublish(&volume, &reader)?;
        driver.unpublish(&volume, &target)?;
        assert!(is_frozen(&driver.staging(&volume))?);

        driver.unstage(&volume)?;
        driver.expect_nothing_attached(sandbox)?;
        let target = driver.mount(&volume)?;
        assert!(!is_frozen(&target)?);
        assert_eq!(problem(&driver, &volume, &target)?, None);
        Ok(())
    }

    #[test]
    fn a_volume_without_a_journal_or_without_access_times_is_not_taken_for_frozen() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let wish = sparse("data", Kind::Ext4).parameter("fsFormatOptions", "-O ^has_journal");
            let (volume, target) = mounted(&driver, wish)?;
            assert_eq!(problem(&driver, &volume, &target)?, None);

            cmd!("chattr", "+A", target)?;
            assert_eq!(problem(&driver, &volume, &target)?, None);
            Ok(())
        })
    }

    #[test]
    fn a_volume_that_was_unmounted_while_frozen_is_thawed_by_its_next_stage() -> Result<()> {
        sandbox(|sandbox| {
            let driver = sandbox.driver().start()?;
            let (volume, target) = mounted(&driver, sparse("data", Kind::Ext4))?;
            cmd!("fsfreeze", "--freeze", target)?;
            cmd!("umount", target, driver.staging(&volume))?;

            assert!(!is_frozen(&driver.mount(&volume)?)?);
            Ok(())
        })
    }

    #[test]
    fn a_disk_that_is_not_staged_is_thawed_by_its_last_unpublish() -> Result<()> {
        in_cloud(|cloud| {
            let driver = cloud.driver(FIRST)?;
            let volume = driver.provision("data")?;
            let first = driver.bring_up(&volume)?;
            let second = driver.mount_with(driver.mount_request(&volume, "second"))?;
            let outside = File::open(&second)?;
            cmd!("fsfreeze", "--freeze", first)?;

            driver.unpublish(&volume, &first)?;
            assert!(is_frozen(&second)?);

            // The open folder keeps the mount, so that the thaw can be seen.
            driver.unpublish(&volume, &second).expect_err("it is busy");
            assert!(!is_frozen(&second)?);
            drop(outside);
            Ok(driver.unpublish(&volume, &second)?)
        })
    }

    #[test]
    fn the_unstage_of_a_directory_does_not_thaw_its_pool() -> Result<()> {
        sandbox(|sandbox| {
            let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
            let driver = sandbox.driver().pool(disk.path()).start()?;
            let (volume, _) = mounted(&driver, directory("data").size(MIB))?;
            driver.unpublish(&volume, &driver.target(&volume, "pod"))?;
            cmd!("fsfreeze", "--freeze", disk.path())?;

            let unstage = driver.spawn(driver.unstage_request(&volume));
            wait_until("it is unmounted", || Ok(mounts_at(&driver.staging(&volume))?.is_empty()))?;

            cmd!("fsfreeze", "--unfreeze", disk.path())?;
            Ok(unstage.wait().map(drop)?)
        })
    }
}

mod inner_mounts {
    use super::*;

    fn share(folder: &Path) -> Result<()> {
        cmd!("mount", "--bind", folder, folder)?;
        cmd!("mount", "--make-shared", folder).map(drop)
    }

    // The driver has a mount namespace of its own, and the mounts are made in the caller's.
    test_each_kind!(mounts_inside_a_volume_go_with_it_and_their_sources_stay: Directory, Ext4);
    fn mounts_inside_a_volume_go_with_it_and_their_sources_stay(sandbox: &Sandbox, kind: Kind) -> Result<()> {
        let (kubelet, other) = (sandbox.folder("kubelet")?, sandbox.folder("other")?);
        [&kubelet, &other].into_iter().try_for_each(|folder| share(folder))?;
        cmd!("mount", "--mkdir", "-t", "tmpfs", "tmpfs", other.join("below"))?;
        write_payload(&other, "other")?;
        write_payload(&other.join("below"), "below")?;
        let container = sandbox.driver().wrapper(["unshare", "--mount", "--propagation", "unchanged"]);
        let driver = container.kubelet(&kubelet).start()?;
        let volume = driver.create_with(if kind == Kind::Ext4 { sparse("data", kind) } else { directory("data") })?;

        for script in [
            r#"mount --mkdir --bind "$0" "$1/a b"; touch "$1/file"; mount --bind "$0/payload" "$1/file""#,
            r#"mount --mkdir --rbind "$0" "$1/tree""#,
            r#"mount --mkdir --bind "$0" "$1/top/hidden"; for layer in a b; do mount -t tmpfs $layer "$1/top"; done"#,
        ] {
            let target = driver.mount(&volume)?;
            cmd!("sh", "-ec", script, other, target)?;

            driver.unmount(&volume)?;

            assert!(!target.exists() && mounts_under(&kubelet)?.len() == 1, "{script}");
            expect_payload(&other, "other")?;
            expect_payload(&other.join("below"), "below")?;
        }
        driver.delete(&volume)?;
        sandbox.expect_loop_devices(0)?;
        expect_payload(&other, "other")
    }
}
