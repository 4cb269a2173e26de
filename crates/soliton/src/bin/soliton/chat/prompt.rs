//! Reads the user's lines, and keeps them between runs.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::{output, platform};

const HISTORY_LINES: usize = 1000;

pub struct Prompt {
    editor: DefaultEditor,
    history: Option<PathBuf>,
}

impl Prompt {
    pub fn open(history: bool) -> Result<Self> {
        let config = Config::builder().max_history_size(HISTORY_LINES)?.behavior(Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
        let history = history.then(|| load_history(&mut editor).map_err(go_without_history).ok()).flatten();
        Ok(Self { editor, history })
    }

    /// `None` at Ctrl-D.
    pub fn read(&mut self) -> Result<Option<String>> {
        let Some(line) = self.line("> ")? else { return Ok(None) };
        self.editor.add_history_entry(&line)?;
        // Each line is appended at once, so that neither a crash nor a second chat loses it.
        if let Some(path) = &self.history
            && let Err(error) = self.editor.append_history(path)
        {
            go_without_history(anyhow::Error::new(error).context(format!("cannot write {}", path.display())));
            self.history = None;
        }
        Ok(Some(line))
    }

    pub fn confirm(&mut self, question: &str) -> Result<bool> {
        let answer = self.line(&format!("{} [y/N] ", output::printable(question)))?.unwrap_or_default();
        Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    fn line(&mut self, prompt: &str) -> Result<Option<String>> {
        match self.editor.readline(prompt) {
            Ok(line) => Ok(Some(line)),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(error).context("cannot read the terminal"),
        }
    }
}

fn load_history(editor: &mut DefaultEditor) -> Result<PathBuf> {
    let path = platform::state_folder()?.join("history");
    if path.exists() {
        // The editor makes the file private, which must not happen to a link's `/dev/null`.
        ensure!(path.is_file(), "{} is not a file", path.display());
        editor.load_history(&path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(path)
}

fn go_without_history(error: anyhow::Error) {
    tracing::warn!("{error:#}; this run's lines will not be kept, and --no-history silences this");
}
