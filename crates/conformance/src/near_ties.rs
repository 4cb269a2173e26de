//! The routes that a back end may take besides the reference's.
//!
//! A router's logits are allowed the same error as the head's, so experts whose logits are that close may change
//! places. That changes the result by far more than any limit. The reference therefore tries each such route, and the
//! back end must match one of them within the usual limit. Equal logits come from equal rows, and are equal in any
//! arithmetic, so their order is never in doubt.

use std::cell::RefCell;

use soliton_graph::eval::Rounding;
use soliton_graph::{Op, Tensor, Value, WeightId};

use crate::reference::rms;
use crate::rounding::Rounded;

/// Counts through every combination of one token's admissible routes. The first is the reference's own.
#[derive(Default)]
pub struct Routes {
    /// For each router in turn, which of its admissible sets it takes. Routers past the end take their first.
    taken: Vec<usize>,
    /// How many sets each router had in the latest evaluation.
    counts: RefCell<Vec<usize>>,
}

impl Routes {
    /// Goes on to the next combination, if there is one.
    pub fn advance(&mut self) -> bool {
        let counts = self.counts.take();
        self.taken.resize(counts.len(), 0);
        let Some(router) = (0..counts.len()).rfind(|&router| self.taken[router] + 1 < counts[router]) else {
            return false;
        };
        self.taken.truncate(router + 1);
        self.taken[router] += 1;
        true
    }
}

/// A rounding that also moves each router's logits, by the least that makes it take its part of `routes`.
pub struct Rerouted<'a> {
    pub rounded: Rounded<'a>,
    pub routes: &'a Routes,
    /// The widest gap that counts as a near tie, as a share of the logits' root mean square.
    pub tolerance: f32,
}

impl Rounding for Rerouted<'_> {
    fn operand(&self, reader: Value, input: Value, values: &[Vec<f32>]) -> Option<Vec<f32>> {
        let operand = self.rounded.operand(reader, input, values)?;
        let Op::Route { routing, .. } = self.rounded.held.graph.op(reader) else { return Some(operand) };
        let sets = admissible(&operand, routing.chosen, self.tolerance * rms(&operand));
        let mut counts = self.routes.counts.borrow_mut();
        let taken = self.routes.taken.get(counts.len()).copied().unwrap_or(0);
        counts.push(sets.len());
        Some(if taken == 0 { operand } else { favour(&operand, &sets[taken]) })
    }

    fn matrix(&self, weight: WeightId) -> Option<&Tensor> {
        self.rounded.matrix(weight)
    }

    fn softmax(&self, first: usize, scores: &[f64]) -> Vec<f64> {
        self.rounded.softmax(first, scores)
    }
}

/// Each set of `chosen` experts in which none is ranked behind one that is left out, but by a near tie.
fn admissible(logits: &[f32], chosen: usize, gap: f32) -> Vec<Vec<usize>> {
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let mut sets = Vec::new();
    // Each is the next rank to decide on, and the experts before it that are taken and left out.
    let mut open = vec![(0, Vec::new(), Vec::new())];
    while let Some((rank, taken, left_out)) = open.pop() {
        if taken.len() == chosen {
            sets.push(taken);
            continue;
        }
        let Some(&expert) = ranked.get(rank) else { continue };
        let behind = |&other: &usize| logits[other] - logits[expert];
        if left_out.first().is_some_and(|best| behind(best) > gap) {
            continue;
        }
        let ties = left_out.last().is_some_and(|last| behind(last) == 0.0);
        open.push((rank + 1, taken.clone(), [&left_out[..], &[expert]].concat()));
        if !ties {
            open.push((rank + 1, [&taken[..], &[expert]].concat(), left_out));
        }
    }
    sets
}

/// Brings the experts on the wrong side of the middle of the disputed logits just across it.
fn favour(logits: &[f32], set: &[usize]) -> Vec<f32> {
    let lowest_taken = set.iter().map(|&expert| logits[expert]).fold(f32::INFINITY, f32::min);
    let left_out = (0..logits.len()).filter(|expert| !set.contains(expert));
    let highest_left_out = left_out.map(|expert| logits[expert]).fold(f32::NEG_INFINITY, f32::max);
    let middle = lowest_taken.midpoint(highest_left_out);
    let moved = |(expert, logit): (usize, &f32)| {
        if set.contains(&expert) { logit.max(middle.next_up()) } else { logit.min(middle) }
    };
    logits.iter().enumerate().map(moved).collect()
}

#[cfg(test)]
mod tests {
    use soliton_graph::Routing;

    use super::*;

    #[test]
    fn only_near_ties_change_places_and_exact_ties_never_do() {
        let logits = [0.95, 3.0, 1.0, 0.5, 0.92];
        assert_eq!(admissible(&logits, 2, 0.01), [[1, 2]]);
        assert_eq!(admissible(&logits, 2, 0.06), [[1, 2], [1, 0]]);
        assert_eq!(admissible(&logits, 3, 0.1), [[1, 2, 0], [1, 2, 4], [1, 0, 4]]);
        assert_eq!(admissible(&[1.0, 2.0, 1.0, 1.0], 2, 0.5), [[1, 0]]);
    }

    #[test]
    fn a_favoured_set_is_taken_with_no_logit_moved_by_more_than_the_gap() {
        let logits = [0.95, 3.0, 1.0, 0.5, 0.92];
        let moved = favour(&logits, &[1, 0, 4]);
        let route = Routing { experts: 5, chosen: 3, renormalise: true }.route(&moved);
        assert_eq!(route.iter().map(|choice| choice.expert).collect::<Vec<_>>(), [1, 0, 4]);
        assert!(logits.iter().zip(moved).all(|(logit, moved)| (logit - moved).abs() < 0.05));
    }
}
