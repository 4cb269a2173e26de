//! What each step reads and writes of the scratch. Kernels must keep to this, and the verifier trusts it.

use std::ops::Range;

use super::{Delta, Linear, Loss, Norm, Normalise, Op, Operand, Pass, Plan, Route, Step, Sum, View};
use crate::whole::Touched;
use crate::{BufferId, COLUMN_GROUP};

impl View {
    /// Its groups of columns.
    pub(super) fn groups(&self) -> Range<usize> {
        self.column / COLUMN_GROUP..(self.column + self.width).div_ceil(COLUMN_GROUP)
    }
}

fn values(operands: &[Operand]) -> Vec<View> {
    operands.iter().map(|operand| operand.value).collect()
}

fn gradients(operands: &[Operand]) -> Vec<View> {
    operands.iter().filter_map(|operand| operand.gradient).collect()
}

impl Plan {
    pub(super) fn touched(&self, step: &Step) -> Touched {
        let whole = |buffer: BufferId| View { buffer, column: 0, width: self.buffer(buffer).width };
        // `kept` is what a backward step reads of the forward pass, and `also` what a forward step writes beside `out`.
        let plain = |inputs: &[Operand], out: Operand, kept: Vec<View>, also: Option<View>| match step.pass {
            Pass::Forward => Touched { reads: values(inputs), writes: also.into_iter().chain([out.value]).collect() },
            Pass::Backward => Touched { reads: [kept, gradients(&[out])].concat(), writes: gradients(inputs) },
        };
        let keeping_inputs = |inputs: &[Operand], out| plain(inputs, out, values(inputs), None);
        let reading = |mut touched: Touched, buffer: Option<BufferId>| {
            touched.reads.extend(buffer.map(whole));
            touched
        };
        match step.op {
            Op::Embed { out, .. } => plain(&[], out, vec![], None),
            Op::Norm(Norm { residual, branch, out, last, .. }) => {
                let inputs: Vec<_> = [residual].into_iter().chain(branch.map(|branch| branch.x)).collect();
                let sum = branch.map(|branch| branch.sum);
                let kept = [sum.unwrap_or(residual.value)].into_iter().chain(residual.gradient.filter(|_| !last));
                plain(&inputs, out, kept.collect(), sum)
            }
            Op::Linear(Linear { x, ref parts, low, out, choices }) => {
                let trained = low.is_some() || self.parameter(parts[0].weight).is_some();
                let kept = values(&low.into_iter().chain(trained.then_some(x)).collect::<Vec<_>>());
                let mut touched = plain(&[x], out, kept, low.map(|low| low.value));
                touched.writes.extend(low.and_then(|low| low.gradient));
                reading(touched, choices.map(|choices| choices.buffer))
            }
            Op::Sum(Sum { ref terms, out, .. }) => {
                plain(&terms.iter().map(|term| term.x).collect::<Vec<_>>(), out, vec![], None)
            }
            Op::Heads { x, norm: None, out, .. } => plain(&[x], out, vec![], None),
            Op::Heads { x, out, .. } | Op::Conv { x, out, .. } | Op::Normalise(Normalise { x, out, .. }) => {
                keeping_inputs(&[x], out)
            }
            Op::Attend { q, k, v, out, stats, .. } => {
                plain(&[q, k, v], out, [values(&[q, k, v, out]), vec![whole(stats)]].concat(), Some(whole(stats)))
            }
            Op::Glu { gate, up: x, out, .. } | Op::GateRow { x, gate, out } => keeping_inputs(&[gate, x], out),
            Op::Delta(Delta { qkv, a, b, out, .. }) => keeping_inputs(&[qkv, a, b], out),
            Op::Route(Route { logits, choices, weights, slopes, .. }) => {
                let choices = whole(choices.buffer);
                reading(plain(&[logits], weights, vec![logits.value, choices], Some(choices)), slopes)
            }
            Op::Dispatch { choices, x, out } => reading(plain(&[x], out, vec![], None), Some(choices.buffer)),
            Op::Combine { choices, x, weights, out } => {
                reading(keeping_inputs(&[x, weights], out), Some(choices.buffer))
            }
            Op::Balance { ref layers, slopes } => Touched {
                reads: layers.iter().map(|choices| whole(choices.buffer)).collect(),
                writes: vec![whole(slopes)],
            },
            Op::Loss(Loss { x, logits, .. }) => {
                Touched { reads: vec![x.value], writes: x.gradient.into_iter().chain([whole(logits)]).collect() }
            }
        }
    }
}
