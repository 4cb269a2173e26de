//! The `soliton` command. Results go to standard output; progress and logs go to standard error.

#![forbid(unsafe_code)]

mod bench;
#[cfg(feature = "hub")]
mod cache;
mod chat;
mod completions;
mod convert;
mod doctor;
mod embed;
mod eval;
mod examples;
mod flags;
mod input;
mod log;
mod output;
mod plan;
mod platform;
mod ps;
mod run;
mod schema;
mod score;
mod serve;
mod show;
mod trace;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Runs, serves and trains language models from one compiled plan, on an NVIDIA GPU or on the CPU.
#[derive(Parser)]
#[command(name = "soliton", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Write exactly one JSON object to standard output
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a reply; with no prompt, read a pipe or chat on the terminal
    Run(run::Args),
    /// Serve one model, several or all that are cached, over the APIs of OpenAI, Anthropic and Ollama
    Serve(serve::Args),
    /// List the models that a server has loaded
    Ps(ps::Args),
    /// Embed each line of a file, or score each against a query
    Embed(embed::Args),
    /// Measure the perplexity of a text
    Score(score::Args),
    /// Say what a model is, and which of its quantisations fit this machine; downloads no weights
    Show(show::Args),
    /// Compile and verify the decode plan, and show its phases and memory
    Plan(plan::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Tune a model, or train one from scratch; the same command again resumes
    Train(Box<train::Args>),
    /// Measure the loss that training would give on some data
    Eval(eval::Args),
    /// Write a model as a GGUF file or a safetensors folder
    Convert(convert::Args),
    #[cfg(feature = "hub")]
    #[command(flatten)]
    Cache(cache::Command),
    /// Show the hardware and libraries that were found, and check the kernels
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let matches = examples::add(Cli::command()).get_matches();
    let Cli { command, json } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    log::install();
    let outcome = match command {
        Command::Run(args) => run::main(&args, json),
        Command::Serve(args) => serve::main(args, json),
        Command::Ps(args) => ps::main(&args, json),
        Command::Embed(args) => embed::main(&args, json),
        Command::Score(args) => score::main(&args, json),
        Command::Show(args) => show::main(&args, json),
        Command::Plan(args) => plan::main(&args, json),
        Command::Bench(args) => bench::main(&args, json),
        Command::Train(args) => train::main(&args, json),
        Command::Eval(args) => eval::main(&args, json),
        Command::Convert(args) => convert::main(&args, json),
        #[cfg(feature = "hub")]
        Command::Cache(command) => cache::main(&command, json),
        Command::Doctor(args) => doctor::main(&args, json),
        Command::Completions(args) => completions::main(&args, Cli::command(), json),
    };
    match outcome {
        Err(error) if !error.is::<output::Closed>() => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
