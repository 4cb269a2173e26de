//! The parts that a record's fields can play, and the names that they go by.

use std::str::FromStr;

use super::error::excerpt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Messages,
    Prompt,
    /// Follows the prompt in the user's message.
    Input,
    Completion,
    Text,
    System,
    Reasoning,
    Tools,
    History,
    TemplateArguments,
    /// The template's `enable_thinking`.
    Thinking,
    Ids,
    IdLabels,
    AttentionMask,
    /// A zero leaves a token unsupervised.
    LossMask,
    /// Whether the answer is a desirable one, for KTO.
    Label,
    /// False says not to learn the record.
    Keep,
    /// True says so.
    Skip,
    /// The two answers of a preference pair.
    Chosen,
    Rejected,
    /// Something to see or hear, which a model of text cannot be given.
    Media,
    /// Means something that no shape of record has a place for.
    Unplaced,
    /// Left out at the user's wish.
    Ignore,
}

/// What `--columns` calls them.
const ROLES: [(&str, Role); 14] = [
    ("messages", Role::Messages),
    ("prompt", Role::Prompt),
    ("input", Role::Input),
    ("completion", Role::Completion),
    ("text", Role::Text),
    ("system", Role::System),
    ("reasoning", Role::Reasoning),
    ("tools", Role::Tools),
    ("history", Role::History),
    ("chosen", Role::Chosen),
    ("rejected", Role::Rejected),
    ("label", Role::Label),
    ("keep", Role::Keep),
    ("ignore", Role::Ignore),
];

/// Each role's usual names, as [`key`] writes them. Of two fields that have one role, the earlier here is used first.
const NAMES: [(Role, &[&str]); 22] = [
    (Role::Messages, &["messages", "conversations", "conversation"]),
    (Role::Prompt, &["instruction", "prompt", "question", "query", "problem", "instructions", "prompts", "questions"]),
    (Role::Input, &["input", "inputs", "context", "contexts", "passage", "inputtext", "document"]),
    (
        Role::Completion,
        &["completion", "output", "response", "reply", "solution", "answer", "outputs", "responses", "answers"],
    ),
    (Role::Text, &["text"]),
    (Role::System, &["system", "systemprompt", "systemmessage", "systeminstruction"]),
    (
        Role::Reasoning,
        &[
            "reasoningcontent",
            "reasoning",
            "thinking",
            "thought",
            "thoughts",
            "rationale",
            "chainofthought",
            "cot",
            "complexcot",
            "reasoningtrace",
            "reasoningsteps",
            "thoughtprocess",
            "thinkingprocess",
        ],
    ),
    (Role::Tools, &["tools", "functions", "availabletools", "availablefunctions", "tooldefinitions"]),
    (Role::History, &["history", "chathistory", "conversationhistory"]),
    (Role::TemplateArguments, &["chattemplatekwargs"]),
    (Role::Thinking, &["enablethinking"]),
    (Role::Ids, &["inputids"]),
    (Role::IdLabels, &["labels"]),
    (Role::AttentionMask, &["attentionmask"]),
    (Role::LossMask, &["completionmask", "assistantmasks", "assistantmask", "lossmask"]),
    (Role::Label, &["label", "ktotag", "desirable"]),
    (
        Role::Keep,
        &[
            "weight",
            "train",
            "training",
            "trainable",
            "learn",
            "keep",
            "include",
            "correct",
            "iscorrect",
            "accepted",
            "approved",
            "isvalid",
            "isgood",
            "usefortraining",
            "fortraining",
            "shouldtrain",
        ],
    ),
    (Role::Skip, &["skip", "ignore", "exclude", "excluded", "donottrain", "masked", "drop", "discard"]),
    (Role::Chosen, &["chosen", "ischosen", "chosenresponse", "preferredoutput"]),
    (Role::Rejected, &["rejected", "isrejected", "rejectedresponse", "nonpreferredoutput"]),
    (Role::Media, &["image", "images", "imageurl", "audio", "audios", "video", "videos"]),
    (Role::Unplaced, &["choices", "options", "documents", "toolcalls", "functioncall", "traindetail"]),
];

/// Names that are a prompt and its completion only together, since alone they often mean something else.
const PAIRS: [(&[&str], &[&str]); 5] = [
    (&["user", "human"], &["assistant", "gpt", "bot"]),
    (
        &["input", "inputs", "prompt", "instruction", "question", "inputtext", "source", "src"],
        &["target", "targets", "targettext", "outputtext", "tgt"],
    ),
    (&["article", "document", "dialogue"], &["summary", "highlights"]),
    (&["request"], &["response"]),
    (&["q"], &["a"]),
];

/// A name without its case, its spacing and its punctuation.
pub fn key(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The role that a key usually has, and its place among that role's names.
pub fn usual(key: &str) -> Option<(Role, usize)> {
    NAMES.iter().find_map(|&(role, names)| Some((role, names.iter().position(|&name| name == key)?)))
}

/// One `ROLE=NAME` of `--columns`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub(super) role: Role,
    pub(super) name: String,
    key: String,
}

