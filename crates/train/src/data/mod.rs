//! Training data: files are checked and tokenised once, as a [`Dataset`], and a [`Feed`] says what each step learns.

mod chat;
mod delimited;
mod encode;
mod error;
mod example;
mod feed;
mod fields;
mod files;
mod flat;
mod format1;
mod frame;
mod json;
mod kind;
mod notes;
mod order;
mod parquet;
mod preference;
mod prompt;
mod quoting;
mod record;
mod render;
mod report;
mod request;
mod roles;
mod source;
mod spool;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod tidy;
mod tokenise;
mod tokens;
mod xlsx;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use soliton_graph::TokenId;
use soliton_models::{Checkpoint, Tokenizer};

pub use self::error::{Error, Result};
pub use self::feed::{Feed, Layout};
use self::kind::Kind;
use self::notes::Notes;
pub use self::preference::Objective;
pub use self::report::{Preview, Profile, Span, Summary};
pub(crate) use self::request::{READER, open, open_alone};
pub use self::roles::Column;
use self::roles::Schema;
use self::spool::{DIVISIBLE, Description, STARTS_RECORD, STARTS_SAMPLE, SUPERVISED, WORSE};
use self::tokens::Tokens;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A reasoning model's thinking. `None` leaves it to the template and the data.
    pub thinking: Option<bool>,
    /// A folder that keeps the tokens for the next start.
    pub cache: Option<PathBuf>,
    /// Unix seconds, for templates that print the date.
    pub now: i64,
    pub columns: Vec<Column>,
    /// The system message of conversations that have none.
    pub system: Option<String>,
    /// No sequence has more rows than this, if it is known.
    pub horizon: Option<usize>,
    /// Whether this is held-out data, which takes the other splits of a folder.
    pub held_out: bool,
    /// Whether held-out data comes with no training data, so that the flags must have an effect on it.
    pub is_alone: bool,
    /// `None` leaves it to the records.
    pub objective: Option<Objective>,
    /// What a folder may hold that is not part of this data.
    pub excluded: Vec<PathBuf>,
    /// The fingerprint that the run to resume has.
    pub stored: Option<String>,
    /// Reads the data as the first release did.
    pub format_1: bool,
}

impl Options {
    fn schema(&self) -> Schema<'_> {
        Schema(&self.columns)
    }

    /// All that decides which tokens files of these kinds give. A run's start is part of it, so only that run, with
    /// whichever version, uses its spool.
    fn recipe(&self, kinds: &[Kind], checkpoint: &Checkpoint) -> Result<String> {
        let Self { thinking, now, columns, system, horizon, objective, .. } = self;
        let vocab = checkpoint.graph.vocab();
        let settings = if self.format_1 {
            format!("{:?}", (format1::VERSION, kinds[0], vocab, thinking, now))
        } else {
            format!("{:?}", (kinds, vocab, thinking, now, columns, system, horizon, objective))
        };
        Ok(settings + &checkpoint.text_identity()?)
    }
}

/// The tokens of some files, or a part of them. Cloning shares them.
#[derive(Clone)]
pub struct Dataset {
    /// The first that was given, for errors.
    path: PathBuf,
    content: Arc<Content>,
    part: Part,
    tokenizer: Option<Tokenizer>,
    end_tokens: Vec<TokenId>,
    vocab: usize,
}

struct Content {
    tokens: Tokens,
    fingerprint: u128,
    description: Description,
}

impl Content {
    fn fingerprint(&self) -> String {
        format!("{:032x}", self.fingerprint)
    }
}

#[derive(Clone)]
enum Part {
    /// One text, in which every token but the first is supervised.
    Continuous(Range<u64>),
    /// In the file's order. A record with nothing to learn has one sample of no rows.
    Samples(Arc<[Sample]>),
}

/// A run of `rows + 1` tokens: each row is a token, and its label is the next.
#[derive(Clone, Copy)]
struct Sample {
    start: u64,
    rows: usize,
    supervised: u64,
    /// From 1. Continuous text has none.
    record: Option<u64>,
    divisible: bool,
    /// Whether it is of a rejected or undesirable answer.
    worse: bool,
}

