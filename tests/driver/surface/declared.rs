//! The part of the surface that needs no running driver.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::Names;
use crate::harness::*;

/// Each command and each of its flags, and the flags' variables, as `--help` gives them.
pub fn command_line() -> Result<(Names, Names)> {
    let (mut flags, mut variables) = (Names::new(), Names::new());
    let mut commands = vec!["stowage".to_owned(), "stowage linstor-wait-until".to_owned()];
    while let Some(command) = commands.pop() {
        let help = run(Command::new(STOWAGE).env_clear().args(command.split(' ').skip(1)).arg("-h"))?;
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let children = listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
        commands.extend(children.map(|name| format!("{command} {name}")));
        for line in help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --")) {
            let spellings = line.split_whitespace().take_while(|word| word.starts_with('-'));
            let spellings =
                spellings.map(|word| word.trim_end_matches(',')).filter(|word| !["-h", "--help"].contains(word));
            flags.extend(spellings.map(|flag| format!("{command} {flag}")));
        }
        variables
            .extend(help.split("[env: ").skip(1).filter_map(|rest| rest.split(['=', ']']).next().map(str::to_owned)));
        flags.insert(command);
    }
    Ok((flags, variables))
}

/// Those of other programs' interfaces. Nothing lists them but the source that reads them.
pub fn variables_without_a_flag() -> Result<Names> {
    let pattern = r#"\b(variable|parsed|switch_variable|pem)\("\K[A-Z_]+"#;
    Ok(cmd!("grep", "-rhoP", pattern, repository("src"))?.lines().map(str::to_owned).collect())
}

pub fn chart_values() -> Result<Names> {
    let schema = serde_json::from_slice(&fs::read(repository("deploy/helm/stowage/values.schema.json"))?)?;
    Ok(properties(&schema, &schema, ""))
}

fn properties(schema: &Value, node: &Value, path: &str) -> Names {
    let referred = node["$ref"].as_str().and_then(|target| schema.pointer(target.trim_start_matches('#')));
    let combined = ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| node[key].as_array()).flatten();
    let mut found: Names =
        referred.into_iter().chain(combined).flat_map(|part| properties(schema, part, path)).collect();
    let named = node["properties"].as_object().into_iter().flatten().map(|(name, child)| (name.as_str(), child));
    let any = Some(&node["additionalProperties"]).filter(|child| child.is_object()).map(|child| ("*", child));
    for (name, child) in named.chain(any) {
        found.insert(format!("{path}{name}"));
        found.extend(properties(schema, child, &format!("{path}{name}.")));
    }
    found
}

pub fn job_variables() -> Result<Names> {
    let mut found = Names::new();
    for file in fs::read_dir(repository("deploy/nomad"))? {
        let file = file?;
        let name = file.file_name();
        let Some(job) = name.to_str().and_then(|name| name.strip_suffix(".nomad.hcl")) else { continue };
        let text = fs::read_to_string(file.path())?;
        let variables = text.lines().filter_map(|line| line.strip_prefix("variable \"")?.split('"').next());
        found.extend(variables.map(|variable| format!("{job} {variable}")));
    }
    Ok(found)
}
