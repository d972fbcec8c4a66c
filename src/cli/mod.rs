//! The command line: a file for each verb.

#![allow(clippy::disallowed_methods, reason = "it draws the ids and seeds that it passes in")]

mod adopt;
mod backfill;
mod check;
mod checkpoint;
mod completions;
mod dead_letters;
mod demo;
mod erase;
mod healthcheck;
mod init;
mod keys;
mod lambda;
mod output;
mod parts;
mod pause;
mod run;
mod show;
mod state;
mod status;
mod transform;
mod verify;
mod views;

use std::{
    io::{ErrorKind, IsTerminal},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, Subcommand};
use parts::Parts;

use crate::{config::Config, model::Stop, observe::logs, platform::open_files};

/// Keeps an exact copy of Aurora DSQL tables in Apache Iceberg or PostgreSQL, or feeds Firehose.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `dsql-mirror demo`, then `init`, `check` and `run`.\n\
    Exit status: 0 done, 1 failed, 2 bad usage or settings, 3 the data needs attention."
)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    /// The settings [default: DSQL_MIRROR_TOML if it is set, else mirror.toml]
    #[arg(long, short, global = true, env = "DSQL_MIRROR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Verb {
    /// Write a sample project and stream, mirror it, and show the result
    Demo(demo::Args),
    /// Write a configuration, with the schema file and least-privilege IAM policy that it needs
    Init(Box<init::Args>),
    /// Try the configuration and every connection, and list the tables; changes nothing unless --deep
    Check(check::Args),
    /// Run the mirror
    Run(run::Args),
    /// Show progress and trouble
    Status(output::Format),
    /// Print a mirrored table's rows, one row's past, or the table as it was
    Show(show::Args),
    /// Print SQL views over the history tables: versions with valid-from and valid-to, and soft deletes
    Views(views::Args),
    /// Remove deleted rows' past from every file that the mirror keeps
    Erase(erase::Args),
    /// Print each record as the flat JSON line that Firehose would get
    Transform(transform::Args),
    /// Load tables from the database, beside the stream
    Backfill(backfill::Args),
    /// Compare the mirror with the database, and mend it if asked
    Verify(verify::Args),
    /// Stop writing to tables, while the others go on. Each keeps its place
    Pause(pause::Args),
    /// Let paused tables catch up and follow again, through any migration that they wait at
    Resume(pause::Args),
    /// Make existing sink tables this mirror's: after a lost state store, or from another group
    Adopt(adopt::Args),
    /// Look after the state store
    #[command(subcommand)]
    State(state::Verb),
    /// Look after records that could not be applied
    #[command(subcommand)]
    DeadLetters(dead_letters::Verb),
    /// Show or move the place in the stream
    #[command(subcommand)]
    Checkpoint(checkpoint::Verb),
    /// Serve as a Firehose transform in AWS Lambda
    Lambda,
    /// Exit 0 if the local worker is alive; for images without a shell
    Healthcheck(healthcheck::Args),
    /// Print a script with which a shell completes verbs and options
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    open_files::allow_most();
    // Lambda starts its `bootstrap` without arguments.
    let is_lambda = std::env::args_os().len() == 1 && std::env::var_os("AWS_LAMBDA_RUNTIME_API").is_some();
    let cli = if is_lambda { Cli::parse_from(["dsql-mirror", "lambda"]) } else { Cli::parse() };
    let is_service = matches!(cli.verb, Verb::Run(_) | Verb::Lambda);
    logs::start(if is_service || matches!(cli.verb, Verb::Backfill(_)) { "info" } else { "warn" });
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(cli));
        // A read that is still under way is of no more use.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever was reading our output, such as `head`, has had enough.
    if !is_service
        && error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let status = Stop::of(&error).map_or(1, Stop::exit_status);
    if is_service && !std::io::stderr().is_terminal() {
        tracing::error!(exit_status = status, "{error:#}");
    } else {
        eprintln!("error: {error:#}");
    }
    status.into()
}

async fn dispatch(Cli { verb, config }: Cli) -> Result<()> {
    let file = config.as_deref();
    let parts = || Config::load(file).and_then(Parts::new);
    match verb {
        Verb::Demo(args) => demo::run(args).await,
        Verb::Init(args) => init::run(*args, file).await,
        Verb::Check(args) => check::run(args, parts()?).await,
        Verb::Run(args) => run::run(args, parts()?).await,
        Verb::Status(format) => status::run(format, parts()?).await,
        Verb::Show(args) => show::run(args, &parts()?).await,
        Verb::Views(args) => views::run(args, &parts()?).await,
        Verb::Erase(args) => erase::run(args, parts()?).await,
        Verb::Transform(args) => transform::run(args, parts()?).await,
        Verb::Backfill(args) => backfill::run(args, parts()?).await,
        Verb::Verify(args) => verify::run(args, parts()?).await,
        Verb::Pause(args) => pause::pause(args, parts()?).await,
        Verb::Resume(args) => pause::resume(args, parts()?).await,
        Verb::Adopt(args) => adopt::run(args, parts()?).await,
        Verb::State(verb) => state::run(verb, parts()?).await,
        Verb::DeadLetters(verb) => dead_letters::run(verb, parts()?).await,
        Verb::Checkpoint(verb) => checkpoint::run(verb, parts()?).await,
        Verb::Completions(args) => completions::run(args),
        Verb::Lambda => lambda::run(file).await,
        Verb::Healthcheck(args) => healthcheck::run(args, parts()?).await,
    }
}
