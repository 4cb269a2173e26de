//! Plans for training.

use std::sync::Arc;

use soliton_conformance::{Block, Shape};
use soliton_graph::{Graph, Home, TokenId, WeightId, WeightRole};
use soliton_plan::train::{Batch, Linear, Op, Pass, Plan, Role, Target, Tuning, Verified, compile};
use soliton_plan::{Element, PlanError, Violation};

fn lora(graph: &Graph, rank: usize, wanted: impl Fn(&str) -> bool) -> Tuning {
    let is_target = |&id: &WeightId| {
        let spec = graph.weight(id);
        spec.role == WeightRole::Matrix && wanted(spec.name.rsplit('.').nth(1).unwrap())
    };
    let targets = (0..graph.weights().len()).map(WeightId::from_index).filter(is_target).collect();
    Tuning::Lora { rank, alpha: 8.0, targets, tokens: Vec::new() }
}

fn is_projection(scope: &str) -> bool {
    !["embedding", "head"].contains(&scope)
}

fn target(tuning: Tuning, recompute: bool) -> Target {
    Target { tuning, rows: 100, sample_rows: 50, loss_rows: 128, activations: Element::Bf16, recompute }
}

fn full(shape: &Shape) -> Verified {
    compile(&shape.model().graph, target(Tuning::Full, false)).unwrap()
}

#[test]
fn a_plan_for_full_tuning_is_as_recorded() {
    let blocks = vec![Block::Attention, Block::FeedForward];
    insta::assert_snapshot!(full(&Shape { blocks, qkv_bias: true, tied: true, ..Shape::small() }).to_string());
}

#[test]
fn a_hybrid_plan_with_adapters_and_recomputation_is_as_recorded() {
    let blocks = vec![Block::Attention, Block::FeedForward, Block::Delta, Block::FeedForward];
    let graph = Shape { blocks, ..Shape::hybrid() }.model().graph;
    let tuning = lora(&graph, 4, |scope| ["q", "v", "z", "down"].contains(&scope));
    insta::assert_snapshot!(compile(&graph, target(tuning, true)).unwrap().to_string());
}

#[test]
fn any_shape_is_planned_with_a_linear_steps_matrices_side_by_side() {
    for seed in 0..60 {
        let graph = Shape::random(seed).model().graph;
        let tunings = [Tuning::Full, lora(&graph, 5, is_projection), lora(&graph, 8, |at| ["out", "up"].contains(&at))];
        for tuning in tunings {
            let plan = compile(&graph, target(tuning.clone(), seed % 2 == 0)).unwrap();
            assert!(plan.parameters.windows(2).all(|pair| pair[0].range().end == pair[1].offset));
            let mut weights = (0..graph.weights().len()).map(WeightId::from_index);
            assert!(weights.all(|id| plan.parameter(id).is_some() == (tuning == Tuning::Full)));
            for step in &plan.evaluate {
                let Op::Linear(Linear { parts, .. }) = &step.op else { continue };
                let matrices = parts.iter().filter_map(|part| Some((plan.parameter(part.weight)?, part.column)));
                let factors = parts.iter().filter_map(|part| part.adapter);
                let factors = factors.map(|adapter| (&plan.parameters[adapter.a.index()], adapter.column));
                let starts: Vec<_> = matrices.chain(factors).map(|(at, row)| at.offset - row * at.pitch()).collect();
                assert!(starts.windows(2).all(|pair| pair[0] == pair[1]), "seed {seed}");
            }
        }
    }
}

#[test]
fn any_blocks_and_experts_are_planned_with_every_weight_trained_or_any_projection_adapted() {
    for seed in 0..40 {
        let mut graph = Shape::random(seed).with_random_features().with_random_experts().model().graph;
        Arc::make_mut(&mut graph).router_loss = (seed % 3) as f32;
        let every = lora(&graph, 5, |scope| is_projection(scope) && scope != "input_table");
        for tuning in [Tuning::Full, every, lora(&graph, 8, |scope| scope == "experts_down")] {
            let plan = compile(&graph, target(tuning.clone(), seed % 2 == 0)).unwrap();
            let mut weights = (0..graph.weights().len()).map(WeightId::from_index);
            assert!(weights.all(|id| plan.parameter(id).is_some() == (tuning == Tuning::Full)), "seed {seed}");
        }
    }
}

