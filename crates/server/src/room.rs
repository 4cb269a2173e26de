//! The device's memory, and which models are in it.
//!
//! Requests wait in one queue. One for a loaded model gets a [`Lease`] at once. The first for any other makes room: it
//! unloads idle models, the least recently used first, and closes busy ones to later requests until they are idle. So
//! no request that has started is dropped, and none waits for ever. One model loads at a time.

use std::any::Any;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use soliton_engine::{Error, Stats};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::spawn_blocking;

use crate::error::{ApiError, Result};
use crate::metrics::Metrics;

/// A model on the device. Dropping it waits until its memory is free. No method may wait.
pub trait Running: Any + Send + Sync {
    fn stats(&self) -> Stats;

    fn lost(&self) -> Option<Error>;

    fn device(&self) -> &str;
}

/// It blocks, and its error is one line.
type Start = Box<dyn FnOnce() -> Result<Arc<dyn Running>, String> + Send>;

/// A model, loaded or not. Two are the same only if they are one allocation.
pub struct Tenant {
    pub name: String,
    /// All that it may take when it is loaded, which is at most the room's.
    pub bytes: u64,
    /// Whether it can never be unloaded.
    pub pinned: bool,
}

pub struct Room {
    /// `None` if there is only one model.
    bytes: Option<u64>,
    /// How long an idle model stays, unless a request says.
    stay: Duration,
    ledger: Mutex<Ledger>,
    changed: Notify,
    lost: watch::Sender<Option<String>>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct Ledger {
    seats: Vec<Seat>,
    queue: Vec<Waiter>,
}

/// A model that has its memory.
struct Seat {
    tenant: Arc<Tenant>,
    phase: Phase,
    leases: usize,
    /// When a lease was last given or given back.
    used: Instant,
    stay: Duration,
    /// The model that waits for this memory.
    closed_for: Option<Arc<Tenant>>,
}

enum Phase {
    Loading,
    Loaded(Arc<dyn Running>),
    Unloading,
}

struct Waiter {
    tenant: Arc<Tenant>,
    start: Option<Start>,
    stay: Option<Duration>,
    reply: oneshot::Sender<Result<Lease>>,
}

/// What follows a change once the ledger is unlocked, since a lease locks it as it drops.
enum Action {
    Answer(oneshot::Sender<Result<Lease>>, Result<Lease>),
    Load(Arc<Tenant>, Start),
    Unload(Arc<Tenant>, Arc<dyn Running>, String),
}

/// Keeps a model loaded. Drop what was cloned from it first.
pub struct Lease {
    /// Declared first, so that the seat has the last reference by the time that it can be unloaded.
    running: Arc<dyn Running>,
    _release: Release,
}

struct Release(Arc<Room>, Arc<Tenant>);

/// A loaded model, as `/api/ps` shows it.
pub struct Resident {
    pub bytes: u64,
    pub device: String,
    pub requests: usize,
    /// Until it is unloaded, if no more requests come.
    pub remaining: Duration,
}

impl Seat {
    fn running(&self) -> Option<&Arc<dyn Running>> {
        match &self.phase {
            Phase::Loaded(running) => Some(running),
            Phase::Loading | Phase::Unloading => None,
        }
    }

    fn expiry(&self) -> Option<Instant> {
        let is_idle = self.running().is_some() && self.leases == 0;
        self.used.checked_add(self.stay).filter(|_| is_idle && !self.tenant.pinned)
    }

    fn is_closed_for(&self, tenant: &Arc<Tenant>) -> bool {
        self.closed_for.as_ref().is_some_and(|other| Arc::ptr_eq(other, tenant))
    }
}

impl Ledger {
    fn seat(&mut self, tenant: &Arc<Tenant>) -> Option<&mut Seat> {
        self.seats.iter_mut().find(|seat| Arc::ptr_eq(&seat.tenant, tenant))
    }

