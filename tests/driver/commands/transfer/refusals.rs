//! Archives and arguments that must be refused, with nothing left behind.

use tar::{Builder, EntryType, Header};

use super::*;

/// Each member is a kind, a name and a link's target.
fn forge(path: &Path, members: &[(EntryType, &str, &str)]) -> Result<()> {
    let mut archive = Builder::new(fs::File::create(path)?);
    for (kind, name, target) in members {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target)?;
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        header.set_uid(5);
        header.set_gid(5);
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, std::io::empty())?;
    }
    Ok(archive.finish()?)
}

#[test]
fn no_archive_touches_anything_outside_its_volume() -> Result<()> {
    use EntryType::{Directory, Link, Regular, Symlink};
    sandbox(|sandbox| {
        let (driver, archive, outside) = (sandbox.driver().start()?, sandbox.path("bad.tar"), sandbox.folder("out")?);
        fs::write(outside.join("kept"), "kept")?;
        let (before, folder) = (describe(&outside)?, outside.to_str().context("not text")?);
        let (kept, upwards) = (&*format!("{folder}/kept"), "../../../../../out/kept");
        let escapes: [&[_]; 7] = [
            &[(Regular, upwards, "")],
            &[(Directory, "a/../..", "")],
            &[(Symlink, "door", folder), (Regular, "door/kept", "")],
            &[(Symlink, "door", folder), (Directory, "door/new/", "")],
            &[(Symlink, "door", folder), (Link, "twin", "door"), (Regular, "twin/new", "")],
            &[(Link, "twin", upwards)],
            &[(Symlink, "door", folder), (Link, "twin", "door/kept")],
        ];
        for members in escapes {
            forge(&archive, members)?;
            import(&driver, "bad", &archive).assert_exits(1, "could lead out of the volume");
        }
        forge(&archive, &[(Link, "twin", kept)])?;
        import(&driver, "bad", &archive).assert_exits(1, "No such file");
        expect_volumes(sandbox, &driver, 0)?;

        forge(&archive, &[(Regular, kept, ""), (Symlink, "door", folder), (Directory, "door/", "")])?;
        let volume = volume_of(&import(&driver, "inside", &archive).json()?, Kind::Directory)?;
        assert_eq!(
            shell(&driver.mount(&volume)?, &format!("stat -c %F .{kept} door"))?,
            "regular empty file\ndirectory"
        );

        forge(&archive, &[(Symlink, "door", kept), (Link, "twin", "door"), (Regular, "door", "")])?;
        let volume = volume_of(&import(&driver, "replaced", &archive).json()?, Kind::Directory)?;

        assert_eq!(shell(&driver.mount(&volume)?, "stat -c %F door twin")?, "regular empty file\nsymbolic link");
        assert_eq!(describe(&outside)?, before);
        Ok(())
    })
}

#[test]
fn other_input_that_cannot_be_imported_whole_is_refused_with_its_fix() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, source) = (sandbox.driver().start()?, sandbox.folder("source")?);
        shell(&source, "echo 1 >one; echo 2 >two; setfacl -m u:daemon:r one; tar -cf ../all one two")?;
        for (make, fragment) in [
            ("head -c 1024 ../all", "cut short"),
            ("true", "cut short"),
            ("head -c 1M /dev/zero", "starts with zeros"),
            ("tar --format=posix --pax-option=comment=none -cT /dev/null", "no member"),
            ("gzip <../all | gzip", "`gzip -dc`"),
            ("xz --format=lzma <../all", "`xz -dc`"),
            ("cat ../all | zstd --long=28", "128 MiB"),
            ("xz --lzma2=dict=192MiB,mf=hc3 <../all", "128 MiB"),
            ("seq 1000", "not a tar archive"),
            ("tar --acls -c one", "--xattrs"),
            ("tar --format=posix --pax-option=path=all -c one", "global attributes"),
        ] {
            shell(&source, &format!("{make} >../bad"))?;
            import(&driver, "copy", sandbox.path("bad")).assert_exits(1, fragment);
        }
        import(&driver, "copy", &source).assert_exits(1, "cannot read the archive");
        import(&driver, "copy", sandbox.path("none")).assert_exits(1, "cannot open");
        expect_volumes(sandbox, &driver, 0)
    })
}

