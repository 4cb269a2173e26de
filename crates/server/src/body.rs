//! Receiving a request's body, within the limits on time and memory.

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::host::blocking;
use crate::limits;
use crate::models::{Models, Served};
use crate::service::Front;

/// Receives a body of at most that many `values`, opens the model that it names, and reads it off the async threads.
pub async fn prepare<T: Send + 'static>(
    models: &Arc<Models>,
    body: Body,
    values: usize,
    read: impl FnOnce(&Models, Served, &mut Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (mut unread, mut opened) = ((receive_in_time(models, body).await?, read), None);
    loop {
        let (shared, turn) = (models.clone(), models.preparing.clone().acquire_owned().await);
        let attempt = blocking(move || {
            let (_turn, (received, read)) = (turn, unread);
            let mut fields = Fields::parse(&received.0, values)?;
            let name = fields.model();
            // Parsed, a body takes many times the memory. So one that must wait for its model is parsed again.
            let Some(served) = opened.or_else(|| shared.ready(name)) else {
                return Ok(Err((name.to_owned(), (received, read))));
            };
            drop(received);
            read(&shared, served, &mut fields).inspect(|_| fields.finish()).map(Ok)
        });
        match attempt.await? {
            Ok(done) => return Ok(done),
            Err((name, rest)) => (unread, opened) = (rest, Some(models.open(name).await?)),
        }
    }
}

/// As [`prepare`], for a body whose reader needs no model.
pub async fn read_fields<T: Send + 'static>(
    front: &Front,
    body: Body,
    read: impl FnOnce(&mut Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let received = receive_in_time(front, body).await?;
    let turn = front.preparing.clone().acquire_owned().await;
    blocking(move || {
        let (_turn, (bytes, _held)) = (turn, received);
        let mut fields = Fields::parse(&bytes, limits::CHAT_VALUES)?;
        read(&mut fields).inspect(|_| fields.finish())
    })
    .await
}

async fn receive_in_time(service: &Front, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let given_up = async {
        _ = service.draining.subscribe().wait_for(|&draining| draining).await;
        sleep(limits::FAREWELL_TIME).await;
    };
    let received = tokio::select! {
        received = timeout(limits::BODY_TIME, receive(service, body)) => received,
        () = given_up => return Err(ApiError::unavailable("the server is stopping, and the body has not arrived")),
    };
    received.map_err(|_| {
        let message = format!("the body took longer than the limit of {:?}", limits::BODY_TIME);
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
    })?
}

/// A share of [`limits::HELD_BYTES`].
pub fn room(service: &Front, bytes: usize) -> Result<OwnedSemaphorePermit> {
    service.body_room.clone().try_acquire_many_owned(u32::try_from(bytes).unwrap_or(u32::MAX)).map_err(|_| {
        let message = format!("other requests hold {} MiB of bodies; try again soon", limits::HELD_BYTES >> 20);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })
}

/// The permit is for the bytes. It is taken as they come, so a slow client holds only what it has sent.
async fn receive(service: &Front, mut body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let (mut bytes, mut held) = (Vec::new(), room(service, 0)?);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| ApiError::invalid(format_args!("the body did not arrive whole: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > limits::BODY_BYTES {
            return Err(too_large(body));
        }
        match room(service, data.len()) {
            Ok(more) => held.merge(more),
            Err(error) => {
                discard(body);
                return Err(error);
            }
        }
        bytes.extend_from_slice(&data);
    }
    Ok((bytes, held))
}

pub fn too_large(body: Body) -> ApiError {
    discard(body);
    let message = format!("the body is larger than the limit of {} MiB; shorten it", limits::BODY_BYTES >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

/// Most clients send a whole body before they read, and would see a reset connection in place of a refusal.
pub fn discard(mut body: Body) {
    tokio::spawn(timeout(limits::DISCARD_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
}
