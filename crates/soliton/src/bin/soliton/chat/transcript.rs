//! A conversation, and its file: the `messages` of a chat request.

use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use soliton::{Chat, internal};
use soliton_models::{Image, Message};
use tempfile::NamedTempFile;

use crate::flags::with;
use crate::input;

pub enum Turn {
    User(Vec<Image>, String),
    Assistant(String),
}

/// `chat` with one more message of the user's.
pub fn showing(chat: Chat, images: &[Image], text: &str) -> Chat {
    chat.user_with_images(&Vec::from_iter(images.iter().cloned().map(internal::image)), text)
}

/// Images are data URLs, so the file needs no other.
fn content(images: &[Image], text: &str) -> Value {
    if images.is_empty() {
        return text.into();
    }
    let parts = images.iter().map(|image| json!({ "type": "image_url", "image_url": { "url": image.data_url() } }));
    parts.chain([json!({ "type": "text", "text": text })]).collect()
}

#[derive(Default)]
pub struct Transcript {
    pub system: Option<String>,
    pub turns: Vec<Turn>,
}

impl Transcript {
    pub fn chat(&self, opening: Chat) -> Chat {
        self.turns.iter().fold(with(opening, self.system.as_ref(), Chat::system), |chat, turn| match turn {
            Turn::User(images, text) => showing(chat, images, text),
            Turn::Assistant(text) => chat.assistant(text),
        })
    }

    /// Only its owner can read the file, and a failure leaves an older one whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        let system = self.system.iter().map(|text| ("system", content(&[], text)));
        let turns = self.turns.iter().map(|turn| match turn {
            Turn::User(images, text) => ("user", content(images, text)),
            Turn::Assistant(text) => ("assistant", content(&[], text)),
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
            if message["role"] == "user" && message["content"].is_array() {
                let read = Message::from_json_with_images(message).map_err(|why| anyhow!("message {number}: {why}"))?;
                ensure!(read.images.iter().all(|it| it.0 == 0), "message {number} has an image after its text");
                transcript.turns.push(Turn::User(read.images.into_iter().map(|it| it.1).collect(), read.text));
                continue;
            }
            let text = message["content"].as_str().with_context(|| format!("message {number} has no text"))?.into();
            match message["role"].as_str() {
                Some("system") if number == 1 => transcript.system = Some(text),
                Some("user") => transcript.turns.push(Turn::User(Vec::new(), text)),
                Some("assistant") => transcript.turns.push(Turn::Assistant(text)),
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
        self.turns.iter().try_for_each(|turn| match turn {
            Turn::User(images, text) => writeln!(f, "> {}{text}", "[image] ".repeat(images.len())),
            Turn::Assistant(text) => writeln!(f, "{text}"),
        })
    }
}
