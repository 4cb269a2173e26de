//! Rows of a prompt that a vision tower made, and what they change in a language model's equations.

use std::ops::Range;
use std::sync::Arc;

/// Rows that take the place of tokens' embeddings. Any other table is still looked up by the tokens under them.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    /// Pictures with one key are equal in all else, so it stands for them in the prefix cache.
    pub key: [u8; 32],
    /// Row after row, as the first block reads them: the embedding's scale does not apply.
    pub values: Vec<f32>,
    /// The residual's.
    pub width: usize,
    /// With none, the rows take consecutive positions, as text does.
    pub grid: Option<Grid>,
    /// Whether each row sees the picture's later ones too, in the layers that have a window.
    pub bidirectional: bool,
}

/// Interleaved M-RoPE. All of a picture's rows have the position of its first, plus their line or their column of the
/// grid for some frequencies. The text goes on from the largest of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub columns: usize,
    /// Frequency `3i + 1` turns with the line, for each `i` below the first of these. Likewise `3i + 2`, the column and
    /// the second.
    pub sections: [usize; 2],
}

impl Picture {
    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    /// How many more rows it has than it takes of RoPE's positions.
    fn rope_lag(&self) -> usize {
        self.grid.map_or(0, |grid| self.rows() - grid.columns.max(self.rows() / grid.columns))
    }
}

/// A picture in a sequence.
#[derive(Clone, Debug)]
pub struct Placed {
    /// The position of its first row.
    pub start: usize,
    pub picture: Arc<Picture>,
}

impl Placed {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.picture.rows()
    }

    /// The rows at some of its positions.
    pub fn values(&self, positions: Range<usize>) -> &[f32] {
        let width = self.picture.width;
        &self.picture.values[(positions.start - self.start) * width..][..positions.len() * width]
    }
}

impl PartialEq for Placed {
    fn eq(&self, other: &Self) -> bool {
        self.start == other.start && self.picture.key == other.picture.key
    }
}

/// Where RoPE takes a row to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopePosition {
    pub base: usize,
    /// A picture's grid, and the row's number in it.
    pub cell: Option<(Grid, usize)>,
}

impl RopePosition {
    /// What a head's `pair`th frequency is multiplied by.
    pub fn of_pair(self, pair: usize) -> usize {
        let Some((Grid { columns, sections }, cell)) = self.cell else { return self.base };
        match pair % 3 {
            1 if pair / 3 < sections[0] => self.base + cell / columns,
            2 if pair / 3 < sections[1] => self.base + cell % columns,
            _ => self.base,
        }
    }
}

/// A sequence's pictures, in order. They do not overlap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pictures<'a>(pub &'a [Placed]);

impl<'a> Pictures<'a> {
    /// Those that have any of these positions.
    pub fn among(self, positions: Range<usize>) -> &'a [Placed] {
        let begun = &self.0[..self.0.partition_point(|placed| placed.start < positions.end)];
        &begun[begun.partition_point(|placed| placed.positions().end <= positions.start)..]
    }

    pub fn at(self, position: usize) -> Option<&'a Placed> {
        self.among(position..position + 1).first()
    }

    /// How far RoPE has fallen behind the cache, through the pictures that end by `position`.
    pub fn rope_lag(self, position: usize) -> usize {
        let ended = self.0.iter().take_while(|placed| placed.positions().end <= position);
        ended.map(|placed| placed.picture.rope_lag()).sum()
    }

    pub fn rope_position(self, position: usize) -> RopePosition {
        let cell = self.at(position).and_then(|placed| Some((placed.picture.grid?, position - placed.start)));
        RopePosition { base: position - cell.map_or(0, |(_, cell)| cell) - self.rope_lag(position), cell }
    }

    /// One past the last position that a row sees, in a layer with a window. A run must reach that far.
    pub fn horizon(self, position: usize) -> usize {
        let seen_whole = self.at(position).filter(|placed| placed.picture.bidirectional);
        seen_whole.map_or(position + 1, |placed| placed.positions().end)
    }

    /// Whether a run that ended before `position` would leave a row without some that it sees.
    pub fn forbid_cut(self, position: usize) -> bool {
        position > 0 && self.horizon(position - 1) > position
    }

    /// Cuts `positions` wherever a picture starts or ends.
    pub fn runs(self, positions: Range<usize>) -> Vec<Range<usize>> {
        let edges = self.among(positions.clone()).iter().flat_map(|placed| [placed.start, placed.positions().end]);
        let mut cuts = vec![positions.start];
        cuts.extend(edges.map(|edge| edge.clamp(positions.start, positions.end)).chain([positions.end]));
        cuts.windows(2).map(|pair| pair[0]..pair[1]).filter(|run| !run.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `get_rope_index` of transformers' Qwen3.5: two tokens, a picture of 2 by 3, one token, one of 2 by 1, and one token.
    #[test]
    fn positions_are_those_of_transformers() {
        let placed = [(2, 2, 3), (9, 2, 1)].map(|(start, lines, columns)| {
            let grid = Some(Grid { columns, sections: [1, 1] });
            let values = vec![0.0; lines * columns];
            Placed { start, picture: Arc::new(Picture { key: [0; 32], values, width: 1, grid, bidirectional: false }) }
        });
        let of_pair = |pair| (0..12).map(|at| Pictures(&placed).rope_position(at).of_pair(pair)).collect::<Vec<_>>();
        assert_eq!(of_pair(0), [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 8]);
        assert_eq!(of_pair(1), [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8]);
        assert_eq!(of_pair(2), [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 8]);
        assert_eq!(of_pair(4), of_pair(0));
    }
}
