//! Holds a reply to one of a few grammars.

use std::thread;

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use soliton_engine::Guide;
use soliton_graph::TokenId;

use super::vocabulary::Vocabulary;

/// llguidance recurses over a schema's properties and references. Only the pages that it touches cost memory.
const COMPILER_STACK: usize = 256 << 20;

/// The alternatives are matched side by side. In one grammar, llguidance's greedy lexer would let the longer
/// terminal of one shut out the other.
pub struct Grammars {
    alive: Vec<Matcher>,
    ends: Vec<TokenId>,
}

impl Grammars {
    /// Each source is in llguidance's Lark.
    pub fn compile(vocabulary: &Vocabulary, sources: Vec<String>) -> Result<Self, String> {
        let factory = vocabulary.factory()?;
        let compile = |source| {
            let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(source)));
            matcher.compute_mask().map(|_| matcher).map_err(reason)
        };
        let alive = thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK);
            let compiler = compiler.spawn_scoped(scope, || sources.into_iter().map(compile).collect::<Result<_, _>>());
            compiler.map_err(reason)?.join().map_err(|_| "the grammar compiler failed")?
        })?;
        Ok(Self { alive, ends: vocabulary.ends.clone() })
    }

    /// A copy that shares no state, so that neither waits for the other or spends its fuel.
    pub fn fork(&self) -> Self {
        Self { alive: self.alive.iter().map(Matcher::deep_clone).collect(), ends: self.ends.clone() }
    }
}

impl Guide for Grammars {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mut union = Vec::new();
        for matcher in &mut self.alive {
            let mask = matcher.compute_mask_or_eos().map_err(failure)?;
            union.resize(mask.as_slice().len(), 0);
            union.iter_mut().zip(mask.as_slice()).for_each(|(word, more)| *word |= more);
        }
        Ok(Some(union))
    }

    fn push(&mut self, token: TokenId) -> Result<(), String> {
        if self.ends.contains(&token) {
            return Ok(());
        }
        let mut error = String::new();
        self.alive.retain_mut(|matcher| matcher.consume_token(token.0).map_err(|e| error = failure(e)).is_ok());
        if self.alive.is_empty() { Err(error) } else { Ok(()) }
    }

    fn fork(&self) -> Option<Box<dyn Guide>> {
        Some(Box::new(Self::fork(self)))
    }
}

fn failure(error: impl ToString) -> String {
    format!("{}; simplify the schema or the grammar", reason(error))
}

/// llguidance puts a place in the grammar before its reason, and quotes the grammar after it.
fn reason(error: impl ToString) -> String {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|line| line.split_once(": ")).map_or(line, |(_, reason)| reason);
    match line.trim_start_matches("failed to compile JSON schema: ") {
        "NoExtensionBias" => "no text fits it".into(),
        line if line.starts_with("oneOf") => "the options of a \"oneOf\" may overlap, so make it an \"anyOf\"".into(),
        line => format!("{line:.200}"),
    }
}
