use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, thread};

use super::*;

fn from(variables: &[(&str, &str)]) -> Result<Config> {
    Config::from_variables(variables.iter().map(|&(k, v)| (k.into(), v.into())))
}

fn from_file(bytes: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    from(&[variables, &[("FARSIDE_CONFIG", file.path().to_str().unwrap())]].concat())
}

fn value(config: &Config, name: &str) -> String {
    config.get(name).unwrap().value().to_owned()
}

#[track_caller]
fn refused<T: fmt::Debug>(outcome: Result<T>, words: &[&str]) -> String {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSetting);
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
    text
}

#[test]
fn every_default_is_shown_as_declared() {
    for setting in Config::default().settings() {
        assert_eq!(setting.value(), setting.default(), "{}", setting.name());
    }
}

#[test]
fn values_are_read_as_people_type_them() {
    for (name, typed, understood) in [
        ("transports", " TCP , Shm,tcp,\r", "tcp,shm"),
        ("devices", "mlx5_0:1 , mlx5_1", "mlx5_0:1,mlx5_1"),
        ("interfaces", "AUTO", "auto"),
        ("Peer-Timeout", "1.5M", "90s"),
        ("farside_peer_timeout", "500 ms", "500ms"),
        ("peer_timeout", ".25s", "250ms"),
        ("auth", "No", "off"),
        ("auth", "1", "on"),
        ("rdma_cm_reserved_qpn", "TRUE", "yes"),
        ("rdma_cm_source_address", "[2001:DB8::1]", "2001:db8::1"),
        ("traffic_class", "0x6A", "106"),
        ("pkey", "32769", "0x8001"),
        ("pool_limit", "1.5g", "1536MiB"),
        ("pool_limit", "4 KB", "4KiB"),
        ("root", "node1", "node1:13277"),
        ("log", "WARNING, farside = Debug", "warn,farside=debug"),
    ] {
        let mut config = Config::default();
        config.set(name, typed).unwrap();
        assert_eq!(value(&config, name), understood);
        config.set(name, understood).unwrap();
        assert_eq!(value(&config, name), understood);
    }
}

#[test]
fn a_bad_value_is_refused_with_its_name_origin_and_forms() {
    for (name, typed) in [
        ("FARSIDE_TRANSPORTS", "shm,rdma"),
        ("FARSIDE_TRANSPORTS", ","),
        ("FARSIDE_DEVICES", "mlx5_0:0"),
        ("FARSIDE_INTERFACES", "^docker0"),
        ("FARSIDE_GID_INDEX", "-1"),
        ("FARSIDE_TRAFFIC_CLASS", "256"),
        ("FARSIDE_SERVICE_LEVEL", "16"),
        ("FARSIDE_PKEY", "0x8000"),
        ("FARSIDE_PEER_TIMEOUT", "30"),
        ("FARSIDE_PEER_TIMEOUT", "0s"),
        ("FARSIDE_PEER_TIMEOUT", "1,5s"),
        ("FARSIDE_PEER_TIMEOUT", "1.2.3s"),
        ("FARSIDE_PEER_TIMEOUT", "169h"),
        ("FARSIDE_PEER_TIMEOUT", "99999999999999999999999999999999999h"),
        ("FARSIDE_POOL_LIMIT", "1.5"),
        ("FARSIDE_POOL_LIMIT", "9999999T"),
        ("FARSIDE_AUTH", "maybe"),
        ("FARSIDE_RDMA_CM_SOURCE_ADDRESS", "192.0.2.1:80"),
        ("FARSIDE_ROOT", "node1:port"),
        ("FARSIDE_LOG", "verbose"),
    ] {
        let forms = Config::default().get(name).unwrap().forms().to_owned();
        refused(from(&[(name, typed)]), &[name, typed, "environment", &forms]);
    }
}

