mod adapters;
mod bad_input;
mod checkpoints;
mod conversations;
mod convert;
mod encoders;
mod experts;
mod families;
mod gguf;
mod gguf_file;
#[cfg(feature = "hub")]
mod gguf_hub;
mod gguf_refused;
mod gpt_oss;
#[cfg(feature = "hub")]
mod hub;
mod images;
#[cfg(feature = "hub")]
mod mock_hub;
mod mtp;
mod overwritten;
mod quantised;
mod qwen3_5;
#[cfg(feature = "hub")]
mod revisions;
mod streams;
mod support;
mod templates;
mod tokenizers;
