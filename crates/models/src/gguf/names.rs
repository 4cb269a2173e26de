//! Where GGUF keeps each of a graph's weights.

use soliton_graph::WeightSpec;

use crate::family::Config;
use crate::mtp;

pub const EMBEDDING: &str = "token_embd.weight";
/// Absent if the head is tied to the embedding.
pub const HEAD: &str = "output.weight";
/// One f32 for each pair of a head, which divides that pair's frequency.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Llama's modules, three of the model and then those of a layer; then Qwen's experts.
const MODULES: [(&str, &str); 18] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// `model.layers.3.mlp.up_proj.weight` is `blk.3.ffn_up.weight`. An MTP layer is the block after the model's last.
pub fn tensor_name(config: &Config, name: &str) -> String {
    let in_mtp = name.strip_prefix(mtp::SCOPE).map(|rest| rest.strip_prefix("layers.0.").unwrap_or(rest));
    let (block, name) = match name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, rest)) => (format!("blk.{layer}."), rest),
        None => in_mtp.map_or((String::new(), name), |rest| (format!("blk.{}.", config.layers.len()), rest)),
    };
    let renamed = config.family.storage.gguf_names.iter().chain(&MODULES).find_map(|(ours, theirs)| {
        let part = name.strip_prefix(ours).filter(|part| ["", ".weight", ".bias"].contains(part))?;
        Some(format!("{block}{theirs}{part}"))
    });
    renamed.expect("each family's modules are in the tables")
}

/// The name of what multiplies an NVFP4 matrix, from the matrix's own in the file.
pub fn scales_of(matrix: &str) -> String {
    format!("{}.scale", matrix.trim_end_matches(".weight"))
}

/// Whether the file holds this weight's outputs (a matrix's rows, a bias's numbers) in the order of [`stored_output`].
pub fn is_interleaved(config: &Config, spec: &WeightSpec) -> bool {
    config.family.storage.gguf_interleaved && [".q_proj.", ".k_proj."].iter().any(|module| spec.name.contains(module))
}

/// Where the file holds the graph's output `index`. Our RoPE pairs `i` with `i + head_dim / 2`; GGUF's Llama
/// pairs neighbours.
pub fn stored_output(index: usize, head_dim: usize) -> usize {
    let (within, half) = (index % head_dim, head_dim / 2);
    index - within + 2 * (within % half) + within / half
}
