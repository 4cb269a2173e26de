//! How an encoder's jobs share batches, on a device that runs one only when the test lets it.

use std::sync::{Arc, mpsc};

use soliton_engine::{Batcher, Error};
use soliton_graph::encoder::{Pooling, Sample};
use soliton_graph::{Format, Graph, RandomWeights, Scope, TensorSource, TokenId};
use soliton_plan::encode::{Device, Program, Verified};
use soliton_plan::{Counters, Element};

/// A sample of this token gives NaN, and one of the next fails the device.
const POISON: u32 = 98;

/// Hands over each batch's first tokens, which are also its results. The channel has no room, so that waits.
struct Stepped {
    batches: mpsc::SyncSender<Vec<u32>>,
    started: mpsc::Sender<()>,
}

impl Device for Stepped {
    fn name(&self) -> String {
        "stepped".into()
    }

    fn activations(&self) -> Element {
        Element::F32
    }

    fn rounds_inputs(&self, _: Format) -> bool {
        false
    }

    fn batch_rows(&self) -> usize {
        8
    }

    fn load(self: Box<Self>, _: Verified, _: &dyn TensorSource) -> Result<Box<dyn Program>, soliton_plan::Error> {
        Ok(self)
    }
}

impl Program for Stepped {
    fn counters(&self) -> Counters {
        Counters::default()
    }

    fn encode(&mut self, batch: &[&Sample]) -> Result<Vec<Vec<f32>>, soliton_plan::Error> {
        let firsts: Vec<_> = batch.iter().map(|sample| sample.tokens[0].0).collect();
        let _ = self.started.send(());
        if self.batches.send(firsts.clone()).is_err() || firsts.contains(&(POISON + 1)) {
            return Err(soliton_plan::Error::Device("it failed".into()));
        }
        Ok(firsts.into_iter().map(|id| vec![if id == POISON { f32::NAN } else { id as f32 }]).collect())
    }
}

/// Samples of `rows` tokens each.
fn samples(ids: impl IntoIterator<Item = u32>, rows: usize) -> Vec<Sample> {
    ids.into_iter().map(|id| Sample::new(vec![TokenId(id); rows])).collect()
}

/// Runs `test` while the device is busy with an earlier job, so that all the jobs that it submits wait together.
fn while_busy(test: impl FnOnce(&Batcher, &dyn Fn(usize) -> Vec<Vec<u32>>)) {
    let mut graph = Graph::new();
    let x = graph.embedding(Scope::root().get("tokens"), 100, 8);
    let x = graph.layer_norm(x, Scope::root().get("norm"), 1e-5);
    graph.pool(x, Pooling::Mean);
    let ((batches, taken), (started, has_started)) = (mpsc::sync_channel(0), mpsc::channel());
    let weights = RandomWeights { seed: 0, format: Format::F32 };
    let batcher = Batcher::start(Box::new(Stepped { batches, started }), &Arc::new(graph), &weights, 12, None).unwrap();
    let _earlier = batcher.submit(samples([0], 1)).unwrap();
    has_started.recv().unwrap();
    test(&batcher, &move |count| taken.iter().skip(1).take(count).collect());
}

#[test]
fn waiting_jobs_share_batches_and_a_short_one_passes_a_long_one() {
    while_busy(|batcher, next| {
        let corpus = batcher.submit(samples(10..16, 2)).unwrap();
        let query = batcher.submit(samples([20], 2)).unwrap();
        let long = batcher.submit(samples([30], 12)).unwrap();
        assert_eq!(next(3), [vec![10, 20, 11, 12], vec![30], vec![13, 14, 15]]);
        assert_eq!(corpus.wait().unwrap().concat(), [10.0, 11.0, 12.0, 13.0, 14.0, 15.0]);
        assert_eq!([query, long].map(|job| job.wait().unwrap()), [[[20.0]], [[30.0]]]);
        assert_eq!(batcher.stats().prefill_rows, 27);
    });
}

#[test]
fn a_dropped_an_unfit_or_a_poisoned_job_leaves_the_others_alone() {
    while_busy(|batcher, next| {
        drop(batcher.submit(samples([10], 2)).unwrap());
        for unfit in [samples([100], 1), samples([1], 13)] {
            assert!(matches!(batcher.submit(unfit), Err(Error::Input(_))));
        }
        let [poisoned, sound, empty] =
            [vec![POISON], vec![20], vec![]].map(|ids| batcher.submit(samples(ids, 1)).unwrap());
        assert_eq!(next(1), [[POISON, 20]]);
        assert!(matches!(poisoned.wait(), Err(Error::Model(_))));
        assert_eq!((sound.wait(), empty.wait()), (Ok(vec![vec![20.0]]), Ok(vec![])));
    });
}

#[test]
fn a_failed_device_is_lost_to_every_later_job() {
    while_busy(|batcher, next| {
        let first = batcher.submit(samples([POISON + 1], 1)).unwrap();
        next(1);
        let lost = first.wait().unwrap_err();
        assert_eq!((batcher.lost(), &lost), (Some(lost.clone()), &Error::Lost("it failed".into())));
        assert_eq!(batcher.submit(samples([1], 1)).unwrap().wait(), Err(lost));
    });
}
