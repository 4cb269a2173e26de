//! A model as the headers of its files describe it: the config, and a tensor for each weight.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytes::Bytes;
use soliton_graph::{Format, WeightSpec};

use super::architecture::{PREDICTION_LAYERS, RopeFactors};
use super::config::{self, HEAD_SIZES};
use super::header::{Entry, Header};
use super::names::{self, EMBEDDING, HEAD, ROPE_FACTORS};
use super::{ollama, parts};
use crate::family::Config;
use crate::files::CONVERT_AGAIN;
use crate::layout::{self, Style};
use crate::mapped::Region;
use crate::settings::Settings;
use crate::{Error, Result, mtp};

/// Tensors of a block that some converters write as one, with the parts in the order of its outputs. In a recurrent
/// block `attn_qkv` is a weight of its own.
const STACKS: [(&str, &[&str]); 4] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

/// These say how llama.cpp may round a matrix's input, or the cache. Neither is rounded so here.
const ACTIVATION_SCALES: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

/// Every tensor is used, and has the shape that its use needs.
pub struct Outline {
    /// As a `config.json`. Both this and `config` lack the RoPE factors, which are data.
    pub settings: Settings,
    pub config: Config,
    /// By the names of [`layout::tensors`].
    pub weights: HashMap<String, StoredTensor>,
    pub rope_factors: Option<(StoredTensor, RopeFactors)>,
}

pub struct StoredTensor {
    /// Which of the headers.
    pub part: usize,
    /// Its bytes, in order. There are several runs only for experts that are stacked with others.
    pub runs: Vec<Range<usize>>,
    pub format: Format,
    /// See [`names::is_interleaved`].
    pub interleaved: bool,
    /// What multiplies an NVFP4 matrix, or each of its experts.
    pub scales: Option<Box<StoredTensor>>,
}

impl Outline {
    /// `parts` are those of a split file in order, or just one.
    pub fn of(parts: &[Header]) -> Result<Self> {
        let metadata = &parts[0].metadata;
        let (architecture, mut settings) = config::model(metadata)?;
        let mut tensors = Tensors::gather(parts)?;

        let has = |name: &str| tensors.unclaimed.contains_key(name);
        settings.set("tie_word_embeddings", (!has(HEAD)).into());
        settings.set("attention_bias", has("blk.0.attn_output.bias").into());
        settings.set("mlp_bias", has("blk.0.ffn_down.bias").into());
        if settings.value("vocab_size").is_none() {
            let (_, embedding) = tensors.unclaimed.get(EMBEDDING).ok_or_else(|| tensors.missing(EMBEDDING))?;
            settings.set("vocab_size", embedding.shape.first().copied().into());
        }
        let own = metadata.below(architecture.id());
        (architecture.read)(&mut settings, &own, &has)?;
        let mut config = Config::from_settings(&settings)?;
        (architecture.adjust)(&mut config, &own)?;
        let head_dim = config.full.heads.dim;
        let mut sizes = HEAD_SIZES.into_iter().zip([head_dim, 2 * config.full.rope.rotary.frequencies.len()]);
        if let Some((key, _)) = sizes.find(|&(key, wanted)| own.value(key).is_some_and(|size| size != wanted)) {
            return Err(own.unsupported(key, format!("only the size of a key head, {head_dim}, is supported")));
        }

        let weights = tensors.claim_all(&config, &layout::tensors(&config))?;
        tensors.drop_unused(&config, &own)?;
        let rope_factors = match architecture.rope_factors.filter(|_| tensors.unclaimed.contains_key(ROPE_FACTORS)) {
            Some(apply) => Some((tensors.claim(ROPE_FACTORS, &[head_dim / 2])?, apply)),
            None => None,
        };
        if let Some((name, &(part, _))) = tensors.unclaimed.first_key_value() {
            let problem = format!("the {} architecture has no place for the tensor {name:?}", architecture.id());
            let problem = format!("{problem}, and leaving it out may change the results; use another model");
            return Err(Error::unsupported(parts[part].metadata.path(), problem));
        }
        Ok(Self { settings, config, weights, rope_factors })
    }
}

