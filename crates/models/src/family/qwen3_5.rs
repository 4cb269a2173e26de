//! Qwen3.5's text model. Most layers mix by the gated delta rule, and the rest by attention with an output gate.

use soliton_graph::{Graph, Scope, Value};

use super::{Config, Family, LayerKind, Storage, blocks, config};

pub const FAMILY: Family = Family {
    name: "qwen3_5_text",
    classes: &["Qwen3_5ForCausalLM"],
    architecture: "qwen35",
    end_tokens: &["<|im_end|>"],
    storage: Storage {
        is_less_one: |gain| !gain.contains(".linear_attn."),
        gated_query: true,
        gguf_names: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("linear_attn.in_proj_qkv", "attn_qkv"),
            ("linear_attn.in_proj_z", "attn_gate"),
            ("linear_attn.in_proj_a", "ssm_alpha"),
            ("linear_attn.in_proj_b", "ssm_beta"),
            ("linear_attn.conv1d", "ssm_conv1d"),
            ("linear_attn.A_log", "ssm_a"),
            ("linear_attn.dt_bias", "ssm_dt.bias"),
            ("linear_attn.norm", "ssm_norm"),
            ("linear_attn.out_proj", "ssm_out"),
            ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
            ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
            ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
            ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
            ("fc", "nextn.eh_proj"),
            ("pre_fc_norm_embedding", "nextn.enorm"),
            ("pre_fc_norm_hidden", "nextn.hnorm"),
            ("norm", "nextn.shared_head_norm"),
        ],
        ..Storage::PLAIN
    },
    schema: config::qwen3_5::SCHEMA,
    equations: |g, c| blocks::pre_norm_model(g, c, mixer, blocks::swiglu),
};

pub const MOE: Family = Family {
    name: "qwen3_5_moe_text",
    classes: &["Qwen3_5MoeForCausalLM"],
    architecture: "qwen35moe",
    schema: config::qwen3_5::MOE,
    equations: |g, c| blocks::pre_norm_model(g, c, mixer, mixture),
    ..FAMILY
};

/// Adds the layer for multi-token prediction to the model's graph. transformers has none; these are llama.cpp's equations.
pub fn add_mtp(g: &mut Graph, c: &Config) {
    let w = Scope::root().get("mtp");
    let feed_forward: blocks::FeedForward = if c.experts.is_some() { mixture } else { blocks::swiglu };
    g.add_mtp(|g, hidden| {
        let embedded = blocks::embedding(g, c);
        let embedded = g.rms_norm(embedded, w.get("pre_fc_norm_embedding"), c.eps);
        let hidden = g.rms_norm(hidden, w.get("pre_fc_norm_hidden"), c.eps);
        let pair = g.concat(embedded, hidden);
        let x = g.linear(pair, w.get("fc"), c.width, false);
        let x = blocks::pre_norm_layer(g, (&w.get("layers").get(0), LayerKind::Full), c, mixer, feed_forward, x);
        g.rms_norm(x, w.get("norm"), c.eps)
    });
}

fn mixture(g: &mut Graph, w: &Scope, c: &Config, x: Value) -> Value {
    let routed = blocks::routed_swiglu(g, w, "gate", c, x);
    let shared = blocks::swiglu(g, &w.get("shared_expert"), c, x);
    let gate = g.linear(x, w.get("shared_expert_gate"), 1, false);
    let shared = g.gate_row(shared, gate);
    g.add(routed, shared)
}

fn mixer(g: &mut Graph, w: &Scope, c: &Config, kind: LayerKind, x: Value) -> Value {
    if kind == LayerKind::Recurrent {
        delta_net(g, &w.get("linear_attn"), c, x)
    } else {
        attention(g, &w.get("self_attn"), c, x)
    }
}

fn attention(g: &mut Graph, w: &Scope, c: &Config, x: Value) -> Value {
    let [q, k, v] = blocks::project_qkv(g, w, c, x, c.attention_bias);
    let gate = g.linear(x, w.get("q_gate"), g.width(q), c.attention_bias);
    let q = g.head_norm(q, w.get("q_norm"), c.full.heads.dim, c.eps);
    let k = g.head_norm(k, w.get("k_norm"), c.full.heads.dim, c.eps);
    let attended = blocks::rotary_attention(g, &c.full, [q, k, v]);
    let gated = g.gate(attended, gate);
    g.linear(gated, w.get("o_proj"), c.width, c.attention_bias)
}

fn delta_net(g: &mut Graph, w: &Scope, c: &Config, x: Value) -> Value {
    let shape = c.recurrence.expect("a family with recurrent layers reads their shape");
    let qkv = g.linear(x, w.get("in_proj_qkv"), shape.channels(), false);
    let z = g.linear(x, w.get("in_proj_z"), shape.value_heads * shape.value_dim, false);
    let a = g.linear(x, w.get("in_proj_a"), shape.value_heads, false);
    let b = g.linear(x, w.get("in_proj_b"), shape.value_heads, false);
    let mixed = g.gated_delta(qkv, a, b, w, shape);
    let normed = g.head_norm(mixed, w.get("norm"), shape.value_dim, c.eps);
    let gated = g.swiglu(z, normed);
    g.linear(gated, w.get("out_proj"), c.width, false)
}
