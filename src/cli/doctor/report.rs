//! The findings, as a person reads them.

use crate::cli::output::{printable, table};
use crate::doctor::{Finding, Status};

/// A section for each driver, for this node and for each other one, then the count.
pub fn for_people(findings: &[Finding]) -> String {
    let sections =
        findings.chunk_by(|one, other| (&one.driver, &one.node) == (&other.driver, &other.node)).map(section);
    let count = |status| findings.iter().filter(|one| one.status == status).count();
    let [failures, warnings, ok, skipped] = [Status::Failure, Status::Warning, Status::Ok, Status::Skipped].map(count);
    let counts = format!("failures: {failures}, warnings: {warnings}, ok: {ok}, skipped: {skipped}");
    sections.chain([counts]).collect::<Vec<_>>().join("\n\n")
}

/// Of another node it shows only what is wrong.
fn section(findings: &[Finding]) -> String {
    let title = match &findings[0] {
        Finding { node: Some(node), .. } => {
            format!("Node {node}: {} ok", findings.iter().filter(|one| one.status == Status::Ok).count())
        }
        Finding { driver: Some(driver), .. } => format!("Driver {driver}"),
        _ => "This node".into(),
    };
    let shown = findings.iter().filter(|one| one.node.is_none() || one.fix.is_some());
    format!("{}\n{}", printable(&title), table(shown.flat_map(rows))).trim_end().into()
}

pub fn rows(Finding { id, status, message, fix, .. }: &Finding) -> impl Iterator<Item = [String; 3]> {
    let fix = fix.as_ref().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
    [[word(*status).into(), id.clone(), message.clone()]].into_iter().chain(fix)
}

fn word(status: Status) -> &'static str {
    match status {
        Status::Ok => "ok",
        Status::Skipped => "skipped",
        Status::Warning => "warning",
        Status::Failure => "FAILURE",
    }
}
