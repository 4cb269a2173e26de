//! The steps of a mixture of experts, but for its products. A route's choices are the experts' numbers.

use soliton_graph::Routing;
use soliton_graph::eval::softmax;
use soliton_plan::train::{Choices, Grouping, Operand, Route, balance_slopes};
use soliton_plan::{BufferId, Error};

use super::vector::{add_scaled, dot};
use super::{ROW_SPAN, Run};
use crate::memory::Buffer;
use crate::simd::Simd;

impl<'a, S: Simd> Run<'a, S> {
    fn whole(&self, buffer: BufferId) -> Buffer<'a> {
        self.scratch.buffer(self.plan.buffer(buffer))
    }

    pub fn grouping(&self, Choices { routing, buffer }: Choices) -> Grouping {
        // SAFETY: only a route's forward step writes its choices.
        let rows = (0..self.rows()).flat_map(|row| unsafe { self.whole(buffer).row(row) });
        Grouping::new(routing.experts, rows.map(|&expert| expert as u32).collect())
    }
}

fn expert_scale<S: Simd>(run: &Run<'_, S>, route: &Route, expert: usize) -> f32 {
    route.expert_scales.map_or(1.0, |scales| run.store.vector(scales)[expert])
}

pub fn route<S: Simd>(run: &Run<'_, S>, route: &Route) -> Result<(), Error> {
    let (logits, weights, experts) =
        (run.value(route.logits), run.value(route.weights), run.whole(route.choices.buffer));
    run.workers.spans((run.rows(), ROW_SPAN), logits.width(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let (logits, weights, experts) = unsafe { (logits.row(row), weights.row_mut(row), experts.row_mut(row)) };
            let scaled: Vec<_> = logits.iter().map(|logit| route.scale * logit).collect();
            for (index, choice) in route.choices.routing.route(&scaled).into_iter().enumerate() {
                experts[index] = choice.expert as f32;
                weights[index] = choice.weight * expert_scale(run, route, choice.expert);
            }
        }
    })
}

pub fn route_backward<S: Simd>(run: &Run<'_, S>, route: &Route, loss_scale: f32) -> Result<(), Error> {
    let Routing { experts: count, renormalise, .. } = route.choices.routing;
    let (logits, experts) = (run.value(route.logits), run.whole(route.choices.buffer));
    let (dlogits, dweights) = (run.gradient(route.logits), run.gradient(route.weights));
    let partial = run.temporary(run.rows().div_ceil(ROW_SPAN), count);
    run.workers.spans((run.rows(), ROW_SPAN), count, &|rows, _| {
        // SAFETY: each task has its own row of partial sums.
        let dscales = unsafe { partial.row_mut(rows.start / ROW_SPAN) };
        dscales.fill(0.0);
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let ([logits, experts, dweights], dlogits) =
                unsafe { ([logits, experts, dweights].map(|buffer| buffer.row(row)), dlogits.row_mut(row)) };
            let chosen: Vec<_> = experts.iter().map(|&expert| expert as usize).collect();
            let scores: Vec<_> = logits.iter().map(|logit| f64::from(route.scale * logit)).collect();
            let mut rivals = scores.clone();
            if renormalise {
                rivals.fill(f64::NEG_INFINITY);
                chosen.iter().for_each(|&expert| rivals[expert] = scores[expert]);
            }
            let (shares, mut dshares) = (softmax(&rivals), vec![0.0; count]);
            for (&expert, dweight) in chosen.iter().zip(dweights) {
                dshares[expert] = dweight * expert_scale(run, route, expert);
                dscales[expert] += dweight * shares[expert] as f32;
            }
            dlogits.fill(0.0);
            through_softmax(&shares, &dshares, route.scale, dlogits);
            if let Some(slopes) = route.slopes {
                // SAFETY: the step only reads the slopes.
                let slopes = unsafe { run.whole(slopes).row(row) };
                through_softmax(&softmax(&scores), slopes, route.scale * loss_scale, dlogits);
            }
        }
    })?;
    // SAFETY: the partial sums are complete.
    route.expert_scales.map_or(Ok(()), |scales| run.add_rows(unsafe { partial.all() }, scales))
}

