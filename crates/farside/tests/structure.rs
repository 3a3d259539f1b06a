//! Rules for the library's source that the compiler cannot state.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// From the top down. A module may use those in its own row, and those below.
const LAYERS: &[&[&str]] = &[
    &["team"],
    &["collective"],
    &[
        "context", "worker", "listener", "endpoint", "region", "remote", "request", "message",
        "watch", "lend",
    ],
    &["service"],
    &["engine"],
    &["connect"],
    &["resources"],
    &["transport"],
    &["memory"],
    &["route"],
    &["config"],
    &["protocol"],
    &["address"],
    &["sys"],
    &["error"],
];

/// The only modules that may lift the lint against `unsafe`. Look for a safe interface in one of them before adding another.
const UNSAFE: &[&str] = &[
    "collective::lend",
    "engine::lend",
    "lend",
    "memory::allocator",
    "memory::bulk",
    "memory::half_word",
    "memory::local",
    "memory::owned",
    "memory::shared",
    "sys::biased_lock::arc",
    "sys::biased_lock::lock",
    "sys::calls",
    "sys::fd",
    "sys::mapping",
    "transport::verbs::pair",
];

/// Modules and files that exist only for tests and fuzzers, and may use anything.
const FOR_TESTS: &[&str] = &["harness", "tests", "fuzz", "model", "simulation", "simulator"];

struct Source {
    /// As in `["transport", "shm", "ring"]`.
    module: Vec<String>,
    /// Without comments, `forbid` attributes, or the tests at its end.
    code: String,
}

fn sources() -> Vec<Source> {
    fn collect(folder: &Path, parent: &[String], sources: &mut Vec<Source>) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let own = (name != "mod").then(|| name.to_owned());
            let module: Vec<_> = parent.iter().cloned().chain(own).collect();
            if path.is_dir() {
                collect(&path, &module, sources);
            } else if name != "lib" {
                let text = fs::read_to_string(&path).unwrap();
                let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
                let is_code = |line: &&str| {
                    !line.trim_start().starts_with("//") && !line.starts_with("#![forbid")
                };
                let code = lines.filter(is_code).flat_map(|line| ["\n", line]).collect();
                sources.push(Source { module, code });
            }
        }
    }
    let mut sources = Vec::new();
    collect(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    sources.retain(|source| !source.module.iter().any(|name| FOR_TESTS.contains(&name.as_str())));
    assert!(!sources.is_empty());
    sources
}

impl Source {
    fn name(&self) -> String {
        self.module.join("::")
    }

    /// The names that it takes from the crate's root, as `crate::name` or through enough `super`s.
    fn root_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for prefix in
            ["crate::".to_owned(), format!("\nuse {}", "super::".repeat(self.module.len()))]
        {
            for rest in self.code.split(&prefix).skip(1) {
                let mut depth = 0;
                let mut starts = vec![if rest.starts_with('{') { 1 } else { 0 }];
                for (at, letter) in rest.char_indices() {
                    depth += i32::from(letter == '{') - i32::from(letter == '}');
                    match (depth, letter) {
                        (..=0, _) => break,
                        (1, ',') => starts.push(at + 1),
                        _ => {}
                    }
                }
                let is_end = |letter: char| !letter.is_alphanumeric() && letter != '_';
                names.extend(starts.iter().flat_map(|&at| rest[at..].trim().split(is_end).next()));
            }
        }
        names.retain(|name| !name.is_empty());
        names
    }
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

#[test]
fn imports_point_down_and_name_the_module_that_defines_them() {
    let mut faults = Vec::new();
    for source in sources() {
        let (name, own) = (source.name(), layer(&source.module[0]));
        let own = own.unwrap_or_else(|| panic!("{name} is in no layer (add it to LAYERS)"));
        for used in source.root_names() {
            match layer(used) {
                None => faults.push(format!("{name} takes {used} through the crate's root")),
                Some(other) if other < own => faults.push(format!("{name} uses {used}, above it")),
                Some(_) => {}
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_thread_starts_with_its_signals_blocked() {
    for source in sources().iter().filter(|source| source.name() != "sys::thread") {
        let code = source.code.replace("sys::thread::spawn", "");
        for way in ["thread::spawn", "thread::Builder", "thread::scope"] {
            assert!(!code.contains(way), "{} uses {way}, not sys::thread::spawn", source.name());
        }
    }
}

#[test]
fn only_the_listed_modules_hold_unsafe_code() {
    let sources = sources();
    let those_with = |words: &[&str]| -> BTreeSet<String> {
        let has_one = |source: &&Source| words.iter().any(|word| source.code.contains(word));
        sources.iter().filter(has_one).map(Source::name).collect()
    };
    let listed = UNSAFE.iter().map(|&name| name.to_owned()).collect();
    assert_eq!(those_with(&["unsafe_code"]), listed, "these lift the lint");
    let uses = ["unsafe {", "unsafe fn", "unsafe impl", "unsafe trait"];
    assert_eq!(those_with(&uses), listed, "these need to");
}
