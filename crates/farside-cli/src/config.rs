//! `farside config`

use anstyle::Style;
use farside::{Origin, Setting};
use serde_json::json;

use crate::failure::Result;
use crate::output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only these settings, each with its help
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let config = crate::settings(&[])?;
    let mut settings = config.settings();
    if !args.names.is_empty() {
        let named = args.names.iter().map(|name| config.get(name));
        settings = named.collect::<Result<_, _>>()?;
    }
    if args.json {
        settings.iter().try_for_each(print_json)
    } else if args.names.is_empty() {
        print_table(&settings)
    } else {
        settings.iter().try_for_each(print_help)
    }
}

/// Variables that give a job's ranks the settings of a `FARSIDE_CONFIG` that names a pipe. This
/// process has emptied it. The secret is left out, since a job has its own.
pub fn piped_settings() -> Result<Vec<(String, String)>> {
    const CONFIG: &str = "FARSIDE_CONFIG";
    let is_stream = |path| std::fs::metadata(path).is_ok_and(|about| !about.is_file());
    if !std::env::var_os(CONFIG).is_some_and(is_stream) {
        return Ok(Vec::new());
    }
    let piped = crate::settings(&[])?.settings().into_iter().filter(|setting| {
        matches!(setting.origin(), Origin::File { .. }) && setting.name() != "FARSIDE_SECRET"
    });
    let variables = piped.map(|setting| (setting.name().into(), setting.value().into()));
    Ok(variables.chain([(CONFIG.into(), String::new())]).collect())
}

fn print_json(setting: &Setting) -> Result {
    output::json(&json!({
        "name": setting.name(),
        "value": setting.value(),
        "default": setting.default(),
        "origin": setting.origin().to_string(),
        "help": setting.help(),
        "forms": setting.forms(),
    }))
}

fn print_table(settings: &[Setting]) -> Result {
    let widest = |column: fn(&Setting) -> &str| {
        let widths = settings.iter().map(|s| column(s).chars().count());
        widths.max().unwrap_or(0)
    };
    let (names, values) = (widest(Setting::name), widest(Setting::value));
    output::line(format!("{:names$}  {:values$}  ORIGIN", "NAME", "VALUE"))?;
    for setting in settings {
        let (name, value, origin) = (setting.name(), setting.value(), setting.origin());
        let style = match origin {
            Origin::Default => Style::new(),
            _ => Style::new().bold(),
        };
        output::line(format!("{style}{name:names$}  {value:values$}  {origin}{style:#}"))?;
    }
    output::line("\n\"farside config NAME\" explains a setting.")
}

fn print_help(setting: &Setting) -> Result {
    let (name, value, origin) = (setting.name(), setting.value(), setting.origin());
    let (help, forms) = (setting.help(), setting.forms());
    let default = match setting.default() {
        "" => "unset",
        default => default,
    };
    output::line(format!(
        "{name}={value} ({origin})\n  {help}\n  Values: {forms}\n  Default: {default}"
    ))
}
