//! The ops of a mixture of experts, and the routers' auxiliary loss. A route's row is as [`Op::Route`](crate::Op::Route)'s.

use super::{Matrix, Parameters, Pullback, add, dot, softmax, zeros_like};
use crate::{Routing, Value, WeightId};

/// Every expert, the largest logit first.
fn ranked(logits: &[f64]) -> Vec<usize> {
    let mut experts: Vec<_> = (0..logits.len()).collect();
    experts.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    experts
}

fn experts(route: &[f64]) -> impl Iterator<Item = usize> {
    route.iter().step_by(2).map(|&expert| expert as usize)
}

fn weights(route: &[f64]) -> impl Iterator<Item = f64> {
    route.iter().skip(1).step_by(2).copied()
}

pub(super) fn route(
    logits: Matrix,
    parameters: &Parameters,
    routing: Routing,
    scales: Option<WeightId>,
) -> (Matrix, Pullback<'_>) {
    let scale = move |expert: usize| scales.map_or(1.0, |id| parameters.weights[id.index()][expert]);
    // The experts in the softmax, the chosen ones first, with their shares.
    let compete = move |logits: &Vec<f64>| -> Vec<(usize, f64)> {
        let rivals = &ranked(logits)[..if routing.renormalise { routing.chosen } else { routing.experts }];
        let shares = softmax(&rivals.iter().map(|&expert| logits[expert]).collect::<Vec<_>>());
        rivals.iter().copied().zip(shares).collect()
    };
    let row = |logits| {
        let chosen = compete(logits).into_iter().take(routing.chosen);
        chosen.flat_map(|(expert, share)| [expert as f64, share * scale(expert)]).collect()
    };
    let y = logits.iter().map(row).collect();
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut dlogits = zeros_like(&logits);
        for ((rivals, dlogits), dy) in logits.iter().map(compete).zip(&mut dlogits).zip(dy) {
            for (&(expert, share), dweight) in rivals.iter().zip(weights(dy)) {
                if let Some(id) = scales {
                    total.weights[id.index()][expert] += dweight * share;
                }
                let dlog_share = dweight * scale(expert) * share;
                dlogits[expert] += dlog_share;
                rivals.iter().for_each(|&(rival, share)| dlogits[rival] -= dlog_share * share);
            }
        }
        vec![dlogits]
    };
    (y, Box::new(pullback))
}

/// `width` is one expert's.
pub(super) fn routed_linear(
    [x, route]: [Matrix; 2],
    parameters: &Parameters,
    (weight, bias): (WeightId, Option<WeightId>),
    [count, width]: [usize; 2],
) -> (Matrix, Pullback<'_>) {
    let (w, lora) = (&parameters.weights[weight.index()], parameters.adapters.get(&weight));
    let depth = w.len() / (count * width);
    let rank = lora.map_or(0, |lora| lora.b.len() / (count * width));
    // Where a row of an expert's first factor starts.
    let a_row = move |expert: usize, index: usize| (index * count + expert) * depth;
    let low = move |expert: usize, x: &[f64]| -> Vec<f64> {
        let rows = lora.into_iter().flat_map(|lora| (0..rank).map(move |index| &lora.a[a_row(expert, index)..]));
        rows.map(|a| dot(x, a)).collect()
    };
    let mut y = vec![Vec::new(); x.len()];
    for ((y, x), route) in y.iter_mut().zip(&x).zip(&route) {
        for (expert, x) in experts(route).zip(x.chunks(depth).cycle()) {
            let low = low(expert, x);
            y.extend((expert * width..(expert + 1) * width).map(|row| {
                let term = lora.map_or(0.0, |lora| lora.scale * dot(&low, &lora.b[row * rank..]));
                dot(x, &w[row * depth..]) + term + bias.map_or(0.0, |id| parameters.weights[id.index()][row])
            }));
        }
    }
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut dx = zeros_like(&x);
        for (((x, dx), route), dy) in x.iter().zip(&mut dx).zip(&route).zip(dy) {
            for (choice, expert) in experts(route).enumerate() {
                let start = choice * depth % x.len();
                let (x, dx) = (&x[start..][..depth], &mut dx[start..][..depth]);
                let (low, mut dlow) = (low(expert, x), vec![0.0; rank]);
                for (row, &dy) in (expert * width..(expert + 1) * width).zip(&dy[choice * width..]) {
                    add(dx, dy, &w[row * depth..]);
                    add(&mut total.weights[weight.index()][row * depth..], dy, x);
                    if let Some(id) = bias {
                        total.weights[id.index()][row] += dy;
                    }
                    if let Some((lora, total)) = lora.zip(total.adapters.get_mut(&weight)) {
                        add(&mut dlow, lora.scale * dy, &lora.b[row * rank..]);
                        add(&mut total.b[row * rank..], lora.scale * dy, &low);
                    }
                }
                let Some((lora, total)) = lora.zip(total.adapters.get_mut(&weight)) else { continue };
                for (index, dlow) in dlow.into_iter().enumerate() {
                    add(dx, dlow, &lora.a[a_row(expert, index)..]);
                    add(&mut total.a[a_row(expert, index)..], dlow, x);
                }
            }
        }
        vec![dx, zeros_like(&route)]
    };
    (y, Box::new(pullback))
}

