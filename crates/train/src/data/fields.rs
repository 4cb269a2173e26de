//! A record's fields, sorted by role. Whatever is not taken from them is accounted for afterwards.

use serde_json::{Map, Value};

use super::Objective;
use super::error::excerpt;
use super::roles::{Meaning, Role, Schema, has, unknown};

#[derive(Clone)]
pub struct Field {
    pub role: Role,
    /// As the file spells it.
    pub name: String,
    pub value: Value,
}

/// Within a role, in the order of their use.
#[derive(Clone)]
pub struct Fields(pub Vec<Field>);

/// What was found on the way.
#[derive(Default)]
pub struct Findings {
    /// The names of fields that nothing is learnt from.
    pub unused: Vec<String>,
    /// Which of `--columns` the record has.
    pub columns: Vec<usize>,
    /// Why the record, or a part of it, is left out.
    pub omitted: Vec<Omission>,
    /// The roles of its blank fields.
    pub blank: Vec<Role>,
    /// Set if the record shows that the data is for another objective than the one that it is being read for.
    pub objective: Option<Objective>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    NoAnswer,
    NoPrompt,
    Rejected,
    Reasoning,
    SameAnswers,
}

impl Fields {
    /// A field that is null or blank is absent, unless its role [may be blank](Role::may_be_blank).
    pub fn new(record: Map<String, Value>, schema: Schema<'_>, findings: &mut Findings) -> Result<Self, String> {
        let names = || record.keys().map(String::as_str);
        if schema.fit(names()) == 0 {
            return Err(unknown(names()));
        }
        let (mut ranked, mut unanswered) = (Vec::new(), false);
        let meanings = schema.meanings(names());
        // With no other answer, a "chosen" of true is the answer.
        let is_pair = !has(&meanings, &[Role::Messages, Role::Completion, Role::Text, Role::Ids]);
        for (meaning, (name, value)) in meanings.into_iter().zip(record) {
            findings.columns.extend(meaning.and_then(|meaning| meaning.column));
            match meaning {
                Some(Meaning { role: Role::Completion, .. }) if is_blank(&value) => unanswered = true,
                _ if is_blank(&value) && meaning.is_none_or(|meaning| !meaning.role.may_be_blank()) => {
                    findings.blank.extend(meaning.map(|meaning| meaning.role));
                }
                None | Some(Meaning { role: Role::Ignore, .. }) => findings.unused.push(name),
                Some(Meaning { role, rank, .. }) => {
                    ranked.push((rank, Field { role: refine(role, &value, is_pair), name, value }))
                }
            }
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        let mut fields = Self(ranked.into_iter().map(|(_, field)| field).collect());
        // A question with an empty answer does not become a text, as a row with neither does in a table of mixed shapes.
        if unanswered && fields.has(Role::Prompt) && !fields.has(Role::Completion) && !fields.has(Role::Messages) {
            fields.take_all(Role::Text);
        }
        Ok(fields)
    }

    pub fn get(&self, role: Role) -> Option<&Field> {
        self.0.iter().find(|field| field.role == role)
    }

    pub fn has(&self, role: Role) -> bool {
        self.get(role).is_some()
    }

    pub fn take(&mut self, role: Role) -> Option<Field> {
        self.take_if(role, |_| true)
    }

    pub fn take_if(&mut self, role: Role, wanted: impl Fn(&Value) -> bool) -> Option<Field> {
        let index = self.0.iter().position(|field| field.role == role && wanted(&field.value))?;
        Some(self.0.remove(index))
    }

    pub fn take_all(&mut self, role: Role) -> Vec<Field> {
        self.0.extract_if(.., |field| field.role == role).collect()
    }
}

/// Some names stand for a text in one data set, and for a flag in another.
fn refine(role: Role, value: &Value, is_pair: bool) -> Role {
    match role {
        Role::Chosen | Role::Rejected if is_pair => role,
        // A preference pair's answers may be "yes" and "no", or 0 and 1.
        Role::Chosen if is_boolean(value) => Role::Keep,
        Role::Rejected if is_boolean(value) => Role::Skip,
        Role::Reasoning if flag(value).is_some() => Role::Thinking,
        _ => role,
    }
}

impl Field {
    pub fn text(self) -> Result<String, String> {
        match self.value {
            Value::String(text) => Ok(text),
            Value::Number(_) if has_lost_digits(&self.value) => Err(too_long(&self.name)),
            // Tables give an answer such as 42 as a number.
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            _ => Err(format!("{}; put its text in a field of its own", self.wrong("a string"))),
        }
    }

    /// Tables often hold a list as a string of JSON.
    pub fn list(self) -> Result<Vec<Value>, String> {
        match self.value {
            Value::Array(items) => Ok(items),
            Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
            Value::String(ref text) => serde_json::from_str(text).map_err(|_| self.wrong("a list, written as JSON")),
            _ => Err(self.wrong("a list")),
        }
    }

    pub fn wrong(&self, wanted: &str) -> String {
        format!("\"{}\" is {}, but must be {wanted}", excerpt(&self.name), excerpt(&self.value))
    }
}

pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Whether a number in it was too large for an integer, and has been rounded.
pub fn has_lost_digits(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|float| float.abs() >= 2f64.powi(63)),
        Value::Array(items) => items.iter().any(has_lost_digits),
        Value::Object(fields) => fields.values().any(has_lost_digits),
        Value::Null | Value::Bool(_) | Value::String(_) => false,
    }
}

pub fn too_long(name: &str) -> String {
    format!("\"{}\" has a number with too many digits to be learnt as it is written; put it in quotes", excerpt(name))
}

pub fn is_boolean(value: &Value) -> bool {
    value.is_boolean() || value.as_str().is_some_and(|text| text.trim().to_lowercase().parse::<bool>().is_ok())
}

/// Yes or no, as JSON, pandas and spreadsheets write them.
pub fn flag(value: &Value) -> Option<bool> {
    let word = match value {
        Value::String(text) if text.len() < 16 => text.trim().to_lowercase(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        _ => return None,
    };
    match word.as_str() {
        "true" | "yes" | "on" | "1" | "1.0" => Some(true),
        "false" | "no" | "off" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

/// Replaces a string that holds a JSON list or object with that.
pub fn unquote(value: &mut Value) {
    let json = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    if let Some(parsed) = json.and_then(|text| serde_json::from_str(text).ok()) {
        *value = parsed;
    }
}
