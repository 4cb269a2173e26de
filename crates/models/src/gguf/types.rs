//! The numbers by which GGUF knows the types of metadata and of tensors.

use soliton_graph::Format;

pub const MAGIC: &[u8; 4] = b"GGUF";
/// Of the start of the data and of each tensor in it, in bytes, unless `general.alignment` says otherwise.
pub const DEFAULT_ALIGNMENT: u64 = 32;

/// The type of a metadata value. The discriminant is what the file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    /// A u64 length, then UTF-8.
    Text,
    /// The elements' kind as a u32, a u64 count, then the elements.
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    pub fn from_id(id: u32) -> Option<Self> {
        use Kind::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, Text, Array, U64, I64, F64].into_iter().find(|&kind| kind as u32 == id)
    }

    /// The size of the smallest value of this kind.
    pub fn least_bytes(self) -> u64 {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::Text => 8,
            Self::Array => 12,
        }
    }
}

/// The values of `tokenizer.ggml.token_type`.
pub mod token {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    /// A special token.
    pub const CONTROL: i32 = 3;
    /// An added token that is not special.
    pub const USER_DEFINED: i32 = 4;
    /// Fills the list up to the model's vocabulary.
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// ggml's tensor types: the id, the name, and the format if Soliton has it.
pub const TENSOR_TYPES: [(u32, &str, Option<Format>); 34] = [
    (0, "F32", Some(Format::F32)),
    (1, "F16", Some(Format::F16)),
    (2, "Q4_0", Some(Format::Q4_0)),
    (3, "Q4_1", Some(Format::Q4_1)),
    (6, "Q5_0", Some(Format::Q5_0)),
    (7, "Q5_1", Some(Format::Q5_1)),
    (8, "Q8_0", Some(Format::Q8_0)),
    (9, "Q8_1", None),
    (10, "Q2_K", Some(Format::Q2K)),
    (11, "Q3_K", Some(Format::Q3K)),
    (12, "Q4_K", Some(Format::Q4K)),
    (13, "Q5_K", Some(Format::Q5K)),
    (14, "Q6_K", Some(Format::Q6K)),
    (15, "Q8_K", None),
    (16, "IQ2_XXS", Some(Format::Iq2Xxs)),
    (17, "IQ2_XS", Some(Format::Iq2Xs)),
    (18, "IQ3_XXS", Some(Format::Iq3Xxs)),
    (19, "IQ1_S", Some(Format::Iq1S)),
    (20, "IQ4_NL", Some(Format::Iq4Nl)),
    (21, "IQ3_S", Some(Format::Iq3S)),
    (22, "IQ2_S", Some(Format::Iq2S)),
    (23, "IQ4_XS", Some(Format::Iq4Xs)),
    (24, "I8", None),
    (25, "I16", None),
    (26, "I32", None),
    (27, "I64", None),
    (28, "F64", None),
    (29, "IQ1_M", Some(Format::Iq1M)),
    (30, "BF16", Some(Format::Bf16)),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (39, "MXFP4", Some(Format::Mxfp4)),
    (40, "NVFP4", Some(Format::Nvfp4)),
    (41, "Q1_0", None),
];
