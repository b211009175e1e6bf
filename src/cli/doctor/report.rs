//! The findings, as a person reads them.

use crate::cli::output::{printable, table};
use crate::doctor::{Finding, Status};

/// A section for each driver and one for the node, then the count.
pub fn for_people(findings: &[Finding]) -> String {
    let sections = findings.chunk_by(|one, other| one.driver == other.driver).map(|section| {
        let title: String = section[0].driver.as_ref().map_or("This node".into(), |name| format!("Driver {name}"));
        format!("{}\n{}", printable(&title), table(section.iter().flat_map(rows)))
    });
    let count = |status| findings.iter().filter(|one| one.status == status).count();
    let [failures, warnings, ok, skipped] = [Status::Failure, Status::Warning, Status::Ok, Status::Skipped].map(count);
    let counts = format!("failures: {failures}, warnings: {warnings}, ok: {ok}, skipped: {skipped}");
    sections.chain([counts]).collect::<Vec<_>>().join("\n\n")
}

fn rows(Finding { id, status, message, fix, .. }: &Finding) -> impl Iterator<Item = [String; 3]> {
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
