//! Training data, the training loop and its checkpoints.
//!
//! This crate is internal to Soliton, and its API may change in any release. It knows no back end, and leaves the
//! terminal, signals and `exec` to its [`Host`].

#![forbid(unsafe_code)]

mod arena;
mod checkpoint;
pub mod data;
mod defaults;
mod draft;
mod error;
mod eval;
mod export;
mod fault;
mod fingerprint;
mod fit;
mod folder;
mod guard;
mod host;
mod metrics;
mod plot;
mod preference;
mod ranks;
mod reference;
mod request;
mod run;
mod sample;
mod settings;
mod setup;
mod step;
mod weights;

pub use checkpoint::Point;
pub use error::{Error, Result};
pub use eval::{Evaluation, evaluate};
pub use fault::Fault;
pub use fit::Shape;
pub use host::{Host, Outcome, Progress, Report, Restarts};
pub use metrics::{Curves, Metrics, Rewards};
pub use ranks::{ProcessGroup, follow};
pub use request::{Choices, Limits, Memory, Request};
pub use run::{dry_run, train};
pub use sample::Sample;
pub use settings::{Schedule, Settings};
pub use setup::Setup;
pub use step::Score;
