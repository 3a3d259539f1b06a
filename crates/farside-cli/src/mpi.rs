//! `farside mpi`

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::ValueHint;
use farside::Origin;

use crate::failure::{Failure, Result};
use crate::launch::random_hex;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Leave messages and one-sided operations to the MPI
    #[arg(long, conflicts_with = "no_collectives")]
    no_provider: bool,
    /// Leave collectives to the MPI, which runs them over the provider
    #[arg(long)]
    no_collectives: bool,
    /// Open MPI's or MPICH's mpirun or mpiexec, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    launcher: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mpi {
    Open,
    Mpich,
}

type Variables = BTreeMap<OsString, OsString>;

pub fn run(args: &Args) -> Result {
    let config = crate::settings(&[])?;
    let launcher = &args.launcher[0];
    let mpi = Mpi::of(launcher)?;

    let is_setting = |(name, _): &(OsString, _)| name.as_bytes().starts_with(b"FARSIDE_");
    let mut variables: Variables = std::env::vars_os().filter(is_setting).collect();
    let mut set = |name: &str, value: &OsStr| _ = variables.insert(name.into(), value.into());
    for (name, value) in crate::config::piped_settings()? {
        set(&name, value.as_ref());
    }
    // A secret of the job's own needs no shared home folder. One that was chosen lets jobs connect.
    let is_chosen = |name| config.get(name).is_ok_and(|it| *it.origin() != Origin::Default);
    if !is_chosen("secret") && !is_chosen("secret_file") {
        set("FARSIDE_SECRET", random_hex::<32>()?.as_ref());
    }

    // It is preloaded in any case, since it also sees to it that the provider is used.
    let mut preload = library(if mpi == Mpi::Open { "mpi" } else { "mpi4" })?.into_os_string();
    if preload.as_bytes().iter().any(|byte| b" :".contains(byte)) {
        let why = "its path has a space or a colon (install farside elsewhere)";
        return Err(Failure::cannot(format_args!("preload {}", preload.display()), why));
    }
    // Another PMPI tool must come first, to see the program's calls at all.
    if let Some(earlier) = std::env::var_os("LD_PRELOAD") {
        preload = [earlier, preload].join(OsStr::new(":"));
    }
    set("LD_PRELOAD", &preload);
    set("MPI_FARSIDE_COLLECTIVES", if args.no_collectives { "off" } else { "on" }.as_ref());
    if !args.no_provider {
        let provider = library("fi")?;
        mpi.check_libfabric(launcher)?;
        set("FI_PROVIDER", "farside".as_ref());
        set("FI_PROVIDER_PATH", provider.parent().unwrap_or(&provider).as_ref());
        mpi.choice().iter().for_each(|(name, value)| set(name, value.as_ref()));
    }

    let shown = variables.iter().filter(|(name, _)| !name.as_bytes().starts_with(b"FARSIDE_"));
    let shown = shown.map(|(name, value)| format!("{}={}", name.display(), value.display()));
    tracing::info!("running {} with {}", mpi.name(), Vec::from_iter(shown).join(" "));
    let mut command = Command::new(launcher);
    command.args(mpi.arguments(&args.launcher[1..], &variables)).envs(&variables);
    Err(Failure::cannot(format_args!("run {}", launcher.display()), command.exec()))
}

impl Mpi {
    fn of(launcher: &OsStr) -> Result<Self> {
        let version = output(launcher, &["--version"]).map_err(|cause| {
            Failure::Usage(format!("cannot run {}: {cause}", launcher.display()))
        })?;
        if version.contains("Open MPI") || version.contains("OpenRTE") {
            Ok(Self::Open)
        } else if version.contains("HYDRA") {
            Ok(Self::Mpich)
        } else {
            Err(Failure::Usage(format!(
                "{} is the launcher of neither Open MPI nor MPICH (as in: farside mpi -- mpirun -n 4 ./app)",
                launcher.display()
            )))
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Open => "Open MPI",
            Self::Mpich => "MPICH",
        }
    }