    fn take_waiters(&mut self, tenant: &Arc<Tenant>) -> Vec<Waiter> {
        self.queue.extract_if(.., |waiter| Arc::ptr_eq(&waiter.tenant, tenant)).collect()
    }

    /// The seats to give up for `lacking` more bytes, with none that the others make needless.
    fn victims(&self, lacking: u64) -> Vec<usize> {
        let bytes = |victims: &[usize]| victims.iter().map(|&seat| self.seats[seat].tenant.bytes).sum::<u64>();
        let mut victims = Vec::from_iter((0..self.seats.len()).filter(|&seat| self.seats[seat].running().is_some()));
        // Those that are closed already come before other busy ones, so that the choice holds while they drain.
        victims.sort_by_key(|&seat| {
            let Seat { leases, closed_for, used, .. } = &self.seats[seat];
            (*leases > 0, closed_for.is_none(), *used)
        });
        for spared in (0..victims.len()).rev() {
            if bytes(&victims) - bytes(&victims[spared..=spared]) >= lacking {
                victims.remove(spared);
            }
        }
        victims
    }
}

impl Room {
    pub fn new(bytes: Option<u64>, idle: Option<Duration>, metrics: Arc<Metrics>) -> Arc<Self> {
        let (stay, lost) = (idle.unwrap_or(Duration::MAX), watch::Sender::new(None));
        metrics.memory_limit.set(bytes.unwrap_or(0) as i64);
        Arc::new(Self { bytes, stay, ledger: Mutex::default(), changed: Notify::new(), lost, metrics })
    }

    /// For a model that was loaded before the server started.
    pub fn adopt(&self, tenant: &Arc<Tenant>, running: Arc<dyn Running>) {
        self.metrics.loads.inc();
        self.ledger().seats.push(self.new_seat(tenant, Phase::Loaded(running)));
    }

    /// Waits until the model is loaded, which `start` does if need be. A `stay` holds until it is next unloaded.
    pub async fn lease(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        stay: Option<Duration>,
        start: impl FnOnce() -> Result<Arc<dyn Running>, String> + Send + 'static,
    ) -> Result<Lease> {
        /// A request that leaves the queue may have closed a model to others.
        struct Leaving<'a>(&'a Arc<Room>);

        impl Drop for Leaving<'_> {
            fn drop(&mut self) {
                self.0.change(|_, _| ());
            }
        }

