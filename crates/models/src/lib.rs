//! Checkpoints and text: model families, safetensors, GGUF, tokenizers, chat templates and the hub.
//!
//! This crate is internal to Soliton and has no stable API; use the `soliton` library. It knows
//! nothing of devices. Hugging Face's transformers is the reference for what each file means.

mod adapter;
mod checkpoint;
mod convert;
mod encoder;
mod error;
mod family;
mod files;
mod generation;
mod gguf;
#[cfg(feature = "hub")]
pub mod hub;
mod interleaved;
mod layout;
mod locate;
mod mapped;
mod modelfile;
mod mtp;
pub mod ollama;
mod platform;
mod preview;
mod quantise;
mod rope;
mod scaled;
mod settings;
mod summary;
mod text;
mod tuning;
mod vision;
mod weights;

pub use adapter::{Adapter, AdapterSummary, Baseline, Factors, Precision, Rounding, TokenRows};
pub use checkpoint::{Checkpoint, Progress};
pub use convert::Conversion;
pub use encoder::{EncoderCheckpoint, Framing, Reading, Task, Unfit};
pub use error::{Error, Result};
pub use locate::{locate, modelfile_of};
pub use modelfile::Modelfile;
pub use preview::{EncoderPreview, Preview};
pub use summary::Summary;
pub use text::{CallStyle, Conversation, Dialect, MARK, Message, REPLY_TAGS, Role, ThinkStyle, Tool, ToolCall};
pub use text::{Chat, ChatTemplate, Detokenizer, Placement, StopFilter, ThinkTags, Tokenizer, message};
pub use text::{Gap, Infill};
pub use tuning::initial_lora_a;
pub use vision::{Image, Marks, Processor, Vision};
