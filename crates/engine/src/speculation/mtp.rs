//! How many tokens an MTP layer should guess, and among which.

use soliton_graph::TokenId;

use super::costs::Costs;
use super::{FIRST_ODDS, Want};

/// Among more sequences than this, guesses seldom pay, so there are no programs for them.
pub const MAX_GUESSERS: usize = 8;

/// The recurrent states that are set aside for guesses, however little memory is left.
pub(crate) const RESERVED_STATES: usize = 3;

/// Tokens are numbered as they were merged, so these are the commonest in English and in code.
const SHORT_HEAD: usize = 1 << 16;

/// Guesses take the whole head if more than one in `RARE_ONE_IN` of the `RECENT` tokens is beyond the short one.
const RECENT: usize = 48;
const RARE_ONE_IN: usize = 8;

/// Only a guess can show that it would pay again, so each refusal moves the estimates this far towards one.
const HOPE: f64 = 0.02;

/// The tokens that an MTP layer chooses among. The head is several times as large as the layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuessHead {
    Short,
    Whole,
}

impl GuessHead {
    pub fn tokens(self, vocab: usize) -> usize {
        match self {
            Self::Short => vocab.min(SHORT_HEAD),
            Self::Whole => vocab,
        }
    }

    pub(crate) fn after<'a>(mut sequences: impl Iterator<Item = &'a [TokenId]>) -> Self {
        let is_rare = |tokens: &[TokenId]| {
            let rare = tokens.iter().rev().take(RECENT).filter(|token| token.index() >= SHORT_HEAD).count();
            rare * RARE_ONE_IN > RECENT
        };
        if sequences.any(is_rare) { Self::Whole } else { Self::Short }
    }
}

/// One launch makes every sequence's guesses, so they all have as many. In `costs`, a row includes its guess.
pub(super) fn depth(costs: &mut Costs, wants: &mut [Want<'_>], sequences: usize, room: usize) -> usize {
    let odds = wants.iter().map(|want| want.reply.record.odds[0]).sum::<f64>() / wants.len() as f64;
    let most = wants.iter().map(|want| want.most).max().unwrap_or(0).min(room / wants.len());
    let depth = costs.depth_for(sequences, wants.len(), std::iter::repeat_n(odds, most));
    if depth == 0 {
        costs.discount(HOPE);
        for odds in wants.iter_mut().map(|want| &mut want.reply.record.odds[0]) {
            *odds += HOPE * (FIRST_ODDS[0] - *odds).max(0.0);
        }
    }
    depth
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_is_whole_while_a_sequences_latest_tokens_are_often_rare() {
        let text = |every: usize| (0..200).map(|at| TokenId(if at % every == 0 { 100_000 } else { 9 })).collect();
        let [english, chinese]: [Vec<_>; 2] = [20, 2].map(text);
        let head = |sequences: &[&[TokenId]]| GuessHead::after(sequences.iter().copied());
        assert_eq!(head(&[&english, &[&chinese[..], &english].concat()]), GuessHead::Short);
        assert_eq!(head(&[&english, &chinese]), GuessHead::Whole);
    }
}
