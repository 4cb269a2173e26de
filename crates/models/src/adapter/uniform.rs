//! An adapter as training holds it, with one rank and one scale for all its matrices.

use std::path::Path;

use super::{Adapter, Factors};
use crate::files::GENERATION_CONFIG;
use crate::settings::Settings;
use crate::{Checkpoint, Result, generation, initial_lora_a};

impl Checkpoint {
    /// As [`Self::read_adapter`], with the same product for each matrix, in the graph's order. The model gains the
    /// adapter's end tokens. `None` if the table or the head has factors, or no other matrix has.
    pub fn read_uniform_adapter(&mut self, folder: &Path) -> Result<Option<Adapter>> {
        let mut adapter = self.read_adapter(folder)?;
        self.add_end_tokens(&generation::end_tokens(&Settings::read_or_empty(&folder.join(GENERATION_CONFIG))?)?);
        let vocabulary = self.vocabulary_weights();
        let is_trainable = adapter.factors.iter().all(|factors| !vocabulary.contains(&factors.weight));
        let narrowest = adapter.factors.iter().filter(|_| is_trainable).min_by_key(|factors| factors.rank);
        let Some(narrowest) = narrowest else { return Ok(None) };
        // Two slots of one module are saved side by side, as twice the rank of which each uses half.
        let rank = adapter.factors.iter().map(|factors| used_ranks(factors).len()).fold(narrowest.rank, usize::max);
        let alpha = narrowest.alpha * (rank as f32 / narrowest.rank as f32);
        for factors in adapter.factors.iter_mut().filter(|factors| (factors.rank, factors.alpha) != (rank, alpha)) {
            *factors = self.reshape(factors, rank, alpha);
        }
        adapter.factors.sort_by_key(|factors| factors.weight);
        Ok(Some(adapter))
    }

    /// Ranks that `old` does not fill start as a new adapter's do.
    fn reshape(&self, old: &Factors, rank: usize, alpha: f32) -> Factors {
        let spec = self.graph.weight(old.weight);
        // A stack of experts has the matrix's columns for each.
        let columns = old.a.len() / old.rank;
        let (a, b) = (initial_lora_a(0, spec, rank * columns / spec.columns), vec![0.0; spec.rows * rank]);
        let mut new = Factors { weight: old.weight, rank, alpha, a, b };
        let ratio = old.scale() / new.scale();
        for (to, from) in used_ranks(old).into_iter().enumerate() {
            new.a[to * columns..][..columns].copy_from_slice(&old.a[from * columns..][..columns]);
            new.b.chunks_mut(rank).zip(old.b.chunks(old.rank)).for_each(|(new, old)| new[to] = old[from] * ratio);
        }
        new
    }
}

/// Those whose column of `b` is not zero.
fn used_ranks(factors: &Factors) -> Vec<usize> {
    (0..factors.rank).filter(|&rank| factors.b.chunks(factors.rank).any(|row| row[rank] != 0.0)).collect()
}
