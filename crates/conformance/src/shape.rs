//! Descriptions of small models, by hand or from a seed.

use soliton_graph::random::hash;
use soliton_graph::{Activation, CacheFormat, EXPERT_GRAIN, Format, Heads, Home, Pairing, Recurrence};

use crate::{Mixture, SharedExpert};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    Attention,
    /// Attention with [`Shape::global_heads`], and no window.
    Global,
    /// Attention over the layer of the cache with this number, which an earlier block appends to.
    Shared(usize),
    FeedForward,
    /// Gates the per-layer input with this number. It has no norm before it.
    LayerInput(usize),
    /// A convolution, the delta rule and a gated norm.
    Delta,
    /// See [`Shape::mixture`].
    Experts,
}

/// What is added to the random `log_rate` and `step_bias` of each value head in turn. With nothing added, a state
/// halves with every token, which would hide a fault in all but the last few.
pub type Decay = &'static [[f32; 2]];

/// The factors of a model's equations. Each is 1 in a plain model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    pub embedding: f32,
    /// Of the usual scale of attention's scores.
    pub scores: f32,
    /// Of what each block adds to the residual.
    pub branch: f32,
    pub logits: f32,
}

/// The per-layer inputs: `scale * (embedding_scale * embedding + norm(projection_scale * projection))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputs {
    /// Of one block's share.
    pub width: usize,
    pub embedding_scale: f32,
    pub projection_scale: f32,
    pub scale: f32,
}

/// Everything that varies among the graphs that the plan compiler accepts.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub vocab: usize,
    pub width: usize,
    /// The feed-forward blocks' inner width.
    pub inner: usize,
    /// Further channels of each feed-forward block, as shards with these widths and homes.
    pub ranges: Vec<(usize, Home)>,
    /// The other matrices whose home is the host, by the last part of their scope, such as `q` or `head`.
    pub offloaded: &'static [&'static str],
    pub heads: Heads,
    pub window: Option<usize>,
    /// Added to the random sink of each query head in turn. With none, attention has no sinks.
    pub sinks: &'static [f32],
    pub global_heads: Heads,
    /// Whether [`Block::Global`] takes its values from the projection of its keys.
    pub values_from_keys: bool,
    pub value_norm: bool,
    pub cache: CacheFormat,
    /// Added to the bias of each key head's first column.
    pub key_outlier: f32,
    /// Whether attention has an output gate.
    pub gated: bool,
    pub recurrence: Recurrence,
    pub decay: Decay,
    pub mixture: Mixture,
    pub blocks: Vec<Block>,
    /// Pairs of a head's columns that RoPE turns. With none, there is no RoPE op.
    pub rotary_pairs: usize,
    pub rotary_scale: f32,
    pub head_norm: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Of the feed-forward blocks and the per-layer inputs.
    pub activation: Activation,
    /// Added to the gains in front of the feed-forward blocks, so that gates and ups are large.
    pub ffn_gain: f32,
    pub post_norm: bool,
    /// Whether a weight scales the residual after each block but attention.
    pub stream_scale: bool,
    pub scales: Scales,
    /// Used if there is a [`Block::LayerInput`].
    pub layer_inputs: LayerInputs,
    pub cap: Option<f32>,
    pub tied: bool,
    /// The second block of an MTP layer, if there is one.
    pub mtp: Option<Block>,
    pub format: Format,
    /// If there are any, the matrices take these in turn and not `format`. Their order is the embedding, any table
    /// and projection of per-layer inputs, each block's, and then the head. A block has q, k, v, any gate and out; or
    /// gate, up and down; or qkv, z, a, b and out; or a router, the experts' three and any shared expert's.
    pub mix: Vec<Format>,
    pub seed: u64,
}

impl Shape {
    /// Two Llama layers of width 64.
    pub fn small() -> Self {
        Self {
            vocab: 300,
            width: 64,
            inner: 96,
            ranges: Vec::new(),
            offloaded: &[],
            heads: Heads { query: 4, kv: 2, dim: 16 },
            window: None,
            sinks: &[],
            global_heads: Heads { query: 3, kv: 1, dim: 40 },
            values_from_keys: false,
            value_norm: false,
            cache: CacheFormat::Bf16,
            key_outlier: 0.0,
            gated: false,
            recurrence: Recurrence {
                key_heads: 2,
                value_heads: 4,
                key_dim: 16,
                value_dim: 16,
                taps: 4,
                pairing: Pairing::Grouped,
            },
            decay: &[[-5.0, 0.0], [0.0, 0.0], [-2.5, 0.0]],
            mixture: Mixture::of(8, 2),
            blocks: [Block::Attention, Block::FeedForward].repeat(2),
            rotary_pairs: 8,
            rotary_scale: 1.0,
            head_norm: false,
            qkv_bias: false,
            out_bias: false,
            activation: Activation::Silu,
            ffn_gain: 0.0,
            post_norm: false,
            stream_scale: false,
            scales: Scales { embedding: 1.0, scores: 1.0, branch: 1.0, logits: 1.0 },
            layer_inputs: LayerInputs { width: 24, embedding_scale: 5.0, projection_scale: 0.4, scale: 0.7 },
            cap: None,
            tied: false,
            mtp: None,
            format: Format::Bf16,
            mix: Vec::new(),
            seed: 1,
        }
    }

    /// Qwen3.5's blocks. The last one's state takes in what the others made of every row.
    pub fn hybrid() -> Self {
        let blocks = vec![Block::Delta, Block::FeedForward, Block::Attention, Block::Delta];
        Self { blocks, gated: true, head_norm: true, rotary_pairs: 2, ..Self::small() }
    }

