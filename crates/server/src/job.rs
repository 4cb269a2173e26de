//! A request's work in the engine, in no API's terms.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use soliton_engine::{Adapter, Engine, Error, Finish, Generated, Request};
use soliton_graph::encoder::Shown;
use soliton_graph::{Placed, TokenId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::chat::{self, Parser};
use crate::error::{ApiError, Result};
use crate::host::{Reservation, blocking};
use crate::metrics::Metrics;
use crate::service::Service;

/// One choice of a reply.
pub struct Task {
    pub prompt: Arc<[TokenId]>,
    /// Those of a request's choices are the same. A prompt that is scored has none.
    pub images: Arc<[Shown]>,
    pub request: Request,
    pub parser: Parser,
    /// Whether the prompt's own log-probabilities are wanted.
    pub score: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    EndToken,
    Stop(String),
    Length,
    /// The model wrote an end token, but a call's arguments are not a whole JSON object.
    BrokenCall,
}

/// What happens to one choice.
pub enum Event {
    /// Of every token of the prompt but the first.
    Scores(Vec<Generated>),
    Token {
        token: Generated,
        pieces: Vec<chat::Event>,
        cached: usize,
        /// See [`Parser::is_between_parts`].
        between_parts: bool,
    },
    End {
        reason: Reason,
        pieces: Vec<chat::Event>,
        reasoning_tokens: usize,
    },
}

/// Events with their choice's index, until every choice has ended or an error comes. Dropping it cancels the job.
/// It has no bound but the tokens asked for, so a stalled reader holds up neither its job nor a swap.
pub type Events = UnboundedReceiver<Result<(usize, Event)>>;

/// What a job and its reply share.
pub struct Visit {
    pub arrived: Instant,
    /// How long the model is to stay loaded afterwards, if the request says.
    pub stay: Option<Duration>,
    /// It is set before the first event.
    pub start: OnceLock<Start>,
}

#[derive(Clone)]
pub struct Start {
    /// When the model was ready.
    pub time: Instant,
    /// Of the weights that answer.
    pub fingerprint: String,
}

struct Job {
    service: Arc<Service>,
    events: UnboundedSender<Result<(usize, Event)>>,
    visit: Arc<Visit>,
}

pub fn start(service: Arc<Service>, tasks: Vec<Task>, visit: Arc<Visit>) -> Result<Events> {
    let mut reservation = service.host.reserve(tasks.len())?;
    reservation.stay = visit.stay;
    let (events, receiver) = unbounded_channel();
    tokio::spawn(Job { service, events, visit }.watch(tasks, reservation));
    Ok(receiver)
}

impl Job {
    async fn watch(self, tasks: Vec<Task>, reservation: Reservation) {
        let outcome = tokio::select! {
            biased;
            outcome = AssertUnwindSafe(self.run(tasks, &reservation)).catch_unwind() => outcome,
            () = self.events.closed() => {
                self.service.metrics.cancelled.inc();
                return;
            }
        };
        // The reservation goes first, so that a client that has its whole reply finds room.
        drop(reservation);
        if let Err(error) = outcome.unwrap_or_else(|_| Err(ApiError::internal("a fault in Soliton; see its log"))) {
            tracing::warn!("a request failed: {}", error.message);
            self.service.metrics.failed.inc();
            let _ = self.events.send(Err(error));
        }
    }

    async fn run(&self, tasks: Vec<Task>, reservation: &Reservation) -> Result<()> {
        let engine = reservation.engine().await?;
        let adapter = match &self.service.adapter {
            Some(adapter) => Some(reservation.adapter(adapter).await.map_err(|error| self.service.host.failed(error))?),
            None => None,
        };
        // All of a request's sequences get the weights that its reply names.
        let _weights = self.service.host.keep_weights().await;
        let fingerprint = self.service.fingerprint(&self.service.offer);
        self.visit.start.get_or_init(|| Start { time: Instant::now(), fingerprint });
        let images = tasks.first().map(|task| task.images.clone()).unwrap_or_default();
        let pictures = self.pictures(&engine, images).await?;
        let choices =
            tasks.into_iter().enumerate().map(|(index, task)| self.choose(&engine, &adapter, index, task, &pictures));
        try_join_all(choices).await.map(drop).map_err(|error| self.service.host.failed(error))
    }

    async fn pictures(&self, engine: &Engine, images: Arc<[Shown]>) -> Result<Vec<Placed>> {
        if images.is_empty() {
            return Ok(Vec::new());
        }
        let (engine, events) = (engine.clone(), self.events.clone());
        let pictures = blocking(move || Ok(engine.towers().pictures(&images, &|| !events.is_closed()))).await?;
        pictures.map_err(|error| self.service.host.failed(error))
    }

    async fn choose(
        &self,
        engine: &Engine,
        adapter: &Option<Adapter>,
        index: usize,
        task: Task,
        pictures: &[Placed],
    ) -> Result<(), Error> {
        let Task { prompt, request, mut parser, score, .. } = task;
        let Metrics { first_token, between_tokens, prompt_tokens, generated_tokens, .. } = &*self.service.metrics;
        // If the client has left, `watch` ends this.
        let send = |event| drop(self.events.send(Ok((index, event))));
        prompt_tokens.inc_by(prompt.len() as u64);
        let new_sequence = || {
            let mut sequence = engine.sequence();
            sequence.set_adapter(adapter.clone()).map(|()| sequence)
        };
        let mut scored = score.then(new_sequence).transpose()?;
        if let Some(sequence) = &mut scored {
            sequence.append(&prompt[..1])?;
            send(Event::Scores(sequence.score_async(&prompt[1..], request.top_logprobs).await?));
            sequence.append(&prompt[1..])?;
        }

        let (mut reason, mut last) = (Reason::Length, None);
        let mut generation = match &mut scored {
            _ if request.max_tokens == 0 => None,
            Some(sequence) => Some(sequence.generate(request)?),
            None => {
                let mut sequence = new_sequence()?;
                sequence.replace_with_pictures(0, &prompt, pictures)?;
                Some(sequence.into_generation(request)?)
            }
        };
        while let Some(tokens) = &mut generation
            && let Some(token) = tokens.next_async().await
        {
            let (token, now) = (token?, Instant::now());
            match last.replace(now) {
                None => first_token.observe((now - self.visit.arrived).as_secs_f64()),
                Some(last) => between_tokens.observe((now - last).as_secs_f64()),
            }
            generated_tokens.inc();
            let ended = tokens.finish() == Some(Finish::StopToken);
            let pieces = if ended { Vec::new() } else { parser.push(token.token) };
            let (stop, cached) = (stop_in(&pieces), if score { 0 } else { tokens.cached_tokens() });
            send(Event::Token { token, pieces, cached, between_parts: parser.is_between_parts() });
            if let Some(end) = stop.or(ended.then_some(Reason::EndToken)) {
                (reason, generation) = (end, None);
            }
        }
        let pieces = parser.finish(reason == Reason::EndToken);
        let reason = stop_in(&pieces).unwrap_or(reason);
        send(Event::End { reason, pieces, reasoning_tokens: parser.reasoning_tokens() });
        Ok(())
    }
}

fn stop_in(pieces: &[chat::Event]) -> Option<Reason> {
    pieces.iter().find_map(|piece| match piece {
        chat::Event::Stop(text) => Some(Reason::Stop(text.clone())),
        _ => None,
    })
}
