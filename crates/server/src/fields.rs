//! Reading a request's JSON, with errors that name the field. A null is the same as an absent field.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::limits;

/// An object whose fields are taken out as they are read.
pub struct Fields {
    /// Such as `messages[2]`; empty for the body itself.
    path: String,
    map: Map<String, Value>,
    /// Of the body itself.
    values: Count,
}

/// Values, as [`limits::CHAT_VALUES`] counts them.
#[derive(Default)]
struct Count {
    found: usize,
    limit: usize,
}

/// What the APIs allow wherever there is content.
pub enum TextOrList {
    Text(String),
    List(Vec<Fields>),
}

impl Fields {
    pub fn parse(body: &[u8], most_values: usize) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut values = Count { found: 0, limit: most_values };
        if values.add(body) > limits::NESTING {
            return Err(ApiError::invalid(format_args!("the body nests deeper than the limit of {}", limits::NESTING)));
        }
        values.check()?;
        match serde_json::from_slice(&mend_surrogates(body)) {
            Ok(Value::Object(map)) => Ok(Self { path: String::new(), map, values }),
            Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
            Err(error) => Err(ApiError::invalid(format_args!("the body is not valid JSON: {error}"))),
        }
    }

    pub fn new(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { path, map, values: Count::default() }),
            _ => Err(ApiError::field(&path, "expected an object")),
        }
    }

    /// Counts the values of JSON that is within one of the body's strings, and is yet to be parsed.
    pub fn count_values(&mut self, json: &str) -> Result<()> {
        self.values.add(json.as_bytes());
        self.values.check()
    }

    /// Those that are not yet taken.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.map.keys().map(String::as_str)
    }

    pub fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }

    pub fn error(&self, key: &str, problem: impl Display) -> ApiError {
        ApiError::field(&brief(&self.path_of(key)), problem)
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.map.get(key).unwrap_or(&Value::Null)
    }

    /// The model that a body names, or nothing. Ollama's own client may call it `name`, and send an empty `model`.
    pub fn model(&self) -> &str {
        self.peek("model").as_str().filter(|name| !name.is_empty()).or(self.peek("name").as_str()).unwrap_or_default()
    }

    /// For a reader that hands the body on to another API's.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.map.insert(key.into(), value.into());
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.map.shift_remove(key).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let read = self.value(key).map(serde_json::from_value).transpose();
        read.map_err(|error| self.error(key, brief(&error.to_string())))
    }

    pub fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> ApiError {
        self.error(key, "this field is required")
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn number(&mut self, key: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let number = value.as_f64().map(|number| number as f32).filter(|number| range.contains(number));
        let wanted = || self.error(key, format_args!("expected a number from {} to {}", range.start(), range.end()));
        number.map(Some).ok_or_else(wanted)
    }

    /// `16.0` is a whole number too.
    pub fn whole(&mut self, key: &str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let whole = value.as_i64().or(value.as_f64().filter(|number| number.fract() == 0.0).map(|n| n as i64));
        whole.filter(|whole| range.contains(whole)).map(Some).ok_or_else(|| match range.into_inner() {
            (least, i64::MAX) => self.error(key, format_args!("expected a whole number, {least} or more")),
            (least, most) => self.error(key, format_args!("expected a whole number from {least} to {most}")),
        })
    }

    pub fn count(&mut self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let signed = |bound: &usize| i64::try_from(*bound).unwrap_or(i64::MAX);
        Ok(self.whole(key, signed(range.start())..=signed(range.end()))?.map(|count| count as usize))
    }

    /// An absent object is empty.
    pub fn object(&mut self, key: &str) -> Result<Self> {
        Self::new(self.path_of(key), self.value(key).unwrap_or_else(|| Map::new().into()))
    }

    /// An absent list is empty.
    pub fn list(&mut self, key: &str) -> Result<Vec<Self>> {
        let (path, items) = (self.path_of(key), self.value(key).unwrap_or(Value::Array(Vec::new())));
        let Value::Array(items) = items else { return Err(self.error(key, "expected a list of objects")) };
        items.into_iter().enumerate().map(|(index, item)| Self::new(format!("{path}[{index}]"), item)).collect()
    }

    pub fn text_or_list(&mut self, key: &str) -> Result<TextOrList> {
        match self.peek(key) {
            Value::String(_) => self.need(key).map(TextOrList::Text),
            Value::Null | Value::Array(_) => self.list(key).map(TextOrList::List),
            _ => Err(self.error(key, "expected a string or a list of objects")),
        }
    }

    /// Logs the fields that nobody took.
    pub fn finish(self) {
        for (key, _) in self.map.iter().filter(|(key, value)| !value.is_null() && *key != "model") {
            ignore("field", &self.path_of(key));
        }
    }
}

