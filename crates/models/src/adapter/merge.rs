//! Adding an adapter to the weights as they are read.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use soliton_graph::random::hash;
use soliton_graph::{Format, Recipe, SourceError, Tensor, TensorSource, TokenId, WeightId, WeightSpec};

use super::rounding::{self, Rounding};
use super::{Adapter, Factors, TokenRows};
use crate::files::GENERATION_CONFIG;
use crate::settings::Settings;
use crate::{Checkpoint, Result, generation};

const F16_MAX: f32 = 65504.0;

/// How merged matrices are held. Those of a quantised base are f16 with either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The base's format, rounded stochastically, so that the update reaches every device.
    Base,
    /// f16 in place of bf16, which is eight times as fine. A GPU would round much of the update away again.
    Finest,
}

impl Checkpoint {
    /// Merges the PEFT adapter in `folder`, and says what that costs. `next` is how the result will be quantised.
    pub fn load_adapter(&mut self, folder: &Path, next: Option<Recipe>, precision: Precision) -> Result<()> {
        let adapter = self.read_adapter(folder)?;
        self.add_end_tokens(&generation::end_tokens(&Settings::read_or_empty(&folder.join(GENERATION_CONFIG))?)?);
        let next_formats = next.map(|recipe| recipe.formats(&self.graph)).unwrap_or_default();
        let merged = Merged::new(self, adapter, &next_formats, precision)?;
        tracing::info!("merging {} into {} matrices", folder.display(), merged.changes.len());
        self.report_widening(&merged, next.is_some())?;
        self.weights = Arc::new(merged);
        Ok(())
    }

    /// Puts the adapter between the weights and whatever reads them, with [`Precision::Base`]. No weight is read yet.
    pub fn merge(&mut self, adapter: Adapter) -> Result<()> {
        self.weights = Arc::new(Merged::new(self, adapter, &HashMap::new(), Precision::Base)?);
        Ok(())
    }

    fn report_widening(&self, merged: &Merged, quantised_next: bool) -> Result<()> {
        let (mut count, mut stored_bytes, mut merged_bytes) = (0, 0, 0);
        for spec in merged.changes.values().map(|change| self.graph.weight(change.weight)) {
            let format = self.weights.format(spec)?;
            if format.is_quantised() {
                count += 1;
                stored_bytes += spec.rows * format.row_bytes(spec.columns);
                merged_bytes += spec.rows * Format::F16.row_bytes(spec.columns);
            }
        }
        if count > 0 && quantised_next {
            tracing::warn!(
                "quantising {count} adapted matrices again adds to their error; use the bf16 model if you can"
            );
        } else if count > 0 {
            tracing::info!(
                "the base is quantised, but adapted matrices take 2 bytes a weight ({:.1} MB in place of {:.1} MB) \
                 unless --quant is given",
                merged_bytes as f64 / 1e6,
                stored_bytes as f64 / 1e6
            );
        }
        Ok(())
    }
}

struct Merged {
    base: Arc<dyn TensorSource>,
    /// By slot name.
    changes: HashMap<String, Change>,
}

/// What an adapter does to one matrix.
struct Change {
    weight: WeightId,
    rows: TokenRows,
    factors: Option<Factors>,
    format: Format,
    precision: Precision,
}

impl Merged {
    /// `next` has the formats that matrices will be given afterwards, by slot name.
    fn new(model: &Checkpoint, adapter: Adapter, next: &HashMap<String, Format>, precision: Precision) -> Result<Self> {
        let Adapter { factors, mut token_rows } = adapter;
        let mut factors: HashMap<_, _> = factors.into_iter().map(|factors| (factors.weight, factors)).collect();
        let mut changes = HashMap::new();
        for (index, spec) in model.graph.weights().iter().enumerate() {
            let weight = WeightId::from_index(index);
            let (rows, factors) = (token_rows.remove(&weight).unwrap_or_default(), factors.remove(&weight));
            match &factors {
                Some(Factors { rank, a, b, .. }) => {
                    let stack = model.graph.expert_stacks().find(|&(stack, _)| stack == weight);
                    let columns = spec.columns * stack.map_or(1, |(_, routing)| routing.experts);
                    assert_eq!([a.len(), b.len()], [rank * columns, spec.rows * rank], "{}", spec.name);
                }
                None if rows.is_empty() => continue,
                None => {}
            }
            let (stored, next) = (model.weights.format(spec)?, next.get(&spec.name).copied());
            // A quantiser is given all the bits that there are.
            let precision = if next.is_some_and(Format::is_quantised) { Precision::Finest } else { precision };
            let format = match stored {
                _ if stored.is_quantised() && next != Some(stored) => Format::F16,
                Format::Bf16 if precision == Precision::Finest => Format::F16,
                _ => stored,
            };
            changes.insert(spec.name.clone(), Change { weight, rows, factors, format, precision });
        }
        Ok(Self { base: model.weights.clone(), changes })
    }
}

impl TensorSource for Merged {
    fn format(&self, spec: &WeightSpec) -> std::result::Result<Format, SourceError> {
        self.changes.get(&spec.name).map_or_else(|| self.base.format(spec), |change| Ok(change.format))
    }

    fn tensor(&self, spec: &WeightSpec) -> std::result::Result<Tensor, SourceError> {
        let base = self.base.tensor(spec)?;
        let Some(change) = self.changes.get(&spec.name) else { return Ok(base) };
        let format = change.format;
        let limit = if matches!(format, Format::F32 | Format::Bf16) { f32::MAX } else { F16_MAX };
        Tensor::from_rows(format, spec.rows, spec.columns, |row, values, bytes| {
            let replacement = change.rows.get(&TokenId::from_index(row));
            if replacement.is_none() && change.factors.is_none() && format == base.format {
                bytes.copy_from_slice(base.row(row));
                return Ok(());
            }
            let original = base.decode_row(row);
            values.copy_from_slice(replacement.unwrap_or(&original));
            if let Some(factors) = &change.factors {
                factors.add_to(row, values);
            }
            // A fold, unlike a search, vectorises.
            if !values.iter().fold(true, |all, value| all & (value.abs() <= limit)) {
                let problem =
                    format!("with the adapter, row {row} of {} is too large for {}", spec.name, format.name());
                return Err(SourceError(format!("{problem}; check that the adapter's training did not diverge")));
            }
            let key = hash(change.weight.0.into(), row as u64);
            match change.precision {
                _ if format != base.format => format.encode(values, bytes),
                _ if format.is_quantised() => {
                    rounding::to_levels(format, key, &original, values);
                    format.encode(values, bytes);
                }
                Precision::Base => Rounding::Stochastic(key).encode_row(format, &original, values, bytes),
                Precision::Finest => Rounding::Stochastic(key).encode(format, values, bytes),
            }
            Ok(())
        })
    }

    fn files(&self) -> Vec<Arc<dyn soliton_graph::SourceFile>> {
        self.base.files()
    }
}
