//! What the data holds, for defaults and for `--dry-run`.

use std::fmt::{self, Display};

use serde::Serialize;
use soliton_models::Tokenizer;

use super::spool::{self, Description, SUPERVISED};
use super::{Dataset, Objective, Part, records};

/// The data before it is cut. Lengths are a sample's rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Profile {
    pub format: String,
    pub objective: Objective,
    /// Plain text or flat tokens, which have no records, samples or lengths.
    pub continuous: bool,
    pub records: u64,
    /// Of preferences, the records with a chosen or desirable answer, and those with a rejected or undesirable one.
    pub better: u64,
    pub worse: u64,
    pub samples: u64,
    pub tokens: u64,
    pub supervised: u64,
    pub median: usize,
    pub p90: usize,
    pub p99: usize,
    pub longest: usize,
    /// The names of fields that nothing is learnt from.
    pub unused: Vec<String>,
    /// Records, rows and files that nothing is learnt from, each kind with its reason.
    pub left_out: Vec<String>,
}

/// An epoch, once the data is cut and packed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub sequences: u64,
    pub rows: u64,
    pub supervised: u64,
    /// Records that are longer than a sequence, and of which something is learnt.
    pub cut: u64,
    /// Records of which nothing is learnt.
    pub dropped: u64,
    /// Supervised tokens that do not fit.
    pub lost: u64,
    pub longest_sample: usize,
    pub longest_sequence: usize,
}

/// A sample as text, with special tokens spelt out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Preview {
    pub record: Option<u64>,
    /// Of preferences, whether its answer is the chosen or a desirable one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub better: Option<bool>,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Span {
    pub text: String,
    pub supervised: bool,
}

impl Dataset {
    pub fn profile(&self) -> Profile {
        let Description { format, unused, left_out, .. } = &self.content.description;
        let described = Profile {
            format: format.clone(),
            objective: self.objective(),
            unused: unused.clone(),
            left_out: left_out.clone(),
            ..Profile::default()
        };
        match &self.part {
            Part::Continuous(range) => {
                let tokens = range.end - range.start;
                Profile { continuous: true, tokens, supervised: tokens.saturating_sub(1), ..described }
            }
            Part::Samples(samples) => {
                let mut lengths: Vec<_> = samples.iter().map(|sample| sample.rows).filter(|&rows| rows > 0).collect();
                lengths.sort_unstable();
                let quantile = |percent: usize| lengths[..(lengths.len() * percent).div_ceil(100)].last().copied();
                let [median, p90, p99, longest] = [50, 90, 99, 100].map(|percent| quantile(percent).unwrap_or(0));
                let judged =
                    || records(samples).filter(|record| self.objective() != Objective::Sft && record[0].rows > 0);
                let count = |worse| judged().filter(|record| record.iter().any(|sample| sample.worse == worse)).count();
                Profile {
                    records: records(samples).count() as u64,
                    better: count(false) as u64,
                    worse: count(true) as u64,
                    samples: lengths.len() as u64,
                    tokens: lengths.iter().map(|&rows| rows as u64 + 1).sum(),
                    supervised: samples.iter().map(|sample| sample.supervised).sum(),
                    median,
                    p90,
                    p99,
                    longest,
                    ..described
                }
            }
        }
    }
}

impl Preview {
    pub(super) fn new(record: Option<u64>, better: Option<bool>, words: &[u32], tokenizer: Option<&Tokenizer>) -> Self {
        let spell = |&word: &u32| match tokenizer {
            Some(tokenizer) => tokenizer.spelt_out(spool::token(word)),
            None => format!("{} ", spool::token(word).0).into_bytes(),
        };
        let span = |run: &[u32]| Span {
            text: String::from_utf8_lossy(&run.iter().flat_map(spell).collect::<Vec<_>>()).into(),
            supervised: run[0] & SUPERVISED != 0,
        };
        Self { record, better, spans: words.chunk_by(|a, b| (a ^ b) & SUPERVISED == 0).map(span).collect() }
    }
}

impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, continuous, records, samples, tokens, supervised, median, p90, p99, longest, .. } = self;
        if *continuous {
            return write!(f, "{format}: {tokens} tokens");
        }
        write!(f, "{format}: {records} records, {samples} samples, {tokens} tokens, {supervised} supervised; ")?;
        write!(f, "sample lengths: median {median}, 90% {p90}, 99% {p99}, longest {longest}")
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sequences, rows, supervised, cut, dropped, lost, .. } = self;
        write!(f, "an epoch is {sequences} sequences, with {rows} tokens, {supervised} supervised; ")?;
        write!(f, "{cut} records cut, {dropped} dropped, {lost} supervised tokens left out")
    }
}

/// A span a line, so that no text can pass for a mark.
impl Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const EDGE: usize = 300;
        match self.record {
            Some(record) => write!(f, "record {record}")?,
            None => write!(f, "window")?,
        }
        let mark = self.better.map_or("learnt", |better| if better { "better" } else { " worse" });
        for Span { text, supervised } in &self.spans {
            write!(f, "\n  {} | ", if *supervised { mark } else { " given" })?;
            let count = text.chars().count();
            for (index, character) in text.chars().enumerate() {
                if index == EDGE && count > 2 * EDGE {
                    write!(f, " [{} more characters] ", count - 2 * EDGE)?;
                } else if index < EDGE || index + EDGE >= count {
                    // These move the cursor, or turn the direction of the text.
                    if character.is_control() || matches!(character, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
                    {
                        write!(f, "{}", character.escape_default())?;
                    } else {
                        write!(f, "{character}")?;
                    }
                }
            }
        }
        Ok(())
    }
}
