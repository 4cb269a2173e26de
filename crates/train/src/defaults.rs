//! Settings from flags, and where there are none from the stored run, or else from the data and the hardware.

use serde::de::DeserializeOwned;
use serde_json::json;
use soliton_graph::Value;
use soliton_models::{Adapter, Checkpoint};

use crate::data::{Dataset, Feed, Layout, Objective, Profile};
use crate::settings::Record;
use crate::{Error, Request, Result, Schedule, Settings, folder};

const LORA_RANK: usize = 16;
/// A small file gets small batches, so that an epoch has at least this many updates.
const STEPS_PER_EPOCH: u64 = 20;
/// An epoch of this many steps is enough by itself.
const LONG_EPOCH: u64 = 1000;
/// The fewest records in a step of preferences, since each gives only one bit, and KTO's baseline is their mean.
const PREFERENCE_BATCH: u64 = 8;
/// KTO is warned of when one kind of answer outweighs the other by more than this.
const IMBALANCE: f64 = 1.5;

struct Sizes {
    /// The sequence for text that has no records, and the longest for records.
    text_seq: usize,
    record_seq: usize,
    step_tokens: u64,
}

const GPU: Sizes = Sizes { text_seq: 1024, record_seq: 4096, step_tokens: 16_384 };
const CPU: Sizes = Sizes { text_seq: 256, record_seq: 2048, step_tokens: 2048 };

struct Picker<'a> {
    stored: Option<&'a Record>,
    defaults: Vec<String>,
}

impl Picker<'_> {
    fn try_pick<T: DeserializeOwned>(
        &mut self,
        name: &str,
        flag: Option<T>,
        default: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(value) = flag {
            return Ok(value);
        }
        self.defaults.push(name.into());
        let stored = self.stored.filter(|stored| stored.defaults.iter().any(|default| default == name));
        stored.and_then(|stored| T::deserialize(&json!(stored.settings)[name]).ok()).map_or_else(default, Ok)
    }

    fn pick<T: DeserializeOwned>(&mut self, name: &str, flag: Option<T>, default: T) -> Result<T> {
        self.try_pick(name, flag, || Ok(default))
    }
}

/// Refuses sequences that the model cannot take and flags that contradict each other, before anything is read or written.
pub fn check(request: &Request, model: &Checkpoint) -> Result<()> {
    request.choices.seq.map_or(Ok(()), |seq| model.check_sequence(seq))?;
    let choices = &request.choices;
    let held_out = !request.eval_data.is_empty() || choices.eval_split.is_some();
    let full = choices.lora.unwrap_or(default_rank(request, model)) == 0;
    let has_shape = choices.lora.is_some() || choices.lora_alpha.is_some() || !choices.lora_targets.is_empty();
    let problem = if full && request.adapter.is_some() {
        "--adapter goes on with an adapter, and --lora 0 trains all weights; leave one of them out, or merge the \
         adapter with `soliton convert --adapter` and train the result"
    } else if has_shape && request.adapter.is_some() {
        "--adapter keeps its rank, alpha and targets; leave out --lora, --lora-alpha and --lora-targets"
    } else if full && choices.quant.is_some() {
        "--quant freezes the model's weights, and --lora 0 trains them; leave one of them out"
    } else if full && (choices.lora_alpha.is_some() || !choices.lora_targets.is_empty()) {
        "--lora-alpha and --lora-targets need an adapter; give --lora 16, or leave them out"
    } else if !held_out && (choices.eval_every.is_some() || request.export_best == Some(true)) {
        "--eval-every and --export best need held-out data; give --eval-split 0.05 or --eval-data FILE, with a new --out \
         if the run has started without"
    } else {
        return Ok(());
    };
    Err(Error::Refused(problem.into()))
}

fn default_rank(request: &Request, model: &Checkpoint) -> usize {
    if model.random_weights && request.choices.quant.is_none() && request.adapter.is_none() { 0 } else { LORA_RANK }
}

/// Refuses flags that this data has no use for.
fn check_objective(request: &Request, objective: Objective) -> Result<()> {
    let choices = &request.choices;
    let problem = if objective == Objective::Sft && choices.beta.is_some() {
        "--beta is for preferences, and the data has neither \"chosen\" and \"rejected\" nor a \"label\" of false; \
         name those fields with --columns, or leave it out"
    } else if objective != Objective::Kto && choices.undesirable_weight.is_some() {
        "--undesirable-weight is for KTO, and the data has no \"label\" of false; leave it out"
    } else if objective == Objective::Kto && choices.batch == Some(1) && choices.accumulate.unwrap_or(1) == 1 {
        "KTO takes its baseline from a step's other records; give --batch 2 or more, which needs no more memory"
    } else {
        return Ok(());
    };
    Err(Error::Refused(problem.into()))
}

/// KTO would mostly learn to raise, or to lower, every answer.
pub fn warn_of_imbalance(&Profile { better, worse, .. }: &Profile, settings: &Settings) {
    let Some(weight) = settings.undesirable_weight.filter(|_| worse > 0) else { return };
    let even = better as f64 / worse as f64;
    if !(IMBALANCE.recip()..=IMBALANCE).contains(&(weight / even)) {
        tracing::warn!(
            "{better} answers are desirable and {worse} are not; --undesirable-weight {even:.3} would even them"
        );
    }
}

