//! Gemma 4: one sample that fills a budget of tokens, Gemma's own layers with RoPE on two axes, and average pooling.

use soliton_graph::encoder::{Axes, Clips, Key, Merging, Nonlinearity, Patching};
use soliton_graph::{Activation, Graph, TokenId, Value};

use super::family::{Family, MAX_PATCHES, Marks, Parts, Preprocessing, Reading, Shape, scope};
use super::resize::Filter;
use super::sizing::Sizing;
use crate::settings::Settings;
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["gemma4"],
    scopes: &["vision_tower.", "embed_vision."],
    projector: "gemma4v",
    language_models: &["gemma4_text"],
    renames: &[
        (PATCHES, "v.patch_embd"),
        (POSITIONS, "v.position_embd.weight"),
        (LAYERS, "v.blk"),
        ("vision_tower.std", "v.std"),
        ("embed_vision.embedding_projection", "mm.input_projection"),
        (".linear.", "."),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.", "."),
        ("input_layernorm", "ln1"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
    ],
    keys: [
        ("hidden_size", 768),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 16),
        ("num_attention_heads", 12),
        ("patch_size", 16),
    ],
    translate,
    build,
    reading,
    marks: Marks { placeholder: "<|image|>", written: "<|image|>" },
    expansion: |_| "<|image><|image|><image|>".into(),
};

const PATCHES: &str = "vision_tower.patch_embedder.input_proj";
const POSITIONS: &str = "vision_tower.patch_embedder.position_embedding_table";
const LAYERS: &str = "vision_tower.encoder.layers";
const STANDARD: [&str; 2] = ["vision_tower.std_bias", "vision_tower.std_scale"];

/// Per-layer inputs are looked up by the padding token.
fn reading(text: &Settings) -> Result<Reading> {
    let filler = TokenId::from_index(text.count("pad_token_id", 0..=1 << 21)?.unwrap_or(0));
    let bidirectional = text.text("use_bidirectional_attention")?.is_some_and(|tokens| tokens == "vision");
    Ok(Reading { sections: None, bidirectional, filler: Some(filler) })
}

/// What the metadata does not say, the tensors do.
fn translate(clip: &Settings, model: &Settings, parts: &mut Parts) -> Result<()> {
    // No key says so, but the published sizes with per-layer inputs are causal, and the others are not.
    let is_small = model.value("gemma4.embedding_length_per_layer_input").is_some_and(|width| width != 0);
    parts.whole.set("text_config.use_bidirectional_attention", (!is_small).then_some("vision").into());
    parts.whole.take("text_config.pad_token_id", model, "tokenizer.ggml.padding_token_id");
    let Parts { vision, tensors, .. } = parts;
    let attention = |name: &str| tensors.shape(&format!("{LAYERS}.0.self_attn.{name}"));
    let head_dim = attention("q_norm.weight").and_then(<[_]>::last).copied();
    let kv_width = attention("k_proj.linear.weight").and_then(<[_]>::first);
    vision.set("head_dim", head_dim.into());
    vision.set("num_key_value_heads", kv_width.zip(head_dim).and_then(|(width, dim)| width.checked_div(dim)).into());
    vision.set("use_clipped_linears", attention("q_proj.input_min").is_some().into());
    vision.set("standardize", tensors.shape(STANDARD[0]).is_some().into());
    vision.set("position_embedding_size", tensors.shape(POSITIONS).and_then(|shape| shape.get(1)).copied().into());
    vision.take("rms_norm_eps", clip, "attention.layer_norm_epsilon");
    vision.take("pooling_kernel_size", clip, "projector.scale_factor");
    Ok(())
}

fn patch_matrix(parts: &Parts, Shape { width, patch, .. }: Shape) -> Result<Vec<f32>> {
    let name = format!("{PATCHES}.weight");
    if parts.tensors.is_gguf() {
        return parts.tensors.numbers(&name, &[width, 3, patch, patch]);
    }
    // Safetensors have each pixel's three channels together.
    let numbers = parts.tensors.numbers(&name, &[width, 3 * patch * patch])?;
    let rows = numbers.chunks(3 * patch * patch);
    Ok(rows.flat_map(|row| (0..3).flat_map(move |channel| row[channel..].iter().step_by(3).copied())).collect())
}

fn linear(g: &mut Graph, parts: &Parts, x: Value, w: &str, width: usize) -> Result<Value> {
    if !parts.vision.flag("use_clipped_linears", false)? {
        return Ok(g.linear(x, scope(w).get("linear"), width, false));
    }
    let bounds = |side: &str| {
        let bound = |end: &str| parts.tensors.numbers(&format!("{w}.{side}_{end}"), &[]).map(|numbers| numbers[0]);
        let bounds = Some([bound("min")?, bound("max")?]).filter(|[least, most]| least <= most);
        let problem = format!("the bounds of the {side} of {w} are impossible; check that the weights are not damaged");
        bounds.ok_or_else(|| Error::file(parts.vision.path(), problem))
    };
    Ok(g.clipped_linear(x, scope(w).get("linear"), width, Clips { input: bounds("input")?, output: bounds("output")? }))
}

