//! Small encoders with seeded weights, and the cases that are made of them.

use soliton_graph::encoder::{Key, Nonlinearity, Pooling, Sample};
use soliton_graph::random::hash;
use soliton_graph::{Format, Graph, Heads, Rotary, Scope, TokenId, Value};

use super::Case;

const VOCAB: usize = 75;
const EPS: f32 = 1e-5;

#[derive(Clone, Copy)]
pub struct Shape {
    pub format: Format,
    pub width: usize,
    pub inner: usize,
    pub heads: Heads,
    pub layers: usize,
    /// What looks up a learnt position. With none, heads are normalised and rotated.
    pub positions: Option<Key>,
    /// LayerNorm and biases, or RMSNorm and none.
    pub biased: bool,
    pub post_norm: bool,
    pub causal: bool,
    /// With none, the FFN is SwiGLU.
    pub function: Option<Nonlinearity>,
    pub pooling: Pooling,
    /// The widths of the layers after the pooling. Each but the last ends in `tanh`.
    pub head: &'static [usize],
    pub lengths: &'static [usize],
}

pub const BERT: Shape = Shape {
    format: Format::F32,
    width: 64,
    inner: 88,
    heads: Heads { query: 2, kv: 2, dim: 32 },
    layers: 2,
    positions: Some(Key::Position),
    biased: true,
    post_norm: true,
    causal: false,
    function: Some(Nonlinearity::Gelu),
    pooling: Pooling::Mean,
    head: &[],
    lengths: &[19, 1, 2, 11],
};

const DECODER: Shape = Shape {
    format: Format::Bf16,
    heads: Heads { query: 2, kv: 1, dim: 128 },
    positions: None,
    biased: false,
    post_norm: false,
    causal: true,
    function: None,
    pooling: Pooling::Last,
    ..BERT
};

/// Large enough that every kind of step is shared among workers.
pub const SHARED: Shape = Shape { width: 128, inner: 200, layers: 1, head: &[16], lengths: &[150, 3, 97, 64], ..BERT };

pub fn cases() -> Vec<(&'static str, Shape)> {
    // A sample may end on the edge of a block of keys, or just past one. Every row counts towards a maximum.
    let long = Shape { width: 24, inner: 8, layers: 1, pooling: Pooling::Max, lengths: &[3, 64, 129, 97], ..BERT };
    let with_heads = |query, kv, dim| Shape { heads: Heads { query, kv, dim }, ..long };
    let roberta = Shape { format: Format::F16, positions: Some(Key::PositionAfter(TokenId(1))), ..BERT };
    let tower = Shape { post_norm: false, function: Some(Nonlinearity::GeluTanh), positions: None, ..BERT };
    vec![
        ("encode_blocks/bert", BERT),
        ("encode_blocks/roberta", roberta),
        ("encode_blocks/classifier", Shape { pooling: Pooling::First, head: &[64, 13], ..BERT }),
        ("encode_blocks/decoder", DECODER),
        ("encode_blocks/pre_norm", tower),
        ("encode_blocks/deep_products", Shape { format: Format::Bf16, width: 24, inner: 1608, layers: 1, ..BERT }),
        ("encode_blocks/wide", Shape { width: 1096, inner: 8, layers: 1, lengths: &[2, 5], ..BERT }),
        ("encode_attention/32", long),
        ("encode_attention/26", Shape { positions: None, ..with_heads(4, 1, 26) }),
        ("encode_attention/72", with_heads(1, 1, 72)),
        ("encode_attention/256", Shape { lengths: &[3, 16, 70], ..with_heads(1, 1, 256) }),
        ("encode_attention/causal", Shape { causal: true, ..with_heads(1, 1, 128) }),
    ]
}

impl Shape {
    pub fn case(&self) -> Case {
        Case { graph: self.graph(), samples: self.samples(), format: self.format }
    }

    fn longest(&self) -> usize {
        self.lengths.iter().copied().max().expect("a case has samples")
    }

    /// The second token of each is RoBERTa's padding, the second half is a second segment, and a quarter is unpooled.
    fn samples(&self) -> Vec<Sample> {
        let sample = |(index, &length): (usize, &usize)| {
            let token = |row| if row == 1 { 1 } else { hash(index as u64, row as u64) % VOCAB as u64 };
            Sample {
                tokens: (0..length).map(|row| TokenId(token(row) as u32)).collect(),
                segments: (0..length).map(|row| u8::from(row > length / 2)).collect(),
                unpooled: length / 4,
                pixels: None,
            }
        };
        self.lengths.iter().enumerate().map(sample).collect()
    }

    fn graph(&self) -> Graph {
        let (mut graph, w) = (Graph::new(), Scope::root());
        let g = &mut graph;
        let mut x = g.embedding(w.get("tokens"), VOCAB, self.width);
        if let Some(positions) = self.positions {
            for (name, key, rows) in [("segments", Key::Segment, 2), ("positions", positions, self.longest() + 2)] {
                let row = g.lookup(w.get(name), key, rows, self.width);
                x = g.add(x, row);
            }
        }
        for block in 0..2 * self.layers {
            let w = w.get(block);
            let h = self.norm(g, x, &w);
            let inner = if block % 2 == 0 { self.attention(g, h, &w) } else { self.ffn(g, h, &w) };
            let branch = g.linear(inner, w.get("out"), self.width, self.biased);
            x = g.add(if self.post_norm { h } else { x }, branch);
        }
        x = self.norm(g, x, &w);
        x = g.pool(x, self.pooling);
        for (layer, &width) in self.head.iter().enumerate() {
            if layer > 0 {
                x = g.activate(x, Nonlinearity::Tanh);
            }
            x = g.linear(x, w.get("head").get(layer), width, true);
        }
        graph
    }

    fn norm(&self, g: &mut Graph, x: Value, w: &Scope) -> Value {
        if self.biased { g.layer_norm(x, w.get("norm"), EPS) } else { g.rms_norm(x, w.get("norm"), EPS) }
    }

    fn attention(&self, g: &mut Graph, x: Value, w: &Scope) -> Value {
        let Heads { query, kv, dim } = self.heads;
        let mut qkv = [("q", query), ("k", kv), ("v", kv)]
            .map(|(name, count)| g.linear(x, w.get(name), count * dim, self.biased));
        if self.positions.is_none() {
            let rotary =
                Rotary { frequencies: (0..dim / 2).map(|pair| 0.8_f32.powi(pair as i32)).collect(), scale: 1.0 };
            for (x, name) in qkv.iter_mut().zip(["q_norm", "k_norm"]) {
                let normed = g.head_norm(*x, w.get(name), dim, EPS);
                *x = g.rope(normed, dim, &rotary);
            }
        }
        if self.causal { g.attention(qkv[0], qkv[1], qkv[2], dim) } else { g.bidirectional_attention(qkv, dim) }
    }

    fn ffn(&self, g: &mut Graph, x: Value, w: &Scope) -> Value {
        let first = g.linear(x, w.get("first"), self.inner, self.biased);
        let Some(function) = self.function else {
            let up = g.linear(x, w.get("up"), self.inner, self.biased);
            return g.swiglu(first, up);
        };
        g.activate(first, function)
    }
}
