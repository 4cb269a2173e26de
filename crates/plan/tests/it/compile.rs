//! What the compiler makes of a small graph, and what it refuses.

use std::fmt::Write;
use std::sync::Arc;

use soliton_conformance::{Block, Shape};
use soliton_graph::{Graph, Rotary, Scope, Value};
use soliton_plan::{
    Element, HeadLimits, Plan, PlanError, Resource, Split, SplitKv, Step, StepKind, Target, TaskId, Tile, Verified,
    Violation, compile,
};

use crate::generate::{host, tiles};

pub const DECODE: Target = Target {
    decode: true,
    rows: 1,
    output_rows: 1,
    activations: Element::Bf16,
    projections: Element::F32,
    fold_norm: true,
    fold_glu: true,
    fold_rope: Some(HeadLimits::ANY),
    split_kv: Some(SplitKv::fixed(2)),
    expert_slots: 4,
    fold_experts: false,
    draft: None,
    adapted: false,
    stage: false,
    split: Split::Off,
    workers: Some(4),
};

pub const PREFILL: Target = Target {
    decode: false,
    rows: 16,
    output_rows: 2,
    projections: Element::Bf16,
    fold_norm: false,
    fold_glu: false,
    fold_rope: None,
    split_kv: None,
    workers: None,
    ..DECODE
};

/// Compiles one layer with two pieces a part, after `edit` has had each step's tiles.
fn one_layer(target: Target, edit: impl Fn(&Step, &mut Vec<Tile>)) -> Result<Verified, PlanError> {
    let shape = Shape { blocks: vec![Block::Attention, Block::FeedForward], head_norm: true, ..Shape::small() };
    compile(&shape.model().graph, target, |plan, step| {
        let mut tiles = tiles(plan, step, 1, 2);
        edit(step, &mut tiles);
        tiles
    })
}

fn listing(plan: &Plan) -> Result<String, std::fmt::Error> {
    let mut text = format!("{} bytes of scratch\n", plan.scratch_bytes);
    for (index, buffer) in plan.buffers.iter().enumerate() {
        writeln!(text, "b{index}: {} x {} {:?} at {}", buffer.rows, buffer.width, buffer.element, buffer.offset)?;
    }
    for (rank, node) in plan.schedule.nodes.iter().enumerate() {
        match plan.tasks.get(rank) {
            Some(task) => {
                let (name, Tile { part, span, .. }) = (plan.steps[task.step.index()].name, &task.tile);
                write!(text, "{name} part {part} {span:?} on worker {}:", task.worker)?;
            }
            None => write!(text, "{}:", plan.steps[rank].name)?,
        }
        for wait in &node.waits {
            let (threshold, lag) = (plan.schedule.events[wait.event.index()].threshold, wait.previous_token);
            write!(
                text,
                " waits for {threshold} of e{}{};",
                wait.event.0,
                if lag { " of the last token" } else { "" }
            )?;
        }
        let mut touched: Vec<_> = node.accesses.iter().map(|access| (access.write, access.resource)).collect();
        touched.sort();
        touched.dedup();
        for (write, resource) in touched {
            let name = if let Resource::Buffer(id) = resource { format!("b{}", id.0) } else { format!("{resource:?}") };
            write!(text, " {} {name};", if write { "writes" } else { "reads" })?;
        }
        writeln!(text, " signals e{}", node.signals[0].0)?;
    }
    Ok(text)
}

#[test]
fn a_decode_plan_is_as_recorded() {
    insta::assert_snapshot!(listing(&one_layer(DECODE, |_, _| ()).unwrap()).unwrap());
}

#[test]
fn a_prefill_plan_is_as_recorded() {
    insta::assert_snapshot!(listing(&one_layer(PREFILL, |_, _| ()).unwrap()).unwrap());
}

#[test]
fn a_hybrid_decode_plan_with_a_helper_is_as_recorded() {
    let shape = Shape { ranges: vec![(32, host(true, true))], ..Shape::hybrid() };
    let target = Target { split: Split::Plain, workers: None, ..DECODE };
    let plan = compile(&shape.model().graph, target, |plan, step| plan.whole_tiles(step)).unwrap();
    insta::assert_snapshot!(listing(&plan).unwrap());
}

#[test]
fn a_recurrence_cut_by_rows_is_refused_since_they_may_be_one_sequence() {
    for (name, decode) in [("conv", true), ("conv", false), ("delta", true), ("delta", false)] {
        let cut = |plan: &Plan, step: &Step| tiles(plan, step, if step.name == name { 2 } else { 1 }, 1);
        let target = Target { decode, output_rows: 16, workers: Some(4), ..PREFILL };
        let refusal = compile(&Shape::hybrid().model().graph, target, cut).err();
        let Some(PlanError::Violation(Violation::Race { resource, .. })) = refusal else {
            panic!("{name}: {refusal:?}")
        };
        assert!(matches!(resource, Resource::History(_) | Resource::Memory(_)), "{name}: {resource:?}");
    }
}

