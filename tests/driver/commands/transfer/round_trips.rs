//! What goes out comes back, through stowage or through GNU tar.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use serde_json::json;

use super::*;

#[test]
fn gnu_tar_extracts_both_formats_without_a_word_and_the_seal_checks_by_hand() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let files = driver.target(&filled(&driver, "files", Kind::Directory, VARIETY)?, "pod");
        let (image, _) = driver.mounted("image", Kind::Ext4)?;
        driver.unmount(&image)?;
        export(&driver, "files", sandbox.path("files.tar")).text()?;
        export(&driver, "image", sandbox.path("image.tar")).text()?;

        let extract = "tar -xf ../files.tar --numeric-owner --xattrs --xattrs-include='*' --warning=no-timestamp 2>&1";
        assert_eq!(shell(&sandbox.folder("out")?, extract)?, "");
        assert_eq!(shell(sandbox.root(), "tar -xf image.tar --warning=no-timestamp 2>&1")?, "");

        assert_eq!(describe(&sandbox.path("out"))?, describe(&files)?);
        cmd!("cmp", sandbox.path("image"), driver.image(&image))?;
        assert!(sandbox.path("image.tar").metadata()?.len() < 8 << 20);
        let by_hand = shell(sandbox.root(), "head -c -512 files.tar | sha256sum")?;
        let seal = shell(sandbox.root(), "tail -c 512 files.tar | head -n 1")?;
        assert_eq!(seal, format!("stowage-sha256 {}", &by_hand[..64]));
        Ok(())
    })
}

#[test]
fn an_archive_of_gnu_tar_becomes_what_gnu_tar_makes_of_it() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, source) = (sandbox.driver().start()?, sandbox.folder("source")?);
        shell(&source, VARIETY)?;
        let tools = ["tar --format=posix --xattrs -S", "tar --format=gnu -S"];
        for (index, tool) in tools.into_iter().enumerate() {
            let (name, archive) = (format!("copy-{index}"), sandbox.path("plain.tar"));
            shell(&source, &format!("{tool} -cf ../plain.tar ."))?;
            let extracted = sandbox.folder(&name)?;
            shell(&extracted, "tar -xf ../plain.tar --xattrs --xattrs-include='*' --numeric-owner")?;

            let copy = volume_of(&import(&driver, &name, archive).json()?, Kind::Directory)?;

            assert_eq!(describe(&driver.mount(&copy)?)?, describe(&extracted)?, "{tool}");
        }
        Ok(())
    })
}

#[test]
fn attributes_of_nfs_and_btrfs_are_left_out_on_ext4_and_no_others() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, source) = (sandbox.driver().start()?, sandbox.folder("source")?);
        let importing = |names: [&str; 3]| -> Result<Command> {
            let records = names.map(|name| format!("SCHILY.xattr.{name}:=zstd")).join(",");
            shell(&source, &format!("echo 1 >file; tar --format=posix --pax-option={records} -cf ../a.tar file"))?;
            let mut command = import(&driver, "copy", sandbox.path("a.tar"));
            command.args(["--filesystem=ext4", "--size=32MiB"]);
            Ok(command)
        };

        importing(["system.nfs4_acl", "system.other", "user.kept"])?.assert_exits(1, "not supported");
        let report = importing(["system.nfs4_acl", "btrfs.compression", "user.kept"])?.json()?;

        let copy = driver.mount(&volume_of(&report, Kind::Ext4)?)?;
        assert_eq!(shell(&copy, "getfattr -d -m - file | grep =")?, r#"user.kept="zstd""#);
        Ok(())
    })
}

#[test]
fn members_may_come_in_any_order_or_twice_or_without_their_folders() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, source) = (sandbox.driver().start()?, sandbox.folder("source")?);
        let make = "mkdir -p a b x/y; echo old >a/late; echo 1 >b/one; echo 2 >x/y/orphan; chmod 700 x
            setfacl -m d:u:56:rx a; touch -d @1000 a
            tar='tar --format=posix --xattrs --no-recursion -f ../odd.tar'
            $tar -c a b/one b a/late x/y/orphan b/one; echo new >a/late; $tar -r a/late";
        shell(&source, make)?;

        let report = import(&driver, "copy", sandbox.path("odd.tar")).args(["-p", "uid=7"]).json()?;

        let copy = driver.mount(&volume_of(&report, Kind::Directory)?)?;
        for folder in ["a", "b"] {
            assert_eq!(describe(&copy.join(folder))?, describe(&source.join(folder))?);
        }
        assert_eq!(shell(&copy, "stat -c %a,%u . x; cat x/y/orphan")?, "755,7\n755,0\n2");
        Ok(())
    })
}

#[test]
fn an_export_leaves_out_sockets_and_other_mounts_and_takes_paths_of_any_length() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let dig =
            "for _ in {1..30}; do n=$(printf 'd%.0s' {1..200}); mkdir $n; cd $n; done; echo far >file; ln file two";
        let data = driver.volume_folder(&filled(&driver, "data", Kind::Directory, dig)?).join("data");
        let _socket = UnixListener::bind(sandbox.path("socket"))?;
        fs::rename(sandbox.path("socket"), data.join("socket"))?;
        shell(&data, "mkdir other; mount -t tmpfs other other; echo foreign >other/file")?;

        let report = pipe(&mut export(&driver, "data", "-"), &mut import(&driver, "copy", "-"))?;

        let copy = driver.mount(&volume_of(&report, Kind::Directory)?)?;
        assert_eq!(shell(&copy, r"find . ! -type d -printf '%f %n %s\n' | sort")?, "file 2 4\ntwo 2 4");
        assert!(copy.join("other").is_dir());
        Ok(())
    })
}

#[test]
fn files_move_from_a_directory_into_an_image_and_back() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let original = driver.target(&filled(&driver, "data", Kind::Directory, VARIETY)?, "pod");

        let flags = ["--type", "image", "-p", "preallocate=true"];
        let image = pipe(&mut export(&driver, "data", "-"), import(&driver, "image", "-").args(flags))?;
        let mut exporting = export(&driver, "image", "-");
        let back = pipe(exporting.args(["--format", "files"]), import(&driver, "back", "-").arg("--type=directory"))?;

        assert!(driver.image(&volume_of(&image, Kind::Ext4)?).metadata()?.blocks() * 512 >= 32 << 20);
        assert_eq!((&image["type"], &back["type"]), (&json!("image"), &json!("directory")));
        assert_eq!(describe(&driver.mount(&volume_of(&back, Kind::Directory)?)?)?, describe(&original)?);
        Ok(())
    })
}

#[test]
fn files_that_a_crash_left_only_in_the_journal_are_exported() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, archive) = (sandbox.driver().start()?, sandbox.path("data.tar"));
        let (volume, target) = driver.mounted("data", Kind::Xfs)?;
        cmd!("xfs_io", "-x", "-c", "shutdown", target)?;
        driver.unmount(&volume)?;

        export(&driver, "data", &archive).args(["--format", "files"]).text()?;

        cmd!("tar", "-xf", archive, "-C", sandbox.folder("out")?)?;
        expect_payload(&sandbox.path("out"), "data")
    })
}
