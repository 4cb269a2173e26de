//! The sizes that each family's processor gives an image. A size is a height and a width.

use image::RgbImage;
use soliton_graph::encoder::{PatchGrid, Patching, Pixels};

use super::resize::{Filter, resize};

/// Idefics3 never makes an image longer.
const MAX_TILED_SIDE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Sizing {
    /// Idefics3's: the longer side becomes `longest`. If it `splits`, tiles of `side` cover that, and one more has the
    /// whole.
    Tiles { longest: usize, side: usize, splits: bool },
    /// Qwen's: as near to its own size as these bounds on the pixels allow.
    Area { least: usize, most: usize },
    /// Gemma's: as large as this many tokens allow.
    Tokens(usize),
}

/// How one image becomes samples.
#[derive(Clone, Debug)]
pub struct Layout {
    /// It takes each in turn, and is then split.
    sizes: Vec<[usize; 2]>,
    /// The tiles down and across. Zeros, if the whole is the only sample.
    pub tiles: [usize; 2],
    /// Of each tile, and of the whole that follows them.
    tile_size: [usize; 2],
    pub grid: PatchGrid,
}

impl Sizing {
    /// The same rule, giving an image at most `tokens` placeholders, or the fewest that the rule can.
    pub fn within(self, tokens: usize, patching: &Patching) -> Self {
        let square = patching.size * patching.merge;
        match self {
            Self::Tiles { longest, side, splits } => {
                let tiles = tokens / (side / square).pow(2);
                Self::Tiles { longest: longest.min(tiles.saturating_sub(1).isqrt().max(1) * side), side, splits }
            }
            Self::Area { least, most } => {
                let limit = tokens.saturating_mul(square.pow(2));
                Self::Area { least: least.min(limit), most: most.min(limit) }
            }
            Self::Tokens(most) => Self::Tokens(most.min(tokens)),
        }
    }

    pub fn layout(self, size: [usize; 2], patching: &Patching) -> Layout {
        let square = patching.size * patching.merge;
        let (sizes, tiles, tile_size) = match self {
            Self::Tiles { longest, side, splits } => {
                let fitted = fit_longest(size, longest);
                let tiles = if splits { tiles_over(fitted, side) } else { [1, 1] };
                let sizes = vec![fitted, tiles.map(|count| count * side)];
                (sizes, if tiles == [1, 1] { [0, 0] } else { tiles }, [side, side])
            }
            Self::Area { least, most } => whole(near_own_size(size, square, least, most), square),
            Self::Tokens(tokens) => whole(filling(size, square, tokens), square),
        };
        let [down, across] = tile_size.map(|side| side / patching.size);
        Layout { sizes, tiles, tile_size, grid: PatchGrid { down, across, merge: patching.merge } }
    }
}

fn whole(squares: [usize; 2], square: usize) -> (Vec<[usize; 2]>, [usize; 2], [usize; 2]) {
    let size = squares.map(|count| count * square);
    (vec![size], [0, 0], size)
}

/// The size of the same shape whose longer side is `long`, with `round` applied to its shorter side. The order of the
/// divisions is transformers', since a quotient may fall just short of a whole number.
fn with_long_side([height, width]: [usize; 2], long: usize, round: impl Fn(usize) -> usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => [round((long as f64 / aspect) as usize).max(1), long],
        false => [long, round((long as f64 * aspect) as usize).max(1)],
    }
}

fn fit_longest(size: [usize; 2], longest: usize) -> [usize; 2] {
    let size = with_long_side(size, longest, |short| short.next_multiple_of(2));
    if longest > MAX_TILED_SIDE { with_long_side(size, MAX_TILED_SIDE, |short| short) } else { size }
}

fn tiles_over(size: [usize; 2], side: usize) -> [usize; 2] {
    with_long_side(size, size[0].max(size[1]).next_multiple_of(side), |short| short).map(|it| it.div_ceil(side))
}

/// In squares.
fn near_own_size(size: [usize; 2], square: usize, least: usize, most: usize) -> [usize; 2] {
    let (area, unit) = ((size[0] * size[1]) as f64, square as f64);
    let nearest = size.map(|side| (side as f64 / unit).round_ties_even() as usize);
    let squares = match nearest[0] * nearest[1] * square.pow(2) {
        pixels if pixels > most => size.map(|side| (side as f64 / (area / most as f64).sqrt() / unit) as usize),
        pixels if pixels < least => {
            size.map(|side| (side as f64 * (least as f64 / area).sqrt() / unit).ceil() as usize)
        }
        _ => nearest,
    };
    // A sliver keeps one square across, so its length gives way.
    let ([down, across], most) = (squares.map(|count| count.max(1)), most / square.pow(2));
    if down > across { [down.min(most / across).max(1), across] } else { [down, across.min(most / down).max(1)] }
}

/// In squares.
fn filling([height, width]: [usize; 2], square: usize, tokens: usize) -> [usize; 2] {
    let factor = ((tokens * square.pow(2)) as f64 / (height * width) as f64).sqrt();
    match [height, width].map(|side| (factor * side as f64 / square as f64) as usize) {
        [0, _] => [1, (width / height).clamp(1, tokens)],
        [_, 0] => [(height / width).clamp(1, tokens), 1],
        squares => squares,
    }
}

impl Layout {
    pub fn samples(&self) -> usize {
        self.tiles[0] * self.tiles[1] + 1
    }

    pub fn cut(&self, image: RgbImage, filter: Filter, patch: usize) -> Vec<Pixels> {
        let image = self.sizes.iter().fold(image, |image, &size| resize(image, size, filter));
        // What is left beyond the last whole patch is not seen.
        let pixels = |image: &RgbImage, top: usize, left: usize| {
            let lines = image.chunks(3 * image.width() as usize).skip(top).take(patch * self.grid.down);
            let lines: Vec<_> = lines.map(|line| &line[3 * left..][..3 * patch * self.grid.across]).collect();
            Pixels { grid: self.grid, rgb: lines.concat() }
        };
        let ([down, across], [height, width]) = (self.tiles, self.tile_size);
        let tiles = (0..down * across).map(|tile| pixels(&image, tile / across * height, tile % across * width));
        let mut samples: Vec<_> = tiles.collect();
        samples.push(pixels(&resize(image, self.tile_size, filter), 0, 0));
        samples
    }
}
