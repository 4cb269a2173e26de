//! What speculation costs on this device, as measured, and so how many draft tokens pay.

use std::time::Duration;

use soliton_plan::MAX_DECODE_ROWS;

/// The steps with draft tokens after which one runs without, to be timed.
const TIMED_EVERY: usize = 64;

/// The tokens that draft tokens must be expected to gain in a step, to make up for the shorter launches.
const MARGIN: f64 = 0.1;

/// The weight of a new time in an average.
const WEIGHT: f64 = 0.125;

/// The same in the fit of what rows add. A step of `TYPICAL_ROWS` more moves both of its terms alike.
const FIT_WEIGHT: f64 = 0.25;
const TYPICAL_ROWS: f64 = 3.0;

pub(super) struct Costs {
    /// The seconds of a step without draft tokens, by its number of sequences.
    plain: [Option<f64>; MAX_DECODE_ROWS + 1],
    since_plain: usize,
    /// These three are shares of such a step: what a wider program adds with any draft tokens at all, what each row
    /// adds to that, and what the draft takes for one token.
    widening: f64,
    row: f64,
    pub draft: f64,
}

impl Costs {
    pub fn new() -> Self {
        Self { plain: [None; _], since_plain: 0, widening: 0.05, row: 0.05, draft: 0.0 }
    }

    pub fn plain(&self, sequences: usize) -> Option<Duration> {
        self.plain[sequences].map(Duration::from_secs_f64)
    }

    pub fn needs_plain_step(&self) -> bool {
        self.since_plain >= TIMED_EVERY
    }

    /// However dear rows have seemed, sure draft tokens for a lone sequence go on, and so does the timing.
    fn shares(&self) -> (f64, f64) {
        (self.widening.clamp(0.0, 0.5), self.row.clamp(0.01, 0.6))
    }

    /// How many more rows add no more than `share` to a step, and at least two.
    pub fn rows_within(&self, share: f64) -> usize {
        let (widening, row) = self.shares();
        (((share - widening) / row) as usize).max(2)
    }

    /// Times are bounded, so that one step that was descheduled does not end all speculation.
    pub fn note_step(&mut self, sequences: usize, rows: usize, time: Duration) {
        let (time, plain) = (time.as_secs_f64().max(1e-8), &mut self.plain[sequences]);
        if rows == sequences {
            // A program's first run is slow.
            *plain = Some(plain.map_or(time, |old| (old + WEIGHT * (time.min(2.0 * old) - old)).min(1.5 * time)));
            self.since_plain = 0;
        } else if let Some(plain) = *plain {
            // Normalised least mean squares, over the two shares.
            let more = (rows - sequences) as f64;
            let added = (time / plain - 1.0).clamp(-0.5, 0.5 + more);
            let error = FIT_WEIGHT * (added - self.widening - self.row * more) / (TYPICAL_ROWS.powi(2) + more.powi(2));
            self.widening = (self.widening + error * TYPICAL_ROWS.powi(2)).max(0.0);
            self.row += error * more;
            self.since_plain += 1;
        }
    }

    /// Takes a share off what rows are thought to cost.
    pub fn discount(&mut self, share: f64) {
        self.widening *= 1.0 - share;
        self.row *= 1.0 - share;
    }

    pub fn note_draft(&mut self, sequences: usize, tokens: usize, time: Duration) {
        if let Some(plain) = self.plain[sequences] {
            self.draft += WEIGHT * ((time.as_secs_f64() / tokens as f64 / plain).min(2.0) - self.draft);
        }
    }

    /// How many draft tokens for one of `sequences` give the most tokens a second. `odds` has the chance that each is
    /// right if those before it are.
    pub fn depth(&self, sequences: usize, odds: impl Iterator<Item = f64>) -> usize {
        self.depth_for(sequences, 1, odds)
    }

    /// The same for each of `drafting` sequences.
    pub fn depth_for(&self, sequences: usize, drafting: usize, odds: impl Iterator<Item = f64>) -> usize {
        let (widening, row) = self.shares();
        let each = row * drafting as f64 + self.draft;
        let (mut tokens, mut chance) = (sequences as f64, 1.0);
        let mut best = (tokens + MARGIN, 0);
        for (count, odds) in (1..).zip(odds) {
            chance *= odds;
            tokens += chance * drafting as f64;
            let rate = tokens / (1.0 + widening + each * count as f64);
            if rate > best.0 {
                best = (rate, count);
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After steps that add so many microseconds to one of 1,000 for any draft tokens, and for each.
    fn depth([widening, row]: [usize; 2], sequences: usize, odds: f64) -> usize {
        let mut costs = Costs::new();
        costs.note_step(sequences, sequences, Duration::from_micros(1000));
        for more in [1, 7, 3, 15].into_iter().cycle().take(200) {
            costs.note_step(sequences, sequences + more, Duration::from_micros((1000 + widening + more * row) as u64));
        }
        costs.depth(sequences, [odds; 15].into_iter())
    }

    #[test]
    fn draft_tokens_are_fewer_where_rows_are_dear_the_odds_are_poor_or_others_would_wait() {
        assert_eq!(depth([0, 10], 1, 0.9), 15);
        assert_eq!(depth([0, 300], 1, 0.9), 5);
        assert_eq!(depth([0, 300], 1, 0.3), 0);
        assert_eq!(depth([0, 50], 32, 0.9), 0);
    }

    #[test]
    fn where_any_draft_token_needs_a_slower_program_there_are_many_or_none() {
        assert_eq!(depth([400, 10], 1, 0.9), 15);
        assert_eq!(depth([400, 10], 1, 0.3), 0);
    }
}
