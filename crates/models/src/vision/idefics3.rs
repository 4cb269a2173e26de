//! SmolVLM and Idefics3: SigLIP over square tiles, a pixel shuffle, and one projection.

use serde_json::json;
use soliton_graph::Graph;
use soliton_graph::encoder::{Key, Merging};

use super::family::{Family, MAX_PATCHES, Marks, Parts, Preprocessing, Reading, SIZES, Shape, ffn_block, scope};
use super::resize::Filter;
use super::sizing::Sizing;
use crate::Result;
use crate::settings::Settings;

pub const FAMILY: Family = Family {
    model_types: &["idefics3", "smolvlm"],
    scopes: &["vision_model.", "connector."],
    projector: "idefics3",
    language_models: &["llama"],
    renames: &[
        (PATCHES, "v.patch_embd"),
        (POSITIONS, "v.position_embd"),
        (LAYERS, "v.blk"),
        ("vision_model.post_layernorm", "v.post_ln"),
        (PROJECTION, "mm.model.fc"),
        ("self_attn.", "attn_"),
        ("_proj", ""),
        ("layer_norm", "ln"),
        ("mlp.fc1", "ffn_up"),
        ("mlp.fc2", "ffn_down"),
    ],
    keys: [
        ("hidden_size", 1152),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 12),
        ("num_attention_heads", 16),
        ("patch_size", 32),
    ],
    translate,
    build,
    reading: |_| Ok(Reading::default()),
    marks: Marks { placeholder: "<image>", written: "<image>" },
    expansion,
};

const PATCHES: &str = "vision_model.embeddings.patch_embedding";
const POSITIONS: &str = "vision_model.embeddings.position_embedding";
const LAYERS: &str = "vision_model.encoder.layers";
const PROJECTION: &str = "connector.modality_projection.proj";

fn expansion([down, across]: [usize; 2]) -> String {
    const EDGE: &str = "<fake_token_around_image>";
    let line = |row| (1..=across).map(|column| format!("{EDGE}<row_{row}_col_{column}><image>")).collect::<String>();
    let tiles: String = (1..=down).map(|row| line(row) + "\n").collect();
    format!("{tiles}{}{EDGE}<global-img><image>{EDGE}", if down > 0 { "\n" } else { "" })
}

fn translate(clip: &Settings, _: &Settings, parts: &mut Parts) -> Result<()> {
    let side = clip.count("image_size", SIZES)?.ok_or_else(|| clip.missing("image_size"))?;
    // The first files lack it, and all of SmolVLM's processors have four tiles on a side.
    let longest = clip.count("preproc_image_size", SIZES)?.unwrap_or(4 * side);
    parts.vision.set("image_size", side.into());
    parts.vision.take("layer_norm_eps", clip, "attention.layer_norm_epsilon");
    parts.whole.take("scale_factor", clip, "projector.scale_factor");
    parts.processor.set("size", json!({ "longest_edge": longest }));
    parts.processor.set("max_image_size", json!({ "longest_edge": side }));
    // They also call each of an FFN's matrices by the other's name.
    let Shape { width, inner, layers, .. } = parts.shape(&FAMILY)?;
    if width != inner && parts.tensors.shape(&format!("{LAYERS}.0.mlp.fc1.weight")) == Some(&[width, inner]) {
        for (layer, kind) in (0..layers).flat_map(|layer| [(layer, "weight"), (layer, "bias")]) {
            let [first, second] = [1, 2].map(|number| format!("{LAYERS}.{layer}.mlp.fc{number}.{kind}"));
            parts.tensors.swap([&first, &second]);
        }
    }
    Ok(())
}

fn build(g: &mut Graph, parts: &mut Parts) -> Result<Preprocessing> {
    let Shape { width, inner, layers, patch, .. } = parts.shape(&FAMILY)?;
    let head_dim = parts.head_dim(&FAMILY, None, 1)?;
    let (eps, function) = (parts.eps("layer_norm_eps")?, parts.gelu("hidden_act")?);
    let merge = parts.whole.count("scale_factor", 1..=16)?.unwrap_or(2);
    let edge = |key| parts.processor.section(key)?.count("longest_edge", SIZES)?.ok_or(parts.processor.missing(key));
    let (longest, tile) = (edge("size")?, edge("max_image_size")?);
    let side = parts.vision.count("image_size", patch..=patch * MAX_PATCHES.isqrt())?.unwrap_or(224) / patch;
    if tile / patch != side || side == 0 || !side.is_multiple_of(merge) {
        let wanted = format!("that of the tower's {side} patches, which must be a multiple of {merge}");
        return Err(parts.processor.invalid("max_image_size", wanted));
    }
    let sizing = Sizing::Tiles { longest, side: tile, splits: parts.processor.flag("do_image_splitting", true)? };
    let patching = parts.patching(patch, merge, true)?;

    let matrix = parts.tensors.numbers(&format!("{PATCHES}.weight"), &[width, 3, patch, patch])?;
    let x = parts.project_patches(g, patching, PATCHES, &matrix, true);
    // A tile is as large as the table, so each patch lies on an entry.
    let position = g.lookup(scope(POSITIONS), Key::Corner { side, corner: 0 }, side * side, width);
    let mut x = g.add(x, position);
    for w in (0..layers).map(|layer| format!("{LAYERS}.{layer}")) {
        let h = g.layer_norm(x, scope(&w).get("layer_norm1"), eps);
        let attention = scope(&w).get("self_attn");
        let qkv = ["q_proj", "k_proj", "v_proj"].map(|name| g.linear(h, attention.get(name), width, true));
        let attended = g.bidirectional_attention(qkv, head_dim);
        let branch = g.linear(attended, attention.get("out_proj"), width, true);
        x = g.add(x, branch);
        x = ffn_block(g, x, &w, ["layer_norm2", "mlp.fc1", "mlp.fc2"], inner, (eps, function));
    }
    let x = g.layer_norm(x, scope("vision_model.post_layernorm"), eps);
    let x = g.merge(x, Merging::SideBySide, merge * merge);
    g.linear(x, scope(PROJECTION), parts.out_width, false);
    Ok(Preprocessing { sizing, filter: parts.filter(Filter::Lanczos)?, patching })
}