pub(super) fn combine<'a>([x, route]: [Matrix; 2], width: usize) -> (Matrix, Pullback<'a>) {
    let mut y = vec![vec![0.0; width]; x.len()];
    for ((y, x), route) in y.iter_mut().zip(&x).zip(&route) {
        weights(route).zip(x.chunks(width)).for_each(|(weight, x)| add(y, weight, x));
    }
    let pullback = move |dy: &Matrix, _: &mut Parameters| {
        let [mut dx, mut droute] = [&x, &route].map(zeros_like);
        for (row, dy) in dy.iter().enumerate() {
            for (choice, weight) in weights(&route[row]).enumerate() {
                add(&mut dx[row][choice * width..], weight, dy);
                droute[row][2 * choice + 1] = dot(dy, &x[row][choice * width..]);
            }
        }
        vec![dx, droute]
    };
    (y, Box::new(pullback))
}

/// What one layer's router made of a sample.
pub(super) struct Router {
    pub value: Value,
    pub logits: Matrix,
    pub chosen: usize,
}

impl Router {
    /// How far a row's last chosen logit is above the next.
    pub fn margin(&self, row: usize) -> f64 {
        let (logits, order) = (&self.logits[row], ranked(&self.logits[row]));
        order.get(self.chosen).map_or(f64::INFINITY, |&next| logits[order[self.chosen - 1]] - logits[next])
    }
}

/// `weight` times the loss of [`Graph::router_loss`](crate::Graph::router_loss), and its gradient for each router's logits.
pub(super) fn balance(routers: &[Router], weight: f64) -> (f64, Vec<Matrix>) {
    let rows = || routers.iter().flat_map(|router| router.logits.iter().map(|logits| (logits, router.chosen)));
    let experts = rows().next().map_or(0, |(logits, _)| logits.len());
    let mut slopes = vec![0.0; experts];
    for expert in rows().flat_map(|(logits, chosen)| ranked(logits).into_iter().take(chosen)) {
        slopes[expert] += 1.0;
    }
    let each = weight * experts as f64 / (rows().count() as f64).powi(2);
    slopes.iter_mut().for_each(|count| *count *= each);
    let gradient = |logits: &Vec<f64>| {
        let shares = softmax(logits);
        shares.iter().zip(&slopes).map(|(share, slope)| share * (slope - dot(&shares, &slopes))).collect()
    };
    let loss = rows().map(|(logits, _)| dot(&softmax(logits), &slopes)).sum();
    (loss, routers.iter().map(|router| router.logits.iter().map(gradient).collect()).collect())
}
