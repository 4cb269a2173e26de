//! Differentiates the forward steps, and repeats those whose values are not kept.

use std::collections::{HashMap, HashSet};

use super::forward::Outline;
use super::{Delta, Linear, Loss, Norm, Normalise, Op, Operand, Pass, Plan, Route, Step, Sum, Target, Term, View};
use crate::{Buffer, BufferId, Element};

/// The blocks in a layer that start with a norm: a mixer and a feed-forward network.
const LAYER_BLOCKS: usize = 2;

/// Fills in [`Plan::learn`].
pub(super) fn differentiate(plan: &mut Plan, outline: &Outline) {
    let forward = plan.evaluate.clone();
    // Nothing before the first step with a parameter needs a gradient. That is the embedding, or an adapter.
    let adapted = |step: &Step| matches!(step.op, Op::Linear(Linear { low: Some(_), .. }));
    let first = forward.iter().position(adapted).filter(|_| plan.trained_tokens().is_empty()).unwrap_or(0);
    let starts = &outline.starts;
    let mut bounds: Vec<_> = starts.iter().copied().step_by(LAYER_BLOCKS).chain(starts.last().copied()).collect();
    bounds.dedup();

    plan.learn = forward[..forward.len() - 1].to_vec();
    let mut gradients = Gradients { residuals: &outline.residuals, buffers: HashMap::new(), written: HashSet::new() };
    let mut slopes = None;
    for index in (first..forward.len()).rev() {
        if let Some(layer) = bounds.windows(2).find(|layer| plan.target.recompute && layer[1] == index + 1) {
            // The layer's last step but for sums feeds only the next layer's input, which is kept, as is a small `low`.
            let last = forward[..=index].iter().rposition(|step| !matches!(step.op, Op::Sum(_)));
            plan.learn.push(from_its_sum(forward[layer[0]].clone()));
            plan.learn.extend_from_slice(&forward[layer[0] + 1..last.expect("a layer starts with a norm")]);
        }
        let mut step = Step { pass: Pass::Backward, ..forward[index].clone() };
        match &mut step.op {
            &mut Op::Embed { table, .. } if plan.parameter(table).or(plan.token_rows(table)).is_none() => continue,
            Op::Route(route) => route.slopes = slopes,
            _ => {}
        }
        let needs_no_input = index == first && adapted(&step);
        for operand in step.op.operands_mut().into_iter().skip(needs_no_input.into()) {
            operand.gradient = Some(gradients.of(plan, operand.value));
        }
        let sums = gradients.keep_shares_apart(plan, &mut step);
        plan.learn.push(step);
        plan.learn.extend(sums);
        if index + 1 == forward.len() {
            slopes = balance(plan);
        }
    }
}

/// A norm that reads the sum which it once wrote.
fn from_its_sum(mut step: Step) -> Step {
    if let Op::Norm(norm) = &mut step.op
        && let Some(branch) = norm.branch.take()
    {
        norm.residual.value = branch.sum;
    }
    step
}

/// Adds an [`Op::Balance`] if the model has a router's loss, and returns its slopes.
fn balance(plan: &mut Plan) -> Option<BufferId> {
    let routes =
        plan.evaluate.iter().filter_map(|step| if let Op::Route(route) = step.op { Some(route) } else { None });
    let layers: Vec<_> = routes.map(|route| route.choices).collect();
    let experts = layers.first().filter(|_| plan.graph.router_loss != 0.0)?.routing.experts;
    let rows = plan.target.rows.next_multiple_of(Target::ROW_GROUP);
    let slopes = plan.add_buffer(Buffer::new(Element::F32, rows, experts));
    plan.learn.push(Step { name: "balance", pass: Pass::Backward, op: Op::Balance { layers, slopes } });
    Some(slopes)
}

struct Gradients<'a> {
    residuals: &'a [BufferId],
    /// By their values' buffers. All the residual's share one, whose key is `None`.
    buffers: HashMap<Option<BufferId>, BufferId>,
    /// The buffer and the first column of each that a step has written.
    written: HashSet<(BufferId, usize)>,
}

impl Gradients<'_> {
    /// The same columns of a buffer like the value's.
    fn of(&mut self, plan: &mut Plan, value: View) -> View {
        let key = Some(value.buffer).filter(|buffer| !self.residuals.contains(buffer));
        let buffer = *self.buffers.entry(key).or_insert_with(|| plan.add_buffer(plan.buffer(value.buffer).clone()));
        View { buffer, ..value }
    }

    /// A value may have several readers. Where `step` would overwrite another's share of a gradient, it writes to a new
    /// buffer instead. Returns the steps that then add that to the rest.
    fn keep_shares_apart(&mut self, plan: &mut Plan, step: &mut Step) -> Vec<Step> {
        let (touched, mut sums) = (plan.touched(step), Vec::new());
        for gradient in step.op.operands_mut().into_iter().filter_map(|operand| operand.gradient.as_mut()) {
            let overwrites = touched.writes.contains(gradient) && !touched.reads.contains(gradient);
            if !overwrites || self.written.insert((gradient.buffer, gradient.column)) {
                continue;
            }
            let (total, &Buffer { element, rows, .. }) = (*gradient, plan.buffer(gradient.buffer));
            *gradient = View { buffer: plan.add_buffer(Buffer::new(element, rows, total.width)), column: 0, ..total };
            let terms = [total, *gradient].map(|view| Term { x: Operand::of(view), factor: 1.0 }).into();
            let op = Op::Sum(Sum { terms, scale: None, out: Operand::of(total) });
            sums.push(Step { name: "add_gradients", pass: Pass::Forward, op });
        }
        sums
    }
}

impl Op {
    /// The main input comes first.
    fn operands_mut(&mut self) -> Vec<&mut Operand> {
        match self {
            Self::Embed { out: x, .. } | Self::Loss(Loss { x, .. }) => vec![x],
            Self::Norm(Norm { residual, branch, out, .. }) => {
                [residual, out].into_iter().chain(branch.as_mut().map(|branch| &mut branch.x)).collect()
            }
            Self::Sum(Sum { terms, out, .. }) => terms.iter_mut().map(|term| &mut term.x).chain([out]).collect(),
            Self::Linear(Linear { x, low, out, .. }) => [x, out].into_iter().chain(low).collect(),
            Self::Heads { x, out, .. }
            | Self::Conv { x, out, .. }
            | Self::Normalise(Normalise { x, out, .. })
            | Self::Route(Route { logits: x, weights: out, .. })
            | Self::Dispatch { x, out, .. } => vec![x, out],
            Self::Attend { q, k, v, out, .. } | Self::Delta(Delta { qkv: q, a: k, b: v, out, .. }) => {
                vec![q, k, v, out]
            }
            Self::Glu { gate, up: x, out, .. }
            | Self::GateRow { x, gate, out }
            | Self::Combine { x, weights: gate, out, .. } => vec![x, gate, out],
            Self::Balance { .. } => vec![],
        }
    }
}
