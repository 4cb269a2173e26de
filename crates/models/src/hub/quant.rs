//! Choosing among the GGUF models of a repository, by the names of their files.

use std::collections::BTreeSet;

use super::id::ModelId;
use crate::gguf::parts::{self, PartName};
use crate::{Error, Result};

/// What is taken when no quantisation is asked for: the first that exists, plain or [`DYNAMIC`].
const DEFAULTS: [&str; 10] = ["Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "BF16", "F16"];
/// Marks Unsloth's own mixtures, which may be published beside the usual ones.
const DYNAMIC: &str = "UD-";

/// One model, in one file or several.
#[derive(Clone)]
pub struct Quant {
    /// What follows the colon in its id: `Q4_K_M`, or its file's name where that is not enough.
    pub tag: String,
    /// From the repository's root, and safe to join to a folder.
    pub first: String,
}

impl Quant {
    /// The models that `files` belong to.
    pub fn all<'a>(files: impl IntoIterator<Item = &'a str>) -> Vec<Self> {
        let models = files.into_iter().filter(|file| is_gguf_name(file) && is_safe(file) && !parts::is_accessory(file));
        let firsts: BTreeSet<String> = models.map(parts::first_part).collect();
        let labels: Vec<_> = firsts.iter().map(|first| label(&stem(first))).collect();
        let unique = |label: &String| labels.iter().flatten().filter(|other| *other == label).count() == 1;
        let tag =
            |first: &String, label: &Option<String>| label.clone().filter(unique).unwrap_or_else(|| first.clone());
        firsts.iter().zip(&labels).map(|(first, label)| Self { tag: tag(first, label), first: first.clone() }).collect()
    }

    /// Every part, in order.
    pub fn files(&self) -> Vec<String> {
        match PartName::parse(&self.first) {
            Some(name) => (0..name.count).map(|index| name.part(index)).collect(),
            None => vec![self.first.clone()],
        }
    }

    /// Whether `tag` is its quantisation or its file's name, in any case.
    pub fn is(&self, tag: &str) -> bool {
        let (stem, tag) = (stem(&self.first), tag.to_uppercase());
        label(&stem).is_some_and(|label| label == tag) || stem == tag || self.first.to_uppercase() == tag
    }
}

/// Whether a file's name can be joined to a folder, and stay inside it.
pub fn is_safe(file: &str) -> bool {
    file.split('/').all(|step| !["", ".", ".."].contains(&step) && !step.contains(['\\', ':']))
}

pub fn is_gguf_name(file: &str) -> bool {
    file.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

/// The one that `id` asks for.
pub fn choose<'a>(quants: &'a [Quant], id: &ModelId) -> Result<&'a Quant> {
    let named = |tag: &str| {
        Some(quants.iter().filter(|quant| quant.is(tag)).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    let plain_or_dynamic = |tag: &str| named(tag).or_else(|| named(&format!("{DYNAMIC}{tag}")));
    let found = match id.quant() {
        Some(tag) => plain_or_dynamic(tag),
        None => DEFAULTS.into_iter().find_map(plain_or_dynamic).or_else(|| Some(quants.iter().collect())),
    };
    let tags = |quants: &[&Quant]| quants.iter().map(|quant| quant.tag.as_str()).collect::<Vec<_>>().join(", ");
    let problem = match found.as_deref() {
        Some([quant]) => return Ok(quant),
        _ if quants.is_empty() => format!("{id} has no GGUF model; leave out the colon and what follows it"),
        Some(several) => format!("{id} has several GGUF models; put one after a colon: {}", tags(several)),
        None => format!("{id} has no {}; it has {}", id.quant().unwrap_or_default(), tags(&Vec::from_iter(quants))),
    };
    Err(Error::NotFound(problem))
}

/// A file's path in capitals, less its part number and extension.
fn stem(file: &str) -> String {
    let extension = file.rfind('.').unwrap_or(file.len());
    PartName::parse(file).map_or(&file[..extension], |name| name.before).to_uppercase()
}

/// The last word that is like `Q4_K_M`, `IQ4_XS` or `BF16`.
fn label(stem: &str) -> Option<String> {
    let names_a_format = |rest: &str| {
        let digit_after =
            |start| rest.strip_prefix(start).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        ["Q", "IQ", "TQ", "MXFP", "NVFP"].into_iter().any(digit_after)
            || ["F16", "F32", "BF16", "FP16", "FP32"].iter().any(|start| rest.starts_with(start))
    };
    let starts = [0].into_iter().chain(stem.match_indices(['-', '.', '_', '/']).map(|(at, _)| at + 1));
    let (before, rest) = starts.map(|start| stem.split_at(start)).rfind(|(_, rest)| names_a_format(rest))?;
    let word = rest.split(['-', '.', '/']).next()?;
    let word = word.strip_prefix("FP").map_or_else(|| word.into(), |bits| format!("F{bits}"));
    Some(if before.ends_with(DYNAMIC) { format!("{DYNAMIC}{word}") } else { word })
}
