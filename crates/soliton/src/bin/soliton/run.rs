//! `soliton run`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;
use soliton::{Chat, FinishReason, GenerateOptions, Generation, Model, internal};
use soliton_models::Image;

use crate::flags::{ModelFlags, SamplingFlags, Switch, with};
use crate::schema::{self, Question};
use crate::{chat, input, output, trace};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// What to reply to; it follows any text that is piped in
    #[arg(help_heading = None::<&str>)]
    prompt: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "think", "chat_template"], help_heading = "Reply")]
    raw: bool,
    /// Show the model a PNG, JPEG, WebP or GIF file before the prompt; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "raw", help_heading = "Reply")]
    image: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT", help_heading = "Reply")]
    system: Option<String>,
    /// Hold the reply to a JSON schema: a file, or the schema itself
    #[arg(long, value_name = "FILE|JSON", conflicts_with_all = ["stop", "ignore_eos"], help_heading = "Reply")]
    schema: Option<String>,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, value_name = "N", help_heading = "Reply")]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    #[arg(help_heading = "Reply")]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long, help_heading = "Reply")]
    ignore_eos: bool,
    /// In a chat, neither read nor keep the history of typed lines
    #[arg(long, help_heading = "Reply")]
    no_history: bool,
    /// Verify this many draft tokens in every step, whether or not they pay, to measure them
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=15), help_heading = "Model")]
    draft_tokens: Option<u8>,
    #[command(flatten)]
    sampling: SamplingFlags,
}

pub fn main(args: &Args, json: bool) -> Result<()> {
    let format = args.schema.as_deref().map(schema::read).transpose()?;
    let prompt = if io::stdin().is_terminal() { args.prompt.clone() } else { Some(piped_prompt(args)?) };
    ensure!(
        prompt.is_some() || !json && !args.raw && format.is_none(),
        "--json, --raw and --schema need a prompt; give one as an argument or through a pipe"
    );
    ensure!(prompt.as_deref() != Some(""), "the prompt is empty; give one as an argument or through a pipe");

    let images = args.image.iter().map(|path| Image::open(path)).collect::<Result<Vec<_>, _>>();
    let images = images.map_err(|problem| anyhow!(problem))?;

    let stops = args.stop.iter().fold(GenerateOptions::new().ignore_eos(args.ignore_eos), GenerateOptions::stop);
    let settings = chat::Settings::new(stops, args.sampling.clone(), args.max_tokens, args.model.think);
    let opening = with(settings.opening(), args.system.as_ref(), Chat::system);

    let model = internal::with_draft_tokens(args.model.builder(), args.draft_tokens.map(usize::from)).load()?;
    trace::record(internal::engine(&model), args.model.trace.as_deref(), || match (prompt, format) {
        (Some(prompt), Some(format)) => {
            schema::reply(&model, &question(args, &prompt, &images), format, &settings.options(), json)
        }
        (Some(prompt), None) => {
            let chat = (!args.raw).then(|| chat::showing(opening, &images, &prompt));
            once(&model, &prompt, chat, &settings.options(), json)
        }
        (None, _) => chat::main(&model, args.system.clone(), images, settings, !args.no_history),
    })
}

fn question<'a>(args: &'a Args, prompt: &'a str, images: &'a [Image]) -> Question<'a> {
    let thinking = args.model.think.map(|think| think == Switch::On);
    if args.raw {
        Question::Raw(prompt)
    } else {
        Question::Chat { system: args.system.as_deref(), images, user: prompt, thinking }
    }
}

/// Standard input less one final newline, and then after an empty line the argument.
fn piped_prompt(args: &Args) -> Result<String> {
    let mut prompt = input::read_text(Path::new("-"))?;
    if prompt.ends_with('\n') {
        prompt.pop();
    }
    if let Some(argument) = args.prompt.as_deref().filter(|argument| !argument.is_empty()) {
        if !prompt.is_empty() {
            prompt += "\n\n";
        }
        prompt += argument;
    }
    Ok(prompt)
}

fn once(model: &Model, prompt: &str, chat: Option<Chat>, options: &GenerateOptions, json: bool) -> Result<()> {
    let mut sequence = model.sequence();
    match chat {
        Some(chat) => sequence.set_chat(&chat)?,
        None => sequence.append_text(prompt)?,
    }
    let prompt_tokens = sequence.tokens();
    let mut generation = sequence.generate(options)?;
    if !json {
        return stream(generation).map(drop);
    }
    let tokens = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
    let stopped = matches!(generation.finish_reason(), Some(FinishReason::EndToken | FinishReason::StopString));
    output::json(&json!({
        "text": tokens.iter().map(|token| token.text.as_str()).collect::<String>(),
        "prompt_tokens": output::ids(&prompt_tokens),
        "tokens": tokens.iter().map(|token| token.id.0).collect::<Vec<_>>(),
        "logprobs": tokens.iter().map(|token| token.logprob).collect::<Vec<_>>(),
        "finish_reason": if stopped { "stop" } else { "length" },
        "stats": output::stats(internal::engine(model), model.stats()?),
    }))
}

/// Prints a reply as it comes, ends its line, and returns its text.
pub fn stream(mut generation: Generation<'_>) -> Result<String> {
    let (mut text, mut count, mut first) = (String::new(), 0, None);
    let outcome = generation.try_for_each(|token| {
        let token = token?;
        first.get_or_insert_with(Instant::now);
        count += 1;
        text += &token.text;
        output::text(&token.text)
    });
    if outcome.is_ok() || !text.is_empty() {
        output::text("\n")?;
    }
    outcome?;
    if generation.finish_reason() == Some(FinishReason::ContextFull) {
        tracing::warn!("the reply was cut short because the context is full; see --context");
    }
    if let Some(first) = first.filter(|_| count > 1 && io::stderr().is_terminal()) {
        tracing::info!("[{count} tokens, {:.1} tokens/s]", f64::from(count - 1) / first.elapsed().as_secs_f64());
    }
    Ok(text)
}
