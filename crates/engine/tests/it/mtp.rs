//! An MTP layer changes the number of steps, and nothing else.

use std::sync::Arc;

use soliton_conformance::Block;
use soliton_engine::GuessHead;
use soliton_graph::{Format, SourceError, Tensor, WeightSpec};

use crate::speculation::{assert_speculation_changes_no_bit, converse, guided, job};
use crate::*;

on_each_device!(guesses_change_no_bit, guesses_under_a_guide_change_no_bit);

fn model() -> Shape {
    Shape { blocks: vec![Block::Delta, Block::FeedForward, Block::Attention], ..Shape::hybrid() }
}

fn with_layer<B: Backend>(backend: fn() -> B, model: Shape) -> Setup<B> {
    Setup::new(backend, Shape { mtp: Some(Block::FeedForward), ..model })
}

fn guessing(engine: Engine) -> Engine {
    engine.fix_draft_tokens(Some(3));
    engine
}

fn guesses_change_no_bit<B: Backend>(backend: fn() -> B) {
    let expected = converse(&Setup::new(backend, model()).start(SETTINGS));
    let (setup, settings) = (with_layer(backend, model()), Settings { lookup: true, ..CACHING });
    for settings in [settings, setup.cramped(settings, 0)] {
        let engine = setup.start(settings);
        engine.prepare_speculation().unwrap();
        assert!(engine.placement().graph.has_mtp());
        assert_speculation_changes_no_bit(&engine, &expected);
    }
}

fn guesses_under_a_guide_change_no_bit<B: Backend>(backend: fn() -> B) {
    let jobs = || [guided(0), job(1), guided(2), guided(3)];
    let engine = guessing(with_layer(backend, model()).start(SETTINGS));
    assert_eq!(together(&engine, jobs()), alone(&Setup::new(backend, model()).start(SETTINGS), jobs()));
    let stats = engine.stats().unwrap();
    assert!(stats.accepted_tokens > 20 && stats.guessed_tokens > stats.accepted_tokens + 20, "{stats:?}");
}

/// A guess that lacked its cache or its hidden state would still change no result, so this counts them.
#[test]
fn a_cached_prefix_leads_to_the_same_guesses() {
    let engine = guessing(with_layer(lone_cpu, model()).start(CACHING));
    let accepted_so_far = |_| {
        ask(&engine, (prompt(1, 129), job(1).1));
        engine.stats().unwrap().accepted_tokens
    };
    let [first, both] = [(); 2].map(accepted_so_far);
    assert_eq!((both, engine.stats().unwrap().cached_tokens), (2 * first, 128));
    assert!((10..50).contains(&first), "{first}");
}

#[test]
fn a_reply_of_rare_tokens_is_guessed_with_the_whole_head() {
    let rare = TokenId(65_600);
    let engine = guessing(with_layer(lone_cpu, Shape { vocab: 65_700, width: 8, ..model() }).start(SETTINGS));
    let accepted_so_far = |head| {
        engine.fix_guess_head(head);
        ask(&engine, (vec![rare; 8], Request { bias: vec![(rare, 99.0)], ..request(1, 9) }));
        engine.stats().unwrap().accepted_tokens
    };
    assert_eq!([Some(GuessHead::Short), None].map(accepted_so_far), [0, 6]);
}

#[test]
fn the_layer_is_left_out_where_only_the_model_fits_or_weights_are_on_the_host() {
    let plain = Setup::new(lone_cpu, model());
    let tight = plain.cramped(Settings { context: Some(400), ..SETTINGS }, 0);
    let helped = Setup { split: split::quick_split(), ..with_layer(lone_cpu, split::shape()) };
    for engine in [with_layer(lone_cpu, model()).start(tight), helped.start(SETTINGS)] {
        assert_eq!((engine.placement().graph.has_mtp(), engine.fit().context), (false, 400));
        assert_eq!(ask(&engine, job(1)).len(), 70);
    }
}

#[test]
fn weights_with_no_layer_are_swapped_in_and_so_are_those_with_one_again() {
    let setup = with_layer(lone_cpu, model());
    let (own, engine) = (setup.shape.model(), guessing(setup.start(CACHING)));
    let accepted = || {
        let before = engine.stats().unwrap().accepted_tokens;
        (ask(&engine, job(1)), engine.stats().unwrap().accepted_tokens - before)
    };
    let before = accepted();
    let (tuned, old) = (Shape { seed: 9, ..model() }, Arc::new(own.weights));
    let new = Arc::new(WithoutLayer(tuned.model().weights));
    engine.swap_weights(&tuned.model().graph, new.clone(), old.clone()).unwrap();
    assert_eq!(accepted().0, ask(&Setup::new(lone_cpu, tuned).start(SETTINGS), job(1)));
    engine.swap_weights(&own.graph, old, new).unwrap();
    assert_eq!(accepted(), before);
}

struct WithoutLayer(soliton_conformance::Weights);

impl TensorSource for WithoutLayer {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        self.tensor(spec).map(|tensor| tensor.format)
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        if spec.name.starts_with("mtp.") { Err(SourceError("absent".into())) } else { self.0.tensor(spec) }
    }
}
