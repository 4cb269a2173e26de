//! A sequence as the engine's thread sees it: its tokens, how many are cached and where, and its job.

use std::sync::Arc;

use soliton_graph::{Graph, LogitsProcessors, Penalties, Sampled, Sampling, TokenId};
use soliton_plan::{Chunk, DecodeRow, Outputs, PAGE_POSITIONS, PageId, StateId};

use crate::history::{Arithmetic, History};
use crate::job::SequenceId;
use crate::job::{Goal, Job, Kind, Reply};
use crate::programs::grid;
use crate::speculation::Want;
use crate::states::{Resume, States};
use crate::tables::PageTables;
use crate::{Adapter, Error, Generated, Geometry};

/// A chunk that has begun. Its program's scratch holds what it has done.
#[derive(Clone, Copy)]
pub(crate) struct Paused {
    pub rows: usize,
    /// See [`Pause::from`](soliton_plan::Pause::from).
    pub at: usize,
}

pub(crate) struct Slot {
    pub id: SequenceId,
    /// See [`grid`].
    grid: usize,
    pub kind: Kind,
    pub history: History,
    /// How many of the history's rows are in the cache.
    pub cached: usize,
    pub tables: PageTables,
    /// For a model with recurrences, from the first run on.
    pub states: Option<States>,
    /// Positions at which the prefix cache wants a window and a snapshot.
    pub cuts: Vec<usize>,
    /// Whether values that are not finite may be anywhere in the pages and states.
    pub poisoned: bool,
    /// It counts only for as long as the sequence has been running.
    pub paused: Option<Paused>,
    job: Option<Job>,
}

impl Slot {
    pub fn new(id: SequenceId, graph: &Graph) -> Self {
        Self {
            id,
            grid: grid(graph),
            kind: Kind::Lasting,
            history: History::default(),
            cached: 0,
            tables: PageTables::new(Geometry::of(graph)),
            states: None,
            cuts: Vec::new(),
            poisoned: false,
            paused: None,
            job: None,
        }
    }

    /// Replaces any earlier job. Logits are not kept, so the first wanted row is computed even if it was cached.
    pub fn start(&mut self, history: History, job: Job) -> Option<Resume> {
        let mut kept = self.cached.min(self.history.common_prefix(&history)).min(job.rows.start);
        if kept < self.tables.shared.len() * PAGE_POSITIONS {
            // Others may read that page, so its rows are computed again in a new one.
            kept -= kept % PAGE_POSITIONS;
        }
        if !self.tables.can_resume_at(kept) {
            kept = 0;
        }
        let usable = |at| at <= kept && history.can_cut(at, self.grid) && self.tables.can_resume_at(at);
        let resume = self.states.as_mut().map(|states| states.resume(usable));
        self.cached = resume.as_ref().map_or(kept, |resume| resume.position);
        (self.history, self.kind, self.job) = (history, job.kind, Some(job));
        resume
    }

    /// A back end ignores it if the model has no recurrence.
    fn state(&self) -> StateId {
        self.states.as_ref().map_or(StateId(0), |states| states.live)
    }

    /// Notes how many tokens a run has left in the recurrent state, if that is known.
    pub fn state_reached(&mut self, seen: Option<usize>) {
        if let Some(states) = &mut self.states {
            states.seen = seen;
        }
    }

    pub fn holds_memory(&self) -> bool {
        self.tables.blocks() > 0 || self.states.is_some()
    }

    /// Ends the job if nobody wants it, and says whether one is left.
    pub fn reap(&mut self) -> bool {
        self.job.take_if(|job| job.canceller.is_cancelled() || job.results.is_disconnected());
        self.job.is_some()
    }

    pub fn fail(&mut self, error: Error) {
        if let Some(job) = self.job.take() {
            // A caller that has left needs no error.
            let _ = job.results.send(Err(error));
        }
    }

    /// The arithmetic of the next row, if there is a job.
    pub fn next(&self) -> Option<Arithmetic> {
        self.job.as_ref().map(|_| self.history.arithmetic(self.cached))
    }

    pub fn job(&self) -> &Job {
        self.job.as_ref().expect("only slots with a job are scheduled")
    }

    /// How many of the likeliest tokens go with the next row's result.
    pub fn top(&self) -> usize {
        let wanted = self.job.as_ref().filter(|job| self.cached >= job.rows.start);
        wanted.map_or(0, |job| match &job.goal {
            Goal::Generate(reply) => reply.top,
            Goal::Score { top } => *top,
        })
    }

