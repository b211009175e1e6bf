//! What other programs write is imported as they extract it.

use super::*;

/// Fits the oldest formats, and is small enough to compress often. The first name starts as bzip2's streams do.
const PLAIN: &str = r"
    mkdir -p BZh9/b empty; seq 20000 >BZh9/file; : >BZh9/b/nothing; echo é >é; ln BZh9/file hard; ln -s hard link
    chown -h 12:34 . BZh9/file link; chmod 4750 BZh9/file; chmod 1777 empty; find . -exec touch -h -d @1000000000 {} +";

/// An ACL with a mask that differs from the group's rights, with the name of a file's owner, and with a bare number.
const ACLS: &str = r"
    mkdir folder; echo 1 >file; echo 2 >folder/older; chown daemon:daemon . file; chmod 640 file
    setfacl -m u:daemon:rwx,g:daemon:r,u:root:r,u:54321:w,m:rw file; setfacl -m g:54321:rx,d:u:daemon:rx folder";

const PYTHON: &str = r#"
    pack() { /usr/bin/python3 -c "import tarfile as t
with t.open('$archive', $1) as a: a.add($2)"; }
    unpack() { /usr/bin/python3 -c "import tarfile as t
a = t.open('$archive'); a.extraction_filter = lambda member, _: member
for member in a: member.name = member.name.lstrip('/') or '.'
a.extractall(numeric_owner=True)"; }"#;

const GNU: &str = "tar -xf $archive --numeric-owner --xattrs --xattrs-include='*'";
const BSD: &str = "bsdtar -xpf $archive --numeric-owner";
const BUSYBOX: &str = "busybox tar -xf $archive --numeric-owner";

/// Each case is a command that writes `$archive` in a folder that `tree` has filled, and one that extracts it.
fn expect_as_extracted(tree: &str, cases: &[(impl AsRef<str>, &str)]) -> Result<()> {
    sandbox(|sandbox| {
        let (driver, source, archive) = (sandbox.driver().start()?, sandbox.folder("source")?, sandbox.path("archive"));
        shell(&source, tree)?;
        let run = |folder: &Path, script: &str| {
            shell(folder, &format!("export LC_ALL=C.UTF-8; archive={}{PYTHON}\n{script}", archive.display()))
        };
        let mut failures = Vec::new();
        for (index, (write, extract)) in cases.iter().enumerate() {
            let (name, write) = (format!("copy-{index}"), write.as_ref());
            let compare = || {
                run(&source, &format!("rm -f $archive; {write}"))?;
                let extracted = sandbox.folder(&name)?;
                run(&extracted, extract)?;
                let copy = volume_of(&import(&driver, &name, &archive).json()?, Kind::Directory)?;
                let (found, wanted) = (comparable(&driver.mount(&copy)?, extract)?, comparable(&extracted, extract)?);
                let differences: Vec<_> =
                    found.lines().zip(wanted.lines()).filter(|(one, other)| one != other).collect();
                ensure!(found == wanted, "imported and extracted: {:#?}", &differences[..differences.len().min(3)]);
                Ok(())
            };
            failures.extend(compare().err().map(|error: anyhow::Error| format!("{write}: {error:#}")));
        }
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

/// Leaves out what a program does not restore, and whether zeros take up space.
fn comparable(folder: &Path, extract: &str) -> Result<String> {
    let forget = match extract.split(' ').next().unwrap_or_default() {
        "busybox" => r"find . \( -type d -o -type l \) -exec touch -h -d @0 {} + -type l -exec chown -h 0:0 {} +",
        "unpack" => "find . -type l -exec touch -h -d @0 {} +",
        "bsdtar" => "touch -d @0 .",
        // A folder that is no member has the time at which it was made.
        _ => "find . -type d -newermt '1 hour ago' -exec touch -d @0 {} +",
    };
    shell(folder, forget)?;
    let is_about_holes = |line: &str| matches!(line.split_once(' '), Some((_, "0" | "1")));
    Ok(describe(folder)?.lines().filter(|line| !is_about_holes(line)).collect::<Vec<_>>().join("\n"))
}

#[test]
fn every_format_of_every_program_holds_what_a_volume_can() -> Result<()> {
    // Python keeps a time as a float, and bsdtar has its own way with a fraction before 1970.
    let tree = format!("{VARIETY}; find . -exec touch -h -d @1000000000.5 {{}} +; touch -d @-86400 a/nothing");
    // bsdtar also makes a second attribute, under the name as it has escaped it.
    let bsd = format!("{BSD}; setfattr -x user.a%3Db%253D a/file 2>/dev/null || true");
    let cases = [
        ("tar --format=oldgnu -S -cf $archive .", GNU),
        ("tar --format=posix --xattrs --acls --sparse-version=0.0 -cf $archive .", GNU),
        ("tar --format=posix --sparse-version=0.1 -cf $archive .", GNU),
        ("bsdtar -cf $archive .", &bsd),
        ("bsdtar --format=gnutar -cf $archive .", BSD),
        ("busybox tar -cf $archive .", BUSYBOX),
        ("pack \"'w'\" \"'.', arcname=''\"", "unpack"),
        ("pack \"'w', format=t.GNU_FORMAT\" \"'.'\"", "unpack"),
    ];
    expect_as_extracted(&tree, &cases)
}

#[test]
fn every_compression_and_the_usual_options_are_understood() -> Result<()> {
    let mut cases = Vec::new();
    for flag in ["-z", "-j", "-J", "--zstd"] {
        cases.push((format!("tar {flag} -cf $archive ."), GNU));
        // In a pipe it adds zeros, which after zstd it cannot read itself.
        let extract = if flag == "--zstd" { "(zstd -dc <$archive || true) | tar -x --numeric-owner" } else { BSD };
        cases.push((format!("bsdtar {flag} -cf - . >$archive"), extract));
    }
    for tool in ["gzip", "bzip2", "xz", "zstd"] {
        cases.push((format!("tar -c . | split -b 50000 --filter={tool} >$archive"), GNU));
    }
    let others = [
        ("tar -c . | pzstd >$archive", "zstd -dc <$archive | tar -x --numeric-owner"),
        ("tar -c . | xz -9 -T2 --block-size=50000 --check=sha256 >$archive", GNU),
        ("tar -c . | zstd --long >$archive", GNU),
        ("busybox tar -czf $archive .", "busybox tar -xzf $archive --numeric-owner"),
        ("pack \"'w:gz'\" \"'.'\"", GNU),
        ("pack \"'w|bz2', format=t.USTAR_FORMAT\" \"'.'\"", "unpack"),
        ("pack \"'w:xz', pax_headers={'tool': 'mine', 'gid': '7'}\" \"'.'\"", GNU),
        ("tar --format=v7 -cf $archive .", GNU),
        ("tar --format=ustar -b1 -cf $archive BZh9 .", GNU),
        ("bsdtar --format=v7 -cf $archive .", BSD),
        ("bsdtar --format=ustar -cf $archive .", BSD),
        ("bsdtar --format=pax -cf $archive .", BSD),
        ("tar -P --transform='s,^\\./,/,' -cf $archive .", GNU),
        ("tar -V monday -g $(mktemp -p ..) -cf $archive .", GNU),
        ("tar --format=posix -V monday -g $(mktemp -p ..) -cf $archive .", GNU),
        ("tar -cf $archive . hard; tar -cf ../more BZh9; tar -Af $archive ../more; tar --delete -f $archive ./é", GNU),
        // A folder takes the place of a file and of a symlink, and a file that of a folder.
        (
            "tar -cf $archive .; for name in é link; do tar -rf $archive --transform=s/empty/$name/ empty; done
             tar -rf $archive --transform=s/hard/empty/ hard; tar -rf $archive --no-recursion .",
            GNU,
        ),
    ];
    cases.extend(others.map(|(write, extract)| (write.to_owned(), extract)));
    expect_as_extracted(PLAIN, &cases)
}

#[test]
fn acls_in_text_hold_and_attributes_of_other_systems_are_left_out() -> Result<()> {
    let of_macos = "SCHILY.xattr.com.apple.provenance:=1,LIBARCHIVE.xattr.com.apple.provenance:=MQ";
    let cases = [
        ("tar --acls -cf $archive .".to_owned(), "tar --acls -xf $archive --numeric-owner"),
        ("bsdtar -cf $archive .".to_owned(), BSD),
        (format!("tar --format=posix --pax-option={of_macos} -cf $archive ."), "tar -xf $archive --numeric-owner"),
    ];
    expect_as_extracted(&format!("{ACLS}; find . -exec touch -d @1000 {{}} +"), &cases)
}

#[test]
fn a_compressed_export_comes_back_and_a_cut_or_damaged_one_leaves_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, archive) = (sandbox.driver().start()?, sandbox.path("packed"));
        let source = driver.target(&filled(&driver, "data", Kind::Directory, PLAIN)?, "pod");
        let exported = export(&driver, "data", sandbox.path("data.tar")).json()?;
        shell(sandbox.root(), &format!("tar -C {} -cf plain.tar .", source.display()))?;
        for tool in ["gzip", "bzip2", "xz", "zstd"] {
            shell(sandbox.root(), &format!("{tool} <data.tar >packed"))?;
            let report = import(&driver, tool, &archive).json()?;
            assert_eq!(report["sha256"], exported["sha256"]);

            // It has no seal, so only the compression's own checksum can tell.
            shell(sandbox.root(), &format!("{tool} <plain.tar >packed"))?;
            let whole = fs::read(&archive)?;
            let changed = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
            let (half, last) = (whole.len() / 2, whole.len() - 1);
            let longer = [&whole[..], b"more than the archive"].concat();
            for bad in [&whole[..half], &whole[..last], &changed(half), &changed(last - 2), &longer] {
                fs::write(&archive, bad)?;
                import(&driver, "bad", &archive).assert_exits(1, "cannot import");
            }
        }
        expect_volumes(sandbox, &driver, 5)
    })
}
