//! `completions`: a script with which a shell completes verbs and options.

use anyhow::Result;
use clap::CommandFactory;

use super::{Cli, output::print};

#[derive(clap::Args)]
#[command(after_help = "For bash, add this to ~/.bashrc: source <(dsql-mirror completions bash)")]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> Result<()> {
    // The generator would panic if its reader closed the pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "dsql-mirror", &mut script);
    Ok(print(String::from_utf8(script)?.trim_end())?)
}
