//! Figures beside their targets, as a table and as JSON in `target/performance`.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::harness::Result;
use crate::turns::Samples;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The figure is for information.
    None,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    work: String,
    figure: f64,
    /// Follows the figure, as in `1.2 times the floor` or `9 MiB`.
    unit: String,
    target: Target,
    met: Option<bool>,
    /// The measurements behind the figure.
    detail: String,
}

impl Row {
    pub fn new(work: impl Into<String>, figure: f64, unit: &str, target: Target) -> Self {
        let met = match target {
            Target::AtMost(limit) => Some(figure <= limit),
            Target::AtLeast(limit) => Some(figure >= limit),
            Target::None => None,
        };
        Self { work: work.into(), figure, unit: unit.into(), target, met, detail: String::new() }
    }

    /// Compares two contenders' times.
    pub fn ratio(work: impl Into<String>, ours: &Samples, baseline: &Samples, unit: &str, target: Target) -> Self {
        Self::new(work, ours.ratio_to(baseline), unit, target).detail(format!("{ours} against {baseline}"))
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { work, figure, unit, detail, .. } = self;
        let target = match self.target {
            Target::AtMost(limit) => format!("at most {limit}"),
            Target::AtLeast(limit) => format!("at least {limit}"),
            Target::None => "none".into(),
        };
        let verdict = self.met.map_or("", |met| if met { ": met" } else { ": **missed**" });
        write!(out, "| {work} | {} {unit} | {target}{verdict} | {detail} |", (figure * 100.0).round() / 100.0)
    }
}

/// Where results are kept.
pub fn folder() -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("performance");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

pub fn save(benchmark: &str, rows: &[Row]) -> Result<()> {
    Ok(fs::write(folder()?.join(format!("{benchmark}.json")), serde_json::to_vec_pretty(rows)?)?)
}

pub fn load(benchmark: &str) -> Result<Vec<Row>> {
    Ok(serde_json::from_slice(&fs::read(folder()?.join(format!("{benchmark}.json")))?)?)
}

/// Prints the table as `docs/performance.md` has it.
pub fn print(rows: &[Row]) -> Result<()> {
    println!("\n| Work | Figure | Target | Measured |\n| --- | --- | --- | --- |");
    rows.iter().for_each(|row| println!("{row}"));
    println!("\nThe results are also in {}", folder()?.display());
    Ok(())
}
