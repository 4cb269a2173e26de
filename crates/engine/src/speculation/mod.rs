//! Proposes the tokens that come next. A draft token is a row of the next step, and counts only if it is what the row
//! before it picks. So nothing here can change a result.

mod balance;
mod costs;
mod lookup;
mod mtp;

use std::time::{Duration, Instant};

use soliton_graph::{Graph, TokenId};

use crate::job::Reply;
use crate::{Engine, Error, Fit, Sequence, Stats};
use balance::Balance;
use costs::Costs;
pub(crate) use mtp::RESERVED_STATES;
pub use mtp::{GuessHead, MAX_GUESSERS};

/// For one sequence in one step.
pub(crate) const MAX_DRAFT_TOKENS: usize = 15;

/// The chance of a draft token before any has been seen: a draft model's or an MTP layer's, and then lookup's by the length of its match.
const FIRST_ODDS: [f64; 10] = [0.7, 0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9];

/// The weight of one draft token in its odds.
const WEIGHT: f64 = 0.08;

/// The tokens for which a draft that does not pay rests at first. That doubles each time.
const FIRST_REST: usize = 16;

/// Among more sequences than this, a draft seldom pays, so one that rests is not tried again.
const MAX_TRIAL_BATCH: usize = 4;

/// The most tokens that a draft catches up on by decode. More are prefilled.
pub(crate) const CATCH_UP: usize = 1 + MAX_DRAFT_TOKENS;

/// The longest launch where a draft token may turn up after any token.
const LAUNCH_TIME: Duration = Duration::from_millis(8);

/// What a GPU is taken to lose between two launches, and the most that this is of a step.
const LAUNCH_GAP: Duration = Duration::from_micros(60);
const MOST_GAP: f64 = 0.15;

/// A launch that ran to its end.
pub(crate) struct Launched {
    pub sequences: usize,
    pub rows: usize,
    pub steps: usize,
    pub draft_tokens: usize,
    pub accepted: usize,
    /// Whether an MTP layer made any of them, in that time.
    pub guessed: bool,
    pub elapsed: Duration,
}

/// A sequence that could verify up to `most` draft tokens in the next step.
pub(crate) struct Want<'a> {
    pub tokens: &'a [TokenId],
    pub reply: &'a mut Reply,
    pub most: usize,
    pub draft_tokens: Vec<TokenId>,
    /// How many the MTP layer is to make in their place.
    pub guesses: usize,
}

/// How speculation has gone for one reply.
pub(crate) struct Record {
    odds: [f64; FIRST_ODDS.len()],
    /// The latest draft tokens, whether or not they were verified, with their first position and the length of their
    /// match. Lookup's odds are so kept up to date at no cost.
    pending: (Vec<TokenId>, usize, Option<usize>),
    /// The position of the last draft token that was right.
    last_right: usize,
    rest: usize,
    draft: Option<Sequence>,
}

fn odds_index(matched: Option<usize>, index: usize) -> usize {
    matched.map_or(0, |matched| (matched + index).min(FIRST_ODDS.len() - 1))
}

impl Record {
    pub fn new(prompt: usize) -> Self {
        Self { odds: FIRST_ODDS, pending: Default::default(), last_right: prompt, rest: FIRST_REST, draft: None }
    }

    /// Takes an MTP layer's guesses, and the position of the first.
    pub fn note_guesses(&mut self, guesses: &[TokenId], position: usize) {
        self.pending = (guesses.to_vec(), position, None);
    }

    fn review(&mut self, tokens: &[TokenId]) {
        let (draft_tokens, start, matched) = std::mem::take(&mut self.pending);
        for (index, (drafted, token)) in draft_tokens.iter().zip(&tokens[start..]).enumerate() {
            let odds = &mut self.odds[odds_index(matched, index)];
            *odds += WEIGHT * (f64::from(drafted == token) - *odds);
            if drafted != token {
                break;
            }
            self.last_right = start + index;
        }
    }

    fn odds(&self, matched: Option<usize>, most: usize) -> impl Iterator<Item = f64> {
        (0..most).map(move |index| self.odds[odds_index(matched, index)])
    }
}

pub(crate) struct Speculator {
    lookup: bool,
    draft: Option<Engine>,
    /// See [`Engine::fix_draft_tokens`].
    pub fixed: Option<usize>,
    /// See [`Engine::fix_guess_head`].
    pub fixed_head: Option<GuessHead>,
    /// Whether the programs of any MTP layer are ready.
    pub can_guess: bool,
    costs: Costs,
    /// Those of rounds of guesses, if there is an MTP layer.
    guess_costs: Option<Costs>,
    balance: Balance,
    vocab: usize,
}

