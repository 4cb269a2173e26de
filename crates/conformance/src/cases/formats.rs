//! The cases of the formats with grids, and of those made of small floats.

use soliton_graph::Format;

use super::{Table, Test};
use crate::Block::{Attention, FeedForward};
use crate::Shape;

/// Over its group's cases, each format takes every place in a layer. The one that names a case is its tied embedding.
pub(super) fn all() -> Table {
    use Format::*;
    let layer = Shape { blocks: vec![Attention, FeedForward], vocab: 131, ..Shape::small() };
    let broad =
        |mix: &[Format]| Shape { width: 256, inner: 512, mix: mix.into(), ..layer.clone() }.with_heads(8, 2, 32);
    let turned = |mix: &[Format], first: Format| {
        let mut mix = mix.to_vec();
        while mix[0] != first {
            mix.rotate_left(1);
        }
        mix
    };
    let grids = [Iq3S, Iq3Xxs, Iq2S, Iq2Xs, Iq2Xxs, Iq1S, Iq1M];
    let tied_grid = |first| Shape { tied: true, ..broad(&turned(&grids, first)) };
    // Rows of one and a quarter blobs.
    let minifloats = |first| Shape { width: 320, inner: 192, ..broad(&turned(&[Nvfp4, ScaledNvfp4, Fp8], first)) };
    let tied_minifloat = |first| Shape { tied: true, ..minifloats(first) };
    vec![
        ("quantised/iq3_s", tied_grid(Iq3S), Test::Format),
        ("quantised/iq3_xxs", tied_grid(Iq3Xxs), Test::Format),
        ("quantised/iq2_s", tied_grid(Iq2S), Test::Format),
        ("quantised/iq2_xs", tied_grid(Iq2Xs), Test::Format),
        ("quantised/iq2_xxs", tied_grid(Iq2Xxs), Test::Format),
        ("quantised/iq1_s", tied_grid(Iq1S), Test::Format),
        ("quantised/iq1_m", tied_grid(Iq1M), Test::Format),
        ("quantised/nvfp4", tied_minifloat(Nvfp4), Test::Format),
        ("quantised/scaled_nvfp4", tied_minifloat(ScaledNvfp4), Test::Format),
        ("quantised/fp8", tied_minifloat(Fp8), Test::Format),
        ("quantised/bits-among-8-grids", broad(&grids), Test::Among(8)),
        ("quantised/bits-among-8-minifloats", minifloats(Fp8), Test::Among(8)),
        ("quantised/bits-among-32-grids", broad(&grids), Test::Among(32)),
    ]
}
