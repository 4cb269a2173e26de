//! Sliding windows: a sequence keeps about a window of their cache, and no bit depends on that.

use std::sync::Arc;

use soliton_graph::{AttentionOptions, CacheFormat, Evaluator, Format, Graph, RandomWeights, Scope};

use crate::*;

on_each_device!(
    rewinds_of_any_length_give_the_bits_of_a_fresh_sequence,
    shared_preempted_and_drafted_requests_have_the_bits_of_lone_ones,
);

const WINDOW: usize = 70;
const WEIGHTS: RandomWeights = RandomWeights { seed: 1, format: Format::F16 };
const LONG: Settings = Settings { model_context: 2048, chunk: 64, ..SETTINGS };
const LONG_CACHING: Settings = Settings { prefix_cache: Some(u64::MAX), ..LONG };

/// One global group and three windowed ones, and one that has no global group.
const MIXED: &[Option<usize>] = &[Some(WINDOW), Some(WINDOW), None, Some(WINDOW)];
const ALL_WINDOWED: &[Option<usize>] = &[Some(WINDOW)];

fn graph(windows: &[Option<usize>]) -> Graph {
    let (mut g, root) = (Graph::new(), Scope::root());
    let mut x = g.embedding(root.get("table"), Shape::small().vocab, 32);
    for (index, &window) in windows.iter().enumerate() {
        let w = root.get(index);
        let h = g.rms_norm(x, w.get("norm"), 1e-6);
        let qkv = ["q", "k", "v"].map(|name| g.linear(h, w.get(name), 16, false));
        let attended = g.attention_with(qkv, 16, AttentionOptions { window, ..Default::default() });
        let out = g.linear(attended, w.get("out"), 32, false);
        x = g.add(x, out);
    }
    let h = g.rms_norm(x, root.get("norm"), 1e-6);
    g.linear(h, root.get("head"), Shape::small().vocab, false);
    g
}

fn start(backend: impl Backend, windows: &[Option<usize>], settings: Settings) -> Engine {
    let memory_cap = settings.memory_cap.map(|cap| cap + backend.runtime().held);
    Engine::start(backend, Arc::new(graph(windows)), &WEIGHTS, &Settings { memory_cap, ..settings }).unwrap()
}

/// An engine whose cache holds one whole sequence, and nothing more.
fn cramped<B: Backend>(backend: fn() -> B, windows: &[Option<usize>], settings: Settings) -> Engine {
    let roomy = backend().runtime().later + backend().free_memory().unwrap() / 2;
    let fit = *start(backend(), windows, Settings { memory_cap: Some(roomy), ..settings }).fit();
    let spare = fit.room - fit.footprint.cache_bytes(fit.context, fit.chunk);
    start(backend(), windows, Settings { memory_cap: Some(roomy - spare), ..settings })
}

#[test]
fn scores_far_past_the_window_are_the_evaluators() {
    for cache_format in [CacheFormat::Bf16, CacheFormat::Q8] {
        let (mut graph, tokens) = (graph(MIXED), prompt(1, 400));
        graph.set_cache_format(cache_format);
        let engine = start(lone_cpu(), MIXED, Settings { cache_format, ..LONG });
        let scores = holding(&engine, &tokens[..1]).score(&tokens[1..]).unwrap();
        let mut evaluator = Evaluator::new(&graph, &WEIGHTS).unwrap();
        for (pair, score) in tokens.windows(2).zip(scores) {
            let logits = evaluator.step(pair[0]);
            let expected = logits[pair[1].index()] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            assert!((score - expected).abs() < 0.03, "{cache_format:?}: {score} against {expected}");
        }
    }
}

#[test]
fn a_long_sequence_holds_a_window_of_each_windowed_group() {
    let engine = start(lone_cpu(), MIXED, LONG);
    let mut sequence = holding(&engine, &prompt(1, 1800));
    generate(&mut sequence, request(1, 200));
    let (stats, fit) = (engine.stats().unwrap(), engine.fit());
    // 32 blocks, of which the last 3 reach the window and a page's slack behind it.
    assert_eq!(stats.pages_in_use, 32 + 3 * 3);
    assert!(stats.cache_bytes <= fit.footprint.cache_bytes(2000, fit.chunk) * 5 / 4, "{stats:?}");
    drop(sequence);
    assert_eq!(engine.stats().unwrap().pages_in_use, 0);
}

