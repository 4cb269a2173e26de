//! An adapter as an engine applies it to one request among others.

use std::path::Path;

use soliton_graph::{Lora, LowRank, TokenId};

use super::Factors;
use crate::files::GENERATION_CONFIG;
use crate::settings::Settings;
use crate::{Checkpoint, Error, Result, generation};

impl Checkpoint {
    /// The PEFT adapter in `folder`, and the end tokens of the model that has it.
    pub fn read_unmerged(&self, folder: &Path) -> Result<(Lora, Vec<TokenId>)> {
        let mut adapted = self.clone();
        let adapter = adapted.read_adapter(folder)?;
        let stacks = adapted.graph.expert_stacks().map(|(stack, _)| stack);
        let merged_only: Vec<_> = stacks.chain(adapted.vocabulary_weights()).collect();
        if !adapter.token_rows.is_empty() || adapter.factors.iter().any(|factors| merged_only.contains(&factors.weight))
        {
            let problem = "changes routed experts, the embedding or the head, which only a merged adapter can";
            return Err(Error::unsupported(folder, format!("{problem}; give it as --adapter DIR, with no name")));
        }
        adapted.add_end_tokens(&generation::end_tokens(&Settings::read_or_empty(&folder.join(GENERATION_CONFIG))?)?);
        let low_rank = |factors: Factors| {
            let b = factors.b.iter().map(|b| b * factors.scale()).collect();
            (factors.weight, LowRank { rank: factors.rank, a: factors.a, b })
        };
        Ok((Lora(adapter.factors.into_iter().map(low_rank).collect()), adapted.end_tokens))
    }
}
