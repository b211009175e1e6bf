//! The question before a deletion, on a real terminal.

use std::fs::File;
use std::io::{Read, Write};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::*;

/// Types `answer` once the question has appeared. Returns the question and the exit code.
fn answer_on_terminal(mut command: Command, answer: &str) -> Result<(String, Option<i32>)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags)?);
    unlockpt(&keyboard)?;
    let terminal = ioctl_tiocgptpeer(&keyboard, flags)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    let mut process = Process::spawn(&mut command)?;
    // With the test's own copies closed, a command that ends without asking fails the read.
    drop(command);

    let mut shown = Vec::new();
    while !shown.ends_with(b"[y/N] ") {
        let mut byte = [0];
        keyboard
            .read_exact(&mut byte)
            .with_context(|| format!("no question in {:?}", String::from_utf8_lossy(&shown)))?;
        shown.extend(byte);
    }
    keyboard.write_all(answer.as_bytes())?;
    Ok((String::from_utf8(shown)?, process.wait()?.code()))
}

#[test]
fn delete_says_what_will_be_lost_and_takes_only_yes_for_an_answer() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let delete = || typed(sandbox, &driver, "volume delete scratch shop/uploads");
        let scratch = driver.create("scratch", Kind::Directory)?;
        fs::write(driver.volume_folder(&scratch).join("data/file"), vec![1; 2 << 20])?;
        driver.create_with(for_claim(NewVolume::new("pvc-1", Kind::Ext4), "shop", "uploads"))?;
        let bystander = driver.create("bystander", Kind::Directory)?;

        delete().assert_exits(4, "give --yes");
        for answer in ["n\n", "\n", "yes please\n", "\x04"] {
            assert_eq!(answer_on_terminal(delete(), answer)?.1, Some(4), "{answer:?}");
        }
        assert_eq!(driver.list()?.len(), 3);
        let (question, code) = answer_on_terminal(delete(), " Yes\r")?;

        assert_eq!((code, driver.list()?), (Some(0), vec![bystander.id]));
        assert!(question.contains("scratch: directory, 32.0 MiB (not enforced), 2.0 MiB used"), "{question}");
        assert!(question.contains("shop/uploads: image"), "{question}");
        assert_eq!(question.matches("Kubernetes claim").count(), 1, "{question}");
        Ok(())
    })
}

#[test]
fn one_bad_name_among_several_keeps_them_all() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let first = driver.create("first", Kind::Directory)?;
        driver.mounted("busy", Kind::Directory)?;
        for namespace in ["shop", "blog"] {
            driver.create_with(for_claim(NewVolume::new(namespace, Kind::Directory), namespace, "uploads"))?;
        }

        run("volume delete first typo --yes").assert_exits(3, "typo");
        run("volume delete first busy --yes").assert_exits(4, "still mounted");
        run("volume delete first uploads --yes").assert_exits(2, "more than one volume");

        assert_eq!(driver.list()?.len(), 4);
        assert_eq!(names(&run(&format!("volume delete first blog {} -y", first.id)).json()?), ["first", "blog"]);
        assert_eq!(names(&run("volume list").json()?), ["busy", "shop"]);
        Ok(())
    })
}

#[test]
fn a_claims_name_alone_finds_the_one_volume_that_is_recorded_for_such_a_claim() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let run = |line: &str| typed(sandbox, &driver, line);
        let unclaimed = driver.create("pvc-old", Kind::Directory)?;
        driver.create_with(super::for_claim(NewVolume::new("pvc-new", Kind::Directory), "staging", "uploads"))?;

        assert_eq!(run("volume show staging/uploads").json()?["name"], "pvc-new");
        run("volume delete uploads").assert_exits(4, "Kubernetes claim");
        let (question, code) = answer_on_terminal(run("volume delete pvc-old"), "n\n")?;
        assert!(code == Some(4) && !question.contains("Kubernetes claim"), "{code:?}: {question}");

        assert_eq!(names(&run("volume delete uploads --yes").json()?), ["pvc-new"]);
        assert_eq!(driver.list()?, [unclaimed.id]);
        Ok(())
    })
}
