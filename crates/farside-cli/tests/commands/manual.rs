use std::process::Command;

use crate::program::{Outcome, farside};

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