#[test]
fn the_backward_pass_ends_at_the_first_adapter() {
    let graph = Shape::small().model().graph;
    let plan = compile(&graph, target(lora(&graph, 4, |scope| scope == "up"), false)).unwrap();
    let last = plan.learn.last().unwrap();
    let Op::Linear(linear) = &last.op else { panic!("{last:?}") };
    assert_eq!((last.name, last.pass, linear.x.gradient), ("gate_up", Pass::Backward, None));
}

#[test]
fn recomputation_fits_lora_over_qwen3_8b_in_two_gigabytes_of_scratch() {
    let blocks = [Block::Attention, Block::FeedForward].repeat(36);
    let shape = Shape { vocab: 151_936, width: 4096, inner: 12_288, blocks, head_norm: true, ..Shape::small() };
    let graph = shape.with_heads(32, 8, 128).model().graph;
    let [kept, recomputed] = [false, true].map(|recompute| {
        let small = target(lora(&graph, 16, is_projection), recompute);
        compile(&graph, Target { rows: 2048, sample_rows: 2048, loss_rows: 1024, ..small }).unwrap().scratch_bytes
    });
    assert!(recomputed < 1_800_000_000 && kept > 6 * recomputed, "{recomputed} and {kept}");
}

#[test]
fn the_verifier_refuses_a_value_that_is_missing_or_overwritten() {
    let plan = full(&Shape::hybrid());
    // The last two steps write nothing new.
    for dropped in 0..plan.learn.len() - 2 {
        let mut broken = Plan::clone(&plan);
        broken.learn.remove(dropped);
        assert!(matches!(broken.verify(), Err(Violation::Lost { .. })), "without step {dropped}");
    }
    // The backward pass ends by reading the first buffer, so no other may lie on it.
    for moved in 1..plan.buffers.len() {
        let mut broken = Plan::clone(&plan);
        broken.buffers[moved].offset = plan.buffers[0].offset;
        assert!(matches!(broken.verify(), Err(Violation::Lost { .. })), "with buffer {moved} moved");
    }
}

#[test]
fn what_cannot_be_trained_is_refused_by_name() {
    let graph = Shape::small().model().graph;
    let refusal = |graph, tuning| compile(graph, target(tuning, false)).unwrap_err().to_string();
    assert!(refusal(&graph, lora(&graph, 4, |scope| scope == "head")).contains("head.weight cannot take an adapter"));
    assert!(refusal(&graph, lora(&graph, 0, is_projection)).contains("a rank of at least 1"));
    assert!(refusal(&graph, lora(&graph, 4, |_| false)).contains("a projection to adapt"));
    let partitioned = Shape { ranges: vec![(32, Home::Device)], ..Shape::small() }.model().graph;
    assert!(refusal(&partitioned, Tuning::Full).contains("sharded weights"));
}

#[test]
fn a_batch_must_fit_its_plan() {
    let plan = full(&Shape::small());
    let batch = |lengths: &[usize]| Batch {
        lengths: lengths.to_vec(),
        ..Batch::unlabelled(&vec![TokenId(299); lengths.iter().sum()])
    };
    plan.check(&batch(&[50, 50])).unwrap();
    assert_eq!(batch(&[2, 1, 3]).positions().collect::<Vec<_>>(), [0, 1, 0, 0, 1, 2]);
    assert_eq!(batch(&[2, 1, 3]).samples().collect::<Vec<_>>(), [0..2, 2..3, 3..6]);
    let bad = [batch(&[]), batch(&[50, 50, 1]), batch(&[51]), batch(&[2, 0]), Batch::unlabelled(&[TokenId(300)])];
    let uncovered = [Batch { labels: vec![], ..batch(&[2]) }, Batch { lengths: vec![1], ..batch(&[2]) }];
    for batch in bad.iter().chain(&uncovered) {
        assert!(matches!(plan.check(batch), Err(PlanError::Batch(_))), "{batch:?}");
    }
}

#[test]
fn a_parameter_is_padded_with_zeros_and_comes_back() {
    let plan = full(&Shape { vocab: 3, width: 2, ..Shape::small() });
    let (table, dense) = (&plan.parameters[0], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let padded = table.padded(&dense);
    assert_eq!((table.role, padded.len(), padded.iter().sum()), (Role::Weight(WeightId(0)), 64, 21.0));
    assert_eq!((&padded[8..10], table.dense(&padded)), (&dense[2..4], dense.to_vec()));
}
