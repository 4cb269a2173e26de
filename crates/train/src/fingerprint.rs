//! What tells one base model or adapter from another, wherever its files are.

use std::collections::BTreeMap;

use crc32fast::Hasher;
use soliton_graph::Op;
use soliton_models::{Adapter, Checkpoint};

use crate::Result;

/// Checkpoints hold this value too.
pub fn adapter(model: &Checkpoint, adapter: &Adapter) -> String {
    let (mut checksum, name) = (Hasher::new(), |weight| &model.graph.weight(weight).name);
    let factors = adapter.factors.iter().flat_map(|factors| {
        [("a", &factors.a), ("b", &factors.b)]
            .map(|(part, values)| (format!("{} {part} {}", name(factors.weight), factors.alpha), values))
    });
    let rows = adapter.token_rows.iter().flat_map(|(&weight, rows)| {
        rows.iter().map(move |(token, values)| (format!("{} {}", name(weight), token.0), values))
    });
    for (label, values) in BTreeMap::from_iter(factors.chain(rows)) {
        checksum.update(label.as_bytes());
        checksum.update(bytemuck::cast_slice(values));
    }
    format!("{:08x}", checksum.finalize())
}

/// Checkpoints hold this value, so what it covers must not change.
pub fn model(model: &Checkpoint) -> Result<String> {
    let (graph, mut checksum) = (&model.training_graph()?, Hasher::new());
    let mut specs: Vec<_> = graph.weights().iter().collect();
    specs.sort_by_key(|spec| &spec.name);
    for spec in specs {
        checksum.update(format!("{} {} {};", spec.name, spec.rows, spec.columns).as_bytes());
        if !model.random_weights {
            checksum.update(&model.weights.tensor(spec)?.data);
        }
    }
    let eps =
        graph.nodes().iter().find_map(|node| if let Op::RmsNorm { eps, .. } = node.op { Some(eps) } else { None });
    let heads = graph.kv_layers().iter().map(|layer| layer.heads.dim as f32);
    let rotaries = graph.rotaries().iter().flat_map(|rotary| rotary.frequencies.iter().copied().chain([rotary.scale]));
    // Three digits, since the last bits of a frequency depend on the system's `pow`.
    eps.into_iter()
        .chain(heads)
        .chain(rotaries)
        .chain(graph.nodes().iter().flat_map(|node| options(&node.op)))
        .chain((graph.router_loss != 0.0).then_some(graph.router_loss))
        .for_each(|number| checksum.update(format!("{number:.2e};").as_bytes()));
    Ok(format!("{:08x}", checksum.finalize()))
}

/// What a config may choose about an op. Llama and the dense Qwens have none.
fn options(op: &Op) -> Vec<f32> {
    match *op {
        Op::Scale { factor: number, .. } | Op::SoftCap { cap: number, .. } => vec![number],
        Op::Attention { spec, .. } => {
            let scale = (spec.scale != spec.heads.score_scale()).then_some(spec.scale);
            scale.into_iter().chain(spec.window.map(|window| window as f32)).collect()
        }
        Op::Route { routing, .. } => vec![routing.chosen as f32, routing.renormalise.into()],
        _ => Vec::new(),
    }
}