    /// The settings that leave it no way but libfabric, within a host too.
    fn choice(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Open => &[
                ("OMPI_MCA_pml", "cm"),
                ("OMPI_MCA_mtl", "ofi"),
                ("OMPI_MCA_btl", "self,ofi"),
                ("OMPI_MCA_osc", "^ucx"),
                ("OMPI_MCA_opal_common_ofi_provider_include", "farside"),
                // With its cache of registrations, it aborts some correct programs when they free memory.
                ("OMPI_MCA_mpi_leave_pinned", "0"),
                // It may use a neighbour's key while memory is attached to a dynamic window.
                ("FI_FARSIDE_SHARE_KEYS", "1"),
            ],
            Self::Mpich => &[
                ("MPIR_CVAR_CH4_NETMOD", "ofi"),
                ("MPIR_CVAR_NOLOCAL", "1"),
                // It would mix the provider's atomics with its own, and the two do not exclude each other.
                ("MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS", "0"),
                // It asks that of all operations, but needs it only of one-sided ones.
                ("FI_FARSIDE_CONFIRM_SENDS", "0"),
                // Its probes must not find another rank's message before one that a rank sent itself.
                ("FI_FARSIDE_DEFER_PEEKS", "1"),
            ],
        }
    }

    /// Asks the tool beside the launcher. Where there is none, the ranks find out.
    fn check_libfabric(self, launcher: &OsStr) -> Result {
        let (tool, arguments, line): (_, &[_], _) = match self {
            Self::Open => ("ompi_info", &["--parsable"], "mca:mtl:"),
            Self::Mpich => ("mpichversion", &[], "MPICH Device:"),
        };
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let launcher = match launcher.as_bytes().contains(&b'/') {
            true => Some(PathBuf::from(launcher)),
            false => {
                std::env::split_paths(&folders).map(|it| it.join(launcher)).find(|it| it.is_file())
            }
        };
        let tool = launcher.and_then(|it| it.canonicalize().ok()).map(|it| it.with_file_name(tool));
        let Some(Ok(text)) = tool.map(|tool| output(tool.as_ref(), arguments)) else {
            return Ok(());
        };
        if text.is_empty() || text.lines().any(|it| it.starts_with(line) && it.contains("ofi")) {
            return Ok(());
        }
        Err(Failure::Failed(format!(
            "this {} was built without libfabric, and cannot load farside's provider \
             (use one that has it, or --no-provider for the collectives alone)",
            self.name()
        )))
    }

    /// MPICH hands its whole environment to every host. Open MPI must be told, for each program.
    fn arguments(self, given: &[OsString], variables: &Variables) -> Vec<OsString> {
        if self == Self::Mpich {
            return given.to_vec();
        }
        let exports: Vec<_> =
            variables.keys().flat_map(|name| ["-x".into(), name.clone()]).collect();
        let programs = given.split(|argument| argument == ":").map(|it| [&exports, it].concat());
        Vec::from_iter(programs).join(&OsString::from(":"))
    }
}

fn output(program: &OsStr, arguments: &[&str]) -> std::io::Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Finds a library under its installed name or under cargo's, and checks that it loads.
fn library(name: &str) -> Result<PathBuf> {
    let (installed, built) = (&format!("libfarside-{name}.so"), format!("libfarside_{name}.so"));
    let program =
        std::env::current_exe().map_err(|cause| Failure::cannot("find this program", cause))?;
    let folder = program.parent().unwrap_or(&program);
    let places = [folder.join("../lib/farside").join(installed), folder.join(built)];
    let path = places.iter().find_map(|place| place.canonicalize().ok()).ok_or_else(|| {
        let remedy = "install it with tools/install-mpi, or build it with cargo build --release";
        let text =
            format!("it is neither {} nor {} ({remedy})", places[0].display(), places[1].display());
        Failure::cannot(format_args!("find {installed}"), text)
    })?;
    load(&path).map_err(|why| Failure::cannot(format_args!("load {installed}"), why)).map(|()| path)
}

/// libfabric passes over a provider that does not load, and the loader over a preload.
fn load(path: &Path) -> Result<(), String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
    // SAFETY: farside's libraries run no code when loaded, and `dlerror` has a text after a failure.
    unsafe {
        match libc::dlopen(path.as_ptr(), libc::RTLD_NOW).is_null() {
            true => Err(format!(
                "{} (build it again)",
                CStr::from_ptr(libc::dlerror()).to_string_lossy()
            )),
            false => Ok(()),
        }
    }
}
