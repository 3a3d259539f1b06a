use crate::program::{Outcome, farside};

#[test]
fn json_gives_each_value_with_its_origin_and_hides_the_secret() {
    let mut command = farside(&["config", "--json"]);
    let outcome = Outcome::of(command.env("FARSIDE_PEER_TIMEOUT", "1.5m")).expect(0, &[]);
    let row = outcome.row("name", "FARSIDE_PEER_TIMEOUT");
    let fields = ["value", "default", "origin"].map(|field| row[field].clone());
    assert_eq!(fields, ["90s", "30s", "environment"]);
    assert!(row["help"].as_str().unwrap().contains("silent"));
    assert!(!outcome.stdout.contains("a test's secret"));
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_bad_setting_or_option_exits_with_2() {
    let outcome = Outcome::of(farside(&["config"]).env("FARSIDE_AUTH", "maybe"));
    assert_eq!(outcome.expect(2, &["FARSIDE_AUTH", "yes"]).stdout, "");
    Outcome::of(&mut farside(&["config", "pkye"])).expect(2, &["pkey"]);
    Outcome::of(&mut farside(&["confg"])).expect(2, &["config"]);
}

#[test]
fn a_misspelt_variable_is_warned_about_once_unless_the_log_is_off() {
    let mut command = farside(&["config"]);
    let outcome = Outcome::of(command.env("FARSIDE_TRANSPORT", "tcp"));
    let outcome = outcome.expect(0, &["did you mean FARSIDE_TRANSPORTS?"]);
    assert_eq!(outcome.stderr.lines().count(), 1);
    assert_eq!(Outcome::of(command.env("FARSIDE_LOG", "OFF")).stderr, "");
}

#[test]
fn a_closed_stdout_ends_quietly_and_a_full_one_is_an_error() {
    let (_, closed) = std::io::pipe().unwrap();
    let outcome = Outcome::of(farside(&["config"]).stdout(closed));
    assert_eq!(outcome.expect(0, &[]).stderr, "");
    let full = std::fs::File::options().write(true).open("/dev/full");
    Outcome::of(farside(&["config"]).stdout(full.unwrap())).expect(1, &["cannot write"]);
}

#[test]
fn settings_from_a_pipe_apply_to_the_program_and_to_its_ranks() {
    let piped = |args: &[&str], text: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut writer, text.as_bytes()).unwrap();
        drop(writer);
        Outcome::of(farside(args).env("FARSIDE_CONFIG", "/dev/stdin").stdin(reader))
    };
    let show = ["config", "--json", "peer_timeout"];
    let in_ranks = [&["run", "-n", "2", "--", env!("CARGO_BIN_EXE_farside")], &show[..]].concat();
    for (args, count) in [(&show[..], 1), (&in_ranks, 2)] {
        let outcome = piped(args, "peer_timeout = '7s'").expect(0, &[]);
        let values: Vec<_> = outcome.rows().iter().map(|row| row["value"].clone()).collect();
        assert_eq!(values, vec!["7s"; count]);
        assert_eq!(outcome.stderr, "");
        piped(args, "peer_timeout = 'soon'").expect(2, &["FARSIDE_PEER_TIMEOUT", "soon"]);
    }
    piped(&show, "").expect(0, &["is empty", "only one process can read a pipe"]);
}
