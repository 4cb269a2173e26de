//! The config of BERT and its kin.

use soliton_graph::encoder::{Key, Nonlinearity};
use soliton_graph::{MAX_HEAD_DIM, TokenId};

use super::{MAX_FFN, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, size};
use crate::Result;
use crate::family::bert::Family;
use crate::rope::MAX_CONTEXT;
use crate::settings::Settings;

pub struct Config {
    pub family: Family,
    pub vocab: usize,
    pub width: usize,
    pub ffn: usize,
    pub layers: usize,
    pub head_dim: usize,
    pub eps: f32,
    pub function: Nonlinearity,
    /// The rows of the table of segments, and of that of positions.
    pub segments: usize,
    pub positions: usize,
    pub position_key: Key,
    /// The most tokens that have a position.
    pub context: usize,
}

impl Config {
    pub fn from_settings(family: Family, settings: &Settings) -> Result<Self> {
        refuse_other_equations(settings)?;
        let width = size(settings, "hidden_size", MAX_WIDTH)?;
        let heads = size(settings, "num_attention_heads", MAX_HEADS)?;
        if !width.is_multiple_of(heads) {
            return Err(settings.invalid("num_attention_heads", format!("a divisor of hidden_size ({width})")));
        }
        if width / heads > MAX_HEAD_DIM {
            return Err(settings.unsupported("num_attention_heads", format!("heads of {} are too wide", width / heads)));
        }
        let function = match settings.text("hidden_act")?.as_deref() {
            None | Some("gelu") => Nonlinearity::Gelu,
            Some("gelu_new" | "gelu_pytorch_tanh") => Nonlinearity::GeluTanh,
            Some(_) => return Err(settings.unsupported("hidden_act", "the only supported activation is gelu")),
        };
        let positions = settings.count("max_position_embeddings", 3..=MAX_CONTEXT)?.unwrap_or(512);
        let (position_key, context) = if family.is_roberta {
            let padding = settings.count("pad_token_id", 0..=positions - 2)?.unwrap_or(1);
            (Key::PositionAfter(TokenId::from_index(padding)), positions - padding - 1)
        } else {
            (Key::Position, positions)
        };
        Ok(Self {
            family,
            vocab: size(settings, "vocab_size", MAX_VOCAB)?,
            width,
            ffn: size(settings, "intermediate_size", MAX_FFN)?,
            layers: size(settings, "num_hidden_layers", MAX_LAYERS)?,
            head_dim: width / heads,
            eps: settings.number("layer_norm_eps", 1e-30..=1.0)?.unwrap_or(1e-12) as f32,
            function,
            segments: settings.count("type_vocab_size", 1..=256)?.unwrap_or(2),
            positions,
            position_key,
            context,
        })
    }
}

fn refuse_other_equations(settings: &Settings) -> Result<()> {
    const POSITIONS: &str = "position_embedding_type";
    if settings.text(POSITIONS)?.is_some_and(|kind| kind != "absolute") {
        return Err(settings.unsupported(POSITIONS, "only absolute positions are supported"));
    }
    for key in ["is_decoder", "add_cross_attention"] {
        if settings.flag(key, false)? {
            return Err(settings.unsupported(key, "this family is supported only as an encoder"));
        }
    }
    Ok(())
}
