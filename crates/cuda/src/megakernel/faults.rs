//! Faults planted in a program's tasks end in an error, and never hang the GPU.

use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use soliton_conformance::{Block, Mixture, Shape};
use soliton_graph::{Format, TokenId};
use soliton_plan::{Backend, Counters, DecodeRow, Dispatch, Error, Launch, Mode, PageId, StateId};

use super::Program;
use super::task::{Kind, Linear, Routed, Task};
use crate::quant::Packing;
use crate::{Cuda, Options};

/// Tests take turns, since another's kernel would keep this one's workers from being resident.
pub(super) fn turn() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    GPU.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Its FFN is Q6_K and the rest is Q4_K.
fn quantised() -> Shape {
    let mix = vec![Format::Q4K, Format::Q6K, Format::Q4K];
    Shape { width: 256, inner: 1280, mix, ..Shape::small() }.with_heads(8, 2, 32)
}

/// Two layers, in which a row chooses three experts.
fn mixture() -> Shape {
    Shape { blocks: [Block::Attention, Block::Experts].repeat(2), mixture: Mixture::of(8, 3), ..Shape::small() }
}

/// Decodes three tokens of equal rows, after `plant` has had each task.
fn decode(shape: Shape, options: Options, rows: usize, plant: impl Fn(&mut Task)) -> Result<Counters, Error> {
    let _turn = turn();
    let model = shape.model();
    let mut cuda = Cuda::new(options.clone())?;
    let weights = cuda.load_weights(&model.graph, &model.weights)?;
    let mut cache = cuda.new_cache(&model.graph)?;
    cuda.grow_cache(&mut cache, rows)?;

    let mut program = Program::new(cuda.device(), &options, cuda.plan(&model.graph, Mode::Decode { rows })?, &weights)?;
    let mut tasks = program.tasks(&weights);
    tasks.iter_mut().for_each(plant);
    program.upload(tasks.into_iter().collect())?;

    let pages: Vec<_> = (0..rows).map(PageId::from_index).collect();
    let row = |pages| DecodeRow::new(TokenId(1), 0, pages, StateId(0));
    let rows: Vec<_> = pages.chunks(1).map(row).collect();
    let launch = Launch { rows: &rows, steps: 3 };
    program.run(&weights, &cache, &launch, None, None, &mut |_| ControlFlow::Continue(()))?;
    Ok(cuda.counters())
}

/// The loader sizes a linear task's pages by its blobs, and the consumers by its format. Q4_K has four groups in a
/// page and Q6_K two, so this makes them disagree on the tasks whose weights are Q6_K.
fn disagree(task: &mut Task, loader_brings_more: bool) {
    let linear: &mut Linear = bytemuck::cast_mut(&mut task.body);
    if task.kind != Kind::Linear as u8 || linear.formats[0] != Packing::of(Format::Q6K).id {
        return;
    }
    let other = Packing::of(Format::Q4K);
    if loader_brings_more {
        linear.formats = [other.id; 2];
    } else {
        linear.blob_bytes = [other.blob_bytes; 2];
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_disagreement_between_loader_and_consumers_ends_in_an_error() {
    // A single worker has no other to notice that it is stuck, and a short queue stops the loader sooner.
    let settings = [(1, Dispatch::Queued), (1, Dispatch::Claimed), (3, Dispatch::Queued)];
    for (portable, rows) in [(false, 1), (true, 1), (false, 3)] {
        for (workers, dispatch) in settings {
            let options = Options {
                workers: Some(workers),
                dispatch: Some(dispatch),
                portable,
                stall_deadline: Duration::from_millis(200),
                ..Options::default()
            };
            decode(quantised(), options.clone(), rows, |_| {}).unwrap();
            for more in [false, true] {
                let outcome = decode(quantised(), options.clone(), rows, |task| disagree(task, more));
                let named =
                    matches!(&outcome, Err(Error::Stalled(report)) if report.contains("disagreed on the pages"));
                assert!(named, "{options:?}, {rows} rows, more pages {more}: {outcome:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_route_that_never_comes_ends_in_an_error() {
    for (portable, rows, dispatch) in
        [(false, 1, Dispatch::Queued), (true, 1, Dispatch::Claimed), (false, 3, Dispatch::Claimed)]
    {
        let stall_deadline = Duration::from_millis(200);
        let options = Options { dispatch: Some(dispatch), portable, stall_deadline, ..Options::default() };
        let outcome = decode(mixture(), options, rows, |task| {
            if task.kind == Kind::Routed as u8 {
                bytemuck::cast_mut::<_, Routed>(&mut task.body).load_threshold += 1;
            }
        });
        assert!(matches!(&outcome, Err(Error::Stalled(report)) if report.contains("experts_gate_up")), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_expert_that_several_rows_chose_is_counted_once_in_each_step() {
    for rows in [1, 3] {
        assert_eq!(decode(mixture(), Options::default(), rows, |_| {}).unwrap().experts_read, 3 * 2 * 3);
    }
}

/// The emulator's launches are over when they return, so there the kernel's own deadline always comes first.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_host_gives_up_on_a_kernel_that_does_not_end() {
    let options = Options {
        stall_deadline: Duration::from_secs(2),
        token_deadline: Duration::from_millis(300),
        ..Options::default()
    };
    let outcome = decode(quantised(), options, 1, |task| task.threshold += 1);
    assert!(matches!(&outcome, Err(Error::Stalled(report)) if report.contains("gave no token")), "{outcome:?}");
}
