//! Which weights are trained, and what they start as.

use std::collections::{BTreeMap, BTreeSet};

use soliton_graph::TokenId;
use soliton_models::{Adapter, Checkpoint, initial_lora_a};
use soliton_plan::train::{Arena, Learner, Plan, Role, Tuning};

use crate::data::Feed;
use crate::{Result, Settings, Setup, arena};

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

pub fn tokens_of(adapter: &Adapter) -> BTreeSet<TokenId> {
    adapter.token_rows.values().flat_map(|rows| rows.keys().copied()).collect()
}

/// An adapter also trains the rows of `tokens`. One that is there already keeps its targets.
pub fn tuning(
    model: &Checkpoint,
    settings: &Settings,
    adapter: Option<&Adapter>,
    tokens: Vec<TokenId>,
) -> Result<Tuning> {
    let Some(alpha) = settings.lora_alpha else { return Ok(Tuning::Full) };
    let names: Vec<_> = settings.lora_targets.iter().flat_map(|list| list.split(',')).map(String::from).collect();
    let targets = match adapter {
        Some(adapter) => adapter.factors.iter().map(|factors| factors.weight).collect(),
        None => model.lora_targets(&names)?,
    };
    Ok(Tuning::Lora { rank: settings.lora, alpha: alpha as f32, targets, tokens })
}

pub fn initialise(setup: &Setup, learner: &mut dyn Learner) -> Result<()> {
    let (plan, seed, mut model) = (&setup.fitted.plan, setup.record.settings.seed, setup.model.clone());
    if let Some(adapter) = &setup.adapter {
        return load_adapter(adapter, &setup.base, plan, learner);
    } else if model.random_weights && plan.target.tuning == Tuning::Full {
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

/// `base` is not quantised, as it was not when the adapter's rows were exported.
pub fn load_adapter(adapter: &Adapter, base: &Checkpoint, plan: &Plan, learner: &mut dyn Learner) -> Result<()> {
    let factors: BTreeMap<_, _> = adapter.factors.iter().map(|factors| (factors.weight, factors)).collect();
    for parameter in &plan.parameters {
        let mut write = |first, values: &[f32]| arena::write(learner, Arena::Weights, parameter, first, values);
        match parameter.role {
            Role::LoraA(weight) => write(0, &factors[&weight].a)?,
            Role::LoraB(weight) => write(0, &factors[&weight].b)?,
            Role::TokenRows(weight) => {
                let frozen = base.weights.tensor(plan.graph.weight(weight))?;
                for (&token, row) in adapter.token_rows.get(&weight).into_iter().flatten() {
                    let added = row.iter().zip(frozen.decode_row(token.index())).map(|(row, frozen)| row - frozen);
                    write(
                        plan.token_row(token).expect("the adapter's tokens are trained"),
                        &added.collect::<Vec<_>>(),
                    )?;
                }
            }
            Role::Weight(_) => unreachable!("an adapter's base is frozen"),
        }
    }
    Ok(())
}
