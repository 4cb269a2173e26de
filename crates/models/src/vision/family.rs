//! What the vision families share. Each is one file that holds its names, its processor's rule and its equations.

use std::ops::RangeInclusive;

use soliton_graph::encoder::{Nonlinearity, Patching};
use soliton_graph::{Graph, Rotary, Scope, TokenId, Value};

use super::resize::Filter;
use super::sizing::Sizing;
use super::tensors::{Renames, Tensors};
use super::{gemma4, idefics3, qwen3_5};
use crate::Result;
use crate::settings::Settings;

pub const FAMILIES: [&Family; 3] = [&idefics3::FAMILY, &qwen3_5::FAMILY, &gemma4::FAMILY];

/// With the largest tiling, an image has at most this many patches in a sample.
pub const MAX_PATCHES: usize = 1 << 17;
pub const SIZES: RangeInclusive<usize> = 1..=1 << 16;

pub struct Family {
    /// The `model_type`s of whole checkpoints that have this tower.
    pub model_types: &'static [&'static str],
    /// Where their safetensors keep it.
    pub scopes: &'static [&'static str],
    /// GGUF's name for it, and the families of the language models that it goes with.
    pub projector: &'static str,
    pub language_models: &'static [&'static str],
    pub renames: Renames,
    /// The keys of its `vision_config` for the width, the FFN's, the layers, the heads and a patch's size, each with
    /// transformers' default.
    pub keys: [(&'static str, usize); 5],
    /// Fills in, from an `mmproj` file's `clip.vision` keys and the model's own metadata, what else is read.
    pub translate: fn(&Settings, &Settings, &mut Parts) -> Result<()>,
    pub build: fn(&mut Graph, &mut Parts) -> Result<Preprocessing>,
    /// Takes the `text_config`.
    pub reading: fn(&Settings) -> Result<Reading>,
    pub marks: Marks,
    /// What a template's placeholder becomes, for this many tiles down and across. It has one for each sample.
    pub expansion: fn([usize; 2]) -> String,
}

/// How a prompt spells an image.
#[derive(Clone, Copy, Debug)]
pub struct Marks {
    /// The token that a tower's rows take the place of.
    pub placeholder: &'static str,
    /// What the family's own template writes for an image, with one placeholder.
    pub written: &'static str,
}

/// How the language model takes a tower's rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub sections: Option<[usize; 2]>,
    pub bidirectional: bool,
    /// The token under the rows, if it is not the placeholder.
    pub filler: Option<TokenId>,
}

/// What a tower is made from.
pub struct Parts {
    /// As a `config.json`, its `vision_config`, and a `preprocessor_config.json`.
    pub whole: Settings,
    pub vision: Settings,
    pub processor: Settings,
    pub tensors: Tensors,
    /// The language model's.
    pub out_width: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Preprocessing {
    pub sizing: Sizing,
    pub filter: Filter,
    pub patching: Patching,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub patch: usize,
}

impl Parts {
    pub fn shape(&self, family: &Family) -> Result<Shape> {
        let limits = [SIZES, SIZES, 1..=256, SIZES, 1..=64];
        let mut sizes = [0; 5];
        for ((size, (key, default)), limit) in sizes.iter_mut().zip(family.keys).zip(limits) {
            *size = self.vision.count(key, limit)?.unwrap_or(default);
        }
        let [width, inner, layers, heads, patch] = sizes;
        Ok(Shape { width, inner, layers, heads, patch })
    }

    /// A `given` one, or an equal share of the width. It must be a multiple of `grain`.
    pub fn head_dim(&self, family: &Family, given: Option<usize>, grain: usize) -> Result<usize> {
        let Shape { width, heads, .. } = self.shape(family)?;
        let dim = given.or(width.is_multiple_of(heads).then_some(width / heads));
        dim.filter(|&dim| dim <= 256 && dim.is_multiple_of(grain)).ok_or_else(|| {
            self.vision.unsupported(family.keys[3].0, format!("a head must be a multiple of {grain} wide, up to 256"))
        })
    }

    pub fn eps(&self, key: &str) -> Result<f32> {
        Ok(self.vision.number(key, 0.0..=1.0)?.unwrap_or(1e-6) as f32)
    }

