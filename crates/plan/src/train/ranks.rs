//! Summing gradients over several processes, while the backward pass goes on.

use std::fmt::Debug;
use std::ops::Range;

use super::{Op, Parameter, Pass, Plan, Step};

/// The fewest and the most elements in a bucket. Between them, an arena makes this many buckets.
const BUCKET_LEN: (usize, usize) = (1 << 10, 1 << 22);
const BUCKETS: usize = 16;

/// The processes of one run. All of them make the same calls in the same order, with slices of the same length. A call
/// that fails ends them all.
pub trait Ranks: Debug + Send + Sync {
    /// This process's, from 0.
    fn rank(&self) -> usize;

    fn count(&self) -> usize;

    /// Overwrites `bytes` with rank 0's.
    fn broadcast(&self, bytes: &mut [u8]);

    /// Every rank's `word`, in order.
    fn gather(&self, word: u64) -> Vec<u64>;

    /// Overwrites `values` with their sum over the ranks, which has the same bits on all of them and in every run. Instead
    /// of waiting it calls `meanwhile`, for as long as that says that it did some work.
    fn sum(&self, values: &mut [f32], meanwhile: &mut dyn FnMut() -> bool);
}

/// Gradients that are summed together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub elements: Range<usize>,
    /// Once this many steps of [`Plan::learn`] have run, no other touches them.
    pub after: usize,
}

impl Plan {
    /// They cover the arena from its end, in the order of `after`. Their elements depend on the arena's length alone, so
    /// ranks may differ in their rows and in recomputation.
    pub fn buckets(&self) -> Vec<Bucket> {
        let backward = (1..).zip(&self.learn).filter(|(_, step)| step.pass == Pass::Backward);
        let writes: Vec<_> = backward
            .flat_map(|(done, step)| self.taught_by(step).into_iter().map(move |taught| (done, taught.range().end)))
            .collect();
        let (len, mut buckets) = (self.arena_len(), Vec::new());
        let each = (len / BUCKETS).next_power_of_two().clamp(BUCKET_LEN.0, BUCKET_LEN.1);
        for start in (0..len).step_by(each).rev() {
            let after = writes.iter().rev().find(|&&(_, end)| end > start).map_or(0, |&(done, _)| done);
            buckets.push(Bucket { elements: start..len.min(start + each), after });
        }
        buckets
    }

    /// The parameters to whose gradients a backward step adds.
    fn taught_by(&self, step: &Step) -> Vec<&Parameter> {
        let (weights, factors) = match &step.op {
            Op::Embed { table: weight, .. } | Op::Conv { taps: weight, .. } => (vec![*weight], vec![]),
            Op::Norm(norm) => (vec![norm.gain], vec![]),
            Op::Heads { norm, .. } => (norm.iter().map(|norm| norm.gain).collect(), vec![]),
            Op::Delta(delta) => (vec![delta.log_rate, delta.step_bias], vec![]),
            Op::Loss(loss) => (vec![loss.weight], vec![]),
            Op::Normalise(norm) => (Vec::from_iter(norm.gain), vec![]),
            Op::Attend { spec, .. } => (Vec::from_iter(spec.sinks), vec![]),
            Op::Route(route) => (Vec::from_iter(route.expert_scales), vec![]),
            Op::Sum(_)
            | Op::Glu { .. }
            | Op::GateRow { .. }
            | Op::Dispatch { .. }
            | Op::Combine { .. }
            | Op::Balance { .. } => (vec![], vec![]),
            Op::Linear(linear) => (
                linear.parts.iter().flat_map(|part| part.bias.into_iter().chain([part.weight])).collect(),
                linear
                    .parts
                    .iter()
                    .filter_map(|part| part.adapter)
                    .flat_map(|adapter| [adapter.a, adapter.b])
                    .collect(),
            ),
        };
        let factors = factors.into_iter().map(|id| &self.parameters[id.index()]);
        let trained = |weight| self.parameter(weight).or_else(|| self.token_rows(weight));
        weights.into_iter().filter_map(trained).chain(factors).collect()
    }
}
