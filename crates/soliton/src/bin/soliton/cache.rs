//! `soliton pull`, `list` and `rm`: the Hugging Face cache.

use anyhow::Result;
use serde_json::json;
use soliton::internal;
use soliton_models::hub::Hub;

use crate::log::DownloadBar;
use crate::output::{self, size};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Download a model, or its newest revision, into the Hugging Face cache
    Pull {
        /// A hub id (org/name[@REVISION], with :QUANT for GGUF)
        model: String,
    },
    /// List the models in the Hugging Face cache
    List,
    /// Remove a model from the Hugging Face cache
    Rm {
        /// A hub id (org/name[@REVISION], with :QUANT for GGUF)
        model: String,
    },
}

pub fn main(command: &Command, json: bool) -> Result<()> {
    let hub = Hub::from_env()?;
    let (object, lines) = match command {
        Command::Pull { model } => {
            let mut bar = DownloadBar::default();
            let path = hub.pull(model, &mut |progress| bar.show(internal::progress(&progress)))?.display().to_string();
            (json!({"id": model, "path": path}), vec![path])
        }
        Command::List => {
            let cached = hub.list()?;
            if cached.is_empty() {
                tracing::info!("no models are cached; get one with: soliton pull HuggingFaceTB/SmolLM2-135M-Instruct");
            }
            let width = cached.iter().map(|model| model.id.len()).max().unwrap_or(0);
            let (models, lines): (Vec<_>, _) = cached
                .iter()
                .map(|model| {
                    let (id, bytes, path) = (&model.id, model.bytes, model.path.to_string_lossy());
                    let note = if model.complete { "" } else { "  incomplete" };
                    let object = json!({"id": id, "bytes": bytes, "path": path, "complete": model.complete});
                    (object, format!("{id:width$}  {:>9}{note}", size(bytes)))
                })
                .unzip();
            (json!({"models": models}), lines)
        }
        Command::Rm { model } => {
            let bytes = hub.remove(model)?;
            (json!({"id": model, "bytes": bytes}), vec![format!("removed {model}, which freed {}", size(bytes))])
        }
    };
    if json { output::json(&object) } else { lines.iter().try_for_each(output::line) }
}