/// Where these parts of a file hold the MTP layer of a model with this config.
pub fn mtp_places(parts: &[Header], config: &Config) -> Result<HashMap<String, StoredTensor>> {
    let mut tensors = Tensors::gather(parts)?;
    if !tensors.unclaimed.contains_key(&names::tensor_name(config, "mtp.fc.weight")) {
        return Err(mtp::absent(parts[0].metadata.path()));
    }
    tensors.claim_all(config, &mtp::tensors(config))
}

impl StoredTensor {
    /// `files` has one for each header.
    pub fn bytes(&self, files: &[Region]) -> Bytes {
        Region::joined(&self.runs.iter().map(|run| files[self.part].part(run.clone())).collect::<Vec<_>>())
    }
}

struct Tensors<'a> {
    parts: &'a [Header],
    unclaimed: BTreeMap<String, (usize, &'a Entry)>,
}

impl<'a> Tensors<'a> {
    fn gather(parts: &'a [Header]) -> Result<Self> {
        const TOTAL: &str = "split.tensors.count";
        const REMEDY: &str = "use the parts of one model";
        let total = parts.iter().map(|header| header.tensors.len()).sum();
        let mut unclaimed = BTreeMap::new();
        for (part, Header { metadata, tensors }) in parts.iter().enumerate() {
            for (key, wanted) in [("split.no", part), ("split.count", parts.len()), (TOTAL, total)] {
                if parts.len() > 1 && metadata.value(key).is_none_or(|value| value != wanted) {
                    return Err(metadata.invalid(key, format!("{wanted}; {REMEDY}")));
                }
            }
            for entry in tensors {
                let Some(name) = ollama::text_name(&entry.name) else { continue };
                if ACTIVATION_SCALES.iter().any(|end| name.ends_with(end)) {
                    continue;
                }
                if unclaimed.insert(name, (part, entry)).is_some() {
                    let problem = format!("holds the tensor {:?}, as an earlier part does; {REMEDY}", entry.name);
                    return Err(Error::file(metadata.path(), problem));
                }
            }
        }
        Ok(Self { parts, unclaimed })
    }

    /// Gives their places by their own names.
    fn claim_all(&mut self, config: &Config, specs: &[WeightSpec]) -> Result<HashMap<String, StoredTensor>> {
        let name = |spec: &WeightSpec| names::tensor_name(config, &spec.name);
        let shapes =
            specs.iter().map(|spec| (name(spec), layout::shape(spec, Style::Gguf, config.expert_count()))).collect();
        // An MTP layer is one block more.
        let mut unstacked = self.unstack(config.layers.len() + 1, &shapes)?;
        let place = |spec: &WeightSpec| {
            let name = name(spec);
            let place = unstacked.remove(&name).map_or_else(|| self.claim(&name, &shapes[&name]), Ok)?;
            Ok((spec.name.clone(), StoredTensor { interleaved: names::is_interleaved(config, spec), ..place }))
        };
        let mut places: HashMap<_, _> = specs.iter().map(place).collect::<Result<_>>()?;
        // These come last, since Gemma 4 has a weight of that name, which converters multiply by them.
        for spec in specs {
            let scales = names::scales_of(&name(spec));
            let place = places.get_mut(&spec.name).expect("each has just been claimed");
            if place.format == Format::Nvfp4 && self.unclaimed.contains_key(&scales) {
                let experts = if spec.name.contains(layout::EXPERTS) { config.expert_count() } else { 1 };
                place.scales = Some(Box::new(self.claim(&scales, &[experts])?));
            }
        }
        Ok(places)
    }

