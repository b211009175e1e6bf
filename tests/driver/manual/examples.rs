//! Reads the manual's blocks of shell commands, for the tests that run them. The cluster suite uses this too.

use std::fs;

use anyhow::{Context, Result, ensure};

/// Where an example's commands take effect, which decides the suite that runs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Host,
    Kubernetes,
    Nomad,
}

pub struct Example {
    /// The section that it is in, such as `backup.md#restore`.
    pub link: String,
    pub script: String,
    /// It follows a comment `<!-- not run: REASON -->`.
    pub is_excused: bool,
}

impl Example {
    pub fn place(&self) -> Place {
        if self.script.contains("nomad") {
            Place::Nomad
        } else if self.script.contains("kubectl") || self.script.contains("helm ") {
            Place::Kubernetes
        } else {
            Place::Host
        }
    }
}

/// As GitHub makes it.
pub fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

pub fn heading(line: &str) -> Option<&str> {
    line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' ')
}

/// `page` is the README, or a file in `docs/`.
pub fn examples_of(page: &str) -> Result<Vec<Example>> {
    let path = if page == "README.md" { page.to_owned() } else { format!("docs/{page}") };
    let text = fs::read_to_string(&path).context(path)?;
    let parts: Vec<_> = text.split("```").collect();
    let (mut section, mut examples) = ("", Vec::new());
    for pair in parts.chunks_exact(2) {
        let (prose, (language, script)) = (pair[0], pair[1].split_once('\n').unwrap_or_default());
        section = prose.lines().rev().find_map(heading).unwrap_or(section);
        if ["sh", "bash", "shell"].contains(&language) {
            let is_excused = prose.trim_end().lines().last().is_some_and(|line| line.starts_with("<!-- not run: "));
            examples.push(Example { link: format!("{page}#{}", anchor(section)), script: script.into(), is_excused });
        }
    }
    Ok(examples)
}

/// All the commands that a section has for one place.
pub fn script(link: &str, place: Place) -> Result<String> {
    let mut examples = examples_of(link.split('#').next().unwrap_or(link))?;
    examples.retain(|it| it.link == link && it.place() == place && !it.is_excused);
    ensure!(!examples.is_empty(), "{link} has no example for {place:?}");
    Ok(examples.into_iter().map(|it| it.script).collect())
}
