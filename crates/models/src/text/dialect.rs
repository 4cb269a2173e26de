//! Fits a conversation to what one template can render. Serving and training both go through here.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use serde_json::{Value, json};
use soliton_graph::TokenId;

use super::conversation::{Conversation, Message, Role, Tool, ToolCall};
use super::escaping::Escaper;
use super::fitting::{self, Abilities};
use super::images::{Fenced, image_part, text_part};
use super::syntax::{CallStyle, REPLY_TAGS, ThinkStyle};
use super::{Chat, ChatTemplate, Tokenizer};
use crate::{Image, Marks, Result};

/// From least to most.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// gpt-oss's template prints any word, but the model learnt only these.
const HARMONY_EFFORTS: [&str; 3] = ["low", "medium", "high"];
/// The text that a trial rendering looks for.
const PROBE: &str = "probe_1";
/// An id that every template takes.
const PROBE_ID: &str = "123456789";

/// A template and a tokenizer, with what trial renderings showed that the template can do.
#[derive(Clone, Debug)]
pub struct Dialect {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    escaper: Escaper,
    /// Leaves alone the tags that may be in the assistant's text.
    assistant_escaper: Escaper,
    /// `None` if tools, calls and results must be written into the messages' text.
    style: Option<CallStyle>,
    think_style: ThinkStyle,
    thinks: bool,
    abilities: Abilities,
    /// Whether the template takes each of [`EFFORTS`].
    efforts: [bool; EFFORTS.len()],
}

impl Dialect {
    pub fn new(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let trial = Trial::new(template);
        let has_tokens = |style: &CallStyle| style.delimiters().iter().all(|tag| tokenizer.token_id(tag).is_some());
        let style = trial.style().filter(has_tokens);
        let is_harmony = style == Some(CallStyle::Harmony);
        let think_styles = [ThinkStyle::THINK, ThinkStyle::GEMMA, ThinkStyle::MISTRAL];
        let by_template = think_styles.into_iter().find(|style| template.mentions(style.closer));
        let by_tokenizer = think_styles.into_iter().find(|style| tokenizer.token_id(style.closer).is_some());
        let think_style = by_template.or(by_tokenizer);
        let thinks = think_style.is_some() || is_harmony;
        let think_style = think_style.unwrap_or(ThinkStyle::THINK);

        // Gemma's GGUF files do not call these special, and they must be no easier to forge there.
        let gemma = ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];
        let gemma = gemma.into_iter().chain([ThinkStyle::GEMMA.opening_tag, ThinkStyle::GEMMA.closer]);
        let gemma = gemma.filter(|_| style == Some(CallStyle::Gemma));
        let reserved = gemma.chain(style.map_or(&[][..], CallStyle::delimiters).iter().copied());
        let special = || tokenizer.special_tokens().map(|(_, spelling)| spelling).chain(reserved.clone());
        let mut in_text = [&REPLY_TAGS[..], &[think_style.opening_tag, think_style.closer]].concat();
        in_text.extend(style.filter(|&style| style == CallStyle::GraniteList).map(CallStyle::opener));
        Self {
            template: template.clone(),
            tokenizer: tokenizer.clone(),
            escaper: Escaper::new(special()),
            assistant_escaper: Escaper::new(special().filter(|spelling| !in_text.contains(spelling))),
            style,
            think_style,
            thinks,
            abilities: trial.abilities(),
            efforts: EFFORTS
                .map(|effort| trial.takes_effort(effort) && (!is_harmony || HARMONY_EFFORTS.contains(&effort))),
        }
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    pub fn style(&self) -> CallStyle {
        self.style.unwrap_or(CallStyle::Tagged)
    }

    pub fn think_style(&self) -> ThinkStyle {
        self.think_style
    }

    /// Whether the template or the tokenizer knows the tags of reasoning.
    pub fn thinks(&self) -> bool {
        self.thinks
    }

