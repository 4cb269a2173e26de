//! A learner beside the reference, with the same weights.

use std::sync::Arc;

use soliton_graph::autodiff::{self, Parameters, Tape};
use soliton_graph::random::hash;
use soliton_graph::{TokenId, WeightId, WeightRole};
use soliton_plan::Element;
use soliton_plan::train::{Arena, Batch, Learner, Parameter, Plan, Role, Target, Tuning, Verified, compile};

use super::Make;
use crate::{Check, Failure, Shape, ensure};

#[derive(Clone)]
pub struct Setup {
    pub shape: Shape,
    /// The samples of the largest batch.
    pub lengths: &'static [usize],
    pub lora: Option<Lora>,
    pub recompute: bool,
    pub router_loss: f32,
}

#[derive(Clone, Copy)]
pub struct Lora {
    pub rank: usize,
    /// The last part of each adapted matrix's scope.
    pub targets: &'static [&'static str],
    /// Those whose rows are trained too.
    pub tokens: &'static [u32],
}

/// Neither 1 nor a power of two, so that a scale which is dropped or applied twice shows.
const LORA_SCALE: f32 = 1.5;

pub struct Rig {
    pub plan: Verified,
    pub learner: Box<dyn Learner>,
    /// The reference's copy of the weights.
    parameters: Parameters,
    /// As the source has them.
    frozen: Parameters,
    /// Whether a block's inputs carry another's rounding.
    stacked: bool,
}

/// The reference's results for some batches.
pub struct Expected {
    pub loss: f64,
    gradients: Parameters,
}

fn tensor(parameters: &mut Parameters, role: Role) -> &mut Vec<f64> {
    let empty = || autodiff::Lora { a: Vec::new(), b: Vec::new(), scale: LORA_SCALE.into() };
    match role {
        Role::Weight(weight) | Role::TokenRows(weight) => &mut parameters.weights[weight.index()],
        Role::LoraA(weight) => &mut parameters.adapters.entry(weight).or_insert_with(empty).a,
        Role::LoraB(weight) => &mut parameters.adapters.entry(weight).or_insert_with(empty).b,
    }
}

/// Where each of the parameter's numbers is in its [`tensor`], which for tokens' rows is the whole matrix.
fn indices(plan: &Plan, &Parameter { role, rows, columns, .. }: &Parameter) -> Vec<usize> {
    let first = |row: usize| if matches!(role, Role::TokenRows(_)) { plan.trained_tokens()[row].index() } else { row };
    (0..rows).flat_map(|row| first(row) * columns..(first(row) + 1) * columns).collect()
}

/// From -1 to 1.
pub fn noise(key: u64, index: usize) -> f32 {
    f32::from(hash(key, index as u64) as i16) / 32768.0
}

pub fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Whether the difference's length is at most `tolerance` times that of `expected`.
pub fn close(found: &[f32], expected: &[f64], tolerance: f64) -> Check {
    ensure!(found.len() == expected.len(), "{} numbers, not {}", found.len(), expected.len());
    let errors = found.iter().zip(expected).map(|(&found, expected)| f64::from(found) - expected);
    let (error, size) = (norm(errors.clone()), norm(expected.iter().copied()));
    let worst = errors.enumerate().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())).map_or(0, |(index, _)| index);
    ensure!(
        error <= tolerance * size,
        "off by {:.2e} of its length, over the limit of {tolerance:.0e}; element {worst} is {:e}, not {:e}",
        error / size,
        found[worst],
        expected[worst] as f32
    );
    Ok(())
}

impl Rig {
    pub fn start(make: &mut Make<'_>, setup: &Setup) -> Result<Self, Failure> {
        let (trainer, mut model) = (make()?, setup.shape.model());
        Arc::make_mut(&mut model.graph).router_loss = setup.router_loss;
        let tuning = setup.lora.map_or(Tuning::Full, |Lora { rank, targets, tokens }| {
            let adapted = |&id: &WeightId| {
                let spec = model.graph.weight(id);
                spec.role == WeightRole::Matrix && spec.name.rsplit('.').nth(1).is_some_and(|at| targets.contains(&at))
            };
            let targets = (0..model.graph.weights().len()).map(WeightId::from_index).filter(adapted).collect();
            Tuning::Lora {
                rank,
                alpha: LORA_SCALE * rank as f32,
                targets,
                tokens: tokens.iter().copied().map(TokenId).collect(),
            }
        });
        let target = Target {
            tuning,
            rows: setup.lengths.iter().sum(),
            sample_rows: setup.lengths.iter().copied().max().unwrap_or(1),
            loss_rows: Target::ROW_GROUP,
            activations: trainer.activations(),
            recompute: setup.recompute,
        };
        let plan = compile(&model.graph, target).map_err(soliton_plan::Error::from)?;
        let bound = trainer.footprint(&plan, &model.weights)?;
        let mut learner = trainer.start(plan.clone(), &model.weights)?;
        ensure!(learner.peak_bytes() <= bound, "it holds {} bytes, over its bound of {bound}", learner.peak_bytes());

        let frozen = Parameters::load(&model.graph, &model.weights).map_err(soliton_plan::Error::from)?;
        for parameter @ &Parameter { role, rows, columns, offset, .. } in &plan.parameters {
            let dense: Vec<_> = match role {
                Role::Weight(weight) => frozen.weights[weight.index()].iter().map(|&value| value as f32).collect(),
                _ => (0..rows * columns).map(|index| noise(offset as u64, index) / (columns as f32).sqrt()).collect(),
            };
            learner.write(Arena::Weights, offset, &parameter.padded(&dense))?;
        }
        let mut rig = Self { plan, learner, parameters: frozen.clone(), frozen, stacked: setup.shape.blocks.len() > 1 };
        rig.follow()?;
        Ok(rig)
    }

