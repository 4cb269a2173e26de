//! Fitting a model, and sharing its cache.

use crate::*;

/// Settings whose cap leaves room for exactly `pages` pages.
fn capped(pages: u64) -> Settings {
    const ROOMY: u64 = 32 << 20;
    let settings = Settings { memory_cap: Some(ROOMY), ..SETTINGS };
    let fit = *start(settings).unwrap().fit();
    Settings { memory_cap: Some(ROOMY - (fit.pages as u64 - pages) * fit.footprint.page), ..settings }
}

#[test]
fn the_default_context_is_the_models_or_what_fits() {
    assert_eq!(engine().fit().context, 400);
    assert_eq!(start(capped(3)).unwrap().fit().context, 192);
}

#[test]
fn too_little_memory_is_refused_with_the_sizes_and_a_remedy() {
    let refusal = |settings| match start(settings) {
        Err(Error::OutOfMemory(text)) => text,
        other => panic!("{:?}", other.err()),
    };
    let text = refusal(Settings { memory_cap: Some(1000), ..SETTINGS });
    assert!(text.contains("of weights") && text.contains("allows 1.0 kB") && text.contains("smaller model"), "{text}");
    let text = refusal(Settings { context: Some(300), ..capped(3) });
    assert!(text.contains("for 300 positions") && text.contains("lower --context to 192"), "{text}");
}

#[test]
fn the_cache_grows_on_demand_and_pages_come_back() {
    let engine = engine();
    assert_eq!(engine.stats().unwrap().cache_bytes, 0);
    for seed in 0..3 {
        let mut sequence = holding(&engine, &prompt(seed, 130));
        generate(&mut sequence, request(seed, 5));
        assert_eq!(engine.stats().unwrap().pages_in_use, 3);
    }
    let stats = engine.stats().unwrap();
    assert_eq!((stats.pages_in_use, stats.cache_bytes), (0, 4 * engine.fit().footprint.page));
}

#[test]
fn an_idle_sequence_that_lost_its_pages_goes_on_with_the_same_bits() {
    let expected = generate(&mut holding(&engine(), &prompt(1, 70)), request(1, 40));
    let engine = start(capped(3)).unwrap();
    let mut idle = holding(&engine, &prompt(1, 70));
    generate(&mut idle, request(1, 20));
    let mut other = holding(&engine, &prompt(2, 150));
    generate(&mut other, request(2, 5));
    assert_eq!(generate(&mut idle, request(1, 20)), expected[20..]);
    assert_eq!(engine.stats().unwrap().prefill_rows, 70 + 150 + 70);
}

#[test]
fn a_request_waits_until_the_cache_has_room_for_it() {
    let jobs = || [1, 2].map(|seed| (prompt(seed, 100), request(seed, 10)));
    let engine = start(Settings { prefill_first: true, ..capped(3) }).unwrap();
    assert_eq!(together(&engine, jobs()), alone(&self::engine(), jobs()));
    let stats = engine.stats().unwrap();
    assert_eq!((stats.widest_launch, stats.preemptions, stats.prefill_rows), (1, 0, 200));
}

#[test]
fn a_prompt_that_must_wait_evicts_nobody() {
    let engine = start(capped(6)).unwrap();
    let mut idle = holding(&engine, &prompt(1, 20));
    generate(&mut idle, request(1, 2));
    // The second needs 3 pages and 2 to spare, and the first leaves it 4 at most.
    together(&engine, [(prompt(2, 100), request(2, 10)), (prompt(3, 150), request(3, 2))]);
    generate(&mut idle, request(1, 2));
    let stats = engine.stats().unwrap();
    assert_eq!((stats.prefill_rows, stats.widest_launch), (20 + 100 + 150, 1));
}

#[test]
fn a_prompt_that_must_wait_for_pages_takes_nobodys_state() {
    let setup = Setup::new(lone_cpu, Shape::hybrid());
    let engine = setup.start(setup.cramped(SETTINGS, 2));
    assert_eq!((engine.fit().pages, engine.fit().states), (9, 5));
    let mut idle = [1, 2, 3, 4].map(|seed| holding(&engine, &prompt(seed, 20)));
    let mut go_on = || idle.iter_mut().for_each(|idle| drop(generate(idle, request(1, 2))));
    go_on();
    // Each needs 5 pages, and the one state that is left.
    together(&engine, [(prompt(5, 300), request(2, 10)), (prompt(6, 300), request(3, 2))]);
    go_on();
    assert_eq!(engine.stats().unwrap().prefill_rows, 4 * 20 + 2 * 300);
}

#[test]
fn weights_move_to_the_host_to_make_room_for_the_context() {
    let spilling = |settings| start(Settings { host_memory: Some(u64::MAX), ..settings }).unwrap();
    assert_eq!(spilling(SETTINGS).fit().footprint.offloaded, 0);
    let engine = spilling(capped(5));
    assert!(engine.fit().footprint.offloaded > 0 && engine.fit().context == 400, "{:?}", engine.fit());
    let score = |engine: &Engine| holding(engine, &prompt(1, 1)).score(&prompt(2, 80)).unwrap();
    for (spilt, whole) in score(&engine).into_iter().zip(score(&self::engine())) {
        assert!((spilt - whole).abs() < 0.02, "{spilt} against {whole}");
    }
}

#[test]
fn a_model_that_the_host_cannot_hold_either_is_refused() {
    let refusal = start(Settings { host_memory: Some(1000), ..capped(5) }).err();
    assert!(matches!(&refusal, Some(Error::OutOfMemory(text)) if text.contains("host has 1.0 kB free")), "{refusal:?}");
}
