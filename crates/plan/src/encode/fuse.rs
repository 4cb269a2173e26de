//! Turns an encoder's blocks into steps.

use std::sync::Arc;

use soliton_graph::blocks::Projection;
use soliton_graph::encoder::{
    Block, Body, Clips, Dense, Encoder, Merge, Merging, Nonlinearity, Norm, Reduction, Turned,
};
use soliton_graph::{Graph, WeightId, WeightRole};

use super::{Epilogue, Linear, MAX_TABLES, Normalise, Op, Part, Plan, Step, Target};
use crate::train::MAX_HEAD_DIM;
use crate::{Buffer, BufferId, COLUMN_GROUP, Element, PlanError, View};

struct Fuser<'a> {
    graph: &'a Graph,
    target: Target,
    clips: &'a [(WeightId, Clips)],
    /// The most rows after the pooling or the merging.
    results: usize,
    steps: Vec<Step>,
    buffers: Vec<Buffer>,
    /// See [`Normalise::pending_bias`].
    pending_bias: Option<WeightId>,
    /// See [`Step::pooled`].
    pooled: bool,
}

/// A plan whose buffers are not yet placed.
pub(super) fn fuse(graph: &Arc<Graph>, target: Target) -> Result<Plan, PlanError> {
    let encoder = graph.encoder()?;
    let mut matrices = graph.weights().iter().filter(|spec| spec.role == WeightRole::Matrix);
    if let Some(odd) = matrices.find(|spec| !spec.columns.is_multiple_of(COLUMN_GROUP)) {
        let problem = format!("{} is {} wide, and an encoder needs multiples of {COLUMN_GROUP}", odd.name, odd.columns);
        return Err(PlanError::Unsupported(problem));
    }
    let is_too_wide =
        |block: &Block| matches!(block.body, Body::Attention { spec, .. } if spec.heads.dim > MAX_HEAD_DIM);
    if encoder.blocks.iter().any(is_too_wide) || encoder.tables.len() > MAX_TABLES {
        let limits = format!("an encoder has heads of up to {MAX_HEAD_DIM}, and up to {MAX_TABLES} embeddings");
        return Err(PlanError::Unsupported(limits));
    }

    let patching = encoder.patches.map(|(patching, _)| patching);
    let mut fuser = Fuser {
        graph,
        target,
        clips: &encoder.clips,
        results: patching.map_or(target.samples, |patching| target.rows / patching.merge.pow(2)),
        steps: Vec::new(),
        buffers: Vec::new(),
        pending_bias: None,
        pooled: false,
    };
    let residual = fuser.buffer(Element::F32, encoder.width);
    fuser.push(Op::Embed { tables: encoder.tables.clone(), out: residual });
    if let Some((patching, projection)) = encoder.patches {
        let out = fuser.buffer(target.activations, patching.width());
        fuser.push(Op::Patches { patching, out });
        fuser.add_product(out, projection, residual);
    }
    for block in &encoder.blocks {
        fuser.block(residual, block)?;
    }
    match encoder.norm {
        Some(norm) => fuser.norm(residual, norm, true, None),
        None if fuser.pending_bias.is_none() => {}
        None => return Err(PlanError::Unsupported("an encoder's last bias needs a norm after it".into())),
    }
    let result = fuser.head(residual, &encoder);
    let Fuser { steps, buffers, .. } = fuser;
    Ok(Plan { graph: Arc::clone(graph), target, steps, buffers, scratch_bytes: 0, result, patching })
}