#[test]
fn tiles_that_do_not_cover_a_step_are_refused_by_its_name() {
    let edits: [fn(&mut Vec<Tile>); 8] = [
        |tiles| tiles.clear(),
        |tiles| _ = tiles.pop(),
        |tiles| tiles.push(tiles[0].clone()),
        |tiles| tiles.push(Tile { rows: 0..1, part: 0, span: 8..8 }),
        |tiles| tiles[1].span = 40..72,
        |tiles| tiles[1].rows = 1..2,
        |tiles| tiles[1].part = 1,
        |tiles| (tiles[0].span, tiles[1].span) = (0..30, 30..64),
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        let result = one_layer(DECODE, |step, tiles| _ = (step.name == "down").then(|| edit(tiles)));
        assert!(matches!(result, Err(PlanError::Tiling { name: "down", .. })), "edit {index}");
    }
}

#[test]
fn a_join_cut_by_columns_is_refused_since_each_task_would_add_the_whole_sum() {
    let graph = Shape { ranges: vec![(32, host(true, true))], ..Shape::small() }.model().graph;
    let halves = |plan: &Plan, step: &Step| match step.kind {
        StepKind::Join { .. } => [0..32, 32..64].map(|span| Tile { rows: 0..1, part: 0, span }).to_vec(),
        _ => plan.whole_tiles(step),
    };
    let result = compile(&graph, Target { split: Split::Plain, ..DECODE }, halves);
    assert!(matches!(result, Err(PlanError::Tiling { name: "join", .. })));
}

#[test]
fn a_tile_repeated_in_place_of_another_is_refused_in_every_step() {
    for target in [DECODE, Target { workers: Some(4), ..PREFILL }] {
        let plan = one_layer(target, |_, _| ()).unwrap();
        for broken in plan.steps.iter().filter(|step| tiles(&plan, step, 1, 2).len() > 1) {
            let result = one_layer(target, |step, tiles| _ = (step == broken).then(|| tiles[1] = tiles[0].clone()));
            assert!(result.is_err(), "{}", broken.name);
        }
    }
}

#[test]
fn a_group_of_heads_split_between_tasks_that_both_append_is_refused() {
    let result = one_layer(DECODE, |step, tiles| {
        if matches!(step.kind, StepKind::Attend(_)) {
            (tiles[0].span, tiles[1].span) = (0..1, 1..4);
        }
    });
    assert!(matches!(result, Err(PlanError::Violation(Violation::Race { resource: Resource::Cache(_), .. }))));
}

#[test]
fn a_stall_report_groups_workers_by_what_they_waited_for() {
    let plan = one_layer(DECODE, |_, _| ()).unwrap();
    let waiting = [Some((TaskId(1), 1)), None, Some((TaskId(2), 1))];
    assert_eq!(
        plan.stall_report(&waiting, &vec![1; plan.schedule.events.len()]),
        "the plan stopped making progress; worker 0 (task 1), 2 (task 2) in step 1 (qkv) of token 1 waited for \
         event 0 (at 1 of 2); worker 1 had nothing to wait for"
    );
}

fn name(text: &str) -> Scope {
    Scope::root().get(text)
}

fn project<const N: usize>(g: &mut Graph, x: Value) -> [Value; N] {
    std::array::from_fn(|index| g.linear(x, name("in").get(index), 16, false))
}

/// Asserts the reason for refusing a graph whose one block adds a projection of `branch(stream, its norm)`.
fn refuses(reason: &str, branch: fn(&mut Graph, Value, Value) -> Value) {
    let mut g = Graph::new();
    let x = g.embedding(name("table"), 10, 16);
    let h = g.rms_norm(x, name("norm"), 1e-6);
    let inner = branch(&mut g, x, h);
    let update = g.linear(inner, name("out"), 16, false);
    let x = g.add(x, update);
    let h = g.rms_norm(x, name("last"), 1e-6);
    g.linear(h, name("table"), 10, false);
    refuses_graph(reason, g);
}

fn refuses_graph(reason: &str, graph: Graph) {
    match compile(&Arc::new(graph), PREFILL, |plan, step| plan.whole_tiles(step)) {
        Err(PlanError::Unsupported(message)) => assert!(message.ends_with(reason), "{message}"),
        other => panic!("expected {reason:?}, not {:?}", other.map(|_| "a plan")),
    }
}

#[test]
fn blocks_of_another_form_are_refused_with_the_reason() {
    refuses("attention or a gated linear unit", |_, _, h| h);
    refuses("the delta rule", |g, _, h| {
        let [gate] = project(g, h);
        g.swiglu(gate, h)
    });
    refuses("a per-layer input", |g, x, h| {
        let [gate] = project(g, h);
        g.swiglu(gate, x)
    });
    refuses("a linear op", |g, _, h| g.attention(h, h, h, 8));
    refuses("the residual stream or a norm of it", |g, x, _| {
        let h = g.head_norm(x, name("halves"), 8, 1e-6);
        let [gate, up] = project(g, h);
        g.swiglu(gate, up)
    });
    refuses("the input that the rest of its block reads", |g, x, h| {
        let ([gate], [up]) = (project(g, h), project(g, x));
        g.swiglu(gate, up)
    });
    refuses("rotated as its query is", |g, _, h| {
        let [q, k, v] = project(g, h);
        let q = g.rope(q, 8, &Rotary { frequencies: vec![1.0], scale: 1.0 });
        g.attention(q, k, v, 8)
    });
}

#[test]
fn a_graph_with_no_normalised_head_is_refused() {
    let mut g = Graph::new();
    let x = g.embedding(name("table"), 10, 16);
    refuses_graph("a linear op", g.clone());
    g.linear(x, name("table"), 10, false);
    refuses_graph("the head's norm", g);
}
