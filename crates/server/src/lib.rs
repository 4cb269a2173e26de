//! Serves models over the APIs of OpenAI, Anthropic and Ollama.
//!
//! This crate is internal to Soliton and has no stable API; use the `soliton` library.
//!
//! A file in `api` reads a body into a `job`, off the async threads. The job runs as a task of its own, which never
//! waits for its client. Its events build a `reply`, and the same file writes that: as it grows, or once at the end.
//! The crate knows no back end; a [`Loader`] starts its engines.

#![forbid(unsafe_code)]

mod access;
mod adapter;
mod api;
mod body;
pub mod chat;
mod encoding;
mod error;
mod fields;
mod host;
mod job;
mod limits;
mod listen;
mod metrics;
mod models;
mod page;
mod places;
mod reply;
mod respond;
mod room;
mod routes;
mod service;

pub use access::host_name;
pub use adapter::AdapterSource;
pub use host::Loader;
pub use models::{Catalog, Offer, Opened, untagged};
pub use service::{Config, Ending, Server};
