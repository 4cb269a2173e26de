//! Draft tokens change the number of steps, and nothing else.

use std::sync::{Arc, Mutex};

use soliton_engine::{Ahead, Guide, draft_bytes};
use soliton_graph::Penalties;

use crate::quirky::{Quirk, Quirky};
use crate::swapping::edited;
use crate::*;

on_each_device!(lookup_changes_no_bit, a_draft_changes_no_bit, draft_tokens_under_a_guide_change_no_bit);

/// A bias towards three tokens makes a reply that often repeats itself, and often does not.
pub fn job(seed: u64) -> Job {
    let request = Request { bias: (1..4).map(|token| (TokenId(token), 9.0)).collect(), ..request(seed, 70) };
    let request = match seed % 4 {
        0 => Request { sampling: Sampling::GREEDY, ..request },
        1 => Request { penalties: Penalties { repetition: 1.1, frequency: 0.1, presence: 0.3 }, ..request },
        2 => Request { top_logprobs: 2, ..request },
        _ => Request { stops: (4..300).map(TokenId).collect(), ..request },
    };
    (prompt(seed, 50 + 9 * seed as usize), request)
}

/// A reply that is rewound and continued shows whether a wrong draft token is left in the cache or the state.
pub fn converse(engine: &Engine) -> Vec<Vec<Generated>> {
    let mut sequence = holding(engine, &job(1).0);
    let first = generate(&mut sequence, job(1).1);
    sequence.replace_from(sequence.tokens().len() - 3, &prompt(9, 5)).unwrap();
    let second = generate(&mut sequence, job(0).1);
    [vec![first, second], alone(engine, (2..4).map(job)), together(engine, (0..4).map(job))].concat()
}

fn drafted<B: Backend>(setup: &Setup<B>, shape: &Shape, source: &dyn TensorSource) -> Engine {
    let (backend, graph) = ((setup.backend)(), shape.model().graph);
    let draft_bytes = draft_bytes(&backend, &graph, source, &SETTINGS).unwrap();
    let engine = setup.start(Settings { draft_bytes, ..CACHING });
    engine.add_draft(backend, graph, source, &SETTINGS).unwrap();
    engine
}

/// With as many draft tokens as seem to pay, and then with a fixed number, so that no timing decides what is tested.
pub fn assert_speculation_changes_no_bit(engine: &Engine, expected: &[Vec<Generated>]) {
    assert_eq!(converse(engine), expected);
    engine.fix_draft_tokens(Some(4));
    assert_eq!(converse(engine), expected);
    let stats = engine.stats().unwrap();
    assert!(stats.accepted_tokens > 20 && stats.guessed_tokens > stats.accepted_tokens + 20, "{stats:?}");
    assert_eq!((stats.pages_in_use, stats.states_in_use), (0, 0));
}

fn lookup_changes_no_bit<B: Backend>(backend: fn() -> B) {
    for setup in Setup::all(backend) {
        let (expected, settings) = (converse(&setup.start(SETTINGS)), Settings { lookup: true, ..CACHING });
        for settings in [settings, setup.cramped(settings, 0)] {
            assert_speculation_changes_no_bit(&setup.start(settings), &expected);
        }
    }
}

/// Allows three tokens, which depend on the last one and now and then on their count. It fails at one count, in a fork.
#[derive(Clone)]
struct Wheel {
    tokens: Vec<u32>,
    is_fork: bool,
}

impl Guide for Wheel {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        assert!(!self.is_fork || self.tokens.len() != 30, "as it was told");
        let first = self.tokens.last().map_or(0, |last| last % 2) + self.tokens.len() as u32 / 16;
        Ok(Some(vec![0b111 << first]))
    }

    fn push(&mut self, token: TokenId) -> Result<(), String> {
        self.tokens.push(token.0);
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Guide>> {
        Some(Box::new(Self { is_fork: true, ..self.clone() }))
    }
}

pub fn guided(seed: u64) -> Job {
    let (prompt, request) = job(seed);
    let guide = Box::new(Wheel { tokens: Vec::new(), is_fork: false });
    (prompt, Request { guide: Some(guide), sampling: Sampling { top_k: 2, ..request.sampling }, ..request })
}

