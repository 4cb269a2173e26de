//! Records that say which answers are better: a pair for DPO, or a label for KTO.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use soliton_models::{Message, Role as Speaker};

use super::error::excerpt;
use super::fields::{Field, Fields, Findings, Omission};
use super::roles::Role;
use super::tidy;

pub const UNLABELLED: &str = "is not an answer with a \"label\", and KTO's data has nothing else; label it, or to learn \
                              all but the undesirable answers without KTO, give --columns keep=label";

/// What is minimised. All of a run's data has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// The cross-entropy of the supervised tokens.
    #[default]
    Sft,
    Dpo,
    Kto,
}

impl Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// Refuses a pair unless the data is being read for DPO, and anything else if it is.
pub fn check_objective(fields: &Fields, objective: Objective, findings: &mut Findings) -> Result<(), String> {
    let names = |role| fields.has(role) || findings.blank.contains(&role);
    let found = fields.get(Role::Chosen).or(fields.get(Role::Rejected));
    let has_other = [Role::Messages, Role::Completion, Role::Text, Role::Ids].into_iter().any(|role| fields.has(role));
    let found = match (found, objective) {
        (None, Objective::Dpo) if has_other => {
            let remedy = "train on the two kinds in two runs, the second with --adapter";
            return Err(format!("has no \"chosen\" and \"rejected\", and DPO's data has nothing else; {remedy}"));
        }
        (None, _) | (_, Objective::Dpo) => return Ok(()),
        (Some(found), _) => found,
    };
    let name = excerpt(&found.name);
    // The chosen answer may come with the conversation that leads to it.
    let has_question = tidy::holds_messages(&found.value) && found.value.to_string().contains("user");
    let role =
        if has_question || !fields.has(Role::Prompt) && !fields.has(Role::Input) { "messages" } else { "completion" };
    let alone = match found.role {
        Role::Chosen => format!("to learn only the chosen answers, give --columns {role}={name}"),
        _ => format!("to learn only the other answer, give --columns ignore={name}"),
    };
    if !names(Role::Chosen) || !names(Role::Rejected) {
        return Err(format!(
            "has \"{name}\", which is half of a pair; name both with --columns chosen=NAME,rejected=NAME, or {alone}"
        ));
    }
    findings.objective = (objective == Objective::Sft).then_some(Objective::Dpo);
    Err(format!("is a pair for DPO, and the rest of the data is for {objective}; give data of one kind, or {alone}"))
}

/// A record's two answers.
pub struct Pair {
    /// The record with the chosen answer as its completion, and with the rejected one.
    pub sides: [Fields; 2],
    /// Whether the prompt is the start of two texts, which no template may touch.
    pub is_raw: bool,
}

impl Pair {
    /// `fields` are tidy.
    pub fn new(mut fields: Fields, findings: &mut Findings) -> Result<Result<Self, Omission>, String> {
        let (Some(mut chosen), Some(mut rejected)) = (fields.take(Role::Chosen), fields.take(Role::Rejected)) else {
            return Ok(Err(Omission::NoAnswer));
        };
        if chosen.value == rejected.value {
            return Ok(Err(Omission::SameAnswers));
        }
        let copy = fields.take_if(Role::Messages, |messages| *messages == chosen.value || *messages == rejected.value);
        findings.unused.extend(copy.map(|copy| copy.name));
        if let Some(messages) = fields.0.iter_mut().find(|field| field.role == Role::Messages) {
            messages.role = Role::Prompt;
        }
        let has_prompt = fields.has(Role::Prompt) || fields.has(Role::Input);
        let is_whole = |messages: &[Value]| messages.iter().any(asks) && !answers(&messages[0]);
        let shared = match (&mut chosen.value, &mut rejected.value) {
            (Value::Array(one), Value::Array(other)) if is_whole(one) || is_whole(other) => {
                let shared = shared_messages(one, other);
                if !shared.iter().any(asks) {
                    let [one, other] = [&chosen.name, &rejected.name].map(excerpt);
                    return Err(format!(
                        "\"{one}\" and \"{other}\" do not start with the same prompt; give both the same"
                    ));
                }
                Some(Value::Array(shared))
            }
            _ if has_prompt => None,
            (Value::String(one), Value::String(other)) if !findings.blank.contains(&Role::Prompt) => {
                Some(shared_text(one, other).into())
            }
            _ => return Ok(Err(Omission::NoPrompt)),
        };
        let is_raw = shared.as_ref().is_some_and(Value::is_string);
        if let Some(value) = shared {
            if value == "" {
                return Ok(Err(Omission::NoPrompt));
            }
            let is_copy =
                |prompt: &Value| value.as_array().zip(prompt.as_array()).is_some_and(|(all, own)| all.starts_with(own));
            findings.unused.extend(fields.take_if(Role::Prompt, is_copy).map(|copy| copy.name));
            fields.0.insert(0, Field { role: Role::Prompt, name: chosen.name.clone(), value });
        }
        let sides = [chosen, rejected].map(|answer| {
            let mut side = fields.clone();
            side.0.insert(0, Field { role: Role::Completion, ..answer });
            side
        });
        Ok(Ok(Self { sides, is_raw }))
    }
}

fn speaker(message: &Value) -> String {
    message["role"].as_str().unwrap_or_default().trim().to_lowercase()
}

fn asks(message: &Value) -> bool {
    matches!(speaker(message).as_str(), "user" | "human")
}

fn answers(message: &Value) -> bool {
    !asks(message) && !matches!(speaker(message).as_str(), "system" | "developer")
}

/// Takes the messages that both start with. Each keeps its last.
fn shared_messages(one: &mut Vec<Value>, other: &mut Vec<Value>) -> Vec<Value> {
    let most = one.len().min(other.len()) - 1;
    let count = (0..most).take_while(|&index| one[index] == other[index]).count();
    other.drain(..count);
    one.drain(..count).collect()
}

/// Takes the text that both start with, up to a word's end if it has one, where a tokenizer would cut it too. What is left
/// in both adds the same to each reward.
fn shared_text(one: &mut String, other: &mut String) -> String {
    let bytes = one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count());
    let words = one[..bytes].trim_end_matches(|letter: char| !letter.is_whitespace()).trim_end().len();
    let end = if words > 0 { words } else { bytes };
    other.drain(..end);
    one.drain(..end).collect()
}

/// Makes context of the replies before the answer, which is the last `answer_turns` messages, or else all that follows
/// the user's last.
pub fn judge_only_the_answer(messages: &[Message], answer_turns: Option<usize>, context: &mut Vec<usize>) {
    let last_reply = messages.iter().rposition(|message| message.role == Speaker::Assistant).unwrap_or(0);
    let last_question =
        || messages[..last_reply].iter().rposition(|message| message.role == Speaker::User).unwrap_or(0);
    let start = answer_turns.map_or_else(last_question, |turns| messages.len() - turns);
    context.extend((0..start).filter(|&index| messages[index].role == Speaker::Assistant));
    context.sort_unstable();
    context.dedup();
}