/// Adds `scale` times the gradient of a softmax's input to `dx`.
fn through_softmax(shares: &[f64], dshares: &[f32], scale: f32, dx: &mut [f32]) {
    let mean: f64 = shares.iter().zip(dshares).map(|(share, &dshare)| share * f64::from(dshare)).sum();
    for (dx, (share, &dshare)) in dx.iter_mut().zip(shares.iter().zip(dshares)) {
        *dx += scale * (share * (f64::from(dshare) - mean)) as f32;
    }
}

pub fn balance<S: Simd>(run: &Run<'_, S>, layers: &[Choices], out: BufferId) {
    let layers: Vec<_> = layers.iter().map(|&choices| run.grouping(choices)).collect();
    for (rows, slopes) in balance_slopes(run.plan, run.batch, &layers.iter().collect::<Vec<_>>()) {
        // SAFETY: the step has its output.
        rows.for_each(|row| unsafe { run.whole(out).row_mut(row) }.copy_from_slice(&slopes));
    }
}

/// A batch's rows, and their copies in the order of a [`Grouping`].
struct Copies<'a> {
    choices: Choices,
    rows: Buffer<'a>,
    copies: Buffer<'a>,
    /// One for each copy. With none, they are 1.
    weights: Option<Operand>,
}

impl Copies<'_> {
    /// Calls `work` with a row, a choice, its copy's row and its weight. A row's choices go in order, on one worker.
    fn each<S: Simd>(&self, run: &Run<'_, S>, work: &(dyn Fn(usize, usize, usize, f32) + Sync)) -> Result<(), Error> {
        let (places, chosen) = (run.grouping(self.choices).places, self.choices.routing.chosen);
        let weights = self.weights.map(|weights| run.value(weights));
        run.workers.spans((run.rows(), ROW_SPAN), chosen * self.rows.width(), &|rows, _| {
            for (row, choice) in rows.flat_map(|row| (0..chosen).map(move |choice| (row, choice))) {
                // SAFETY: the step only reads the weights.
                let weight = weights.map_or(1.0, |weights| unsafe { weights.row(row) }[choice]);
                work(row, choice, places[row * chosen + choice] as usize, weight);
            }
        })
    }

    /// Writes the copies.
    fn spread<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        self.each(run, &|row, _, place, weight| {
            // SAFETY: the step only reads the rows, and each choice has its own place.
            let (row, copy) = unsafe { (self.rows.row(row), self.copies.row_mut(place)) };
            copy.iter_mut().zip(row).for_each(|(copy, x)| *copy = weight * x);
        })
    }

    /// Writes the rows.
    fn collect<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        self.each(run, &|row, choice, place, weight| {
            // SAFETY: the step only reads the copies, and each task has its own rows.
            let (row, copy) = unsafe { (self.rows.row_mut(row), self.copies.row(place)) };
            if choice == 0 {
                row.fill(0.0);
            }
            add_scaled(row, weight, copy);
        })
    }

    /// Writes each copy's dot product with its row.
    fn dots<S: Simd>(&self, run: &Run<'_, S>, out: Buffer<'_>) -> Result<(), Error> {
        self.each(run, &|row, choice, place, _| {
            // SAFETY: the step only reads both, and each task has its own rows of the result.
            let (x, copy, out) = unsafe { (self.rows.row(row), self.copies.row(place), out.row_mut(row)) };
            out[choice] = run.s.enter(
                #[inline(always)]
                || dot(run.s, x, copy),
            );
        })
    }
}

pub fn dispatch<S: Simd>(
    run: &Run<'_, S>,
    forward: bool,
    choices: Choices,
    [x, out]: [Operand; 2],
) -> Result<(), Error> {
    if forward {
        return Copies { choices, rows: run.value(x), copies: run.value(out), weights: None }.spread(run);
    }
    Copies { choices, rows: run.gradient(x), copies: run.gradient(out), weights: None }.collect(run)
}

pub fn combine<S: Simd>(
    run: &Run<'_, S>,
    forward: bool,
    choices: Choices,
    [x, weights, out]: [Operand; 3],
) -> Result<(), Error> {
    let copies = |rows, copies| Copies { choices, rows, copies, weights: Some(weights) };
    if forward {
        return copies(run.value(out), run.value(x)).collect(run);
    }
    copies(run.gradient(out), run.value(x)).dots(run, run.gradient(weights))?;
    copies(run.gradient(out), run.gradient(x)).spread(run)
}
