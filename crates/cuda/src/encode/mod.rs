//! Encoders: each step is launched whole on one stream, and the host waits once for a batch.
//!
//! Matrices and activations are bf16. The residual, the result and every sum are f32. The products are prefill's, with
//! no split of K, and attention is training's forward pass.

mod kernels;
pub mod params;
mod program;
mod steps;
mod tower;

#[cfg(test)]
pub use self::kernels::variants;
pub use self::program::CudaEncoder;
