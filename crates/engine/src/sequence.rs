//! The caller's side of a sequence. It holds the tokens, so it holds only what the caller consumed.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use soliton_graph::{LogitsProcessors, Placed, Sampling, TokenId};

use crate::engine::Command;
use crate::history::{Arithmetic, History};
use crate::job::{Canceller, Goal, Job, Kind, Reply, SequenceId};
use crate::speculation::CATCH_UP;
use crate::{Adapter, Engine, Error, Generated, Request};

type Results = flume::Receiver<Result<Generated, Error>>;

/// The caller's end of a job.
struct Ticket {
    results: Results,
    canceller: Canceller,
    started: Arc<OnceLock<usize>>,
}

pub struct Sequence {
    engine: Engine,
    id: SequenceId,
    history: History,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    MaxTokens,
    ContextFull,
    Cancelled,
    Failed,
}

impl Sequence {
    pub(crate) fn new(engine: Engine, id: SequenceId) -> Self {
        Self { engine, id, history: History::default() }
    }

    pub fn tokens(&self) -> &[TokenId] {
        self.history.tokens()
    }

    pub fn pictures(&self) -> &[Placed] {
        self.history.pictures().0
    }

    /// All of its tokens then have this adapter, or none, as if they always had.
    pub fn set_adapter(&mut self, adapter: Option<Adapter>) -> Result<(), Error> {
        if adapter.as_ref().is_some_and(|adapter| !self.engine.owns(adapter)) {
            return Err(Error::Input("the adapter was loaded for another model; load it for this one".into()));
        }
        if self.history.adapter.as_ref().map(Adapter::id) != adapter.as_ref().map(Adapter::id) {
            // Its cache is of no use now, and would keep the old adapter's memory.
            self.engine.send(Command::Close(self.id));
        }
        self.history.adapter = adapter;
        Ok(())
    }

    /// Nothing is computed until it is needed.
    pub fn append(&mut self, tokens: &[TokenId]) -> Result<(), Error> {
        self.replace_from(self.history.len(), tokens)
    }

    /// Keeps the first `len` tokens and appends `tokens`, or fails and changes nothing.
    pub fn replace_from(&mut self, len: usize, tokens: &[TokenId]) -> Result<(), Error> {
        self.replace_with_pictures(len, tokens, &[])
    }

    /// As [`Self::replace_from`], with `pictures` over some of the new tokens. They are in order, and their starts count
    /// from the first of `tokens`.
    pub fn replace_with_pictures(&mut self, len: usize, tokens: &[TokenId], pictures: &[Placed]) -> Result<(), Error> {
        if let Some(placed) = self.history.pictures().at(len).filter(|placed| placed.start < len) {
            let Range { start, end } = placed.positions();
            return Err(Error::Input(format!(
                "cannot rewind to {len} tokens: a picture has those from {start} to {end}"
            )));
        }
        if len > self.history.len() {
            return Err(Error::Input(format!(
                "cannot rewind to {len} tokens: the sequence has {}",
                self.history.len()
            )));
        }
        self.check(len, tokens)?;
        self.check_pictures(pictures, tokens.len())?;
        self.history.truncate(len);
        self.history.extend(tokens, Arithmetic::Prefill);
        self.history.add_pictures(pictures.iter().map(|placed| Placed { start: len + placed.start, ..placed.clone() }));
        Ok(())
    }

    pub fn rewind(&mut self, len: usize) -> Result<(), Error> {
        self.replace_from(len, &[])
    }

