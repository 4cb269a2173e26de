//! Which weights are trained, and what they start as.

use std::collections::BTreeSet;

use soliton_graph::TokenId;
use soliton_models::{Checkpoint, initial_lora_a};
use soliton_plan::train::{Arena, Learner, Role, Tuning};

use crate::data::Feed;
use crate::{Result, Setup, arena};

/// The tokens of the data that `model` never learnt, and that an adapter on its layers alone cannot teach it.
pub fn untrained_tokens(model: &Checkpoint, feed: &Feed) -> Result<Vec<TokenId>> {
    let mut is_used = vec![false; model.graph.vocab()];
    for index in 0..feed.sequences() {
        let batch = feed.sequence(index)?;
        batch.tokens.iter().chain(batch.labels.iter().flatten()).for_each(|token| is_used[token.index()] = true);
    }
    let used: BTreeSet<_> = (0..is_used.len()).filter(|&index| is_used[index]).map(TokenId::from_index).collect();
    Ok(model.untrained_tokens(&used)?)
}

pub fn initialise(setup: &Setup, learner: &mut dyn Learner) -> Result<()> {
    let (plan, seed, mut model) = (&setup.fitted.plan, setup.record.settings.seed, setup.model.clone());
    if model.random_weights && plan.target.tuning == Tuning::Full {
        model.initialise(seed)?;
    }
    for parameter in &plan.parameters {
        match parameter.role {
            Role::Weight(weight) => {
                let tensor = model.weights.tensor(plan.graph.weight(weight))?;
                for rows in arena::pieces(parameter) {
                    let mut values = vec![0.0; rows.len() * tensor.columns];
                    let dense = rows.clone().zip(values.chunks_mut(tensor.columns));
                    dense.for_each(|(row, values)| tensor.format.decode(tensor.row(row), values));
                    arena::write(learner, Arena::Weights, parameter, rows.start, &values)?;
                }
            }
            Role::LoraA(weight) => {
                let spec = plan.graph.weight(weight);
                let values = initial_lora_a(seed, spec, parameter.rows * parameter.columns / spec.columns);
                arena::write(learner, Arena::Weights, parameter, 0, &values)?;
            }
            Role::LoraB(_) | Role::TokenRows(_) => {}
        }
    }
    Ok(())
}
