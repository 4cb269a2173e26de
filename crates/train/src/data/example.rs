//! What a record's fields teach, whichever of the usual shapes they have.

use serde_json::{Value, json};
use soliton_models::{Conversation, Message, Role as Speaker, Tool};

use super::error::{beyond_vocabulary, excerpt};
use super::fields::{Field, Fields, flag, unquote};
use super::roles::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    Messages,
    Pair,
    /// A pair whose prompt is an instruction.
    Alpaca,
    Ids,
    Text,
    /// Two examples, each a pair.
    Preference,
}

pub enum Example {
    /// With the indices of the replies that are only context, in order.
    Chat(Conversation, Vec<usize>),
    /// For a model that has no chat template.
    Pair {
        prompt: String,
        completion: String,
    },
    Text(String),
    /// Each with whether it is supervised.
    Ids(Vec<(u32, bool)>),
}

impl Shape {
    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Pair => "prompt and completion",
            Self::Alpaca => "Alpaca fields",
            Self::Ids => "input_ids",
            Self::Text => "text",
            Self::Preference => "chosen and rejected",
        }
    }
}

impl Example {
    /// Takes from `fields` those that it uses.
    pub fn new(shape: Shape, fields: &mut Fields, vocab: usize, has_template: bool) -> Result<Self, String> {
        let has_list = |role| fields.get(role).is_some_and(|field| field.value.is_array());
        match shape {
            Shape::Messages => {
                let mut turns = Turns::default();
                turns.read(fields.take(Role::Messages).expect("the shape has its field"), true)?;
                turns.finish(fields)
            }
            Shape::Pair | Shape::Alpaca if has_template || has_list(Role::Prompt) || has_list(Role::Completion) => {
                exchange(fields)
            }
            Shape::Pair => {
                let prompt = question(fields.take(Role::Prompt), fields)?;
                Ok(Self::Pair { prompt, completion: text(fields.take(Role::Completion))? })
            }
            Shape::Alpaca => {
                let instruction = text(fields.take(Role::Prompt))?;
                let input = question(None, fields)?;
                let input = if input.is_empty() { input } else { format!("### Input:\n{input}\n\n") };
                let prompt = format!("### Instruction:\n{instruction}\n\n{input}### Response:\n");
                Ok(Self::Pair { prompt, completion: text(fields.take(Role::Completion))? })
            }
            Shape::Preference => unreachable!("each answer is read as a pair"),
            Shape::Ids => ids(fields, vocab),
            Shape::Text => Ok(Self::Text(text(fields.take(Role::Text))?)),
        }
    }
}

fn text(field: Option<Field>) -> Result<String, String> {
    field.map_or(Ok(String::new()), Field::text)
}

fn list(field: Option<Field>) -> Result<Vec<Value>, String> {
    field.map_or(Ok(Vec::new()), Field::list)
}

/// The prompt and then each input, with blank lines between them.
fn question(prompt: Option<Field>, fields: &mut Fields) -> Result<String, String> {
    let mut question = text(prompt)?;
    for input in fields.take_all(Role::Input) {
        let input = input.text()?;
        if !question.is_empty() && !input.is_empty() {
            question += "\n\n";
        }
        question += &input;
    }
    Ok(question)
}

