//! The scalar reference for gradients, on the graphs that the planner accepts.

use std::sync::Arc;

use soliton_conformance::{Block, LayerInputs, Mixture, Model, Shape, SharedExpert};
use soliton_graph::autodiff::{Lora, Parameters, Tape};
use soliton_graph::random::hash;
use soliton_graph::{Activation, CacheFormat, Evaluator, Heads, Op, Pairing, Recurrence, TokenId};

const TOKENS: [TokenId; 6] = [TokenId(3), TokenId(9), TokenId(3), TokenId(0), TokenId(10), TokenId(7)];

/// Every op, with each of its options.
fn shape(tied: bool, pairing: Pairing) -> Shape {
    let recurrence = Recurrence { key_heads: 2, value_heads: 4, key_dim: 3, value_dim: 2, taps: 3, pairing };
    let blocks = vec![Block::Delta, Block::FeedForward, Block::Attention];
    let tiny = Shape { vocab: 11, width: 5, inner: 7, recurrence, blocks, tied, ..Shape::hybrid() }.with_heads(4, 2, 6);
    Shape { rotary_pairs: 2, rotary_scale: 1.1, qkv_bias: true, out_bias: true, ..tiny }
}

/// Checks about `most` numbers of each tensor, or all of a smaller one.
fn assert_matches_finite_differences(model: &Model, adapted: bool, most: usize) {
    const STEP: f64 = 1e-6;
    let graph = &*model.graph;
    let labels = [Some(9), None, Some(0), Some(10), Some(7), Some(7)].map(|label| label.map(TokenId));
    let mut parameters = Parameters::load(graph, &model.weights).unwrap();
    for node in graph.nodes().iter().filter(|_| adapted) {
        let (weight, experts) = match node.op {
            Op::Linear { weight, .. } => (weight, 1),
            Op::RoutedLinear { weight, route, .. } => (weight, graph.routing(route).experts),
            _ => continue,
        };
        let factor = |count: usize| (0..2 * count as u64).map(|i| f64::from(hash(7, i) as i8) / 400.0).collect();
        let (a, b) = (factor(experts * graph.weight(weight).columns), factor(graph.weight(weight).rows));
        parameters.adapters.insert(weight, Lora { a, b, scale: 1.5 });
    }
    let mut gradients = parameters.zeros();
    Tape::record(graph, &parameters, &TOKENS).backward(&labels, &mut gradients);

    for (tensor, gradients) in gradients.tensors_mut().enumerate() {
        if graph.weights().get(tensor).is_some_and(|spec| spec.name.ends_with("stream_scale")) {
            assert_eq!(*gradients, [0.0]);
            continue;
        }
        assert!(gradients.iter().any(|gradient| gradient.abs() > 1e-4), "tensor {tensor} has no gradient to check");
        for (index, gradient) in gradients.iter().enumerate().step_by((gradients.len() / most) | 1) {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut moved = parameters.clone();
                moved.tensors_mut().nth(tensor).unwrap()[index] += step;
                let tape = Tape::record(graph, &moved, &TOKENS);
                tape.loss(&labels) + tape.router_loss(&labels)
            });
            let slope = (above - below) / (2.0 * STEP);
            assert!((slope - gradient).abs() < 1e-7 * (1.0 + slope.abs()), "{tensor}[{index}]: {gradient}, {slope}");
        }
    }
}

#[test]
fn every_gradient_matches_finite_differences() {
    for (shape, adapted) in [(shape(true, Pairing::Grouped), false), (shape(false, Pairing::Tiled), true)] {
        assert_matches_finite_differences(&shape.model(), adapted, usize::MAX);
    }
}

#[test]
fn so_do_those_of_gemmas_blocks_of_sinks_and_of_clamps() {
    let gemma = Shape::combined().with_heads(2, 1, 4);
    let layer_inputs = LayerInputs { width: 3, ..gemma.layer_inputs };
    let global_heads = Heads { query: 2, kv: 1, dim: 6 };
    let gemma = Shape { vocab: 11, width: 5, inner: 7, window: Some(3), layer_inputs, global_heads, ..gemma };
    let blocks = vec![Block::Attention, Block::FeedForward];
    let activation = Activation::ClampedSwiglu;
    let clamped = Shape { blocks, activation, ffn_gain: 5.0, sinks: &[1.0, -1.0], ..gemma.clone() };
    for shape in [gemma, clamped] {
        assert_matches_finite_differences(&shape.model(), false, 20);
    }
}

#[test]
fn so_do_those_of_mixtures_with_their_routers_loss() {
    for (shared, renormalise) in [(SharedExpert::Gated, true), (SharedExpert::Normed, false)] {
        let mut mixture = Mixture { router_scale: 0.7, expert_scales: true, biases: true, ..Mixture::of(3, 2) };
        (mixture.shared, mixture.routing.renormalise) = (Some(shared), renormalise);
        let blocks = vec![Block::Experts; 2];
        let mut model = Shape { vocab: 11, width: 32, inner: 7, blocks, mixture, ..Shape::small() }.model();
        Arc::make_mut(&mut model.graph).router_loss = 2.0;
        assert_matches_finite_differences(&model, renormalise, 6);
    }
}

#[test]
fn the_forward_pass_agrees_with_the_evaluator() {
    // A cache of bytes is inference's alone.
    let featured = |seed| Shape { cache: CacheFormat::Bf16, ..Shape::random(seed).with_random_features() };
    let shapes = (0..12).flat_map(|seed| [Shape::random(seed), featured(seed).with_random_experts()]);
    for model in shapes.map(|shape| shape.model()) {
        let parameters = Parameters::load(&model.graph, &model.weights).unwrap();
        let mut evaluator = Evaluator::new(&model.graph, &model.weights).unwrap();
        for (token, logits) in TOKENS.into_iter().zip(Tape::record(&model.graph, &parameters, &TOKENS).logits()) {
            for (expected, found) in evaluator.step(token).into_iter().zip(logits) {
                assert!((f64::from(expected) - found).abs() < 1e-4, "{found}, not {expected}");
            }
        }
    }
}
