//! `--help`, `--version` and shell completions.

use crate::*;

fn commands() -> Vec<String> {
    let help = stdout(&mut soliton("--help"));
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = rows.map_while(|row| row.split_whitespace().next()).filter(|name| *name != "help").collect();
    assert!(names.contains(&"run") && names.contains(&"completions"), "{help}");
    names.into_iter().map(str::to_owned).collect()
}

#[test]
fn version_is_the_packages() {
    assert_eq!(stdout(&mut soliton("--version")), concat!("soliton ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn every_command_has_examples_in_its_help_and_a_place_in_the_manual() {
    let manual = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/cli.md")).unwrap();
    assert!(stdout(&mut soliton("--help")).contains("Examples:\n  soliton run "));
    for name in commands() {
        for flag in ["-h", "--help"] {
            let help = stdout(soliton(&name).arg(flag));
            assert!(help.contains(&format!("Examples:\n  soliton {name}")), "{help}");
        }
        assert!(manual.lines().any(|line| line.starts_with("## ") && line.contains(&format!("`{name}"))), "{name}");
    }
}

#[test]
fn each_shells_script_names_every_command() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = stdout(soliton("completions").arg(shell));
        assert!(commands().iter().all(|name| script.contains(name)) && script.contains("lora-alpha"), "{shell}");
        assert_eq!(json(soliton("completions").arg(shell))["script"], script);
    }
    soliton("completions csh").assert().code(2);
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = stdout(&mut soliton("completions bash"));
    for (words, expected) in [
        ("tr", "train"),
        ("serve --api", "--api-key"),
        ("run --think of", "off"),
        ("train --device c", "cpu cuda"),
        ("convert --quant q4", "q4_0 q4_k_m"),
    ] {
        let press_tab = format!(
            r#"COMP_WORDS=(soliton {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _soliton soliton "${{COMP_WORDS[COMP_CWORD]}}" "${{COMP_WORDS[COMP_CWORD - 1]}}"; echo "${{COMPREPLY[@]}}""#
        );
        assert_eq!(stdout(Command::new("bash").write_stdin(format!("{script}\n{press_tab}"))).trim(), expected);
    }
}
