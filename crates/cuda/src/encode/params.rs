//! The parameters of the kernels in `kernels/encode/`, which find them in `generated/encode.cuh`.

use soliton_graph::encoder::Nonlinearity;
use soliton_plan::encode::MAX_TABLES;

use crate::abi::{self, Spare, shared_constants, shared_enum, shared_struct};
use crate::prefill::kernels::{Extent, Matrix};

shared_enum! {
    enum Pointwise: u32 { Identity, ExactGelu, ApproximateGelu, Tanh, }
}

impl Pointwise {
    pub fn of(function: Option<Nonlinearity>) -> Self {
        match function {
            None => Self::Identity,
            Some(Nonlinearity::Gelu) => Self::ExactGelu,
            Some(Nonlinearity::GeluTanh) => Self::ApproximateGelu,
            Some(Nonlinearity::Tanh) => Self::Tanh,
        }
    }
}

shared_struct! {
    struct SumTables {
        tables: [Matrix; MAX_TABLES] as "Matrix<const bf16>",
        /// Each token's row of a table, or null if there is no such table.
        keys: [u64; MAX_TABLES] as "const u32*",
        residual: Matrix as "Matrix<float>",
        extent: Extent,
    }

    /// As [`soliton_plan::encode::Normalise`], with null for what it lacks.
    struct Normalise {
        residual: Matrix as "Matrix<float>",
        out: Matrix as "Matrix<bf16>",
        pending_bias: u64 as "const float*",
        gain: u64 as "const float*",
        bias: u64 as "const float*",
        rows: u32,
        width: u32,
        in_place: u32,
        eps: f32,
    }

    /// A product's bias, if it is not null, and then its function, in place.
    struct Finish {
        out: Matrix,
        bias: u64 as "const float*",
        extent: Extent,
        function: u32 as "Pointwise",
        spare: Spare<4>,
    }

    struct Pool {
        residual: Matrix as "Matrix<const float>",
        out: Matrix,
        /// The first and the end of the rows that count, for each sample.
        spans: u64 as "const u32*",
        extent: Extent,
        takes_max: u32,
        spare: Spare<4>,
    }

    /// As [`SumTables`], with each row times its share.
    struct BlendTables {
        tables: [Matrix; MAX_TABLES] as "Matrix<const bf16>",
        keys: [u64; MAX_TABLES] as "const u32*",
        shares: [u64; MAX_TABLES] as "const float*",
        residual: Matrix as "Matrix<float>",
        extent: Extent,
    }

    /// As [`soliton_graph::encoder::Patching`].
    struct CutPatches {
        out: Matrix as "Matrix<bf16>",
        pixels: u64 as "const u8*",
        /// For each patch, its first byte, and the bytes from one of its lines to the next.
        origins: u64 as "const u32*",
        extent: Extent,
        scale: [f32; 3],
        offset: [f32; 3],
        size: u32,
        spare: Spare<4>,
    }

    /// As [`soliton_graph::encoder::Axes::layout`]. A piece of the extent is a pair.
    struct TurnAxes {
        x: Matrix as "Matrix<bf16>",
        /// For each position, the cosines and then the sines.
        turns: u64 as "const float*",
        /// Each patch's row and column.
        places: u64 as "const u32*",
        extent: Extent,
        starts: [u32; 2],
        gap: u32,
        frequencies: u32,
    }

    struct Clamp {
        x: Matrix,
        out: Matrix,
        extent: Extent,
        least: f32,
        most: f32,
    }

    struct AddBranch {
        branch: Matrix as "Matrix<const float>",
        residual: Matrix as "Matrix<float>",
        extent: Extent,
    }

    /// Each `width` columns of a merged row are the sum of `summed` of its `count` rows, times `factor`.
    struct MergeRows {
        residual: Matrix as "Matrix<const float>",
        out: Matrix,
        /// Both are null, or neither.
        mean: u64 as "const float*",
        gain: u64 as "const float*",
        extent: Extent,
        width: u32,
        count: u32,
        summed: u32,
        factor: f32,
    }
}

pub fn header() -> String {
    let definitions = [
        shared_constants!(MAX_TABLES),
        Pointwise::definition(),
        SumTables::definition(),
        Normalise::definition(),
        Finish::definition(),
        Pool::definition(),
        BlendTables::definition(),
        CutPatches::definition(),
        TurnAxes::definition(),
        Clamp::definition(),
        AddBranch::definition(),
        MergeRows::definition(),
    ];
    abi::header(&["prefill/piece.cuh"], &definitions)
}