fn draft_tokens_under_a_guide_change_no_bit<B: Backend>(backend: fn() -> B) {
    for shape in [Shape::small(), Shape::hybrid()] {
        let setup = Setup::new(backend, shape);
        let engine = setup.start(Settings { lookup: true, ..SETTINGS });
        engine.fix_draft_tokens(Some(4));
        assert_eq!(together(&engine, (0..4).map(guided)), alone(&setup.start(SETTINGS), (0..4).map(guided)));
        let stats = engine.stats().unwrap();
        assert!(stats.accepted_tokens > 20 && stats.guessed_tokens > stats.accepted_tokens + 20, "{stats:?}");
    }
}

#[test]
fn a_reply_does_not_wait_for_the_programs_of_speculation_and_builds_none() {
    let gate = Arc::new(Mutex::new(()));
    let model = Shape::small().model();
    let settings = Settings { lookup: true, ahead: Ahead::Replies(1), ..SETTINGS };
    let repetitive = || (prompt(1, 20), Request { bias: vec![(TokenId(1), 99.0)], ..request(1, 370) });
    let backend = Quirky(lone_cpu(), Quirk::SlowToBuild(Arc::clone(&gate)));
    let closed = gate.lock().unwrap();
    let engine = Engine::start(backend, model.graph, &model.weights, &settings).unwrap();
    let loaded = engine.stats().unwrap();
    let plain = ask(&engine, repetitive());
    let before = engine.stats().unwrap();
    drop(closed);
    assert_eq!(before.guessed_tokens, 0);

    engine.prepare_speculation().unwrap();
    assert_eq!(ask(&engine, repetitive()), plain);
    let after = engine.stats().unwrap();
    assert!(after.accepted_tokens > 0, "{after:?}");
    assert_eq!(after.plans_built, loaded.plans_built);
}

fn a_draft_changes_no_bit<B: Backend>(backend: fn() -> B) {
    let drafts = [Shape { vocab: 320, ..Shape::hybrid() }, Shape { vocab: 290, ..Shape::small() }, Shape::hybrid()];
    for (setup, draft) in Setup::all(backend).iter().zip(drafts) {
        let engine = drafted(setup, &draft, &draft.model().weights);
        assert_speculation_changes_no_bit(&engine, &converse(&setup.start(SETTINGS)));
    }
}

#[test]
fn a_draft_that_is_the_model_itself_is_always_right_since_it_has_the_same_noise() {
    for shape in [Shape::small(), Shape::hybrid()] {
        let engine = drafted(&Setup::new(lone_cpu, shape.clone()), &shape, &shape.model().weights);
        engine.fix_draft_tokens(Some(3));
        ask(&engine, (prompt(1, 70), Request { penalties: job(1).1.penalties, ..request(1, 81) }));
        let stats = engine.stats().unwrap();
        assert_eq!((stats.guessed_tokens, stats.accepted_tokens, stats.decode_launches), (60, 60, 20));
    }
}

#[test]
fn a_draft_whose_tokens_fail_is_seldom_asked() {
    let (setup, draft) = (Setup::new(lone_cpu, Shape::small()), Shape { vocab: 290, ..Shape::hybrid() });
    let request = || Request {
        sampling: Sampling::GREEDY,
        penalties: Penalties { presence: 100.0, ..Penalties::NONE },
        ..request(1, 250)
    };
    let engine = drafted(&setup, &draft, &draft.model().weights);
    ask(&engine, (prompt(1, 100), request()));
    let stats = engine.stats().unwrap();
    assert!((1..125).contains(&stats.guessed_tokens), "{stats:?}");
}

#[test]
fn a_draft_that_fails_is_left_out_and_nothing_is_lost() {
    let setup = Setup::new(lone_cpu, Shape::small());
    let poisoned = edited(&setup.shape, |_, bytes| {
        bytes.fill(0xff);
        Ok(())
    });
    let engine = drafted(&setup, &setup.shape, &*poisoned);
    assert_eq!(ask(&engine, job(1)), ask(&self::engine(), job(1)));
    assert_eq!(engine.stats().unwrap().guessed_tokens, 0);
}

#[test]
fn a_draft_takes_its_memory_from_the_models_budget() {
    let setup = Setup::new(lone_cpu, Shape::small());
    let (settings, page) = (setup.cramped(SETTINGS, 0), engine().fit().footprint.page);
    assert_eq!(setup.start(Settings { draft_bytes: 2 * page, ..settings }).fit().context, 5 * 64);
}
