//! Who waits for whom. Time is counted in the rows that have been prefilled.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use soliton_engine::Guide;

use crate::quirky::{Quirk, Quirky};
use crate::*;

/// A turn of prompts ends as soon as it can.
const PAUSING: Settings = Settings { chunk: 256, time_between_launches: Some(Duration::ZERO), ..SETTINGS };

fn pausing_cpu() -> Quirky<Cpu> {
    Quirky(lone_cpu(), Quirk::Pauses(Default::default()))
}

/// Notes the time when its request starts, and before each later token.
struct Stopwatch(Engine, Sender<u64>);

impl Guide for Stopwatch {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.1.send(self.0.latest_stats().prefill_rows).unwrap();
        Ok(None)
    }

    fn push(&mut self, _: TokenId) -> Result<(), String> {
        Ok(())
    }
}

/// Runs prompts that arrive together, each with the length of its reply, and gives the times of each.
fn times(engine: &Engine, prompts: Vec<(Vec<TokenId>, usize)>) -> Vec<Vec<u64>> {
    let start = engine.stats().unwrap().prefill_rows;
    let timed = |(prompt, tokens): &(Vec<TokenId>, usize)| {
        let (sender, times) = channel();
        let guide = Box::new(Stopwatch(engine.clone(), sender));
        ((prompt.clone(), Request { guide: Some(guide), ..request(1, *tokens) }), times)
    };
    let (jobs, times): (Vec<_>, Vec<_>) = prompts.iter().map(timed).unzip();
    let plain = prompts.iter().map(|(prompt, tokens)| (prompt.clone(), request(1, *tokens)));
    assert_eq!(together(engine, jobs), alone(&self::engine(), plain));
    times.into_iter().map(|times| times.iter().map(|time| time - start).collect()).collect()
}

#[test]
fn a_short_prompt_passes_long_ones_and_they_keep_their_order() {
    let times = times(&engine(), vec![(prompt(1, 300), 1), (prompt(2, 200), 1), (prompt(3, 2), 1)]);
    assert_eq!(times, [[2], [302], [0]]);
}

#[test]
fn a_prompt_that_is_mostly_cached_counts_as_short() {
    let engine = start(CACHING).unwrap();
    ask(&engine, (prompt(2, 260), request(1, 1)));
    let times = times(&engine, vec![(prompt(1, 300), 1), (prompt(2, 270), 1)]);
    assert_eq!(times, [[270 - 256], [0]]);
}

#[test]
fn a_crowd_of_short_prompts_leaves_a_long_one_its_share() {
    let shorts = (2..12).map(|seed| (prompt(seed, 24), 1));
    let times = times(&engine(), [(prompt(1, 390), 1)].into_iter().chain(shorts).collect());
    // A chunk is 48 rows.
    assert_eq!(times[..6], [[48], [0], [24], [96], [120], [192]]);
}

#[test]
fn a_stream_has_a_token_after_each_share_of_a_long_prompt() {
    let engine = start(Settings { chunk: 256, rows_between_launches: 64, ..SETTINGS }).unwrap();
    let times = times(&engine, vec![(prompt(1, 64), 6), (prompt(2, 390), 1)]);
    assert_eq!(times[0], [0, 64, 128, 192, 256, 320]);
}

#[test]
fn a_short_request_that_has_passed_a_long_prompt_gets_its_second_token_at_once() {
    let times = times(&engine(), vec![(prompt(1, 300), 1), (prompt(2, 2), 2)]);
    assert_eq!(times[1], [0, 2]);
}

/// Sends a request as its own prompt starts, so that the other arrives in the middle of the first chunk.
struct Arrival(Option<Box<dyn FnOnce() + Send>>);

impl Guide for Arrival {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.0.take().into_iter().for_each(|send| send());
        Ok(None)
    }

    fn push(&mut self, _: TokenId) -> Result<(), String> {
        Ok(())
    }
}

fn a_chunk_pauses_for_launches_and_arrivals_and_no_bit_changes<B: Backend>(backend: fn() -> B) {
    for shape in [Shape::small(), Shape::hybrid()] {
        let setup = Setup::new(backend, shape);
        let (engine, plain) = (setup.start(PAUSING), setup.start(SETTINGS));
        let timed = |seed, tokens| {
            let (sender, times) = channel();
            (Request { guide: Some(Box::new(Stopwatch(engine.clone(), sender))), ..request(seed, tokens) }, times)
        };

        let ((short, times), (sender, arrived), other) = (timed(2, 3), channel(), engine.clone());
        let arrival = Arrival(Some(Box::new(move || sender.send(other.generate(&prompt(2, 2), short)).unwrap())));
        let long = ask(&engine, (prompt(1, 390), Request { guide: Some(Box::new(arrival)), ..request(1, 2) }));
        let short: Vec<_> = arrived.recv().unwrap().unwrap().map(Result::unwrap).collect();
        // The long prompt's first chunk ends only after the short one's third token.
        assert_eq!(times.iter().collect::<Vec<_>>(), [0, 2, 2]);
        assert_eq!([long, short], *alone(&plain, [(prompt(1, 390), request(1, 2)), (prompt(2, 2), request(2, 3))]));

        // A stream keeps moving in the middle of a chunk.
        let start = engine.stats().unwrap().prefill_rows;
        let (stream, times) = timed(3, 9);
        let rest =
            || [(prompt(4, 300), request(4, 2)), (prompt(5, 10), request(5, 2)), (prompt(6, 140), request(6, 2))];
        let replies = together(&engine, [(prompt(3, 5), stream)].into_iter().chain(rest()));
        assert_eq!(replies, alone(&plain, [(prompt(3, 5), request(3, 9))].into_iter().chain(rest())));
        assert!(times.iter().take(6).all(|time| time - start <= 15));
    }
}

#[test]
fn a_chunk_of_a_stand_in_pauses() {
    a_chunk_pauses_for_launches_and_arrivals_and_no_bit_changes(pausing_cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_chunk_on_gpu_pauses() {
    use crate::split::gpu;
    gpu::alone(|| a_chunk_pauses_for_launches_and_arrivals_and_no_bit_changes(gpu::cuda));
}

#[test]
fn a_prompt_that_needs_a_paused_chunks_program_waits_for_that_chunk_alone() {
    let engine = Setup::new(pausing_cpu, Shape::small()).start(Settings { chunk: 64, ..PAUSING });
    let ((sender, arrived), other) = (channel(), engine.clone());
    let (stopwatch, times) = channel();
    let short = Request { guide: Some(Box::new(Stopwatch(engine.clone(), stopwatch))), ..request(2, 1) };
    let arrival = Arrival(Some(Box::new(move || sender.send(other.generate(&prompt(2, 2), short)).unwrap())));
    ask(&engine, (prompt(1, 390), Request { guide: Some(Box::new(arrival)), ..request(1, 1) }));
    assert_eq!(arrived.recv().unwrap().unwrap().count(), 1);
    assert_eq!(times.iter().collect::<Vec<_>>(), [64]);
}
