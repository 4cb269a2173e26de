//! The plan compiler and its verifier.

mod compile;
mod encode;
mod experts;
mod generate;
mod gradients;
mod oracle;
mod pages;
mod properties;
mod split;
mod train;
mod two_lanes;
mod values;
