//! From texts, ids and pairs to an encoder's samples. Nothing is cut unless that is asked for.

use std::sync::atomic::{AtomicUsize, Ordering};

use soliton_graph::TokenId;
use soliton_graph::encoder::Sample;
use tokenizers::parallelism::MaybeParallelIterator;

use super::EncoderCheckpoint;

/// Tokenising takes some 200 bytes for each byte, so only the start of a long text is read: this many bytes for each
/// token of the context, and at least [`LEAST_BYTES`].
const BYTES_PER_TOKEN: usize = 16;
const LEAST_BYTES: usize = 64 << 10;

/// More tokens than a cut through a word can change.
const MARGIN: usize = 256;

/// How inputs are read.
#[derive(Clone, Copy, Debug)]
pub struct Reading<'a> {
    /// Goes before each text, or before a pair's query.
    pub prompt: &'a str,
    /// Cuts each sample to this many tokens, or to the context if that is less.
    pub truncate: Option<usize>,
    /// Cuts a pair's document to this many tokens first.
    pub document_tokens: Option<usize>,
    /// The most tokens in all the samples together.
    pub total_tokens: usize,
}

/// Whether ids have the model's special tokens around them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// They must. Ids of another tokenizer, which some clients send, so get an error and not a meaningless vector.
    Checked,
    Added,
    /// They are taken as they are.
    Unchecked,
}

/// Why inputs were refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfit {
    /// The input at fault. With none, it is the query or all of them.
    pub index: Option<usize>,
    /// Whether truncation would mend it.
    pub is_too_long: bool,
    /// It follows the input's name.
    pub problem: String,
}

type Result<T> = std::result::Result<T, Unfit>;

fn unfit(problem: impl Into<String>) -> Unfit {
    Unfit { index: None, is_too_long: false, problem: problem.into() }
}

/// The tokens of a text, with nothing around them.
struct Text {
    /// All of them, or more than the context holds.
    ids: Vec<TokenId>,
    count: usize,
    is_estimate: bool,
}

impl EncoderCheckpoint {
    pub fn texts(&self, texts: &[impl AsRef<str> + Sync], reading: Reading<'_>) -> Result<Vec<Sample>> {
        let frame = &self.tokenizer.single;
        let unpooled = match self.include_prompt || reading.prompt.is_empty() {
            true => 0,
            false => frame.ends()[0].len() + self.tokenise("", reading.prompt)?.count,
        };
        self.each(texts.len(), reading, |index| {
            let text = self.tokenise(reading.prompt, texts[index].as_ref())?;
            let kept = self.room(text.count, text.is_estimate, frame.added(), reading)?;
            Ok(Sample { unpooled, ..frame.fill(&[&text.ids[..kept]]) })
        })
    }

    /// They get no prompt.
    pub fn ids(&self, lists: &[Vec<TokenId>], framing: Framing, reading: Reading<'_>) -> Result<Vec<Sample>> {
        let frame = &self.tokenizer.single;
        let [before, after] = frame.ends();
        self.each(lists.len(), reading, |index| {
            let ids = &lists[index][..];
            let within = ids.strip_prefix(&before[..]).and_then(|rest| rest.strip_suffix(&after[..]));
            let body = match (framing, within) {
                (Framing::Added, _) => ids,
                (_, Some(body)) => body,
                (Framing::Unchecked, None) => {
                    return Ok(Sample::new(ids[..self.room(ids.len(), false, 0, reading)?].into()));
                }
                (Framing::Checked, None) => {
                    let [before, after] = [&before, &after].map(|end| Vec::from_iter(end.iter().map(|id| id.0)));
                    return Err(unfit(format!(
                        "does not start with {before:?} and end with {after:?}, as this model's ids do"
                    )));
                }
            };
            Ok(frame.fill(&[&body[..self.room(body.len(), false, frame.added(), reading)?]]))
        })
    }

