//! Opening a `MODEL`: a folder, a GGUF file, a hub id or a bare config.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use soliton_graph::{Format, Graph, MixedWeights, Penalties, Sampling, TensorSource, TokenId, WeightRole, WeightSpec};

use crate::family::config::gpt_oss::has_mxfp4_experts;
use crate::family::config::mistral::BETA;
use crate::family::config::quantised_format;
use crate::family::{self, Config};
use crate::files::{self, CONFIG, GENERATION_CONFIG, TOKENIZER};
use crate::layout::{self, Style};
use crate::modelfile::Modelfile;
use crate::mtp::{self, Mtp};
use crate::settings::Settings;
use crate::text::TokenizerConfig;
use crate::weights::{self, Headers, Weights};
use crate::{ChatTemplate, Error, Result, Tokenizer, Vision, generation, gguf, locate};

/// How far the download of one file has come, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub file: &'a str,
    pub done: u64,
    /// 0 if the hub does not say.
    pub total: u64,
}

/// Everything about a model that does not depend on the device, or on the kind of file it came from.
#[derive(Clone)]
pub struct Checkpoint {
    /// What was asked for: a hub id or a path.
    pub name: String,
    pub family: &'static str,
    /// The `model_type` of a config that wraps the family's.
    pub(crate) wrapper: Option<String>,
    pub graph: Graph,
    /// Known to fill every slot of the graph.
    pub weights: Arc<dyn TensorSource>,
    /// Whether this is a bare config, whose weights are made from a seed.
    pub random_weights: bool,
    pub max_context: usize,
    /// Where the model starts to scale its queries by position, which the graph does not.
    pub(crate) context_limit: Option<usize>,
    /// Sorted, and all within the vocabulary.
    pub end_tokens: Vec<TokenId>,
    /// The checkpoint's defaults, with seed 0.
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub vision: Vision,
    // A model runs on token ids without these two, so their absence is an error only when they are asked for.
    tokenizer: Result<Tokenizer>,
    template: Result<ChatTemplate>,
    pub(crate) tokenizer_config: TokenizerConfig,
    pub(crate) settings: Result<Settings>,
    /// See [`Self::include_mtp`].
    pub(crate) mtp: Option<Mtp>,
    /// See [`Self::follow`].
    pub modelfile: Modelfile,
}

impl Checkpoint {
    /// A path that exists wins over a hub id. A model that is in the hub's cache needs no network.
    pub fn open(model: impl AsRef<Path>, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Self> {
        let model = model.as_ref();
        if model.exists() {
            Self::from_path(model)
        } else {
            Ok(Self { name: model.display().to_string(), ..Self::from_path(&locate::fetch(model, progress)?)? })
        }
    }

    /// Its `config.json`, or the one that says what its GGUF file does.
    pub(crate) fn settings(&self) -> Result<&Settings> {
        self.settings.as_ref().map_err(Error::clone)
    }

    /// A context may be longer than [`Self::max_context`], unless the graph would lack a part of the equations there.
    pub fn check_context(&self, context: usize) -> Result<()> {
        let Some(limit) = self.context_limit.filter(|&limit| context > limit) else { return Ok(()) };
        let problem = format!("scales its queries after {limit} tokens (\"{BETA}\"), which is not supported");
        Err(Error::unsupported(self.name.as_ref(), format!("{problem}; give a --context of at most {limit}")))
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(Error::clone)
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Error::clone)
    }

    /// Uses the Jinja template in `path`, or the `chat_template` of a `.json` file, instead of the checkpoint's.
    pub fn load_chat_template(&mut self, path: &Path) -> Result<()> {
        self.template = Ok(ChatTemplate::read(path, &self.tokenizer_config)?);
        Ok(())
    }

    /// Takes the tokenizer, the template and the end tokens of `from`, as a bare config must in order to learn text.
    pub fn adopt_tokenizer(&mut self, from: &Self) -> Result<()> {
        let (tokenizer, vocab) = (from.tokenizer()?, self.graph.vocab());
        let needed = tokenizer.size().min(from.graph.vocab());
        if needed > vocab {
            let problem = format!("\"vocab_size\" is {vocab}, but the tokenizer of {} has {needed} tokens", from.name);
            return Err(Error::file(self.name.as_ref(), format!("{problem}; raise it, or give another --tokenizer")));
        }
        let settings = self.settings.as_mut().map_err(|error| error.clone())?;
        for name in ["bos_token", "eos_token"] {
            let id = from.tokenizer_config.token(name).and_then(|token| tokenizer.token_id(token));
            settings.set(&format!("{name}_id"), id.map(|id| id.0).into());
        }
        (self.tokenizer, self.template) = (Ok(tokenizer.clone()), from.template.clone());
        (self.tokenizer_config, self.end_tokens) =
            (from.tokenizer_config.clone(), tidy(from.end_tokens.clone(), vocab));
        Ok(())
    }

