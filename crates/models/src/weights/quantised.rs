//! How safetensors hold a matrix `NAME` of `N` rows and `K` columns in FP8 or NVFP4. Experts have a dimension in front.
//!
//! | | Codes | Scales | Global scale |
//! |---|---|---|---|
//! | FP8 | `NAME`, `[N, K]` | `NAME_scale` or `NAME_scale_inv`, which both multiply: one, one for each row, or one for each block | |
//! | NVFP4 by ModelOpt | `NAME`, `[N, K / 2]` | `NAME_scale`, `[N, K / 16]` | `NAME_scale_2` multiplies |
//! | NVFP4 by compressed-tensors | `NAME_packed`, the same | The same | `NAME_global_scale` divides |

use safetensors::Dtype;
use soliton_graph::{Format, SourceError, Tensor, WeightSpec};

use super::{Found, Holder, ONE_CHECKPOINT, Stored, Weights, format_of};
use crate::scaled::{self, FP8_BLOCK, NVFP4_GROUP, Scales};
use crate::{Error, Result};

/// What follows a matrix's name in that of its scales.
pub const SCALES: [&str; 2] = ["_scale_inv", "_scale"];

/// These say how to round a module's input, or the cache. Neither is rounded to these formats here.
const ACTIVATION_SCALES: [&str; 8] = [
    ".input_scale",
    ".input_global_scale",
    ".activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".prob_scale",
];

pub fn is_activation_scale(name: &str) -> bool {
    ACTIVATION_SCALES.iter().any(|end| name.ends_with(end))
}

#[derive(Clone, Copy)]
pub enum Scheme {
    /// With the rows and the columns that share a scale.
    Fp8 {
        tile: [usize; 2],
    },
    Nvfp4 {
        divides: bool,
    },
}

/// A matrix's shape in the file.
#[derive(Clone, Copy)]
struct Shape<'a> {
    /// None or one number.
    experts: &'a [usize],
    rows: usize,
    columns: usize,
}

impl Shape<'_> {
    fn of_each(self, dimensions: &[usize]) -> Vec<usize> {
        [self.experts, dimensions].concat()
    }

    fn is_one_of(self, stored: &Stored, shapes: &[&[usize]]) -> bool {
        shapes.iter().any(|shape| stored.shape == self.of_each(shape))
    }

    /// The rows and the columns that share each of these scales.
    fn tile(self, (name, scales): Holder<'_>) -> Result<[usize; 2]> {
        format_of(&scales.file, name, scales.dtype)?;
        let Self { rows, columns, .. } = self;
        let [down, across] = [rows, columns].map(|size| size.div_ceil(FP8_BLOCK));
        if self.is_one_of(scales, &[&[], &[1], &[1, 1]]) {
            Ok([rows, columns])
        } else if self.is_one_of(scales, &[&[rows], &[rows, 1]]) {
            Ok([1, columns])
        } else if self.is_one_of(scales, &[&[down, across], &[down, 1, across, 1]]) {
            Ok([FP8_BLOCK; 2])
        } else {
            let problem = format!(
                "{name} has shape {:?}, but a matrix of {rows} by {columns} may have one scale, one for each row, or one \
                 for each block of {FP8_BLOCK} by {FP8_BLOCK}",
                scales.shape
            );
            Err(Error::unsupported(&scales.file, format!("{problem}; use the bf16 checkpoint, or a GGUF file")))
        }
    }
}

impl Weights {
    /// The tensors of a matrix, if it is quantised.
    pub(super) fn quantised(&self, name: &str, shape: &[usize]) -> Result<Option<Found<'_>>> {
        let Some((experts, &[rows, columns])) = shape.split_last_chunk() else { return Ok(None) };
        let shape = Shape { experts, rows, columns };
        let get = |suffix: &str| self.tensors.get_key_value(&format!("{name}{suffix}"));
        match (get(""), get("_packed")) {
            (Some(codes), _) if codes.1.dtype == Dtype::F8_E4M3 => {
                codes.1.check_shape(name, &shape.of_each(&[rows, columns]))?;
                let scales = get(SCALES[0]).map_or_else(|| self.stored(&format!("{name}{}", SCALES[1])), Ok)?;
                let scheme = Some(Scheme::Fp8 { tile: shape.tile(scales)? });
                Ok(Some(Found { format: scaled::held_as(Format::Fp8, columns), holders: vec![codes, scales], scheme }))
            }
            (Some(codes), _) if codes.1.dtype == Dtype::U8 && get("_scale_2").is_some() => {
                self.nvfp4(name, shape, codes, false).map(Some)
            }
            (None, Some(codes)) => self.nvfp4(name, shape, codes, true).map(Some),
            _ => Ok(None),
        }
    }

    fn nvfp4<'a>(&'a self, name: &str, shape: Shape<'_>, codes: Holder<'a>, divides: bool) -> Result<Found<'a>> {
        let Shape { rows, columns, .. } = shape;
        codes.1.check_type(codes.0, Dtype::U8)?;
        if !columns.is_multiple_of(NVFP4_GROUP) {
            let problem = format!("{name} is NVFP4, but the config's rows of {columns} are not whole groups");
            return Err(Error::file(&codes.1.file, format!("{problem}; {ONE_CHECKPOINT}")));
        }
        codes.1.check_shape(codes.0, &shape.of_each(&[rows, columns / 2]))?;
        let groups = self.stored(&format!("{name}_scale"))?;
        groups.1.check_type(groups.0, Dtype::F8_E4M3)?;
        groups.1.check_shape(groups.0, &shape.of_each(&[rows, columns / NVFP4_GROUP]))?;
        let global = self.stored(&format!("{name}{}", if divides { "_global_scale" } else { "_scale_2" }))?;
        if shape.tile(global)? != [rows, columns] {
            global.1.check_shape(global.0, &shape.of_each(&[1]))?;
        }
        let format = scaled::held_as(Format::ScaledNvfp4, columns);
        Ok(Found { format, holders: vec![codes, groups, global], scheme: Some(Scheme::Nvfp4 { divides }) })
    }
}

impl Scheme {
    /// `holders` are as they were found, and hold this many `experts`, or 1.
    pub(super) fn read(
        self,
        spec: &WeightSpec,
        experts: usize,
        holders: &[Holder<'_>],
    ) -> std::result::Result<Tensor, SourceError> {
        let shape = [spec.rows / experts, spec.columns];
        let scales = |(name, stored): Holder<'_>, tile| {
            let format = format_of(&stored.file, name, stored.dtype).map_err(|error| SourceError(error.to_string()))?;
            let mut values = vec![0.0; stored.shape.iter().product()];
            format.decode(&stored.bytes(), &mut values);
            Scales::new(name, values, shape, tile)
        };
        let codes = holders[0].1.bytes();
        match self {
            Self::Fp8 { tile } => scaled::fp8(spec, &codes, &scales(holders[1], tile)?),
            Self::Nvfp4 { divides } => {
                let global = scales(holders[2], shape)?;
                let global = if divides { global.dividing(holders[2].0)? } else { global };
                scaled::nvfp4(spec, &codes, &holders[1].1.bytes(), &global)
            }
        }
    }
}
