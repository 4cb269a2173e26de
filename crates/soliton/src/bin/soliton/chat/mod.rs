//! The terminal chat.

mod prompt;
mod settings;
mod transcript;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};
use soliton::{Canceller, ErrorKind, Model, Sequence, internal};
use soliton_models::{Image, Vision};

use self::prompt::Prompt;
pub use self::settings::Settings;
pub use self::transcript::showing;
use self::transcript::{Transcript, Turn};
use crate::{output, platform, run};

const HELP: &str = "\
/system [TEXT]     Show or set the system message; `/system none` removes it
/set [NAME VALUE]  Show the settings or change one; `/set NAME default` resets it
/image FILE        Show an image with your next message; `/image none` takes those back
/save FILE         Write the conversation, as JSON
/load FILE         Go on from a saved conversation, or one that the chat page exported
/clear             Start again, with the same system message and settings
/exit              Leave, as Ctrl-D does
Ctrl-C stops a reply. To send a line that looks like a command, start it with a space.";

struct Session {
    /// One sequence serves every turn, so only what a turn changes is computed.
    sequence: Sequence,
    transcript: Transcript,
    vision: Vision,
    /// For the next message.
    images: Vec<Image>,
    settings: Settings,
    prompt: Prompt,
    reply: Arc<Mutex<Option<Canceller>>>,
    /// The file that this conversation was last saved in, which is replaced without asking.
    saved: Option<PathBuf>,
}

pub fn main(
    model: &Model,
    system: Option<String>,
    images: Vec<Image>,
    settings: Settings,
    history: bool,
) -> Result<()> {
    let (mut sequence, transcript) = (model.sequence(), Transcript { system, turns: Vec::new() });
    // A missing or unwilling template is reported before anything is typed.
    sequence.set_chat(&transcript.chat(settings.opening()).user(""))?;

    let vision = internal::checkpoint(model).vision.clone();
    if !images.is_empty() {
        vision.open()?;
    }

    let reply = Arc::new(Mutex::new(None::<Canceller>));
    let interrupted = Arc::clone(&reply);
    platform::on_interrupt(move || {
        interrupted.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(Canceller::cancel)
    })?;
    let mut session =
        Session { sequence, transcript, vision, images, settings, prompt: Prompt::open(history)?, reply, saved: None };
    tracing::info!("Ctrl-C stops a reply, /help lists the commands, and Ctrl-D or /exit leaves.");

    while let Some(line) = session.prompt.read()? {
        match command(&line) {
            Some(("exit", "")) => break,
            Some((name, argument)) => match session.obey(name, argument) {
                Ok(said) => output::line(said)?,
                Err(error) => tracing::error!("{error:#}"),
            },
            None if line.trim().is_empty() => {}
            None => session.ask(line)?,
        }
    }
    Ok(())
}

/// A command's name and its argument. A path such as `/etc/hosts` and a comment in C are ordinary text.
fn command(line: &str) -> Option<(&str, &str)> {
    let rest = line.strip_prefix('/')?;
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    (!name.contains(['/', '*'])).then_some((name, argument.trim()))
}

impl Session {
    fn ask(&mut self, line: String) -> Result<()> {
        let chat = showing(self.transcript.chat(self.settings.opening()), &self.images, &line);
        match self.sequence.set_chat(&chat).and_then(|()| self.sequence.generate(&self.settings.options())) {
            Ok(generation) => {
                *self.reply.lock().unwrap_or_else(PoisonError::into_inner) = Some(generation.canceller());
                let asked = Turn::User(std::mem::take(&mut self.images), line);
                self.transcript.turns.extend([asked, Turn::Assistant(run::stream(generation)?)]);
            }
            Err(error) if error.kind() == ErrorKind::ContextExceeded => {
                tracing::error!("{error}, or type /clear to start again");
            }
            // A template may refuse what /system or /load gave it, and the user can still change that.
            Err(error) if error.kind() == ErrorKind::Input => tracing::error!("{error}"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Returns what to tell the user. An error leaves everything as it was.
    fn obey(&mut self, name: &str, argument: &str) -> Result<String> {
        Ok(match (name, argument) {
            ("help" | "?", _) => HELP.into(),
            ("clear", "") => {
                self.transcript.turns.clear();
                self.images.clear();
                self.saved = None;
                "The conversation is cleared.".into()
            }
            ("clear" | "exit", _) => bail!("/{name} takes nothing after it"),
            ("system", "") => self.transcript.system.clone().unwrap_or("There is no system message.".into()),
            ("system", "none") => {
                self.transcript.system = None;
                "The system message is removed.".into()
            }
            ("system", text) => {
                self.transcript.system = Some(text.into());
                "The system message is set.".into()
            }
            ("set", "") => self.settings.to_string(),
            ("set", change) => self.settings.set(change)?,
            ("image", "") => bail!("/image needs a file, as in `/image photo.jpg`"),
            ("image", "none") => {
                self.images.clear();
                "Your next message has no image.".into()
            }
            ("image", file) => {
                self.vision.open()?;
                let image = Image::open(&path(file)).map_err(|problem| anyhow!(problem))?;
                let [height, width] = image.size();
                self.images.push(image);
                format!("The image of {width} by {height} goes with your next message.")
            }
            ("save" | "load", "") => bail!("/{name} needs a file, as in `/{name} chat.json`"),
            ("save", file) => self.save(path(file))?,
            ("load", file) => {
                self.transcript = Transcript::load(&path(file))?;
                self.saved = None;
                format!("{}Loaded {file}.", self.transcript)
            }
            _ => bail!("/{name} is not a command, and was not sent; see /help, or start with a space to send it"),
        })
    }

    fn save(&mut self, mut path: PathBuf) -> Result<String> {
        if path.exists() {
            path = path.canonicalize()?;
            ensure!(path.is_file(), "{} is not a file; name one, such as chat.json", path.display());
            if self.saved.as_ref() != Some(&path) && !self.prompt.confirm(&format!("Replace {}?", path.display()))? {
                return Ok("Nothing was saved.".into());
            }
        }
        self.transcript.save(&path)?;
        self.saved = path.canonicalize().ok();
        Ok(format!("Saved {}.", path.display()))
    }
}

/// No shell has read the line, so this takes off quotes and expands `~/`.
fn path(typed: &str) -> PathBuf {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| typed.strip_prefix(quote)?.strip_suffix(quote));
    let typed = unquoted.unwrap_or(typed);
    typed.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(typed.into())
}
