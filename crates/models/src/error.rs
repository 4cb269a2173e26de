//! What goes wrong with a checkpoint.

use std::fmt::{self, Display};
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

/// Displays as one line that says what was wrong, where, and what to do.
#[derive(Clone, Debug)]
pub enum Error {
    /// The system refused to read or write a file.
    Io(String),
    /// A file is damaged, or contradicts another.
    File(String),
    /// The checkpoint is sound, but Soliton would not compute it correctly.
    Unsupported(String),
    /// A model, or a part of one, does not exist.
    NotFound(String),
    /// The hub could not be reached, or refused.
    Hub(String),
    /// A chat template does not parse, or rejects the conversation.
    Template(String),
    /// A text could not be turned into tokens.
    Text(String),
}

impl Error {
    pub(crate) fn io(path: &Path, error: std::io::Error) -> Self {
        Self::Io(format!("{}: {error}", path.display()))
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File(format!("{}: {problem}", path.display()))
    }

    pub(crate) fn unsupported(path: &Path, problem: impl Display) -> Self {
        Self::Unsupported(format!("{}: {problem}", path.display()))
    }

    pub(crate) fn not_found(path: &Path, problem: impl Display) -> Self {
        Self::NotFound(format!("{}: {problem}", path.display()))
    }

    /// Says `name` in place of a folder that the user never sees.
    #[cfg(feature = "hub")]
    pub(crate) fn naming(mut self, folder: &Path, name: &str) -> Self {
        if let Self::File(text) | Self::Unsupported(text) | Self::NotFound(text) = &mut self {
            *text = text.replace(&*folder.to_string_lossy(), name);
        }
        self
    }
}

impl From<soliton_graph::SourceError> for Error {
    fn from(error: soliton_graph::SourceError) -> Self {
        Self::File(error.0)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Io(text)
        | Self::File(text)
        | Self::Unsupported(text)
        | Self::NotFound(text)
        | Self::Hub(text)
        | Self::Template(text)
        | Self::Text(text)) = self;
        // Messages quote files, which may hold line breaks and terminal escapes.
        f.write_str(&text.replace(char::is_control, " "))
    }
}

impl std::error::Error for Error {}