        let _leaving = Leaving(self);
        let (reply, answer) = oneshot::channel();
        let waiter = Waiter { tenant: tenant.clone(), start: Some(Box::new(start)), stay, reply };
        self.change(|ledger, _| ledger.queue.push(waiter));
        answer.await.unwrap_or_else(|_| Err(ApiError::unavailable("the server is stopping")))
    }

    /// Unloads the model once its requests have ended.
    pub fn dismiss(self: &Arc<Self>, tenant: &Arc<Tenant>) {
        self.change(|ledger, _| ledger.seat(tenant).into_iter().for_each(|seat| seat.stay = Duration::ZERO));
    }

    pub fn resident(&self, tenant: &Arc<Tenant>) -> Option<Resident> {
        let mut ledger = self.ledger();
        let seat = ledger.seat(tenant)?;
        let device = seat.running()?.device().into();
        let stay = if tenant.pinned { Duration::MAX } else { seat.stay };
        let remaining = seat.expiry().map_or(stay, |expiry| expiry.saturating_duration_since(Instant::now()));
        Some(Resident { bytes: tenant.bytes, device, requests: seat.leases, remaining })
    }

    pub fn is_empty(&self) -> bool {
        self.ledger().seats.iter().all(|seat| seat.running().is_none())
    }

    /// Brings the metrics up to date, without waiting for a model or loading one.
    pub fn measure(&self) {
        let ledger = self.ledger();
        self.metrics.observe(&Vec::from_iter(ledger.seats.iter().filter_map(|seat| Some(seat.running()?.stats()))));
        self.metrics.memory_reserved.set(ledger.seats.iter().map(|seat| seat.tenant.bytes as i64).sum());
    }

    /// Turns an engine's error into a request's, and notes a lost device.
    pub fn failed(&self, error: Error) -> ApiError {
        if let Error::Lost(reason) = &error {
            self.lost.send_replace(Some(reason.clone()));
        }
        error.into()
    }

    /// Notices a loss that reached no request, because its client had left.
    pub fn check(&self) -> Result<()> {
        let lost = self.ledger().seats.iter().find_map(|seat| seat.running()?.lost());
        lost.map_or(Ok(()), |error| Err(self.failed(error)))
    }

    /// Waits until the device is lost, and says why.
    pub async fn lost(&self) -> String {
        let mut lost = self.lost.subscribe();
        let reason = lost.wait_for(Option::is_some).await.expect("the sender is in self");
        reason.clone().unwrap_or_default()
    }

    /// It sets no timer while every model is busy, unloaded or to stay.
    pub async fn unload_when_idle(self: Arc<Self>) {
        loop {
            let next = self.ledger().seats.iter().filter_map(Seat::expiry).min();
            match next {
                Some(time) if tokio::time::timeout_at(time.into(), self.changed.notified()).await.is_err() => {
                    self.change(|_, _| ());
                }
                Some(_) => {}
                None => self.changed.notified().await,
            }
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new_seat(&self, tenant: &Arc<Tenant>, phase: Phase) -> Seat {
        Seat { tenant: tenant.clone(), phase, leases: 0, used: Instant::now(), stay: self.stay, closed_for: None }
    }

    /// Every change goes through here, and is followed by all that it makes possible.
    fn change(self: &Arc<Self>, edit: impl FnOnce(&mut Ledger, &mut Vec<Action>)) {
        let (mut ledger, mut actions) = (self.ledger(), Vec::new());
        edit(&mut ledger, &mut actions);
        self.serve_queue(&mut ledger, &mut actions);
        let now = Instant::now();
        for seat in ledger.seats.iter_mut().filter(|seat| seat.expiry().is_some_and(|expiry| expiry <= now)) {
            actions.extend(self.unload(seat, "until the next request, since it is idle".into()));
        }
        drop(ledger);
        self.changed.notify_one();
        for action in actions {
            let room = self.clone();
            match action {
                Action::Answer(reply, answer) => drop(reply.send(answer)),
                Action::Load(tenant, start) => drop(spawn_blocking(move || room.load(&tenant, start))),
                Action::Unload(tenant, running, why) => drop(spawn_blocking(move || room.free(&tenant, running, &why))),
            }
        }
    }

    fn serve_queue(self: &Arc<Self>, ledger: &mut Ledger, actions: &mut Vec<Action>) {
        let is_loading = ledger.seats.iter().any(|seat| matches!(seat.phase, Phase::Loading));
        // The model that is next to load.
        let mut next = None;
        for mut waiter in mem::take(&mut ledger.queue).into_iter().filter(|waiter| !waiter.reply.is_closed()) {
            match ledger.seat(&waiter.tenant) {
                Some(seat) if seat.running().is_some() && !next.as_ref().is_some_and(|it| seat.is_closed_for(it)) => {
                    actions.extend(self.grant(seat, waiter));
                    continue;
                }
                None if next.is_none() && !is_loading => {
                    next = Some(waiter.tenant.clone());
                    if self.make_room(ledger, &waiter.tenant, actions) {
                        ledger.seats.iter_mut().for_each(|seat| seat.closed_for = None);
                        ledger.seats.push(self.new_seat(&waiter.tenant, Phase::Loading));
                        actions.extend(waiter.start.take().map(|start| Action::Load(waiter.tenant.clone(), start)));
                    }
                }
                _ => {}
            }
            ledger.queue.push(waiter);
        }
    }

    /// Whether there is room already.
    fn make_room(&self, ledger: &mut Ledger, tenant: &Arc<Tenant>, actions: &mut Vec<Action>) -> bool {
        let lacking = |counts: fn(&Seat) -> bool| {
            let taken: u64 = ledger.seats.iter().filter(|seat| counts(seat)).map(|seat| seat.tenant.bytes).sum();
            self.bytes.map_or(0, |bytes| (taken + tenant.bytes.min(bytes)).saturating_sub(bytes))
        };
        if lacking(|_| true) == 0 {
            return true;
        }
        for victim in ledger.victims(lacking(|seat| seat.running().is_some())) {
            let seat = &mut ledger.seats[victim];
            seat.closed_for = Some(tenant.clone());
            if seat.leases == 0 {
                actions.extend(self.unload(seat, format!("to make room for {}", tenant.name)));
            }
        }
        false
    }

    fn grant(self: &Arc<Self>, seat: &mut Seat, waiter: Waiter) -> Option<Action> {
        let lease = Lease { running: seat.running()?.clone(), _release: Release(self.clone(), waiter.tenant) };
        seat.leases += 1;
        seat.used = Instant::now();
        seat.stay = waiter.stay.unwrap_or(seat.stay);
        Some(Action::Answer(waiter.reply, Ok(lease)))
    }

    fn unload(&self, seat: &mut Seat, why: String) -> Option<Action> {
        let running = seat.running()?.clone();
        seat.phase = Phase::Unloading;
        self.metrics.retire(&running.stats());
        // A model that has failed unseen takes the news with it.
        running.lost().map(|error| self.failed(error));
        Some(Action::Unload(seat.tenant.clone(), running, why))
    }

    fn free(self: &Arc<Self>, tenant: &Arc<Tenant>, running: Arc<dyn Running>, why: &str) {
        drop(running);
        tracing::info!("unloaded {} {why}", tenant.name);
        self.change(|ledger, _| ledger.seats.retain(|seat| !Arc::ptr_eq(&seat.tenant, tenant)));
    }

    /// All who wait for the model get it, whoever came between them, so a load serves as many as it can.
    fn load(self: &Arc<Self>, tenant: &Arc<Tenant>, start: Start) {
        match catch_unwind(AssertUnwindSafe(start)).unwrap_or_else(|_| Err("a fault in Soliton; see its log".into())) {
            Ok(running) => {
                tracing::info!("loaded {}", tenant.name);
                self.metrics.loads.inc();
                self.change(|ledger, actions| {
                    let waiters = ledger.take_waiters(tenant);
                    let seat = ledger.seat(tenant).expect("a seat stays while it loads");
                    (seat.phase, seat.used) = (Phase::Loaded(running), Instant::now());
                    actions.extend(waiters.into_iter().filter_map(|waiter| self.grant(seat, waiter)));
                });
            }
            Err(problem) => {
                let error = ApiError::unavailable(format_args!("cannot load {}: {problem}", tenant.name));
                tracing::error!("{}", error.message);
                self.change(|ledger, actions| {
                    ledger.seats.retain(|seat| !Arc::ptr_eq(&seat.tenant, tenant));
                    let refuse = |waiter: Waiter| Action::Answer(waiter.reply, Err(error.clone()));
                    actions.extend(ledger.take_waiters(tenant).into_iter().map(refuse));
                });
            }
        }
    }
}

impl Lease {
    /// `T` is what the tenant's `start` makes.
    pub fn get<T: Running>(&self) -> &T {
        (&*self.running as &dyn Any).downcast_ref().expect("a model is always of one kind")
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.0.change(|ledger, _| {
            let seat = ledger.seat(&self.1).expect("a seat stays while it is leased");
            seat.leases -= 1;
            seat.used = Instant::now();
        });
    }
}

#[cfg(test)]
mod tests;
