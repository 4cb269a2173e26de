//! Writing the folder that PEFT loads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use soliton_graph::WeightId;

use super::base::SAMPLE;
use super::modules::{self, HEAD, Module, TABLE};
use super::options::TOKEN_INDICES;
use super::{Adapter, CONFIG, FACTORS, Factors, PREFIX, TOKEN_ROWS, WEIGHTS};
use crate::{Checkpoint, Error, Result, files};

impl Checkpoint {
    /// Makes `folder`, with the same bytes for the same adapter. It is not atomic.
    pub fn export_adapter(&self, adapter: &Adapter, folder: &Path) -> Result<()> {
        let by_weight = adapter.factors.iter().map(|factors| (factors.weight, factors)).collect();
        let modules = modules::of(&self.graph);
        let joined: Vec<_> = modules.iter().filter_map(|module| Some((module, join(module, &by_weight)?))).collect();
        let usual = adapter.factors.first().expect("an adapter adapts something");

        // PEFT keeps a hub id's revision apart.
        let pinned = self.name.split_once('@').filter(|_| !Path::new(&self.name).exists());
        let base = pinned.map_or(&*self.name, |(id, _)| id);
        let mut config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": true,
            "r": usual.rank, "lora_alpha": number(usual.alpha), "lora_dropout": 0.0, "bias": "none",
            "rank_pattern": {}, "alpha_pattern": {},
        });
        if let Some((_, revision)) = pinned {
            config["revision"] = revision.into();
        }
        let kinds: BTreeSet<_> = joined.iter().map(|(module, _)| module.kind()).collect();
        let in_every_layer = modules.iter().filter(|module| kinds.contains(module.kind())).count() == joined.len();
        let names = joined.iter().map(|(module, _)| module.name);
        config["target_modules"] = if in_every_layer { json!(kinds) } else { names.collect() };

        let mut tensors = Vec::new();
        for (module, Factors { rank, alpha, a, b, .. }) in &joined {
            if (*rank, *alpha) != (usual.rank, usual.alpha) {
                config["rank_pattern"][module.name] = json!(rank);
                config["alpha_pattern"][module.name] = number(*alpha);
            }
            for (end, shape, numbers) in
                [(FACTORS[0], [*rank, module.columns], a), (FACTORS[1], [module.rows, *rank], b)]
            {
                tensors.push((format!("{PREFIX}{}{end}", module.name), shape, to_bytes(numbers)));
            }
        }
        let [table, head] = self.vocabulary_weights();
        for (&weight, rows) in &adapter.token_rows {
            let (module, key) = if weight == table { (TABLE, "embed_tokens") } else { (HEAD, HEAD) };
            let tokens: Value = rows.keys().map(|token| token.0).collect();
            // PEFT has a tied head follow the table.
            if table == head {
                config[TOKEN_INDICES] = tokens;
            } else {
                config[TOKEN_INDICES][key] = tokens;
            }
            let shape = [rows.len(), self.graph.weight(weight).columns];
            tensors.push((format!("{PREFIX}{module}{TOKEN_ROWS}"), shape, to_bytes(rows.values().flatten())));
        }
        let views = tensors.iter().map(|(name, shape, bytes)| {
            (name, TensorView::new(Dtype::F32, shape.into(), bytes).expect("factors have their matrix's shape"))
        });
        let weights = safetensors::serialize(views, Some([("format".into(), "pt".into())].into()))
            .map_err(|error| Error::file(folder, format!("cannot be written: {error}")))?;

        // A base model's own end tokens lack the one that the adapter has learnt to end its turn with.
        let ends: Vec<_> = self.end_tokens.iter().map(|token| token.0).collect();
        let texts = [
            (CONFIG, format!("{config:#}\n")),
            (files::GENERATION_CONFIG, format!("{:#}\n", json!({"eos_token_id": ends}))),
            (SAMPLE, serde_json::to_string(&self.base_sample(adapter)?).expect("a sample is JSON") + "\n"),
        ];
        fs::create_dir(folder)
            .and_then(|()| {
                texts.iter().try_for_each(|(name, text)| files::write_new(&folder.join(name), text.as_bytes()))
            })
            .and_then(|()| files::write_new(&folder.join(WEIGHTS), &weights))
            .map_err(|error| Error::Io(format!("{}: cannot be written: {error}", folder.display())))
    }
}

fn to_bytes<'a>(numbers: impl IntoIterator<Item = &'a f32>) -> Vec<u8> {
    numbers.into_iter().flat_map(|number| number.to_le_bytes()).collect()
}

/// PEFT's alpha is usually a whole number, and some readers take no other.
fn number(alpha: f32) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }
}

/// The factors of a module's slots as one pair, in the module's layout. Slots that do not share `a` each get ranks of
/// their own.
fn join(module: &Module<'_>, adapted: &BTreeMap<WeightId, &Factors>) -> Option<Factors> {
    let parts: Vec<_> = module.slots.iter().filter_map(|slot| Some((slot, *adapted.get(&slot.weight)?))).collect();
    let first = parts.first()?.1;
    let shared = parts.iter().all(|(_, factors)| factors.a == first.a);
    let rank = if shared { first.rank } else { parts.iter().map(|(_, factors)| factors.rank).sum() };
    let (mut a, mut b, mut start) = (vec![0.0; rank * module.columns], vec![0.0; module.rows * rank], 0);
    for (slot, factors) in parts {
        assert_eq!(factors.scale(), first.scale(), "a module has one scale");
        for (to, from) in a.chunks_mut(module.columns).skip(start).zip(factors.a.chunks(module.columns)) {
            slot.columns.iter().zip(from).for_each(|(&column, &value)| to[column] = value);
        }
        for (&row, from) in slot.rows.iter().zip(factors.b.chunks(factors.rank)) {
            b[row * rank + start..][..factors.rank].copy_from_slice(from);
        }
        start += if shared { 0 } else { factors.rank };
    }
    Some(Factors { weight: first.weight, rank, alpha: first.alpha * (rank as f32 / first.rank as f32), a, b })
}