#[test]
fn a_short_rewind_computes_nothing_again() {
    let engine = start(lone_cpu(), MIXED, LONG);
    let mut sequence = holding(&engine, &prompt(1, 500));
    let reply = generate(&mut sequence, request(1, 100));
    sequence.rewind(540).unwrap();
    assert_eq!(generate(&mut sequence, request(1, 60)), reply[40..]);
    assert_eq!(engine.stats().unwrap().prefill_rows, 500);
}

#[test]
fn a_prompt_goes_on_from_a_cached_prefix_only_where_its_window_was_kept() {
    for windows in [MIXED, ALL_WINDOWED] {
        let (engine, cold) = (start(lone_cpu(), windows, LONG_CACHING), start(lone_cpu(), windows, LONG));
        let cached = |shared: usize, seed: u64| {
            let tokens = [prompt(1, shared), prompt(seed, 1000 - shared)].concat();
            let job = || (tokens.clone(), Request { marks: vec![200], ..request(1, 3) });
            let mut stream = engine.generate(&tokens, job().1).unwrap();
            assert_eq!(stream.by_ref().map(Result::unwrap).collect::<Vec<_>>(), ask(&cold, job()));
            stream.cached_tokens()
        };
        // The prompt's end, the first message's, a new parting, and that parting again.
        assert_eq!(
            [(1000, 1), (990, 2), (210, 3), (600, 4), (600, 5)].map(|(at, seed)| cached(at, seed)),
            [0, 960, 192, 192, 576]
        );
        assert_eq!(engine.stats().unwrap().pages_in_use, 0);
    }
}

fn rewinds_of_any_length_give_the_bits_of_a_fresh_sequence<B: Backend>(backend: fn() -> B) {
    for (windows, settings) in [(MIXED, LONG), (MIXED, LONG_CACHING), (ALL_WINDOWED, LONG_CACHING)] {
        let (engine, fresh) =
            (start(backend(), windows, settings), start(backend(), windows, Settings { chunk: 512, ..LONG }));
        let mut sequence = holding(&engine, &prompt(1, 500));
        for (turn, back) in (0..).zip([0, 1, 63, 64, 65, 130, 300, 20]) {
            let kept = sequence.tokens().len() - back;
            sequence.replace_from(kept, &prompt(turn, 37)).unwrap();
            let tokens = sequence.tokens().to_vec();
            let reply = generate(&mut sequence, request(turn, 70));
            assert_eq!(reply, ask(&fresh, (tokens.clone(), request(turn, 70))), "turn {turn}");
            sequence.rewind(tokens.len() + 2).unwrap();
            assert_eq!(generate(&mut sequence, request(turn, 5)), reply[2..7], "turn {turn}");
            sequence.rewind(tokens.len()).unwrap();
        }
        drop(sequence);
        assert_eq!(engine.stats().unwrap().pages_in_use, 0);
    }
}

fn shared_preempted_and_drafted_requests_have_the_bits_of_lone_ones<B: Backend>(backend: fn() -> B) {
    let job = |index: u64| {
        let draw = |salt, bound| (random::hash(index, salt) % bound) as usize;
        let tokens = [prompt(index % 2, draw(1, 300)), prompt(index + 2, 1 + draw(2, 60))].concat();
        (tokens, Request { marks: vec![draw(3, 300)], ..request(index, 100 + draw(4, 150)) })
    };
    let mut preemptions = 0;
    for (windows, cache_format) in
        [(MIXED, CacheFormat::Bf16), (MIXED, CacheFormat::Q8), (ALL_WINDOWED, CacheFormat::Bf16)]
    {
        let expected = alone(&start(backend(), windows, Settings { cache_format, ..LONG }), (0..8).map(job));
        let settings = Settings { context: Some(640), cache_format, ..LONG_CACHING };
        let roomy = start(backend(), windows, Settings { prefill_first: true, ..settings });
        for (engine, drafts) in [(roomy, None), (cramped(backend, windows, settings), Some(3))] {
            assert_eq!(together(&engine, (0..8).map(job)), expected);
            engine.fix_draft_tokens(drafts);
            assert_eq!(together(&engine, (0..8).map(job)), expected);
            let stats = engine.stats().unwrap();
            assert_eq!(stats.pages_in_use, 0);
            preemptions += stats.preemptions;
        }
    }
    assert!(preemptions > 0);
}
