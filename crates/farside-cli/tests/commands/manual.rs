use std::process::Command;

use crate::program::{Outcome, assert_has, farside};

#[test]
fn bash_completes_commands_and_options() {
    let script = Outcome::of(&mut farside(&["completions", "Bash"])).expect(0, &[]);
    let complete = |words: &str| {
        let ask = format!(
            "{}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _farside farside \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo ${{COMPREPLY[@]}}",
            script.stdout
        );
        Outcome::of(Command::new("bash").args(["-c", &ask])).stdout
    };
    assert_eq!(complete("farside conf"), "config\n");
    assert_eq!(complete("farside run --no"), "--no-pin\n");
    assert_eq!(complete("farside super"), "\n");
}

#[test]
fn the_man_page_has_the_commands_their_options_and_the_settings() {
    let page = Outcome::of(&mut farside(&["man"])).expect(0, &[]).stdout;
    for part in [".TH farside 1", ".SH FARSIDE RUN", r"\-\-grace", "FARSIDE_PKEY"] {
        assert!(page.contains(part), "no {part} in {page}");
    }
    assert!(!page.contains("supervise"));
}

#[test]
fn the_examples_of_the_commands_page_run() {
    let page = include_str!("../../../../docs/commands.md");
    let folder = std::path::Path::new(env!("CARGO_BIN_EXE_farside")).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let examples = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    // A failure must not leave the listener running, with its output open.
    let script = format!("trap 'kill $! 2> /dev/null || :' EXIT\n{}", String::from_iter(examples));
    let mut shell = Command::new("bash");
    shell.args(["-ec", &script]).env("PATH", path).env("FARSIDE_SECRET", "a test's secret");
    let output = Outcome::of(&mut shell).expect(0, &[]).stdout;
    assert_has(output, &["moved checked data", "data checked, round trip", "=90s", "rank 1 of 2"]);
}
