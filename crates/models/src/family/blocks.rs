//! The parts that families share. Projections of one input are made one after another, so that
//! their weight slots are adjacent and a back end can treat them as one matrix.

use soliton_graph::{Activation, AttentionOptions, Graph, Scope, Value};

use super::Config;
use super::config::{Attention, LayerKind};

pub fn model() -> Scope {
    Scope::root().get("model")
}

pub fn embedding(g: &mut Graph, c: &Config) -> Value {
    g.embedding(model().get("embed_tokens"), c.vocab, c.width)
}

pub fn layers(c: &Config) -> impl Iterator<Item = (Scope, LayerKind)> {
    c.layers.iter().enumerate().map(|(index, &kind)| (model().get("layers").get(index), kind))
}

pub fn head(g: &mut Graph, c: &Config, x: Value) -> Value {
    let x = g.rms_norm(x, model().get("norm"), c.eps);
    let head = if c.tied { model().get("embed_tokens") } else { Scope::root().get("lm_head") };
    g.linear(x, head, c.vocab, false)
}

/// Mixes positions, in the layer that has this scope.
type Mixer = fn(&mut Graph, &Scope, &Config, LayerKind, Value) -> Value;

/// Takes each position alone, with the weights in this scope.
pub type FeedForward = fn(&mut Graph, &Scope, &Config, Value) -> Value;

/// A whole model of pre-norm layers: `mixer`, then `feed_forward`, each added to the residual.
pub fn pre_norm_model(g: &mut Graph, c: &Config, mixer: Mixer, feed_forward: FeedForward) {
    let mut x = embedding(g, c);
    for (w, kind) in layers(c) {
        x = pre_norm_layer(g, (&w, kind), c, mixer, feed_forward, x);
    }
    head(g, c, x);
}

pub fn pre_norm_layer(
    g: &mut Graph,
    (w, kind): (&Scope, LayerKind),
    c: &Config,
    mixer: Mixer,
    feed_forward: FeedForward,
    x: Value,
) -> Value {
    let h = g.rms_norm(x, w.get("input_layernorm"), c.eps);
    let mixed = mixer(g, w, c, kind, h);
    let x = g.add(x, mixed);
    let h = g.rms_norm(x, w.get("post_attention_layernorm"), c.eps);
    let fed = feed_forward(g, &w.get("mlp"), c, h);
    g.add(x, fed)
}

pub fn project_qkv(g: &mut Graph, w: &Scope, c: &Config, x: Value, bias: bool) -> [Value; 3] {
    let heads = c.full.heads;
    [("q_proj", heads.query), ("k_proj", heads.kv), ("v_proj", heads.kv)]
        .map(|(name, count)| g.linear(x, w.get(name), count * heads.dim, bias))
}

pub fn rotary_attention(g: &mut Graph, attention: &Attention, [q, k, v]: [Value; 3]) -> Value {
    let &Attention { heads, ref rope, window, scale } = attention;
    let q = g.rope(q, heads.dim, &rope.rotary);
    let k = g.rope(k, heads.dim, &rope.rotary);
    g.attention_with([q, k, v], heads.dim, AttentionOptions { scale, window, ..Default::default() })
}

pub fn ffn(g: &mut Graph, w: &Scope, x: Value, channels: usize, activation: Activation, bias: bool) -> Value {
    let gate = g.linear(x, w.get("gate_proj"), channels, bias);
    let up = g.linear(x, w.get("up_proj"), channels, bias);
    let gated = g.glu(activation, gate, up);
    g.linear(gated, w.get("down_proj"), g.width(x), bias)
}

/// An FFN with SiLU and no biases.
pub fn swiglu(g: &mut Graph, w: &Scope, c: &Config, x: Value) -> Value {
    ffn(g, w, x, c.ffn, Activation::Silu, false)
}

/// The weighted sum of the FFNs that `route` chose. `w` is the layer's `experts`.
pub fn experts(
    g: &mut Graph,
    w: &Scope,
    c: &Config,
    [x, route]: [Value; 2],
    activation: Activation,
    bias: bool,
) -> Value {
    let channels = c.experts.expect("the family reads its experts").channels;
    let gate = g.routed_linear(x, route, w.get("gate_proj"), channels, bias);
    let up = g.routed_linear(x, route, w.get("up_proj"), channels, bias);
    let gated = g.glu(activation, gate, up);
    g.routed_sum(gated, route, w.get("down_proj"), c.width, bias)
}

/// Experts with SiLU and no biases, chosen by the projection `router` of their input.
pub fn routed_swiglu(g: &mut Graph, w: &Scope, router: &str, c: &Config, x: Value) -> Value {
    let routing = c.experts.expect("the family reads its experts").routing;
    let logits = g.linear(x, w.get(router), routing.experts, false);
    let route = g.route(logits, routing, None);
    experts(g, &w.get("experts"), c, [x, route], Activation::Silu, false)
}
