//! Encoders' plans.

use std::sync::Arc;

use soliton_graph::encoder::{Nonlinearity, Pooling};
use soliton_graph::{Graph, Scope};
use soliton_plan::encode::{Plan, Target, Verified, compile};
use soliton_plan::{Element, PlanError, Violation};

fn ffns(layers: usize, inner: usize) -> Result<Verified, PlanError> {
    let (mut g, w) = (Graph::new(), Scope::root());
    let mut x = g.embedding(w.get("tokens"), 10, 32);
    for w in (0..layers).map(|layer| w.get(layer)) {
        let h = g.layer_norm(x, w.get("norm"), 1e-5);
        let up = g.linear(h, w.get("up"), inner, true);
        let opened = g.activate(up, Nonlinearity::Gelu);
        let down = g.linear(opened, w.get("down"), 32, true);
        x = g.add(h, down);
    }
    let x = g.layer_norm(x, w.get("norm"), 1e-5);
    g.pool(x, Pooling::Mean);
    compile(&Arc::new(g), Target { rows: 100, sample_rows: 50, samples: 4, activations: Element::Bf16 })
}

#[test]
fn an_encoders_layers_share_their_scratch_and_sharing_it_too_soon_is_rejected() {
    let plan = ffns(6, 64).unwrap();
    assert_eq!(plan.scratch_bytes, ffns(1, 64).unwrap().scratch_bytes);
    let mut planted = Plan::clone(&plan);
    planted.buffers[2].offset = planted.buffers[0].offset;
    assert!(matches!(planted.verify(), Err(Violation::Lost { .. })));
}

#[test]
fn an_encoder_with_an_odd_width_is_refused_by_name() {
    assert!(ffns(1, 20).unwrap_err().to_string().contains("0.down.weight is 20 wide"));
}