    /// Those that the family does not read, and the blocks for multi-token prediction.
    fn drop_unused(&mut self, config: &Config, own: &Settings) -> Result<()> {
        for name in (config.family.storage.unused)(config) {
            self.unclaimed.remove(&names::tensor_name(config, &name));
        }
        let layers = config.layers.len();
        let idle = layers..layers + own.count(PREDICTION_LAYERS, 0..=u32::MAX as usize)?.unwrap_or(0);
        let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        self.unclaimed.retain(|name, _| block(name).is_none_or(|block: usize| !idle.contains(&block)));
        Ok(())
    }

    /// Claims the [`STACKS`] that are there, and names their parts. `shapes` has each tensor that the model needs.
    fn unstack(
        &mut self,
        layers: usize,
        shapes: &HashMap<String, Vec<usize>>,
    ) -> Result<HashMap<String, StoredTensor>> {
        let mut places = HashMap::new();
        for layer in 0..layers {
            for (stack, modules) in STACKS {
                for kind in ["weight", "bias"] {
                    let name = |module: &str| format!("blk.{layer}.{module}.{kind}");
                    let parts: Option<Vec<_>> = modules.iter().map(|part| shapes.get_key_value(&name(part))).collect();
                    if let Some(parts) = parts.filter(|_| self.unclaimed.contains_key(&name(stack))) {
                        places.extend(self.claim_stack(&name(stack), &parts)?);
                    }
                }
            }
        }
        Ok(places)
    }

    fn claim_stack(&mut self, name: &str, parts: &[(&String, &Vec<usize>)]) -> Result<Vec<(String, StoredTensor)>> {
        // Each expert has its own rows of every part.
        let axis = usize::from(name.contains("_exps."));
        let mut shape = parts[0].1.clone();
        shape[axis] = parts.iter().map(|(_, shape)| shape[axis]).sum();
        let stack = self.claim(name, &shape)?;
        let whole = &stack.runs[0];
        let expert_bytes = whole.len() / shape[..axis].iter().product::<usize>();
        let output_bytes = expert_bytes / shape[axis];
        let mut end = 0;
        let place = |(name, shape): &(&String, &Vec<usize>)| {
            let start = end;
            end += shape[axis] * output_bytes;
            let runs = whole.clone().step_by(expert_bytes).map(|expert| expert + start..expert + end).collect();
            (name.to_string(), StoredTensor { runs, scales: None, ..stack })
        };
        Ok(parts.iter().map(place).collect())
    }

    fn claim(&mut self, name: &str, shape: &[usize]) -> Result<StoredTensor> {
        let (part, entry) = self.unclaimed.remove(name).ok_or_else(|| self.missing(name))?;
        let path = self.parts[part].metadata.path();
        // In GGUF, an outer dimension of 1 is the same as none.
        let stored = entry.shape.iter().copied().skip_while(|&size| size == 1);
        if !stored.eq(shape.iter().map(|&size| size as u64).skip_while(|&size| size == 1)) {
            let problem = format!("{name} has shape {:?}, but the metadata needs {shape:?}", entry.shape);
            return Err(Error::file(path, format!("{problem}; {CONVERT_AGAIN}")));
        }
        if shape.len() == 1 && entry.format.is_quantised() {
            let problem = format!("{name} is {}, but only matrices may be quantised", entry.format.name());
            return Err(Error::unsupported(path, format!("{problem}; convert the model again")));
        }
        let bytes = entry.bytes.start as usize..entry.bytes.end as usize;
        Ok(StoredTensor { part, runs: vec![bytes], format: entry.format, interleaved: false, scales: None })
    }

    fn missing(&self, name: &str) -> Error {
        let path = self.parts[0].metadata.path();
        let is_accessory = path.file_name().is_some_and(|name| parts::is_accessory(&name.to_string_lossy()));
        let remedy =
            if is_accessory { "by its name it only goes with a model, so give that model" } else { CONVERT_AGAIN };
        Error::file(path, format!("has no tensor {name}; {remedy}"))
    }
}