    /// The share of its length by which a result may differ. A dropped term changes a gradient by tens of percent.
    pub fn tolerance(&self) -> f64 {
        match self.plan.target.activations {
            Element::F32 => 2e-4,
            Element::Bf16 => 4e-2,
        }
    }

    /// Half of the tokens are among the last four, so many repeat. A fifth of the rows have no label.
    pub fn batch(&self, lengths: &[usize], seed: u64) -> Batch {
        let (rows, vocab) = (lengths.iter().sum::<usize>() as u64, self.plan.graph.vocab() as u64);
        let token = |bits: u64| TokenId((vocab - 1 - (bits >> 8) % if bits & 1 == 0 { 4 } else { vocab }) as u32);
        let label = |row| (row == 0 || !hash(seed + 100, row).is_multiple_of(5)).then(|| token(hash(!seed, row)));
        let mut batch = Batch {
            tokens: (0..rows).map(|row| token(hash(seed, row))).collect(),
            labels: (0..rows).map(label).collect(),
            lengths: lengths.to_vec(),
            weights: Vec::new(),
        };
        if self.plan.graph.expert_stacks().next().is_some() {
            batch.samples().collect::<Vec<_>>().into_iter().for_each(|rows| self.avoid_ties(&mut batch.tokens[rows]));
        }
        batch
    }

    /// Changes a sample's tokens until rounding can decide no router's choice.
    fn avoid_ties(&self, tokens: &mut [TokenId]) {
        for round in 0.. {
            let tape = self.tape(tokens);
            let close: Vec<_> = (0..tokens.len()).filter(|&row| tape.routing_margin(row) < self.tolerance()).collect();
            drop(tape);
            if close.is_empty() {
                return;
            }
            for row in close {
                tokens[row] = TokenId((hash(round, row as u64) % self.plan.graph.vocab() as u64) as u32);
            }
        }
    }

    pub fn tape<'a>(&'a self, tokens: &'a [TokenId]) -> Tape<'a> {
        Tape::record(&self.plan.graph, &self.parameters, tokens)
    }

    pub fn expected(&self, batch: &Batch) -> Expected {
        let mut expected = Expected { loss: 0.0, gradients: self.parameters.zeros() };
        for rows in batch.samples() {
            let (tape, labels) = (self.tape(&batch.tokens[rows.clone()]), &batch.labels[rows]);
            expected.loss += tape.loss(labels);
            tape.backward(labels, &mut expected.gradients);
        }
        expected
    }

    pub fn read(&mut self, arena: Arena) -> Result<Vec<f32>, Failure> {
        let mut values = vec![f32::NAN; self.plan.arena_len()];
        self.learner.read(arena, 0, &mut values)?;
        Ok(values)
    }

    /// Calls `check` on each parameter's numbers in an arena, whose padding must be zero. The last parameter comes
    /// first, so that a failure names the step nearest to a fault in the backward pass.
    pub fn each(&mut self, arena: Arena, mut check: impl FnMut(&Parameter, &[f32]) -> Check) -> Check {
        let values = self.read(arena)?;
        self.plan.parameters.iter().rev().try_for_each(|parameter| {
            let (padded, name) = (&values[parameter.range()], self.plan.name(parameter.role));
            let dense = parameter.dense(padded);
            check(parameter, &dense).map_err(|failure| failure.within(format!("{arena:?} of {name}")))?;
            ensure!(parameter.padded(&dense) == padded, "{arena:?} of {name}: the padding is not zero");
            Ok(())
        })
    }

    /// Gives the reference the learner's weights.
    pub fn follow(&mut self) -> Check {
        let weights = self.read(Arena::Weights)?;
        for parameter in &self.plan.parameters {
            let dense = parameter.dense(&weights[parameter.range()]).into_iter().map(f64::from);
            let values = tensor(&mut self.parameters, parameter.role);
            if let Role::TokenRows(weight) = parameter.role {
                for (at, added) in indices(&self.plan, parameter).into_iter().zip(dense) {
                    values[at] = self.frozen.weights[weight.index()][at] + added;
                }
            } else {
                *values = dense.collect();
            }
        }
        Ok(())
    }

    pub fn check_loss(&self, found: f64, expected: f64) -> Check {
        ensure!((found - expected).abs() <= self.tolerance() / 8.0 * expected, "the loss is {found}, not {expected}");
        Ok(())
    }

    /// Whether the learner's gradients are `scale` times the reference's.
    pub fn check_gradients(&mut self, mut expected: Expected, scale: f32) -> Check {
        // The norm after the delta rule magnifies the rounding of its inputs.
        let magnified = self.plan.target.activations == Element::Bf16 && !self.plan.graph.recurrences().is_empty();
        let (stacked, plain) = (self.stacked, self.tolerance());
        let tolerance = if stacked && magnified { 2.0 * plain } else { plain };
        let plan = self.plan.clone();
        self.each(Arena::Gradients, |parameter, found| {
            let all = tensor(&mut expected.gradients, parameter.role);
            let values =
                &indices(&plan, parameter).into_iter().map(|at| all[at] * f64::from(scale)).collect::<Vec<_>>();
            // A few sums with mixed signs can all be small beside their terms' rounding.
            close(found, values, if stacked && found.len() < 16 { 4.0 * tolerance } else { tolerance })
        })
    }

    /// Learns from `batch`, starting with no gradients, and compares the results with the reference's.
    pub fn check_batch(&mut self, batch: &Batch, scale: f32) -> Check {
        let (loss, expected) = (self.learner.accumulate(batch, scale)?, self.expected(batch));
        self.check_loss(loss, expected.loss)?;
        self.check_gradients(expected, scale)
    }
}
