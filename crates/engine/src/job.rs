//! The work asked of a sequence, as the engine's thread sees it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use soliton_graph::{LogitsProcessors, Penalties, Sampling, TokenId};

use crate::speculation::Record;
use crate::{Error, Generated, Guide, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SequenceId(pub u64);

impl SequenceId {
    /// The engine's own, with which it tries new weights.
    pub const PROBE: Self = Self(u64::MAX);
}

/// Ends a generation from any thread.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// The flag guards no other data, so its ordering is relaxed.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// What will become of a sequence after its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It may be rewound or go on.
    Lasting,
    /// It ends. This is a server's request, so others may come at any time.
    Once,
    /// It is a draft, and goes on from some of these tokens.
    Draft,
}

pub(crate) enum Goal {
    /// Extends the history.
    Generate(Box<Reply>),
    /// Reports the log-probabilities of tokens that the history already has, each with the `top` likeliest.
    Score { top: usize },
}

pub(crate) struct Job {
    pub goal: Goal,
    pub kind: Kind,
    /// The positions of the rows whose results are still wanted.
    pub rows: Range<usize>,
    /// The position of the first row that was wanted.
    pub first: usize,
    pub results: flume::Sender<Result<Generated, Error>>,
    pub canceller: Canceller,
    /// Set when the job first leaves the queue, to how many of its tokens were found cached.
    pub started: Arc<OnceLock<usize>>,
}

impl Job {
    pub fn reply(&self) -> Option<&Reply> {
        match &self.goal {
            Goal::Generate(reply) => Some(reply),
            Goal::Score { .. } => None,
        }
    }
}

/// How tokens are picked.
pub(crate) struct Reply {
    pub sampling: Sampling,
    pub stops: Vec<TokenId>,
    pub top: usize,
    pub marks: Vec<usize>,
    /// Shared with a launch's rows while it runs, and brought up to date between launches.
    pub processors: Option<Arc<LogitsProcessors>>,
    guide: Option<Box<dyn Guide>>,
    /// How many of the history's tokens the processors and the guide know.
    known: usize,
    /// Whether the guide has been asked what may follow them.
    asked: bool,
    /// What the guide allows after each of the next step's draft tokens.
    pub draft_masks: Vec<Option<Vec<u32>>>,
    pub record: Record,
}

impl Reply {
    pub fn new(request: Request, prompt: &[TokenId]) -> Self {
        let Request { sampling, stops, bias, penalties, top_logprobs: top, marks, guide, .. } = request;
        let processed = !bias.is_empty() || penalties != Penalties::NONE || guide.is_some();
        let processors = processed.then(|| Arc::new(LogitsProcessors::new(penalties, &bias, prompt)));
        let (known, record) = (prompt.len(), Record::new(prompt.len()));
        Self { sampling, stops, top, marks, processors, guide, known, asked: false, draft_masks: Vec::new(), record }
    }

    pub fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    /// Drops the draft tokens from the first that the guide forbids, and finds the masks of the others' rows. Where
    /// the guide fails it only ends them, so that a draft token cannot fail a reply.
    pub fn guide_draft_tokens(&mut self, draft_tokens: &mut Vec<TokenId>, vocab: usize) {
        let (Some(guide), Some(processors)) = (&self.guide, &self.processors) else { return };
        let (masks, stops) = (&mut self.draft_masks, &self.stops);
        masks.clear();
        let follow = AssertUnwindSafe(|| {
            let mut fork = None;
            for token in draft_tokens.iter().take_while(|token| !stops.contains(token)) {
                let allowed = masks.last().unwrap_or(&processors.allowed).as_deref();
                allowed.is_none_or(|mask| allows(mask, *token)).then_some(())?;
                let fork = fork.get_or_insert_with(|| guide.fork()).as_mut()?;
                fork.push(*token).ok()?;
                masks.push(fork.allowed().ok()?.map(|mask| within(mask, vocab)).transpose().ok()?);
            }
            Some(())
        });
        let _ = catch_unwind(follow);
        draft_tokens.truncate(self.draft_masks.len());
    }

    /// Makes the processors those of the token after `tokens`.
    pub fn update_processors(&mut self, tokens: &[TokenId], vocab: usize) -> Result<(), Error> {
        let new = &tokens[self.known..];
        let Some(processors) = self.processors.as_mut().filter(|_| !(self.asked && new.is_empty())) else {
            return Ok(());
        };
        (self.known, self.asked) = (tokens.len(), true);
        new.iter().for_each(|&token| Arc::make_mut(processors).push(token));
        if let Some(guide) = &mut self.guide {
            let ask = AssertUnwindSafe(|| {
                new.iter().try_for_each(|&token| guide.push(token))?;
                guide.allowed()?.map(|mask| within(mask, vocab)).transpose()
            });
            let allowed = catch_unwind(ask).unwrap_or_else(|_| Err("it panicked".into()));
            Arc::make_mut(processors).allowed =
                allowed.map_err(|cause| Error::Input(format!("the reply's grammar cannot go on: {cause}")))?;
        }
        Ok(())
    }
}

fn allows(mask: &[u32], token: TokenId) -> bool {
    mask.get(token.index() / 32).is_some_and(|word| word >> (token.index() % 32) & 1 == 1)
}

/// Cuts a mask to the vocabulary.
fn within(mut mask: Vec<u32>, vocab: usize) -> Result<Vec<u32>, String> {
    mask.truncate(vocab.div_ceil(32));
    if let Some(last) = mask.get_mut(vocab / 32) {
        *last &= (1 << (vocab % 32)) - 1;
    }
    if mask.iter().any(|&word| word != 0) { Ok(mask) } else { Err("it allows no token".into()) }
}