    pub fn add_end_tokens(&mut self, tokens: &[TokenId]) {
        self.end_tokens = tidy([&self.end_tokens, tokens].concat(), self.graph.vocab());
    }

    pub(crate) fn from_path(path: &Path) -> Result<Self> {
        if gguf::parts::is_gguf(path) {
            return Self::from_gguf(path);
        } else if !path.is_dir() {
            return Self::from_file(path);
        }
        // GGUF files are often published with the original's config, or written beside its weights.
        let has_safetensors = files::present(&path.join(CONFIG)) && weights::present(path);
        match if has_safetensors { None } else { gguf::parts::find(path)? } {
            Some(file) => Ok(Self { name: path.display().to_string(), ..Self::from_gguf(&file)? }),
            None => Self::from_folder(path, None),
        }
    }

    fn from_gguf(path: &Path) -> Result<Self> {
        Self::from_gguf_model(path, gguf::Model::open(path)?)
    }

    pub(crate) fn from_gguf_model(path: &Path, model: gguf::Model) -> Result<Self> {
        let gguf::Model { config, settings, weights, sampling, penalties, vocabulary, template, mtp } = model;
        let (tokenizer, tokenizer_config, end_tokens) = match vocabulary {
            Some(found) => {
                let end_tokens = [found.end_tokens, family_end_tokens(&config, &found.tokenizer)].concat();
                (Ok(found.tokenizer), found.config, end_tokens)
            }
            None => {
                let absent = Error::not_found(path, "holds no tokenizer; to work with text, convert it with one");
                (Err(absent), TokenizerConfig::default(), Vec::new())
            }
        };
        Ok(Self {
            name: path.display().to_string(),
            family: config.family.name,
            wrapper: None,
            graph: config.graph(),
            weights: layout::unpacked(&config, Style::Gguf, Arc::new(weights)),
            random_weights: false,
            vision: Vision::new(path, &config),
            max_context: config.max_context(),
            context_limit: config.query_scaling.map(|scaling| scaling.start),
            end_tokens: tidy(end_tokens, config.vocab),
            sampling,
            penalties,
            tokenizer,
            template,
            tokenizer_config,
            settings,
            mtp: Mtp::new(&config, move |config| Ok(layout::unpacked(config, Style::Gguf, mtp.open(config)?))),
            modelfile: Modelfile::default(),
        })
    }

    /// Any `headers` stand in for the folder's weight files.
    pub(crate) fn from_folder(folder: &Path, headers: Option<Arc<Headers>>) -> Result<Self> {
        if !files::present(&folder.join(CONFIG)) {
            return Err(Error::not_found(
                folder,
                format!("has no {CONFIG} and no GGUF file; give the folder that holds the model"),
            ));
        }
        let whole = Settings::read(&folder.join(CONFIG))?;
        let model_type = whole.text("model_type")?;
        let mut settings = family::text_model(whole)?;
        let generation = Settings::read_or_empty(&folder.join(GENERATION_CONFIG))?;
        let mut config = Config::from_settings(&settings)?;
        let mut weights = Weights::open(folder, headers.as_deref(), &config)?;
        config.tied = config.tied && weights.tie();
        settings.set("tie_word_embeddings", config.tied.into());
        let graph = config.graph();
        weights.check(&layout::tensors(&config))?;

        let tokenizer_config = TokenizerConfig::read(folder)?;
        let mut end_tokens = [generation::end_tokens(&settings)?, generation::end_tokens(&generation)?].concat();
        let tokenizer = if files::present(&folder.join(TOKENIZER)) {
            let tokenizer = Tokenizer::read(&folder.join(TOKENIZER), &tokenizer_config, config.vocab)?;
            end_tokens.extend(tokenizer_config.token("eos_token").and_then(|token| tokenizer.token_id(token)));
            end_tokens.extend(family_end_tokens(&config, &tokenizer));
            Ok(tokenizer)
        } else {
            let remedy = "copy it from the base model, or save the tokenizer again with transformers";
            Err(Error::not_found(folder, format!("has no {TOKENIZER}; {remedy}")))
        };

        let path = folder.to_owned();
        let open_mtp = move |config: &Config| {
            Ok(layout::unpacked(
                config,
                Style::Transformers,
                Arc::new(Weights::open_mtp(&path, headers.as_deref(), config)?),
            ))
        };
        Ok(Self {
            name: folder.display().to_string(),
            family: config.family.name,
            wrapper: model_type.filter(|name| name != config.family.name),
            graph,
            weights: layout::unpacked(&config, Style::Transformers, Arc::new(weights)),
            random_weights: false,
            vision: Vision::new(folder, &config),
            max_context: config.max_context(),
            context_limit: config.query_scaling.map(|scaling| scaling.start),
            end_tokens: tidy(end_tokens, config.vocab),
            sampling: generation::sampling(&generation, config.family.name)?,
            penalties: generation::penalties(&generation)?,
            tokenizer,
            template: ChatTemplate::find(folder, &tokenizer_config),
            tokenizer_config,
            settings: Ok(settings),
            mtp: Mtp::new(&config, open_mtp),
            modelfile: Modelfile::default(),
        })
    }