impl Speculator {
    pub fn new(lookup: bool, graph: &Graph) -> Self {
        Self {
            lookup,
            draft: None,
            fixed: None,
            fixed_head: None,
            can_guess: false,
            costs: Costs::new(),
            guess_costs: graph.has_mtp().then(Costs::new),
            balance: Balance::new(),
            vocab: graph.vocab(),
        }
    }

    pub fn set_draft(&mut self, draft: Engine, main: &Fit) {
        // A first estimate, low enough that the draft is tried and so timed.
        self.costs.draft = (draft.fit().footprint.streamed as f64 / main.footprint.streamed as f64).min(0.3);
        self.draft = Some(draft);
    }

    pub fn is_on(&self) -> bool {
        self.lookup || self.draft.is_some() || self.guess_costs.is_some() || self.fixed.is_some()
    }

    pub fn with_drafts_work(&self, mut stats: Stats) -> Stats {
        if let Some(draft) = self.draft.as_ref().map(Engine::latest_stats) {
            stats.counters.kernel_compiles += draft.counters.kernel_compiles;
            stats.counters.launches += draft.counters.launches;
            stats.plans_built += draft.plans_built;
        }
        stats
    }

    pub fn note_launch(&mut self, launched: &Launched) {
        let &Launched { sequences, rows, steps, draft_tokens, accepted, guessed, elapsed } = launched;
        self.balance.note_steps(steps);
        if let Some(plain) = self.costs.plain(sequences).filter(|_| draft_tokens > 0) {
            let added = (elapsed.div_duration_f64(plain) - 1.0).max(0.0);
            self.balance.add(accepted as f64 / sequences as f64 - added);
        }
        let guess_costs = self.guess_costs.as_mut().filter(|_| guessed || rows == sequences);
        for costs in guess_costs.into_iter().chain((!guessed).then_some(&mut self.costs)) {
            costs.note_step(sequences, rows, elapsed / steps as u32);
        }
    }

