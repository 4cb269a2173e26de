//! Choices that change speed and no result. They were measured on an H100. `kernels/megakernel/tuning.cuh` has the
//! kernel's.

use soliton_graph::{Format, Home, WeightId};
use soliton_plan::Plan;

use crate::device::Device;
use crate::quant::Packing;

/// From this width of the residual on, a layer's weights take far longer than its hand-overs.
const LARGE_WIDTH: usize = 3072;

pub fn is_small(plan: &Plan) -> bool {
    // The residual is the first buffer.
    plan.buffers[0].width < LARGE_WIDTH
}

/// The share of memory's peak bandwidth that the prefetchers ask for.
fn prefetch_share(plan: &Plan, formats: usize) -> Option<f64> {
    let batched = plan.target.rows > 1;
    let narrow_weights =
        formats & !(Packing::DENSE.bit() | Packing::TWELVE.bit() | Packing::of(Format::Q8_0).bit()) != 0;
    match (batched, is_small(plan), narrow_weights) {
        // It takes 3% off a batch of 32.
        (true, _, _) => Some(0.92),
        // Memory is not the limit, so it would only delay hand-overs.
        (false, true, _) => None,
        // It takes 2% off Qwen3-8B.
        (false, false, false) => Some(0.92),
        // Bound by hand-overs, which wait behind whatever memory has queued.
        (false, false, true) => Some(0.83),
    }
}

/// The nanoseconds that a prefetcher allows for 16 KB, if it pays. It has been measured only on Hopper, and it would
/// read host memory twice. A kernel for experts has none.
pub fn prefetch_pace(device: &Device, plan: &Plan, formats: usize, workers: usize) -> Option<u32> {
    let graph = &plan.graph;
    let resident = (0..graph.weights().len()).all(|index| graph.home(WeightId::from_index(index)) == Home::Device);
    let dense = graph.expert_stacks().next().is_none();
    let share = prefetch_share(plan, formats).filter(|_| device.arch.sm == 90 && resident && dense)?;
    Some((16384e9 * workers as f64 / (share * device.info.peak_bandwidth as f64)) as u32)
}
