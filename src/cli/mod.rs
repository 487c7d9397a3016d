//! The command line: arguments in, an exit code out.

mod commands;
mod help;
mod logs;
mod man;
mod output;
mod remote;
mod status;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand,
    builder::BoolishValueParser,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};

use self::{output::print, remote::Target};
use crate::{
    admin::{
        LogsQuery, Part,
        messages::{DeployRequest, TrafficRequest},
    },
    app,
    config::{
        Run, Sidecar, annotations,
        flags::{self, Launch, RunFlags, SidecarFlags},
    },
    knative::Variables,
    process::watchdog,
    revision::{Percent, Plan, Release, Share, Until},
    telemetry::{self, Sink},
    upstream::RevisionId,
};

const USAGE_ERROR: u8 = 2;

/// A proxy for one app: it holds requests until the app is ready, limits its concurrency, and says why it died.
#[derive(Parser)]
#[command(
    name = "anteroom",
    version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILD_COMMIT"), ")"),
    after_help = "Example:\n  anteroom run -- npm run dev\n\nEvery flag is also a variable: --queue-depth is ANTEROOM_QUEUE_DEPTH."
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
        #[arg(long, value_parser = BoolishValueParser::new())]
        json: bool,
        /// Wait this long for the app to be ready
        #[arg(long, value_name = "TIME", value_parser = flags::duration)]
        wait: Option<Duration>,
    },
    /// Start a new revision, and wait until it has the traffic or has failed. What is not given is inherited
    #[command(override_usage = "anteroom deploy [OPTIONS] [-- COMMAND...]")]
    Deploy {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        launch: Launch,
        /// Give it no traffic, and a URL of its own on loopback
        #[arg(long, value_parser = BoolishValueParser::new(), conflicts_with_all = ["canary", "wait_guard"])]
        no_traffic: bool,
        /// Give it these shares first, such as 10,50, each for as long as --guard
        #[arg(long, value_name = "PERCENTS", value_delimiter = ',')]
        canary: Vec<Percent>,
        /// A shell command, such as a migration, to run first in its folder and with its variables
        #[arg(long, value_name = "SCRIPT")]
        before: Option<OsString>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Share the traffic among revisions, or with no arguments print their shares
    Traffic {
        #[command(flatten)]
        target: Target,
        /// Such as 5=10. The revisions that are not named share the rest as they do now
        #[arg(value_name = "REVISION=PERCENT", value_delimiter = ',')]
        shares: Vec<String>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop a revision that has no traffic
    Retire {
        #[command(flatten)]
        target: Target,
        /// Its number, as `status` shows it
        revision: RevisionId,
    },
    /// Print what the app has printed lately
    Logs {
        #[command(flatten)]
        target: Target,
        /// Its number [default: the one with most of the traffic; with --crash, the last that crashed]
        revision: Option<RevisionId>,
        /// Go on printing what comes
        #[arg(long, short, value_parser = BoolishValueParser::new())]
        follow: bool,
        /// Print the last crash, with the output that led up to it
        #[arg(long, value_parser = BoolishValueParser::new(), conflicts_with = "follow")]
        crash: bool,
    },
    /// Give the traffic back to an earlier revision, which is started again if it has stopped
    Rollback {
        #[command(flatten)]
        target: Target,
        /// Its number, as `status` shows it [default: the one that served before this one]
        revision: Option<RevisionId>,
    },
    /// Let open requests finish, stop the app, and wait for anteroom to exit
    Stop(Target),
    /// List this user's running instances
    List {
        /// Print JSON
        #[arg(long, value_parser = BoolishValueParser::new())]
        json: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
}

#[derive(Args)]
struct Wait {
    /// Wait for the guard's verdict too, and exit with 1 if it takes the traffic back
    #[arg(long, value_parser = BoolishValueParser::new())]
    wait_guard: bool,
}

impl Wait {
    fn until(&self) -> Until {
        if self.wait_guard { Until::Judged } else { Until::Routed }
    }
}

fn plan(no_traffic: bool, canary: Vec<Percent>) -> anyhow::Result<Plan> {
    let rises = canary.first() != Some(&Percent::NONE) && canary.is_sorted_by(|share, next| share < next);
    anyhow::ensure!(rises, "--canary: the shares must be above 0 and rise, as in 10,50");
    Ok(match no_traffic {
        true => Plan::NoTraffic,
        false if canary.is_empty() => Plan::AllAtOnce,
        false => Plan::Canary(canary),
    })
}

/// A comma may have a space after it, as in the table that `traffic` prints.
fn parse_shares(words: &[String]) -> anyhow::Result<Vec<Share>> {
    let words = words.iter().filter(|word| !word.trim().is_empty());
    words.map(|word| word.parse().map_err(|fault| anyhow::anyhow!("{word:?}: {fault}"))).collect()
}

/// Why anteroom stops early, and the exit code that says so.
struct Exit(u8, String);

pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if let Some(code) = watchdog::run_if_asked(&arguments) {
        return code;
    }
    let code = execute(arguments).unwrap_or_else(|Exit(code, message)| {
        telemetry::logs::fatal(&message);
        ExitCode::from(code)
    });
    Sink::flush_all();
    code
}

fn execute(mut arguments: Vec<OsString>) -> Result<ExitCode, Exit> {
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
        Command::Status { target, json, wait } => remote::block_on(status::status(target, json, wait)).map_err(usage),
        Command::Deploy { target, launch, no_traffic, canary, before, wait } => {
            let has_options_with_words = before.is_some() || !canary.is_empty();
            if has_options_with_words && !launch.command.is_empty() && !arguments.iter().any(|word| word == "--") {
                let fault = "put the --before command in quotes, commas between the --canary shares, and -- before the app's command";
                return Err(Exit(USAGE_ERROR, fault.into()));
            }
            let (changes, warnings) = launch.changes().map_err(usage)?;
            for warning in warnings {
                telemetry::logs::early_warning(&warning);
            }
            let release = Release { changes, plan: plan(no_traffic, canary).map_err(usage)?, before };
            remote::block_on(commands::deploy(target, DeployRequest { release, until: wait.until() })).map_err(usage)
        }
        Command::Rollback { target, revision } => remote::block_on(commands::rollback(target, revision)).map_err(usage),
        Command::Traffic { target, shares, wait } => {
            let request = TrafficRequest { shares: parse_shares(&shares).map_err(usage)?, until: wait.until() };
            remote::block_on(commands::traffic(target, request)).map_err(usage)
        }
        Command::Retire { target, revision } => remote::block_on(commands::retire(target, revision)).map_err(usage),
        Command::Logs { target, revision, follow, crash } => {
            let part = if crash {
                Part::Crash
            } else if follow {
                Part::Follow
            } else {
                Part::Recent
            };
            remote::block_on(logs::logs(target, LogsQuery { revision, part })).map_err(usage)
        }
        Command::Stop(target) => remote::block_on(commands::stop(target)).map_err(usage),
        Command::List { json } => remote::block_on(status::list(json)).map_err(failure),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "anteroom", &mut script);
            print(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Command::Man => {
            print(&man::page(definition()).map_err(|error| failure(error.into()))?);
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn definition() -> clap::Command {
    help::complete(Cli::command())
}

fn parse(arguments: &[OsString]) -> Result<(Command, ArgMatches), Exit> {
    let parsed = flags::with_variables(definition()).try_get_matches_from(arguments);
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
