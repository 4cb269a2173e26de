//! Makes forward steps with their buffers, and lays out each parameter where it is first used.

use soliton_graph::blocks::{Projection, RmsNorm};
use soliton_graph::{Activation, Graph, RotaryId, WeightId, WeightRole};

use super::{
    Adapter, Choices, Linear, Normalise, Op, Operand, Parameter, ParameterId, Part, Pass, Plan, Role, Step, Sum,
    Target, Term, Tuning, View,
};
use crate::{Buffer, BufferId, COLUMN_GROUP, Element, PlanError};

pub(super) type Result<T> = std::result::Result<T, PlanError>;

/// The largest head of an encoder, or that has its norm and RoPE in one step.
pub const MAX_HEAD_DIM: usize = 256;

pub(super) struct Fuser<'a> {
    pub graph: &'a Graph,
    pub plan: &'a mut Plan,
}

impl Plan {
    pub(super) fn add_buffer(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.push(buffer);
        BufferId::from_index(self.buffers.len() - 1)
    }
}

impl Operand {
    pub(super) fn of(value: View) -> Self {
        Self { value, gradient: None }
    }
}

impl Fuser<'_> {
    pub fn push(&mut self, name: &'static str, op: Op) {
        self.plan.evaluate.push(Step { name, pass: Pass::Forward, op });
    }

    pub fn buffer(&mut self, element: Element, rows: usize, width: usize) -> BufferId {
        let rows = rows.next_multiple_of(Target::ROW_GROUP);
        self.plan.add_buffer(Buffer::new(element, rows, width))
    }

    pub fn operand(&mut self, element: Element, width: usize) -> Operand {
        Operand::of(View { buffer: self.buffer(element, self.plan.target.rows, width), column: 0, width })
    }

    pub fn activations(&mut self, width: usize) -> Operand {
        self.copies(1, width)
    }

    /// Activations with this many rows for each of a batch's.
    pub fn copies(&mut self, copies: usize, width: usize) -> Operand {
        let Target { activations, rows, .. } = self.plan.target;
        let buffer = self.buffer(activations, copies * rows.next_multiple_of(Target::ROW_GROUP), width);
        Operand::of(View { buffer, column: 0, width })
    }

    fn parameter(&mut self, role: Role, rows: usize, columns: usize, decays: bool) -> ParameterId {
        let offset = self.plan.arena_len();
        self.plan.parameters.push(Parameter { role, rows, columns, offset, decays });
        ParameterId::from_index(self.plan.parameters.len() - 1)
    }

    /// Notes that a step uses `weight`.
    pub fn weight(&mut self, weight: WeightId) -> WeightId {
        if self.plan.target.tuning == Tuning::Full && self.plan.parameter(weight).is_none() {
            let spec = self.graph.weight(weight);
            let id = self.parameter(Role::Weight(weight), spec.rows, spec.columns, spec.role == WeightRole::Matrix);
            self.plan.trained[weight.index()] = Some(id);
        }
        weight
    }

    pub fn embed(&mut self, table: WeightId) -> Operand {
        let out = self.operand(Element::F32, self.graph.weight(table).columns);
        self.weight(table);
        self.push("embed", Op::Embed { table, out });
        out
    }

    /// Returns `out`.
    pub fn sum(&mut self, terms: &[(Operand, f32)], scale: Option<WeightId>, out: Operand) -> Operand {
        let terms = terms.iter().map(|&(x, factor)| Term { x, factor }).collect();
        let scale = scale.map(|scale| self.weight(scale));
        self.push("sum", Op::Sum(Sum { terms, scale, out }));
        out
    }

    /// In place, so no backward step may read `x` as it was.
    pub fn scale(&mut self, x: Operand, factor: f32) -> Operand {
        if factor == 1.0 { x } else { self.sum(&[(x, factor)], None, x) }
    }

    pub fn normalise(&mut self, x: Operand, RmsNorm { gain, eps }: RmsNorm) -> Operand {
        let (run, gain) = (self.graph.weight(gain).columns, Some(self.weight(gain)));
        self.normalise_runs(x, run, gain, eps)
    }

    pub fn normalise_runs(&mut self, x: Operand, run: usize, gain: Option<WeightId>, eps: f32) -> Operand {
        let out = self.activations(x.value.width);
        self.push("normalise", Op::Normalise(Normalise { x, run, gain, eps, out }));
        out
    }

    pub fn glu(&mut self, activation: Activation, gate: Operand, up: Operand) -> Operand {
        let name = match activation {
            Activation::Sigmoid => "gate",
            Activation::Silu | Activation::ClampedSwiglu => "swiglu",
            Activation::GeluTanh => "geglu",
        };
        let out = self.copies(self.plan.copies(gate.value), gate.value.width);
        self.push(name, Op::Glu { activation, gate, up, out });
        out
    }

    /// RoPE alone works in place.
    pub fn heads(&mut self, x: Operand, head_dim: usize, norm: Option<RmsNorm>, rotary: Option<RotaryId>) -> Operand {
        let out = match (norm, rotary) {
            (None, None) => return x,
            (None, Some(_)) => x,
            (Some(norm), _) if head_dim > MAX_HEAD_DIM => {
                let normed = self.normalise(x, norm);
                return self.heads(normed, head_dim, None, rotary);
            }
            (Some(norm), _) => {
                self.weight(norm.gain);
                self.activations(x.value.width)
            }
        };
        self.push("heads", Op::Heads { x, head_dim, norm, rotary, out });
        out
    }

    /// Returns the output of each projection.
    pub fn linear(&mut self, name: &'static str, x: Operand, projections: &[Projection]) -> Result<Vec<Operand>> {
        self.routed_linear(name, x, projections, None)
    }

    pub fn routed_linear(
        &mut self,
        name: &'static str,
        x: Operand,
        projections: &[Projection],
        choices: Option<Choices>,
    ) -> Result<Vec<Operand>> {
        let experts = choices.map_or(1, |choices| choices.routing.experts);
        let (mut parts, mut end) = (Vec::new(), 0_usize);
        for &Projection { weight, bias } in projections {
            let spec = self.graph.weight(weight);
            if self.plan.parameter(weight).is_some() {
                return Err(PlanError::Unsupported(format!("{} is used twice, so it cannot be trained", spec.name)));
            }
            let (column, width) = (end.next_multiple_of(COLUMN_GROUP), spec.rows / experts);
            parts.push(Part { weight: self.weight(weight), bias, adapter: None, width, column });
            end = column + width;
        }
        for bias in parts.iter().filter_map(|part| part.bias) {
            self.weight(bias);
        }
        let copies = self.plan.copies(x.value);
        let low = self.adapt(&mut parts, x.value.width, experts).map(|width| self.copies(copies, width));
        let out = self.copies(copies, end);
        let view = |&Part { column, width, .. }: &Part| View { column, width, ..out.value };
        let outputs = parts.iter().map(view).map(Operand::of).collect();
        self.push(name, Op::Linear(Linear { x, parts, low, out, choices }));
        Ok(outputs)
    }

    /// Gives an adapter to each part that is a target, and returns the width of [`Linear::low`].
    fn adapt(&mut self, parts: &mut [Part], inputs: usize, experts: usize) -> Option<usize> {
        let Tuning::Lora { rank, alpha, ref targets, .. } = self.plan.target.tuning else { return None };
        let adapted: Vec<_> = parts.iter_mut().filter(|part| targets.contains(&part.weight)).collect();
        let firsts: Vec<_> =
            adapted.iter().map(|part| self.parameter(Role::LoraA(part.weight), rank, experts * inputs, true)).collect();
        let mut width = None;
        for (index, (part, a)) in adapted.into_iter().zip(firsts).enumerate() {
            let b = self.parameter(Role::LoraB(part.weight), experts * part.width, rank, true);
            let column = index * rank.next_multiple_of(COLUMN_GROUP);
            part.adapter = Some(Adapter { a, b, rank, scale: alpha / rank as f32, column });
            width = Some(column + rank);
        }
        width
    }
}
