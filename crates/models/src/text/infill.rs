//! Fill-in-the-middle (FIM): the prompt from which a code model writes what lies between a prefix and a suffix.

use soliton_graph::TokenId;

use super::escaping::Escaper;
use super::{Placement, Tokenizer};
use crate::Result;

/// The tokens of the prefix, the suffix and the middle. With no middle, the suffix comes first and the model goes on
/// from the prefix.
const STYLES: [(&str, &str, Option<&str>); 5] = [
    // Qwen and Granite 4.
    ("<|fim_prefix|>", "<|fim_suffix|>", Some("<|fim_middle|>")),
    // StarCoder's, which Granite 3 has.
    ("<fim_prefix>", "<fim_suffix>", Some("<fim_middle>")),
    // DeepSeek Coder.
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", Some("<｜fim▁end｜>")),
    // Code Llama.
    ("▁<PRE>", "▁<SUF>", Some("▁<MID>")),
    // Codestral.
    ("[PREFIX]", "[SUFFIX]", None),
];
const REPOSITORY: [&str; 2] = ["<|repo_name|>", "<repo_name>"];
const FILE: [&str; 2] = ["<|file_sep|>", "<file_sep>"];
/// A tuned checkpoint often lists only its chat's end token.
const ENDS: [&str; 4] = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>"];

// The words that llama.cpp puts around other files, so that its clients get the prompts that they were tuned with.
const REPOSITORY_NAME: &str = "myproject\n";
const OWN_FILE_NAME: &str = "filename\n";
const SNIPPET: &str = "\n\n--- snippet ---\n\n";

/// The text around what is to be written.
#[derive(Clone, Copy, Debug)]
pub struct Gap<'a> {
    pub prefix: &'a str,
    pub suffix: &'a str,
    /// Other files for the model to read first, each a name and a text.
    pub files: &'a [(String, String)],
}

#[derive(Debug)]
pub struct Infill {
    tokenizer: Tokenizer,
    escaper: Escaper,
    prefix: TokenId,
    suffix: TokenId,
    middle: Option<TokenId>,
    repository: Option<TokenId>,
    file: Option<TokenId>,
    ends: Vec<TokenId>,
}

impl Infill {
    /// `None` if the model, with its `vocab` tokens, has none for this.
    pub fn new(tokenizer: &Tokenizer, vocab: usize) -> Option<Self> {
        let id = |spelling: &str| tokenizer.token_id(spelling).filter(|token| token.index() < vocab);
        let has_all = |&(prefix, suffix, middle): &(&str, &str, Option<&str>)| {
            [prefix, suffix].into_iter().chain(middle).all(|spelling| id(spelling).is_some())
        };
        let (prefix, suffix, middle) = STYLES.into_iter().find(has_all)?;
        let mut markers = [&[prefix, suffix][..], middle.as_slice(), &REPOSITORY, &FILE, &ENDS].concat();
        markers.retain(|spelling| id(spelling).is_some());
        // Qwen's tokenizer does not call its markers special.
        let special = tokenizer.special_tokens().map(|(_, spelling)| spelling);
        Some(Self {
            tokenizer: tokenizer.clone(),
            escaper: Escaper::new(special.chain(markers.iter().copied())),
            prefix: id(prefix)?,
            suffix: id(suffix)?,
            middle: middle.and_then(id),
            repository: REPOSITORY.into_iter().find_map(id),
            file: FILE.into_iter().find_map(id),
            ends: markers.into_iter().filter_map(id).collect(),
        })
    }

    /// These end a middle, as the model's own end tokens do.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.ends
    }

    /// A special token or a marker that the gap's texts spell out stays text.
    pub fn prompt(&self, gap: Gap<'_>, with_bos: bool) -> Result<Vec<TokenId>> {
        let mut tokens = Vec::from_iter(self.tokenizer.bos().filter(|_| with_bos));
        let mut push = |marker: Option<TokenId>, text: &str, placement| {
            tokens.extend(marker);
            self.tokenizer.encode_marked(&self.escaper.text(text), placement).map(|text| tokens.extend(text))
        };
        if !gap.files.is_empty() {
            if self.repository.is_some() {
                push(self.repository, REPOSITORY_NAME, Placement::Continuation)?;
            }
            for (name, text) in gap.files {
                let heading = if self.file.is_some() { format!("{name}\n") } else { SNIPPET.into() };
                push(self.file, &(heading + text), Placement::Continuation)?;
            }
            if self.file.is_some() {
                push(self.file, OWN_FILE_NAME, Placement::Continuation)?;
            }
        }
        // SentencePiece's leading space goes before the prefix, which starts a file, and not before the suffix.
        let mut parts =
            [(self.prefix, gap.prefix, Placement::Verbatim), (self.suffix, gap.suffix, Placement::Continuation)];
        if self.middle.is_none() {
            parts.reverse();
        }
        for (marker, text, placement) in parts {
            push(Some(marker), text, placement)?;
        }
        tokens.extend(self.middle);
        Ok(tokens)
    }
}
