//! A reply as it grows. A stream writes its changes, and any other response its last state, so the two agree.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use soliton_engine::Generated;
use soliton_graph::TokenId;

use crate::chat;
use crate::job::{Event, Reason, Task, Visit};
use crate::service::Service;

pub struct Reply {
    pub service: Arc<Service>,
    /// Without an API's prefix.
    pub id: String,
    pub created: u64,
    pub visit: Arc<Visit>,
    pub first_event: Option<Instant>,
    pub choices: Vec<Choice>,
}

#[derive(Default)]
pub struct Choice {
    pub prompt: Arc<[TokenId]>,
    /// Whether an earlier choice has the same prompt.
    repeat: bool,
    pub scores: Vec<Generated>,
    pub tokens: Vec<Generated>,
    /// How many of the tokens belong to a block, or lie between two. The others have made no text yet.
    placed: usize,
    pub blocks: Vec<Block>,
    pub reason: Option<Reason>,
    cached: usize,
    reasoning_tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// Of the function with this name.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    /// For a call, its arguments as JSON.
    pub text: String,
    pub tokens: Range<usize>,
}

/// What one event did to a choice.
pub struct Step {
    pub choice: usize,
    /// Each with the index of its block.
    pub changes: Vec<(usize, Change)>,
    /// Those that it gained.
    pub tokens: Range<usize>,
}

pub enum Change {
    Open,
    /// Text, and the tokens that made it.
    Append(String, Range<usize>),
    Close,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// A part of `prompt`.
    pub cached: usize,
    pub generated: usize,
    /// A part of `generated`.
    pub reasoning: usize,
}

/// In Unix seconds.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn new_id() -> String {
    format!("{:016x}{:08x}", random(), random() as u32)
}

impl Reply {
    pub fn new(service: Arc<Service>, tasks: &[Task], visit: Arc<Visit>) -> Self {
        let choices = tasks.iter().enumerate().map(|(index, task)| Choice {
            prompt: task.prompt.clone(),
            repeat: index > 0 && Arc::ptr_eq(&task.prompt, &tasks[index - 1].prompt),
            ..Choice::default()
        });
        Self { service, id: new_id(), created: now(), visit, first_event: None, choices: choices.collect() }
    }

    pub fn model(&self) -> &str {
        &self.service.offer.name
    }

    /// Of the weights that answer. A stream begins before that is known.
    pub fn fingerprint(&self) -> Option<&str> {
        Some(&self.first_event.and(self.visit.start.get())?.fingerprint)
    }

    pub fn is_complete(&self) -> bool {
        self.choices.iter().all(|choice| choice.reason.is_some())
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for choice in &self.choices {
            if !choice.repeat {
                usage.prompt += choice.prompt.len();
                usage.cached += choice.cached;
            }
            usage.generated += choice.tokens.len();
            usage.reasoning += choice.reasoning_tokens;
        }
        usage
    }

    pub fn apply(&mut self, index: usize, event: Event) -> Step {
        self.first_event.get_or_insert_with(Instant::now);
        let choice = &mut self.choices[index];
        let (before, changes) = (choice.tokens.len(), choice.apply(event));
        Step { choice: index, changes, tokens: before..choice.tokens.len() }
    }
}

impl Step {
    /// What it appended, to any block.
    pub fn text(&self) -> String {
        let appended = self.changes.iter().filter_map(|(_, change)| match change {
            Change::Append(text, _) => Some(&**text),
            _ => None,
        });
        appended.collect()
    }
}

impl Block {
    fn is_broken_call(&self) -> bool {
        matches!(self.kind, Kind::Call(_)) && !(self.text.trim_start().starts_with('{') && chat::is_json(&self.text))
    }
}

