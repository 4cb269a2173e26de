//! From a request to a run that is ready to start: its data, settings and plan.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use soliton_graph::TokenId;
use soliton_models::{Adapter, Checkpoint};
use soliton_plan::train::Trainer;

use crate::data::{self, Dataset, Feed, Layout, Objective, Preview, Profile};
use crate::fit::{Fitted, Fitter, size};
use crate::folder::{DATA, Folder};
use crate::settings::{Inputs, Record};
use crate::{Error, Request, Result, defaults, fingerprint, weights};

/// In Unix seconds.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

pub struct Setup {
    pub(crate) record: Record,
    /// What the device loads, and what an adapter is merged into, which `--quant` leaves alone.
    pub(crate) model: Checkpoint,
    pub(crate) base: Checkpoint,
    /// The one to start from.
    pub(crate) adapter: Option<Adapter>,
    pub(crate) data: Dataset,
    pub(crate) feed: Feed,
    pub(crate) held_out: Option<Feed>,
    pub(crate) fitted: Fitted,
}

/// What a setup is made from.
pub struct Parts<'a> {
    pub request: &'a Request,
    pub model: Checkpoint,
    pub trainer: &'a dyn Trainer,
    /// The process's bytes so far.
    pub resident: u64,
    /// A dry run has none.
    pub folder: Option<&'a Folder>,
    /// The run to resume.
    pub stored: Option<&'a Record>,
}

impl Setup {
    pub(crate) fn new(Parts { request, mut model, trainer, resident, folder, stored }: Parts<'_>) -> Result<Self> {
        let started = stored.map_or_else(now, |stored| stored.started);
        let cache = folder.map(|folder| folder.join(DATA));
        let (data, eval_data) = data::open(request, &model, cache, started, stored.map(|stored| &stored.inputs))?;
        // Reading an adapter may untie the model's head.
        let base_fingerprint = fingerprint::model(&model)?;
        let adapter = request.adapter.as_deref().map(|folder| read_adapter(&mut model, folder)).transpose()?;
        let inputs = Inputs {
            model: base_fingerprint,
            adapter: adapter.as_ref().map(|adapter| fingerprint::adapter(&model, adapter)),
            data: data.fingerprint(),
            eval_data: eval_data.as_ref().map(Dataset::fingerprint),
            reader: stored.map_or(data::READER, |stored| stored.inputs.reader),
        };
        let (data, held_out) = match request.choices.eval_split {
            Some(fraction) => data.split(fraction).map(|(data, held_out)| (data, Some(held_out)))?,
            None => (data, eval_data),
        };
        let (settings, defaults, feed) = defaults::resolve(request, &model, &data, adapter.as_ref(), stored)?;
        stored.map_or(Ok(()), |stored| stored.check_resume(&settings, &inputs, request))?;
        let held_out =
            held_out.map(|data| Feed::new(&data, Layout { shuffle: false, ..settings.layout() })).transpose()?;
        if settings.beta.is_some() && model.training_graph()?.router_loss != 0.0 {
            tracing::warn!("the config asks for the router's auxiliary loss, which preference tuning leaves out");
        }
        if settings.seq > model.max_context {
            tracing::warn!("--seq {} is more than the model's context of {}", settings.seq, model.max_context);
        }
        defaults::warn_of_imbalance(&data.profile(), &settings);

        model.add_end_tokens(data.end_tokens());
        let mut tokens = adapter.as_ref().map(weights::tokens_of).unwrap_or_default();
        match stored {
            Some(stored) => tokens.extend(stored.trained_tokens.iter().copied().map(TokenId)),
            None if settings.lora > 0 && !model.random_weights => {
                tokens.extend(weights::untrained_tokens(&model, &feed)?)
            }
            None => {}
        }
        let trained_tokens = tokens.iter().map(|token| token.0).collect();
        let mut base = model.clone();
        request.choices.quant.map_or(Ok(()), |recipe| model.quantise(recipe))?;
        if model.random_weights && settings.lora > 0 {
            tracing::warn!(
                "{} is a bare config, so LoRA adapts random weights, which is only good for timing",
                model.name
            );
            // These are drawn in their formats, and are no rounding of the others.
            base = model.clone();
        }
        let room = request.limits.memory_budget.map(|budget| budget.saturating_sub(resident));
        let tuning = weights::tuning(&model, &settings, adapter.as_ref(), tokens.into_iter().collect())?;
        let fitter = Fitter::new(&model, &settings, tuning, request, room, trainer)?;
        let fitted = fitter.fit(stored.map(|stored| stored.shape))?;

        let (device, shape) = (trainer.name(), fitted.shape);
        let mut defaults = stored.map_or(defaults, |stored| stored.defaults.clone());
        defaults.retain(|name| name != "steps" || settings.extended_from.is_empty());
        let record = Record { settings, defaults, inputs, trained_tokens, started, device, shape };
        if let Some((device, rows, loss_rows)) =
            stored.map(Record::arithmetic).filter(|then| *then != record.arithmetic())
        {
            tracing::warn!(
                "this run was on {device} with --micro-rows {rows} --loss-rows {loss_rows}; it goes on, but its last \
                 bits may differ from those of an undisturbed run"
            );
        }
        Ok(Self { record, model, base, adapter, data, feed, held_out, fitted })
    }