#[test]
fn folders_whose_attributes_would_pile_up_in_memory_are_refused() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, path) = (sandbox.driver().start()?, sandbox.path("deep.tar"));
        let mut archive = Builder::new(fs::File::create(&path)?);
        for depth in 1..=17 {
            archive.append_pax_extensions([("SCHILY.xattr.user.large", &vec![7; 1 << 20][..])])?;
            archive.append_dir("d/".repeat(depth), sandbox.root())?;
        }
        archive.finish()?;

        import(&driver, "deep", &path).assert_exits(1, "over 16 MiB of attributes");

        expect_volumes(sandbox, &driver, 0)
    })
}

#[test]
fn an_import_that_does_not_fit_leaves_nothing_and_never_fills_the_pool() -> Result<()> {
    sandbox(|sandbox| {
        let (disk, archive) = (sandbox.disk("small", "tmpfs", 13 * MIB)?, bulky_tar(sandbox)?);
        let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;

        import(&driver, "data", &archive).assert_exits(4, "free some space");
        import(&driver, "data", &archive).args(["--size", "1G"]).assert_exits(4, "ask for less");
        import(&driver, "data", &archive).args(["--type", "image"]).assert_exits(2, "give --size");
        import(&driver, "data", &archive).args(["--type=image", "--size=8MiB"]).assert_exits(4, "a larger --size");

        expect_volumes(sandbox, &driver, 0)
    })
}

#[test]
fn nothing_that_exists_is_overwritten_and_no_archive_goes_to_a_terminal() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, archive) = (sandbox.driver().start()?, sandbox.path("data.tar"));
        let (_, target) = driver.mounted("data", Kind::Directory)?;
        export(&driver, "data", &archive).text()?;
        let first = fs::read(&archive)?;
        write_payload(&target, "later")?;

        export(&driver, "data", &archive).assert_exits(4, "exists already");
        export(&driver, "data", sandbox.path("backups/")).assert_exits(2, "names a folder");
        import(&driver, "data", &archive).assert_exits(4, "exists already");
        let terminal = || fs::File::options().read(true).write(true).open("/dev/ptmx");
        export(&driver, "data", "-").stdout(terminal()?).assert_exits(2, "terminal");
        import(&driver, "copy", "-").stdin(terminal()?).assert_exits(2, "terminal");

        assert!(fs::read(&archive)? == first);
        assert!(driver.log()?.contains(r#"method=AdminExport subject="data" code=Ok"#));
        expect_payload(&target, "later")
    })
}

#[test]
fn a_format_or_type_that_does_not_suit_the_data_is_refused() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, archive) = (sandbox.driver().start()?, sandbox.path("image.tar"));
        driver.create("directory", Kind::Directory)?;
        driver.snapshot("nightly", &driver.create("blank", Kind::Ext4)?)?;

        export(&driver, "nobody", &archive).assert_exits(3, "stowage volume list");
        export(&driver, "directory", &archive).arg("--format=image").assert_exits(2, "has no image");
        export(&driver, "blank", &archive).arg("--format=files").assert_exits(4, "no finished ext4");
        stowage(&driver, ["snapshot", "export", "nightly", "--format=files"]).assert_exits(4, "make a volume from it");
        export(&driver, "blank", &archive).text()?;
        import(&driver, "copy", &archive).arg("--type=directory").assert_exits(2, "--format files");
        import(&driver, "copy", &archive).arg("--filesystem=xfs").assert_exits(2, "keeps the filesystem");
        import(&driver, "copy", &archive).arg("--size=31MiB").assert_exits(2, "the image has 32 MiB");

        assert_eq!(shell(sandbox.root(), "ls")?, "image.tar\nnode-a");
        expect_volumes(sandbox, &driver, 2)?;
        write_payload(&driver.mount(&volume_of(&import(&driver, "copy", &archive).json()?, Kind::Ext4)?)?, "usable")
    })
}