    /// The tags that this model writes in a reply, whether or not the tokenizer calls them special.
    pub fn reply_tags(&self) -> Vec<&'static str> {
        let (calls, think) = (self.style(), self.think_style);
        let own = [calls.opener(), calls.closer(), think.opening_tag, think.closer];
        [&REPLY_TAGS[..], &own, calls.inner_tags()].concat()
    }

    /// The nearest `reasoning_effort` that the template takes, and the greater of two that are as near.
    /// A word that is not on the usual scale may be the template's own, so it stays.
    pub fn effort<'a>(&self, asked: &'a str) -> &'a str {
        let word = if matches!(asked, "off" | "disabled") { EFFORTS[0] } else { asked };
        let Some(wanted) = EFFORTS.iter().position(|&effort| effort == word) else { return asked };
        let taken = (0..EFFORTS.len()).rev().filter(|&index| self.efforts[index]);
        // To think a little is nearer to any amount of thinking than not to think.
        let nearest = taken.min_by_key(|&index| (index == 0 && wanted > 1, index.abs_diff(wanted)));
        nearest.map_or(asked, |index| EFFORTS[index])
    }

    /// The template's arguments, with no generation prompt. Messages may have been merged or split, and their text
    /// is marked, so what the template makes of them must go to [`Self::encode`].
    pub fn chat(&self, conversation: &Conversation) -> Result<Chat> {
        self.chat_owned(conversation.clone())
    }

    /// As [`Self::chat`], but it frees each part of the conversation as it goes.
    pub fn chat_owned(&self, conversation: Conversation) -> Result<Chat> {
        assert!(!conversation.has_images(), "images need their marks");
        let Conversation { mut messages, tools, thinking, kwargs } = conversation;
        let mut tools: Vec<Value> = tools.into_iter().map(Tool::into_json).collect();
        match self.style {
            None => messages = fitting::tools_as_text(messages, &mem::take(&mut tools))?,
            Some(CallStyle::GraniteList) => fitting::calls_as_lists(&mut messages)?,
            Some(CallStyle::Harmony) => {
                messages = self.abilities.fit_calls(messages);
                fitting::for_harmony(&mut messages, &mut tools);
            }
            Some(_) => messages = self.abilities.fit_calls(messages),
        }
        let messages = to_json(self.abilities.fit_roles(messages, !tools.is_empty())).map(|message| {
            let escaper = if message["role"] == "assistant" { &self.assistant_escaper } else { &self.escaper };
            escaper.value(&message)
        });
        Ok(Chat {
            messages: messages.collect(),
            tools: tools.into_iter().map(|tool| self.abilities.fit_tool(self.escaper.value(&tool))).collect(),
            add_generation_prompt: false,
            thinking,
            kwargs: kwargs.into_iter().map(|(name, value)| (name, self.escaper.value(&value))).collect(),
        })
    }

    /// As [`Self::chat_owned`], for a conversation whose images have been [checked](Conversation::check_images). They
    /// come back in the order of their placeholders.
    pub fn chat_with_images(&self, mut conversation: Conversation, marks: Marks) -> Result<(Chat, Vec<Image>)> {
        let fenced = Fenced::take(&mut conversation.messages);
        let mut chat = self.chat_owned(conversation)?;
        let trial = Trial::new(&self.template);
        let from_user = trial.takes_parts(vec![user("")], marks);
        let from_tool = trial.takes_parts(vec![user("a"), calling("", &["offered"]), result("")], marks);
        let takes_parts = |role: &Value| if role == "tool" { from_tool } else { from_user };
        let images = chat.messages.iter_mut().flat_map(|message| fenced.place(message, marks, takes_parts)).collect();
        Ok((chat, images))
    }

    /// The assistant's `text`, marked so that it can be appended to a rendering.
    pub fn assistant_text(&self, text: &str) -> String {
        self.assistant_escaper.text(text)
    }

    /// The tokens of a rendering of [`Self::chat`], each with its bytes in `rendered`. An added BOS has none.
    pub fn encode(&self, rendered: &str) -> Result<Vec<(TokenId, Range<usize>)>> {
        self.tokenizer.encode_escaped(rendered)
    }

    /// As [`Self::encode`], without the offsets, which take five times the memory.
    pub fn tokens(&self, rendered: &str) -> Result<Vec<TokenId>> {
        let mut tokens = Vec::new();
        self.tokenizer.visit_escaped(rendered, &mut |token, _| tokens.push(token))?;
        Ok(tokens)
    }
}

/// Renders small conversations, to see what a template makes of them.
struct Trial<'a> {
    template: &'a ChatTemplate,
    tools: [Tool; 1],
}