/// Any history, a prompt and its completion, as a conversation.
fn exchange(fields: &mut Fields) -> Result<Example, String> {
    let mut turns = Turns::default();
    if let Some(history) = fields.take_if(Role::History, |history| history[0].is_object()) {
        turns.read(history, true)?;
    }
    for pair in list(fields.take(Role::History))? {
        let (Some(asked), Some(answered)) = (pair[0].as_str(), pair[1].as_str()) else {
            return Err(r#""history" must be a list of messages, or of [instruction, output] pairs"#.into());
        };
        turns.say(Speaker::User, asked);
        turns.say(Speaker::Assistant, answered);
    }
    match fields.take(Role::Prompt) {
        Some(prompt) if prompt.value.is_array() => turns.read(prompt, false)?,
        prompt => turns.say(Speaker::User, question(prompt, fields)?),
    }
    match fields.take(Role::Completion) {
        Some(completion) if completion.value.is_array() => {
            let asked = turns.messages.len();
            turns.read(completion, true)?;
            turns.drop_repeat(asked);
        }
        completion => turns.say(Speaker::Assistant, text(completion)?),
    }
    turns.finish(fields)
}

#[derive(Default)]
struct Turns {
    messages: Vec<Message>,
    context: Vec<usize>,
}

impl Turns {
    fn read(&mut self, field: Field, learnt: bool) -> Result<(), String> {
        let name = excerpt(&field.name);
        for (index, item) in field.list()?.into_iter().enumerate() {
            let locate = |problem| format!("message {} of \"{name}\": {problem}", index + 1);
            let weighted = learnt && flag(&item["weight"]) != Some(false);
            let message = message(item).map_err(locate)?;
            if message.role == Speaker::Assistant && !weighted {
                self.context.push(self.messages.len());
            }
            self.messages.push(message);
        }
        Ok(())
    }

    /// A completion may be the whole conversation, and so say the first `asked` messages again.
    fn drop_repeat(&mut self, asked: usize) {
        let (prompt, rest) = self.messages.split_at(asked);
        let is_same = |(a, b): (&Message, &Message)| a.role == b.role && a.text.trim() == b.text.trim();
        if rest.len() > asked && prompt.iter().zip(rest).all(is_same) {
            self.messages.drain(asked..2 * asked);
            self.context.retain(|index| !(asked..2 * asked).contains(index));
            self.context.iter_mut().filter(|index| **index >= asked).for_each(|index| *index -= asked);
        }
    }

    fn say(&mut self, speaker: Speaker, text: impl Into<String>) {
        self.messages.push(Message::new(speaker, text));
    }

    fn finish(mut self, fields: &mut Fields) -> Result<Example, String> {
        let Some(reply) = self.messages.iter_mut().rfind(|message| message.role == Speaker::Assistant) else {
            let remedy = match fields.get(Role::Completion) {
                Some(answer) => {
                    format!("to learn \"{}\" after it, give --columns prompt=messages", excerpt(&answer.name))
                }
                None => "add one, or remove the record".into(),
            };
            return Err(format!("has no assistant turn, so there is nothing to learn from it; {remedy}"));
        };
        let has_its_own = |text: &str| !reply.reasoning.is_empty() || reply.text.contains(text.trim());
        if let Some(reasoning) =
            fields.take_if(Role::Reasoning, |value| value.as_str().is_some_and(|text| !has_its_own(text)))
        {
            reply.reasoning = reasoning.text()?;
        }
        let usable = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
        let system = fields.take_if(Role::System, |value| self.messages[0].role != Speaker::System && usable(value));
        let tools = list(fields.take(Role::Tools))?.iter().map(Tool::from_json).collect::<Result<_, _>>()?;

        let arguments = fields.take_if(Role::TemplateArguments, Value::is_object);
        let mut kwargs = arguments.and_then(|field| field.value.as_object().cloned()).unwrap_or_default();
        let thinking = kwargs.remove("enable_thinking").and_then(|on| on.as_bool());
        let thinking = thinking.or_else(|| flag(&fields.take_if(Role::Thinking, |on| flag(on).is_some())?.value));

        let mut conversation = Conversation { messages: self.messages, tools, thinking, kwargs };
        if let Some(system) = system {
            open_with(system.text()?, &mut conversation, &mut self.context);
        }
        Ok(Example::Chat(conversation, self.context))
    }
}

/// Puts a system message first.
pub fn open_with(system: String, conversation: &mut Conversation, context: &mut [usize]) {
    conversation.messages.insert(0, Message::new(Speaker::System, system));
    context.iter_mut().for_each(|index| *index += 1);
}

/// One of OpenAI's, or of ShareGPT's.
fn message(mut item: Value) -> Result<Message, String> {
    let (speaker, content) = if item["role"].is_null() { ("from", "value") } else { ("role", "content") };
    let Some(name) = item[speaker].as_str().map(|name| name.trim().to_lowercase()) else {
        return Err(format!(r#"is {}, but needs a "role" and a "content", or a "from" and a "value""#, excerpt(item)));
    };
    item["content"] = item[content].take();
    item["role"] = match name.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "model" | "bot" | "function_call" => "assistant",
        "observation" | "function_response" => "tool",
        other => other,
    }
    .into();
    if name == "function_call" {
        let mut calls = std::mem::replace(&mut item["content"], json!(""));
        unquote(&mut calls);
        item["tool_calls"] = match calls {
            Value::Array(_) => calls,
            Value::Object(_) => json!([calls]),
            _ => return Err(r#"a function call must be JSON, with a "name" and "arguments""#.into()),
        };
    }
    let message = Message::from_json(&item)?;
    if item["content"].is_null() && message.calls.is_empty() && message.reasoning.is_empty() {
        return Err(format!("has no \"{content}\"; add it, or remove the message"));
    }
    Ok(message)
}

fn ids(fields: &mut Fields, vocab: usize) -> Result<Example, String> {
    const IGNORED: f64 = -100.0;
    let ids = list(fields.take(Role::Ids))?;
    let mut beside = |role| {
        let mut lists = Vec::new();
        while let Some(field) = fields.take_if(role, Value::is_array) {
            let (name, items) = (excerpt(&field.name), field.list()?);
            if items.len() != ids.len() {
                return Err(format!(
                    "\"{name}\" has {} entries, but needs one for each of {} ids",
                    items.len(),
                    ids.len()
                ));
            }
            lists.push(items);
        }
        Ok(lists)
    };
    let labels = beside(Role::IdLabels)?;
    let attention = beside(Role::AttentionMask)?;
    let loss = beside(Role::LossMask)?;

    let mut tokens = Vec::with_capacity(ids.len());
    for (at, id) in ids.iter().enumerate() {
        let passes =
            |masks: &[Vec<Value>]| masks.iter().all(|mask| mask[at] != false && mask[at].as_f64() != Some(0.0));
        if !passes(&attention) {
            continue;
        }
        let number = id.as_f64().filter(|id| id.fract() == 0.0 && (0.0..vocab as f64).contains(id));
        let number = number.ok_or_else(|| format!("in \"input_ids\", {}", beyond_vocabulary(excerpt(id), vocab)))?;
        let label = labels.first().map_or(Some(number), |labels| labels[at].as_f64());
        if label != Some(number) && label != Some(IGNORED) {
            return Err(format!("label {} is neither its id nor -100; give \"labels\" unshifted", at + 1));
        }
        tokens.push((number as u32, passes(&loss) && label == Some(number)));
    }
    Ok(Example::Ids(tokens))
}
