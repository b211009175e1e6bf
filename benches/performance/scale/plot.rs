//! Draws the median lifecycle times as bars, grouped by pool.

use std::fmt::Write;

use super::{Pool, Times, Way};
use crate::harness::Result;

const WIDTH: f64 = 640.0;
const MARGIN: f64 = 16.0;
const BARS_START: f64 = 100.0;
const LONGEST_BAR: f64 = 460.0;
const LINE: f64 = 20.0;

pub fn draw(times: &Times) -> Result<String> {
    let slowest = times.values().map(|samples| samples.median()).fold(0.0, f64::max);
    let mut body = String::new();
    let mut y = MARGIN + LINE / 2.0;
    let title = "Create, stage, publish, unpublish, unstage and delete a directory volume (median)";
    writeln!(body, r#"<text x="{MARGIN}" y="{y}" font-size="14">{title}</text>"#)?;
    for pool in Pool::ALL {
        y += LINE * 1.5;
        writeln!(body, r#"<text x="{MARGIN}" y="{y}" font-weight="bold">{}</text>"#, pool.label())?;
        for ((_, way), samples) in times.iter().filter(|((measured, _), _)| *measured == pool) {
            y += LINE;
            let (name, colour) = match way {
                Way::Floor => ("floor", "#9aa0a6"),
                Way::Stowage => ("stowage", "#0072b2"),
                Way::Hostpath => ("hostpath", "#e69f00"),
            };
            let length = (LONGEST_BAR * samples.median() / slowest).round();
            let (top, end) = (y - 12.0, BARS_START + length + 6.0);
            writeln!(body, r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#, BARS_START - 8.0)?;
            writeln!(body, r#"<rect x="{BARS_START}" y="{top}" width="{length}" height="15" fill="{colour}"/>"#)?;
            writeln!(body, r#"<text x="{end}" y="{y}">{:.1} ms</text>"#, samples.median() * 1000.0)?;
        }
    }
    let size = format!(r#"width="{WIDTH}" height="{}""#, y + MARGIN);
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">
<rect {size} fill="white"/>
{body}</svg>
"#
    ))
}