    /// Brings the processors up to date, or fails the job.
    pub fn update_processors(&mut self, vocab: usize) {
        if let Some(Job { goal: Goal::Generate(reply), .. }) = &mut self.job
            && let Err(error) = reply.update_processors(self.history.tokens(), vocab)
        {
            self.fail(error);
        }
    }

    /// The tokens that the job goes on from. Those that are scored are not among them.
    pub fn prompt_len(&self) -> usize {
        self.job().rows.start + usize::from(self.job().reply().is_some())
    }

    /// The last point of the grid in the job's prompt. A chunk that comes before scored ones ends there.
    fn anchor(&self) -> usize {
        self.prompt_len() / self.grid * self.grid
    }

    /// Whether any row of the next chunk may have an output.
    pub fn is_scoring(&self) -> bool {
        matches!(self.job().goal, Goal::Score { .. }) && self.cached >= self.anchor()
    }

    /// How many rows the next chunk could have, up to `most`, which is at least the grid. A picture whose rows see each
    /// other is kept whole, even if it has more.
    pub fn chunk_rows(&self, most: usize) -> usize {
        let end = match self.job().goal {
            Goal::Generate(_) => self.history.len(),
            Goal::Score { .. } if self.cached < self.anchor() => self.anchor(),
            Goal::Score { .. } => self.job().rows.end,
        };
        let end = if end - self.cached > most { (self.cached + most) / self.grid * self.grid } else { end };
        let pictures = self.history.pictures();
        let end = match pictures.at(end).filter(|_| pictures.forbid_cut(end)) {
            Some(placed) if placed.start > self.cached => placed.start,
            Some(placed) => placed.positions().end,
            None => end,
        };
        self.history.run_of(Arithmetic::Prefill, self.cached..end)
    }

