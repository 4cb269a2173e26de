//! Conversations in, replies out, in no API's own terms.
//!
//! A [`Request`] becomes a [`Prompt`], which gives each of its replies a grammar and a [`Parser`]. Streamed and
//! unstreamed replies are both made of the parser's [`Event`]s.

mod calls;
mod format;
mod gbnf;
mod grammar;
mod guide;
mod harmony;
mod parser;
mod schema;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::convert::Infallible;
use std::sync::Arc;
use std::{fmt, mem};

use serde_json::Value;
use soliton_engine::Guide;
use soliton_graph::TokenId;
use soliton_graph::encoder::Shown;
use soliton_models::{
    CallStyle, Checkpoint, Detokenizer, Dialect, Infill, Marks, Processor, StopFilter, ThinkStyle, Tokenizer, Vision,
};
pub use soliton_models::{Conversation, Image, Message, Role, Tool, ToolCall};

use calls::Tools;
pub(crate) use calls::is_json;
pub use format::Format;
use grammar::Reasoning;
use guide::Grammars;
pub use parser::Parser;
use parser::{Layout, Start};
use vocabulary::Vocabulary;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub conversation: Conversation,
    /// The template gets the nearest that it takes. Unless the conversation says otherwise, it
    /// [switches](wants_thinking) thinking.
    pub effort: Option<String>,
    pub tool_choice: ToolChoice,
    /// The names of the hosted tools, which the model is not shown.
    pub hosted: Vec<String>,
    /// At most one call in a reply.
    pub single_call: bool,
    pub format: Format,
    /// They end the answer, and are not looked for in reasoning or calls.
    pub stop: Vec<String>,
    /// Whether the reply continues the last message, if that is the assistant's.
    pub prefill: bool,
    /// Whether the prompt ends with the messages, and opens no turn for the assistant.
    pub bare: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// A piece of a reply. No string is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// The start of a call to the tool of this name.
    Call(String),
    /// More of the latest call's JSON, which stays incomplete if the reply is cut off.
    Arguments(String),
    /// The stop string that ended the reply. Nothing follows it.
    Stop(String),
}

/// What is wrong with a request.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The field at fault, by its name in OpenAI's chat API.
    pub param: &'static str,
    pub message: String,
}

/// Prepares prompts for one model. That is CPU work, in proportion to the request.
pub struct Chatter {
    pub modelfile: soliton_models::Modelfile,
    vocabulary: Arc<Vocabulary>,
    /// A model with no template still completes raw text.
    dialect: Result<Dialect, Refusal>,
    infill: Option<Infill>,
    vision: Vision,
}

pub struct Prompt {
    pub tokens: Vec<TokenId>,
    /// The offsets in `tokens` that follow the end of a turn.
    pub marks: Vec<usize>,
    pub images: Vec<Shown>,
    /// What expanded them, if there are any.
    pub processor: Option<Arc<Processor>>,
    vocabulary: Arc<Vocabulary>,
    layout: Layout,
    stop: StopFilter,
    grammars: Option<Grammars>,
}

/// For an effort or a kind of thinking. Clients keep gaining new ways to ask for more of it.
pub fn wants_thinking(word: &str) -> bool {
    !matches!(word, "none" | "minimal" | "off" | "disabled")
}

