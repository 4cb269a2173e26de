//! What `/metrics` reports.

use std::sync::Mutex;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use soliton_engine::Stats;

use crate::models::lock;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A name, its help, and where an engine keeps it.
type Reading<T> = (&'static str, &'static str, fn(&Stats) -> T);

const COUNTERS: [Reading<u64>; 9] = [
    ("prefill_tokens", "Prompt tokens that were computed", |s| s.prefill_rows),
    ("cached_tokens", "Prompt tokens that were found in the prefix cache", |s| s.cached_tokens),
    ("preemptions", "Sequences that gave up their pages because the cache was full", |s| s.preemptions),
    ("replays", "Chunks and steps that ran again because the helper failed", |s| s.replays),
    ("guessed_tokens", "Tokens that speculation proposed", |s| s.guessed_tokens),
    ("accepted_tokens", "Those of them that were right", |s| s.accepted_tokens),
    ("launches", "GPU launches, or runs of the CPU's pool", |s| s.counters.launches),
    ("kernel_compiles", "Misses of the GPU's kernel cache", |s| s.counters.kernel_compiles),
    ("plans_built", "Plans that were compiled and verified", |s| s.plans_built),
];

const GAUGES: [Reading<usize>; 7] = [
    ("model_loaded", "Models that are loaded", |_| 1),
    ("sequences_waiting", "Sequences in the engine's queue", |s| s.waiting),
    ("sequences_running", "Sequences in prefill or decoding", |s| s.running),
    ("pages_in_use", "Cache pages that sequences hold", |s| s.pages_in_use),
    ("pages_cached", "Cache pages that only the prefix cache holds", |s| s.pages_cached),
    ("pages_limit", "The most cache pages that fit", |s| s.pages_total),
    ("states_in_use", "Recurrent states that sequences hold", |s| s.states_in_use),
];

pub struct Metrics {
    registry: Registry,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub prompt_tokens: Counter,
    pub generated_tokens: Counter,
    pub cancelled: Counter,
    pub failed: Counter,
    pub swaps: Counter,
    pub loads: Counter,
    pub memory_reserved: Gauge,
    pub memory_limit: Gauge,
    pub places_taken: Gauge,
    responses: Family<[(&'static str, u16); 1], Counter>,
    counters: [Counter; COUNTERS.len()],
    gauges: [Gauge; GAUGES.len()],
    /// What the models that have been unloaded had counted.
    retired: Mutex<[u64; COUNTERS.len()]>,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("soliton");
        let r = &mut registry;
        let seconds = |least| Histogram::new(exponential_buckets(least, 2.0, 18));
        let count = Counter::default;
        Self {
            first_token: add(r, "time_to_first_token_seconds", "From a request's arrival", seconds(1e-3)),
            between_tokens: add(r, "time_between_tokens_seconds", "Within a sequence", seconds(125e-6)),
            prompt_tokens: add(r, "prompt_tokens", "Tokens in the prompts that were accepted", count()),
            generated_tokens: add(r, "generated_tokens", "Tokens in replies", count()),
            cancelled: add(r, "requests_cancelled", "Accepted requests whose client left", count()),
            failed: add(r, "requests_failed", "Accepted requests that ended in an error", count()),
            swaps: add(r, "weight_swaps", "Checkpoints that were swapped in", count()),
            responses: add(r, "responses", "HTTP responses, by status", Family::default()),
            loads: add(r, "model_loads", "Times that a model was loaded", count()),
            memory_reserved: add(r, "memory_reserved_bytes", "What the loaded models may take", Gauge::default()),
            memory_limit: add(r, "memory_limit_bytes", "What several models share, or 0 for one", Gauge::default()),
            places_taken: add(r, "places_taken", "Sequences that were accepted and have not ended", Gauge::default()),
            counters: COUNTERS.map(|(name, help, _)| add(r, name, help, count())),
            gauges: GAUGES.map(|(name, help, _)| add(r, name, help, Gauge::default())),
            retired: Mutex::default(),
            registry,
        }
    }

    pub fn responded(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    /// Takes the last counts of a model that is unloaded.
    pub fn retire(&self, stats: &Stats) {
        lock(&self.retired).iter_mut().zip(COUNTERS).for_each(|(retired, (.., read))| *retired += read(stats));
    }

    /// Sums over the models that are `loaded`.
    pub fn observe(&self, loaded: &[Stats]) {
        for ((counter, retired), (.., read)) in self.counters.iter().zip(&*lock(&self.retired)).zip(COUNTERS) {
            counter.inc_by((retired + loaded.iter().map(read).sum::<u64>()).saturating_sub(counter.get()));
        }
        for (gauge, (.., read)) in self.gauges.iter().zip(GAUGES) {
            gauge.set(loaded.iter().map(read).sum::<usize>() as i64);
        }
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