impl<'a> Trial<'a> {
    fn new(template: &'a ChatTemplate) -> Self {
        let schema = json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}});
        Self { template, tools: [Tool::new("offered", Some("a"), Some(schema), false)] }
    }

    /// Empty if the template refuses.
    fn render(&self, messages: &[Message], tools: &[Tool]) -> String {
        let messages = to_json(messages.into()).collect();
        let tools = tools.iter().cloned().map(Tool::into_json).collect();
        self.template.render(&Chat { messages, tools, ..Chat::default() }).unwrap_or_default()
    }

    fn style(&self) -> Option<CallStyle> {
        let text = self.render(&[user("a"), calling("", &[PROBE]), result("returned")], &self.tools);
        if !(text.contains("offered") && text.contains("returned")) {
            return None;
        }
        let styles = [
            (CallStyle::Xml, format!("<function={PROBE}>")),
            (CallStyle::Tagged, format!(r#"{{"name":"{PROBE}","arguments":"#)),
            (CallStyle::Bare, format!(r#"{{"name":"{PROBE}","parameters":"#)),
            (CallStyle::Gemma, format!("call:{PROBE}{{")),
            (CallStyle::Mistral, format!("{PROBE}[")),
            (CallStyle::Harmony, format!("to=functions.{PROBE}<|")),
            (CallStyle::MistralList, format!(r#"[{{"name":"{PROBE}""#)),
        ];
        let dense: String = text.split_whitespace().collect();
        let shown = styles.iter().find(|(style, call)| dense.contains(&format!("{}{call}", style.opener())));
        let granite = !text.contains(PROBE) && self.template.mentions(CallStyle::GraniteList.opener());
        shown.map(|&(style, _)| style).or(granite.then_some(CallStyle::GraniteList))
    }

    fn abilities(&self) -> Abilities {
        let shows = |messages: &[Message], tools: &[Tool]| self.render(messages, tools).contains(PROBE);
        let tools = &self.tools;
        let system = || Message::new(Role::System, PROBE);
        let call = || calling("", &["offered"]);
        let mut long_id = calling("", &[PROBE]);
        long_id.calls[0].id = "call_with_a_long_id".into();
        let shows_parameter = |name: &str| {
            let schema = json!({"type": "object", "properties": {name: {"type": "string", "description": PROBE}}});
            shows(&[user("a")], &[Tool::new("offered", Some("a"), Some(schema), false)])
        };
        Abilities {
            first_system: shows(&[system(), user("a")], &[]),
            later_system: shows(&[user("a"), Message::new(Role::Assistant, "a"), system(), user("a")], &[]),
            system_with_last_result: shows(&[system(), user("a"), call(), result("a")], tools),
            without_user: [&[][..], tools].map(|tools| shows(&[system()], tools)),
            repeated_roles: shows(&[user("a"), user(PROBE)], &[]),
            many_calls: shows(&[user("a"), calling("", &["offered", PROBE])], tools),
            text_with_calls: shows(&[user("a"), calling(PROBE, &["offered"])], tools),
            any_ids: shows(&[user("a"), long_id], tools),
            result_without_call: shows(&[user("a"), result(PROBE)], tools),
            user_after_result: shows(&[user("a"), call(), result("a"), user(PROBE)], tools),
            empty_replies: shows(&[user("a"), Message::new(Role::Assistant, ""), user(PROBE)], &[]),
            keywords_as_parameters: !shows_parameter("a") || fitting::KEYWORDS.into_iter().all(shows_parameter),
        }
    }

    /// Whether the last of `messages` may be a list of texts and images.
    fn takes_parts(&self, messages: Vec<Message>, marks: Marks) -> bool {
        let mut messages: Vec<_> = to_json(messages).collect();
        messages.last_mut().expect("a trial has a message")["content"] = json!([text_part(PROBE), image_part()]);
        let text = self.template.render(&Chat { messages, ..Chat::default() }).unwrap_or_default();
        text.contains(PROBE) && text.matches(marks.placeholder).count() == 1
    }

    fn takes_effort(&self, effort: &str) -> bool {
        const KEY: &str = "reasoning_effort";
        let chat = Chat {
            messages: to_json(vec![user("a")]).collect(),
            add_generation_prompt: true,
            thinking: Some(true),
            kwargs: [(KEY.into(), effort.into())].into_iter().collect(),
            ..Chat::default()
        };
        !self.template.mentions(KEY) || self.template.render(&chat).is_ok()
    }
}

fn user(text: &str) -> Message {
    Message::new(Role::User, text)
}

fn calling(text: &str, names: &[&str]) -> Message {
    let call = |name: &&str| ToolCall { id: PROBE_ID.into(), name: (*name).into(), arguments: json!({"a": "b"}) };
    Message { calls: names.iter().map(call).collect(), ..Message::new(Role::Assistant, text) }
}

fn result(text: &str) -> Message {
    Message { call_id: PROBE_ID.into(), ..Message::new(Role::Tool, text) }
}

/// Messages as templates read them. A result is given the name of its call.
fn to_json(messages: Vec<Message>) -> impl Iterator<Item = Value> {
    // Of the latest calls, by id.
    let mut names: HashMap<String, String> = HashMap::new();
    messages.into_iter().map(move |message| {
        let mut fields = super::message(message.role.name(), &message.text);
        if !message.reasoning.is_empty() {
            fields["reasoning_content"] = message.reasoning.into();
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| {
                let mut entry = json!({"id": call.id, "type": "function", "function": {"name": call.name}});
                entry["function"]["arguments"] = call.object();
                entry
            });
            fields["tool_calls"] = calls.collect();
        }
        if message.role == Role::Tool {
            fields["tool_call_id"] = message.call_id.as_str().into();
            if let Some(name) = names.get(&message.call_id) {
                fields["name"] = name.as_str().into();
            }
        } else {
            names = message.calls.into_iter().rev().map(|call| (call.id, call.name)).collect();
        }
        fields
    })
}