impl Fuser<'_> {
    fn push(&mut self, op: Op) {
        self.steps.push(Step { pooled: self.pooled, op });
    }

    fn buffer(&mut self, element: Element, width: usize) -> View {
        let rows = if self.pooled { self.results } else { self.target.rows };
        self.buffers.push(Buffer::new(element, rows.next_multiple_of(Target::ROW_GROUP), width));
        View { buffer: BufferId::from_index(self.buffers.len() - 1), column: 0, width }
    }

    fn norm(&mut self, residual: View, norm: Norm, in_place: bool, out: Option<View>) {
        let pending_bias = self.pending_bias.take();
        self.push(Op::Norm(Normalise { residual, pending_bias, norm, in_place, out }));
    }

    /// From the stream to the result.
    fn head(&mut self, x: View, encoder: &Encoder) -> View {
        self.pooled = true;
        let activations = self.target.activations;
        let element = |layers_done| if layers_done == encoder.head.len() { Element::F32 } else { activations };
        let width = match encoder.reduction {
            Reduction::Merge(Merge { merging: Merging::SideBySide, count, .. }) => count * x.width,
            _ => x.width,
        };
        let mut out = self.buffer(if encoder.reduced_norm.is_some() { Element::F32 } else { element(0) }, width);
        self.push(match encoder.reduction {
            Reduction::Pool(pooling) => Op::Pool { pooling, x, out },
            Reduction::Merge(merge) => Op::Merge { merge, x, out },
        });
        if let Some(norm) = encoder.reduced_norm {
            let copy = (element(0) != Element::F32).then(|| self.buffer(element(0), width));
            self.norm(out, norm, copy.is_none(), copy);
            out = copy.unwrap_or(out);
        }
        for (done, &Dense { projection, function }) in (1..).zip(&encoder.head) {
            [out] = self.linear(out, [projection], function, element(done));
        }
        out
    }

    fn clips_of(&self, projection: Projection) -> Option<Clips> {
        self.clips.iter().find(|(weight, _)| *weight == projection.weight).map(|&(_, clips)| clips)
    }

    fn add_product(&mut self, x: View, projection: Projection, residual: View) {
        let parts = vec![Part { projection: Projection { bias: None, ..projection }, out: residual }];
        self.push(Op::Linear(Linear { x, parts, epilogue: Epilogue::Residual }));
        self.pending_bias = projection.bias;
    }

    fn block(&mut self, residual: View, block: &Block) -> Result<(), PlanError> {
        let element = self.target.activations;
        let needs_copy = !block.post_norm || element != Element::F32;
        let copy = needs_copy.then(|| self.buffer(element, residual.width));
        self.norm(residual, block.norm, block.post_norm, copy);
        let x = copy.unwrap_or(residual);
        let inner = match block.body {
            Body::Attention { spec, qkv: turned } => {
                let qkv = self.linear(x, turned.map(|turned| turned.projection), None, element);
                for (x, Turned { norm, rotary, axial, .. }) in qkv.into_iter().zip(turned) {
                    if norm.is_some() || rotary.is_some() {
                        self.push(Op::Heads { x, head_dim: spec.heads.dim, norm, rotary });
                    }
                    if let Some((rotary, axes)) = axial {
                        self.push(Op::TurnAxes { x, head_dim: spec.heads.dim, rotary, axes });
                    }
                }
                let out = self.buffer(element, qkv[0].width);
                self.push(Op::Attend { spec, qkv, out });
                out
            }
            Body::Ffn(Dense { projection, .. }) if self.clips_of(projection).is_some() => {
                return Err(PlanError::Unsupported("an encoder's FFN with clips needs a gate".into()));
            }
            Body::Ffn(Dense { projection, function }) => self.linear(x, [projection], function, element)[0],
            Body::GatedFfn { gate, up, activation } => {
                let [gate, up] = self.linear(x, [gate, up], None, element);
                let out = self.buffer(element, gate.width);
                self.push(Op::Glu { activation, gate, up, out });
                out
            }
        };
        if block.branch_norm.is_none() && self.clips_of(block.out).is_none() {
            self.add_product(inner, block.out, residual);
        } else {
            let [branch] = self.linear(inner, [block.out], None, Element::F32);
            block.branch_norm.into_iter().for_each(|norm| self.norm(branch, norm, true, None));
            self.push(Op::Add { x: branch, residual });
        }
        Ok(())
    }

    /// Returns the output of each projection.
    fn linear<const N: usize>(
        &mut self,
        x: View,
        projections: [Projection; N],
        function: Option<Nonlinearity>,
        element: Element,
    ) -> [View; N] {
        let widths = projections.map(|projection| self.graph.weight(projection.weight).rows);
        let start = |part: usize| widths[..part].iter().map(|width| width.next_multiple_of(COLUMN_GROUP)).sum();
        let all = self.buffer(element, start(N));
        let outs = std::array::from_fn(|part| View { column: start(part), width: widths[part], ..all });
        let part = |(projection, out)| (Part { projection, out }, self.clips_of(projection));
        let parts: Vec<_> = projections.into_iter().zip(outs).map(part).collect();
        let input_bounds = |(_, clips): &(Part, Option<Clips>)| clips.map(|clips| clips.input);
        for run in parts.chunk_by(|a, b| input_bounds(a) == input_bounds(b)) {
            let x = input_bounds(&run[0]).map_or(x, |bounds| {
                let out = self.buffer(self.target.activations, x.width);
                self.push(Op::Clamp { x, bounds, out });
                out
            });
            let parts = run.iter().map(|&(part, _)| part).collect();
            self.push(Op::Linear(Linear { x, parts, epilogue: Epilogue::Store(function) }));
            for &(Part { out, .. }, clips) in run {
                clips.into_iter().for_each(|clips| self.push(Op::Clamp { x: out, bounds: clips.output, out }));
            }
        }
        outs
    }
}