impl Choice {
    /// All of its reasoning, or all of its answer.
    pub fn text(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    /// Whether it ended of its own accord, with calls for the client to make.
    pub fn awaits_tools(&self) -> bool {
        self.reason == Some(Reason::EndToken) && self.blocks.iter().any(|block| matches!(block.kind, Kind::Call(_)))
    }

    /// Whether that block was cut short.
    pub fn is_cut(&self, block: usize) -> bool {
        self.blocks[block].is_broken_call() || (self.reason == Some(Reason::Length) && block + 1 == self.blocks.len())
    }

    fn apply(&mut self, event: Event) -> Vec<(usize, Change)> {
        let mut changes = Vec::new();
        match event {
            Event::Scores(scores) => self.scores = scores,
            Event::Token { token, pieces, cached, between_parts } => {
                self.tokens.push(token);
                self.cached = cached;
                self.extend(pieces, &mut changes);
                if between_parts {
                    self.placed = self.tokens.len();
                }
            }
            Event::End { reason, pieces, reasoning_tokens } => {
                self.extend(pieces, &mut changes);
                self.close(&mut changes);
                let broken = reason == Reason::EndToken && self.blocks.iter().any(Block::is_broken_call);
                let reason = if broken { Reason::BrokenCall } else { reason };
                (self.reason, self.reasoning_tokens) = (Some(reason), reasoning_tokens);
            }
        }
        changes
    }

    fn extend(&mut self, pieces: Vec<chat::Event>, changes: &mut Vec<(usize, Change)>) {
        for piece in pieces {
            let (kind, text) = match piece {
                chat::Event::Reasoning(text) => (Some(Kind::Reasoning), text),
                chat::Event::Text(text) => (Some(Kind::Text), text),
                chat::Event::Arguments(text) => (None, text),
                chat::Event::Call(name) => {
                    self.open(Kind::Call(name), changes);
                    continue;
                }
                chat::Event::Stop(_) => continue,
            };
            if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|block| block.kind != *kind)) {
                self.open(kind, changes);
            }
            let block = self.blocks.last_mut().expect("arguments follow a call");
            let tokens = self.placed..self.tokens.len();
            block.text += &text;
            (block.tokens.end, self.placed) = (tokens.end, tokens.end);
            changes.push((self.blocks.len() - 1, Change::Append(text, tokens)));
        }
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<(usize, Change)>) {
        self.close(changes);
        changes.push((self.blocks.len(), Change::Open));
        self.blocks.push(Block { kind, id: new_id(), text: String::new(), tokens: self.placed..self.placed });
    }

    fn close(&self, changes: &mut Vec<(usize, Change)>) {
        changes.extend(self.blocks.len().checked_sub(1).map(|last| (last, Change::Close)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_with_whole_objects_await_tools() {
        for (arguments, awaits) in [(r#"{"a": 1}"#, true), (r#"{"a": "cut"#, false), ("[1]", false), ("", false)] {
            let call = |arguments: &str| [chat::Event::Call("f".into()), chat::Event::Arguments(arguments.into())];
            let (mut choice, pieces) = (Choice::default(), [call(arguments), call("{}")].concat());
            choice.apply(Event::End { reason: Reason::EndToken, pieces, reasoning_tokens: 0 });
            assert_eq!((choice.awaits_tools(), choice.is_cut(0), choice.is_cut(1)), (awaits, !awaits, false));
        }
    }

    #[test]
    fn the_tokens_of_an_answer_start_after_those_that_close_the_reasoning() {
        let mut choice = Choice::default();
        for (piece, between_parts) in [
            (Some(chat::Event::Reasoning("Hm".into())), false),
            (None, true),
            (None, true),
            (None, false),
            (Some(chat::Event::Text("é".into())), false),
        ] {
            let token = Generated { token: TokenId(0), logprob: 0.0, top: Vec::new() };
            choice.apply(Event::Token { token, pieces: Vec::from_iter(piece), cached: 0, between_parts });
        }
        assert_eq!(Vec::from_iter(choice.blocks.into_iter().map(|block| block.tokens)), [0..1, 3..5]);
    }
}
