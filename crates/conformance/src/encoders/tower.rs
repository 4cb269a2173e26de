//! Small vision towers with seeded weights.

use soliton_graph::encoder::{Axes, Clips, Key, Merging, Nonlinearity, PatchGrid, Patching, Pixels, Sample};
use soliton_graph::random::hash;
use soliton_graph::{Activation, Format, Graph, Rotary, Scope, Value};

use super::Case;

const WIDTH: usize = 24;
const HEAD_DIM: usize = 12;
const EPS: f32 = 1e-5;
/// Of the table of positions.
const SIDE: usize = 5;

#[derive(Clone, Copy)]
pub struct Tower {
    /// The pixels along a patch, and the patches along a square.
    pub size: usize,
    pub merge: usize,
    /// Whether positions are interpolated in one table, or are the sum of a row's and a column's.
    pub interpolates: bool,
    pub axes: Axes,
    pub clips: bool,
    /// RMSNorm before and after each branch and of each head, and no biases.
    pub sandwich: bool,
    pub merging: Merging,
    pub standardises: bool,
}

pub const QWEN: Tower = Tower {
    size: 4,
    merge: 2,
    interpolates: true,
    axes: Axes::Shared,
    clips: false,
    sandwich: false,
    merging: Merging::SideBySide,
    standardises: false,
};

/// A patch's 27 numbers need padding.
pub const GEMMA: Tower = Tower {
    size: 3,
    merge: 3,
    interpolates: false,
    axes: Axes::Halves,
    clips: true,
    sandwich: true,
    merging: Merging::Mean,
    standardises: true,
};

impl Tower {
    pub fn case(self) -> Case {
        let sample = |[down, across]: [usize; 2]| {
            let grid = PatchGrid { down: down * self.merge, across: across * self.merge, merge: self.merge };
            let bytes = 0..3 * self.size.pow(2) * grid.patches();
            Sample::picture(Pixels { grid, rgb: bytes.map(|at| hash(down as u64, at as u64) as u8).collect() })
        };
        Case { graph: self.graph(), samples: [[2, 4], [1, 1], [3, 1]].map(sample).into(), format: Format::Bf16 }
    }

    fn graph(self) -> Graph {
        let (mut graph, w) = (Graph::new(), Scope::root());
        let g = &mut graph;
        let (scale, offset) = ([0.01, 0.008, 0.012], [-1.2, -1.0, -1.6]);
        let patches = g.patches(Patching { size: self.size, merge: self.merge, scale, offset });
        let mut x = g.linear(patches, w.get("patches"), WIDTH, !self.sandwich);
        let keys = match self.interpolates {
            true => (0..4).map(|corner| ("places", Key::Corner { side: SIDE, corner })).collect(),
            false => vec![("columns", Key::Column), ("rows", Key::Row)],
        };
        for (name, key) in keys {
            let row = g.lookup(w.get(name), key, SIDE * SIDE, WIDTH);
            x = g.add(x, row);
        }
        for (name, body) in [("attention", Self::attention as fn(_, &mut _, _, &_) -> _), ("ffn", Self::ffn)] {
            let w = w.get(name);
            let h = if self.sandwich { g.rms_norm(x, w.get("norm"), EPS) } else { g.layer_norm(x, w.get("norm"), EPS) };
            let inner = body(self, g, h, &w);
            let branch = self.linear(g, inner, w.get("out"), WIDTH, 0.3);
            let branch = if self.sandwich { g.rms_norm(branch, w.get("branch_norm"), EPS) } else { branch };
            x = g.add(x, branch);
        }
        if !self.sandwich {
            x = g.layer_norm(x, w.get("norm"), EPS);
        }
        x = g.merge(x, self.merging, self.merge.pow(2));
        if self.sandwich {
            x = g.scale(x, 0.5);
            x = if self.standardises { g.standardise(x, w.get("mean"), w.get("gain")) } else { x };
            x = g.rms_norm(x, w.get("norm"), EPS);
        } else {
            x = g.linear(x, w.get("first"), 32, true);
            x = g.activate(x, Nonlinearity::Gelu);
        }
        g.linear(x, w.get("last"), 20, !self.sandwich);
        graph
    }

    fn linear(self, g: &mut Graph, x: Value, w: Scope, width: usize, bound: f32) -> Value {
        match self.clips {
            true => {
                g.clipped_linear(x, w, width, Clips { input: [-bound, 1.5 * bound], output: [-1.2 * bound, bound] })
            }
            false => g.linear(x, w, width, !self.sandwich),
        }
    }

    fn attention(self, g: &mut Graph, x: Value, w: &Scope) -> Value {
        let rotary = Rotary { frequencies: vec![1.0, 0.5, 0.2], scale: 1.0 };
        let mut qkv = [("q", 1.0), ("k", 1.0), ("v", 0.8)].map(|(name, bound)| {
            let x = self.linear(g, x, w.get(name), WIDTH, bound);
            if self.sandwich { g.head_norm(x, w.get(name).get("norm"), HEAD_DIM, EPS) } else { x }
        });
        for x in &mut qkv[..2] {
            *x = g.axial_rope(*x, HEAD_DIM, &rotary, self.axes);
        }
        g.scaled_bidirectional_attention(qkv, HEAD_DIM, 0.6)
    }

    fn ffn(self, g: &mut Graph, x: Value, w: &Scope) -> Value {
        let first = self.linear(g, x, w.get("first"), 40, 1.0);
        if !self.sandwich {
            return g.activate(first, Nonlinearity::GeluTanh);
        }
        let up = self.linear(g, x, w.get("up"), 40, 1.0);
        g.glu(Activation::GeluTanh, first, up)
    }
}