/// Logs that something is ignored, once in the life of the process.
pub fn ignore(kind: &str, name: &str) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let what = format!("{kind} {:?}", brief(name));
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if seen.len() < limits::IGNORED && seen.insert(what.clone()) {
        drop(seen);
        tracing::info!("ignoring the {what} in requests");
    }
}

/// Cuts the middle out of a text that may quote a client at any length.
pub fn brief(text: &str) -> String {
    const KEPT: usize = 60;
    if text.len() <= 3 * KEPT {
        return text.into();
    }
    format!("{}...{}", &text[..text.floor_char_boundary(KEPT)], &text[text.ceil_char_boundary(text.len() - KEPT)..])
}

/// Makes U+FFFD of each half of a surrogate pair that is escaped alone. JavaScript writes one when it cuts a text
/// inside an emoji, and it then stays in the conversation.
fn mend_surrogates(body: &[u8]) -> Cow<'_, [u8]> {
    const ESCAPE: usize = 6;
    let unit = |at: usize| {
        let digits = body.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (Cow::Borrowed(body), 0);
    while let Some(found) = body.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += found;
        match (unit(at), unit(at + ESCAPE)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => at += ESCAPE,
            (Some(0xD800..=0xDFFF), _) => mended.to_mut()[at..at + ESCAPE].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        at += 2;
    }
    mended
}

impl Count {
    /// Counts them before any memory is spent. Returns how deep `json` nests.
    fn add(&mut self, json: &[u8]) -> usize {
        let (mut depth, mut deepest, mut quoted) = (0_usize, 0, false);
        let mut bytes = json.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => quoted = !quoted,
                b'\\' => drop(bytes.next()),
                _ if quoted => {}
                b'[' | b'{' => {
                    depth += 1;
                    deepest = deepest.max(depth);
                    self.found += 4;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' | b':' => self.found += 1,
                _ => {}
            }
        }
        deepest
    }

    fn check(&self) -> Result<()> {
        if self.found > self.limit {
            let message = format!("the body has more values than the limit of {}; shorten it", self.limit);
            return Err(ApiError::invalid(message));
        }
        Ok(())
    }
}

/// Roughly, the bytes that `value` takes.
pub fn footprint(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(footprint).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(key, it)| size_of::<Value>() + key.len() + footprint(it)).sum()
            }
            _ => 0,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_surrogate_becomes_what_javascripts_to_well_formed_gives() {
        for (escaped, text) in [
            (r"cut \ud83d", "cut \u{fffd}"),
            (r"\uDF0A\ud83c\ud83c\udf0a\ud83c\n", "\u{fffd}\u{fffd}🌊\u{fffd}\n"),
            (r"\\ud83d\\\ud83d\u00e9", "\\ud83d\\\u{fffd}é"),
        ] {
            let mut fields = Fields::parse(format!(r#"{{"text": "{escaped}"}}"#).as_bytes(), 9).ok().unwrap();
            assert_eq!(fields.value("text").unwrap(), text);
        }
        assert!(
            [r#"{"text": "\"#, r#"{"text": "\ud8"}"#].iter().all(|body| Fields::parse(body.as_bytes(), 9).is_err())
        );
    }
}
