//! Turns a graph's blocks into forward steps. They have the names that inference gives to the same phases.

use soliton_graph::blocks::{Attention, Block, Body, GatedDelta, KeyValue, LayerInputs, RmsNorm};
use soliton_graph::{Activation, AttentionSpec, WeightId};

use super::fuser::{Fuser, Result};
use super::{Branch, Delta, Loss, Norm, Op, Operand, Plan, Role, Target, Tuning, View};
use crate::{BufferId, COLUMN_GROUP, Element, PlanError};

/// What the backward pass needs to know of the forward steps.
#[derive(Default)]
pub(super) struct Outline {
    /// The step at which each block that has a norm before it starts, and then the head.
    pub starts: Vec<usize>,
    pub residuals: Vec<BufferId>,
}

/// What later blocks read of earlier ones.
pub(super) struct Stream {
    residual: Operand,
    /// What the next norm adds to the residual.
    branch: Option<Operand>,
    layer_inputs: Option<Operand>,
    /// The keys and values of each layer of the cache.
    cache: Vec<[Operand; 2]>,
    outline: Outline,
}

/// Fills in [`Plan::evaluate`] and the parameters.
pub(super) fn fuse(plan: &mut Plan) -> Result<Outline> {
    let graph = &*plan.graph.clone();
    let refuse = |problem: &str| Err(PlanError::Unsupported(problem.into()));
    if !graph.shards().is_empty() {
        return refuse("sharded weights cannot be trained");
    }
    let decoder = graph.decoder()?;
    let head = decoder.head;
    if head.projection.bias.is_some() {
        return refuse("a model with a bias on the logits cannot be trained");
    }
    let mut fuser = Fuser { graph, plan };
    let embedded = fuser.embed(decoder.embedding.table);
    let residual = fuser.scale(embedded, decoder.embedding.scale);
    let outline = Outline { starts: Vec::new(), residuals: vec![residual.value.buffer] };
    let mut stream = Stream { residual, branch: None, layer_inputs: None, cache: Vec::new(), outline };
    stream.layer_inputs = decoder.layer_inputs.map(|inputs| fuser.layer_inputs(&mut stream, inputs)).transpose()?;
    for block in &decoder.blocks {
        stream.outline.starts.extend(block.pre_norm.map(|_| fuser.plan.evaluate.len()));
        fuser.block(&mut stream, block)?;
    }
    stream.outline.starts.push(fuser.plan.evaluate.len());
    let x = fuser.norm(&mut stream, head.norm, true);
    // The head is linear, and its input is far smaller than the logits.
    let x = fuser.scale(x, head.scale);
    let Target { activations, loss_rows, .. } = fuser.plan.target;
    let logits = fuser.buffer(activations, loss_rows, graph.vocab());
    let weight = fuser.weight(head.projection.weight);
    fuser.push("loss", Op::Loss(Loss { x, weight, cap: head.cap, logits }));

    let adapted = |&&id: &&WeightId| plan.parameters.iter().any(|parameter| parameter.role == Role::LoraA(id));
    if let Tuning::Lora { targets, .. } = &plan.target.tuning
        && let Some(&id) = targets.iter().find(|id| !adapted(id))
    {
        return refuse(&format!("{} cannot take an adapter; choose a projection", graph.weight(id).name));
    }
    Ok(stream.outline)
}

