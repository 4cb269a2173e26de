//! Sequences with adapters of their own.

use soliton_conformance::random_lora;
use soliton_engine::Adapter;
use soliton_graph::{Lora, LowRank};

use crate::*;

on_each_device!(each_request_has_its_own_bits_in_a_batch_with_drafts_and_the_prefix_cache);

fn load(engine: &Engine, shape: &Shape, seed: u64) -> Adapter {
    engine.load_adapter(random_lora(&shape.model().graph, seed, 8, 1)).unwrap()
}

/// The replies to one prompt, which start together, and how many of its tokens each found cached.
fn replies(engine: &Engine, adapters: &[Option<Adapter>]) -> Vec<(Vec<Generated>, usize)> {
    let hold = engine.hold();
    let start = |adapter: &Option<Adapter>| {
        let mut sequence = holding(engine, &prompt(1, 70));
        sequence.set_adapter(adapter.clone()).unwrap();
        sequence.into_generation(request(1, 8)).unwrap()
    };
    let streams: Vec<_> = adapters.iter().map(start).collect();
    drop(hold);
    streams
        .into_iter()
        .map(|mut stream| (stream.by_ref().map(Result::unwrap).collect(), stream.cached_tokens()))
        .collect()
}

fn each_request_has_its_own_bits_in_a_batch_with_drafts_and_the_prefix_cache<B: Backend>(backend: fn() -> B) {
    for shape in [Shape::small(), Shape { mtp: Some(soliton_conformance::Block::FeedForward), ..Shape::hybrid() }] {
        let setup = Setup::new(backend, shape);
        let adapters =
            |engine: &Engine| [None, Some(load(engine, &setup.shape, 1)), Some(load(engine, &setup.shape, 2))];
        let engine = setup.start(SETTINGS);
        let alone = adapters(&engine).map(|adapter| replies(&engine, &[adapter]).remove(0).0);
        assert!(alone[0] != alone[1] && alone[1] != alone[2]);

        let engine = setup.start(Settings { prefill_first: true, ..CACHING });
        let adapters = adapters(&engine);
        assert_eq!(replies(&engine, &adapters), alone.clone().map(|reply| (reply, 0)));
        assert!(engine.stats().unwrap().widest_launch >= 3);
        engine.fix_draft_tokens(Some(2));
        assert_eq!(replies(&engine, &adapters), alone.map(|reply| (reply, 64)));
    }
}

#[test]
fn a_sequence_that_changes_its_adapter_keeps_nothing_of_the_old_one() {
    let engine = engine();
    let adapter = Some(load(&engine, &Shape::small(), 1));
    let mut sequence = holding(&engine, &prompt(1, 70));
    generate(&mut sequence, request(1, 8));
    sequence.rewind(70).unwrap();
    sequence.set_adapter(adapter.clone()).unwrap();
    assert_eq!(generate(&mut sequence, request(1, 8)), replies(&engine, std::slice::from_ref(&adapter))[0].0);
    assert!(matches!(self::engine().sequence().set_adapter(adapter), Err(Error::Input(_))));
}

#[test]
fn under_a_cap_adapters_have_the_room_that_was_kept_for_them() {
    let lora = || random_lora(&Shape::small().model().graph, 1, 8, 1);
    let bytes = engine().load_adapter(lora()).unwrap().bytes();
    let engine = start(Settings { memory_cap: Some(32 << 20), adapter_bytes: bytes, ..SETTINGS }).unwrap();
    let first = engine.load_adapter(lora()).unwrap();
    assert!(matches!(engine.load_adapter(lora()), Err(Error::OutOfMemory(text)) if text.contains("--adapter-memory")));
    let mut sequence = holding(&engine, &prompt(1, 5));
    sequence.set_adapter(Some(first)).unwrap();
    generate(&mut sequence, request(1, 2));
    sequence.set_adapter(None).unwrap();
    engine.load_adapter(lora()).unwrap();
}

#[test]
fn what_only_a_merged_adapter_can_do_is_refused_by_name() {
    let graph = Shape::small().model().graph;
    let refusal = |lora| engine().load_adapter(lora).unwrap_err().to_string();
    assert!(refusal(random_lora(&graph, 1, 257, 1)).contains("its rank is 257"));
    let table = LowRank { rank: 1, a: vec![0.0; 64], b: vec![0.0; 300] };
    assert!(refusal(Lora([(graph.embedding_table(), table)].into())).contains("it adapts embedding"));
}
