//! BERT, and RoBERTa with XLM-RoBERTa: encoders with learnt positions, and a LayerNorm after each block.

use soliton_graph::encoder::{Key, Nonlinearity, Pooling};
use soliton_graph::{Graph, Scope, Value};

pub use super::config::bert::Config;
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub struct Family {
    /// The config's `model_type`.
    pub name: &'static str,
    /// Whether positions start after the padding token's id, and a pair has one segment.
    pub is_roberta: bool,
    /// A classifier's two layers.
    classifier: [&'static str; 2],
}

const ROBERTA: Family =
    Family { name: "roberta", is_roberta: true, classifier: ["classifier.dense", "classifier.out_proj"] };

pub const FAMILIES: [Family; 3] = [
    Family { name: "bert", is_roberta: false, classifier: ["pooler.dense", "classifier"] },
    ROBERTA,
    Family { name: "xlm-roberta", ..ROBERTA },
];

impl Family {
    pub fn of(settings: &Settings) -> Option<Self> {
        FAMILIES.into_iter().find(|family| settings.value("model_type").is_some_and(|name| name == family.name))
    }
}

/// A tensor's name in the graph, unless only other tasks need it.
pub fn tensor_name(name: &str, classifies: bool) -> Option<String> {
    let name = ["bert.", "roberta."].iter().find_map(|scope| name.strip_prefix(scope)).unwrap_or(name);
    let is_idle = ["cls.", "lm_head."].iter().any(|scope| name.starts_with(scope))
        || (!classifies && ["pooler.", "classifier."].iter().any(|scope| name.starts_with(scope)))
        || name.ends_with("_ids");
    // The first checkpoints have TensorFlow's names.
    (!is_idle).then(|| name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"))
}

/// Each token's last hidden state.
pub fn trunk(g: &mut Graph, c: &Config) -> Value {
    let w = Scope::root().get("embeddings");
    let tokens = g.embedding(w.get("word_embeddings"), c.vocab, c.width);
    let segments = g.lookup(w.get("token_type_embeddings"), Key::Segment, c.segments, c.width);
    let x = g.add(tokens, segments);
    let positions = g.lookup(w.get("position_embeddings"), c.position_key, c.positions, c.width);
    let x = g.add(x, positions);
    let mut x = g.layer_norm(x, w.get("LayerNorm"), c.eps);
    for layer in 0..c.layers {
        let w = Scope::root().get("encoder.layer").get(layer);
        let qkv = ["query", "key", "value"].map(|name| g.linear(x, w.get("attention.self").get(name), c.width, true));
        let attended = g.bidirectional_attention(qkv, c.head_dim);
        x = output(g, &w.get("attention.output"), c, x, attended);
        let inner = g.linear(x, w.get("intermediate.dense"), c.ffn, true);
        let inner = g.activate(inner, c.function);
        x = output(g, &w.get("output"), c, x, inner);
    }
    x
}

fn output(g: &mut Graph, w: &Scope, c: &Config, x: Value, inner: Value) -> Value {
    let branch = g.linear(inner, w.get("dense"), c.width, true);
    let sum = g.add(x, branch);
    g.layer_norm(sum, w.get("LayerNorm"), c.eps)
}

/// One logit for the whole sample.
pub fn classify(g: &mut Graph, c: &Config, hidden: Value) -> Value {
    let [first, second] = c.family.classifier.map(|name| Scope::root().get(name));
    let x = g.pool(hidden, Pooling::First);
    let x = g.linear(x, first, c.width, true);
    let x = g.activate(x, Nonlinearity::Tanh);
    g.linear(x, second, 1, true)
}
