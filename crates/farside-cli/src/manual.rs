//! `farside completions` and `farside man`, both made from the command definitions.

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::failure::{Failure, Result};
use crate::{Cli, output};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn completions(args: &Args) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut visible(), "farside", &mut script);
    output::bytes(&script)
}

pub fn man() -> Result {
    let page = man_page().map_err(|cause| Failure::cannot("make the man page", cause))?;
    output::bytes(&page)
}

/// The generators would offer hidden commands too.
fn visible() -> Command {
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|c| !c.is_hide_set()).cloned();
    Command::new("farside")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .subcommands(shown)
}

/// One page for the whole program, with a section for each command.
fn man_page() -> std::io::Result<Vec<u8>> {
    let mut program = visible().disable_help_subcommand(true);
    program.build();
    let mut page = Vec::new();
    let man = Man::new(program.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    for command in program.get_subcommands() {
        let mut parts = Vec::new();
        let man = Man::new(command.clone());
        man.render_synopsis_section(&mut parts)?;
        man.render_description_section(&mut parts)?;
        man.render_options_section(&mut parts)?;
        let mut section = format!(".SH FARSIDE {}\n", command.get_name().to_uppercase());
        for line in String::from_utf8_lossy(&parts).lines() {
            section += if line.starts_with(".SH") { ".PP" } else { line };
            section.push('\n');
        }
        page.extend(section.bytes());
    }
    let mut rest = Roff::new();
    rest.control("SH", ["ENVIRONMENT"]);
    for setting in farside::Config::default().settings() {
        let mut text = format!("{} Values: {}.", setting.help(), setting.forms());
        if !setting.default().is_empty() {
            text += &format!(" Default: {}.", setting.default());
        }
        rest.control("TP", []).text([bold(setting.name())]);
        rest.text([roman(text)]);
    }
    rest.control("SH", ["EXIT STATUS"]);
    rest.text([roman("0 done, 1 failed, 2 bad usage or setting.")]);
    rest.to_writer(&mut page)?;
    Ok(page)
}
