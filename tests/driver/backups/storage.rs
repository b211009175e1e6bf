//! Repositories on real servers, which fail, and settings that are wrong.

use super::servers::{Fault, SECRET, Server};
use super::*;

/// Each kind of request meets each kind of fault in turn, and is let through in between.
fn fail_now_and_then(server: &Server) {
    let mut counts = std::collections::BTreeMap::<String, usize>::new();
    server.set_rule(move |request| {
        let count = counts.entry(request.split(' ').next().unwrap_or_default().into()).or_default();
        *count += 1;
        let faults = [Fault::Unavailable, Fault::LostAnswer, Fault::LostRequest, Fault::CutAnswer];
        if count.is_multiple_of(4) { faults[*count / 4 % 4] } else { Fault::None }
    });
}

fn rides_out_faults(sandbox: &Sandbox, server: &Server) -> Result<()> {
    let driver = server.repository.on(sandbox.driver()).start()?;
    let source = driver.target(&filled(&driver, "data", Kind::Directory, BULK)?, "pod");
    fail_now_and_then(server);

    let first = back_up(&driver, "data")?;
    let copy = restored(&driver, "copy", "data", Kind::Directory)?;

    server.mend();
    assert_eq!(describe(&copy)?, describe(&source)?);
    shell(&source, "echo small >bulk")?;
    back_up(&driver, "data")?;
    typed(&driver, &format!("backup delete {first} --yes")).text()?;
    assert!(typed(&driver, "backup prune").json()?["freed_bytes"].as_i64() > Some(11 * MIB));
    server.repository.expect_sound()?;
    assert_eq!(run(server.repository.restic().args(["dump", "--no-lock", "latest", "data/bulk"]))?, "small");
    expect_no_secret(&driver.log()?);
    Ok(())
}

#[track_caller]
fn expect_no_secret(text: &str) {
    assert!(![SECRET, Repository::PASSWORD, "a-wrong-one", "Signature="].iter().any(|it| text.contains(it)), "{text}");
}

/// The driver must serve all the same, and say why in its log before any backup is due.
fn expect_refusal(sandbox: &Sandbox, settings: DriverBuilder, cause: &str) -> Result<()> {
    let driver = settings.start()?;
    driver.create("data", Kind::Directory)?;
    wait_until(&format!("the log says {cause}"), || Ok(driver.log()?.contains(cause)))?;
    let said = String::from_utf8(typed(&driver, "backup create data").output()?.stderr)?;
    assert!(said.contains(cause), "{said}");
    expect_no_secret(&format!(
        "{said} {} {}",
        driver.log()?,
        shell(sandbox.root(), "cat /proc/[0-9]*/cmdline 2>&- | tr '\\0' '\\n' | grep -A9 stowage$ || true")?
    ));
    Ok(())
}

#[test]
fn s3_may_fail_and_lose_connections_and_a_wrong_setting_gives_its_cause() -> Result<()> {
    sandbox(|sandbox| {
        let server = Server::s3(sandbox)?;
        rides_out_faults(sandbox, &server)?;

        let elsewhere = |from, to| server.repository.location.replace(from, to);
        for (name, value, cause) in [
            ("AWS_SECRET_ACCESS_KEY", "a-wrong-one", "correct AWS_SECRET_ACCESS_KEY"),
            ("AWS_ACCESS_KEY_ID", "a-wrong-one", "correct AWS_ACCESS_KEY_ID"),
            ("AWS_ACCESS_KEY_ID", "", "it needs keys"),
            ("STOWAGE_BACKUP_REPOSITORY", &elsewhere("bucket", "missing"), "create the bucket"),
            ("STOWAGE_BACKUP_REPOSITORY", &elsewhere("127.0.0.1:7", "127.0.0.1:1"), "cannot be reached"),
        ] {
            expect_refusal(sandbox, server.repository.on(sandbox.node("node-b")).env(name, value), cause)?;
        }
        Ok(())
    })
}

#[test]
fn a_rest_server_may_fail_and_lose_connections_and_takes_a_login_in_its_address() -> Result<()> {
    sandbox(|sandbox| {
        let server = Server::rest(sandbox)?;
        rides_out_faults(sandbox, &server)?;

        let as_user = |password: &str| {
            let location = server.repository.location.replace("//", &format!("//user:{password}@"));
            Repository { location, credentials: Vec::new(), ..server.repository.clone() }.on(sandbox.node("node-b"))
        };
        expect_refusal(sandbox, as_user("a-wrong-one"), "401 Unauthorized")?;
        assert_eq!(listed(&*as_user(SECRET).start()?)?.len(), 1);
        Ok(())
    })
}

#[test]
fn a_repository_of_restic_is_shared_with_it_and_opens_only_with_its_password() -> Result<()> {
    sandbox(|sandbox| {
        let repository = Repository::folder(sandbox)?;
        let (other, source) = (sandbox.path("other.password"), sandbox.folder("source")?);
        let with = |password: &[u8]| {
            fs::write(&other, password)
                .map(|()| repository.on(sandbox.driver()).env("STOWAGE_BACKUP_PASSWORD_FILE", &other))
        };
        shell(&source, "echo theirs >file")?;
        run(repository.restic().arg("init"))?;
        run(repository.restic().arg("backup").arg(&source))?;
        expect_refusal(sandbox, with(b"a-wrong-one")?, "the password does not open")?;
        expect_refusal(sandbox, with(b"\n")?, "is empty")?;
        let mistaken = repository.on(sandbox.driver()).env("STOWAGE_BACKUP_PASSWORD_FILE", Repository::PASSWORD);
        expect_refusal(sandbox, mistaken, "password file cannot be read")?;

        let driver = with(format!("\u{feff}{}\r\n", Repository::PASSWORD).as_bytes())?.start()?;
        typed(&driver, "node recover --all --yes").assert_exits(4, "holds no backup of the driver");
        back_up(&driver, "data")?;
        assert_eq!(listed(&driver)?.len(), 1);
        typed(&driver, "backup delete --volume data --yes").text()?;
        typed(&driver, "backup prune").text()?;

        assert_eq!(run(repository.restic().args(["dump", "latest"]).arg(source.join("file")))?, "theirs");
        Ok(())
    })
}

#[test]
fn a_folder_that_was_unmounted_gets_no_new_repository() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("repository", "ext4", 64 * MIB)?;
        let (mut driver, repository) = start(sandbox)?;
        driver.create("data", Kind::Directory)?;
        back_up(&driver, "data")?;

        disk.unmount()?;
        driver.restart()?;

        typed(&driver, "backup create data").assert_exits(4, "mount its folder");
        assert_eq!(shell(repository.path(), "ls -A")?, "");
        disk.mount()?;
        back_up(&driver, "data").map(drop)
    })
}
