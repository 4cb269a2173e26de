//! Seeded plans and schedules.

use std::cell::Cell;
use std::ops::Range;

use soliton_conformance::{Block, Shape};
use soliton_graph::Home;
use soliton_graph::random::hash;
use soliton_plan::{
    Access, Attend, BufferId, COLUMN_GROUP, Element, Event, EventId, HeadLimits, Lane, Node, Plan, Queries, Resource,
    Schedule, Split, SplitKv, Step, StepKind, Target, Tile, Verified, Wait, compile, cut,
};

pub struct Dice(Cell<u64>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    pub fn below(&self, bound: usize) -> usize {
        self.0.set(hash(self.0.get(), 0));
        (self.0.get() % bound as u64) as usize
    }

    pub fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn range(&self, bound: usize) -> Range<usize> {
        let start = self.below(bound);
        start..start + 1 + self.below(bound - start)
    }
}

pub fn host(helped_in_decode: bool, helped_in_prefill: bool) -> Home {
    Home::Host { helped_in_decode, helped_in_prefill }
}

/// A random shape, with up to two more FFNs, and with ranges of channels and other matrices in any homes.
fn shape(seed: u64, dice: &Dice) -> Shape {
    let mut shape = Shape::random(seed);
    if dice.one_in(2) {
        shape = shape.with_random_features();
    }
    if dice.one_in(3) {
        shape = shape.with_random_experts();
        shape.blocks.insert(dice.below(shape.blocks.len()), Block::Experts);
    }
    for _ in 0..dice.below(3) {
        shape.blocks.insert(dice.below(shape.blocks.len() + 1), Block::FeedForward);
    }
    let home = || if dice.one_in(5) { Home::Device } else { host(dice.one_in(2), dice.one_in(2)) };
    shape.ranges = (0..dice.below(3)).map(|_| (1 + dice.below(70), home())).collect();
    shape.offloaded =
        dice.pick::<&[&str]>(&[&[], &[], &["k", "z", "out"], &["gate", "up", "down", "experts_up", "head"]]);
    shape
}

/// Each step is cut into at most `pieces` along its span, and two along its rows.
pub fn plan(seed: u64, pieces: usize) -> Verified {
    let dice = Dice::new(seed);
    let (decode, rows) = (!dice.one_in(3), dice.pick(&[1, 1, 2, 8, 33]));
    let workers = dice.pick(&[None, None, None, Some(1), Some(2), Some(7), Some(24), Some(132)]);
    let target = Target {
        decode,
        rows,
        output_rows: if decode { rows } else { 1 + dice.below(rows) },
        activations: dice.pick(&[Element::F32, Element::Bf16]),
        projections: dice.pick(&[Element::F32, Element::Bf16]),
        fold_norm: decode && dice.one_in(2),
        fold_glu: dice.one_in(2),
        fold_rope: (rows == 1 && dice.one_in(2)).then_some(HeadLimits::ANY),
        split_kv: dice.pick(&[None, Some(1), Some(2), Some(3)]).map(SplitKv::fixed),
        expert_slots: 3,
        fold_experts: decode && seed.is_multiple_of(2),
        draft: None,
        adapted: false,
        stage: workers.is_none() && !dice.one_in(3),
        split: dice.pick(&[Split::Off, Split::Plain, if decode { Split::Plain } else { Split::Wavefront }]),
        workers,
    };
    let cuts = |plan: &Plan, step: &Step| {
        let all_rows = matches!(
            step.kind,
            StepKind::Conv { .. } | StepKind::Delta(_) | StepKind::Routed(_) | StepKind::Pack { .. }
        );
        tiles(plan, step, if all_rows { 1 } else { 1 + dice.below(2) }, 1 + dice.below(pieces))
    };
    compile(&shape(seed, &dice).model().graph, target, cuts).unwrap_or_else(|error| panic!("seed {seed}: {error}"))
}

pub fn tiles(plan: &Plan, step: &Step, row_pieces: usize, span_pieces: usize) -> Vec<Tile> {
    let align = match step.kind {
        StepKind::Linear(_) | StepKind::Routed(_) | StepKind::Combine(_) | StepKind::AddBranch(_) => COLUMN_GROUP,
        StepKind::Attend(Attend { spec, queries: Queries::Folded(_), .. }) => spec.heads.group(),
        _ => 1,
    };
    let mut tiles = Vec::new();
    for (part, length) in plan.spans(step).into_iter().enumerate() {
        for span in cut(length, span_pieces, align) {
            tiles.extend(cut(plan.rows(step), row_pieces, 1).map(|rows| Tile { rows, part, span: span.clone() }));
        }
    }
    tiles
}

/// A few nodes with any events and accesses, and of no shape that the compiler makes. Some are sound.
pub fn schedule(seed: u64) -> Schedule {
    let dice = Dice::new(seed);
    let (count, buffer) = (2 + dice.below(6), || Resource::Buffer(BufferId::from_index(dice.below(4))));
    let commits = if dice.one_in(4) { 2 } else { 1 };
    // Runs of nodes share an event, and the commit's is the last.
    let mut own: Vec<EventId> = vec![EventId(0)];
    for rank in 1..count {
        own.push(EventId(own[rank - 1].0 + u32::from(rank + commits == count || !dice.one_in(3))));
    }
    let last = own[count - 1];
    let node = |rank: usize| {
        let commits = rank + commits >= count;
        let earlier = (0..own[rank].0).filter(|_| if commits { !dice.one_in(5) } else { dice.one_in(2) });
        let mut waits: Vec<_> = earlier.map(|event| Wait { event: EventId(event), previous_token: false }).collect();
        if waits.is_empty() && !dice.one_in(20) {
            waits.push(Wait { event: last, previous_token: true });
        }
        if dice.one_in(15) {
            waits.push(Wait { event: dice.pick(&own), previous_token: dice.one_in(2) });
        }
        let access = |_| Access {
            expert_slot: None,
            resource: buffer(),
            rows: dice.range(3),
            columns: dice.range(4),
            write: dice.one_in(2),
        };
        let load_after = (rank > 0 && dice.one_in(8)).then(|| dice.pick(&own[..rank]));
        Node {
            lane: Lane::from_index(dice.below(2)),
            waits,
            signals: if dice.one_in(15) { vec![own[rank], dice.pick(&own)] } else { vec![own[rank]] },
            accesses: (0..dice.below(3)).map(access).collect(),
            prefetches: (load_after.is_some() || dice.one_in(25)).then(buffer).into_iter().collect(),
            load_after,
            commits,
        }
    };
    let nodes: Vec<Node> = (0..count).map(node).collect();
    let event = |event| {
        let signals = nodes.iter().flat_map(|node| &node.signals).filter(|signal| signal.0 == event).count();
        Event { threshold: signals as u32 - u32::from(dice.one_in(60)) }
    };
    Schedule { events: (0..=last.0).map(event).collect(), extents: (0..4).map(|_| dice.range(12)).collect(), nodes }
}
