//! GGUF files, as llama.cpp's tools write them. Their metadata is translated into what a transformers
//! checkpoint would hold, so that one piece of code serves both.

pub mod architecture;
pub mod config;
pub mod factors;
mod header;
pub mod mtp;
pub mod names;
mod ollama;
mod outline;
pub mod parts;
mod read;
pub mod splitting;
pub mod types;
pub mod vocabulary;
mod weights;
pub mod writer;

pub use header::Header;
#[cfg(feature = "hub")]
pub use read::check;
pub use read::{Model, map_parts, outline};
