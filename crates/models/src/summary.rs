//! What a list of models says of each. No tokenizer is built, so it is quick.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use soliton_graph::{Format, Graph};

use crate::encoder::outline::{Outline, is_encoder};
use crate::family::{self, Config};
use crate::files::{self, CONFIG};
use crate::settings::Settings;
use crate::{Result, Task, gguf, weights};

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub family: String,
    pub parameters: u64,
    /// The most tokens that have a position.
    pub context: usize,
    /// `None` for a language model.
    pub task: Option<Task>,
    /// The format that most of a GGUF model's bytes have. `None` for safetensors.
    pub gguf_format: Option<Format>,
    /// Of the files with the weights.
    pub bytes: u64,
    pub modified: Option<SystemTime>,
}

impl Summary {
    /// `path` is a folder or a GGUF file. A model that Soliton cannot run is usually refused here already.
    pub fn read(path: &Path) -> Result<Self> {
        let has_safetensors = files::present(&path.join(CONFIG)) && weights::present(path);
        let summary = match path.is_dir() {
            false => Self::of_gguf(path)?,
            true if has_safetensors => Self::of_folder(path)?,
            true => gguf::parts::find(path)?.map_or_else(|| Self::of_folder(path), |file| Self::of_gguf(&file))?,
        };
        Ok(Self { modified: fs::metadata(path).and_then(|file| file.modified()).ok(), ..summary })
    }

    fn of_gguf(path: &Path) -> Result<Self> {
        let outline = gguf::outline(path)?;
        let mut bytes = BTreeMap::<Format, u64>::new();
        for tensor in outline.weights.values() {
            *bytes.entry(tensor.format).or_default() += tensor.runs.iter().map(|run| run.len() as u64).sum::<u64>();
        }
        let gguf_format = bytes.iter().max_by_key(|&(_, bytes)| bytes).map(|(&format, _)| format);
        Ok(Self { gguf_format, bytes: bytes.values().sum(), ..Self::of_config(&outline.config) })
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let settings = Settings::read(&folder.join(CONFIG))?;
        let summary = if is_encoder(folder, &settings) {
            let Outline { graph, task, max_context: context, .. } = Outline::read(folder)?;
            let family = settings.text("model_type")?.unwrap_or_default();
            Self { family, parameters: Self::parameters(&graph), context, task: Some(task), ..Self::default() }
        } else {
            Self::of_config(&Config::from_settings(&family::text_model(settings)?)?)
        };
        let files = weights::file_names(folder)?.into_iter().filter_map(|name| fs::metadata(folder.join(name)).ok());
        Ok(Self { bytes: files.map(|file| file.len()).sum(), ..summary })
    }

    fn of_config(config: &Config) -> Self {
        let parameters = Self::parameters(&config.graph());
        Self { family: config.family.name.into(), parameters, context: config.max_context(), ..Self::default() }
    }

    pub fn parameters(graph: &Graph) -> u64 {
        graph.weights().iter().map(|spec| spec.rows as u64 * spec.columns as u64).sum()
    }

    /// A count of parameters, as in models' names.
    pub fn rounded(count: u64) -> String {
        match count {
            1_000_000_000.. => format!("{:.1}B", count as f64 / 1e9),
            1_000_000.. => format!("{:.0}M", count as f64 / 1e6),
            _ => count.to_string(),
        }
    }
}