#[test]
fn code_overrides_variables_which_override_the_file() {
    let file = "peer_timeout = '1s'\nconnect_timeout = '1s'\nrdma_cm_timeout = '1s'\n";
    let variables = [
        ("FARSIDE_PEER_TIMEOUT", "2s"),
        ("FARSIDE_CONNECT_TIMEOUT", "2s"),
        ("FARSIDE_RDMA_CM_TIMEOUT", " "),
    ];
    let mut config = from_file(file, &variables).unwrap();
    config.set("peer_timeout", "3s").unwrap();
    let seen = |name| {
        let setting = config.get(name).unwrap();
        (setting.value().to_owned(), setting.origin().clone())
    };
    assert_eq!(seen("peer_timeout"), ("3s".into(), Origin::Code));
    assert_eq!(seen("connect_timeout"), ("2s".into(), Origin::Environment));
    assert!(matches!(seen("rdma_cm_timeout"), (v, Origin::File { line: 3, .. }) if v == "1s"));
}

#[test]
fn a_misspelt_name_gets_a_suggestion() {
    for (typed, meant) in [
        ("FARSIDE_TRANSPORT", Some("FARSIDE_TRANSPORTS")),
        ("farside_transports", Some("FARSIDE_TRANSPORTS")),
        ("FARSIDE_PEER_TIMOUT", Some("FARSIDE_PEER_TIMEOUT")),
        ("FARSIDE_LOG_LEVEL", Some("FARSIDE_LOG")),
        ("FARSIDE_GID", Some("FARSIDE_GID_INDEX")),
        ("FARSIDE_RNAK", Some("FARSIDE_RANK")),
        ("FARSIDE_ZEBRA", None),
    ] {
        let config = from(&[(typed, "tcp"), ("FARSIDE_JOB", "1"), ("PATH", "/")]).unwrap();
        let [unknown] = config.unknown() else { panic!("{:?}", config.unknown()) };
        assert_eq!((unknown.name(), unknown.suggestion()), (typed, meant));
    }
    refused(Config::default().set("pkye", "1"), &["did you mean pkey?"]);
}

/// These bytes are a promise: every later release must read them the same way.
#[test]
fn a_version_1_file_is_read_however_it_was_saved() {
    let text = "version = 1 # é\ntransports = ['verbs', 'TCP']\nFARSIDE_PKEY = 0x8001\n\
                auth = false\nfrom_the_future = 1\n[rdma_cm]\ntimeout = \"2s\"\n";
    let wide = format!("\u{feff}{text}");
    for bytes in [
        text.as_bytes().to_vec(),
        wide.replace('\n', "\r\n").into_bytes(),
        wide.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.chars().map(|c| c as u8).collect(),
    ] {
        let config = from_file(bytes, &[]).unwrap();
        let values = ["transports", "pkey", "auth", "rdma_cm_timeout"].map(|n| value(&config, n));
        assert_eq!(values, ["verbs,tcp", "0x8001", "off", "2s"]);
        assert_eq!(config.unknown()[0].name(), "from_the_future");
    }
}

#[test]
fn a_bad_file_is_refused_with_the_line() {
    for (text, words) in [
        ("\npeer_timeout = 30", ["line 2", "with its unit"]),
        ("\n\npeer_timeout = 30s", ["line 3", "TOML"]),
        ("pkey = 1\nPKEY = 2", ["line 1", "line 2"]),
        ("pkey = 'new'\nversion = 2", ["line 2", "upgrade"]),
        ("\npkey\u{a0}= 1", ["line 2", "no-break space"]),
        ("log = “warn”", ["line 1", "curly quotes"]),
        ("```toml\npkey = 1\n```", ["line 1", "Markdown fence"]),
        ("transports = []", ["line 1", "shm, verbs and tcp"]),
        ("config = 'other'", ["line 1", "environment"]),
    ] {
        refused(from_file(text, &[]), &words);
    }
    let missing = from(&[("FARSIDE_CONFIG", "/nonexistent/a.toml")]);
    refused(missing, &["FARSIDE_CONFIG", "/nonexistent/a.toml"]);
    refused(from(&[("FARSIDE_CONFIG", "/dev/zero")]), &["larger"]);
}

#[test]
fn the_secret_is_never_shown() {
    let config = from(&[("FARSIDE_SECRET", "hunter2"), ("FARSIDE_SECRT", "hunter2")]).unwrap();
    let (settings, secret) = (config.settings(), config.secret().unwrap());
    let mut shown = format!("{config:?} {settings:?} {secret:?} {:?}", config.unknown());
    for text in ["secret = hunter2", "secret = \"hunter2", "secret = ['hunter2']"] {
        shown += &refused(from_file(text, &[]), &["line 1"]);
    }
    assert!(!shown.contains("hunter2"), "{shown}");
}

