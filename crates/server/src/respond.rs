//! From a job's events to an HTTP response: a stream, or one JSON object.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::api::Call;
use crate::error::{ApiError, Result, json_response};
use crate::host::blocking;
use crate::job::{self, Events, Visit};
use crate::limits;
use crate::reply::{Reply, Step};
use crate::service::Service;

/// Events that are already there join one write, up to about this many bytes.
const WRITE_BYTES: usize = 16 << 10;

/// One API's way to write a reply.
pub trait Writer: Send + 'static {
    const STREAM_TYPE: &str = "text/event-stream; charset=utf-8";

    fn whole(&self, reply: &Reply) -> Value;

    fn begin(&mut self, reply: &Reply, out: &mut Frames);

    /// `reply` already has the step. A choice's last step is the one after which it has a reason.
    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames);

    fn end(&mut self, reply: &Reply, out: &mut Frames);

    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Frames);

    fn keep_alive(&mut self, _: &Reply, out: &mut Frames) {
        out.raw(": keep-alive\n\n");
    }
}

/// Server-sent events, or lines, that wait to be written.
#[derive(Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    pub fn raw(&mut self, text: &str) {
        self.0.extend(text.as_bytes());
    }

    /// Compact JSON has no line break, so no text can end the event.
    pub fn data(&mut self, data: &Value) {
        self.raw("data: ");
        self.line(data);
        self.raw("\n");
    }

    pub fn line(&mut self, data: &Value) {
        serde_json::to_writer(&mut self.0, data).expect("a vector takes any JSON");
        self.raw("\n");
    }

    /// An event that is named for its `type`.
    pub fn typed(&mut self, data: &Value) {
        ["event: ", data["type"].as_str().unwrap_or_default(), "\n"].into_iter().for_each(|text| self.raw(text));
        self.data(data);
    }
}

fn cut_off() -> ApiError {
    ApiError::unavailable("the server stopped before the reply was complete")
}

/// Starts the call's job, and answers as the call asks.
pub async fn run<W: Writer>(service: Arc<Service>, call: Call<W>, visit: Visit) -> Result<Response> {
    let (Call { tasks, stream: streams, writer }, visit) = (call, Arc::new(visit));
    let reply = Reply::new(service.clone(), &tasks, visit.clone());
    let events = job::start(service, tasks, visit)?;
    if streams { Ok(stream(writer, reply, events)) } else { whole(writer, reply, events).await }
}

async fn whole(writer: impl Writer, mut reply: Reply, mut events: Events) -> Result<Response> {
    while let Some(event) = events.recv().await {
        let (choice, event) = event?;
        reply.apply(choice, event);
    }
    if !reply.is_complete() {
        return Err(cut_off());
    }
    blocking(move || Ok(json_response(&writer.whole(&reply)))).await
}

fn stream<W: Writer>(mut writer: W, reply: Reply, events: Events) -> Response {
    let mut out = Frames::default();
    writer.begin(&reply, &mut out);
    let stream = Stream { writer, reply, events: Some(events), out };
    let body = futures_util::stream::unfold(stream, |mut stream| async {
        stream.fill().await;
        let bytes = mem::take(&mut stream.out.0);
        (!bytes.is_empty()).then_some((Ok::<_, Infallible>(bytes), stream))
    });
    let headers = [(header::CONTENT_TYPE, W::STREAM_TYPE), (header::CACHE_CONTROL, "no-cache")];
    // nginx holds a stream back without this.
    (headers, [("x-accel-buffering", "no")], Body::from_stream(body)).into_response()
}

struct Stream<W> {
    writer: W,
    reply: Reply,
    /// `None` once the last frame is made.
    events: Option<Events>,
    out: Frames,
}

impl<W: Writer> Stream<W> {
    /// Waits until there is something to write, unless the stream is over.
    async fn fill(&mut self) {
        let Self { writer, reply, events, out } = self;
        let deadline = tokio::time::Instant::now() + limits::KEEP_ALIVE;
        while let Some(source) = events
            && (out.0.is_empty() || (!source.is_empty() && out.0.len() < WRITE_BYTES))
        {
            let Ok(event) = tokio::time::timeout_at(deadline, source.recv()).await else {
                return writer.keep_alive(reply, out);
            };
            match event {
                Some(Ok((choice, event))) => {
                    let step = reply.apply(choice, event);
                    writer.step(reply, &step, out);
                    continue;
                }
                Some(Err(error)) => writer.fail(reply, &error, out),
                None if reply.is_complete() => writer.end(reply, out),
                None => writer.fail(reply, &cut_off(), out),
            }
            *events = None;
        }
    }
}
