//! What commands print, and the question that they ask before they destroy.

use std::io::{self, IsTerminal, Write};

use clap::{Args, ValueEnum};
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use serde::Serialize;

use super::refuse;
use crate::settings::Result;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

impl Format {
    /// Prints `value` as JSON, or what `for_people` makes of it.
    pub fn print<T: Serialize>(self, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        match self {
            Self::Table => print(&for_people(value)),
            Self::Json => print(&serde_json::to_string_pretty(value)?),
        }
    }
}

pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        // As after `| head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

/// Aligned columns with no rules, so that `grep` and `awk` work on them.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A name is any user's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() }).collect()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

#[derive(Args)]
pub struct Confirmation {
    /// Do not ask first.
    #[arg(long, short)]
    yes: bool,
}

impl Confirmation {
    pub fn ask(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return refuse(format!("{question} There is no terminal to ask on; give --yes to go ahead"));
        }
        eprint!("{question} [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => refuse("nothing was changed"),
        }
    }
}