/// RMSNorm of each run of `columns`, with a gain of ones.
fn gainless_norm(g: &mut Graph, parts: &mut Parts, x: Value, columns: usize, eps: f32) -> Value {
    parts.tensors.derive(&format!("ones.{columns}.weight"), &[columns], &vec![1.0; columns]);
    g.head_norm(x, scope("ones").get(columns), columns, eps)
}

fn build(g: &mut Graph, parts: &mut Parts) -> Result<Preprocessing> {
    let shape @ Shape { width, inner, layers, heads, patch } = parts.shape(&FAMILY)?;
    let vision = parts.vision.clone();
    let head_dim = parts.head_dim(&FAMILY, vision.count("head_dim", 1..=256)?.or(Some(64)), 4)?;
    let kv_heads = vision.count("num_key_value_heads", 1..=heads)?.unwrap_or(12);
    if !heads.is_multiple_of(kv_heads) {
        return Err(vision.invalid("num_key_value_heads", "a divisor of the heads"));
    } else if parts.gelu("hidden_activation")? != Nonlinearity::GeluTanh {
        return Err(vision.unsupported("hidden_activation", "Gemma's is gelu_pytorch_tanh"));
    }
    let (eps, rotary) = (parts.eps("rms_norm_eps")?, parts.rotary(head_dim, 100.0)?);
    let merge = vision.count("pooling_kernel_size", 1..=16)?.unwrap_or(3);
    let positions = vision.count("position_embedding_size", 1..=1 << 20)?.unwrap_or(10240);
    let tokens = parts.processor.count("max_soft_tokens", 1..=MAX_PATCHES / merge.pow(2))?.unwrap_or(280);
    // The tower itself takes a pixel from 0 to 1 to a number from -1 to 1.
    let Patching { scale, offset, .. } = parts.patching(patch, merge, false)?;
    let (scale, offset) = (scale.map(|scale| 2.0 * scale), offset.map(|offset| 2.0 * offset - 1.0));
    let patching = Patching { size: patch, merge, scale, offset };

    let matrix = patch_matrix(parts, shape)?;
    let mut x = parts.project_patches(g, patching, PATCHES, &matrix, false);
    let tables = ["columns.weight".into(), "rows.weight".into()];
    parts.tensors.split(POSITIONS, &[2, positions, width], &tables, &[positions, width])?;
    for (name, key) in [("columns", Key::Column), ("rows", Key::Row)] {
        let position = g.lookup(scope(name), key, positions, width);
        x = g.add(x, position);
    }
    for w in (0..layers).map(|layer| format!("{LAYERS}.{layer}")) {
        let norm = |g: &mut Graph, x, name: &str| g.rms_norm(x, scope(&w).get(name), eps);
        let project =
            |g: &mut Graph, parts: &Parts, x, name: &str, width| linear(g, parts, x, &format!("{w}.{name}"), width);

        let h = norm(g, x, "input_layernorm");
        let q = project(g, parts, h, "self_attn.q_proj", heads * head_dim)?;
        let k = project(g, parts, h, "self_attn.k_proj", kv_heads * head_dim)?;
        let v = project(g, parts, h, "self_attn.v_proj", kv_heads * head_dim)?;
        let [q, k] = [(q, "self_attn.q_norm"), (k, "self_attn.k_norm")].map(|(x, name)| {
            let x = g.head_norm(x, scope(&w).get(name), head_dim, eps);
            g.axial_rope(x, head_dim, &rotary, Axes::Halves)
        });
        let v = gainless_norm(g, parts, v, head_dim, eps);
        let attended = g.scaled_bidirectional_attention([q, k, v], head_dim, 1.0);
        let branch = project(g, parts, attended, "self_attn.o_proj", width)?;
        let branch = norm(g, branch, "post_attention_layernorm");
        x = g.add(x, branch);

        let h = norm(g, x, "pre_feedforward_layernorm");
        let gate = project(g, parts, h, "mlp.gate_proj", inner)?;
        let up = project(g, parts, h, "mlp.up_proj", inner)?;
        let gated = g.glu(Activation::GeluTanh, gate, up);
        let branch = project(g, parts, gated, "mlp.down_proj", width)?;
        let branch = norm(g, branch, "post_feedforward_layernorm");
        x = g.add(x, branch);
    }
    x = g.merge(x, Merging::Mean, merge * merge);
    x = g.scale(x, (width as f32).sqrt());
    if vision.flag("standardize", false)? {
        x = g.standardise(x, scope(STANDARD[0]), scope(STANDARD[1]));
    }
    x = gainless_norm(g, parts, x, width, eps);
    g.linear(x, scope("embed_vision.embedding_projection"), parts.out_width, false);
    Ok(Preprocessing { sizing: Sizing::Tokens(tokens), filter: parts.filter(Filter::Bicubic)?, patching })
}