fn key_of(name: &str, value: &str) -> Result<[u8; 32]> {
    Ok(*from(&[(name, value)])?.secret()?.unwrap().key())
}

#[test]
fn a_secret_file_and_a_variable_with_its_text_give_the_version_1_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let expected = blake3::derive_key("farside shared secret, version 1", b"farside-secret-v1:ab");
    fs::write(&file, "\u{feff}farside-secret-v1:ab\r\n").unwrap();
    assert_eq!(key_of("FARSIDE_SECRET_FILE", path).unwrap(), expected);
    assert_eq!(key_of("FARSIDE_SECRET", "farside-secret-v1:ab").unwrap(), expected);

    fs::write(&file, "farside-secret-v2:ab").unwrap();
    refused(key_of("FARSIDE_SECRET_FILE", path), &[path, "later"]);
    fs::write(&file, "\n").unwrap();
    refused(key_of("FARSIDE_SECRET_FILE", path), &[path, "empty"]);
    refused(key_of("FARSIDE_SECRET_FILE", "/nonexistent"), &["No such"]);
    assert!(from(&[("FARSIDE_AUTH", "off")]).unwrap().secret().unwrap().is_none());
}

#[test]
fn a_pipe_gives_its_settings_or_its_secret_every_time() {
    let piped = |text: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut writer, text.as_bytes()).unwrap();
        (format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&reader)), reader)
    };
    // The second round's pipes may get the names of the first's.
    for text in ["7s", "8s"] {
        let settings = piped(&format!("peer_timeout = '{text}'\nsecret_file = 'key'"));
        let secret = piped(text);
        for _ in 0..2 {
            let config = from(&[("FARSIDE_CONFIG", &settings.0)]).unwrap();
            assert_eq!(
                [value(&config, "peer_timeout"), value(&config, "secret_file")],
                [text, "key"]
            );
            let key = key_of("FARSIDE_SECRET_FILE", &secret.0).unwrap();
            assert_eq!(key, key_of("FARSIDE_SECRET", text).unwrap());
        }
    }
}

#[test]
fn a_relative_secret_file_is_beside_the_configuration_file() {
    let config = from_file("secret_file = 'key'", &[]).unwrap();
    let folder = config.config.as_ref().unwrap().parent().unwrap();
    assert_eq!(config.secret_file, Some(folder.join("key")));
}

#[test]
fn racing_ranks_make_one_private_secret_file() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("config/farside/secret");
    let start = std::sync::Barrier::new(8);
    let rank = || {
        start.wait();
        secret::read_or_make(&path).unwrap()
    };
    let secrets = thread::scope(|s| [(); 8].map(|()| s.spawn(rank)).map(|t| t.join().unwrap()));
    assert!(secrets.iter().all(|secret| secret.key() == secrets[0].key()));
    assert!(secrets[0].remedy().contains(path.to_str().unwrap()));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
}

#[test]
fn the_reference_page_lists_the_table() {
    const HEAD: &str = "| Variable | Default | Meaning | Values |\n|---|---|---|---|\n";
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/settings.md");
    let page = fs::read_to_string(&path).unwrap();
    let (before, rest) = page.split_once(HEAD).unwrap();
    let after = &rest[rest.find("\n## ").unwrap()..];
    let mut expected = format!("{before}{HEAD}");
    for setting in Config::default().settings() {
        let (name, help, forms) = (setting.name(), setting.help(), setting.forms());
        let default = match setting.default() {
            "" => String::new(),
            default => format!("`{default}`"),
        };
        expected += &format!("| `{name}` | {default} | {help} | {forms} |\n");
    }
    expected += after;
    if std::env::var_os("FARSIDE_TEST_REWRITE").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    let stale = "docs/settings.md is stale: run this test with FARSIDE_TEST_REWRITE=1";
    assert!(fs::read_to_string(&path).unwrap() == expected, "{stale}");
}
