//! The bound on what may run or wait for one model.

use std::sync::Arc;

use axum::http::StatusCode;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};
use crate::service::Front;

pub struct Places {
    free: Arc<Semaphore>,
    capacity: usize,
    /// What takes a place, in the plural.
    unit: &'static str,
    /// Over all models.
    gauge: Gauge,
}

pub struct Taken(Option<OwnedSemaphorePermit>, Gauge);

impl Places {
    pub fn new(front: &Front, unit: &'static str) -> Self {
        let (capacity, gauge) = (front.config.max_sequences, front.metrics.places_taken.clone());
        Self { free: Arc::new(Semaphore::new(capacity)), capacity, unit, gauge }
    }

    pub fn take(&self, count: usize) -> Result<Taken> {
        let permit = self.free.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let Self { capacity, unit, .. } = self;
            let message = format!("the queue is full, at {capacity} {unit}; try again soon, or raise --max-queue");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        self.gauge.inc_by(count as i64);
        Ok(Taken(Some(permit), self.gauge.clone()))
    }
}

impl Drop for Taken {
    /// The places are free by the time that the gauge says so.
    fn drop(&mut self) {
        let count = self.0.take().map_or(0, |permit| permit.num_permits());
        self.1.dec_by(count as i64);
    }
}
