//! The launches of the steps that only vision towers have. They are sound for the reasons in [`super::steps`].

use soliton_graph::RotaryId;
use soliton_graph::encoder::{Axes, Merge, Merging, Patching, Sample, Table};
use soliton_plan::encode::MAX_TABLES;
use soliton_plan::{Error, View};

use super::kernels::TowerKernels;
use super::params::{AddBranch, BlendTables, Clamp, CutPatches, MergeRows, TurnAxes};
use super::program::Loaded;
use super::steps::{Run, launch};
use crate::prefill::kernels::Extent;
use crate::train::inputs::Lists;

/// What [`Patches`] lists for each row.
pub const ROW_WORDS: usize = MAX_TABLES + 2 + 2;

/// The addresses of a batch's lists.
#[derive(Default)]
pub struct Patches {
    shares: [u64; MAX_TABLES],
    origins: u64,
    places: u64,
}

impl Patches {
    /// Uploads the pixels too.
    pub fn list(loaded: &Loaded, patching: &Patching, batch: &[&Sample], lists: &mut Lists<'_>) -> Result<Self, Error> {
        let (mut origins, mut places, mut start) = (Vec::new(), Vec::new(), 0);
        for pixels in batch.iter().flat_map(|sample| &sample.pixels) {
            loaded.pixels.write(start, &pixels.rgb)?;
            for patch in 0..pixels.grid.patches() {
                let [origin, line] = patching.origin(pixels.grid, patch);
                origins.push([start + origin, line]);
                places.push(pixels.grid.place(patch));
            }
            start += pixels.rgb.len();
        }
        let mut shares = [0; MAX_TABLES];
        for (list, table) in shares.iter_mut().zip(loaded.plan.tables()) {
            let all = batch.iter().flat_map(|sample| table.key.shares(sample));
            *list = lists.push(all.map(|share| [share.to_bits() as usize])).0;
        }
        Ok(Self { shares, origins: lists.push(origins.into_iter()).0, places: lists.push(places.into_iter()).0 })
    }
}

impl Run<'_> {
    fn tower(&self) -> &TowerKernels {
        self.loaded.kernels.tower.as_ref().expect("they were loaded for this plan's steps")
    }

    pub(super) fn blend(&self, tables: &[Table], out: View) -> Result<(), Error> {
        let blend = BlendTables {
            tables: self.tables(tables),
            keys: self.keys,
            shares: self.patches.shares,
            residual: self.matrix(out),
            extent: Extent::new(self.tokens, out.width),
        };
        launch(&self.tower().blend_tables, blend.extent.blocks(), &blend)
    }

    pub(super) fn cut_patches(&self, patching: &Patching, out: View) -> Result<(), Error> {
        let cut = CutPatches {
            out: self.matrix(out),
            pixels: self.loaded.pixels.address(),
            origins: self.patches.origins,
            extent: Extent::new(self.tokens, out.width),
            scale: patching.scale,
            offset: patching.offset,
            size: patching.size as u32,
            ..CutPatches::default()
        };
        launch(&self.tower().cut_patches, cut.extent.blocks(), &cut)
    }

    pub(super) fn turn_axes(&self, x: View, dim: usize, rotary: RotaryId, axes: Axes) -> Result<(), Error> {
        let (starts, gap) = axes.layout(dim);
        let turn = TurnAxes {
            x: self.matrix(x),
            turns: self.loaded.turns[rotary.index()].address(),
            places: self.patches.places,
            extent: Extent { rows: self.tokens as u32, pieces: x.width as u32 / 2 },
            starts: starts.map(|start| start as u32),
            gap: gap as u32,
            frequencies: dim as u32 / 4,
        };
        launch(&self.tower().turn_axes, turn.extent.blocks(), &turn)
    }

    pub(super) fn clamp(&self, rows: usize, x: View, [least, most]: [f32; 2], out: View) -> Result<(), Error> {
        let clamp = Clamp { x: self.matrix(x), out: self.matrix(out), extent: Extent::new(rows, x.width), least, most };
        launch(self.tower().clamp.get(self.loaded.plan.buffer(out.buffer).element), clamp.extent.blocks(), &clamp)
    }

    pub(super) fn add(&self, x: View, residual: View) -> Result<(), Error> {
        let extent = Extent::new(self.tokens, x.width);
        let add = AddBranch { branch: self.matrix(x), residual: self.matrix(residual), extent };
        launch(&self.tower().add_branch, extent.blocks(), &add)
    }

    pub(super) fn merge(&self, merge: &Merge, x: View, out: View) -> Result<(), Error> {
        let summed = if merge.merging == Merging::Mean { merge.count } else { 1 };
        let rows = MergeRows {
            residual: self.matrix(x),
            out: self.matrix(out),
            mean: self.vector(merge.standard.map(|[mean, _]| mean)),
            gain: self.vector(merge.standard.map(|[_, gain]| gain)),
            extent: Extent::new(self.results, out.width),
            width: x.width as u32,
            count: merge.count as u32,
            summed: summed as u32,
            factor: merge.factor / summed as f32,
        };
        launch(self.tower().merge.get(self.loaded.plan.buffer(out.buffer).element), rows.extent.blocks(), &rows)
    }
}
