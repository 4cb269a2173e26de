//! The models that Ollama keeps on this machine. They are read in place, and never written.
//!
//! ```text
//! manifests/REGISTRY/NAMESPACE/MODEL/TAG   JSON that lists the layers, each with a media type and a digest
//! blobs/sha256-HEX                         a layer
//! ```

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Message, Modelfile, Result, files};

/// What a short name leaves out, in order.
const DEFAULT_PREFIXES: [&str; 2] = ["registry.ollama.ai/", "library/"];
const DEFAULT_TAG: &str = "latest";
const LAYER_TYPE: &str = "application/vnd.ollama.image.";
/// Where Ollama's service keeps them on Linux.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

pub struct Stored {
    /// As `ollama list` has it.
    pub name: String,
    store: PathBuf,
    manifest: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    kind: String,
    digest: String,
}

fn stores() -> Vec<PathBuf> {
    match env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => {
            env::home_dir().map(|home| home.join(".ollama/models")).into_iter().chain([SERVICE_STORE.into()]).collect()
        }
    }
}

fn shortened(name: &str) -> &str {
    let Some(name) = name.strip_prefix(DEFAULT_PREFIXES[0]) else { return name };
    name.strip_prefix(DEFAULT_PREFIXES[1]).unwrap_or(name)
}

/// A store that cannot be read has none.
pub fn list() -> Vec<Stored> {
    let children = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')).map(|entry| entry.path())
    };
    let mut models = Vec::new();
    for store in stores() {
        let root = store.join("manifests");
        for manifest in children(root.clone()).flat_map(children).flat_map(children).flat_map(children) {
            let path = manifest.strip_prefix(&root).ok().and_then(Path::to_str).and_then(|path| path.rsplit_once('/'));
            if let Some(name) = path.map(|(model, tag)| format!("{}:{tag}", shortened(model))) {
                models.push(Stored { name, store: store.clone(), manifest });
            }
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models
}

/// As to Ollama, case does not matter, and the tag may be left out if it is `latest`.
pub fn find(name: &str) -> Option<Stored> {
    let name = shortened(name);
    let name = name.strip_prefix(DEFAULT_PREFIXES[1]).unwrap_or(name);
    let names = [name.to_owned(), format!("{name}:{DEFAULT_TAG}")];
    list().into_iter().find(|model| names.iter().any(|name| name.eq_ignore_ascii_case(&model.name)))
}

impl Stored {
    fn digests(&self, kind: &str) -> Result<Vec<String>> {
        let manifest: Manifest = serde_json::from_str(&files::read_text(&self.manifest)?)
            .map_err(|error| self.damaged(format_args!("is not a manifest ({error})")))?;
        let layers = manifest.layers.into_iter().flatten();
        Ok(layers.filter(|layer| layer.kind.strip_prefix(LAYER_TYPE) == Some(kind)).map(|layer| layer.digest).collect())
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.manifest, format!("{problem}; run `ollama pull {}` again", self.name))
    }

    /// Its GGUF file.
    pub fn weights(&self) -> Result<PathBuf> {
        let unsupported = |problem: &str| Error::unsupported(self.name.as_ref(), problem);
        if !self.digests("adapter")?.is_empty() {
            return Err(unsupported(
                "has an ADAPTER, which is not read from Ollama's store; give its base and --adapter",
            ));
        }
        let [digest] = &self.digests("model")?[..] else {
            return Err(unsupported("is not one GGUF file in Ollama's store; give the model's id on the hub"));
        };
        self.blob(digest, "weights")
    }

    pub fn modelfile(&self) -> Result<Modelfile> {
        let messages = self.json::<Vec<Value>>("messages")?;
        let wrong = |problem| self.damaged(format_args!("lists a wrong message ({problem})"));
        Ok(Modelfile {
            name: self.name.clone(),
            system: self.text("system")?.filter(|text| !text.is_empty()),
            messages: messages
                .iter()
                .map(|message| Message::from_json(message).map_err(wrong))
                .collect::<Result<_>>()?,
            parameters: self.json("params")?,
        })
    }

    fn blob(&self, digest: &str, what: &str) -> Result<PathBuf> {
        let hex = digest.strip_prefix("sha256:").filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let blob = hex.map(|hex| self.store.join("blobs").join(format!("sha256-{hex}"))).filter(|blob| blob.is_file());
        blob.ok_or_else(|| self.damaged(format_args!("lists a layer of {what} that is not in the store")))
    }

    /// As to Ollama, the last layer of a kind counts.
    fn text(&self, kind: &str) -> Result<Option<String>> {
        self.digests(kind)?.pop().map(|digest| files::read_text(&self.blob(&digest, kind)?)).transpose()
    }

    fn json<T: DeserializeOwned + Default>(&self, kind: &str) -> Result<T> {
        let read = self.text(kind)?.map_or(Ok(None), |text| serde_json::from_str::<Option<T>>(&text));
        let damaged = |error| self.damaged(format_args!("lists a layer of {kind} that cannot be read ({error})"));
        read.map(Option::unwrap_or_default).map_err(damaged)
    }
}