    pub fn steps(&self) -> u64 {
        self.record.settings.steps
    }

    pub(crate) fn objective(&self) -> Objective {
        self.data.objective()
    }

    /// Under an adapter the CPU reads the frozen weights from their files at every step.
    pub(crate) fn check_frozen_weights(&self, request: &Request) -> Result<()> {
        if self.record.settings.lora > 0 && !request.memory.gpu {
            self.model.weights.check_files()?;
        }
        Ok(())
    }

    /// The numbers that are trained, and the model's own.
    fn parameters(&self) -> (usize, usize) {
        let trained = self.fitted.plan.parameters.iter().map(|parameter| parameter.rows * parameter.columns).sum();
        (trained, self.model.graph.weights().iter().map(|spec| spec.rows * spec.columns).sum())
    }

    /// Empty if no token's rows are trained.
    fn describe_tokens(&self) -> String {
        const SHOWN: usize = 8;
        let (tokens, tokenizer) = (self.fitted.plan.trained_tokens(), self.model.tokenizer());
        let spell = |&token: &TokenId| match tokenizer {
            Ok(tokenizer) => String::from_utf8_lossy(&tokenizer.spelt_out(token)).into_owned(),
            Err(_) => token.0.to_string(),
        };
        let mut names: Vec<_> = tokens.iter().take(SHOWN).map(spell).collect();
        names.extend((tokens.len() > SHOWN).then(|| format!("and {} more", tokens.len() - SHOWN)));
        if names.is_empty() {
            return String::new();
        }
        format!("the base never learnt {}, so the adapter has a row for each", names.join(", "))
    }

    /// Empty unless the data is preferences.
    fn describe_objective(&self, &Profile { objective, better, worse, .. }: &Profile) -> String {
        let reference =
            if self.adapter.is_some() { "the model with --adapter as it is now" } else { "the model as it is now" };
        match objective {
            Objective::Sft => String::new(),
            Objective::Dpo => format!("DPO on {better} pairs, against {reference}"),
            Objective::Kto => format!("KTO on {better} desirable and {worse} undesirable answers, against {reference}"),
        }
    }

    /// Headings, and what the user should know under each.
    pub fn overview(&self) -> Vec<(&'static str, String)> {
        let (Record { settings, shape, device, .. }, (trained, all)) = (&self.record, self.parameters());
        let millions = |count: usize| {
            if count < 1_000_000 { count.to_string() } else { format!("{:.1} million", count as f64 / 1e6) }
        };
        let how = match settings.lora {
            0 if self.model.random_weights => "all trained from scratch".into(),
            0 => "all trained".into(),
            _ if self.adapter.is_some() => {
                format!("frozen, with {} in the LoRA adapter that was given", millions(trained))
            }
            _ => format!("frozen, with {} in a LoRA adapter", millions(trained)),
        };
        let each = (settings.layout().batch as u64).min(self.feed.sequences());
        let epochs = settings.steps as f64 * each as f64 / self.feed.sequences() as f64;
        let none = "none; --eval-split or --eval-data would give a held-out loss";
        let memory = format!(
            "{} of {} on {device}, with --micro-rows {} --loss-rows {} --recompute {}",
            size(self.fitted.footprint),
            size(self.fitted.available),
            shape.micro_rows,
            shape.loss_rows,
            if shape.recompute { "on" } else { "off" }
        );
        let profile = self.data.profile();
        let lines = [
            ("model", format!("{}: {} weights, {how}", self.model.name, millions(all))),
            ("tokens", self.describe_tokens()),
            ("data", profile.to_string()),
            ("method", self.describe_objective(&profile)),
            ("unused", profile.unused.join(", ")),
            ("left out", profile.left_out.join("; ")),
            ("layout", self.feed.summary().to_string()),
            ("held out", self.held_out.as_ref().map_or(none.into(), |feed| feed.summary().to_string())),
            (
                "steps",
                format!("{} of {each} × {} tokens at most, for {epochs:.2} epochs", settings.steps, settings.seq),
            ),
            ("given", self.record.flags(false)),
            ("defaults", self.record.flags(true)),
            ("memory", memory),
        ];
        lines.into_iter().filter(|(_, text)| !text.is_empty()).collect()
    }

    /// The overview for programs.
    pub fn facts(&self) -> Value {
        json!({
            "settings": self.record.settings,
            "defaults": self.record.defaults,
            "data": self.data.profile(),
            "epoch": self.feed.summary(),
            "held_out": self.held_out.as_ref().map(Feed::summary),
            "trained_weights": self.parameters().0,
            "trained_tokens": self.record.trained_tokens,
            "shape": self.record.shape,
            "footprint": self.fitted.footprint,
        })
    }

    pub fn preview(&self, count: usize) -> Result<Vec<Preview>> {
        let whole_pairs = if self.objective() == Objective::Dpo { count.next_multiple_of(2) } else { count };
        Ok(self.feed.preview(whole_pairs)?)
    }
}

fn read_adapter(model: &mut Checkpoint, folder: &Path) -> Result<Adapter> {
    model.read_uniform_adapter(folder)?.ok_or_else(|| {
        Error::Refused(format!(
            "{}: adapts the embedding or the output layer, which cannot be trained further; merge it with `soliton \
             convert --adapter`, and train the result",
            folder.display()
        ))
    })
}