impl Chatter {
    pub fn new(checkpoint: &Checkpoint) -> soliton_models::Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        let dialect = checkpoint.chat_template().map(|template| Dialect::new(template, tokenizer)).map_err(|error| {
            let absent = "this model has no chat template, so it is probably a base model; \
                          send plain text to /v1/completions, or start the server with --chat-template";
            match error {
                soliton_models::Error::NotFound(_) => Refusal::new("messages", absent),
                error => Refusal::new("messages", error),
            }
        });
        let size = checkpoint.graph.vocab();
        let vocabulary = Vocabulary::new(tokenizer.clone(), &checkpoint.end_tokens, size, dialect.as_ref().ok());
        Ok(Self {
            vocabulary: Arc::new(vocabulary),
            modelfile: checkpoint.modelfile.clone(),
            dialect,
            infill: Infill::new(tokenizer, size),
            vision: checkpoint.vision.clone(),
        })
    }

    /// Why no conversation can be rendered, if none can.
    pub fn without_template(&self) -> Option<&Refusal> {
        self.dialect.as_ref().err()
    }

    pub fn thinks(&self) -> bool {
        self.dialect.as_ref().is_ok_and(Dialect::thinks)
    }

    pub fn vision(&self) -> &Vision {
        &self.vision
    }

    pub fn end_tokens(&self) -> &[TokenId] {
        &self.vocabulary.ends
    }

    pub fn infill(&self) -> Option<&Infill> {
        self.infill.as_ref()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.vocabulary.tokenizer
    }

    /// For logprobs. It may be part of a character, and a special token is spelt out.
    pub fn token_bytes(&self, token: TokenId) -> Vec<u8> {
        self.vocabulary.bytes(token)
    }

    /// As [`Detokenizer::push`], but a special token is spelt out.
    pub fn spell(&self, stream: &mut Detokenizer, token: TokenId) -> String {
        match self.vocabulary.special(token) {
            Some(spelling) => stream.finish() + spelling,
            None => stream.push(token),
        }
    }

    /// A Modelfile's would cut a constrained answer short.
    fn stops(&self, given: &[String], format: &Format) -> Vec<String> {
        if *format == Format::Text { self.modelfile.stops_or(given) } else { given.into() }
    }

    /// A prompt whose reply is all text.
    pub fn raw(&self, tokens: Vec<TokenId>, stop: &[String], format: &Format) -> Result<Prompt, Refusal> {
        let stop = self.stops(stop, format);
        let (start, think) = (Start::Answer, ThinkStyle::THINK);
        let grammars = grammar::for_format(&self.vocabulary, format, Reasoning { start, think, harmony: false })?;
        let (vocabulary, stop) = (self.vocabulary.clone(), StopFilter::new(stop));
        let layout = Layout { start, think, harmony: false, tools: None, verbatim: true };
        Ok(Prompt {
            tokens,
            marks: Vec::new(),
            images: Vec::new(),
            processor: None,
            vocabulary,
            layout,
            stop,
            grammars,
        })
    }

    pub fn chat(&self, request: &Request) -> Result<Prompt, Refusal> {
        let Ok(prompt) = self.chat_checked(request.clone(), |_| Ok::<_, Infallible>(()))?;
        Ok(prompt)
    }

    /// `check` may refuse the prompt's text before it is tokenised.
    pub fn chat_checked<E>(
        &self,
        mut request: Request,
        check: impl FnOnce(&str) -> Result<(), E>,
    ) -> Result<Result<Prompt, E>, Refusal> {
        self.modelfile.begin(&mut request.conversation.messages);
        request.stop = self.stops(&request.stop, &request.format);
        let vocabulary = self.vocabulary.clone();
        let dialect = self.dialect.as_ref().map_err(Refusal::clone)?;
        let mut tools = Tools::new(&request, dialect.style())?;
        let conversation = mem::take(&mut request.conversation);
        let processor = conversation.has_images().then(|| self.vision.open()).transpose().map_err(of_messages)?;
        conversation.check_images().map_err(of_messages)?;
        let marks = processor.as_ref().map(|processor| processor.marks());
        let Rendered { text, images, start, may_reason } = render(dialect, conversation, marks, &request)?;
        if let Err(error) = check(&text) {
            return Ok(Err(error));
        }

        // Under a grammar, a model that may not reason gets no chance to start.
        let guided_start = if start == Start::Undecided && !may_reason { Start::Answer } else { start };
        let harmony = dialect.style() == CallStyle::Harmony;
        let before = Reasoning { start: guided_start, think: dialect.think_style(), harmony };
        let grammars = match tools.functions.is_empty() {
            true => grammar::for_format(&vocabulary, &request.format, before)?,
            false => grammar::for_tools(&vocabulary, &request, &mut tools, before)?,
        };
        let layout = Layout {
            start: if grammars.is_some() { guided_start } else { start },
            think: dialect.think_style(),
            harmony,
            tools: (!tools.functions.is_empty() && request.tool_choice != ToolChoice::None).then(|| Arc::new(tools)),
            verbatim: request.format != Format::Text,
        };

        let tokens = dialect.tokens(&text).map_err(of_messages)?;
        let (tokens, images) = match &processor {
            Some(processor) => processor.expand(self.tokenizer(), &tokens, &images).map_err(of_messages)?,
            None => (tokens, Vec::new()),
        };
        let marks = (1..tokens.len()).filter(|&offset| vocabulary.ends.contains(&tokens[offset - 1])).collect();
        Ok(Ok(Prompt {
            tokens,
            marks,
            images,
            processor,
            vocabulary,
            layout,
            stop: StopFilter::new(&request.stop),
            grammars,
        }))
    }
}

