//! What is backed up comes back, through stowage or through restic.

use super::*;

fn restic_restore(sandbox: &Sandbox, repository: &Repository, backup: &str) -> Result<PathBuf> {
    let folder = sandbox.folder(backup)?;
    run(repository.restic().args(["restore", "--sparse", backup, "--target"]).arg(&folder))?;
    Ok(folder)
}

test_each_kind!(all_that_a_volume_holds_comes_back_as_any_type_and_through_restic: Directory, Ext4);
fn all_that_a_volume_holds_comes_back_as_any_type_and_through_restic(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, repository) = start(sandbox)?;
    let source = driver.target(&filled(&driver, "data", kind, VARIETY)?, "pod");

    let backup = typed(&driver, "backup create data").json()?;

    let expected = describe(&source)?;
    assert_eq!(describe(&restored(&driver, "alike", "data", kind)?)?, expected);
    let (other, words) =
        if kind == Kind::Directory { (Kind::Ext4, "--type image") } else { (Kind::Directory, "--type directory") };
    assert_eq!(describe(&restored(&driver, "other", &format!("{} {words}", &id_of(&backup)[..8]), other)?)?, expected);
    repository.expect_sound()?;
    let by_restic = describe(&restic_restore(sandbox, &repository, id_of(&backup))?.join("data"))?;
    // Restic makes a hole only of a whole chunk of zeros.
    assert_eq!(by_restic.replace("./holes 0", "./holes 1"), expected);
    let once_each =
        shell(&source, r"find -type f -printf '%i %s\n' | sort -u | awk '{ sum += $2 } END { print sum }'")?;
    assert_eq!(backup["data_bytes"].to_string(), once_each);
    Ok(())
}

#[test]
fn a_raw_volume_is_one_file() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let (_, device) = driver.mounted("raw", Kind::Block)?;
        // It stays raw though it holds a filesystem.
        cmd!("mkfs.ext4", "-q", device)?;

        let backup = back_up(&driver, "raw")?;

        cmd!("cmp", device, restored(&driver, "copy", "raw", Kind::Block)?)?;
        cmd!("cmp", device, restic_restore(sandbox, &repository, &backup)?.join("image"))?;
        typed(&driver, "volume create no --from-backup raw --type directory")
            .assert_exits(2, "cannot become a directory");
        Ok(())
    })
}

#[test]
fn another_cluster_needs_only_the_repository_and_its_password() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).size(48 * MIB).parameter("uid", "1000"))?;
        driver.create("unused", Kind::Ext4)?;
        write_payload(&driver.mount(&volume)?, "kept")?;
        driver.unmount(&volume)?;
        back_up(&driver, "data").and(back_up(&driver, "unused"))?;
        driver.delete(&volume)?;
        drop(driver);

        let shared =
            sandbox.node("far").flags(["--backend", "shared"]).pool(sandbox.disk("nas", "ext4", 256 * MIB)?.path());
        let far = repository.on(shared).start()?;

        let copy = restored(&far, "data", "data", Kind::Ext4)?;
        expect_payload(&copy, "kept")?;
        assert_eq!(cmd!("stat", "--format=%u", copy)?, "1000");
        assert_eq!(typed(&far, "volume show data").json()?["size_bytes"], 48 * MIB);
        assert_eq!(shell(&restored(&far, "unused", "unused", Kind::Ext4)?, "ls -A")?, "");
        write_payload(&copy, "changed")?;
        back_up(&far, "data")?;
        expect_payload(&restored(&far, "again", "data --type directory", Kind::Directory)?, "changed")
    })
}

#[test]
fn single_files_come_back_and_the_repository_shows_none() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        filled(
            &driver,
            "data",
            Kind::Directory,
            "mkdir etc; echo confidential >etc/notes.txt; ln -s /etc/passwd link",
        )?;
        back_up(&driver, "data")?;
        let get = |path: &str| typed(&driver, &format!("backup get data {path}"));

        assert_eq!(typed(&driver, "backup files data /etc/").json()?["items"][0]["name"], "notes.txt");
        assert_eq!(get("./etc/notes.txt").text()?, "confidential\n");
        get("etc/notes.txt").arg(sandbox.path("notes")).text()?;
        assert_eq!(fs::read_to_string(sandbox.path("notes"))?, "confidential\n");
        get("etc/notes.txt").arg(sandbox.path("notes")).assert_exits(4, "exists");
        get("link").assert_exits(2, "not a regular file");
        get("../volume.json").assert_exits(3, "stowage backup files");
        assert_eq!(shell(repository.path(), "grep -rlE 'confidential|notes.txt|local.stowage' . || true")?, "");
        Ok(())
    })
}

test_each_kind!(a_volume_is_put_back_to_a_backup_under_its_own_id: Directory, Reserved, Block);
fn a_volume_is_put_back_to_a_backup_under_its_own_id(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, _) = start(sandbox)?;
    let (volume, target) = driver.mounted("data", kind)?;
    write_payload(&target, "earlier")?;
    back_up(&driver, "data")?;
    write_payload(&target, "later")?;
    let restore = || typed(&driver, "volume restore data --from-backup data --yes");
    restore().assert_exits(4, "mounted");
    driver.unmount(&volume)?;

    assert_eq!(restore().json()?["id"], volume.id);

    expect_payload(&driver.mount(&volume)?, "earlier")
}

