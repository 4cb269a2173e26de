//! The likeliest tokens of a row of logits.

use soliton_graph::{Sampled, TokenId};

#[derive(Clone, Debug, PartialEq)]
pub struct Likeliest {
    /// The logit of the token that the row picked or scored.
    pub picked: f32,
    /// With their logits: the largest first, and the lowest id first among equals.
    pub best: Vec<(TokenId, f32)>,
}

impl Likeliest {
    /// `count` is at least one.
    pub fn of(logits: &[f32], picked: TokenId, count: usize) -> Self {
        let mut best: Vec<(TokenId, f32)> = Vec::with_capacity(count + 1);
        for (token, &logit) in logits.iter().enumerate() {
            if best.len() < count || logit > best[count - 1].1 {
                best.insert(best.partition_point(|other| other.1 >= logit), (TokenId::from_index(token), logit));
                best.truncate(count);
            }
        }
        Self { picked: logits[picked.index()], best }
    }

    /// They are measured from the pick's, so that it has one value in both places.
    pub fn logprobs(&self, pick: Sampled) -> Vec<Sampled> {
        let above_pick = |logit| f64::from(logit) - f64::from(self.picked);
        let logprob = |logit| ((above_pick(logit) + f64::from(pick.logprob)) as f32).min(pick.logprob.max(0.0));
        self.best.iter().map(|&(token, logit)| Sampled { token, logprob: logprob(logit) }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_tokens_are_listed_by_id() {
        let pick = Sampled { token: TokenId(0), logprob: -3.0 };
        let top = Likeliest::of(&[1.0, 3.0, 2.0, 3.0, 2.0], pick.token, 3).logprobs(pick);
        let top: Vec<_> = top.iter().map(|entry| (entry.token.0, entry.logprob)).collect();
        assert_eq!(top, [(1, -1.0), (3, -1.0), (2, -2.0)]);
    }
}
