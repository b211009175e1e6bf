//! The README and `docs/` against the product: their links, the messages that they quote, and their examples.

mod examples;
mod host;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use examples::{Place, anchor, examples_of, heading};

use crate::harness::*;

const TASK_PAGES: &str = "README.md backup.md claims.md export.md kubernetes.md local.md lost-node.md moving.md moving-in.md \
                          nomad.md rebuilding.md serve.md shared.md snapshots.md upgrade.md";

fn files_in(folder: &str, depth: &str, pattern: &str) -> Result<Vec<PathBuf>> {
    Ok(cmd!("find", folder, "-maxdepth", depth, "-name", pattern)?.lines().map(PathBuf::from).collect())
}

/// A page without its blocks of code.
fn prose(page: &Path) -> Result<String> {
    Ok(fs::read_to_string(page).with_context(|| format!("read {page:?}"))?.split("```").step_by(2).collect())
}

fn headings(prose: &str) -> impl Iterator<Item = &str> {
    prose.lines().filter_map(heading)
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

/// The cluster suite is not part of every run, so this also notices an example that was renamed under it.
#[test]
fn every_example_of_a_task_page_is_run_by_a_test_or_says_why_not() -> Result<()> {
    let mut examples = Vec::new();
    for page in TASK_PAGES.split_whitespace() {
        examples.extend(examples_of(page)?.into_iter().filter(|it| !it.is_excused));
    }
    let mut faults = Vec::new();
    for (place, folder) in [
        (Place::Host, "tests/driver/manual"),
        (Place::Kubernetes, "tests/clusters/kubernetes"),
        (Place::Nomad, "tests/clusters/nomad"),
    ] {
        let sources: String =
            files_in(folder, "9", "*.rs")?.iter().map(fs::read_to_string).collect::<Result<_, _>>()?;
        let first_arguments = sources.split("(\"").skip(1).filter_map(|rest| rest.split('"').next());
        let is_section = |text: &&str| text.split_once(".md#").is_some_and(|(page, _)| !page.is_empty());
        let run: BTreeSet<_> = first_arguments.filter(is_section).collect();
        let written: BTreeSet<_> = examples.iter().filter(|it| it.place() == place).map(|it| &*it.link).collect();
        faults.extend(written.difference(&run).map(|link| format!("nothing in {folder} runs {link}")));
        faults.extend(run.difference(&written).map(|link| format!("{folder} runs {link}, which has no such example")));
    }
    assert!(!examples.is_empty() && faults.is_empty(), "{faults:#?}");
    Ok(())
}