    /// The head takes at most `tile` rows at once.
    pub fn chunk(&self, rows: usize, tile: usize) -> Chunk<'_> {
        let (tokens, end, wanted) = (self.history.tokens(), self.cached + rows, self.job().rows.start);
        let (outputs, processors) = match &self.job().goal {
            Goal::Generate(reply) if end == tokens.len() => {
                (Outputs::Sample(reply.sampling), reply.processors.as_deref())
            }
            Goal::Score { .. } if end > self.cached.max(wanted) + tile => {
                (Outputs::Later(end - self.cached.max(wanted)), None)
            }
            Goal::Score { .. } if end > wanted => (Outputs::Score(&tokens[self.cached.max(wanted) + 1..=end]), None),
            _ => (Outputs::None, None),
        };
        let (tokens, state) = (&tokens[self.cached..end], self.state());
        let snapshots = self.states.as_ref().map_or(&[][..], |states| &states.due);
        let lora = self.history.adapter.as_ref().map(Adapter::lora);
        let (pages, pictures) = (self.tables.entries(), self.history.pictures());
        Chunk { tokens, position: self.cached, pages, state, snapshots, pictures, lora, outputs, processors }
    }

    /// How many decode steps may follow each other. It is one if the next token comes from the history and not
    /// from the device, or if the host must see each step.
    pub fn decode_steps(&self) -> usize {
        let job = self.job();
        let watched = job.reply().is_some_and(|reply| reply.top > 0 || reply.is_guided());
        if watched || self.cached < job.rows.start { 1 } else { job.rows.len() }
    }

    /// The tokens of the next decode rows, up to `most`. There are several in a replay.
    pub fn known_tokens(&self, most: usize) -> &[TokenId] {
        let end = self.history.len().min(self.cached + most);
        &self.history.tokens()[self.cached..][..self.history.run_of(Arithmetic::Decode, self.cached..end)]
    }

    /// If up to `most` draft tokens could follow the next decode row.
    pub fn want(&mut self, most: usize) -> Option<Want<'_>> {
        let Job { goal: Goal::Generate(reply), rows, .. } = self.job.as_mut()? else { return None };
        let fit = self.cached == rows.start && self.history.arithmetic(self.cached) == Arithmetic::Decode;
        let most = most.min(rows.len() - 1);
        fit.then(|| Want { tokens: self.history.tokens(), reply, most, draft_tokens: Vec::new(), guesses: 0 })
    }

    /// What a launch needs, copied so that the slot can take results while the launch runs. Rows after the first
    /// leave any recurrent state in `spares`. If their tokens are `unknown` yet, the back end adds them to the penalties.
    pub fn decode_rows(&self, tokens: &[TokenId], spares: &[StateId], unknown: bool) -> OwnedRows {
        let job = self.job();
        let mut processors = job.reply().and_then(|reply| reply.processors.clone());
        let row = |(index, &token): (usize, &TokenId)| {
            let position = self.cached + index;
            let state = index.checked_sub(1).and_then(|spare| spares.get(spare).copied()).unwrap_or(self.state());
            let Some(reply @ &Reply { sampling, .. }) = job.reply().filter(|_| position >= job.rows.start) else {
                return OwnedRow { token, state, sampling: Sampling::GREEDY, processors: None };
            };
            if let Some(processors) = processors.as_mut().filter(|processors| processors.penalties != Penalties::NONE)
                && position > job.rows.start
                && !unknown
            {
                Arc::make_mut(processors).push(token);
            }
            let drafted = (position - job.rows.start).checked_sub(1);
            if let Some((processors, mask)) = processors.as_mut().zip(drafted.and_then(|at| reply.draft_masks.get(at)))
            {
                Arc::make_mut(processors).allowed.clone_from(mask);
            }
            OwnedRow { token, state, sampling, processors: processors.clone() }
        };
        let (rows, stops) = (tokens.iter().enumerate().map(row).collect(), job.reply().map(|reply| &reply.stops));
        OwnedRows {
            settled: self.cached,
            rope_lag: self.history.pictures().rope_lag(self.cached),
            adapter: self.history.adapter.clone(),
            pages: self.tables.entries().to_vec(),
            stops: stops.cloned().unwrap_or_default(),
            rows,
        }
    }

    /// The next row, for an MTP layer to guess from. It has no mask, since that would hold for one guess alone.
    pub fn guessing_row(&self) -> OwnedRows {
        let mut owned = self.decode_rows(self.known_tokens(1), &[], false);
        owned.stops.clear();
        if let Some(processors) = owned.rows[0].processors.as_mut().filter(|processors| processors.allowed.is_some()) {
            Arc::make_mut(processors).allowed = None;
        }
        owned
    }

    /// Of a job that generates.
    pub fn reply_mut(&mut self) -> &mut Reply {
        let Some(Job { goal: Goal::Generate(reply), .. }) = &mut self.job else { panic!("the job has no reply") };
        reply
    }

    /// Whether the job's next row is that of `token`.
    pub fn expects(&self, token: TokenId) -> bool {
        self.job.is_some() && self.history.tokens()[self.cached] == token
    }

    /// Takes the result of the next row, and forwards it if it is wanted. Does nothing once the job has ended.
    pub fn advance(&mut self, Sampled { token, logprob }: Sampled, top: Vec<Sampled>) {
        let Some(job) = &mut self.job else { return };
        let position = self.cached;
        if !logprob.is_finite() {
            self.poisoned = true;
            return self.fail(Error::not_finite(position));
        }
        self.cached += 1;
        if position < job.rows.start {
            return;
        }
        job.rows.start += 1;
        let mut ended = job.results.send(Ok(Generated { token, logprob, top })).is_err() || job.rows.is_empty();
        if let Some(reply) = job.reply() {
            self.history.extend(&[token], Arithmetic::Decode);
            ended |= reply.stops.contains(&token);
        }
        if ended {
            self.job = None;
        }
    }
}

/// One sequence's rows of a launch.
pub(crate) struct OwnedRows {
    pub settled: usize,
    rope_lag: usize,
    adapter: Option<Adapter>,
    pages: Vec<PageId>,
    stops: Vec<TokenId>,
    rows: Vec<OwnedRow>,
}

struct OwnedRow {
    token: TokenId,
    state: StateId,
    sampling: Sampling,
    processors: Option<Arc<LogitsProcessors>>,
}

impl OwnedRows {
    pub fn borrow(&self) -> impl Iterator<Item = DecodeRow<'_>> {
        let &Self { settled, rope_lag, ref adapter, ref pages, ref stops, ref rows } = self;
        (settled..).zip(rows).map(move |(position, &OwnedRow { token, state, sampling, ref processors })| DecodeRow {
            token,
            position,
            settled,
            rope_lag,
            lora: adapter.as_ref().map(Adapter::lora),
            pages,
            state,
            sampling,
            processors: processors.as_deref(),
            stops,
        })
    }
}