    /// The query with each document.
    pub fn pairs(
        &self,
        query: &str,
        documents: &[impl AsRef<str> + Sync],
        reading: Reading<'_>,
    ) -> Result<Vec<Sample>> {
        let (frame, query) = (&self.tokenizer.pair, self.tokenise(reading.prompt, query)?);
        self.room(query.count, query.is_estimate, frame.added(), reading)?;
        self.each(documents.len(), reading, |index| {
            let document = self.tokenise("", documents[index].as_ref())?;
            let count = document.count.min(reading.document_tokens.unwrap_or(usize::MAX));
            let is_estimate = query.is_estimate || (document.is_estimate && count == document.count);
            let room = self.room(query.count + count, is_estimate, frame.added(), reading)?;
            let [first, second] = longest_first([query.count, count], room);
            Ok(frame.fill(&[&query.ids[..first], &document.ids[..second]]))
        })
    }

    /// Makes the samples on every core. The error is that of the first input that has one.
    fn each(
        &self,
        count: usize,
        reading: Reading<'_>,
        make: impl Fn(usize) -> Result<Sample> + Sync,
    ) -> Result<Vec<Sample>> {
        // Neither orders any memory: they only spare work whose result would be dropped.
        let (first_failure, total) = (AtomicUsize::new(usize::MAX), AtomicUsize::new(0));
        let is_over = || total.load(Ordering::Relaxed) > reading.total_tokens;
        let attempt = |index: usize| {
            if index > first_failure.load(Ordering::Relaxed) || is_over() {
                return None;
            }
            let made = make(index).and_then(|sample| self.check(&sample).map(|()| sample));
            match &made {
                Ok(sample) => total.fetch_add(sample.tokens.len(), Ordering::Relaxed),
                Err(_) => first_failure.fetch_min(index, Ordering::Relaxed),
            };
            Some(made.map_err(|unfit| Unfit { index: Some(index), ..unfit }))
        };
        let made: Vec<_> = (0..count).into_maybe_par_iter_cond(count > 1).map(attempt).collect();
        if is_over() {
            let limit = reading.total_tokens;
            return Err(unfit(format!("makes a request of more than the limit of {limit} tokens; send fewer inputs")));
        }
        made.into_iter().flatten().collect()
    }

    fn check(&self, sample: &Sample) -> Result<()> {
        if let Some(id) = sample.tokens.iter().find(|id| id.index() >= self.vocab) {
            return Err(unfit(format!("has the id {}, which is outside the vocabulary of {}", id.0, self.vocab)));
        }
        if sample.unpooled >= sample.tokens.len() {
            return Err(unfit("has no tokens to embed"));
        }
        Ok(())
    }

    fn tokenise(&self, prompt: &str, text: &str) -> Result<Text> {
        let (bytes, limit) = (prompt.len() + text.len(), LEAST_BYTES.max(BYTES_PER_TOKEN * self.context));
        let mut read = prompt[..prompt.floor_char_boundary(limit)].to_owned();
        read += &text[..text.floor_char_boundary(limit.saturating_sub(prompt.len()))];
        let mut ids = self.tokenizer.encode(&read).map_err(|error| unfit(error.to_string()))?;
        let is_estimate = read.len() < bytes;
        if is_estimate && ids.len() < self.context + MARGIN {
            return Err(unfit(format!("has {bytes} bytes, more than the limit of {limit}; shorten it")));
        }
        let count =
            if is_estimate { (ids.len() as u64 * bytes as u64 / read.len() as u64) as usize } else { ids.len() };
        ids.truncate(self.context);
        Ok(Text { ids, count, is_estimate })
    }

    /// How many of `count` tokens a sample keeps, beside `added` special ones.
    fn room(&self, count: usize, is_estimate: bool, added: usize, reading: Reading<'_>) -> Result<usize> {
        let (tokens, context) = (count + added, self.context);
        match reading.truncate.map(|limit| limit.min(context)) {
            Some(limit) if limit <= added => {
                Err(unfit(format!("cannot be cut to {limit} tokens, since the model adds {added} to it")))
            }
            Some(limit) => Ok(count.min(limit - added)),
            None if tokens <= context => Ok(count),
            None => {
                let about = if is_estimate { "about " } else { "" };
                let problem =
                    format!("has {about}{tokens} tokens, and this model's maximum context length is {context} tokens");
                Err(Unfit { is_too_long: true, ..unfit(problem) })
            }
        }
    }
}

/// What each text of a pair keeps of `room`, as in transformers: the shorter is cut only once the two are level.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    if first > second {
        let [second, first] = longest_first([second, first], room);
        return [first, second];
    }
    let shorter = if first + second <= room { first } else { first.min(room / 2) };
    [shorter, second.min(room - shorter)]
}
