//! Reading the folder that PEFT writes.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use soliton_graph::{TokenId, WeightId};

use super::base::are_copies;
use super::modules::{EXPERTS, HEAD, Module, STACKS, TABLE};
use super::options::Options;
use super::{
    Adapter, CONFIG, EXPERTS_SINCE, FACTORS, Factors, INNER, MERGE_WITH_PEFT, OTHER_BASE, PREFIX, TOKEN_ROWS,
    TokenRows, WEIGHTS,
};
use crate::mapped::Region;
use crate::{Checkpoint, Error, Result, files, weights};

/// An embedding's factors are those of its transpose.
const TABLE_FACTORS: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
/// By default PEFT also saves the whole of a table or a head that has factors.
const WHOLE: [&str; 3] = [".token_adapter.base_layer.weight", ".base_layer.weight", ".weight"];

/// What the file holds for one module.
#[derive(Default)]
struct Saved<'a> {
    /// The module's name in the file.
    name: String,
    factors: [Option<TensorView<'a>>; 2],
    token_rows: Option<TensorView<'a>>,
    whole: Option<TensorView<'a>>,
}

impl Saved<'_> {
    fn has_factors(&self) -> bool {
        self.factors.iter().any(Option::is_some)
    }
}

impl Checkpoint {
    /// The PEFT adapter in `folder`, in the layout of this checkpoint's graph. It unties the head if the adapter does.
    pub fn read_adapter(&mut self, folder: &Path) -> Result<Adapter> {
        find_files(folder)?;
        let (options, path) = (Options::read(&folder.join(CONFIG))?, &folder.join(WEIGHTS));
        let bytes = Region::map(path)?.bytes();
        let file = weights::parse(path, &bytes)?;
        let saved = by_module(path, &file)?;

        let mut adapter = Adapter { factors: Vec::new(), token_rows: self.read_token_rows(path, &options, &saved)? };
        let modules = self.all_modules();
        for (name, saved) in saved.iter().filter(|(_, saved)| saved.has_factors()) {
            if name == TABLE {
                adapter.factors.push(self.table_factors(path, options.of(&saved.name), saved)?);
            } else if let Some(module) = find_module(&modules, name, saved) {
                let name = match module.experts {
                    None => saved.name.clone(),
                    Some(_) if options.version[..] >= EXPERTS_SINCE[..] => {
                        format!("{}.{}", saved.name.trim_end_matches(INNER), module.kind())
                    }
                    Some(_) => {
                        let problem = "adapts experts, and is from a PEFT before 0.19.1, which lays them out otherwise";
                        return Err(Error::unsupported(path, format!("{problem}; {MERGE_WITH_PEFT}")));
                    }
                };
                adapter.factors.extend(factors(path, module, options.of(&name), saved)?);
            } else {
                let problem = format!("adapts {}, which {} does not have", saved.name, self.name);
                return Err(Error::file(path, format!("{problem}; {OTHER_BASE}")));
            }
        }
        if adapter == Adapter::default() {
            return Err(Error::file(path, "adapts none of the text model's matrices; give an adapter that does"));
        }
        self.check_base(folder, options.base.as_deref())?;
        Ok(adapter)
    }

    /// The rows that PEFT would put in the table and the head.
    fn read_token_rows(
        &mut self,
        path: &Path,
        options: &Options,
        saved: &BTreeMap<String, Saved<'_>>,
    ) -> Result<BTreeMap<WeightId, TokenRows>> {
        let [table, head] = self.vocabulary_weights();
        let tied = table == head;
        let [table_tokens, head_tokens] = &options.tokens;
        let shares_tokens = tied && (head_tokens.is_empty() || head_tokens == table_tokens);
        let has_factors = |name| saved.get(name).is_some_and(Saved::has_factors);
        if !shares_tokens || has_factors(TABLE) || has_factors(HEAD) {
            self.untie();
        }
        let sources = [(TABLE, table_tokens), if shares_tokens { (TABLE, table_tokens) } else { (HEAD, head_tokens) }];
        let mut all = BTreeMap::new();
        for (at, weight) in self.vocabulary_weights().into_iter().enumerate() {
            if all.contains_key(&weight) {
                continue;
            }
            // PEFT loads a whole matrix into the tensor that tied modules share.
            let holders = if tied { &[HEAD, TABLE][..] } else { &[TABLE, HEAD][at..=at] };
            let whole = holders.iter().find_map(|&name| Some((name, saved.get(name)?.whole.as_ref()?)));
            let mut rows =
                whole.map_or(Ok(TokenRows::new()), |(name, view)| self.changed_rows(path, name, view, weight))?;

            let (name, tokens) = sources[at];
            let view = saved.get(name).and_then(|saved| saved.token_rows.as_ref());
            if view.is_some() || !tokens.is_empty() {
                let spec = self.graph.weight(weight);
                if let Some(token) = tokens.iter().find(|token| token.index() >= spec.rows) {
                    let problem = format!("trains token {}, but {} has only {}", token.0, self.name, spec.rows);
                    return Err(Error::file(path, format!("{problem}; {OTHER_BASE}, or {MERGE_WITH_PEFT}")));
                }
                let values = numbers(path, &format!("{name}{TOKEN_ROWS}"), view, [tokens.len(), spec.columns])?;
                rows.extend(tokens.iter().copied().zip(values.chunks(spec.columns).map(Vec::from)));
            }
            all.insert(weight, rows);
        }
        all.retain(|_, rows| !rows.is_empty());
        Ok(all)
    }