    fn from_file(path: &Path) -> Result<Self> {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("safetensors") => {
                return Err(Error::file(
                    path,
                    format!("is only a part of a model; give the folder with it and {CONFIG}"),
                ));
            }
            // The reader says best why this is not one.
            Some("gguf" | "GGUF") => return Self::from_gguf(path),
            _ => {}
        }
        let settings = family::text_model(Settings::read(path)?)?;
        let config = Config::from_settings(&settings)?;
        let key = if settings.value("dtype").is_some() { "dtype" } else { "torch_dtype" };
        let format = match settings.text(key)?.as_deref() {
            None | Some("bfloat16") => Format::Bf16,
            Some("float16") => Format::F16,
            Some("float32") => Format::F32,
            Some(_) => return Err(settings.unsupported(key, "the supported types are bfloat16, float16 and float32")),
        };
        let quantised = if has_mxfp4_experts(&settings) { Some(Format::Mxfp4) } else { quantised_format(&settings)? };
        let graph = config.graph();
        let weights = random_weights(&graph, format, quantised);
        let no_text = Error::not_found(
            path,
            "is a bare config, with random weights and no tokenizer; to work with text, give a model's folder or hub id, \
             or to train it, give --tokenizer MODEL",
        );
        Ok(Self {
            name: path.display().to_string(),
            family: config.family.name,
            wrapper: None,
            graph,
            weights: Arc::new(weights),
            random_weights: true,
            vision: Vision::new(path, &config),
            max_context: config.max_context(),
            context_limit: config.query_scaling.map(|scaling| scaling.start),
            end_tokens: Vec::new(),
            sampling: Sampling::GREEDY,
            penalties: Penalties::NONE,
            tokenizer: Err(no_text.clone()),
            template: Err(no_text),
            tokenizer_config: TokenizerConfig::default(),
            mtp: Mtp::new(&config, move |config| Ok(Arc::new(random_weights(&config.graph(), format, None))))
                .filter(|_| settings.value(mtp::LAYERS).is_some_and(|layers| layers != 0)),
            settings: Ok(settings),
            modelfile: Modelfile::default(),
        })
    }
}

/// As in published checkpoints, MXFP4 is for experts, and the other `quantised` formats are for all projections.
fn random_weights(graph: &Graph, float: Format, quantised: Option<Format>) -> MixedWeights {
    let matrices = graph.weights().iter().filter(|spec| spec.role == WeightRole::Matrix);
    let format = |spec: &WeightSpec| match quantised {
        Some(Format::Mxfp4) if spec.name.contains(layout::EXPERTS) => Format::Mxfp4,
        Some(Format::Mxfp4) | None => float,
        Some(format) if spec.name.contains("_proj") && format.fits(spec.columns) => format,
        Some(_) => float,
    };
    MixedWeights { seed: 0, formats: matrices.map(|spec| (spec.name.clone(), format(spec))).collect() }
}

fn family_end_tokens(config: &Config, tokenizer: &Tokenizer) -> Vec<TokenId> {
    config.family.end_tokens.iter().filter_map(|text| tokenizer.token_id(text)).collect()
}

fn tidy(mut tokens: Vec<TokenId>, vocab: usize) -> Vec<TokenId> {
    tokens.retain(|token| token.index() < vocab);
    tokens.sort();
    tokens.dedup();
    tokens
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("name", &self.name).field("family", &self.family).finish_non_exhaustive()
    }
}
