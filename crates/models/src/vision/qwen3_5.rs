//! Qwen3.5 and later: one sample at nearly the image's own size, with interpolated positions and RoPE on two axes.

use serde_json::{Value, json};
use soliton_graph::Graph;
use soliton_graph::encoder::{Axes, Key, Merging, Nonlinearity};

use super::family::{Family, MAX_PATCHES, Marks, Parts, Preprocessing, Reading, SIZES, Shape, ffn_block, scope};
use super::resize::Filter;
use super::sizing::Sizing;
use crate::settings::Settings;
use crate::{Result, rope};

pub const FAMILY: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_moe"],
    scopes: &["visual."],
    projector: "qwen3vl_merger",
    language_models: &["qwen3_5_text", "qwen3_5_moe_text"],
    renames: &[
        (PATCHES, "v.patch_embd"),
        ("visual.pos_embed", "v.position_embd"),
        ("visual.merger.norm", "v.post_ln"),
        ("visual.merger.linear_fc1", "mm.0"),
        ("visual.merger.linear_fc2", "mm.2"),
        ("visual.blocks", "v.blk"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("norm", "ln"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
    ],
    keys: [("hidden_size", 1152), ("intermediate_size", 4304), ("depth", 27), ("num_heads", 16), ("patch_size", 16)],
    translate,
    build,
    reading,
    marks: Marks { placeholder: "<|image_pad|>", written: "<|vision_start|><|image_pad|><|vision_end|>" },
    expansion: |_| FAMILY.marks.placeholder.into(),
};

const PATCHES: &str = "visual.patch_embed.proj";
const DEEP: &str = "deepstack_visual_indexes";
const EPS: f32 = 1e-6;

fn reading(text: &Settings) -> Result<Reading> {
    let sections = rope::section(text)?.get::<[usize; 3]>("mrope_section", "three whole numbers")?;
    let [_, rows, columns] = sections.unwrap_or([11, 11, 10]);
    Ok(Reading { sections: Some([rows, columns]), ..Reading::default() })
}

fn translate(clip: &Settings, model: &Settings, parts: &mut Parts) -> Result<()> {
    let own = model.below(&model.text("general.architecture")?.unwrap_or_default());
    let mut sections = ["rope.dimension_sections", "mrope_sections", "rope.mrope_section"].into_iter();
    let sections = sections.find_map(|key| own.value(key)?.as_array()?.get(..3));
    parts.whole.set("text_config.rope_parameters", json!({ "mrope_section": sections }));
    if clip.get::<Vec<bool>>("is_deepstack_layers", "a list")?.is_some_and(|layers| layers.contains(&true)) {
        return Err(clip.unsupported("is_deepstack_layers", "that is Qwen3-VL's tower, and not Qwen3.5's"));
    }
    let side =
        clip.count("image_size", SIZES)?.ok_or_else(|| clip.missing("image_size"))? / parts.shape(&FAMILY)?.patch;
    parts.vision.set("num_position_embeddings", (side * side).into());
    parts.vision.take("spatial_merge_size", clip, "spatial_merge_size");
    // Most files have no bounds. These are the published processor's.
    parts.processor.set("size", json!({ "shortest_edge": 1 << 16, "longest_edge": 1 << 24 }));
    parts.processor.take("min_pixels", clip, "image_min_pixels");
    parts.processor.take("max_pixels", clip, "image_max_pixels");
    Ok(())
}

/// A picture is a video of equal frames, so their matrices add up.
fn patch_matrix(parts: &Parts, Shape { width, patch, .. }: Shape) -> Result<Vec<f32>> {
    let name = format!("{PATCHES}.weight");
    if parts.tensors.is_gguf() {
        let frame = |name: &str| parts.tensors.numbers(name, &[width, 3, patch, patch]);
        return Ok(frame(&name)?.iter().zip(frame(&format!("{name}.1"))?).map(|(a, b)| a + b).collect());
    }
    let (frames, area) = (parts.vision.count("temporal_patch_size", 1..=16)?.unwrap_or(2), patch * patch);
    let numbers = parts.tensors.numbers(&name, &[width, 3, frames, patch, patch])?;
    let channels = numbers.chunks(frames * area);
    Ok(channels.flat_map(|all| (0..area).map(move |pixel| all[pixel..].iter().step_by(area).sum())).collect())
}

fn build(g: &mut Graph, parts: &mut Parts) -> Result<Preprocessing> {
    let shape @ Shape { width, inner, layers, patch, .. } = parts.shape(&FAMILY)?;
    if parts.vision.value(DEEP).and_then(Value::as_array).is_some_and(|layers| !layers.is_empty()) {
        return Err(parts.vision.unsupported(DEEP, "a tower that feeds several layers is not supported"));
    }
    let (head_dim, function) = (parts.head_dim(&FAMILY, None, 4)?, parts.gelu("hidden_act")?);
    let rotary = parts.rotary(head_dim, 1e4)?;
    let merge = parts.vision.count("spatial_merge_size", 1..=16)?.unwrap_or(2);
    let positions = parts.vision.count("num_position_embeddings", 1..=1 << 20)?.unwrap_or(2304);
    let bound = |old: &str, new: &str| {
        let (size, pixels) = (parts.processor.section("size")?, 1..=1 << 40);
        parts.processor.count(old, pixels.clone())?.or(size.count(new, pixels)?).ok_or(size.missing(new))
    };
    let most = bound("max_pixels", "longest_edge")?.min(MAX_PATCHES * patch * patch);
    let sizing = Sizing::Area { least: bound("min_pixels", "shortest_edge")?.min(most), most };
    let patching = parts.patching(patch, merge, true)?;

    let matrix = patch_matrix(parts, shape)?;
    let mut x = parts.project_patches(g, patching, PATCHES, &matrix, true);
    for corner in 0..4 {
        let key = Key::Corner { side: positions.isqrt(), corner };
        let position = g.lookup(scope("visual.pos_embed"), key, positions, width);
        x = g.add(x, position);
    }
    for w in (0..layers).map(|layer| format!("visual.blocks.{layer}")) {
        let names = ["q", "k", "v"].map(|name| format!("{w}.attn.{name}"));
        for (kind, columns) in [("weight", width), ("bias", 1)] {
            let slots = names.each_ref().map(|name| format!("{name}.{kind}"));
            parts.tensors.split(&format!("{w}.attn.qkv.{kind}"), &[3 * width, columns], &slots, &[width, columns])?;
        }
        let h = g.layer_norm(x, scope(&w).get("norm1"), EPS);
        let [q, k, v] = names.map(|name| g.linear(h, scope(name), width, true));
        let [q, k] = [q, k].map(|x| g.axial_rope(x, head_dim, &rotary, Axes::Shared));
        let attended = g.bidirectional_attention([q, k, v], head_dim);
        let branch = g.linear(attended, scope(&w).get("attn.proj"), width, true);
        x = g.add(x, branch);
        x = ffn_block(g, x, &w, ["norm2", "mlp.linear_fc1", "mlp.linear_fc2"], inner, (EPS, function));
    }
    let w = scope("visual.merger");
    let x = g.layer_norm(x, w.get("norm"), EPS);
    let x = g.merge(x, Merging::SideBySide, merge * merge);
    let x = g.linear(x, w.get("linear_fc1"), g.width(x), true);
    let x = g.activate(x, Nonlinearity::Gelu);
    g.linear(x, w.get("linear_fc2"), parts.out_width, true);
    Ok(Preprocessing { sizing, filter: parts.filter(Filter::Bicubic)?, patching })
}