impl Dataset {
    /// Reads all of these files and folders, so that every fault in them is known before training starts.
    pub fn open(paths: &[PathBuf], checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let (mut notes, vocab) = (Notes::default(), checkpoint.graph.vocab());
        let files = files::list(paths, options, &mut notes)?;
        let kinds = files.iter().map(|path| Kind::of(path, options)).collect::<Result<Vec<_>>>()?;
        let has_flags = !options.columns.is_empty() || options.system.is_some();
        let objective = options.objective.unwrap_or_default();
        let content = if let ([Kind::Tokens(width)], false, Objective::Sft) = (&kinds[..], has_flags, objective) {
            let mut content = flat::open(&files[0], *width, vocab)?;
            content.description.left_out = notes.left_out();
            content
        } else {
            let sorted: Vec<_> = files.iter().cloned().zip(kinds.iter().copied()).collect();
            let key = |_| spool::key(&options.recipe(&kinds, checkpoint)?, files.iter().map(PathBuf::as_path));
            let key = options.cache.as_ref().map(key).transpose()?;
            let read = |objective| {
                let fill = |writer: &mut spool::Writer<'_>| {
                    tokenise::files(&sorted, checkpoint, options, objective, notes.clone(), writer)
                };
                match options.cache.as_ref().zip(key) {
                    None => spool::temporary(fill),
                    Some((cache, key)) => spool::cached(cache, key, options.stored.as_deref(), fill),
                }
            };
            // The first record of preferences starts the reading again.
            read(objective).or_else(|error| match error.objective {
                Some(other) if options.objective.is_none() => read(other),
                _ => Err(error),
            })?
        };
        let part = if kinds.iter().all(|kind| kind.is_continuous()) {
            Part::Continuous(0..content.tokens.len)
        } else {
            Part::Samples(index(&content.tokens)?.into())
        };
        let tokenizer = checkpoint.tokenizer().ok().cloned();
        let end_tokens = content.description.end_tokens.iter().copied().map(TokenId).collect();
        let dataset = Self { path: paths[0].clone(), content: content.into(), part, tokenizer, end_tokens, vocab };
        let Profile { supervised, left_out, objective, better, .. } = dataset.profile();
        if supervised == 0 {
            let reason =
                if left_out.is_empty() { String::new() } else { format!(" without {}", left_out.join(", and ")) };
            let problem = format!("holds nothing to learn from{reason}; give a file with text, records or tokens");
            return Err(Error::file(&dataset.path, problem));
        }
        if objective == Objective::Kto && better == 0 && !options.held_out {
            let problem = "labels every answer as undesirable, and KTO needs both kinds; add some with a label of true";
            return Err(Error::file(&dataset.path, problem));
        }
        Ok(dataset)
    }

    pub fn objective(&self) -> Objective {
        self.content.description.objective
    }

    /// Of all the tokens, and of which are supervised. How the files spell them changes nothing.
    pub fn fingerprint(&self) -> String {
        self.content.fingerprint()
    }

    /// What the taught replies end with.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// What to train on, and what is held out: the end of a text, or whole records. No seed changes which.
    pub fn split(&self, fraction: f64) -> Result<(Self, Self)> {
        let share = |count: u64, least: u64| {
            let problem = "is too small to hold a part out; add data, or leave out --eval-split";
            let held =
                (count >= 2 * least).then(|| ((count as f64 * fraction).round() as u64).clamp(least, count - least));
            held.ok_or_else(|| Error::file(&self.path, problem))
        };
        let (kept, held) = match &self.part {
            Part::Continuous(range) => {
                let cut = range.end - share(range.end - range.start, 2)?;
                (Part::Continuous(range.start..cut), Part::Continuous(cut..range.end))
            }
            Part::Samples(samples) => {
                let count = records(samples).filter(|record| record[0].rows > 0).count() as u64;
                let (wanted, mut ranks, mut parts) = (share(count, 1)?, 0..count, [Vec::new(), Vec::new()]);
                for record in records(samples) {
                    let rank = if record[0].rows > 0 { ranks.next() } else { None };
                    let held = rank.is_some_and(|rank| order::permute(0, count, rank) < wanted);
                    parts[usize::from(held)].extend_from_slice(record);
                }
                parts.map(|samples| Part::Samples(samples.into())).into()
            }
        };
        Ok((Self { part: kept, ..self.clone() }, Self { part: held, ..self.clone() }))
    }

    /// At most `most` tokens for the model to continue: what precedes the first reply, or the start of a text.
    pub fn prompt(&self, most: usize) -> Result<Vec<TokenId>> {
        const OPENING: usize = 8;
        let (start, rows) = match &self.part {
            Part::Continuous(range) => (range.start, OPENING.min((range.end - range.start - 1) as usize)),
            Part::Samples(samples) => {
                let first = samples.iter().find(|sample| sample.rows > 0).expect("a dataset has something to learn");
                (first.start, first.rows)
            }
        };
        let words = self.words(start, rows)?;
        let end = match words[1..].iter().position(|&word| word & SUPERVISED != 0) {
            Some(0) | None => OPENING.min(rows),
            Some(row) => row + 1,
        };
        Ok(words[end.saturating_sub(most)..end].iter().map(|&word| spool::token(word)).collect())
    }

    /// The `rows + 1` words from `start` on.
    fn words(&self, start: u64, rows: usize) -> Result<Vec<u32>> {
        let mut words = self.content.tokens.read(start..start + rows as u64 + 1)?;
        if words.iter().any(|&word| spool::token(word).index() >= self.vocab) {
            return Err(Error::file(&self.content.tokens.path, "changed while it was in use; run the command again"));
        }
        if matches!(self.part, Part::Continuous(_)) {
            words.iter_mut().for_each(|word| *word |= SUPERVISED);
        }
        words[0] &= !SUPERVISED;
        Ok(words)
    }
}

fn index(tokens: &Tokens) -> Result<Vec<Sample>> {
    let (mut samples, mut record) = (Vec::new(), 0);
    tokens.scan(|first, words| {
        for (start, &word) in (first..).zip(words) {
            if word & STARTS_SAMPLE != 0 {
                record += u64::from(word & STARTS_RECORD != 0);
                let (divisible, worse) = (word & DIVISIBLE != 0, word & WORSE != 0);
                samples.push(Sample { start, rows: 0, supervised: 0, record: Some(record), divisible, worse });
            } else if let Some(sample) = samples.last_mut() {
                sample.rows += 1;
                sample.supervised += u64::from(word & SUPERVISED != 0);
            }
        }
        Ok(())
    })?;
    Ok(samples)
}

/// The samples of each record.
fn records(samples: &[Sample]) -> impl Iterator<Item = &[Sample]> {
    samples.chunk_by(|a, b| a.record == b.record)
}
