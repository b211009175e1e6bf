//! What the commands tell a person and a shell without a driver.

use std::path::Path;

use super::*;

fn without_driver(words: &[&str]) -> Command {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    stowage(&Client::new(&folder.join("no-driver.sock"), folder), words)
}

/// An example gets as far as looking for the driver only if its arguments are sound.
#[test]
fn every_subcommand_has_examples_that_parse() -> Result<()> {
    let volume =
        ["list", "show", "create", "delete", "mount", "unmount", "resize", "restore"].map(|action| ["volume", action]);
    let snapshot = ["list", "show", "create", "delete"].map(|action| ["snapshot", action]);
    for [subject, action] in volume.into_iter().chain(snapshot) {
        let help = without_driver(&[subject, action, "--help"]).text()?;
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  stowage ")).collect();

        assert!(!examples.is_empty(), "{help}");
        for example in examples {
            without_driver(&example.split(' ').collect::<Vec<_>>()).assert_exits(5, "stowage serve");
        }
    }
    Ok(())
}

#[test]
fn bash_completes_commands_and_flags() -> Result<()> {
    let script = without_driver(&["completions", "bash"]).text()?;
    let complete = r#"
        source /dev/stdin
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        read -r function < <(complete -p stowage | sed 's/.*-F \([^ ]*\).*/\1/')
        "$function" stowage "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}"
    "#;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, script)?;

    for (line, expected) in [("stowage volume res", "resize restore"), ("stowage volume mount --rea", "--read-only")] {
        let mut bash = Command::new("bash");
        bash.args(["-c", complete, "bash"]).args(line.split(' ')).stdin(file.reopen()?);
        assert_eq!(run(&mut bash)?, expected);
    }
    Ok(())
}

#[test]
fn zsh_and_fish_get_scripts_of_their_own() -> Result<()> {
    for (shell, mark) in [("zsh", "#compdef stowage"), ("Fish", "complete -c stowage")] {
        let script = without_driver(&["completions", shell]).text()?;
        assert!(script.contains(mark) && script.contains("from-snapshot"), "{shell}");
    }
    Ok(())
}
