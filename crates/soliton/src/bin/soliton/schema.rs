//! `soliton run --schema`: a reply that is held to a JSON schema, by the server's own grammars.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use soliton::{GenerateOptions, Model, internal};
use soliton_engine::{Finish, Request};
use soliton_models::Placement;
use soliton_server::chat::{self, Chatter, Conversation, Event, Format, Image, Message, Role};

use crate::{input, output};

pub enum Question<'a> {
    Raw(&'a str),
    Chat { system: Option<&'a str>, images: &'a [Image], user: &'a str, thinking: Option<bool> },
}

/// `given` is the schema itself, or its file.
pub fn read(given: &str) -> Result<Format> {
    let is_inline = given.trim_start().starts_with('{');
    let (name, text) =
        if is_inline { ("--schema", given.into()) } else { (given, input::read_text(Path::new(given))?) };
    let schema: Value = serde_json::from_str(&text).with_context(|| format!("{name} is not valid JSON"))?;
    ensure!(schema.is_object(), r#"{name} is not a JSON schema; give an object such as {{"type": "array"}}"#);
    // Unknown keywords are ignored, so a request's wrapper would allow any JSON.
    for key in ["json_schema", "schema"] {
        ensure!(!schema[key].is_object(), "{name} has the schema inside {key:?}; give the schema alone");
    }
    Ok(Format::Schema(schema))
}

fn prompt(model: &Model, chatter: &Chatter, question: &Question<'_>, format: Format) -> Result<chat::Prompt> {
    let prompt = match *question {
        Question::Raw(text) => chatter.raw(chatter.tokenizer().encode(text, Placement::Start)?, &[], &format),
        Question::Chat { system, images, user, thinking } => {
            // Its advice is for this command, and the server's is not.
            internal::checkpoint(model).chat_template()?;
            let system = system.map(|text| Message::new(Role::System, text));
            let images = images.iter().map(|image| (0, image.clone())).collect();
            let messages = system.into_iter().chain([Message { images, ..Message::new(Role::User, user) }]).collect();
            let conversation = Conversation { messages, thinking, ..Default::default() };
            chatter.chat(&chat::Request { conversation, format, ..Default::default() })
        }
    };
    prompt.map_err(|refusal| anyhow!("{refusal}"))
}

/// Standard output gets only the answer, so that it can be parsed.
pub fn reply(
    model: &Model,
    question: &Question<'_>,
    format: Format,
    options: &GenerateOptions,
    json: bool,
) -> Result<()> {
    let (checkpoint, engine) = (internal::checkpoint(model), internal::engine(model));
    let chatter = Chatter::new(checkpoint)?;
    let prompt = prompt(model, &chatter, question, format)?;
    let request = internal::request_for(options, checkpoint);
    let request = Request { stops: chatter.end_tokens().into(), guide: prompt.guide(), ..request };

    let (mut text, mut reasoning) = (String::new(), String::new());
    let mut show = |events: Vec<Event>| {
        for event in events {
            match event {
                Event::Text(more) if json => text += &more,
                Event::Text(more) => {
                    if !std::mem::take(&mut reasoning).is_empty() {
                        let _ = writeln!(io::stderr());
                    }
                    output::text(&more)?;
                }
                Event::Reasoning(more) => {
                    if !json {
                        let _ = write!(io::stderr(), "{}", output::printable(&more));
                    }
                    reasoning += &more;
                }
                Event::Call(_) | Event::Arguments(_) | Event::Stop(_) => {}
            }
        }
        anyhow::Ok(())
    };
    let (mut parser, mut made, mut is_whole) = (prompt.parser(), Vec::new(), false);
    // A prompt that is too long is refused before its images are encoded.
    let images = if prompt.tokens.len() > model.context() { &[][..] } else { &prompt.images };
    let pictures = engine.towers().pictures(images, &|| true)?;
    let mut generation = engine.generate_with_pictures(&prompt.tokens, &pictures, request)?;
    while let Some(next) = generation.next().transpose()? {
        is_whole = generation.finish() == Some(Finish::StopToken);
        if !is_whole {
            show(parser.push(next.token))?;
        }
        made.push(next);
    }
    show(parser.finish(is_whole))?;
    if !json {
        if !reasoning.is_empty() {
            let _ = writeln!(io::stderr());
        }
        output::text("\n")?;
        ensure!(is_whole, "the reply was cut short, so it may not fit the schema; raise --max-tokens or --context");
        return Ok(());
    }
    output::json(&json!({
        "text": text,
        "reasoning": reasoning,
        "prompt_tokens": Vec::from_iter(prompt.tokens.iter().map(|token| token.0)),
        "tokens": Vec::from_iter(made.iter().map(|made| made.token.0)),
        "logprobs": Vec::from_iter(made.iter().map(|made| made.logprob)),
        "finish_reason": if is_whole { "stop" } else { "length" },
        "stats": output::stats(engine, model.stats()?),
    }))
}
