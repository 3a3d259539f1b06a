//! Settings: the defaults, overridden by a file, then by the environment, then by code.

pub(crate) mod algorithms;
mod file;
pub(crate) mod secret;
mod setting;
mod table;
#[cfg(test)]
mod tests;
mod units;
mod value;

use std::ffi::OsString;
use std::fmt;
use std::sync::Mutex;

pub use setting::{Origin, Setting, UnknownSetting};
pub use table::Config;
use table::{LAUNCHER_VARIABLES, ROWS};
pub use units::{parse_duration, parse_size};
pub(crate) use value::ReservedQpn;

use crate::error::{Error, ErrorKind, Result};

const PREFIX: &str = "FARSIDE_";

impl Config {
    /// Reads the file that `FARSIDE_CONFIG` names, and then the `FARSIDE_*` variables.
    ///
    /// A bad value is an error. A name that is not a setting is logged as a warning, once in the
    /// life of the process, and listed by [`unknown`](Self::unknown).
    pub fn from_env() -> Result<Self> {
        static WARNED: Mutex<Vec<UnknownSetting>> = Mutex::new(Vec::new());
        let config = Self::from_variables(std::env::vars_os())?;
        // Waiting could be for ever in a forked child, and whoever holds the lock warns anyway.
        if let Ok(mut warned) = WARNED.try_lock() {
            for unknown in &config.unknown {
                if !warned.contains(unknown) {
                    tracing::warn!("{unknown}");
                    warned.push(unknown.clone());
                }
            }
        }
        Ok(config)
    }

    /// Overrides a setting. The name may have the `FARSIDE_` prefix or not, in any letter case,
    /// and an empty value restores the default. After an error the setting is as it was.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.store(require(name)?, value, Origin::Code)
    }

    /// One setting, named as for [`set`](Self::set).
    pub fn get(&self, name: &str) -> Result<Setting> {
        Ok(Setting::new(self, require(name)?))
    }

    /// Every setting.
    pub fn settings(&self) -> Vec<Setting> {
        (0..ROWS.len()).map(|row| Setting::new(self, row)).collect()
    }

    /// The variables and file entries that were ignored because they name no setting.
    pub fn unknown(&self) -> &[UnknownSetting] {
        &self.unknown
    }

    /// The error for a value that is well formed, but that this host cannot honour.
    pub(crate) fn refuse(&self, key: &str, why: impl fmt::Display) -> Error {
        match self.get(key) {
            Ok(setting) => {
                let (name, value, origin) = (setting.name(), setting.value(), setting.origin());
                invalid(format!("cannot use {name}={value} {}: {why}", origin.place()))
            }
            Err(error) => error,
        }
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut config = Self::default();
        let mut variables: Vec<_> = variables.collect();
        variables.sort();
        for (name, value) in variables {
            let name = name.to_string_lossy();
            let upper = name.to_ascii_uppercase();
            let blank = value.as_encoded_bytes().trim_ascii().is_empty();
            // The project's own tests and scripts pass their parameters as FARSIDE_TEST_*.
            let foreign = LAUNCHER_VARIABLES.contains(&&*name) || name.starts_with("FARSIDE_TEST_");
            if blank || foreign || !upper.starts_with(PREFIX) {
                continue;
            }
            match find(&name).filter(|&row| variable(row) == name) {
                Some(row) => {
                    let not_text = || invalid(format!("{name} in the environment is not UTF-8"));
                    let value = value.to_str().ok_or_else(not_text)?;
                    config.store(row, value, Origin::Environment)?;
                }
                None => (config.unknown).push(UnknownSetting::new(&name, Origin::Environment)),
            }
        }
        if let Some(path) = config.config.clone() {
            config.load(&path)?;
        }
        Ok(config)
    }

    fn store(&mut self, index: usize, text: &str, origin: Origin) -> Result<()> {
        let (row, name) = (&ROWS[index], variable(index));
        if row.key == "config" && origin != Origin::Environment {
            let place = origin.place();
            return Err(invalid(format!(
                "{name} cannot be set {place} (set it in the environment)"
            )));
        }
        let (text, origin) = match text.trim() {
            "" => (row.default, Origin::Default),
            text => (text, origin),
        };
        // Any text is a valid secret, so this message cannot show one.
        if !(row.store)(self, text) {
            let (place, forms) = (origin.place(), row.forms);
            return Err(invalid(format!("{name}={text:?} {place} is not valid (use {forms})")));
        }
        self.origins[index] = origin;
        Ok(())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Config");
        for row in ROWS {
            fields.field(row.key, &(row.show)(self));
        }
        fields.finish()
    }
}

fn invalid(text: String) -> Error {
    Error::new(ErrorKind::InvalidSetting, text)
}

/// A row's name as a variable.
fn variable(row: usize) -> String {
    format!("{PREFIX}{}", ROWS[row].key.to_ascii_uppercase())
}

/// A name as the table spells it.
fn key(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase().replace('-', "_");
    name.strip_prefix("farside_").unwrap_or(&name).to_owned()
}

fn find(name: &str) -> Option<usize> {
    let key = key(name);
    ROWS.iter().position(|row| row.key == key)
}

fn require(name: &str) -> Result<usize> {
    find(name).ok_or_else(|| {
        let advice = UnknownSetting::new(name, Origin::Code).advice();
        invalid(format!("{name:?} is not a setting ({advice})"))
    })
}
