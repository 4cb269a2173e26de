//! The parameters of the kernels in `kernels/encode/rows.cu`, which find them in `generated/encode.cuh`.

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
}

pub fn header() -> String {
    let definitions = [
        shared_constants!(MAX_TABLES),
        Pointwise::definition(),
        SumTables::definition(),
        Normalise::definition(),
        Finish::definition(),
        Pool::definition(),
    ];
    abi::header(&["prefill/piece.cuh"], &definitions)
}
