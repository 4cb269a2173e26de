//! The fixtures, and scratch copies of them to edit.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use soliton_graph::{Evaluator, TokenId};
use soliton_models::{Chat, Checkpoint, Result, Tokenizer, message};
use tempfile::TempDir;

pub const MODELS: [&str; 4] = ["llama", "llama-bias", "qwen2", "qwen3"];
pub const TOKENIZERS: [&str; 3] = ["byte-level", "metaspace", "sentencepiece"];

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

/// At any depth, by their paths from `folder`.
pub fn files_of(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            files.extend(files_of(&entry.path()).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

pub fn ids(list: &Value) -> Vec<TokenId> {
    items(list).map(|id| TokenId(id.as_u64().unwrap() as u32)).collect()
}

/// The path must exist, so that no test turns to the real hub.
pub fn open(path: &Path) -> Result<Checkpoint> {
    assert!(path.exists());
    Checkpoint::open(path, &mut |_| panic!("nothing is downloaded"))
}

/// The logits after a few fixed tokens.
pub fn logits(checkpoint: &Checkpoint) -> Vec<f32> {
    let mut evaluator = Evaluator::new(&checkpoint.graph, &*checkpoint.weights).unwrap();
    [5, 70, 200].into_iter().flat_map(|id| evaluator.step(TokenId(id))).collect()
}

pub fn greeting() -> Chat {
    Chat { messages: vec![message("user", "Hi")], add_generation_prompt: true, ..Chat::default() }
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.expect_err(&format!("{words:?}")).to_string();
    assert!(!message.contains(char::is_control) && message.len() < 500, "not one line: {message:?}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub struct Scratch(TempDir);

impl Scratch {
    pub fn of(model: &str) -> Self {
        Self::of_folder(&format!("models/{model}"))
    }

    pub fn of_folder(folder: &str) -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.copy(folder);
        scratch
    }

    /// One of [`TOKENIZERS`], on a model with room for 512 tokens.
    pub fn with_tokenizer(name: &str) -> Self {
        let scratch = Self::of("llama");
        scratch.copy(&format!("tokenizers/{name}"));
        scratch.set("config.json", json!({"vocab_size": 512})).edit_tensors("model.safetensors", |tensors| {
            tensors.insert("model.embed_tokens.weight".into(), (Dtype::BF16, vec![512, 64], vec![0; 512 * 64 * 2]));
        });
        scratch
    }

    pub fn copy(&self, folder: &str) {
        for (name, bytes) in files_of(&fixture(folder)) {
            fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
            self.write(&name, bytes);
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    pub fn remove(&self, file: &str) -> &Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    /// Replaces keys at the top of a JSON file.
    pub fn set(&self, file: &str, changes: Value) -> &Self {
        let mut value = read_json(&self.path(file));
        value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(file, value.to_string())
    }

    pub fn edit_tensors(&self, file: &str, edit: impl FnOnce(&mut Tensors)) -> &Self {
        let bytes = self.read(file);
        let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let mut tensors = stored.map(|(name, t)| (name, (t.dtype(), t.shape().into(), t.data().into()))).collect();
        edit(&mut tensors);
        let views = tensors.iter().map(|(name, t)| (name, TensorView::new(t.0, t.1.clone(), &t.2).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap())
    }

    pub fn open(&self) -> Result<Checkpoint> {
        open(self.0.path())
    }
}

pub fn tokenizer(name: &str) -> Tokenizer {
    Scratch::with_tokenizer(name).open().unwrap().tokenizer().unwrap().clone()
}