    /// Makes up to `room` draft tokens in all, for a launch of `sequences` that would have `steps` steps. Returns how
    /// many it should have if there are none.
    pub fn propose(&mut self, wants: &mut [Want<'_>], sequences: usize, room: usize, steps: usize) -> usize {
        wants.iter_mut().for_each(|want| want.reply.record.review(want.tokens));
        let most = self.fixed.unwrap_or(MAX_DRAFT_TOKENS);
        wants.iter_mut().for_each(|want| want.most = want.most.min(most));
        if self.fixed.is_some() {
            self.draft(wants, sequences, room);
            return steps;
        }
        if room == 0 || wants.is_empty() {
            return steps;
        }
        let is_stale = self.guess_costs.iter().chain([&self.costs]).any(Costs::needs_plain_step);
        let Some(plain) = self.costs.plain(sequences).filter(|_| !is_stale) else { return 1 };
        // Launches are short just after a right draft token, since another is likely soon.
        let quiet = wants.iter().map(|want| want.tokens.len() - want.reply.record.last_right).min().unwrap_or(0);
        let short = steps.min(1 + quiet / 4).min(LAUNCH_TIME.div_duration_f64(plain) as usize).max(1);
        if self.draft.is_some() {
            self.draft(wants, sequences, room);
            return short;
        }

        // Lookup and MTP are on by default, so all that they cost is counted.
        if self.costs.depth(sequences, std::iter::repeat_n(1.0, room.min(most))) == 0 {
            return steps;
        }
        let gap = LAUNCH_GAP.div_duration_f64(plain).min(MOST_GAP);
        let start = Instant::now();
        let chosen = if let Some(owed) = self.balance.steps_owed(gap) {
            owed.clamp(1, steps)
        } else {
            self.draft(wants, sequences, room.min(self.costs.rows_within(self.balance.stake())));
            if wants.iter().all(|want| want.draft_tokens.len() + want.guesses == 0) { short } else { 1 }
        };
        let shortening = gap * (1.0 - chosen as f64 / steps as f64);
        self.balance.add(-shortening - start.elapsed().div_duration_f64(plain));
        chosen
    }

    fn draft(&mut self, wants: &mut [Want<'_>], sequences: usize, mut room: usize) {
        if self.draft.is_some() {
            if let Err(error) = self.ask_draft(wants, sequences, room) {
                tracing::warn!("the draft model failed ({error}); nothing is lost, and decoding goes on without it");
                (self.draft, self.costs.draft) = (None, 0.0);
            }
        } else {
            let guesses = self.guess_depth(wants, sequences, room);
            for want in wants.iter_mut() {
                want.most = want.most.min(room);
                if guesses == 0 || self.fixed.is_none() {
                    self.look_up(want, sequences, guesses > 0);
                }
                if want.draft_tokens.is_empty() {
                    want.guesses = guesses.min(want.most);
                }
                room -= want.draft_tokens.len() + want.guesses;
            }
        }
        wants.iter_mut().for_each(|want| want.reply.guide_draft_tokens(&mut want.draft_tokens, self.vocab));
    }

    fn guess_depth(&mut self, wants: &mut [Want<'_>], sequences: usize, room: usize) -> usize {
        match self.guess_costs.as_mut().filter(|_| sequences <= MAX_GUESSERS) {
            Some(_) if self.fixed.is_some() => self.fixed.unwrap_or(0),
            Some(costs) if self.can_guess => mtp::depth(costs, wants, sequences, room),
            _ => 0,
        }
    }

    /// Where there would be `guesses`, a match must be likelier than they are.
    fn look_up(&self, want: &mut Want<'_>, sequences: usize, guesses: bool) {
        let Want { tokens, reply, most, draft_tokens, .. } = want;
        let odds = &reply.record.odds;
        let is_better = |&(matched, _): &(usize, _)| !guesses || odds[odds_index(Some(matched), 0)] > odds[0];
        let found = self.lookup.then(|| lookup::continuation(tokens, *most)).flatten();
        if let Some((matched, found)) = found.filter(is_better) {
            let depth = || self.costs.depth(sequences, reply.record.odds(Some(matched), *most));
            draft_tokens.extend(&found[..self.fixed.map_or_else(depth, |_| *most)]);
            reply.record.pending = (found, tokens.len(), Some(matched));
        }
        if self.fixed.is_some() {
            draft_tokens.resize(*most, TokenId::from_index((tokens[tokens.len() - 1].index() + 1) % self.vocab));
        }
    }

    /// The draft is an engine of its own, and this thread is its caller. So the two never run at once.
    fn ask_draft(&mut self, wants: &mut [Want<'_>], sequences: usize, mut room: usize) -> Result<(), Error> {
        let Some(draft) = &self.draft else { return Ok(()) };
        let (fit, start) = (draft.fit(), Instant::now());
        // More than its memory holds would each be computed again at every step.
        let (mut pages, seats) = (0, if fit.states > 0 { 1 } else { usize::MAX });
        let (mut asked, mut deepest, mut typical) = (Vec::new(), 0, true);
        let hold = (wants.len() > 1).then(|| draft.hold());
        for (seat, want) in wants.iter_mut().enumerate() {
            let (len, record) = (want.tokens.len(), &mut want.reply.record);
            let most = want.most.min(room).min(fit.context.saturating_sub(len));
            pages += fit.footprint.geometry.pages((len + MAX_DRAFT_TOKENS).min(fit.context), fit.chunk);
            if seat >= seats || pages > fit.pages || len >= fit.context {
                record.draft = None;
                continue;
            }
            let mut depth = self.fixed.map_or_else(|| self.costs.depth(sequences, record.odds(None, most)), |_| most);
            let behind = record.draft.as_ref().map(|sequence| len - sequence.tokens().len());
            let rested = behind.unwrap_or(len - record.last_right) >= record.rest;
            if depth == 0 && rested && sequences <= MAX_TRIAL_BATCH {
                // Only a trial can show that it would pay now.
                (depth, record.rest) = (most.min(2), 2 * record.rest);
                self.costs.draft *= 1.0 - WEIGHT;
                record.odds[0] = record.odds[0].max(FIRST_ODDS[0]).midpoint(record.odds[0]);
            }
            if depth > 0 {
                (room, deepest) = (room - depth, deepest.max(depth));
                typical &= behind.is_some_and(|behind| behind <= CATCH_UP);
                let sequence = record.draft.get_or_insert_with(|| draft.sequence());
                asked.push((seat, sequence.propose(want.tokens, want.reply.sampling, &want.reply.processors, depth)));
            }
        }
        drop(hold);
        for (seat, results) in asked {
            let want = &mut wants[seat];
            let draft_tokens = results.iter().map(|result| Ok(result?.token)).collect::<Result<Vec<_>, Error>>()?;
            want.draft_tokens = draft_tokens.iter().copied().take_while(|token| token.index() < self.vocab).collect();
            want.reply.record.pending = (draft_tokens, want.tokens.len(), None);
        }
        if deepest > 0 && typical {
            self.costs.note_draft(sequences, deepest, start.elapsed());
        }
        Ok(())
    }
}
