//! transformers' linear modules, and where their rows and columns are in a graph's slots.

use soliton_graph::blocks::{Block, Body};
use soliton_graph::{Graph, Op, Pairing, Recurrence, WeightId, WeightSpec};

use crate::convert::pairing::old_head;
use crate::family::{gpt_oss, granite};
use crate::layout::{GATE, QUERY};
use crate::{Checkpoint, Error, Result};

pub const TABLE: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head";
const ALL_LINEAR: &str = "all-linear";

/// The module that holds a layer's experts, and its two parameters.
pub const EXPERTS: &str = ".experts";
pub const STACKS: [&str; 2] = [".gate_up_proj", ".down_proj"];

/// The wrappers whose causal model is the multimodal one, which has the text model in a scope of its own.
const MULTIMODAL: [&str; 3] = ["gemma4", "gemma4_unified", "mistral3"];
/// Granite 4, which has its own names for an FFN, and one matrix for its gate and its up.
const FUSED_FFNS: &str = "granitemoehybrid";

/// A linear module, or a parameter that holds a matrix for each expert.
pub struct Module {
    /// Such as `model.layers.0.mlp.up_proj`.
    pub name: String,
    /// Of one expert, if it has `experts`.
    pub rows: usize,
    pub columns: usize,
    pub experts: Option<usize>,
    /// Two for a gate that is stored with its query or its up, and otherwise one.
    pub slots: Vec<Slot>,
}

pub struct Slot {
    pub weight: WeightId,
    /// The module's row for each of the slot's, and its column likewise.
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}

impl Module {
    /// Such as `up_proj`.
    pub fn kind(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or(&self.name)
    }

    pub fn is_head(&self) -> bool {
        self.name == HEAD
    }

    fn has(&self, weight: WeightId) -> bool {
        self.slots.iter().any(|slot| slot.weight == weight)
    }
}

impl Checkpoint {
    /// As transformers has them for these files. A head that is the embedding table is not one.
    pub(super) fn modules(&self) -> Vec<Module> {
        self.modules_with(self.wrapper.as_deref() == Some(FUSED_FFNS))
    }

    /// Those, and any that another copy of the model may have in their place.
    pub(super) fn all_modules(&self) -> Vec<Module> {
        let mut modules = self.modules_with(false);
        if self.family == granite::FAMILY.name {
            modules.extend(self.modules_with(true));
        }
        modules
    }

    /// A module's name in the model that transformers makes of these files.
    pub(super) fn full_name(&self, module: &str) -> String {
        match module.strip_prefix("model.") {
            Some(rest) if self.is_multimodal() => format!("model.language_model.{rest}"),
            _ => module.into(),
        }
    }

    pub(super) fn is_multimodal(&self) -> bool {
        self.wrapper.as_deref().is_some_and(|wrapper| MULTIMODAL.contains(&wrapper))
    }

    fn blocks(&self) -> Vec<Block> {
        self.graph.decoder().expect("every family is made of blocks").blocks
    }

    fn modules_with(&self, fused_ffns: bool) -> Vec<Module> {
        let graph = &self.graph;
        let is_table = |weight| graph.nodes().iter().any(|node| node.op == Op::Embedding { table: weight });
        let linears = graph.nodes().iter().filter_map(|node| match node.op {
            Op::Linear { weight, .. } if !is_table(weight) && !graph.weight(weight).name.contains(GATE) => Some(weight),
            _ => None,
        });
        let mut modules: Vec<_> = linears.map(|weight| module(graph, weight)).collect();
        for block in self.blocks() {
            let down = block.out.weight;
            let scope = graph.weight(down).name.trim_end_matches(".down_proj.weight");
            let (names, [gate, up], experts) = match block.body {
                Body::Experts(body) => {
                    let names = STACKS.map(|stack| format!("{scope}{stack}"));
                    (names, [body.gate.weight, body.up.weight], Some(body.router.routing.experts))
                }
                Body::Ffn { gate, up, .. } if fused_ffns => {
                    let names =
                        ["input", "output"].map(|end| scope.replace("mlp", &format!("shared_mlp.{end}_linear")));
                    (names, [gate.weight, up.weight], None)
                }
                _ => continue,
            };
            modules.retain(|module| ![gate, up, down].into_iter().any(|weight| module.has(weight)));
            let interleaved = self.family == gpt_oss::FAMILY.name;
            let stacks = names.into_iter().zip([vec![gate, up], vec![down]]);
            modules.extend(stacks.map(|(name, weights)| stack(graph, name, &weights, experts, interleaved)));
        }
        modules
    }
}

