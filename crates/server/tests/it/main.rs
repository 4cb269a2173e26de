//! The server on loopback, with the tiny fixtures. Their weights are random, and each byte is a token.

mod agents;
mod client_tools;
mod encoders;
mod images;
mod infill;
mod protocol;
mod rig;
mod staying_up;
mod weights;
