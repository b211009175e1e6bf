//! What users write against, held to `tests/fixtures/surface.txt`. See `docs/compatibility.md`.

mod declared;
mod served;

use std::collections::BTreeSet;
use std::fs::{self, File};

use crate::harness::*;

type Names = BTreeSet<String>;

/// Compares the list's lines of one kind with what the product has now.
fn hold(kind: &str, found: Names) -> Result<()> {
    let path = repository("tests/fixtures/surface.txt");
    // Each test rewrites only its own lines.
    let turn = File::open(&path)?;
    turn.lock()?;
    let mut lines: Names = fs::read_to_string(&path)?.lines().map(str::to_owned).collect();
    let released: Names =
        lines.iter().filter_map(|line| Some(line.strip_prefix(kind)?.strip_prefix(' ')?.into())).collect();

    let gone: Vec<_> = released.difference(&found).collect();
    ensure!(gone.is_empty(), "these were released and must keep working: {kind} {gone:#?}");
    let new: Vec<_> = found.difference(&released).collect();
    if std::env::var_os("REGENERATE").is_some() {
        lines.extend(new.iter().map(|name| format!("{kind} {name}")));
        return Ok(fs::write(&path, lines.into_iter().map(|line| line + "\n").collect::<String>())?);
    }
    ensure!(new.is_empty(), "to promise these for good, run REGENERATE=1 scripts/test surface: {kind} {new:#?}");
    Ok(())
}

#[test]
fn commands_flags_and_variables_are_as_released() -> Result<()> {
    let (flags, mut variables) = declared::command_line()?;
    variables.extend(declared::variables_without_a_flag()?);
    hold("command", flags).and(hold("variable", variables))
}

#[test]
fn chart_values_and_job_variables_are_as_released() -> Result<()> {
    hold("chart", declared::chart_values()?).and(hold("job", declared::job_variables()?))
}

#[test]
fn parameters_are_as_released() -> Result<()> {
    sandbox(|sandbox| hold("parameter", served::parameters(sandbox)?))
}

#[test]
fn metrics_are_as_released() -> Result<()> {
    sandbox(|sandbox| hold("metric", crate::monitoring::all_metric_names(sandbox)?))
}

#[test]
fn json_keys_are_as_released() -> Result<()> {
    sandbox(|sandbox| hold("json", served::json_keys(sandbox)?))
}
