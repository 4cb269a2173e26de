//! How trained weights become `model/` and `adapter/`.

use std::path::Path;
use std::sync::{Arc, Mutex};

use soliton_graph::random::hash;
use soliton_graph::{Format, SourceError, Tensor, TensorSource, WeightRole, WeightSpec};
use soliton_models::{Adapter, Checkpoint, Factors, Rounding};
use soliton_plan::Element;
use soliton_plan::train::{Arena, Learner, Parameter, Role, Tuning, Verified};

use crate::checkpoint::{Saved, State};
use crate::folder::{self, ADAPTER, Exports, Folder, MODEL, Manifest};
use crate::{Error, Result, Setup, arena};

/// What a finished run has still to write.
pub struct Export<'a> {
    setup: &'a Setup,
    folder: &'a Folder,
    before: Exports,
    /// The step whose weights are wanted.
    pub step: u64,
    /// `model/` comes last, so that it is the old one for as long as anything can fail.
    missing: Vec<&'static str>,
}

impl<'a> Export<'a> {
    /// With no word on `best`, an earlier choice stands.
    pub fn new(setup: &'a Setup, folder: &'a Folder, state: &State, before: Exports, best: Option<bool>) -> Self {
        let best = best.unwrap_or(before.choice().is_some_and(|step| step != state.step));
        let step = state.best.filter(|_| best).map_or(state.step, |best| best.step);
        let is_current = before == Exports::holding(step);
        let mut missing = if setup.record.settings.lora > 0 { vec![ADAPTER, MODEL] } else { vec![MODEL] };
        missing.retain(|name| !(is_current && folder.join(name).is_dir()));
        Self { setup, folder, before, step, missing }
    }

    pub fn is_done(&self) -> bool {
        self.missing.is_empty()
    }

    /// `learner` has the last step's weights. No folder is replaced until all have been written.
    pub fn write(self, mut learner: Box<dyn Learner>) -> Result<()> {
        let Self { setup, folder, before, step, ref missing } = self;
        if self.is_done() {
            return Ok(());
        }
        if step != setup.steps() {
            self.best_checkpoint()?.load(&setup.fitted.plan, &mut *learner)?;
        }
        let draft = |name, write: &dyn Fn(&Path) -> soliton_models::Result<()>| {
            missing.contains(&name).then(|| folder.draft(name, |path| Ok(write(path)?))).transpose()
        };
        let (plan, mut model, mut drafts) = (&setup.fitted.plan, setup.base.clone(), Vec::new());
        if let Some(adapter) = adapter(setup, &mut *learner)? {
            drop(learner);
            drafts.extend(draft(ADAPTER, &|path| model.export_adapter(&adapter, path))?);
            model.merge(adapter)?;
        } else {
            let learner = Mutex::new(learner);
            model.weights = Arc::new(Trained { base: setup.base.clone(), plan: plan.clone(), learner });
        }
        drafts.extend(draft(MODEL, &|path| model.export(path))?);

        let note = |exports| folder.write_manifest(&Manifest { run: setup.record.clone(), exports });
        note(Exports { exporting: Some(step), ..before })?;
        drafts.into_iter().try_for_each(|draft| draft.commit())?;
        note(Exports::holding(step))
    }

    fn best_checkpoint(&self) -> Result<Saved> {
        let path = self.folder.join(&folder::checkpoint(self.step));
        let saved = if path.exists() { Saved::open(&path)? } else { None };
        saved.ok_or_else(|| {
            let problem = "held the best weights, but is missing or damaged";
            Error::Refused(format!("{}: {problem}; put a copy back, or give --export last", path.display()))
        })
    }
}

/// `None` if all the weights were trained.
fn adapter(setup: &Setup, learner: &mut dyn Learner) -> Result<Option<Adapter>> {
    let plan = &setup.fitted.plan;
    let &Tuning::Lora { rank, alpha, ref targets, ref tokens } = &plan.target.tuning else { return Ok(None) };
    let mut read = |role| {
        let parameter = plan.parameters.iter().find(|parameter| parameter.role == role).expect("the role is trained");
        arena::read(learner, Arena::Weights, parameter, 0..parameter.rows)
    };
    let mut adapter = Adapter::default();
    for &weight in targets {
        let (a, b) = (read(Role::LoraA(weight))?, read(Role::LoraB(weight))?);
        adapter.factors.push(Factors { weight, rank, alpha, a, b });
    }
    for parameter in &plan.parameters {
        let Role::TokenRows(weight) = parameter.role else { continue };
        let (base, added) = (setup.base.weights.tensor(plan.graph.weight(weight))?, read(parameter.role)?);
        let rows = tokens.iter().zip(added.chunks(base.columns)).map(|(&token, added)| {
            (token, base.decode_row(token.index()).iter().zip(added).map(|(base, added)| base + added).collect())
        });
        adapter.token_rows.insert(weight, rows.collect());
    }
    Ok(Some(adapter))
}

/// Fully tuned weights, fetched from the device as they are asked for.
struct Trained {
    base: Checkpoint,
    plan: Verified,
    learner: Mutex<Box<dyn Learner>>,
}

impl TensorSource for Trained {
    /// The base model's, unless that is quantised.
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        self.base.weights.format(spec).map(|format| if format.is_quantised() { Format::Bf16 } else { format })
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let named = |parameter: &&Parameter| arena::name(&self.plan, parameter) == spec.name;
        let parameter = self.plan.parameters.iter().find(named).expect("every weight is trained");
        // Such a device trained, and measured, the model whose matrices are rounded to nearest.
        let is_matrix = spec.role == WeightRole::Matrix;
        let nearest = is_matrix && self.plan.target.activations == Element::Bf16;
        let (format, &WeightSpec { rows, columns, .. }) = (self.format(spec)?, spec);
        let may_be_widened = is_matrix && format != Format::Bf16 && !self.base.random_weights;
        let base = may_be_widened.then(|| self.base.weights.tensor(spec)).transpose()?;
        let (row_bytes, mut learner) = (format.row_bytes(columns), self.learner.lock().expect("no read panics"));
        let mut data = vec![0; rows * row_bytes];
        for rows in arena::pieces(parameter) {
            let values = arena::read(&mut **learner, Arena::Weights, parameter, rows.clone());
            let mut values = values.map_err(|error| SourceError(error.to_string()))?;
            let bytes = data[rows.start * row_bytes..].chunks_mut(row_bytes);
            for ((row, values), bytes) in rows.zip(values.chunks_mut(columns)).zip(bytes) {
                let key = hash(parameter.offset as u64, row as u64);
                let rounding = if nearest { Rounding::Nearest } else { Rounding::Stochastic(key) };
                match &base {
                    Some(base) => rounding.encode_row(format, &base.decode_row(row), values, bytes),
                    None => rounding.encode(format, values, bytes),
                }
            }
        }
        Ok(Tensor { format, rows, columns, data: data.into() })
    }
}