/// Weights of one shape, whose rows follow each other's, or if they are `interleaved` take turns.
fn stack(graph: &Graph, name: String, weights: &[WeightId], experts: Option<usize>, interleaved: bool) -> Module {
    let &WeightSpec { rows, columns, .. } = graph.weight(weights[0]);
    let rows = rows / experts.unwrap_or(1);
    let slot = |(index, &weight): (usize, &WeightId)| {
        let place = |row| if interleaved { row * weights.len() + index } else { index * rows + row };
        Slot { weight, rows: (0..rows).map(place).collect(), columns: (0..columns).collect() }
    };
    Module { name, rows: rows * weights.len(), columns, experts, slots: weights.iter().enumerate().map(slot).collect() }
}

fn module(graph: &Graph, weight: WeightId) -> Module {
    let WeightSpec { name, rows, columns, .. } = graph.weight(weight);
    let mut slots = vec![Slot { weight, rows: (0..*rows).collect(), columns: (0..*columns).collect() }];
    let gate_name = name.contains(QUERY).then(|| name.replace(QUERY, GATE));
    if let Some(gate) = graph.weights().iter().position(|spec| Some(&spec.name) == gate_name.as_ref()) {
        let dim = graph.kv_layers()[0].heads.dim;
        let half = |weight, start| {
            let rows = (0..*rows).map(|row| row / dim * 2 * dim + start + row % dim).collect();
            Slot { weight, rows, columns: (0..*columns).collect() }
        };
        slots = vec![half(weight, 0), half(WeightId::from_index(gate), dim)];
    } else if let Some((_, part)) = name.split_once(".linear_attn.")
        && let Some(&shape) = graph.recurrences().first().filter(|shape| shape.pairing == Pairing::Tiled)
    {
        let heads = match part {
            "out_proj.weight" => &mut slots[0].columns[..],
            "in_proj_qkv.weight" => &mut slots[0].rows[shape.value_column()..],
            _ => &mut slots[0].rows[..],
        };
        let (first, size) = (heads[0], heads.len() / shape.value_heads);
        let grouped = Recurrence { pairing: Pairing::Grouped, ..shape };
        for (at, place) in heads.iter_mut().enumerate() {
            *place = first + old_head(grouped, at / size) * size + at % size;
        }
    }
    Module {
        name: name.trim_end_matches(".weight").into(),
        rows: rows * slots.len(),
        columns: *columns,
        experts: None,
        slots,
    }
}

impl Checkpoint {
    /// The slots of the modules whose names end in one of `names`, as with PEFT's `target_modules`. None, or
    /// `all-linear`, means every projection but the routed experts', and `experts` means those. The head and the
    /// routers are never targets.
    pub fn lora_targets(&self, names: &[String]) -> Result<Vec<WeightId>> {
        let mut modules = self.modules();
        for block in self.blocks() {
            if let Body::Experts(body) = block.body {
                modules.retain(|module| !module.has(body.router.projection.weight));
            }
        }
        modules.retain(|module| !module.is_head());
        let slots = || modules.iter().flat_map(|module| module.slots.iter().map(move |slot| (module, slot.weight)));
        let matches = |(module, weight): (&Module, WeightId), name: &str| {
            let ends_in_name = |whole: &str| whole == name || whole.ends_with(&format!(".{name}"));
            let slot = self.graph.weight(weight).name.trim_end_matches(".weight");
            let is_named =
                ends_in_name(&module.name) || !slot.ends_with(GATE.trim_end_matches('.')) && ends_in_name(slot);
            is_named || name == if module.experts.is_some() { "experts" } else { ALL_LINEAR }
        };
        let names: Vec<_> =
            if names.is_empty() { vec![ALL_LINEAR] } else { names.iter().map(|name| name.trim()).collect() };
        if let Some(name) = names.iter().find(|name| !slots().any(|slot| matches(slot, name))) {
            let mut kinds: Vec<_> = modules.iter().map(Module::kind).collect();
            kinds.extend(modules.iter().find_map(|module| module.experts).map(|_| "experts"));
            kinds.sort_unstable();
            kinds.dedup();
            return Err(Error::Unsupported(format!(
                "--lora-targets: {} has no projection {name:?}; choose from {}, or give --lora 0 in its place",
                self.name,
                kinds.join(", ")
            )));
        }
        let targets = slots().filter(|&slot| names.iter().any(|name| matches(slot, name)));
        let mut weights: Vec<_> = targets.map(|(_, weight)| weight).collect();
        weights.sort_unstable();
        Ok(weights)
    }
}
