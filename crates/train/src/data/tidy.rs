//! Brings the lists in a record to one spelling, however its file stored them.

use serde_json::{Map, Value, json};

use super::error::excerpt;
use super::fields::{Field, flag, is_blank, unquote};
use super::roles::{Role, key, usual};

/// `unused` gets the names of the fields of messages that nothing is learnt from.
pub fn field(field: &mut Field, unused: &mut Vec<String>) -> Result<(), String> {
    match field.role {
        Role::Prompt | Role::Completion | Role::Chosen | Role::Rejected if !holds_messages(&field.value) => {}
        Role::Messages | Role::History | Role::Prompt | Role::Completion | Role::Chosen | Role::Rejected => {
            list(&mut field.value);
            let Some(items) = field.value.as_array_mut() else { return Err(field.wrong("a list, written as JSON")) };
            for (index, item) in items.iter_mut().enumerate() {
                let Value::Object(fields) = item else { continue };
                let locate = |problem| format!("message {} of \"{}\": {problem}", index + 1, excerpt(&field.name));
                for name in message(fields).map_err(locate)? {
                    let name = format!("{}.{name}", field.name);
                    if unused.last() != Some(&name) {
                        unused.push(name);
                    }
                }
            }
        }
        Role::Tools => list(&mut field.value),
        Role::TemplateArguments | Role::IdLabels | Role::AttentionMask | Role::LossMask => unquote(&mut field.value),
        // Such as the passages that a search found.
        Role::Input => {
            let texts =
                field.value.as_array().and_then(|items| items.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
            if let Some(texts) = texts {
                field.value = texts.join("\n\n").into();
            }
        }
        _ => {}
    }
    Ok(())
}

/// Whether a prompt or a completion is not a text. A table's cell holds a list as JSON or, from pandas, as Python.
pub fn holds_messages(value: &Value) -> bool {
    match value {
        Value::Array(_) => true,
        Value::Object(fields) => fields.contains_key("role") || fields.contains_key("from"),
        Value::String(text) => {
            let start: String = text.chars().filter(|character| !character.is_whitespace()).take(16).collect();
            let first = start.strip_prefix("[{").unwrap_or_default().split(['"', '\'']).nth(1);
            let has = |name: &str| text.contains(&format!("\"{name}\":")) || text.contains(&format!("'{name}':"));
            matches!(first, Some("role" | "content")) && has("role") && has("content")
        }
        _ => false,
    }
}

/// The list or its items may be strings of JSON, and it may be a lone object, or an object of equally long lists.
fn list(value: &mut Value) {
    unquote(value);
    if let Value::Object(fields) = value {
        *value = transpose(fields).map_or_else(|| json!([fields]), Value::Array);
    }
    value.as_array_mut().into_iter().flatten().for_each(unquote);
}

/// Takes the rows out of an object whose fields are equally long lists.
pub fn transpose(columns: &mut Map<String, Value>) -> Option<Vec<Value>> {
    let length = |column: &Value| column.as_array().map(Vec::len);
    let rows = length(columns.values().next()?)?;
    if columns.values().any(|column| length(column) != Some(rows)) {
        return None;
    }
    let row = |index: usize| columns.iter_mut().map(|(name, column)| (name.clone(), column[index].take())).collect();
    Some((0..rows).map(row).collect())
}

/// Gives a message's fields the names that OpenAI does. Returns those that nothing is learnt from.
fn message(fields: &mut Map<String, Value>) -> Result<Vec<String>, String> {
    let (mut tidy, mut unused) = (Map::new(), Vec::new());
    for (name, mut value) in std::mem::take(fields).into_iter().filter(|(_, value)| !value.is_null()) {
        let key = key(&name);
        let shown = excerpt(&name);
        // On a record, "loss" is more often a measurement.
        let role = if key == "loss" { Some(Role::Keep) } else { usual(&key).map(|(role, _)| role) };
        let known = match (key.as_str(), role) {
            _ if is_blank(&value) && !matches!(key.as_str(), "content" | "value") => continue,
            ("role" | "from" | "speaker", _) => "role",
            ("content" | "value" | "text" | "refusal", _) => "content",
            ("toolcallid", _) => "tool_call_id",
            ("toolcalls" | "functioncall", _) => {
                list(&mut value);
                "tool_calls"
            }
            (_, Some(Role::Reasoning)) if value.is_string() => "reasoning_content",
            (_, Some(role @ (Role::Label | Role::Keep | Role::LossMask | Role::Skip | Role::Rejected))) => {
                let on =
                    flag(&value).ok_or_else(|| format!("\"{shown}\" is {}, but must be 0 or 1", excerpt(&value)))?;
                if on == matches!(role, Role::Skip | Role::Rejected) {
                    tidy.insert("weight".into(), 0.into());
                }
                continue;
            }
            // Some tools mean "learn it" by this, and others the opposite.
            ("mask", _) => return Err(format!("has \"{shown}\", which is ambiguous; give \"weight\": 0 or 1")),
            (_, Some(Role::Input | Role::System | Role::Reasoning | Role::Tools | Role::Media | Role::Unplaced)) => {
                return Err(format!(
                    "has \"{shown}\", which would be lost; move it to \"content\" or the record, or remove it"
                ));
            }
            _ => {
                unused.push((name, value));
                continue;
            }
        };
        match tidy.get(known).filter(|earlier| !is_blank(earlier)) {
            None => drop(tidy.insert(known.into(), value)),
            Some(earlier) if *earlier == value || is_blank(&value) => {}
            Some(_) => return Err(format!("has \"{shown}\" beside another field for its \"{known}\"; remove one")),
        }
    }
    if !tidy.contains_key("role") {
        // For the error to quote.
        tidy.extend(unused.drain(..));
    } else if !tidy.contains_key("content") && unused.is_empty() {
        tidy.insert("content".into(), "".into());
    }
    // A result is matched with its call, which has the name.
    let is_result = matches!(tidy.get("role").and_then(Value::as_str), Some("tool" | "function"));
    *fields = tidy;
    Ok(unused.into_iter().map(|(name, _)| name).filter(|name| !(is_result && name == "name")).collect())
}