    /// The rows in which a saved matrix is not the base's. Training leaves it alone, so there are usually none. A few
    /// are new tokens that were given a start.
    fn changed_rows(&self, path: &Path, name: &str, view: &TensorView<'_>, weight: WeightId) -> Result<TokenRows> {
        let base = self.weights.tensor(self.graph.weight(weight))?;
        if view.shape() != [base.rows, base.columns] {
            let needed = [base.rows, base.columns];
            let problem = format!("its {name} has shape {:?}, and that of {} has {needed:?}", view.shape(), self.name);
            let remedy = format!("{OTHER_BASE}, or if its vocabulary was resized, {MERGE_WITH_PEFT}");
            return Err(Error::file(path, format!("{problem}; {remedy}")));
        }
        let format = weights::format_of(path, name, view.dtype())?;
        let (mut rows, mut values) = (TokenRows::new(), vec![0.0; base.columns]);
        for (row, bytes) in view.data().chunks(format.row_bytes(base.columns)).enumerate() {
            if format == base.format && bytes == base.row(row) {
                continue;
            }
            format.decode(bytes, &mut values);
            if !are_copies(&values, &base.decode_row(row), base.format.is_quantised()) {
                rows.insert(TokenId::from_index(row), values.clone());
            }
            if rows.len() > base.rows / 4 {
                let problem = format!("its {name} is not that of {}", self.name);
                return Err(Error::file(path, format!("{problem}; {OTHER_BASE}, or {MERGE_WITH_PEFT}")));
            }
        }
        Ok(rows)
    }

    fn table_factors(&self, path: &Path, (rank, alpha): (usize, f32), saved: &Saved<'_>) -> Result<Factors> {
        let [weight, _] = self.vocabulary_weights();
        let spec = self.graph.weight(weight);
        let transposed = |at: usize, [rows, columns]: [usize; 2]| -> Result<Vec<f32>> {
            let name = format!("{}{}", saved.name, TABLE_FACTORS[at]);
            let values = numbers(path, &name, saved.factors[at].as_ref(), [rows, columns])?;
            Ok((0..values.len()).map(|index| values[index % rows * columns + index / rows]).collect())
        };
        Ok(Factors {
            weight,
            rank,
            alpha,
            a: transposed(1, [spec.columns, rank])?,
            b: transposed(0, [rank, spec.rows])?,
        })
    }
}

/// Experts' factors are saved under their module's name, which does not say which of its parameters they adapt.
fn find_module<'a>(modules: &'a [Module], name: &str, saved: &Saved<'_>) -> Option<&'a Module> {
    let named = |name: &str, end: &str| modules.iter().find(|module| module.name.strip_suffix(end) == Some(name));
    let scope = name.trim_end_matches(INNER);
    if !scope.ends_with(EXPERTS) {
        // transformers 5 has no `layer` in the name of Granite's router.
        return named(name, "").or_else(|| named(name, ".layer"));
    }
    let sizes =
        [1, 0].into_iter().zip(&saved.factors).map(|(axis, factor)| factor.as_ref()?.shape().get(axis).copied());
    let is_first = |first: &&Module| scope != name || sizes.eq([Some(first.columns), Some(first.rows)]);
    named(scope, STACKS[0]).filter(is_first).or_else(|| named(scope, STACKS[1]))
}

