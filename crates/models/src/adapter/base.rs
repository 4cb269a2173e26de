//! Whether a model is the one that an adapter was trained on.
//!
//! A base and its instruction-tuned twin have the same shapes, and so has a model with the adapter merged in already.
//! Soliton's own adapters therefore carry a sample of the base's weights. A checksum would not do, since a copy of the
//! base in another format is still the base. PEFT's carry only a name.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use soliton_graph::{Format, WeightId, WeightRole};

use super::options::Options;
use super::{Adapter, CONFIG, OTHER_BASE, WEIGHTS, read};
use crate::{Checkpoint, Error, Result, files};

pub const SAMPLE: &str = "base_sample.json";
/// A sample has the start of this many adapted matrices, and of as many gains, which no quantiser touches.
const SAMPLED_WEIGHTS: usize = 8;
const SAMPLED_COLUMNS: usize = 128;
/// Over a row's length. Two-bit blocks are off by about 0.3, and an unrelated row by 1.4.
const QUANTISED_DISTANCE: f32 = 0.7;

/// Where the part of a name starts that tells copies of one model apart.
static COPY_SUFFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[-_.](gguf|hf|bnb|unsloth|ud|\d+bit|b?fp?(16|32)|i?q\d|\d{5}-of)([-_.:@].*)?$|[:@].*")
        .expect("the pattern is valid")
});

/// The start of a weight's first row.
#[derive(Serialize, Deserialize)]
pub struct Excerpt {
    quantised: bool,
    values: Vec<f32>,
}

/// Whether two rows are one, but for the rounding of a format.
pub fn are_copies(a: &[f32], b: &[f32], quantised: bool) -> bool {
    if a.len() != b.len() {
        return false;
    }
    if quantised {
        let error: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
        // The floor is for rows so near zero that a block's f16 scale is zero.
        return error <= QUANTISED_DISTANCE.powi(2) * a.iter().map(|a| a * a).sum::<f32>().max(1e-6);
    }
    let encode = |format: Format, values: &[f32]| {
        let mut bytes = vec![0; format.row_bytes(values.len())];
        format.encode(values, &mut bytes);
        bytes
    };
    a == b || [Format::Bf16, Format::F16].into_iter().any(|format| encode(format, a) == encode(format, b))
}

/// What is left of a path or a hub id without its owner, its revision, its format and its punctuation.
fn bare_name(name: &str) -> String {
    let name = name.to_lowercase();
    let is_hub_id =
        |id: &&str| id.split('/').filter(|part| !part.is_empty()).count() == 2 && !id.starts_with(['/', '.']);
    let name = name.split('@').next().filter(is_hub_id).unwrap_or(&name);
    let parts = || name.rsplit(['/', '\\']).filter(|part| !part.is_empty());
    let cached = parts().find_map(|part| part.strip_prefix("models--")?.rsplit("--").next());
    let last = cached.or_else(|| parts().next()).unwrap_or_default();
    COPY_SUFFIX.replace(last, "").chars().filter(|letter| letter.is_alphanumeric()).collect()
}

/// What an adapter's folder says before its base is known.
pub struct AdapterSummary {
    /// The name of the model that it was trained on.
    pub base: Option<String>,
    /// Of its weights' file.
    pub bytes: u64,
}

impl AdapterSummary {
    pub fn read(folder: &Path) -> Result<Self> {
        read::find_files(folder)?;
        let weights = folder.join(WEIGHTS);
        let bytes = weights.metadata().map_err(|error| Error::io(&weights, error))?.len();
        Ok(Self { base: Options::read(&folder.join(CONFIG))?.base, bytes })
    }

    /// Going by a path, a hub id or any other name.
    pub fn was_trained_on(&self, model: &str) -> bool {
        self.base.as_deref().is_some_and(|base| bare_name(base) == bare_name(model))
    }
}

