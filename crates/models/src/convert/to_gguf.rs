//! A checkpoint as one GGUF file.

use std::collections::HashMap;
use std::path::Path;

use soliton_graph::{Format, Recipe, Tensor, TensorSource, WeightRole, WeightSpec};

use super::sink::{Sink, Watcher};
use super::{metadata, vocabulary};
use crate::family::Config;
use crate::gguf::names::{ROPE_FACTORS, is_interleaved, scales_of, stored_output, tensor_name};
use crate::gguf::types::DEFAULT_ALIGNMENT;
use crate::gguf::writer::HeaderWriter;
use crate::layout::{self, Style};
use crate::{Checkpoint, Result, scaled};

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
    let entries = entries(&config, specs, &*source)?;
    for &Entry { spec, format, scales } in &entries {
        let name = tensor_name(&config, &spec.name);
        let shape: Vec<_> = layout::shape(spec, Style::Gguf, config.expert_count()).into_iter().rev().collect();
        header.tensor(&name, &shape, format);
        if let Some(GlobalScales { count, .. }) = scales {
            header.tensor(&scales_of(&name), &[count], Format::F32);
        }
    }

    let mut sink = Sink::create(path, &header.bytes(), header.data_bytes, watcher)?;
    if let Some(factors) = &factors {
        sink.tensor(&column(factors), 0..factors.len(), Format::F32, DEFAULT_ALIGNMENT)?;
    }
    for Entry { spec, format, scales } in entries {
        let mut tensor = source.tensor(spec)?;
        let mut global = Vec::new();
        if spec.role != WeightRole::Matrix {
            tensor = column(&(0..tensor.rows).flat_map(|row| tensor.decode_row(row)).collect::<Vec<_>>());
        } else if let Some(GlobalScales { count, namesake }) = scales {
            (tensor, global) = scaled::without_global_scales(&tensor, count)?;
            if let Some(vector) = namesake {
                global.iter_mut().zip(source.tensor(vector)?.decode_row(0)).for_each(|(scale, by)| *scale *= by);
            }
        }
        sink.tensor(&tensor, stored_order(&config, spec, tensor.rows), format, DEFAULT_ALIGNMENT)?;
        if !global.is_empty() {
            sink.tensor(&column(&global), 0..global.len(), Format::F32, DEFAULT_ALIGNMENT)?;
        }
    }
    sink.finish()
}

/// A weight, and how the file holds it.
struct Entry<'a> {
    spec: &'a WeightSpec,
    format: Format,
    scales: Option<GlobalScales<'a>>,
}

/// The tensor that follows an NVFP4 matrix.
#[derive(Clone, Copy)]
struct GlobalScales<'a> {
    count: usize,
    /// A weight of the same name, which also multiplies each expert, and so is merged with them.
    namesake: Option<&'a WeightSpec>,
}

fn entries<'a>(config: &Config, specs: &'a [WeightSpec], source: &dyn TensorSource) -> Result<Vec<Entry<'a>>> {
    let by_name: HashMap<_, _> = specs.iter().map(|spec| (tensor_name(config, &spec.name), spec)).collect();
    let (mut entries, mut widened) = (Vec::new(), 0);
    for spec in specs {
        let (format, scales) = match source.format(spec)? {
            // llama.cpp takes vectors only in f32.
            _ if spec.role != WeightRole::Matrix => (Format::F32, None),
            Format::ScaledNvfp4 => {
                let count = if spec.name.contains(layout::EXPERTS) { config.expert_count() } else { 1 };
                let namesake = by_name.get(&scales_of(&tensor_name(config, &spec.name))).copied();
                (Format::Nvfp4, Some(GlobalScales { count, namesake }))
            }
            Format::Fp8 => {
                widened += 1;
                (Format::Bf16, None)
            }
            format => (format, None),
        };
        entries.push(Entry { spec, format, scales });
    }
    if widened > 0 {
        tracing::warn!("GGUF has no FP8, so {widened} matrices become bf16; --quant q8_0 keeps their size");
    }
    let merged: Vec<_> = entries.iter().filter_map(|entry| entry.scales?.namesake).collect();
    entries.retain(|entry| merged.iter().all(|vector| vector.name != entry.spec.name));
    Ok(entries)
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