pub(super) fn find_files(folder: &Path) -> Result<()> {
    let has = |name: &str| files::present(&folder.join(name));
    let problem = if !folder.is_dir() {
        format!("is not a folder; give the one that holds {CONFIG} and {WEIGHTS}")
    } else if !has(CONFIG) && has(&format!("adapter/{CONFIG}")) {
        format!("has no {CONFIG}; give {}", folder.join("adapter").display())
    } else if !has(CONFIG) && has(files::CONFIG) {
        "is a whole model; give it as MODEL, and leave out --adapter".into()
    } else if !has(CONFIG) {
        format!("has no {CONFIG}; give the folder of a PEFT adapter")
    } else if !has(WEIGHTS) && has("adapter_model.bin") {
        "has its weights in a pickle, which is not supported; save the adapter again as safetensors".into()
    } else {
        return Ok(());
    };
    Err(Error::not_found(folder, problem))
}

/// By the module's name in the text model. Those that text does not need are left out.
fn by_module<'a>(path: &Path, file: &SafeTensors<'a>) -> Result<BTreeMap<String, Saved<'a>>> {
    let (mut modules, mut skipped) = (BTreeMap::<String, Saved<'a>>::new(), None);
    for (name, view) in BTreeMap::from_iter(file.iter()) {
        let unsupported = || {
            let problem = format!("holds {name}, but only LoRA's factors and tokens' rows are supported");
            Error::unsupported(path, format!("{problem}; {MERGE_WITH_PEFT}"))
        };
        let plain = format!("{}.", name.strip_prefix(PREFIX).unwrap_or(name)).replace(".default.", ".");
        let plain = plain.trim_end_matches('.');
        let mut ends = FACTORS.into_iter().chain(TABLE_FACTORS).chain([TOKEN_ROWS]).chain(WHOLE);
        let (module, end) = ends.find_map(|end| Some((plain.strip_suffix(end)?, end))).ok_or_else(unsupported)?;
        let Some(slot) = weights::text_name(&format!("{module}.weight")) else {
            skipped.get_or_insert(module.to_owned());
            continue;
        };
        let key = slot.trim_end_matches(".weight");
        let saved = modules.entry(key.into()).or_insert_with(|| Saved { name: module.into(), ..Saved::default() });
        let factors = if key == TABLE { TABLE_FACTORS } else { FACTORS };
        let place = match factors.iter().position(|&factor| factor == end) {
            Some(at) => &mut saved.factors[at],
            None if key != TABLE && key != HEAD => return Err(unsupported()),
            None if end == TOKEN_ROWS => &mut saved.token_rows,
            None if WHOLE.contains(&end) => &mut saved.whole,
            None => return Err(unsupported()),
        };
        *place = Some(view);
    }
    if let Some(module) = skipped {
        tracing::warn!("{}: factors outside the language model, such as {module}'s, are skipped", path.display());
    }
    Ok(modules)
}

fn numbers(path: &Path, name: &str, view: Option<&TensorView<'_>>, shape: [usize; 2]) -> Result<Vec<f32>> {
    let view = view.ok_or_else(|| Error::file(path, format!("lacks {name}; save the adapter again")))?;
    if view.shape() != shape {
        let found = format!("{name} has shape {:?}, but this model and {CONFIG} need {shape:?}", view.shape());
        return Err(Error::file(path, format!("{found}; {OTHER_BASE}, and its own {CONFIG}")));
    }
    let mut numbers = vec![0.0; shape[0] * shape[1]];
    weights::format_of(path, name, view.dtype())?.decode(view.data(), &mut numbers);
    if !numbers.iter().all(|number| number.is_finite()) {
        return Err(Error::file(path, format!("{name} holds NaN or infinity; use an earlier save of the adapter")));
    }
    Ok(numbers)
}

/// PEFT has a stack's `a`s one below another, and its `b`s side by side with their columns taking turns.
fn factors(path: &Path, module: &Module, (rank, alpha): (usize, f32), saved: &Saved<'_>) -> Result<Vec<Factors>> {
    let factor =
        |at: usize, shape| numbers(path, &format!("{}{}", module.name, FACTORS[at]), saved.factors[at].as_ref(), shape);
    let experts = module.experts.unwrap_or(1);
    let (a, b) = (&factor(0, [experts * rank, module.columns])?, &factor(1, [module.rows, rank * experts])?);
    let a_rows = || (0..rank).flat_map(|index| a.chunks(module.columns).skip(index).step_by(rank));
    let b_row = |row: usize, expert: usize| b[row * rank * experts + expert..].iter().step_by(experts).take(rank);
    let slots = module.slots.iter().map(|slot| Factors {
        weight: slot.weight,
        rank,
        alpha,
        a: a_rows().flat_map(|row| slot.columns.iter().map(|&column| row[column])).collect(),
        b: (0..experts).flat_map(|expert| slot.rows.iter().flat_map(move |&row| b_row(row, expert))).copied().collect(),
    });
    Ok(slots.collect())
}