    /// Gemma 4's blocks, with every feature that any of its sizes has. The cache has two groups.
    pub fn combined() -> Self {
        use Block::*;
        Self {
            blocks: vec![
                Attention,
                FeedForward,
                LayerInput(0),
                Global,
                Shared(0),
                FeedForward,
                LayerInput(1),
                Shared(1),
            ],
            window: Some(20),
            head_norm: true,
            values_from_keys: true,
            value_norm: true,
            activation: Activation::GeluTanh,
            post_norm: true,
            stream_scale: true,
            scales: Scales { embedding: 16.0, scores: 1.2, branch: 1.0, logits: 2.0 },
            cap: Some(4.0),
            ..Self::small()
        }
    }

    /// Heads are at most 64 wide and recurrent ones 32, so that a GPU compiles one family of kernels for all seeds.
    pub fn random(seed: u64) -> Self {
        let mut below = draws(seed);
        let (kv, dim, key_heads) = (1 + below(3), 6 + 2 * below(30), 1 + below(3));
        Self {
            vocab: 20 + below(700),
            width: 24 + below(120),
            inner: 16 + below(200),
            heads: Heads { query: kv * (1 + below(4)), kv, dim },
            blocks: (0..1 + below(4)).map(|_| [Block::Attention, Block::FeedForward, Block::Delta][below(3)]).collect(),
            rotary_pairs: [0, dim / 4, dim / 2, dim / 2][below(4)],
            rotary_scale: [1.0, 1.1][below(2)],
            head_norm: below(2) == 0,
            qkv_bias: below(2) == 0,
            out_bias: below(2) == 0,
            tied: below(2) == 0,
            format: [Format::F32, Format::F16, Format::Bf16][below(3)],
            gated: below(2) == 0,
            recurrence: Recurrence {
                key_heads,
                value_heads: key_heads * (1 + below(3)),
                key_dim: 5 + below(28),
                value_dim: 5 + below(28),
                taps: 2 + below(3),
                pairing: [Pairing::Grouped, Pairing::Tiled][below(2)],
            },
            seed,
            ..Self::small()
        }
    }

    /// The same shape with a random choice of the features that only inference has.
    pub fn with_random_features(mut self) -> Self {
        let mut below = draws(!self.seed);
        if below(2) == 0 {
            self.blocks.insert(below(self.blocks.len() + 1), Block::Global);
        }
        let layers = self.blocks.iter().filter(|block| matches!(block, Block::Attention | Block::Global)).count();
        if layers > 0 && below(2) == 0 {
            self.blocks.push(Block::Shared(below(layers)));
        }
        for number in 0..below(3) {
            self.blocks.insert(below(self.blocks.len() + 1), Block::LayerInput(number));
        }
        let mut scale = || [1.0, 0.7, 1.3][below(3)];
        let scales = Scales { embedding: 8.0 * scale(), scores: scale(), branch: scale(), logits: scale() };
        let kv = 1 + below(2);
        Self {
            window: [None, Some(1 + below(20)), Some(1 + below(70))][below(3)],
            global_heads: Heads { query: kv * (1 + below(4)), kv, dim: 6 + 2 * below(30) },
            values_from_keys: below(2) == 0,
            value_norm: below(2) == 0,
            cache: [CacheFormat::Bf16, CacheFormat::Bf16, CacheFormat::Q8][below(3)],
            activation: Activation::ALL[below(Activation::ALL.len())],
            post_norm: below(2) == 0,
            stream_scale: below(2) == 0,
            scales,
            layer_inputs: LayerInputs { width: 8 * (1 + below(5)), ..self.layer_inputs },
            cap: (below(2) == 0).then_some(3.0),
            sinks: if below(2) == 0 { &[2.0, -1.0, 4.0] } else { &[] },
            ..self
        }
    }

    /// The same shape with a random mixture as its last block, and a width that suits one.
    pub fn with_random_experts(mut self) -> Self {
        let mut below = draws(self.seed ^ 0xE);
        let experts = 1 + below(20);
        let shared = [None, Some(SharedExpert::Plain), Some(SharedExpert::Gated), Some(SharedExpert::Normed)];
        let mut mixture = Mixture {
            inner: EXPERT_GRAIN * (1 + below(3)),
            shared: shared[below(4)],
            router_scale: [1.0, 0.7][below(2)],
            expert_scales: below(2) == 0,
            biases: below(2) == 0,
            ..Mixture::of(experts, 1 + below(experts.min(5)))
        };
        mixture.routing.renormalise = below(2) == 0;
        self.blocks.push(Block::Experts);
        Self { width: self.width.next_multiple_of(EXPERT_GRAIN), mixture, ..self }
    }

    /// The same shape with other heads, turned whole.
    pub fn with_heads(self, query: usize, kv: usize, dim: usize) -> Self {
        Self { heads: Heads { query, kv, dim }, rotary_pairs: dim / 2, ..self }
    }

    /// The same graph and weights, with every home on the device.
    pub fn resident(&self) -> Self {
        let ranges = self.ranges.iter().map(|&(width, _)| (width, Home::Device)).collect();
        Self { ranges, offloaded: &[], ..self.clone() }
    }
}

/// Seeded numbers, each below the bound that it is asked for with.
fn draws(seed: u64) -> impl FnMut(usize) -> usize {
    let mut count = 0;
    move |bound| {
        count += 1;
        (hash(seed, count) % bound as u64) as usize
    }
}
