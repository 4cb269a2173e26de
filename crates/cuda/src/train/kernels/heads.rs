//! The kernels of each head's RMSNorm and RoPE, and the table that they read.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use soliton_graph::{Graph, Rotary, RotaryId};
use soliton_plan::Error;

use super::kernel::Kernel;
use crate::compile::Source;
use crate::device::Device;
use crate::function::Block;
use crate::prefill::kernels::{Matrix, THREADS, parameters};

parameters! {
    struct Parameter {
        x: Matrix, from: Matrix, to: Matrix, turns: Matrix, partials: Matrix, gain: u64, positions: u64,
        rows: u32, heads: u32, dim: u32, pairs: u32, lanes: u32, eps: f32,
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    dim: usize,
    pub pairs: usize,
}

impl Shape {
    pub fn of(graph: &Graph, dim: usize, rotary: Option<RotaryId>) -> Self {
        Self { dim, pairs: rotary.map_or(0, |rotary| graph.rotaries()[rotary.index()].frequencies.len()) }
    }

    /// The numbers that a thread moves at once.
    pub fn run(self) -> usize {
        if self.dim.is_multiple_of(8) && self.pairs.is_multiple_of(8) { 8 } else { 1 }
    }

    /// For `rows` rows of `heads` heads, with no matrix and no norm yet.
    pub fn parameter(self, turns: u64, positions: u64, rows: usize, heads: usize) -> Parameter {
        Parameter {
            turns: Matrix { address: turns, pitch: 2 * self.pairs as u64 },
            positions,
            rows: rows as u32,
            heads: heads as u32,
            dim: self.dim as u32,
            pairs: self.pairs as u32,
            lanes: self.lanes() as u32,
            ..Parameter::zeroed()
        }
    }

    /// Those that share a head.
    pub fn lanes(self) -> usize {
        self.dim.div_ceil(if self.run() == 1 { 8 } else { 16 }).next_power_of_two()
    }
}

pub fn source(run: usize) -> Source {
    Source { file: "train/heads.cu", defines: vec![("RUN", run)] }
}

/// The most blocks of a norm's backward step, each of which leaves a partial gradient of the gain.
pub fn partials(device: &Device) -> usize {
    2 * device.info.sms
}

/// For each position, the scaled cosines and then the sines.
pub fn turns(rotary: &Rotary, positions: usize) -> Vec<f32> {
    let row = |position: usize| {
        let angles = rotary.frequencies.iter().map(move |frequency| position as f32 * frequency);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin))
    };
    (0..positions).flat_map(row).map(|turn| turn * rotary.scale).collect()
}

/// By the length of a run: the forward kernel, and the backward ones without and with a norm.
pub struct Kernels(pub HashMap<usize, [Kernel; 3]>);

impl Kernels {
    pub fn load(device: &Device, shapes: impl Iterator<Item = Shape>) -> Result<Self, Error> {
        let load = |shape: Shape| {
            let source = source(shape.run());
            let block = Block { threads: THREADS, shared_bytes: THREADS * 16 * size_of::<f32>() };
            let plain = |name| Kernel::plain(device, &source, name);
            let with_norm = Kernel::load(device, &source, c"heads_back", block)?;
            Ok((shape.run(), [plain(c"heads")?, plain(c"rope_back")?, with_norm]))
        };
        shapes.map(load).collect::<Result<_, _>>().map(Self)
    }
}
