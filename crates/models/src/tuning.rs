//! What training needs of a checkpoint: its graph, a start from scratch, and facts about its text.

use std::f64::consts::TAU;
use std::sync::Arc;

use soliton_graph::random::hash;
use soliton_graph::{Format, Graph, SourceError, Tensor, TensorSource, TokenId, WeightRole, WeightSpec};

use crate::family::config::mistral::BETA;
use crate::family::gemma4;
use crate::{Checkpoint, Error, Result};

/// transformers' default.
const ROUTER_LOSS: f64 = 0.001;

impl Checkpoint {
    /// Refuses sequences that are longer than the graph has the equations for.
    pub fn check_sequence(&self, seq: usize) -> Result<()> {
        let Some(limit) = self.context_limit.filter(|&limit| seq > limit) else { return Ok(()) };
        let problem = format!("scales its queries after {limit} tokens (\"{BETA}\"), which is not supported");
        Err(Error::unsupported(self.name.as_ref(), format!("{problem}; give a --seq of at most {limit}")))
    }

    /// The graph, with the routers' auxiliary loss if the config asks for it. Gemma 4 has none.
    pub fn training_graph(&self) -> Result<Graph> {
        let mut graph = self.graph.clone();
        if graph.expert_stacks().next().is_some() && self.family != gemma4::FAMILY.name {
            let settings = self.settings()?;
            if settings.flag("output_router_logits", false)? {
                graph.router_loss = settings.number("router_aux_loss_coef", 0.0..=1e3)?.unwrap_or(ROUTER_LOSS) as f32;
            }
        }
        Ok(graph)
    }

    /// Replaces the weights with f32 ones that are drawn as transformers draws a new model's.
    pub fn initialise(&mut self, seed: u64) -> Result<()> {
        let deviation = self.settings()?.number("initializer_range", 0.0..=1e3)?.unwrap_or(0.02);
        self.weights = Arc::new(Initial { seed, deviation });
        self.random_weights = false;
        Ok(())
    }

    /// The token that ends a document.
    pub fn eos(&self) -> Option<TokenId> {
        let named = || self.tokenizer().ok()?.token_id(self.tokenizer_config.token("eos_token")?);
        named().filter(|token| self.end_tokens.contains(token)).or(self.end_tokens.first().copied())
    }

    /// All that decides which tokens a text or a conversation becomes.
    pub fn text_identity(&self) -> Result<String> {
        let tokenizer = self.tokenizer().ok().map(|tokenizer| tokenizer.to_json()).transpose()?.unwrap_or_default();
        let templates = self.chat_template().ok().map(|template| template.sources());
        Ok(format!("{:?}{tokenizer}", (templates, &self.tokenizer_config.named, &self.end_tokens)))
    }
}

/// PEFT's first factor, `rank` by the matrix's columns; a stack of experts needs as many ranks for each. The second
/// starts as zeros.
pub fn initial_lora_a(seed: u64, spec: &WeightSpec, rank: usize) -> Vec<f32> {
    let (key, bound) = (key(!seed, spec), (spec.columns as f64).sqrt().recip());
    (0..rank * spec.columns).map(|index| ((2.0 * unit(hash(key, index as u64)) - 1.0) * bound) as f32).collect()
}

fn key(seed: u64, spec: &WeightSpec) -> u64 {
    spec.name.bytes().fold(seed, |key, byte| hash(key, byte.into()))
}

/// From the low 32 bits: above 0, and below 1.
fn unit(bits: u64) -> f64 {
    (f64::from(bits as u32) + 0.5) / 2f64.powi(32)
}

struct Initial {
    seed: u64,
    deviation: f64,
}

impl TensorSource for Initial {
    fn format(&self, _: &WeightSpec) -> std::result::Result<Format, SourceError> {
        Ok(Format::F32)
    }

    fn tensor(&self, spec: &WeightSpec) -> std::result::Result<Tensor, SourceError> {
        let key = key(self.seed, spec);
        let normal = |bits: u64| self.deviation * (-2.0 * unit(bits).ln()).sqrt() * (TAU * unit(bits >> 32)).cos();
        let part = spec.name.split_once(".linear_attn.").map(|(_, part)| part);
        let draw = |bits: u64| match (spec.role, part) {
            (WeightRole::Matrix, _) | (_, Some("conv1d.weight")) => normal(bits),
            (_, Some("A_log")) => (0.01 + 15.99 * unit(bits)).ln(),
            (WeightRole::Gain, _) | (_, Some("dt_bias")) => 1.0,
            (WeightRole::Bias, _) => 0.0,
        };
        Tensor::from_rows(Format::F32, spec.rows, spec.columns, |row, values, bytes| {
            let key = hash(key, row as u64);
            values.iter_mut().zip(0..).for_each(|(value, column)| *value = draw(hash(key, column)) as f32);
            Format::F32.encode(values, bytes);
            Ok(())
        })
    }
}
