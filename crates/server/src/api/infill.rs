//! Fill-in-the-middle, and llama.cpp's `POST /infill`.

use serde_json::{Value, json};
use soliton_graph::TokenId;
use soliton_models::Gap;

use super::options::{Options, stop_strings};
use super::{Call, constraint, merged, refuse_huge};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::Reason;
use crate::reply::{Kind, Reply, Step};
use crate::respond::{Frames, Writer};
use crate::service::Service;

pub struct Middle {
    return_tokens: bool,
}

fn unable(field: &str) -> ApiError {
    let problem = "this model has no fill-in-the-middle tokens";
    ApiError::field(field, format_args!("{problem}; serve a code model that has, such as Qwen2.5-Coder"))
}

/// Makes a reply end where a middle does. `field` is what asked for one.
pub(super) fn enable(service: &Service, options: &mut Options, field: &str) -> Result<()> {
    options.end_at(service.chatter().infill().ok_or_else(|| unable(field))?.end_tokens());
    Ok(())
}

pub(super) fn tokens(service: &Service, gap: Gap<'_>, with_bos: bool, field: &str) -> Result<Vec<TokenId>> {
    let files = gap.files.iter().flat_map(|(name, text)| [name.as_str(), text.as_str()]);
    refuse_huge(service, &String::from_iter(files.chain([gap.prefix, gap.suffix])))?;
    let prompt = service.chatter().infill().ok_or_else(|| unable(field))?.prompt(gap, with_bos);
    prompt.map_err(|error| ApiError::field(field, error))
}

pub fn read(service: &Service, fields: &mut Fields) -> Result<Call<Middle>> {
    // To llama.cpp, -1 is no limit, and a fresh seed.
    let limit = fields.whole("n_predict", -1..=i64::MAX)?.or(fields.whole("max_tokens", -1..=i64::MAX)?);
    if *fields.peek("seed") == -1 {
        fields.value("seed");
    }
    let mut options = Options::read(service, fields, limit.and_then(|limit| limit.try_into().ok()))?;
    if let Some(penalty) = fields.number("repeat_penalty", 0.01..=100.0)? {
        options.penalties.repetition = penalty;
    }
    enable(service, &mut options, "input_suffix")?;
    let (stop, constraint) = (stop_strings(fields, "stop")?, constraint::read(fields, Vec::new())?);

    let prefix = fields.need::<String>("input_prefix")? + &fields.get::<String>("prompt")?.unwrap_or_default();
    let suffix: String = fields.need("input_suffix")?;
    let file = |mut file: Fields| Ok((file.get("filename")?.unwrap_or_else(|| "tmp".to_owned()), file.need("text")?));
    let files = fields.list("input_extra")?.into_iter().map(file).collect::<Result<Vec<_>>>()?;
    let tokens = tokens(service, Gap { prefix: &prefix, suffix: &suffix, files: &files }, true, "input_prefix")?;
    let prompt = service.chatter().raw(tokens, &stop, &constraint.format);
    let tasks = options.tasks(service, &prompt.map_err(|refusal| constraint.source.blame(refusal))?)?;
    Ok(Call { tasks, stream: fields.flag("stream")?, writer: Middle { return_tokens: fields.flag("return_tokens")? } })
}

/// What the last object of a stream has in common with a whole reply.
fn ending(reply: &Reply) -> Value {
    let (stop_type, word) = match &reply.choices[0].reason {
        Some(Reason::EndToken | Reason::BrokenCall) => ("eos", ""),
        Some(Reason::Stop(word)) => ("word", word.as_str()),
        Some(Reason::Length) | None => ("limit", ""),
    };
    let usage = reply.usage();
    json!({
        "index": 0,
        "model": reply.model(),
        "system_fingerprint": reply.fingerprint(),
        "stop": true,
        "stop_type": stop_type,
        "stopping_word": word,
        "truncated": false,
        "tokens_evaluated": usage.prompt,
        "tokens_cached": usage.cached,
        "tokens_predicted": usage.generated,
    })
}

impl Writer for Middle {
    fn whole(&self, reply: &Reply) -> Value {
        let choice = &reply.choices[0];
        let tokens = Vec::from_iter(choice.tokens.iter().filter(|_| self.return_tokens).map(|made| made.token.0));
        merged(json!({ "content": choice.text(&Kind::Text), "tokens": tokens }), ending(reply))
    }

    fn begin(&mut self, _: &Reply, _: &mut Frames) {}

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        let content = step.text();
        let tokens = Vec::from_iter(reply.choices[0].tokens[step.tokens.clone()].iter().map(|made| made.token.0));
        if !content.is_empty() || !tokens.is_empty() {
            out.data(&json!({ "index": 0, "content": content, "tokens": tokens, "stop": false }));
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        out.data(&merged(json!({ "content": "", "tokens": [] }), ending(reply)));
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Frames) {
        out.data(&error.body(Dialect::OpenAi));
    }
}
