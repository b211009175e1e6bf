//! The manual, the alerts and the dashboard, against real scrapes and Prometheus' own `promtool`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use super::scrape::Scrape;
use super::scrape_each_backend;
use crate::harness::*;

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/monitoring.md");
const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/stowage/monitoring/alerts.yaml");
const ALERT_CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/alerts.test.yaml");
const DASHBOARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/stowage/monitoring/dashboard.json");

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

#[test]
fn what_is_scraped_is_well_formed_and_is_what_the_manual_the_alerts_and_the_dashboard_name() -> Result<()> {
    sandbox(|sandbox| {
        let scrapes = scrape_each_backend(sandbox)?;

        for scrape in &scrapes {
            fs::write(sandbox.path("scrape"), &scrape.text)?;
            run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(sandbox.path("scrape"))?))?;
        }
        assert_eq!(documented()?, scrapes.iter().flat_map(served).collect());
        for file in [ALERTS, DASHBOARD] {
            for name in words(&fs::read_to_string(file)?).filter(|word| word.starts_with("stowage_")) {
                assert!(scrapes.iter().any(|scrape| scrape.has(name)), "{file} has {name}, which no driver serves");
            }
        }
        Ok(())
    })
}

/// A metric's name, its type, and its labels.
type Metric = (String, String, BTreeSet<String>);

fn documented() -> Result<BTreeSet<Metric>> {
    let row = |line: &str| match line.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect::<Vec<_>>()[..] {
        ["", name, kind @ ("counter" | "gauge" | "histogram"), labels, _, ""] => {
            Some((name.into(), kind.into(), words(labels).map(Into::into).collect()))
        }
        _ => None,
    };
    Ok(fs::read_to_string(MANUAL)?.lines().filter_map(row).collect())
}

fn served(scrape: &Scrape) -> Vec<Metric> {
    let describe = |(name, kind): (&str, &str)| {
        let series = if kind == "histogram" { format!("{name}_count") } else { name.to_owned() };
        (name.into(), kind.into(), scrape.all(&series).flat_map(|sample| sample.labels.keys().cloned()).collect())
    };
    scrape.text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).map(describe).collect()
}

#[test]
fn each_alert_fires_when_it_should_and_only_then_and_is_in_the_manual() -> Result<()> {
    cmd!("promtool", "check", "rules", "--lint-fatal", ALERTS)?;
    cmd!("promtool", "test", "rules", ALERT_CASES)?;

    let alerts_in = |file| -> Result<BTreeSet<String>> {
        let is_alert = |word: &&str| word.strip_prefix("Stowage").is_some_and(|rest| !rest.is_empty());
        Ok(words(&fs::read_to_string(file)?).filter(is_alert).map(Into::into).collect())
    };
    assert_eq!(alerts_in(ALERT_CASES)?, alerts_in(ALERTS)?);
    assert_eq!(alerts_in(MANUAL)?, alerts_in(ALERTS)?);
    Ok(())
}

#[test]
fn each_query_of_the_dashboard_parses() -> Result<()> {
    let dashboard: Value = fs::read_to_string(DASHBOARD)?.parse()?;
    let mut rules = Vec::new();
    for panel in dashboard["panels"].as_array().context("no panels")? {
        for target in panel["targets"].as_array().context("no queries")? {
            let query = target["expr"].as_str().context("no query")?.replace("$__rate_interval", "5m");
            rules.push(json!({ "record": format!("query{}", rules.len()), "expr": query }));
        }
    }
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())?;

    let verdict = cmd!("promtool", "check", "rules", file.path())?;

    assert!(verdict.contains(&format!("{} rules found", rules.len())), "{verdict}");
    Ok(())
}
