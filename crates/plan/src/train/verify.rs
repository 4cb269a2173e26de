//! Verifies both of a training plan's lists of steps.

use super::Plan;
use crate::{Violation, whole};

impl Plan {
    /// Nodes are numbered within their own list.
    pub fn verify(&self) -> Result<(), Violation> {
        [&self.learn, &self.evaluate].into_iter().try_for_each(|steps| {
            whole::verify(&self.buffers, &steps.iter().map(|step| self.touched(step)).collect::<Vec<_>>())
        })
    }
}
