//! What the tests of data share.

mod cases;
mod chats;
mod fields;
mod files;
mod folders;
mod long;
mod preferences;
mod steps;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use soliton_graph::TokenId;
use soliton_models::Checkpoint;
use soliton_plan::train::Batch;
use tempfile::TempDir;

use super::{Dataset, Feed, Layout, Options, Result};

/// Each sample whole and alone, in the file's order.
const IN_ORDER: Layout = Layout { seq: 4096, batch: 1, pack: false, shuffle: false, seed: 0 };

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

fn expected() -> Value {
    serde_json::from_slice(&fs::read(fixture("data/expected.json")).unwrap()).unwrap()
}

/// A model of 320 tokens, in a folder that also takes data files.
struct Bench {
    folder: TempDir,
    checkpoint: Checkpoint,
    options: Options,
}

impl Bench {
    fn base() -> Self {
        Self::with_tokenizer("data", 320)
    }

    fn with_tokenizer(from: &str, vocab: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let mut config: Value =
            serde_json::from_slice(&fs::read(fixture("models/qwen3/config.json")).unwrap()).unwrap();
        (config["vocab_size"], config["eos_token_id"]) = (vocab.into(), Value::Null);
        let (bare, model) = (folder.path().join("bare.json"), folder.path().join("model"));
        fs::write(&bare, config.to_string()).unwrap();
        Checkpoint::open(&bare, &mut |_| ()).unwrap().export(&model).unwrap();
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            fs::copy(fixture(from).join(name), model.join(name)).unwrap();
        }
        Self { checkpoint: Checkpoint::open(model, &mut |_| ()).unwrap(), folder, options: Options::default() }
    }

    fn chat(template: &str) -> Self {
        let mut bench = Self::base();
        bench.checkpoint.load_chat_template(&fixture(&format!("templates/{template}.jinja"))).unwrap();
        bench
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn open(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
        self.read(self.write(name, bytes))
    }

    fn read(&self, path: PathBuf) -> Result<Dataset> {
        Dataset::open(&[path], &self.checkpoint, &self.options)
    }

    /// With these `--columns`.
    fn columns(mut self, columns: &str) -> Self {
        self.options.columns = columns.split(',').map(|column| column.parse().unwrap()).collect();
        self
    }

    fn with_template(source: &str) -> Self {
        let mut bench = Self::base();
        bench.checkpoint.load_chat_template(&bench.write("own.jinja", source)).unwrap();
        bench
    }

    /// Its template is short enough to spell out: `user:Hi;assistant:[Hello<|im_end|>]`.
    fn terse() -> Self {
        Self::with_template(
            "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else ';' }}\
             {% endfor %}{{ 'assistant:' if add_generation_prompt }}",
        )
    }

    fn try_record(&self, record: Value) -> Result<Dataset> {
        self.open("data.jsonl", lines(&[record]))
    }

    fn records(&self, records: &[Value]) -> Dataset {
        self.open("data.jsonl", lines(records)).unwrap()
    }

    fn marked(&self, record: Value) -> Vec<String> {
        marked(&self.records(&[record]))
    }
}

/// The samples, with what is learnt in square brackets.
fn marked(dataset: &Dataset) -> Vec<String> {
    let previews = Feed::new(dataset, IN_ORDER).unwrap().preview(usize::MAX).unwrap();
    let mark = |span: &super::Span| if span.supervised { format!("[{}]", span.text) } else { span.text.clone() };
    previews.iter().map(|preview| preview.spans.iter().map(mark).collect()).collect()
}

/// What [`marked`] gives for one exchange with [`Bench::terse`].
fn taught(prompt: &str, reply: &str) -> String {
    format!("user:{prompt};assistant:[{reply}<|im_end|>]")
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn epoch(dataset: &Dataset, layout: Layout) -> Vec<Batch> {
    let feed = Feed::new(dataset, layout).unwrap();
    (0..feed.sequences()).map(|index| feed.sequence(index).unwrap()).collect()
}

fn numbers(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("not refused: {words:?}")).to_string();
    assert!(!message.contains(char::is_control), "not one line: {message:?}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
