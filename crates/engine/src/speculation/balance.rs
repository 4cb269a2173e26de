//! What lookup and MTP have gained or lost, which bounds what they may cost in vain. The unit is a plain step.

/// The share of each step that may be lost.
const ALLOWANCE: f64 = 0.0125;

/// What a new engine may lose, so that it can try a first draft token.
const OPENING: f64 = 0.25;

/// Old gains excuse only so much, and one step that was descheduled does not end speculation for long.
const LIMITS: [f64; 2] = [-2.0, 8.0];

/// How far below nothing a step's draft tokens may take the balance, if all of them are wrong.
const OVERDRAFT: f64 = 0.75;

pub(super) struct Balance(f64);

impl Balance {
    pub fn new() -> Self {
        Self(OPENING)
    }

    pub fn note_steps(&mut self, steps: usize) {
        self.add(ALLOWANCE * steps as f64);
    }

    pub fn add(&mut self, gain: f64) {
        self.0 = (self.0 + gain).clamp(LIMITS[0], LIMITS[1]);
    }

    /// The most that the next step's draft tokens may add to it.
    pub fn stake(&self) -> f64 {
        self.0 + OVERDRAFT
    }

    /// If there is a debt, the plain steps that pay it off and leave `more`.
    pub fn steps_owed(&self, more: f64) -> Option<usize> {
        (self.0 < 0.0).then(|| ((more - self.0) / ALLOWANCE).ceil() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draft_tokens_that_always_fail_cost_under_three_percent_of_100_steps_or_more() {
        for loss in [0.05, 0.5, OVERDRAFT] {
            let (mut balance, mut lost, mut tries) = (Balance::new(), 0.0, 0);
            for step in 1..=2000 {
                if balance.steps_owed(0.0).is_none() {
                    balance.add(-loss);
                    (lost, tries) = (lost + loss, tries + 1);
                }
                balance.note_steps(1);
                assert!(step < 100 || lost < 0.03 * f64::from(step), "{lost} by step {step}");
            }
            assert!(tries > 30, "it goes on trying");
        }
    }
}
