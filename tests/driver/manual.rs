//! The README and `docs/` against the product: their links, the messages that they quote, and the first commands.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

fn files_in(folder: &str, depth: &str, pattern: &str) -> Result<Vec<PathBuf>> {
    Ok(cmd!("find", folder, "-maxdepth", depth, "-name", pattern)?.lines().map(PathBuf::from).collect())
}

/// A page without its blocks of code.
fn prose(page: &Path) -> Result<String> {
    Ok(fs::read_to_string(page).with_context(|| format!("read {page:?}"))?.split("```").step_by(2).collect())
}

fn headings(prose: &str) -> impl Iterator<Item = &str> {
    prose.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '))
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

fn resolves(page: &Path, link: &str) -> Result<bool> {
    let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    Ok(target.exists() && (fragment.is_empty() || headings(&prose(&target)?).any(|it| anchor(it) == fragment)))
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() -> Result<()> {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in [files_in(".", "1", "*.md")?, files_in("docs", "1", "*.md")?].concat() {
        let prose = prose(&page)?;
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            checked += 1;
            if !resolves(&page, link)? {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0 && broken.is_empty(), "of {checked} links, these lead nowhere: {broken:#?}");
    Ok(())
}

/// A heading in backticks is a message of stowage's, with `…` where the text varies.
#[test]
fn every_message_that_troubleshooting_quotes_is_in_the_source() -> Result<()> {
    let mut lines = Vec::new();
    for file in files_in("src", "9", "*.rs")? {
        let source = fs::read_to_string(file)?;
        let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        let unwrapped: String = product.split("\\\n").map(str::trim_start).collect();
        lines.extend(unwrapped.lines().filter(|line| !line.trim_start().starts_with("//")).map(str::to_owned));
    }
    let says = |line: &str, message: &str| {
        message.split('…').try_fold(line, |rest, part| Some(rest.split_once(part.trim())?.1)).is_some()
    };
    let page = prose(Path::new("docs/troubleshooting.md"))?;
    let quoted: Vec<_> = headings(&page).filter_map(|heading| heading.strip_prefix('`')?.strip_suffix('`')).collect();

    let unknown: Vec<_> = quoted.iter().filter(|message| !lines.iter().any(|line| says(line, message))).collect();

    assert!(!quoted.is_empty() && unknown.is_empty(), "stowage says none of these: {unknown:#?}");
    Ok(())
}

#[test]
fn the_first_volume_of_the_readme_works_as_written() -> Result<()> {
    sandbox(|sandbox| {
        let readme = fs::read_to_string("README.md")?;
        let block = || readme.split_once("# A first volume\n")?.1.split_once("```sh\n")?.1.split_once("```");
        let (script, _) = block().context("the README has no commands for a first volume")?;
        // A mount, since the folders that are covered next may hold the build.
        let stowage = sandbox.folder("target/release")?.join("stowage");
        fs::write(&stowage, "")?;
        cmd!("mount", "--bind", STOWAGE, stowage)?;
        for folder in ["run", "var/lib", "mnt"] {
            cmd!("mount", "--bind", sandbox.folder(folder)?, Path::new("/").join(folder))?;
        }
        let _driver = Process::spawn(Command::new(stowage).arg("serve").env_clear())?;
        wait_until("the driver listens", || Ok(sandbox.path("run/stowage/csi.sock").exists()))?;

        let mut shell = Command::new("/bin/sh");
        let output = run(shell.args(["-ec", script]).current_dir(sandbox.root()).env_clear().env("PATH", "/bin"))?;

        assert!(output.lines().any(|line| line.starts_with("data ")), "the list lacks the volume: {output}");
        assert!(!Path::new("/mnt/data/greeting").exists(), "the file went to the bare folder");
        assert_eq!(fs::read_dir("/var/lib/stowage/volumes")?.count(), 0);
        Ok(())
    })
}
