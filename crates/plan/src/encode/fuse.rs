//! Turns an encoder's blocks into steps.

use std::sync::Arc;

use soliton_graph::blocks::Projection;
use soliton_graph::encoder::{Block, Body, Dense, Nonlinearity, Norm, Turned};
use soliton_graph::{Graph, WeightId, WeightRole};

use super::{Epilogue, Linear, MAX_TABLES, Normalise, Op, Part, Plan, Step, Target};
use crate::train::MAX_HEAD_DIM;
use crate::{Buffer, BufferId, COLUMN_GROUP, Element, PlanError, View};

struct Fuser<'a> {
    graph: &'a Graph,
    target: Target,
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

    let mut fuser = Fuser { graph, target, steps: Vec::new(), buffers: Vec::new(), pending_bias: None, pooled: false };
    let residual = fuser.buffer(Element::F32, encoder.width);
    fuser.push(Op::Embed { tables: encoder.tables, out: residual });
    for block in &encoder.blocks {
        fuser.block(residual, block);
    }
    fuser.norm(residual, encoder.norm, true, None);

    fuser.pooled = true;
    let element = |layers_done| if layers_done == encoder.head.len() { Element::F32 } else { target.activations };
    let mut result = fuser.buffer(element(0), encoder.width);
    fuser.push(Op::Pool { pooling: encoder.pooling, x: residual, out: result });
    for (done, &Dense { projection, function }) in (1..).zip(&encoder.head) {
        [result] = fuser.linear(result, [projection], function, element(done));
    }
    Ok(Plan { graph: Arc::clone(graph), target, steps: fuser.steps, buffers: fuser.buffers, scratch_bytes: 0, result })
}

impl Fuser<'_> {
    fn push(&mut self, op: Op) {
        self.steps.push(Step { pooled: self.pooled, op });
    }

    fn buffer(&mut self, element: Element, width: usize) -> View {
        let rows = if self.pooled { self.target.samples } else { self.target.rows };
        self.buffers.push(Buffer::new(element, rows.next_multiple_of(Target::ROW_GROUP), width));
        View { buffer: BufferId::from_index(self.buffers.len() - 1), column: 0, width }
    }

    fn norm(&mut self, residual: View, norm: Norm, in_place: bool, out: Option<View>) {
        let pending_bias = self.pending_bias.take();
        self.push(Op::Norm(Normalise { residual, pending_bias, norm, in_place, out }));
    }

    fn block(&mut self, residual: View, block: &Block) {
        let element = self.target.activations;
        let needs_copy = !block.post_norm || element != Element::F32;
        let copy = needs_copy.then(|| self.buffer(element, residual.width));
        self.norm(residual, block.norm, block.post_norm, copy);
        let x = copy.unwrap_or(residual);
        let inner = match block.body {
            Body::Attention { spec, query, key, value } => {
                let qkv = self.linear(x, [query.projection, key.projection, value], None, element);
                for (x, Turned { norm, rotary, .. }) in qkv.into_iter().zip([query, key]) {
                    if norm.is_some() || rotary.is_some() {
                        self.push(Op::Heads { x, head_dim: spec.heads.dim, norm, rotary });
                    }
                }
                let out = self.buffer(element, qkv[0].width);
                self.push(Op::Attend { spec, qkv, out });
                out
            }
            Body::Ffn(Dense { projection, function }) => self.linear(x, [projection], function, element)[0],
            Body::GatedFfn { gate, up, activation } => {
                let [gate, up] = self.linear(x, [gate, up], None, element);
                let out = self.buffer(element, gate.width);
                self.push(Op::Glu { activation, gate, up, out });
                out
            }
        };
        let parts = vec![Part { projection: Projection { bias: None, ..block.out }, out: residual }];
        self.push(Op::Linear(Linear { x: inner, parts, epilogue: Epilogue::Residual }));
        self.pending_bias = block.out.bias;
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
        let parts = projections.into_iter().zip(outs).map(|(projection, out)| Part { projection, out }).collect();
        self.push(Op::Linear(Linear { x, parts, epilogue: Epilogue::Store(function) }));
        outs
    }
}
