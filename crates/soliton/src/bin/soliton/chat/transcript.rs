//! A conversation, and its file: the `messages` of a chat request.

use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use soliton::Chat;
use tempfile::NamedTempFile;

use crate::flags::with;
use crate::input;

#[derive(Clone, Copy)]
pub enum Role {
    User,
    Assistant,
}

#[derive(Default)]
pub struct Transcript {
    pub system: Option<String>,
    pub turns: Vec<(Role, String)>,
}

impl Transcript {
    pub fn chat(&self, opening: Chat) -> Chat {
        self.turns.iter().fold(with(opening, self.system.as_ref(), Chat::system), |chat, (role, text)| match role {
            Role::User => chat.user(text),
            Role::Assistant => chat.assistant(text),
        })
    }

    /// Only its owner can read the file, and a failure leaves an older one whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        let system = self.system.iter().map(|text| ("system", text));
        let turns = self.turns.iter().map(|(role, text)| match role {
            Role::User => ("user", text),
            Role::Assistant => ("assistant", text),
        });
        let messages: Value =
            system.chain(turns).map(|(role, text)| json!({ "role": role, "content": text })).collect();
        let write = || -> Result<()> {
            let absolute = std::path::absolute(path)?;
            let folder = absolute.parent().filter(|folder| folder.is_dir()).context("its folder does not exist")?;
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(format!("{:#}\n", json!({ "messages": messages })).as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(path).map_err(|failure| failure.error)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn load(path: &Path) -> Result<Self> {
        // Reading the terminal or a device would never end.
        ensure!(path.is_file() && path != Path::new("-"), "there is no file named {}", path.display());
        let text = input::read_text(path)?;
        Self::parse(&text).with_context(|| format!("{} is not a conversation as /save writes it", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let file: Value = serde_json::from_str(text)?;
        let messages = file.get("messages").unwrap_or(&file).as_array().context("it has no list of `messages`")?;
        let mut transcript = Self::default();
        for (number, message) in (1..).zip(messages) {
            let calls = message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
            ensure!(!calls, "message {number} calls tools");
            let text = message["content"].as_str().with_context(|| format!("message {number} has no text"))?.into();
            match message["role"].as_str() {
                Some("system") if number == 1 => transcript.system = Some(text),
                Some("user") => transcript.turns.push((Role::User, text)),
                Some("assistant") => transcript.turns.push((Role::Assistant, text)),
                _ => bail!("message {number} has the role {}, and needs user or assistant", message["role"]),
            }
        }
        Ok(transcript)
    }
}

/// As it would have looked on the terminal.
impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.system.iter().try_for_each(|text| writeln!(f, "> /system {text}"))?;
        self.turns.iter().try_for_each(|(role, text)| match role {
            Role::User => writeln!(f, "> {text}"),
            Role::Assistant => writeln!(f, "{text}"),
        })
    }
}
