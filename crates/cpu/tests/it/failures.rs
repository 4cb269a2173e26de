use std::time::Duration;

use soliton_conformance::{Shape, dropped_signal, fingerprint};
use soliton_cpu::{Cpu, Options};
use soliton_graph::{Home, Sampling, TokenId};
use soliton_plan::{Backend, Bindings, Chunk, Dispatch, Error, Mode, Outputs, PageId, Split, StateId};

use crate::{DISPATCHES, cpu, options};

#[test]
fn a_dropped_signal_ends_in_a_report_of_what_each_worker_waited_for() {
    for dispatch in DISPATCHES {
        for workers in [1, 2, 24] {
            let mut cpu =
                cpu(Options { stall_deadline: Some(Duration::from_millis(10)), ..options(workers, dispatch) });
            let report = dropped_signal(&mut cpu).unwrap();
            assert!(report.contains("waited for event"), "{report}");
        }
    }
}

#[test]
fn tasks_that_outlast_the_deadline_are_not_a_stall() {
    let model = Shape::small().model();
    let expected = fingerprint(&mut cpu(options(1, Dispatch::Claimed)), &model).unwrap();
    for dispatch in DISPATCHES {
        let mut cpu = cpu(Options { stall_deadline: Some(Duration::from_micros(1)), ..options(8, dispatch) });
        assert!(fingerprint(&mut cpu, &model).unwrap() == expected);
    }
}

#[test]
fn a_join_that_outlasts_the_deadline_is_not_a_stall() {
    for dispatch in DISPATCHES {
        let mut cpu = cpu(Options { stall_deadline: Some(Duration::from_micros(1)), ..options(8, dispatch) });
        let outcomes: Vec<_> = soliton_conformance::run(&mut cpu, |name| name.starts_with("offloaded/")).collect();
        assert!(!outcomes.is_empty() && outcomes.iter().all(|outcome| outcome.result.is_ok()), "{outcomes:?}");
    }
}

#[test]
fn a_split_plan_is_refused_a_missing_or_small_mailbox_and_a_chunk_that_it_cannot_cut() {
    let helped = Home::Host { helped_in_decode: true, helped_in_prefill: true };
    let (shape, mut cpu) = (Shape { ranges: vec![(32, helped)], ..Shape::small() }, cpu(options(2, Dispatch::Claimed)));
    let model = shape.model();
    let weights = cpu.load_weights(&model.graph, &model.weights).unwrap();
    let mut cache = cpu.new_cache(&model.graph).unwrap();
    for (split, rows, reason) in
        [(Split::Plain, None, "no mailbox"), (Split::Plain, Some(1), "no mailbox"), (Split::Wavefront, Some(2), "cut")]
    {
        let plan = cpu.plan_split(&model.graph, Mode::Prefill { rows: 2 }, split).unwrap();
        let program = &mut cpu.prepare(plan, &weights).unwrap();
        let mailbox = rows.map(|rows| cpu.new_mailbox(rows, shape.width).unwrap());
        let bindings =
            Bindings { program, weights: &weights, cache: &mut cache, mailbox: mailbox.as_ref(), trace: None };
        let chunk = Chunk::first(&[TokenId(1); 2], &[], StateId(0), Outputs::None);
        assert!(matches!(cpu.prefill(bindings, &chunk), Err(Error::Device(message)) if message.contains(reason)));
    }
}

#[test]
fn states_that_do_not_fit_or_do_not_exist_are_an_error() {
    let mut cpu = cpu(options(1, Dispatch::Claimed));
    let mut cache = cpu.new_cache(&Shape::hybrid().model().graph).unwrap();
    assert!(matches!(cpu.grow_states(&mut cache, usize::MAX / 2), Err(Error::OutOfMemory(_))));
    cpu.grow_states(&mut cache, 1).unwrap();
    assert!(matches!(cpu.copy_state(&mut cache, StateId(0), StateId(1)), Err(Error::Device(_))));
}

#[test]
fn a_panic_in_a_kernel_is_an_error_and_the_pool_runs_again() {
    let model = Shape::small().model();
    for dispatch in DISPATCHES {
        // Only the abort can release the other workers in time.
        let mut cpu = cpu(Options { stall_deadline: Some(Duration::from_secs(86_400)), ..options(8, dispatch) });
        let weights = cpu.load_weights(&model.graph, &model.weights).unwrap();
        let mut cache = cpu.new_cache(&model.graph).unwrap();
        cpu.grow_cache(&mut cache, 1).unwrap();
        let plan = cpu.plan(&model.graph, Mode::Prefill { rows: 1 }).unwrap();
        let mut program = cpu.prepare(plan, &weights).unwrap();
        let mut prefill = |page| {
            let outputs = Outputs::Sample(Sampling::GREEDY);
            let pages = [page];
            let chunk = Chunk::first(&[TokenId(1)], &pages, StateId(0), outputs);
            cpu.prefill(
                Bindings { program: &mut program, weights: &weights, cache: &mut cache, mailbox: None, trace: None },
                &chunk,
            )
        };
        let before = prefill(PageId(0)).unwrap();
        assert!(matches!(prefill(PageId(9)), Err(Error::Device(message)) if message.contains("kernel failed")));
        assert_eq!(prefill(PageId(0)).unwrap(), before);
    }
}

#[test]
fn an_impossible_worker_count_is_refused_with_the_remedy() {
    for workers in [0, usize::MAX] {
        let refusal = Cpu::new(options(workers, Dispatch::Claimed)).err();
        assert!(matches!(refusal, Some(Error::Unavailable(message)) if message.contains("--workers")));
    }
}

#[test]
fn a_cache_larger_than_memory_is_an_error() {
    let mut cpu = cpu(options(1, Dispatch::Claimed));
    let mut cache = cpu.new_cache(&Shape::small().model().graph).unwrap();
    assert!(matches!(cpu.grow_cache(&mut cache, usize::MAX / 2), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_plan_for_another_pool_is_refused() {
    let model = Shape::small().model();
    let plan = cpu(options(3, Dispatch::Queued)).plan(&model.graph, Mode::Decode { rows: 1 }).unwrap();
    let mut other = cpu(options(2, Dispatch::Queued));
    let weights = other.load_weights(&model.graph, &model.weights).unwrap();
    assert!(matches!(other.prepare(plan, &weights), Err(Error::Device(_))));
}