test_each_kind!(only_what_has_changed_is_read_and_no_change_is_missed: Directory, Ext4);
fn only_what_has_changed_is_read_and_no_change_is_missed(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (repository, trace) = (Repository::folder(sandbox)?, sandbox.path("trace"));
    let strace = ["strace", "--seccomp-bpf", "-fqqy", "-s0", "-e", "trace=read,pread64", "-e", "signal=none", "-o"];
    let driver = repository.on(sandbox.driver()).wrapper(strace).wrapper([&trace]).start()?;
    // The twins in a and b differ only in their contents and inodes, since one call sets the times of both.
    let twins = "mkdir a b; echo one >a/twin; echo two >b/twin; echo old >edited; touch -d @1000 a/twin b/twin edited";
    let source =
        driver.target(&filled(&driver, "data", kind, &format!("head -c 2M /dev/urandom >bulk; {twins}"))?, "pod");
    wait_until("the twins have one change time", || {
        Ok(shell(&source, "touch -d @1000 ?/twin; stat -c %z ?/twin | uniq | wc -l")? == "1")
    })?;
    let reads = || Ok::<_, anyhow::Error>(fs::read_to_string(&trace)?.matches("/bulk>").count());
    back_up(&driver, "data")?;
    let at_first = reads()?;

    shell(&source, "mv a t; mv b a; mv t b; echo new >edited; touch -d @1000 edited")?;
    let second = typed(&driver, "backup create data").json()?;

    assert!(at_first > 0 && reads()? == at_first, "{at_first} reads, then {}", reads()?);
    assert!(second["uploaded_bytes"].as_i64() < Some(16 << 10), "{second}");
    assert_eq!(describe(&restored(&driver, "copy", "data", kind)?)?, describe(&source)?);
    Ok(())
}

/// The writer gives `first` each number before `second`, so at any instant they differ by one at most.
const WRITER: &str = r#"for ((n = 1; ; n++)); do printf %09d $n 1<>first; printf %09d $n 1<>second; done"#;

fn under_a_writer(driver: &Driver, kind: Kind) -> Result<Process> {
    let source = driver.target(&filled(driver, "busy", kind, "head -c 2M /dev/urandom >middle")?, "pod");
    let writer = Process::spawn(Command::new("nice").args(["-n-10", "bash", "-c", WRITER]).current_dir(&source))?;
    wait_until("the writer has begun", || Ok(source.join("second").exists())).map(|()| writer)
}

#[test]
fn a_running_image_is_stored_as_of_one_instant_with_reflinks_or_without() -> Result<()> {
    sandbox(|sandbox| {
        let repository = Repository::folder(sandbox)?;
        for filesystem in ["xfs", "ext4"] {
            let pool = sandbox.disk(&format!("{filesystem}-pool"), filesystem, 512 * MIB)?;
            let driver = repository.on(sandbox.node(filesystem).pool(pool.path())).start()?;
            let writer = under_a_writer(&driver, Kind::Ext4)?;

            let backup = typed(&driver, "backup create busy").json()?;

            drop(writer);
            let copy = restored(&driver, "copy", id_of(&backup), Kind::Ext4)?;
            let apart = shell(&copy, "echo $((10#$(<first) - 10#$(<second)))")?;
            assert!(backup["torn"] == false && matches!(&*apart, "0" | "1"), "{apart} apart in {backup}");
        }
        Ok(())
    })
}

#[test]
fn a_directory_that_will_not_stand_still_is_marked_and_restored_only_with_consent() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, _) = start(sandbox)?;
        let writer = under_a_writer(&driver, Kind::Directory)?;

        let backup = typed(&driver, "backup create busy").json()?;

        drop(writer);
        assert_eq!(backup["torn"], true);
        assert!(typed(&driver, "backup list").text()?.contains("TORN"));
        for line in
            ["volume create copy --from-backup busy", "volume restore busy --from-backup busy", "backup get busy first"]
        {
            typed(&driver, line).assert_exits(4, "--allow-torn");
        }
        let as_snapshot = proto::Snapshot { snapshot_id: format!("backup-{}", id_of(&backup)), ..Default::default() };
        let claim = NewVolume::new("claim", Kind::Directory).restoring(&as_snapshot);
        driver.create_with(claim.clone()).assert_fails(Code::FailedPrecondition, "allowTorn=true");
        driver.create_with(claim.parameter("allowTorn", "true"))?;
        assert!(restored(&driver, "copy", "busy --allow-torn", Kind::Directory)?.join("middle").exists());
        Ok(())
    })
}

/// The file's bytes are those of an empty folder's listing, so the two blobs have one id.
#[test]
fn a_file_that_reads_like_a_folder_s_listing_survives_a_prune() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let script = r#"mkdir empty; echo '{"nodes":[]}' >graph.json; head -c 1M /dev/urandom >bulk"#;
        let source = driver.target(&filled(&driver, "data", Kind::Directory, script)?, "pod");
        let first = back_up(&driver, "data")?;
        fs::remove_file(source.join("bulk"))?;
        back_up(&driver, "data")?;
        typed(&driver, &format!("backup delete {first} --yes")).text()?;

        typed(&driver, "backup prune").text()?;

        repository.expect_sound()?;
        typed(&driver, "backup check --read-data").text().map(drop)
    })
}