impl Fuser<'_> {
    /// Gives the residual a new buffer, and returns it.
    fn next_residual(&mut self, stream: &mut Stream) -> Operand {
        stream.residual = self.operand(Element::F32, stream.residual.value.width);
        stream.outline.residuals.push(stream.residual.value.buffer);
        stream.residual
    }

    fn norm(&mut self, stream: &mut Stream, RmsNorm { gain, eps }: RmsNorm, last: bool) -> Operand {
        let residual = stream.residual;
        let branch = stream.branch.take().map(|x| Branch { x, sum: self.next_residual(stream).value });
        let gain = self.weight(gain);
        let out = self.activations(residual.value.width);
        self.push("norm", Op::Norm(Norm { residual, branch, gain, eps, out, last }));
        out
    }

    /// Adds a branch to the residual in a step of its own.
    fn add_branch(&mut self, stream: &mut Stream, branch: (Operand, f32), scale: Option<WeightId>) {
        let terms = [(stream.residual, 1.0), branch];
        let out = self.next_residual(stream);
        self.sum(&terms, scale, out);
    }

    /// The residual as activations, after any norm.
    pub(super) fn input(&mut self, stream: &mut Stream, norm: Option<RmsNorm>) -> Operand {
        if let Some(norm) = norm {
            return self.norm(stream, norm, false);
        }
        if let Some(branch) = stream.branch.take() {
            self.add_branch(stream, (branch, 1.0), None);
        }
        let out = self.activations(stream.residual.value.width);
        self.sum(&[(stream.residual, 1.0)], None, out)
    }

    fn layer_inputs(&mut self, stream: &mut Stream, inputs: LayerInputs) -> Result<Operand> {
        if !self.graph.weight(inputs.norm.gain).columns.is_multiple_of(COLUMN_GROUP) {
            let problem = format!("per-layer embeddings must be a multiple of {COLUMN_GROUP} wide");
            return Err(PlanError::Unsupported(problem));
        }
        let embedded = self.embed(inputs.embedding.table);
        let x = self.input(stream, None);
        let projected = self.linear("layer_inputs", x, &[inputs.projection])?[0];
        let projected = self.scale(projected, inputs.projection_scale);
        let normed = self.normalise(projected, inputs.norm);
        let out = self.activations(normed.value.width);
        Ok(self.sum(&[(embedded, inputs.embedding.scale), (normed, inputs.scale)], None, out))
    }

    fn block(&mut self, stream: &mut Stream, block: &Block) -> Result<()> {
        let x = self.input(stream, block.pre_norm);
        let branch = self.branch(stream, x, block)?;
        let branch = block.post_norm.map_or(branch, |norm| self.normalise(branch, norm));
        if block.scale == 1.0 && block.stream_scale.is_none() {
            stream.branch = Some(branch);
        } else {
            self.add_branch(stream, (branch, block.scale), block.stream_scale);
        }
        Ok(())
    }

    /// The block's body, and the projection after it.
    fn branch(&mut self, stream: &mut Stream, x: Operand, block: &Block) -> Result<Operand> {
        let projections = block.body.projections();
        let (name, inner) = match block.body {
            Body::Attention(attention) => {
                let projected = self.linear("qkv", x, &projections)?;
                ("out", self.attention(stream, &projected, attention))
            }
            Body::Delta(delta) => {
                let projected = self.linear("qkvz", x, &projections)?;
                ("out", self.delta(&projected, delta))
            }
            Body::Ffn { activation, .. } => {
                let projected = self.linear("gate_up", x, &projections)?;
                ("down", self.glu(activation, projected[0], projected[1]))
            }
            Body::LayerInput { activation, column, .. } => {
                let gate = self.linear("input_gate", x, &projections)?[0];
                let all = stream.layer_inputs.expect("such a block has per-layer inputs").value;
                ("input_out", self.glu(activation, gate, Operand::of(View { column, width: gate.value.width, ..all })))
            }
            Body::Experts(experts) => return self.mixture(stream, x, block, experts),
        };
        Ok(self.linear(name, inner, &[block.out])?[0])
    }

    fn attention(&mut self, stream: &mut Stream, projected: &[Operand], body: Attention) -> Operand {
        let heads = body.spec.heads;
        let q = self.heads(projected[0], heads.dim, body.query_norm, body.rotary);
        if let Some(KeyValue { key_norm, value, value_norm, .. }) = body.append {
            let (k, v) = (projected[1], projected[1 + usize::from(value.is_some())]);
            let v = match value_norm {
                Some(eps) => self.normalise_runs(v, heads.dim, None, eps),
                None => v,
            };
            // RoPE alone would turn the values too.
            let is_read_again = value.is_none() && key_norm.is_none();
            let copy = is_read_again.then(|| self.activations(k.value.width));
            let k = copy.map_or(k, |copy| self.sum(&[(k, 1.0)], None, copy));
            stream.cache.push([self.heads(k, heads.dim, key_norm, body.rotary), v]);
        }
        let [k, v] = stream.cache[body.spec.layer.index()];
        let window = body.spec.window.filter(|&window| window < self.plan.target.sample_rows);
        let spec = AttentionSpec { window, sinks: body.spec.sinks.map(|sinks| self.weight(sinks)), ..body.spec };
        let stats = self.buffer(Element::F32, self.plan.target.rows, heads.query);
        let x = self.activations(q.value.width);
        self.push("attend", Op::Attend { spec, q, k, v, out: x, stats });
        body.gate.map_or(x, |(_, activation)| self.glu(activation, projected[projected.len() - 1], x))
    }

    fn delta(&mut self, projected: &[Operand], body: GatedDelta) -> Operand {
        let &[x, gate, a, b] = projected else { unreachable!("the delta rule has four projections") };
        let shape = body.shape;
        let taps = self.weight(body.taps);
        let qkv = self.activations(shape.channels());
        self.push("conv", Op::Conv { shape, taps, x, out: qkv });
        let [log_rate, step_bias] = [body.log_rate, body.step_bias].map(|weight| self.weight(weight));
        let out = self.activations(shape.value_heads * shape.value_dim);
        self.push("delta", Op::Delta(Delta { shape, qkv, a, b, log_rate, step_bias, out }));
        let normed = self.heads(out, shape.value_dim, Some(body.norm), None);
        self.glu(Activation::Silu, gate, normed)
    }
}