    pub fn gelu(&self, key: &str) -> Result<Nonlinearity> {
        match self.vision.text(key)?.as_deref() {
            None | Some("gelu_pytorch_tanh") => Ok(Nonlinearity::GeluTanh),
            Some("gelu") => Ok(Nonlinearity::Gelu),
            Some(_) => Err(self.vision.unsupported(key, "a tower's activation is gelu_pytorch_tanh or gelu")),
        }
    }

    /// Of each of a patch's two axes.
    pub fn rotary(&self, head_dim: usize, default_theta: f64) -> Result<Rotary> {
        let rope = self.vision.section("rope_parameters")?;
        if rope.text("rope_type")?.is_some_and(|kind| kind != "axial" && kind != "default") {
            return Err(rope.unsupported("rope_type", "a tower's RoPE is axial"));
        }
        let (theta, count) = (rope.number("rope_theta", 1.0..=1e12)?.unwrap_or(default_theta) as f32, head_dim / 4);
        let frequencies = (0..count).map(|index| theta.powf(index as f32 / count as f32).recip()).collect();
        Ok(Rotary { frequencies, scale: 1.0 })
    }

    pub fn filter(&self, default: Filter) -> Result<Filter> {
        if !self.processor.flag("do_resize", true)? {
            return Err(self.processor.unsupported("do_resize", "images are always resized"));
        }
        match self.processor.count("resample", 0..=5)? {
            None => Ok(default),
            Some(1) => Ok(Filter::Lanczos),
            Some(2) => Ok(Filter::Bilinear),
            Some(3) => Ok(Filter::Bicubic),
            Some(_) => Err(self.processor.unsupported("resample", "the supported filters are 1, 2 and 3")),
        }
    }

    /// `normalises` is the processor's default.
    pub fn patching(&self, size: usize, merge: usize, normalises: bool) -> Result<Patching> {
        let p = &self.processor;
        let factor = p.number("rescale_factor", 0.0..=1.0)?.unwrap_or(1.0 / 255.0);
        let factor = if p.flag("do_rescale", true)? { factor as f32 } else { 1.0 };
        let channels = |key| p.get::<[f32; 3]>(key, "three numbers")?.ok_or_else(|| p.missing(key));
        let (mean, spread) = match p.flag("do_normalize", normalises)? {
            true => (channels("image_mean")?, channels("image_std")?),
            false => ([0.0; 3], [1.0; 3]),
        };
        if spread.iter().any(|&spread| spread <= 0.0) {
            return Err(p.invalid("image_std", "above 0"));
        }
        let offset = std::array::from_fn(|channel| -mean[channel] / spread[channel]);
        Ok(Patching { size, merge, scale: spread.map(|spread| factor / spread), offset })
    }

    /// The stream's first term. `matrix` has a row for each of its numbers, in the order of a patch's.
    pub fn project_patches(&mut self, g: &mut Graph, patching: Patching, w: &str, matrix: &[f32], bias: bool) -> Value {
        let padding = vec![0.0; patching.width() - patching.bytes()];
        let rows: Vec<_> = matrix.chunks(patching.bytes()).map(|row| [row, &padding].concat()).collect();
        self.tensors.derive(&format!("{w}.weight"), &[rows.len(), patching.width()], &rows.concat());
        let patches = g.patches(patching);
        g.linear(patches, scope(w), rows.len(), bias)
    }
}

pub fn scope(name: impl std::fmt::Display) -> Scope {
    Scope::root().get(name)
}

/// `x + second(function(first(norm(x))))`, with biases. `names` are those three weights' in `w`.
pub fn ffn_block(g: &mut Graph, x: Value, w: &str, names: [&str; 3], inner: usize, how: (f32, Nonlinearity)) -> Value {
    let ([norm, first, second], (eps, function)) = (names.map(|name| scope(w).get(name)), how);
    let h = g.layer_norm(x, norm, eps);
    let h = g.linear(h, first, inner, true);
    let h = g.activate(h, function);
    let branch = g.linear(h, second, g.width(x), true);
    g.add(x, branch)
}
