//! A GGUF model's tower, which is published beside it in a file with `mmproj` in its name.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::family::{FAMILIES, Family, Parts};
use super::tensors::Tensors;
use crate::gguf::{Header, mtp};
use crate::mapped::Region;
use crate::settings::Settings;
use crate::{Error, Result};

/// What marks the less exact files, from the least bad on. The rest have 16 bits.
const FORMATS: [&str; 3] = ["f32", "q8", "q"];

/// The keys under `clip.vision` for a family's [`keys`](Family::keys).
const KEYS: [&str; 5] =
    ["embedding_length", "feed_forward_length", "block_count", "attention.head_count", "patch_size"];

fn name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

pub fn is_one(path: &str) -> bool {
    name(path).contains("mmproj") && name(path).ends_with(".gguf")
}

/// A name's words, less its format and what marks it as a tower's.
fn stem(path: &str) -> Vec<String> {
    let is_format = |word: &str| {
        let digits = ["bf", "fp", "f", "iq", "q"].iter().find_map(|start| word.strip_prefix(start));
        digits.is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
    };
    let name = name(path);
    let words = name.split(['-', '.', '_']).filter(|word| !["", "mmproj", "model", "gguf", "ud"].contains(word));
    words.take_while(|word| !is_format(word)).map(String::from).collect()
}

/// The one of `files` whose name has the most words in common with the model's, and that is the nearest to 16 bits.
/// A folder may hold several models, so a file with words of another's name comes after one that names none.
pub fn choose<'a>(model: &str, files: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let own = stem(model);
    let rank = |file: &'a str| {
        let (words, name) = (stem(file), name(file));
        let common = words.iter().filter(|word| own.contains(word)).count();
        let last = name.rsplit(['-', '.']).nth(1).unwrap_or_default().to_owned();
        (words.len() - common, Reverse(common), FORMATS.iter().position(|format| last.starts_with(format)), file)
    };
    files.into_iter().filter(|file| is_one(file)).map(rank).min().map(|(.., file)| file)
}

/// Whether the model at this path has the placeholder of a tower that Soliton can run.
#[cfg(feature = "hub")]
pub fn is_of_use(model: &Path) -> Result<bool> {
    let (_, headers) = crate::gguf::map_parts(model)?;
    let tokens = headers[0].metadata.value(crate::gguf::vocabulary::TOKENS).and_then(|tokens| tokens.as_array());
    Ok(tokens.into_iter().flatten().any(|token| FAMILIES.iter().any(|family| token == family.marks.placeholder)))
}

/// The file for the model at this path.
pub fn find(model: &Path) -> Option<PathBuf> {
    let nearby = mtp::nearby(model);
    choose(&model.to_string_lossy(), nearby.iter().map(String::as_str)).map(PathBuf::from)
}

/// `model` is the language model's metadata, and `language_model` its family.
pub(super) fn read(
    path: &Path,
    model: &Settings,
    language_model: &str,
    out_width: usize,
) -> Result<(&'static Family, Parts)> {
    let file = Region::map(path)?;
    let bytes = file.bytes();
    let header = Header::read(path, &bytes[..], bytes.len() as u64)?;
    let metadata = &header.metadata;
    let key =
        if metadata.has("clip.vision.projector_type") { "clip.vision.projector_type" } else { "clip.projector_type" };
    let projector = metadata.text(key)?.ok_or_else(|| metadata.missing(key))?;
    let Some(family) = FAMILIES.into_iter().find(|family| family.projector == projector) else {
        let names = FAMILIES.map(|family| family.projector).join(", ");
        return Err(metadata.unsupported(key, format!("the supported towers are {names}")));
    };
    if !family.language_models.contains(&language_model) {
        let problem = format!("is a {projector} tower, which is not for a {language_model} model");
        return Err(Error::file(path, format!("{problem}; put the model's own mmproj file beside it")));
    }

    let (clip, empty) = (metadata.below("clip.vision"), metadata.translation());
    let tensors = Tensors::of_gguf(&file, &header, family.renames);
    let mut parts = Parts { whole: empty.clone(), vision: empty.clone(), processor: empty, tensors, out_width };
    for ((ours, _), theirs) in family.keys.into_iter().zip(KEYS) {
        clip.value(theirs).ok_or_else(|| clip.missing(theirs))?;
        parts.vision.take(ours, &clip, theirs);
    }
    for key in ["image_mean", "image_std"] {
        parts.processor.take(key, &clip, key);
    }
    (family.translate)(&clip, model, &mut parts)?;
    Ok((family, parts))
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_model_takes_its_own_tower_in_sixteen_bits() {
        let cases: [(&str, &[&str], usize); 5] = [
            ("Qwen3.5-4B-UD-Q4_K_XL.gguf", &["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], 1),
            ("a/Smol-256M-Q8_0.gguf", &["mmproj-Smol-256M-Q8_0.gguf", "mmproj-Smol-256M-f16.gguf"], 1),
            ("Qwen3.5-9B-Q8_0.gguf", &["mmproj-Qwen3.5-4B-f16.gguf", "mmproj-Qwen3.5-9B-Q8_0.gguf"], 1),
            ("Qwen3.5-9B.Q4_0.gguf", &["mmproj-Qwen3.5-4B-f16.gguf", "mmproj-model-f16.gguf"], 1),
            ("gemma-4-it.Q4_0.gguf", &["gemma-4-it.Q4_0.gguf", "mmproj-F16.gguf", "gemma-4-it.mmproj-f16.gguf"], 2),
        ];
        for (model, files, chosen) in cases {
            assert_eq!(choose(model, files.iter().copied()), Some(files[chosen]));
        }
    }
}
