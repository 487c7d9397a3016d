//! The command line: arguments in, an exit code out.

mod remote;
mod status;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};

use crate::{
    app,
    config::{
        Run, Sidecar, annotations,
        flags::{self, RunFlags, SidecarFlags},
    },
    knative::Variables,
    net::ListenAddress,
    telemetry::{Sink, logs},
};

const USAGE_ERROR: u8 = 2;

/// A proxy for one app: it holds requests until the app is ready, limits its concurrency, and says why it died.
#[derive(Parser)]
#[command(
    name = "anteroom",
    version,
    after_help = "Every flag is also a variable: --queue-depth is ANTEROOM_QUEUE_DEPTH."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start an app and proxy to it, or proxy to one that already runs
    #[command(override_usage = "anteroom run [OPTIONS] -- COMMAND...\n       anteroom run [OPTIONS] --upstream ADDR")]
    Run(Box<RunFlags>),
    /// Replace Knative's queue-proxy, configured by its environment
    Sidecar(Box<SidecarFlags>),
    /// Print the conditions. Exits 0 when Ready, 1 when not, 2 when no proxy answers
    Status {
        #[command(flatten)]
        target: Target,
        /// Print the JSON of /status
        #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
        /// Wait this long for the app to be ready
        #[arg(long, value_name = "TIME", value_parser = flags::duration)]
        wait: Option<Duration>,
    },
    /// Start the same command as a new revision, and wait until it has the traffic or has failed
    Deploy(Target),
    /// Route to the previous revision while it is still warm
    Rollback(Target),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct Target {
    /// The proxy's admin address [default: 127.0.0.1:8022]
    #[arg(long, value_name = "ADDR")]
    admin: Option<ListenAddress>,
}

/// Why anteroom stops early, and the exit code that says so.
struct Exit(u8, String);

pub fn main() -> ExitCode {
    let code = execute().unwrap_or_else(|Exit(code, message)| {
        logs::fatal(&message);
        ExitCode::from(code)
    });
    Sink::flush_all();
    code
}

fn execute() -> Result<ExitCode, Exit> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let (command, matches) = parse(&arguments)?;
    let usage = |error: anyhow::Error| Exit(USAGE_ERROR, format!("{error:#}"));
    let failure = |error: anyhow::Error| Exit(1, format!("{error:#}"));
    match command {
        Command::Run(flags) => app::run(Run::new(*flags).map_err(usage)?).map_err(failure),
        Command::Sidecar(mut flags) => {
            let annotations = annotations::read(&flags.annotations_file);
            // Given as flags they win over variables, and they are left out where a real flag wins over them.
            let is_flag = |name: &str| {
                let source =
                    matches.subcommand().and_then(|(_, sidecar)| sidecar.value_source(&name.replace('-', "_")));
                source == Some(ValueSource::CommandLine)
            };
            let given = arguments.len();
            arguments
                .extend(annotations.flags.into_iter().filter(|(name, _)| !is_flag(name)).map(|(_, flag)| flag.into()));
            if arguments.len() > given
                && let (Command::Sidecar(annotated), _) = parse(&arguments)?
            {
                flags = annotated;
            }
            drop(matches);
            Sidecar::new(*flags, Variables::of_process(), annotations.warnings).and_then(app::sidecar).map_err(failure)
        }
        Command::Status { target, json, wait } => {
            remote::block_on(status::status(target.into(), json, wait)).map_err(usage)
        }
        Command::Deploy(target) => remote::block_on(remote::deploy(target.into())).map_err(usage),
        Command::Rollback(target) => remote::block_on(remote::rollback(target.into())).map_err(usage),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "anteroom", &mut script);
            print(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn parse(arguments: &[OsString]) -> Result<(Command, ArgMatches), Exit> {
    let parsed = flags::with_variables(Cli::command()).try_get_matches_from(arguments);
    parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?.command, matches))).map_err(|error| {
        if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            error.exit();
        }
        // clap names the flag even when the value came from its variable.
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let flag = flag.split(' ').next().unwrap_or_default();
        let variable = flags::variable_for(flag.trim_start_matches('-'));
        let is_given = arguments.iter().any(|argument| argument.to_string_lossy().split('=').next() == Some(flag));
        match std::env::var_os(&variable) {
            Some(_) if !is_given => Exit(USAGE_ERROR, format!("{variable}: {}", flags::one_line(&error))),
            _ => Exit(USAGE_ERROR, flags::one_line(&error)),
        }
    })
}

/// Unlike `print!`, it does not panic when the reader has gone, as `head` does.
fn print(text: &str) {
    use std::io::Write;
    let mut stdout = std::io::stdout();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}
