//! Writing the folder that PEFT loads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use soliton_graph::WeightId;

use super::base::SAMPLE;
use super::modules::{HEAD, Module, STACKS, TABLE};
use super::options::{PARAMETERS, TOKEN_INDICES, VERSION};
use super::{Adapter, CONFIG, EXPERTS_SINCE, FACTORS, Factors, INNER, PREFIX, TOKEN_ROWS, WEIGHTS};
use crate::{Checkpoint, Error, Result, files};

impl Checkpoint {
    /// Makes `folder`, with the same bytes for the same adapter. It is not atomic.
    pub fn export_adapter(&self, adapter: &Adapter, folder: &Path) -> Result<()> {
        let by_weight = adapter.factors.iter().map(|factors| (factors.weight, factors)).collect();
        let modules = self.modules();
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
        // PEFT would also find a kind among the experts' parameters, or in a vision tower.
        let by_kind = in_every_layer && !self.is_multimodal() && modules.iter().all(|module| module.experts.is_none());
        let names = |stacked: bool| -> Vec<_> {
            let modules = joined.iter().filter(|(module, _)| module.experts.is_some() == stacked);
            modules.map(|(module, _)| self.full_name(&module.name)).collect()
        };
        config["target_modules"] = if by_kind { json!(kinds) } else { json!(names(false)) };
        let stacks = names(true);
        if !stacks.is_empty() {
            config[PARAMETERS] = json!(stacks);
            config[VERSION] = EXPERTS_SINCE.map(|part| part.to_string()).join(".").into();
        }

        let mut tensors = Vec::new();
        for (module, Factors { rank, alpha, a, b, .. }) in &joined {
            let name = self.full_name(&module.name);
            if (*rank, *alpha) != (usual.rank, usual.alpha) {
                config["rank_pattern"][&name] = json!(rank);
                config["alpha_pattern"][&name] = number(*alpha);
            }
            let holder = match (name.strip_suffix(STACKS[0]), name.strip_suffix(STACKS[1])) {
                (Some(scope), _) if stacks.contains(&format!("{scope}{}", STACKS[1])) => format!("{scope}{INNER}"),
                (Some(scope), _) | (_, Some(scope)) if module.experts.is_some() => scope.into(),
                _ => name,
            };
            let ranks = rank * module.experts.unwrap_or(1);
            for (end, shape, numbers) in
                [(FACTORS[0], [ranks, module.columns], a), (FACTORS[1], [module.rows, ranks], b)]
            {
                tensors.push((format!("{PREFIX}{holder}{end}"), shape, to_bytes(numbers)));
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
            tensors.push((
                format!("{PREFIX}{}{TOKEN_ROWS}", self.full_name(module)),
                shape,
                to_bytes(rows.values().flatten()),
            ));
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

/// The factors of a module's slots as one pair, in PEFT's layout. Slots that do not share `a` each get ranks of
/// their own.
fn join(module: &Module, adapted: &BTreeMap<WeightId, &Factors>) -> Option<Factors> {
    let parts: Vec<_> = module.slots.iter().filter_map(|slot| Some((slot, *adapted.get(&slot.weight)?))).collect();
    let first = parts.first()?.1;
    let shared = parts.iter().all(|(_, factors)| factors.a == first.a);
    let rank = if shared { first.rank } else { parts.iter().map(|(_, factors)| factors.rank).sum() };
    let experts = module.experts.unwrap_or(1);
    let (mut a, mut b) = (vec![0.0; experts * rank * module.columns], vec![0.0; module.rows * rank * experts]);
    let mut start = 0;
    for (slot, factors) in parts {
        assert_eq!(factors.scale(), first.scale(), "a module has one scale");
        for (at, from) in factors.a.chunks(module.columns).enumerate() {
            let (index, expert) = (start + at / experts, at % experts);
            let to = &mut a[(expert * rank + index) * module.columns..];
            slot.columns.iter().zip(from).for_each(|(&column, &value)| to[column] = value);
        }
        for (at, from) in factors.b.chunks(factors.rank).enumerate() {
            let (expert, row) = (at / slot.rows.len(), slot.rows[at % slot.rows.len()]);
            let to = b[(row * rank + start) * experts + expert..].iter_mut().step_by(experts);
            to.zip(from).for_each(|(to, &value)| *to = value);
        }
        start += if shared { 0 } else { factors.rank };
    }
    Some(Factors { weight: first.weight, rank, alpha: first.alpha * (rank as f32 / first.rank as f32), a, b })
}
