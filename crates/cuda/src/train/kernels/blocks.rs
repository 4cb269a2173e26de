//! The kernels of what some families add to Llama's blocks, and of mixtures of experts.

use soliton_plan::Error;

use super::kernel::{Kernel, source};
use crate::device::Device;

pub const FILES: [&str; 3] = ["train/blocks.cu", "train/experts.cu", "train/wide.cu"];

pub struct Blocks {
    pub sum: Kernel,
    pub normalise: Kernel,
    pub normalise_back: Kernel,
    pub normalise_back_gain: Kernel,
    pub add_sinks: Kernel,
    pub sinks_back: Kernel,
    pub gate_row: Kernel,
}

impl Blocks {
    pub fn load(device: &Device) -> Result<Self, Error> {
        let plain = |name| Kernel::plain(device, &source(FILES[0]), name);
        Ok(Self {
            sum: plain(c"sum_terms")?,
            normalise: plain(c"normalise")?,
            normalise_back: plain(c"normalise_back")?,
            normalise_back_gain: plain(c"normalise_back_gain")?,
            add_sinks: plain(c"add_sinks")?,
            sinks_back: plain(c"sinks_back")?,
            gate_row: plain(c"gate_row")?,
        })
    }
}

pub struct Experts {
    pub route: Kernel,
    pub route_back: Kernel,
    pub spread: Kernel,
    pub collect: Kernel,
}

impl Experts {
    pub fn load(device: &Device) -> Result<Self, Error> {
        let plain = |name| Kernel::plain(device, &source(FILES[1]), name);
        Ok(Self {
            route: plain(c"route")?,
            route_back: plain(c"route_back")?,
            spread: plain(c"spread")?,
            collect: plain(c"collect")?,
        })
    }
}

/// For heads over [`MAX_HEAD_DIM`](soliton_plan::train::MAX_HEAD_DIM): forwards, the queries' gradient, and the keys'.
pub fn wide_attention(device: &Device) -> Result<[Kernel; 3], Error> {
    let plain = |name| Kernel::plain(device, &source(FILES[2]), name);
    Ok([plain(c"attend_wide")?, plain(c"attend_wide_back_queries")?, plain(c"attend_wide_back_keys")?])
}
