//! What goes wrong with data.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use super::Objective;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One line that says what was wrong, where, and what to do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    text: String,
    /// Set if the data can be read for this objective instead.
    pub(super) objective: Option<Objective>,
}

/// Where something lies in its file, from 1.
#[derive(Clone, Debug)]
pub enum Location {
    Line(u64),
    /// An array's records may all be on one line.
    Element {
        line: u64,
        record: u64,
    },
    Row(u64),
    /// A sheet's name, and a row of it.
    Sheet(String, u64),
    Token(u64),
}

impl Error {
    fn new(text: String) -> Self {
        Self { text: printable(&text), objective: None }
    }

    pub(super) fn file(path: &Path, problem: impl Display) -> Self {
        Self::new(format!("{}: {problem}", path.display()))
    }

    pub(super) fn at(path: &Path, place: &Location, problem: impl Display) -> Self {
        Self::new(format!("{} {place}: {problem}", path.display()))
    }

    pub(super) fn calling_for(self, objective: Option<Objective>) -> Self {
        Self { objective, ..self }
    }

    pub(super) fn unreadable(path: &Path, error: io::Error) -> Self {
        // An error that is not the system's is a decompressor's.
        let remedy = if error.raw_os_error().is_some() { "the path and its permissions" } else { "that it is whole" };
        Self::file(path, format!("cannot be read: {error}; check {remedy}"))
    }
}

impl From<soliton_models::Error> for Error {
    fn from(error: soliton_models::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Element { line, record } => write!(f, "line {line} (record {record})"),
            Self::Row(row) => write!(f, "row {row}"),
            Self::Sheet(name, row) => write!(f, "sheet \"{name}\" row {row}"),
            Self::Token(token) => write!(f, "token {token}"),
        }
    }
}

/// Messages quote the data, which may hold line breaks and terminal escapes.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The start of `value`, to quote in a message.
pub(super) fn excerpt(value: impl Display) -> String {
    let mut text = value.to_string();
    if let Some((end, _)) = text.char_indices().nth(60) {
        text.replace_range(end.., "...");
    }
    text
}

pub(super) fn beyond_vocabulary(id: impl Display, vocab: usize) -> String {
    format!("{id} is not one of the model's {vocab} token ids; tokenise the data with this model's tokenizer")
}
