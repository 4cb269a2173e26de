//! The file that holds tokenised data: a u32 for each token, then a JSON [`Trailer`], then that trailer's length.
//!
//! The trailer comes last and has the words' hash, so a spool that a kill or a full disk cut short is made again.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use soliton_graph::TokenId;
use twox_hash::XxHash3_128;

use super::tokens::Tokens;
use super::{Content, Error, Objective, Result};

/// A word's flags. Continuous text has none.
pub const SUPERVISED: u32 = 1 << 31;
pub const STARTS_SAMPLE: u32 = 1 << 30;
pub const STARTS_RECORD: u32 = 1 << 29;
/// On the first word of a sample that makes sense from any point on.
pub const DIVISIBLE: u32 = 1 << 28;
/// On the first word of a rejected or undesirable answer's sample.
pub const WORSE: u32 = 1 << 27;

pub fn token(word: u32) -> TokenId {
    TokenId(word & (WORSE - 1))
}

pub fn supervised(words: &[u32]) -> u64 {
    words.iter().filter(|&&word| word & SUPERVISED != 0).count() as u64
}

/// What tokenising found out.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub format: String,
    pub objective: Objective,
    pub end_tokens: Vec<u32>,
    pub unused: Vec<String>,
    pub left_out: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Trailer {
    key: u128,
    fingerprint: u128,
    notes: Description,
}

pub struct Writer<'a> {
    file: BufWriter<&'a File>,
    path: &'a Path,
    hasher: XxHash3_128,
}

impl Writer<'_> {
    pub fn push(&mut self, words: &[u32]) -> Result<()> {
        self.hasher.write(bytemuck::cast_slice(words));
        for run in words.chunks(1 << 16) {
            let bytes: Vec<_> = run.iter().map(|word| word.to_le_bytes()).collect();
            self.file.write_all(bytes.as_flattened()).map_err(|error| unwritable(self.path, error))?;
        }
        Ok(())
    }
}

/// The spool in `cache` that has this `key` and is sound, or else one that `fill` writes. That replaces what the cache
/// held, unless it lacks the fingerprint `stored`: the resume is then refused, and the run keeps its tokens.
pub fn cached(
    cache: &Path,
    key: u128,
    stored: Option<&str>,
    fill: impl FnOnce(&mut Writer<'_>) -> Result<Description>,
) -> Result<Content> {
    let failed = |error| unwritable(cache, error);
    fs::create_dir_all(cache).map_err(failed)?;
    let paths = fs::read_dir(cache).map_err(failed)?.flatten().map(|entry| entry.path());
    let spools: Vec<_> = paths.filter(|path| path.extension().is_some_and(|ending| ending == "spool")).collect();
    let sound = |content: &Content| content.tokens.scan(|_, _| Ok(())).ok() == Some(content.fingerprint);
    let mut found = spools.iter().filter_map(|path| read(File::open(path).ok()?, path.clone(), key).ok());
    if let Some(content) = found.find(sound) {
        return Ok(content);
    }

    let (draft, path) = (cache.join("partial"), cache.join(format!("{key:032x}.spool")));
    let file = File::options().read(true).write(true).create(true).truncate(true).open(&draft).map_err(failed)?;
    let outcome = write(file, path.clone(), key, fill);
    if outcome.as_ref().is_ok_and(|content| stored.is_none_or(|stored| stored == content.fingerprint())) {
        spools.iter().try_for_each(fs::remove_file).and_then(|()| fs::rename(&draft, &path)).map_err(failed)?;
    } else {
        fs::remove_file(&draft).map_err(failed)?;
    }
    outcome
}

/// A spool with no name, which the system removes however the process ends.
pub fn temporary(fill: impl FnOnce(&mut Writer<'_>) -> Result<Description>) -> Result<Content> {
    let folder = std::env::temp_dir();
    write(tempfile::tempfile().map_err(|error| unwritable(&folder, error))?, folder, 0, fill)
}

/// Stands for these files' bytes, and a `recipe` that has all else that decides their tokens.
pub fn key<'a>(recipe: &str, files: impl Iterator<Item = &'a Path>) -> Result<u128> {
    let (mut hasher, mut buffer) = (XxHash3_128::new(), vec![0; 1 << 20]);
    hasher.write(recipe.as_bytes());
    for (index, path) in files.enumerate() {
        let unreadable = |error| Error::unreadable(path, error);
        if index > 0 {
            // Marks where one file ends.
            hasher.write(&hasher.finish_128().to_le_bytes());
        }
        let mut file = File::open(path).map_err(unreadable)?;
        while let count @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
            hasher.write(&buffer[..count]);
        }
    }
    Ok(hasher.finish_128())
}

fn write(
    file: File,
    path: PathBuf,
    key: u128,
    fill: impl FnOnce(&mut Writer<'_>) -> Result<Description>,
) -> Result<Content> {
    let failed = |error| unwritable(&path, error);
    let mut writer = Writer { file: BufWriter::with_capacity(1 << 20, &file), path: &path, hasher: XxHash3_128::new() };
    let notes = fill(&mut writer)?;
    let trailer = Trailer { key, fingerprint: writer.hasher.finish_128(), notes };
    let mut bytes = serde_json::to_vec(&trailer).expect("a trailer is plain data");
    bytes.extend((bytes.len() as u16).to_le_bytes());
    writer.file.write_all(&bytes).and_then(|()| writer.file.flush()).map_err(failed)?;
    drop(writer);
    read(file, path.clone(), key).map_err(failed)
}

fn read(mut file: File, path: PathBuf, key: u128) -> io::Result<Content> {
    let mut length = [0; 2];
    file.seek(SeekFrom::End(-2))?;
    file.read_exact(&mut length)?;
    let mut bytes = vec![0; u16::from_le_bytes(length).into()];
    let end = file.seek(SeekFrom::End(-2 - bytes.len() as i64))?;
    file.read_exact(&mut bytes)?;
    let Trailer { key: found, fingerprint, notes } = serde_json::from_slice(&bytes)?;
    if found != key {
        return Err(ErrorKind::InvalidData.into());
    }
    let tokens = Tokens { file: file.into(), path, offset: 0, width: 4, len: end / 4 };
    Ok(Content { tokens, fingerprint, description: notes })
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format!("the tokenised data cannot be written: {error}; it needs 4 bytes a token there"))
}
