//! `POST /v1/completions`.

use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use soliton_engine::MAX_TOP_LOGPROBS;
use soliton_graph::{Sampled, TokenId};
use soliton_models::{Detokenizer, Gap, Placement};

use super::openai::{self, Envelope, finite};
use super::options::{Options, in_vocabulary, stop_strings};
use super::{Call, constraint, infill, refuse_huge};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits;
use crate::reply::{Kind, Reply, Step};
use crate::respond::{Frames, Writer};
use crate::service::Service;

/// OpenAI's, for this API alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completion {
    envelope: Envelope,
    logprobs: bool,
    echo: bool,
    /// The tokens that the tokenizer put before each prompt, which an echo leaves out of its text.
    added: usize,
    /// Of each choice of a stream, from its first chunk on.
    cursors: Vec<Option<Cursor>>,
}

/// Counts the characters of a choice's text, for `text_offset`.
struct Cursor {
    detokenizer: Detokenizer,
    offset: usize,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    ListsOfIds(Vec<Vec<u32>>),
}

pub fn read(service: &Service, fields: &mut Fields) -> Result<Call<Completion>> {
    let max_tokens = fields.count("max_tokens", 0..=usize::MAX)?.unwrap_or(DEFAULT_MAX_TOKENS);
    let mut options = Options::read(service, fields, Some(max_tokens))?;
    options.n = fields.count("n", 1..=limits::CHOICES)?.unwrap_or(1);
    if fields.count("best_of", 1..=usize::MAX)?.is_some_and(|best_of| best_of > options.n) {
        return Err(fields.error("best_of", "it is not supported; ask for `n` choices with `logprobs`, and pick one"));
    }
    let (logprobs, echo) = (fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?, fields.flag("echo")?);
    (options.top_logprobs, options.score) = (logprobs.unwrap_or(0), echo && logprobs.is_some());
    let (stop, constraint) = (stop_strings(fields, "stop")?, constraint::read(fields, Vec::new())?);
    let envelope = Envelope::read(fields, "cmpl-", ["text_completion"; 2])?;
    let stream = fields.flag("stream")?;

    let (texts, lists) = match fields.need("prompt")? {
        Prompts::Text(text) => (vec![text], vec![]),
        Prompts::Texts(texts) => (texts, vec![]),
        Prompts::Ids(ids) => (vec![], vec![ids]),
        Prompts::ListsOfIds(lists) => (vec![], lists),
    };
    let choices = (texts.len() + lists.len()) * options.n;
    if choices > limits::CHOICES {
        return Err(fields.error("prompt", format_args!("the limit on prompts times `n` is {}", limits::CHOICES)));
    }
    options.listing = (logprobs.is_some() && !stream).then_some(choices);
    // Clients send an empty one by default, to any model.
    let suffix = fields.get::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    if suffix.is_some() {
        if echo || !lists.is_empty() {
            return Err(fields.error("suffix", "it needs a `prompt` of text, and no `echo`"));
        }
        infill::enable(service, &mut options, "suffix")?;
    }
    let with_bos = fields.get("add_special_tokens")?.unwrap_or(true);
    let placement = if with_bos { Placement::Start } else { Placement::Verbatim };
    let encode = |text: String| {
        if let Some(suffix) = &suffix {
            return infill::tokens(service, Gap { prefix: &text, suffix, files: &[] }, with_bos, "prompt");
        }
        refuse_huge(service, &text)?;
        service.chatter().tokenizer().encode(&text, placement).map_err(|error| ApiError::field("prompt", error))
    };
    let added = if echo && !texts.is_empty() { encode(String::new())?.len() } else { 0 };
    let texts = texts.into_iter().map(encode);
    let mut tasks = Vec::new();
    for tokens in texts.chain(lists.into_iter().map(|ids| in_vocabulary(service, "prompt", ids))) {
        let prompt = service.chatter().raw(tokens?, &stop, &constraint.format);
        tasks.extend(options.tasks(service, &prompt.map_err(|refusal| constraint.source.blame(refusal))?)?);
    }
    let cursors = tasks.iter().map(|_| None).collect();
    Ok(Call { tasks, stream, writer: Completion { envelope, logprobs: logprobs.is_some(), echo, added, cursors } })
}

/// Names are keys, so parts of characters must stay distinct.
fn token_name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}

impl Completion {
    /// The part of a choice with `text` and `tokens`. The first part, which has no cursor yet, has the prompt too.
    fn part(
        &self,
        reply: &Reply,
        index: usize,
        cursor: &mut Option<Cursor>,
        text: &str,
        tokens: Range<usize>,
    ) -> Value {
        let (choice, chatter, first) = (&reply.choices[index], reply.service.chatter(), cursor.is_none());
        let echoed = if first && self.echo { &*choice.prompt } else { &[] };
        let cursor = cursor.get_or_insert_with(|| {
            let before = if self.echo { &[] } else { &*choice.prompt };
            Cursor { detokenizer: chatter.tokenizer().detokenizer(before), offset: 0 }
        });
        let said =
            |(at, &token)| if at < self.added { String::new() } else { chatter.spell(&mut cursor.detokenizer, token) };
        let echo: Vec<String> = echoed.iter().enumerate().map(said).collect();
        let logprobs = self.logprobs.then(|| {
            let spell = |token: TokenId| token_name(chatter.token_bytes(token));
            let unscored = echoed.first().map(|&token| (token, None, None));
            let scored = choice.scores.iter().take(echoed.len()).chain(&choice.tokens[tokens.clone()]).map(|made| {
                let mut top = Map::new();
                for entry in made.top.iter().chain([&Sampled { token: made.token, logprob: made.logprob }]) {
                    top.entry(spell(entry.token)).or_insert(finite(entry.logprob).into());
                }
                (made.token, Some(made.logprob), Some(top))
            });
            let rows = unscored.into_iter().chain(scored).enumerate().map(|(at, (token, logprob, top))| {
                let offset = cursor.offset;
                cursor.offset +=
                    echo.get(at).cloned().unwrap_or_else(|| cursor.detokenizer.push(token)).chars().count();
                (spell(token), logprob.map(finite), top, offset)
            });
            let (tokens, logprobs, tops, offsets): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = rows.collect();
            let mut columns = json!({ "tokens": tokens, "token_logprobs": logprobs, "text_offset": offsets });
            columns["top_logprobs"] = tops.into();
            columns
        });
        let mut fields = json!({ "text": echo.concat() + text });
        fields["logprobs"] = logprobs.into();
        if first && self.envelope.token_ids {
            fields["prompt_token_ids"] = openai::ids(&choice.prompt);
        }
        self.envelope.choice(reply, index, tokens, fields)
    }
}

impl Writer for Completion {
    fn whole(&self, reply: &Reply) -> Value {
        let choices = reply.choices.iter().enumerate();
        let choices = choices.map(|(i, c)| self.part(reply, i, &mut None, &c.text(&Kind::Text), 0..c.tokens.len()));
        self.envelope.whole(reply, choices.collect())
    }

    fn begin(&mut self, _: &Reply, _: &mut Frames) {}

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        let (text, ended) = (step.text(), reply.choices[step.choice].reason.is_some());
        if !text.is_empty() || ended || self.logprobs || self.envelope.reports_every_token() {
            let mut cursor = self.cursors[step.choice].take();
            out.data(
                &self.envelope.chunk(reply, self.part(reply, step.choice, &mut cursor, &text, step.tokens.clone())),
            );
            self.cursors[step.choice] = cursor;
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        self.envelope.end(reply, out);
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Frames) {
        Envelope::fail(error, out);
    }
}
