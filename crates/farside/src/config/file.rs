//! The configuration file: TOML, with a key for each setting.
//!
//! Every release reads the files of those before it. `version` is optional and 1 by default, and
//! will rise only if an existing key changes its meaning. An unknown key is only a warning, so that
//! one file can serve several releases.

use std::collections::{BTreeMap, btree_map};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use toml::de::{DeTable, DeValue};

use super::table::ROWS;
use super::{Config, Origin, UnknownSetting, find, invalid, key, variable};
use crate::error::Result;
use crate::sys::lock;

const VERSION: u64 = 1;

/// A key with its value, and the offset at which it stands.
type Entry<'a> = (usize, String, &'a DeValue<'a>);

impl Config {
    /// Takes from the file whatever is still at its default, and checks the rest.
    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        let bytes = read_small(path).map_err(|cause| {
            self.refuse("config", format!("{cause} (name a TOML file, or unset it)"))
        })?;
        let text = decode(&bytes);
        let line_of = |offset| 1 + text.bytes().take(offset).filter(|&b| b == b'\n').count();
        let origin = |offset| Origin::File { path: path.to_owned(), line: line_of(offset) };
        // The parser's own display quotes the line, which may hold the secret.
        let table = DeTable::parse(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let (place, cause) = (origin(offset).place(), error.message());
            let line = text.lines().nth(line_of(offset) - 1);
            let remedy = syntax_remedy(line.unwrap_or_default());
            invalid(format!("cannot read the TOML {place}: {cause} ({remedy})"))
        })?;
        let mut entries = Vec::new();
        flatten("", table.get_ref(), &mut entries);
        // A later version's other keys may not make sense here, so its number is looked at first.
        entries.sort_by_key(|(offset, name, _)| (key(name) != "version", *offset));

        let mut seen: Vec<Option<Origin>> = vec![None; ROWS.len()];
        let mut overridden = Self::default();
        for (offset, name, value) in entries {
            let origin = origin(offset);
            if key(&name) == "version" {
                check_version(value, &origin)?;
            } else if let Some(row) = find(&name) {
                if let Some(first) = seen[row].replace(origin.clone()) {
                    let (name, first, second) = (variable(row), first.place(), origin.place());
                    return Err(invalid(format!(
                        "{name} is set {first} and again {second} (remove one)"
                    )));
                }
                let text = setting_text(row, value, path, &origin)?;
                match self.origins[row] {
                    Origin::Environment => overridden.store(row, &text, origin)?,
                    _ => self.store(row, &text, origin)?,
                }
            } else {
                self.unknown.push(UnknownSetting::new(&name, origin));
            }
        }
        Ok(())
    }
}

/// Reads a file, but not for ever if the path names something like `/dev/zero`.
pub(super) fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    const LARGEST: usize = 1 << 20;
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(LARGEST as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    let about = fs::metadata(path)?;
    let bytes = if about.is_file() { read() } else { read_once(path, &about, read) }?;
    if bytes.len() > LARGEST {
        return Err(io::Error::other("the file is larger than 1 MiB"));
    }
    Ok(bytes)
}

/// A pipe or a terminal gives its bytes only once, so the process remembers them.
fn read_once(
    path: &Path,
    about: &fs::Metadata,
    read: impl FnOnce() -> io::Result<Vec<u8>>,
) -> io::Result<Vec<u8>> {
    /// A device, an inode, and a time of creation in case the inode's number is used again.
    type Identity = (u64, u64, Option<SystemTime>);
    static STREAMS: Mutex<BTreeMap<Identity, Vec<u8>>> = Mutex::new(BTreeMap::new());

    let bytes = match lock(&STREAMS).entry((about.dev(), about.ino(), about.created().ok())) {
        btree_map::Entry::Occupied(known) => return Ok(known.get().clone()),
        btree_map::Entry::Vacant(unknown) => unknown.insert(read()?).clone(),
    };
    if bytes.is_empty() && about.file_type().is_fifo() {
        let why = "only one process can read a pipe, so give several a file or variables";
        tracing::warn!("the pipe {path:?} is empty ({why})");
    }
    Ok(bytes)
}

/// Text as editors save it: UTF-8, or UTF-16 after a byte-order mark, with any line ending.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        // Another encoding does no harm in a comment, and `setting_text` refuses it in a value.
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Text pasted from a web page or a chat has characters that look right, and are not.
fn syntax_remedy(line: &str) -> &'static str {
    if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "the line has a no-break space; type an ordinary one"
    } else if line.contains(['“', '”', '‘', '’']) {
        "the line has curly quotes; type straight ones"
    } else if line.trim_start().starts_with("```") {
        "the line is a Markdown fence; remove it"
    } else {
        r#"write each setting once, as in connect_timeout = "10s""#
    }
}

/// Joins a table's name to its keys, so that `timeout` under `[rdma_cm]` is `rdma_cm_timeout`.
fn flatten<'a>(prefix: &str, table: &'a DeTable<'a>, entries: &mut Vec<Entry<'a>>) {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.get_ref());
        match value.get_ref() {
            DeValue::Table(inner) => flatten(&format!("{name}_"), inner, entries),
            value => entries.push((key.span().start, name, value)),
        }
    }
}

fn check_version(value: &DeValue<'_>, origin: &Origin) -> Result<()> {
    let place = origin.place();
    match scalar(value).and_then(|text| text.trim().parse().ok()) {
        Some(1..=VERSION) => Ok(()),
        Some(later) if later > VERSION => Err(invalid(format!(
            "version {later} {place} is for a later farside, and this one reads version {VERSION} (upgrade farside)"
        ))),
        _ => Err(invalid(format!(
            "the version {place} is not valid (use {VERSION}, or leave it out)"
        ))),
    }
}

/// The value as it would stand in a variable.
fn setting_text(row: usize, value: &DeValue<'_>, file: &Path, origin: &Origin) -> Result<String> {
    let refuse = |why: &str| invalid(format!("{} {} {why}", variable(row), origin.place()));
    let text = match (ROWS[row].key, value) {
        (_, DeValue::String(text)) if text.contains(char::REPLACEMENT_CHARACTER) => {
            return Err(refuse("is not UTF-8 (save the file as UTF-8)"));
        }
        // Ranks start in any folder, so a relative path starts from the file that holds it.
        // A pipe is in no folder.
        ("secret_file", DeValue::String(text)) => {
            match (text.trim(), file.parent().filter(|_| file.is_file())) {
                (text, Some(folder)) if !text.is_empty() && !text.starts_with("~/") => {
                    Some(folder.join(text).display().to_string())
                }
                (text, _) => Some(text.to_owned()),
            }
        }
        (_, DeValue::String(text)) => Some(text.to_string()),
        ("secret" | "secret_file", _) => return Err(refuse("is not a string (put it in quotes)")),
        (_, DeValue::Array(items)) => {
            let items: Option<Vec<_>> = items.iter().map(|item| scalar(item.get_ref())).collect();
            // An empty list allows nothing, which is not the same as leaving the default.
            items.filter(|i| !i.is_empty()).map(|i| i.join(","))
        }
        (_, value) => scalar(value),
    };
    text.ok_or_else(|| refuse(&format!("is not valid (use {})", ROWS[row].forms)))
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Boolean(on) => Some(on.to_string()),
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Integer(number) => {
            let number = i128::from_str_radix(number.as_str(), number.radix());
            Some(number.ok()?.to_string())
        }
        _ => None,
    }
}
