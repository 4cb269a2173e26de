//! `soliton score`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use soliton::{Speculation, internal};
use soliton_engine::Ahead;

use crate::flags::ModelFlags;
use crate::{input, output, trace};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The text, or - for standard input
    #[arg(help_heading = None::<&str>)]
    file: PathBuf,
}

pub fn main(args: &Args, json: bool) -> Result<()> {
    let text = input::read_text(&args.file)?;
    ensure!(!text.is_empty(), "{} is empty, so there is nothing to score", args.file.display());
    let model = internal::building_ahead(args.model.builder().speculate(Speculation::None), Ahead::Nothing).load()?;
    let tokens = model.encode(&text)?;
    drop(text);
    ensure!(tokens.len() > 1, "{} has too few tokens to score; it takes at least 2", args.file.display());
    ensure!(model.context() > 1, "a window of 1 token has nothing to score; raise --context");

    let windows = tokens.chunks(model.context());
    let logprobs = trace::record(internal::engine(&model), args.model.trace.as_deref(), || {
        let mut logprobs = Vec::with_capacity(tokens.len());
        for (index, window) in windows.clone().enumerate() {
            if windows.len() > 1 && io::stderr().is_terminal() {
                tracing::info!("window {} of {}", index + 1, windows.len());
            }
            let mut sequence = model.sequence();
            sequence.append_tokens(&window[..1])?;
            logprobs.extend(sequence.score(&window[1..])?);
        }
        Ok(logprobs)
    })?;
    let perplexity = (-logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64).exp();

    if !json {
        return output::line(format_args!("perplexity {perplexity:.4} over {} tokens", logprobs.len()));
    }
    // A tree of JSON values would take many times the memory of the numbers.
    let stats = output::stats(internal::engine(&model), model.stats()?);
    output::stream(|out| {
        out.write_all(br#"{"tokens":"#)?;
        write_list(out, tokens.iter().map(|token| token.0.into()))?;
        out.write_all(br#","logprobs":"#)?;
        write_list(out, logprobs.iter().map(|&logprob| logprob.into()))?;
        writeln!(out, r#","perplexity":{},"stats":{stats}}}"#, json!(perplexity))
    })
}

fn write_list(out: &mut dyn Write, items: impl Iterator<Item = Value>) -> io::Result<()> {
    out.write_all(b"[")?;
    for (index, item) in items.enumerate() {
        write!(out, "{}{item}", if index == 0 { "" } else { "," })?;
    }
    out.write_all(b"]")
}
