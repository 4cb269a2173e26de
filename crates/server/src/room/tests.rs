//! The room, with models that only count their bytes.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::*;

struct Fake(u64, Arc<AtomicU64>);

impl Drop for Fake {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Ordering::SeqCst);
    }
}

impl Running for Fake {
    fn stats(&self) -> Stats {
        Stats::default()
    }

    fn lost(&self) -> Option<Error> {
        None
    }

    fn device(&self) -> &str {
        "cpu"
    }
}

struct Bench {
    room: Arc<Room>,
    tenants: Vec<Arc<Tenant>>,
    taken: Arc<AtomicU64>,
}

impl Bench {
    fn new(bytes: u64, sizes: &[u64]) -> Self {
        let tenant = |&bytes| Arc::new(Tenant { name: format!("{bytes}"), bytes, pinned: false });
        let room = Room::new(Some(bytes), None, Arc::new(Metrics::new()));
        Self { room, tenants: sizes.iter().map(tenant).collect(), taken: Arc::default() }
    }

    /// A load fails if it would break the cap.
    async fn lease(&self, index: usize) -> Lease {
        let (bytes, cap, taken) = (self.tenants[index].bytes, self.room.bytes.unwrap(), self.taken.clone());
        let start = move || match taken.fetch_add(bytes, Ordering::SeqCst) + bytes {
            total if total <= cap => Ok(Arc::new(Fake(bytes, taken)) as _),
            total => Err(format!("{total} bytes are taken")),
        };
        self.room.lease(&self.tenants[index], None, start).await.unwrap()
    }

    fn loaded(&self) -> Vec<usize> {
        (0..self.tenants.len()).filter(|&index| self.room.resident(&self.tenants[index]).is_some()).collect()
    }
}

#[tokio::test]
async fn the_least_recently_used_goes_unless_it_is_busy_or_would_not_help() {
    let bench = Bench::new(21, &[1, 10, 10, 10]);
    for index in [0, 1, 2, 1, 3] {
        bench.lease(index).await;
    }
    assert_eq!(bench.loaded(), [0, 1, 3]);
    let _busy = bench.lease(1).await;
    bench.lease(3).await;
    bench.lease(2).await;
    assert_eq!(bench.loaded(), [0, 1, 2]);
}

#[tokio::test]
async fn a_busy_model_finishes_and_its_later_requests_wait_their_turn() {
    let bench = Bench::new(10, &[10, 10]);
    let running = bench.lease(0).await;
    let (mut other, mut later) = (pin!(bench.lease(1)), pin!(bench.lease(0)));
    assert!((&mut other).now_or_never().is_none() && (&mut later).now_or_never().is_none());
    assert_eq!(bench.loaded(), [0]);
    drop(running);
    let other = other.await;
    assert!((&mut later).now_or_never().is_none());
    drop(other);
    later.await;
    assert_eq!(bench.loaded(), [0]);
}

#[tokio::test]
async fn a_request_that_leaves_the_queue_opens_the_model_that_it_closed() {
    let bench = Bench::new(10, &[10, 10]);
    let _running = bench.lease(0).await;
    let (mut other, mut later) = (Box::pin(bench.lease(1)), pin!(bench.lease(0)));
    assert!((&mut other).now_or_never().is_none() && (&mut later).now_or_never().is_none());
    drop(other);
    assert!(later.now_or_never().is_some());
}

#[tokio::test]
async fn a_load_that_fails_or_panics_fails_only_its_own_requests() {
    let bench = Bench::new(20, &[10, 10]);
    let failures: [Start; 2] = [Box::new(|| Err("no weights".into())), Box::new(|| panic!("on purpose"))];
    for start in failures {
        let (failed, _served) = tokio::join!(bench.room.lease(&bench.tenants[0], None, start), bench.lease(1));
        assert!(failed.err().unwrap().message.starts_with("cannot load 10"));
    }
    bench.lease(0).await;
    assert_eq!(bench.loaded(), [0, 1]);
}

#[tokio::test]
async fn clients_that_never_pause_are_all_served_within_the_cap() {
    let bench = &Bench::new(12, &[1, 2, 5, 7, 7, 12]);
    let client = |seed: u64| async move {
        for turn in 0..200 {
            let choice = soliton_graph::random::hash(seed, turn) as usize;
            let _lease = bench.lease(choice % bench.tenants.len()).await;
            for _ in 0..choice % 5 {
                tokio::task::yield_now().await;
            }
        }
    };
    join_all((0..16).map(client)).await;
    assert!(bench.room.ledger().queue.is_empty() && bench.room.metrics.loads.get() > 6);
}