fn of_messages(problem: impl ToString) -> Refusal {
    Refusal::new("messages", problem)
}

struct Rendered {
    /// For [`Dialect::tokens`].
    text: String,
    /// In the order of their placeholders.
    images: Vec<Image>,
    start: Start,
    /// Whether the model has learnt to, and has not been told otherwise.
    may_reason: bool,
}

/// A conversation with images needs their `marks`.
fn render(
    dialect: &Dialect,
    mut conversation: Conversation,
    marks: Option<Marks>,
    request: &Request,
) -> Result<Rendered, Refusal> {
    let continued = |last: &mut Message| request.prefill && last.role == Role::Assistant && last.calls.is_empty();
    let begun = conversation.messages.pop_if(continued).unwrap_or_else(|| Message::new(Role::Assistant, ""));
    let (answering, reasoning) = (!begun.text.is_empty(), dialect.thinks() && !begun.reasoning.is_empty());
    if conversation.messages.is_empty() {
        return Err(Refusal::new("messages", "there is no message to reply to; add one from the user"));
    }
    if answering && request.format != Format::Text {
        let problem = "a constrained answer cannot continue the assistant's message; remove one of them";
        return Err(Refusal::new("messages", problem));
    }

    let by_variable = conversation.kwargs.get("enable_thinking").and_then(Value::as_bool);
    let by_effort = request.effort.as_deref().map(wants_thinking);
    let by_prefill = (answering || reasoning).then_some(reasoning);
    let asked = conversation.thinking.or(by_variable).or(by_effort);
    let thinking = by_prefill.or(asked);
    conversation.thinking = thinking;
    let is_harmony = dialect.style() == CallStyle::Harmony;
    let least_effort = (is_harmony && asked == Some(false)).then_some("none");
    if let Some(effort) = request.effort.as_deref().or(least_effort) {
        conversation.kwargs.entry("reasoning_effort").or_insert(dialect.effort(effort).into());
    }
    let (mut chat, images) = match marks {
        Some(marks) => dialect.chat_with_images(conversation, marks).map_err(of_messages)?,
        None => (dialect.chat_owned(conversation).map_err(of_messages)?, Vec::new()),
    };
    chat.add_generation_prompt = !request.bare;
    let mut text = dialect.template().render(&chat).map_err(of_messages)?;
    drop(chat);
    if is_harmony {
        let (thought, answer) = (dialect.assistant_text(&begun.reasoning), dialect.assistant_text(&begun.text));
        let (more, start) = harmony::reply_start(&thought, &answer, thinking == Some(false) && !request.bare);
        return Ok(Rendered { text: text + &more, images, start, may_reason: dialect.thinks() });
    }
    // After calls that came with text, Gemma's template ends the model's turn and opens no other.
    if dialect.style() == CallStyle::Gemma && !request.bare && text.ends_with("<turn|>\n") {
        text += "<|turn>model\n";
    }

    let ThinkStyle { opener, closer, gap, .. } = dialect.think_style();
    let mut open = text.trim_end().ends_with(opener);
    if reasoning {
        if !open {
            text += &format!("{opener}\n");
        }
        text += &dialect.assistant_text(&begun.reasoning);
        open = true;
    }
    // Some templates open the reasoning whatever they are told.
    if open && (answering || thinking == Some(false)) {
        text += &format!("\n{closer}{gap}");
        open = false;
    }
    let start = match open {
        true => Start::Reasoning,
        false if answering || text.trim_end().ends_with(closer) => Start::Answer,
        false => Start::Undecided,
    };
    let may_reason = dialect.thinks() && thinking != Some(false);
    Ok(Rendered { text: text + &dialect.assistant_text(&begun.text), images, start, may_reason })
}

impl Prompt {
    /// For one reply.
    pub fn guide(&self) -> Option<Box<dyn Guide>> {
        self.grammars.as_ref().map(|grammars| Box::new(grammars.fork()) as _)
    }

    /// For one reply.
    pub fn parser(&self) -> Parser {
        Parser::new(self.vocabulary.clone(), &self.tokens, self.layout.clone(), self.stop.clone())
    }
}

impl ToolChoice {
    fn forces_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

impl Refusal {
    /// The `param` for a [`Format`], whichever field gave it.
    pub const FORMAT: &str = "response_format";

    fn new(param: &'static str, message: impl ToString) -> Self {
        Self { param, message: message.to_string().replace(char::is_control, " ") }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