/// The earlier lengths of a run that is to have `steps`.
fn extended_from(request: &Request, stored: &Settings, steps: u64) -> Vec<u64> {
    let is_asked = request.choices.steps.is_some() || request.choices.epochs.is_some();
    let extends = is_asked && steps > stored.steps && request.group.rank() == 0;
    let last = (extends && folder::has_checkpoint(&request.out, stored.steps)).then_some(stored.steps);
    stored.extended_from.iter().copied().chain(last).collect()
}

/// The settings, the names of those that no flag gave, and the training data laid out by them.
pub fn resolve(
    request: &Request,
    model: &Checkpoint,
    data: &Dataset,
    adapter: Option<&Adapter>,
    stored: Option<&Record>,
) -> Result<(Settings, Vec<String>, Feed)> {
    let (choices, profile) = (&request.choices, data.profile());
    check_objective(request, profile.objective)?;
    let (prefers, is_kto) = (profile.objective != Objective::Sft, profile.objective == Objective::Kto);
    let sizes = if request.memory.gpu { GPU } else { CPU };
    let mut picker = Picker { stored, defaults: Vec::new() };

    // KTO also joins one record's prompt to another's answer.
    let longest = if is_kto { 2 * profile.longest } else { profile.longest };
    let seq = if profile.continuous { sizes.text_seq } else { longest.next_multiple_of(64).min(sizes.record_seq) };
    let seq = picker.pick("seq", choices.seq, seq.min(model.max_context))?;
    let seed = picker.pick("seed", choices.seed, 0)?;
    let accumulate = picker.pick("accumulate", choices.accumulate, 1)?;
    let layout = Layout { seq, batch: 1, pack: !choices.no_pack, shuffle: !choices.no_shuffle, seed };
    let batch = picker.try_pick("batch", choices.batch, || {
        let feed = Feed::new(data, layout)?;
        let mean_rows = feed.summary().rows.div_ceil(feed.sequences());
        let sequences = (sizes.step_tokens / mean_rows).min(feed.sequences() / STEPS_PER_EPOCH);
        let sequences = if prefers { sequences.max(PREFERENCE_BATCH) } else { sequences };
        Ok((sequences as usize / accumulate).max(1))
    })?;
    let feed = Feed::new(data, Layout { batch: batch * accumulate, ..layout })?;
    let steps = choices.steps.or(choices.epochs.map(|epochs| feed.steps(epochs)));
    let steps = picker.pick("steps", steps, feed.steps(if feed.steps(1.0) < LONG_EPOCH { 3.0 } else { 1.0 }))?;

    let factors = adapter.map(|adapter| &adapter.factors[0]);
    let lora =
        picker.pick("lora", choices.lora, factors.map_or(default_rank(request, model), |factors| factors.rank))?;
    let alpha = factors.map_or(2.0 * lora as f64, |factors| factors.alpha.into());
    let scratch = model.random_weights && lora == 0;
    let width = model.graph.width(Value(0)) as f64;
    let lr = match lora {
        0 if scratch => (6000.0 / width).round().clamp(1.0, 30.0) / 1e4,
        0 if prefers => 1e-6,
        0 => 2e-5,
        // A short run has few updates in which to get anywhere.
        _ if prefers && steps < 200 => 1e-4,
        _ if steps < 200 => 1e-3,
        _ if prefers => 2e-5,
        _ => 2e-4,
    };
    let mut targets = choices.lora_targets.clone();
    targets.sort();
    targets.dedup();
    let held_out = !request.eval_data.is_empty() || choices.eval_split.is_some();
    let settings = Settings {
        steps,
        batch,
        accumulate,
        seq,
        lr: picker.pick("lr", choices.lr, lr)?,
        schedule: picker.pick("schedule", choices.schedule, Schedule::Cosine)?,
        warmup: picker.pick("warmup", choices.warmup, (steps / 20).min(1000))?,
        weight_decay: picker.pick("weight-decay", choices.weight_decay, if scratch { 0.1 } else { 0.0 })?,
        clip: picker.pick("clip", choices.clip, 1.0)?,
        seed,
        lora,
        lora_alpha: (lora > 0).then(|| picker.pick("lora-alpha", choices.lora_alpha, alpha)).transpose()?,
        lora_targets: (!targets.is_empty()).then(|| targets.join(",")),
        no_pack: choices.no_pack,
        no_shuffle: choices.no_shuffle,
        eval_split: choices.eval_split,
        eval_every: held_out
            .then(|| picker.pick("eval-every", choices.eval_every, (steps / 10).max(10)))
            .transpose()?,
        quant: choices.quant.map(|recipe| recipe.name().to_lowercase()),
        think: choices.think.map(|on| if on { "on" } else { "off" }.into()),
        beta: prefers.then(|| picker.pick("beta", choices.beta, 0.1)).transpose()?,
        undesirable_weight: is_kto
            .then(|| picker.pick("undesirable-weight", choices.undesirable_weight, 1.0))
            .transpose()?,
        extended_from: stored.map_or(Vec::new(), |stored| extended_from(request, &stored.settings, steps)),
    };
    Ok((settings, picker.defaults, feed))
}