    pub fn generate(&mut self, request: Request) -> Result<Generation<'_>, Error> {
        let generation = self.begin(request, Kind::Lasting)?;
        Ok(Generation { history: Some(&mut self.history), ..generation })
    }

    /// As [`Self::generate`], for the last time: its memory is free as soon as the engine has finished with it.
    pub fn into_generation(self, request: Request) -> Result<Generation<'static>, Error> {
        let generation = self.begin(request, Kind::Once)?;
        Ok(Generation { _own: Some(self), ..generation })
    }

    fn begin(&self, request: Request, kind: Kind) -> Result<Generation<'static>, Error> {
        request.check(self.engine.vocab())?;
        let (last, len, context) = (self.last_position()?, self.history.len(), self.engine.fit().context);
        if len == context {
            return Err(Error::Context { tokens: len, context });
        }
        let (left, limit) = if request.max_tokens <= context - len {
            (request.max_tokens, Finish::MaxTokens)
        } else {
            (context - len, Finish::ContextFull)
        };
        let (stops, goal) = (request.stops.clone(), Goal::Generate(Box::new(Reply::new(request, self.tokens()))));
        let ticket = self.start(self.history.clone(), goal, kind, last..last + left);
        Ok(Generation { ticket, history: None, _own: None, stops, left, limit, finish: (left == 0).then_some(limit) })
    }

    /// Makes a draft's sequence hold `tokens`, which extend those of the last call, and generates `count` more that
    /// it does not keep. They must all fit the context.
    pub(crate) fn propose(
        &mut self,
        tokens: &[TokenId],
        sampling: Sampling,
        processors: &Option<Arc<LogitsProcessors>>,
        count: usize,
    ) -> Results {
        // The other model's vocabulary may have more padding.
        let known = |token: &TokenId| token.index() < self.engine.vocab();
        let new: Vec<_> = tokens[self.history.len()..].iter().map(|t| if known(t) { *t } else { TokenId(0) }).collect();
        let processors =
            processors.clone().filter(|processors| processors.tallies.keys().next_back().is_none_or(known));
        let decoded = new.len() <= CATCH_UP && self.history.len() > 0;
        self.history.extend(&new, if decoded { Arithmetic::Decode } else { Arithmetic::Prefill });
        let (mut reply, last) = (Reply::new(Request::new(sampling, Vec::new(), count), tokens), tokens.len() - 1);
        reply.processors = processors;
        self.start(self.history.clone(), Goal::Generate(Box::new(reply)), Kind::Draft, last..last + count).results
    }

    /// The log-probability of each of `tokens`, were they appended. The sequence does not change.
    pub fn score(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>, Error> {
        let results = self.start_scoring(tokens, 0)?;
        tokens.iter().map(|_| Ok(scored(results.recv())?.logprob)).collect()
    }

    /// As [`Self::score`], for any executor, and with the `top` likeliest tokens at each place. Dropping the future
    /// ends the work.
    pub async fn score_async(&mut self, tokens: &[TokenId], top: usize) -> Result<Vec<Generated>, Error> {
        let (results, mut scores) = (self.start_scoring(tokens, top)?, Vec::new());
        for _ in tokens {
            scores.push(scored(results.recv_async().await)?);
        }
        Ok(scores)
    }

    fn start_scoring(&self, tokens: &[TokenId], top: usize) -> Result<Results, Error> {
        let last = self.last_position()?;
        self.check(last + 1, tokens)?;
        // Only prefill can score, so here the last token takes its arithmetic too.
        let mut history = self.history.clone();
        history.prefill_last();
        history.extend(tokens, Arithmetic::Prefill);
        Ok(self.start(history, Goal::Score { top }, Kind::Lasting, last..last + tokens.len()).results)
    }

    fn start(&self, history: History, goal: Goal, kind: Kind, rows: Range<usize>) -> Ticket {
        let ((results, receiver), canceller, started) = (flume::unbounded(), Canceller::default(), Arc::default());
        let ticket = Ticket { results: receiver, canceller: canceller.clone(), started: Arc::clone(&started) };
        if !rows.is_empty() {
            let job = Job { goal, kind, first: rows.start, rows, results, canceller, started };
            self.engine.send(Command::Start(self.id, history, job));
        }
        ticket
    }

    fn last_position(&self) -> Result<usize, Error> {
        let empty = || Error::Input("the prompt is empty; give at least one token to continue from".into());
        self.history.len().checked_sub(1).ok_or_else(empty)
    }

    /// Checks what back ends take on trust.
    fn check_pictures(&self, pictures: &[Placed], tokens: usize) -> Result<(), Error> {
        let graph = &self.engine.placement().graph;
        let width = graph.weight(graph.embedding_table()).columns;
        let mut free = 0;
        for placed @ Placed { picture, .. } in pictures {
            if picture.width != width {
                return Err(Error::Model(format!(
                    "the vision tower gives rows of {} numbers, and the model takes {width}; use this model's own tower",
                    picture.width
                )));
            }
            let (rows, chunk) = (picture.rows(), self.engine.fit().chunk);
            assert!(
                rows > 0 && placed.start >= free && placed.positions().end <= tokens,
                "a picture has its own tokens"
            );
            assert!(picture.grid.is_none_or(|grid| rows.is_multiple_of(grid.columns)), "a picture fills its grid");
            assert!(!picture.bidirectional || graph.recurrences().is_empty(), "a recurrence cuts chunks on its grid");
            if picture.bidirectional && rows > chunk {
                return Err(Error::Input(format!(
                    "a picture of {rows} tokens must fit in one chunk, which has {chunk}; raise --chunk to {rows}"
                )));
            }
            free = placed.positions().end;
        }
        Ok(())
    }

    /// Checks that `tokens` can follow `len` others.
    fn check(&self, len: usize, tokens: &[TokenId]) -> Result<(), Error> {
        let (vocab, context) = (self.engine.vocab(), self.engine.fit().context);
        if let Some(TokenId(id)) = tokens.iter().find(|token| token.index() >= vocab) {
            return Err(Error::Input(format!("token id {id} is outside the model's vocabulary of {vocab}")));
        }
        match len + tokens.len() {
            tokens if tokens > context => Err(Error::Context { tokens, context }),
            _ => Ok(()),
        }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.engine.send(Command::Close(self.id));
    }
}

