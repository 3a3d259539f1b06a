//! What a [`Config`] reports about itself.

use std::fmt;
use std::path::PathBuf;

use super::table::{LAUNCHER_VARIABLES, ROWS};
use super::{Config, key, variable};
use crate::error::printable;

/// One setting, and the value that it has.
#[derive(Clone, Debug)]
pub struct Setting {
    row: usize,
    name: String,
    value: String,
    origin: Origin,
}

impl Setting {
    pub(super) fn new(config: &Config, row: usize) -> Self {
        Self {
            row,
            name: variable(row),
            value: (ROWS[row].show)(config),
            origin: config.origins[row].clone(),
        }
    }

    /// The name as a variable, such as `FARSIDE_PEER_TIMEOUT`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value as it was understood. A secret reads `(hidden)`.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// The value that holds unless someone sets another.
    pub fn default(&self) -> &str {
        ROWS[self.row].default
    }

    /// Who set the value.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// What the setting does.
    pub fn help(&self) -> &str {
        ROWS[self.row].help
    }

    /// The values that it takes, in words.
    pub fn forms(&self) -> &str {
        ROWS[self.row].forms
    }
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    Default,
    /// The configuration file.
    #[non_exhaustive]
    File {
        /// The file's path.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// A `FARSIDE_*` variable.
    Environment,
    /// A call of [`Config::set`].
    Code,
}

impl Origin {
    /// The origin as part of a sentence.
    pub(super) fn place(&self) -> String {
        match self {
            Self::Default => "by default".into(),
            Self::File { path, line } => format!("in {} line {line}", path.display()),
            Self::Environment => "in the environment".into(),
            Self::Code => "in the program".into(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.pad("default"),
            Self::File { path, line } => f.pad(&format!("file {}:{line}", path.display())),
            Self::Environment => f.pad("environment"),
            Self::Code => f.pad("code"),
        }
    }
}

/// A name that looks like a setting's, but is not. It displays as a warning with advice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownSetting {
    name: String,
    origin: Origin,
    suggestion: Option<String>,
}

impl UnknownSetting {
    pub(super) fn new(name: &str, origin: Origin) -> Self {
        let mut known: Vec<_> = (0..ROWS.len()).map(variable).collect();
        match origin {
            Origin::Environment => known.extend(LAUNCHER_VARIABLES.iter().map(|&v| v.to_owned())),
            _ => known = known.iter().map(|name| key(name)).collect(),
        }
        let name = printable(name.as_bytes());
        let typed = key(&name);
        let scored = known.into_iter().map(|k| (likeness(&typed, &key(&k)), k));
        // `max_by` keeps the last of equals, and the table lists the commoner setting first.
        let best = scored.rev().max_by(|a, b| a.0.total_cmp(&b.0));
        let suggestion = best.filter(|best| best.0 >= 0.6).map(|best| best.1);
        Self { name, origin, suggestion }
    }

    /// The name as it was typed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name that was probably meant.
    pub fn suggestion(&self) -> Option<&str> {
        self.suggestion.as_deref()
    }

    pub(super) fn advice(&self) -> String {
        match &self.suggestion {
            Some(suggestion) => format!("did you mean {suggestion}?"),
            None => "\"farside config\" lists the settings".into(),
        }
    }
}

impl fmt::Display for UnknownSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, place, advice) = (&self.name, self.origin.place(), self.advice());
        write!(f, "{name} {place} is not a setting, and is ignored ({advice})")
    }
}

/// From 0 to 1. A word too many or too few, as in `log_level` or `gid`, is a common slip.
fn likeness(typed: &str, known: &str) -> f64 {
    let has = |whole: &str, part: &str| format!("_{whole}_").contains(&format!("_{part}_"));
    let spelling = strsim::normalized_damerau_levenshtein(typed, known);
    if has(typed, known) || has(known, typed) {
        return 0.6 + 0.4 * spelling * spelling;
    }
    spelling
}
