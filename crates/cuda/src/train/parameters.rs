//! The parameters of the kernels in `rows.cu` and `tokens.cu`, field for field.

use bytemuck::{Pod, Zeroable};

use crate::prefill::kernels::{Extent, Matrix, parameters};

parameters! {
    struct GatedBack {
        gate: Matrix, input: Matrix, out_gradient: Matrix, gate_gradient: Matrix, input_gradient: Matrix, extent: Extent,
    }
    struct SumRows { from: Matrix, partials: Matrix, extent: Extent, rows: u64 }
    struct AddPartials { partials: Matrix, gradient: u64, count: u32, width: u32 }
    struct EmbedBack { residual: Matrix, table: Matrix, tokens: u64, rows: u64, starts: u64, extent: Extent }
    struct Move { from: Matrix, to: Matrix, rows: u64, extent: Extent }
    struct CrossEntropy { logits: Matrix, labels: u64, losses: u64, vocab: u32, learns: u32, scale: f32, cap: f32 }
    struct AddRows { residual: Matrix, added: Matrix, token_rows: u64, extent: Extent }
    struct Columns { logits: Matrix, narrow: Matrix, tokens: u64, count: u64, extent: Extent }
}
