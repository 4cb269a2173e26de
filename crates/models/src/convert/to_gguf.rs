//! A checkpoint as one GGUF file.

use std::path::Path;

use soliton_graph::{Format, Recipe, Tensor, WeightRole, WeightSpec};

use super::sink::{Sink, Watcher};
use super::{metadata, vocabulary};
use crate::family::Config;
use crate::gguf::names::{ROPE_FACTORS, is_interleaved, stored_output, tensor_name};
use crate::gguf::types::DEFAULT_ALIGNMENT;
use crate::gguf::writer::HeaderWriter;
use crate::layout::{self, Style};
use crate::{Checkpoint, Result};

pub fn write(checkpoint: &Checkpoint, recipe: Option<Recipe>, path: &Path, watcher: Watcher<'_>) -> Result<u64> {
    let config = super::config(checkpoint)?;
    let (specs, source) = (&layout::tensors(&config), layout::packed(&config, Style::Gguf, checkpoint.weights.clone()));
    let mut header = HeaderWriter::default();
    metadata::describe(&mut header, checkpoint, &config, recipe)?;
    let factors = metadata::describe_rope(&mut header, checkpoint.settings()?, &config)?;
    vocabulary::describe(&mut header, checkpoint)?;

    if let Some(factors) = &factors {
        header.tensor(ROPE_FACTORS, &[factors.len()], Format::F32);
    }
    for spec in specs {
        // llama.cpp takes vectors only in f32.
        let format = if spec.role == WeightRole::Matrix { source.format(spec)? } else { Format::F32 };
        let shape: Vec<_> = layout::shape(spec, Style::Gguf, config.expert_count()).into_iter().rev().collect();
        header.tensor(&tensor_name(&config, &spec.name), &shape, format);
    }

    let mut sink = Sink::create(path, &header.bytes(), header.data_bytes, watcher)?;
    if let Some(factors) = &factors {
        sink.tensor(&column(factors), 0..factors.len(), Format::F32, DEFAULT_ALIGNMENT)?;
    }
    for spec in specs {
        let mut tensor = source.tensor(spec)?;
        if spec.role != WeightRole::Matrix {
            tensor = column(&(0..tensor.rows).flat_map(|row| tensor.decode_row(row)).collect::<Vec<_>>());
        }
        sink.tensor(&tensor, stored_order(&config, spec, tensor.rows), tensor.format, DEFAULT_ALIGNMENT)?;
    }
    sink.finish()
}

/// A vector with a row for each number, so that a bias is reordered as its matrix is.
fn column(values: &[f32]) -> Tensor {
    let mut data = vec![0; Format::F32.row_bytes(values.len())];
    Format::F32.encode(values, &mut data);
    Tensor { format: Format::F32, rows: values.len(), columns: 1, data: data.into() }
}

/// The graph's outputs, in the order that the file holds them.
fn stored_order(config: &Config, spec: &WeightSpec, outputs: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..outputs).collect();
    if is_interleaved(config, spec) {
        order.sort_by_key(|&output| stored_output(output, config.full.heads.dim));
    }
    order
}
