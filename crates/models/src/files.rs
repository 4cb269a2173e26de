//! The names of a checkpoint's files, and how to read them.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use crate::{Error, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TEMPLATE_JSON: &str = "chat_template.json";
pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
pub const PROCESSOR_CONFIG: &str = "processor_config.json";
/// These three are sentence-transformers'.
pub const MODULES: &str = "modules.json";
pub const MODULES_CONFIG: &str = "config_sentence_transformers.json";
pub const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// For a file that arrived whole and is wrong in itself, which a second download would not mend.
pub const CONVERT_AGAIN: &str = "convert the model again, or use another conversion of it";

/// The largest published tokenizers take about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// How to get a sound copy of a file that may have been damaged on its way. A download leaves alone what is in the
/// hub's cache, so there the file has to go first.
pub fn download_again(path: &Path) -> String {
    let in_cache = path.ancestors().find_map(|snapshot| {
        let snapshots = snapshot.parent().filter(|folder| folder.ends_with("snapshots"))?;
        let id = snapshots.parent()?.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/");
        let file = path.strip_prefix(snapshot).ok()?.to_str()?;
        let is_gguf = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
        Some(if is_gguf { format!("{id}:{}", crate::gguf::parts::first_part(file)) } else { id })
    });
    in_cache
        .map_or_else(|| "copy or download it again".into(), |id| format!("run `soliton rm {id}` and download it again"))
}

/// A dangling link counts, so that a lost file is reported and not taken for an absent one.
pub fn present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Reads UTF-8, or what a byte order mark announces.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(|error| Error::io(path, error))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::file(path, format!("is over {} MiB, too large for its kind", MAX_TEXT_BYTES >> 20)));
    }
    refuse_pointer(path, &bytes)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, _, true) => Err(Error::file(path, "is not UTF-8 text; save it as UTF-8")),
    }
}

pub fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(Error::file(path, "is a folder, where a file is needed"));
    }
    File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            Error::not_found(path, format!("is missing; check the path, or {}", download_again(path)))
        }
        _ => Error::io(path, error),
    })
}

/// Returns once the file is on the disk.
pub fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

pub fn refuse_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::file(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    if start.starts_with(b"<!doctype html") {
        let remedy = "download it again from its direct link, which on the hub has /resolve/ in place of /blob/";
        return Err(Error::file(path, format!("is a web page, not the file itself; {remedy}")));
    }
    Ok(())
}
