//! A model's name on the hub.

use std::fmt;

use super::quant::{is_gguf_name, is_safe};
use crate::{Error, Result};

/// `org/name`, with any `@REVISION` and `:QUANT`. It displays as `org/name`, which is known to be safe in a URL and in a
/// file name.
pub struct ModelId {
    repository: String,
    revision: Option<String>,
    quant: Option<String>,
}

impl ModelId {
    pub fn parse(text: &str) -> Result<Self> {
        let (rest, quant) = cut(text, ':');
        let (repository, revision) = cut(rest, '@');
        // The revision may also come last, but a file's own name may have an `@`.
        let (quant, revision) = match (quant, revision) {
            (Some(quant), None) if !is_gguf_name(quant) => {
                let (quant, revision) = cut(quant, '@');
                (Some(quant), revision)
            }
            given => given,
        };
        if !repository.split_once('/').is_some_and(|(org, name)| is_name(org) && is_name(name)) || quant == Some("") {
            return Err(Error::NotFound(format!(
                "{text:?} is neither a folder or file that exists, nor a hub id like org/name or org/name:Q4_K_M"
            )));
        }
        if !revision.is_none_or(is_revision) {
            return Err(Error::NotFound(format!(
                "{text:?} has no valid revision; put a branch, a tag or a commit after the @"
            )));
        }
        Ok(Self { repository: repository.into(), revision: revision.map(String::from), quant: quant.map(String::from) })
    }

    /// A branch, a tag or a commit. It is safe to join to a folder.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// Which of the repository's GGUF models is meant.
    pub fn quant(&self) -> Option<&str> {
        self.quant.as_deref()
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)
    }
}

/// The hub's rule for either half of an id. Commits and etags, which name files too, must also meet it.
pub fn is_name(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !text.starts_with(['.', '-'])
        && !text.ends_with(['.', '-'])
        && !text.contains("--")
        && !text.contains("..")
}

/// Whether a revision is a whole commit, which never moves.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_revision(text: &str) -> bool {
    is_safe(text) && !text.contains(|c: char| c.is_control() || c.is_whitespace())
}

fn cut(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}