fn scored(received: Result<Result<Generated, Error>, flume::RecvError>) -> Result<Generated, Error> {
    received.map_err(|_| Error::stopped())?
}

/// A stream of tokens. The engine runs ahead of it; each token joins the sequence as it is taken.
pub struct Generation<'a> {
    ticket: Ticket,
    /// It either extends a caller's sequence, or has its own.
    history: Option<&'a mut History>,
    _own: Option<Sequence>,
    stops: Vec<TokenId>,
    /// Tokens until the finish is `limit`.
    left: usize,
    limit: Finish,
    finish: Option<Finish>,
}

impl Generation<'_> {
    pub fn canceller(&self) -> Canceller {
        self.ticket.canceller.clone()
    }

    /// Whether it has left the queue.
    pub fn has_started(&self) -> bool {
        self.ticket.started.get().is_some()
    }

    /// How many of the prompt's tokens were not computed again. It is known once the generation has started.
    pub fn cached_tokens(&self) -> usize {
        self.ticket.started.get().copied().unwrap_or(0)
    }

    /// Set as soon as the last token is taken.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// As [`Iterator::next`], for any executor. Dropping the future loses no token.
    pub async fn next_async(&mut self) -> Option<Result<Generated, Error>> {
        if self.is_over() {
            return None;
        }
        let received = self.ticket.results.recv_async().await;
        self.take(received.ok())
    }

    fn is_over(&mut self) -> bool {
        if self.finish.is_none() && self.ticket.canceller.is_cancelled() {
            self.finish = Some(Finish::Cancelled);
        }
        self.finish.is_some()
    }

    fn take(&mut self, received: Option<Result<Generated, Error>>) -> Option<Result<Generated, Error>> {
        if self.is_over() {
            return None;
        }
        let result = received.unwrap_or_else(|| Err(Error::stopped()));
        self.finish = match result {
            Ok(Generated { token, .. }) => {
                if let Some(history) = &mut self.history {
                    history.extend(&[token], Arithmetic::Decode);
                }
                self.left -= 1;
                if self.stops.contains(&token) {
                    Some(Finish::StopToken)
                } else {
                    (self.left == 0).then_some(self.limit)
                }
            }
            Err(_) => Some(Finish::Failed),
        };
        Some(result)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Generated, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_over() {
            return None;
        }
        let received = self.ticket.results.recv();
        self.take(received.ok())
    }
}