fn spread(weights: Vec<WeightId>) -> impl Iterator<Item = WeightId> {
    let stride = weights.len().div_ceil(SAMPLED_WEIGHTS).max(1);
    weights.into_iter().step_by(stride)
}

impl Checkpoint {
    /// What [`SAMPLE`] holds, by slot name.
    pub(super) fn base_sample(&self, adapter: &Adapter) -> Result<BTreeMap<&str, Excerpt>> {
        let mut matrices: Vec<_> = adapter.factors.iter().map(|factors| factors.weight).collect();
        matrices.sort_unstable();
        let all = (0..self.graph.weights().len()).map(WeightId::from_index);
        let gains = all.filter(|&weight| self.graph.weight(weight).role == WeightRole::Gain).collect();
        let named = |weight| Ok((self.graph.weight(weight).name.as_str(), self.excerpt(weight)?));
        spread(matrices).chain(spread(gains)).map(named).collect()
    }

    /// In transformers' order of columns. The first row is the same in every layout.
    fn excerpt(&self, weight: WeightId) -> Result<Excerpt> {
        let tensor = self.weights.tensor(self.graph.weight(weight))?;
        let row = tensor.decode_row(0);
        let mut values = row.clone();
        let mut slots = self.modules().into_iter().flat_map(|module| module.slots);
        if let Some(slot) = slots.find(|slot| slot.weight == weight) {
            slot.columns.iter().zip(row).for_each(|(&column, value)| values[column] = value);
        }
        values.truncate(SAMPLED_COLUMNS);
        Ok(Excerpt { quantised: tensor.format.is_quantised(), values })
    }

    /// Refuses a model that the folder's sample shows to be another. With no sample, it warns of another name.
    pub(super) fn check_base(&self, folder: &Path, trained_on: Option<&str>) -> Result<()> {
        let path = folder.join(SAMPLE);
        if !files::present(&path) {
            if let Some(name) = trained_on.filter(|name| bare_name(name) != bare_name(&self.name)) {
                tracing::warn!(
                    "{}: was trained on {name}, and is being applied to {}; unless those are one model, {OTHER_BASE}",
                    folder.display(),
                    self.name
                );
            }
            return Ok(());
        }
        let sample: BTreeMap<String, Excerpt> = serde_json::from_str(&files::read_text(&path)?)
            .map_err(|error| Error::file(&path, format!("is damaged ({error}); remove it")))?;
        for (name, then) in sample {
            let index = self.graph.weights().iter().position(|spec| spec.name == name);
            let now = index.map(|index| self.excerpt(WeightId::from_index(index))).transpose()?;
            if !now.is_some_and(|now| are_copies(&then.values, &now.values, then.quantised || now.quantised)) {
                let base = trained_on.unwrap_or("another model");
                let problem = format!("was trained on {base}, whose {name} is not that of {}", self.name);
                let anyway = format!("or remove {} to apply it to this one all the same", path.display());
                return Err(Error::file(folder, format!("{problem}; {OTHER_BASE}, {anyway}")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_outlasts_its_owner_and_format_and_tells_a_base_from_its_twin() {
        for name in [
            "Qwen/Qwen2.5-0.5B-Instruct@refs/pr/1",
            "Qwen/Qwen2.5-0.5B-Instruct",
            "unsloth/qwen2.5-0.5b-instruct-unsloth-bnb-4bit",
            "Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q4_K_M",
            "models/qwen2.5-0.5b-instruct-q4_k_m.gguf",
            "Qwen2.5-0.5B-Instruct.BF16.gguf",
            "./Qwen2.5-0.5B-Instruct/",
            "hub/models--Qwen--Qwen2.5-0.5B-Instruct/snapshots/7ae5576",
        ] {
            assert_eq!(bare_name(name), "qwen2505binstruct", "{name}");
        }
        assert_eq!(bare_name("Qwen/Qwen2.5-0.5B"), "qwen2505b");
    }
}
