//! What a vision tower has beyond an encoder of text. Its rows are a picture's patches, and it gives one row for each
//! square of neighbouring patches.

use std::sync::Arc;

use super::Sample;
use crate::{Graph, TensorSource, WeightId};

/// A picture's patches. Squares of `merge` by `merge` come in reading order, and so do the patches of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    pub down: usize,
    pub across: usize,
    pub merge: usize,
}

impl PatchGrid {
    pub fn patches(self) -> usize {
        self.down * self.across
    }

    /// The squares down and across.
    pub fn merged(self) -> [usize; 2] {
        [self.down / self.merge, self.across / self.merge]
    }

    pub fn squares(self) -> usize {
        self.patches() / self.merge.pow(2)
    }

    /// A patch's row and column.
    pub fn place(self, patch: usize) -> [usize; 2] {
        let (square, within) = (patch / self.merge.pow(2), patch % self.merge.pow(2));
        let squares_across = self.across / self.merge;
        [
            square / squares_across * self.merge + within / self.merge,
            square % squares_across * self.merge + within % self.merge,
        ]
    }

    /// One of the four entries of a square table that a patch lies between, and its share, when the table's corners are
    /// stretched to the picture's.
    pub(super) fn corner(self, patch: usize, side: usize, corner: usize) -> (usize, f32) {
        let along = |place: usize, count: usize, step: usize| {
            let exact = place as f32 * (side - 1) as f32 / (count - 1).max(1) as f32;
            ((exact as usize + step).min(side - 1), 1.0 - (exact.fract() - step as f32).abs())
        };
        let [row, column] = self.place(patch);
        let (row, row_share) = along(row, self.down, corner / 2);
        let (column, column_share) = along(column, self.across, corner % 2);
        (row * side + column, row_share * column_share)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub grid: PatchGrid,
    /// Red, green and blue of each pixel of exactly those patches, line by line.
    pub rgb: Vec<u8>,
}

/// How pixels become rows: a patch's reds line by line, its greens, its blues, and zeros up to [`Self::width`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Patching {
    /// The pixels along a patch.
    pub size: usize,
    /// See [`PatchGrid`].
    pub merge: usize,
    /// A channel's number is its byte times `scale`, plus `offset`.
    pub scale: [f32; 3],
    pub offset: [f32; 3],
}

impl Patching {
    pub fn bytes(&self) -> usize {
        3 * self.size.pow(2)
    }

    /// Products take whole groups of 8 columns.
    pub fn width(&self) -> usize {
        self.bytes().next_multiple_of(8)
    }

    /// Where a patch starts in [`Pixels::rgb`], and the bytes from one line to the next.
    pub fn origin(&self, grid: PatchGrid, patch: usize) -> [usize; 2] {
        let ([row, column], line) = (grid.place(patch), 3 * self.size * grid.across);
        [self.size * (row * line + 3 * column), line]
    }

    pub fn fill(&self, pixels: &Pixels, patch: usize, row: &mut [f32]) {
        let [start, line] = self.origin(pixels.grid, patch);
        let (numbers, padding) = row.split_at_mut(self.bytes());
        for (index, numbers) in numbers.chunks_mut(self.size).enumerate() {
            let (channel, y) = (index / self.size, index % self.size);
            for (number, &byte) in numbers.iter_mut().zip(pixels.rgb[start + y * line + channel..].iter().step_by(3)) {
                *number = f32::from(byte) * self.scale[channel] + self.offset[channel];
            }
        }
        padding.fill(0.0);
    }
}

/// Which of a head's pairs turn with a patch's row, and which with its column. Each axis has every frequency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axes {
    /// The head's halves pair up. The row turns the first pairs, and the column the rest.
    Shared,
    /// Each half is a head of its own. The column turns the first, and the row the second.
    Halves,
}

impl Axes {
    /// Where the row's pairs and the column's start in a head, and how far on their partners are.
    pub fn layout(self, head_dim: usize) -> ([usize; 2], usize) {
        match self {
            Self::Shared => ([0, head_dim / 4], head_dim / 2),
            Self::Halves => ([head_dim / 2, 0], head_dim / 4),
        }
    }
}

/// How the rows of a square of patches become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merging {
    SideBySide,
    Mean,
}

/// A merged row `x` becomes `(factor * x - mean) * gain`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge {
    pub merging: Merging,
    /// The rows in a square.
    pub count: usize,
    pub factor: f32,
    /// The mean and the gain, if there are any.
    pub standard: Option<[WeightId; 2]>,
}

/// The least and the most of a product's input, and of its output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clips {
    pub input: [f32; 2],
    pub output: [f32; 2],
}

pub struct Tower {
    pub graph: Arc<Graph>,
    pub weights: Box<dyn TensorSource>,
    /// How the language model takes its rows: see [`Grid::sections`](crate::Grid::sections) and
    /// [`Picture::bidirectional`](crate::Picture::bidirectional).
    pub sections: Option<[usize; 2]>,
    pub bidirectional: bool,
}

/// A run of placeholders in a prompt, which stands for one sample's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// In the prompt's tokens.
    pub offset: usize,
    /// Two tiles with one key have the same pixels and the same tower.
    pub key: [u8; 32],
    pub grid: PatchGrid,
}

/// An image in a prompt, which need not be decoded if its tiles' rows are known.
#[derive(Clone)]
pub struct Shown {
    pub tower: Arc<Tower>,
    pub tiles: Vec<Tile>,
    /// One for each tile, or what is wrong with the image's file.
    pub samples: Arc<dyn Fn() -> Result<Vec<Sample>, String> + Send + Sync>,
}
