//! `soliton embed`.

use std::borrow::Cow;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use soliton::{ModelBuilder, internal};
use soliton_graph::encoder::Sample;
use soliton_models::{EncoderCheckpoint, Reading, Task, Unfit};

use crate::flags::{self, DeviceFlags, with};
use crate::log::DownloadBar;
use crate::{input, output};

/// The texts in one job. A job's results are written while the next runs.
const JOB_TEXTS: usize = 2048;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id or a folder: an embedding model, or with --query a cross-encoder
    model: PathBuf,
    /// A text on each line, or - for standard input
    file: PathBuf,
    /// Each line is a JSON string, or an object with "text" [default: if the file ends in .jsonl]
    #[arg(long)]
    jsonl: bool,
    /// Print each text's score for this query, in place of an embedding
    #[arg(long, value_name = "TEXT")]
    query: Option<String>,
    /// Put the checkpoint's prompt of this name, such as query, before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Put this before each text, in place of the checkpoint's default prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,
    /// Keep each embedding's first N numbers, before any normalisation
    #[arg(long, value_name = "N", value_parser = flags::positive, conflicts_with = "query")]
    dimensions: Option<usize>,
    /// Cut a text that is longer than the context, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// The most tokens in a text [default: the checkpoint's]
    #[arg(long, value_name = "N", value_parser = flags::positive)]
    context: Option<usize>,
    /// The most tokens in a batch; changes no result [default: 16384 on a GPU, 2048 on the CPU]
    #[arg(long, value_name = "N", value_parser = flags::positive)]
    chunk: Option<usize>,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Args {
    fn name(&self) -> Cow<'_, str> {
        if self.file.as_os_str() == "-" { "standard input".into() } else { self.file.to_string_lossy() }
    }

    /// A blank line is a text too, so that results and lines have the same numbers. Those at the end are not.
    fn texts<'a>(&self, file: &'a str) -> Result<Vec<Cow<'a, str>>> {
        let has_extension = |wanted| self.file.extension().is_some_and(|found| found.eq_ignore_ascii_case(wanted));
        let lines = file.lines().take(file.trim_end().lines().count());
        if !self.jsonl && !has_extension("jsonl") && !has_extension("ndjson") {
            return Ok(lines.map(Cow::from).collect());
        }
        let text = |(number, line): (usize, &str)| {
            let record: Value = serde_json::from_str(line).unwrap_or_default();
            let text = record.get("text").unwrap_or(&record).as_str().map(|text| text.to_owned().into());
            text.ok_or_else(|| anyhow!(r#"{} line {number}: expected a JSON string, or {{"text": ...}}"#, self.name()))
        };
        (1..).zip(lines).map(text).collect()
    }

    fn samples(&self, checkpoint: &EncoderCheckpoint, texts: &[Cow<'_, str>]) -> Result<Vec<Sample>> {
        let named =
            checkpoint.prompt(self.prompt_name.as_deref()).map_err(|problem| anyhow!("--prompt-name: {problem}"))?;
        let (prompt, truncate) = (self.prompt.as_deref().unwrap_or(named), self.truncate.then_some(usize::MAX));
        let reading = Reading { prompt, truncate, document_tokens: None, total_tokens: usize::MAX };
        let samples = match (checkpoint.task, &self.query) {
            (Task::Embed { .. }, None) => checkpoint.texts(texts, reading),
            (Task::Rerank { .. }, Some(query)) => checkpoint.pairs(query, texts, reading),
            (Task::Embed { .. }, Some(_)) => bail!("{} embeds texts, and --query needs a reranker", checkpoint.name),
            (Task::Rerank { .. }, None) => bail!("{} is a reranker; give it a --query", checkpoint.name),
        };
        samples.map_err(|Unfit { index, is_too_long, problem }| {
            let remedy = if is_too_long { "; shorten it, or give --truncate" } else { "" };
            let paired = if self.query.is_some() { ", with the query," } else { "" };
            match index {
                Some(index) => anyhow!("{} line {}{paired} {problem}{remedy}", self.name(), index + 1),
                None => anyhow!("{} {problem}{remedy}", if self.query.is_some() { "--query" } else { "the prompt" }),
            }
        })
    }
}

pub fn main(args: &Args, json: bool) -> Result<()> {
    let file = input::read_text(&args.file)?;
    let texts = args.texts(&file)?;
    ensure!(!texts.is_empty(), "{} is empty, so there is nothing to embed", args.name());
    let mut bar = DownloadBar::default();
    let builder = args.device.builder(&args.model).on_progress(move |progress| bar.show(progress));
    let builder = with(with(builder, args.context, ModelBuilder::context), args.chunk, ModelBuilder::chunk);
    let (checkpoint, batcher) = internal::start_encoder(builder)?;
    let whole = checkpoint.dimensions();
    ensure!(args.dimensions.is_none_or(|count| count <= whole), "--dimensions is more than the model's {whole}");
    // Every refusal comes before the first result.
    let mut samples = args.samples(&checkpoint, &texts)?.into_iter();

    let mut submit = || {
        let job: Vec<_> = samples.by_ref().take(JOB_TEXTS).collect();
        (!job.is_empty()).then(|| batcher.submit(job)).transpose()
    };
    let opening = if args.query.is_some() { r#"{"scores":["# } else { r#"{"embeddings":["# };
    let (mut before, between, after) = if json { (opening, ",", "") } else { ("", "", "\n") };
    let mut next = submit()?;
    while let Some(job) = next {
        let vectors = job.wait()?;
        next = submit()?;
        output::stream(|out| {
            for mut vector in vectors {
                checkpoint.task.finish(&mut vector, args.dimensions);
                out.write_all(std::mem::replace(&mut before, between).as_bytes())?;
                match args.query {
                    Some(_) => serde_json::to_writer(&mut *out, &vector[0])?,
                    None => serde_json::to_writer(&mut *out, &vector)?,
                }
                out.write_all(after.as_bytes())?;
            }
            Ok(())
        })?;
    }
    if !json {
        return Ok(());
    }
    let stats = batcher.stats();
    let (launches, kernel_compiles) = (stats.counters.launches, stats.counters.kernel_compiles);
    let counts = json!({"device": batcher.device(), "kernel_compiles": kernel_compiles, "launches": launches});
    output::line(format_args!(r#"],"tokens":{},"stats":{counts}}}"#, stats.prefill_rows))
}