impl FromStr for Column {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let column = text.split_once('=').and_then(|(role, name)| {
            let &(_, role) = ROLES.iter().find(|(known, _)| known.eq_ignore_ascii_case(role.trim()))?;
            Some(Self { role, name: name.trim().into(), key: key(name) }).filter(|column| !column.key.is_empty())
        });
        let roles = ROLES.map(|(name, _)| name).join(", ");
        column.ok_or_else(|| format!("expected ROLE=NAME, with one of the roles {roles}"))
    }
}

/// What a field is.
#[derive(Clone, Copy, Debug)]
pub struct Meaning {
    pub role: Role,
    /// Orders the fields that have one role.
    pub rank: usize,
    /// Which of `--columns` named it.
    pub column: Option<usize>,
}

/// Gives fields their roles: those of `--columns`, and otherwise those of their names.
#[derive(Clone, Copy, Default)]
pub struct Schema<'a>(pub &'a [Column]);

impl Schema<'_> {
    /// What each of one record's fields is, if anything.
    pub fn meanings<'n>(self, names: impl IntoIterator<Item = &'n str>) -> Vec<Option<Meaning>> {
        let keys: Vec<String> = names.into_iter().map(key).collect();
        let named = |key: &String| {
            let index = self.0.iter().position(|column| column.key == *key)?;
            Some(Meaning { role: self.0[index].role, rank: index, column: Some(index) })
        };
        let mut meanings: Vec<_> = keys.iter().map(named).collect();
        let given: Vec<Role> = meanings.iter().flatten().map(|meaning| meaning.role).collect();
        for (meaning, key) in meanings.iter_mut().zip(&keys).filter(|(meaning, _)| meaning.is_none()) {
            let usual = usual(key).filter(|&(role, _)| !given.iter().any(|given| given.displaces(role)));
            *meaning = usual.map(|(role, rank)| Meaning { role, rank: self.0.len() + rank, column: None });
        }
        if !has(&meanings, &[Role::Messages, Role::Ids]) && !given.contains(&Role::Text) {
            pair_up(&keys, &mut meanings);
        }
        // What a completion follows is its prompt, whatever its name.
        for role in [Role::Input, Role::Text] {
            if has(&meanings, &[Role::Completion]) && !has(&meanings, &[Role::Prompt]) {
                let candidates = meanings.iter_mut().flatten().filter(|meaning| meaning.role == role);
                if let Some(first) = candidates.min_by_key(|meaning| meaning.rank) {
                    first.role = Role::Prompt;
                }
            }
        }
        meanings
    }

    /// How many of these fields mean something, or 0 if they are not enough for a record.
    pub fn fit<'n>(self, names: impl IntoIterator<Item = &'n str>) -> usize {
        let meanings = self.meanings(names);
        let whole = has(&meanings, &[Role::Messages, Role::Text, Role::Ids, Role::Chosen])
            || (has(&meanings, &[Role::Prompt]) && has(&meanings, &[Role::Completion]));
        if whole { meanings.iter().flatten().count() } else { 0 }
    }
}

impl Role {
    /// Whether a blank field still counts: some people mark only the records to keep.
    pub fn may_be_blank(self) -> bool {
        matches!(self, Self::Label | Self::Keep)
    }

    /// Whether naming a field for this role says that fields which are usually `other` are not wanted.
    fn displaces(self, other: Self) -> bool {
        use Role::*;
        match self {
            Text => !matches!(other, Label | Keep | Skip),
            Messages => matches!(other, Messages | Prompt | Completion | Text | Ids | Chosen | Rejected),
            Completion => matches!(other, Completion | Messages | Ids | Chosen | Rejected),
            Prompt => matches!(other, Prompt | Messages | Ids),
            Input | Label | Keep => false,
            _ => self == other,
        }
    }
}

pub fn has(meanings: &[Option<Meaning>], roles: &[Role]) -> bool {
    meanings.iter().flatten().any(|meaning| roles.contains(&meaning.role))
}

/// Supplies a missing prompt or completion from [`PAIRS`].
fn pair_up(keys: &[String], meanings: &mut [Option<Meaning>]) {
    let find = |names: &[&str]| names.iter().find_map(|name| keys.iter().position(|key| key == name));
    for (prompt, completion) in PAIRS.iter().filter_map(|(prompts, replies)| find(prompts).zip(find(replies))) {
        for (index, role) in [(prompt, Role::Prompt), (completion, Role::Completion)] {
            if meanings[index].is_none() && !has(meanings, &[role]) {
                meanings[index] = Some(Meaning { role, rank: 0, column: None });
            }
        }
    }
}

/// The problem with fields that are not enough for a record.
pub fn unknown<'a>(found: impl IntoIterator<Item = &'a str>) -> String {
    format!(
        "has the fields [{}], but needs \"messages\", \"text\", \"input_ids\", or a pair such as \"prompt\" and \
         \"completion\"; say which is which with --columns prompt=NAME,completion=NAME",
        excerpt(Vec::from_iter(found).join(", "))
    )
}
