//! From a graph's nodes to its [`Encoder`]. It walks back from the pooled row.

use super::{Recogniser, Result, unrecognised};
use crate::blocks::{Projection, RmsNorm};
use crate::encoder::{
    Block, Body, Dense, Encoder, Key, Merge, Nonlinearity, Norm, Patching, Reduction, SampleAttention, Table, Turned,
};
use crate::{AttentionSpec, Graph, Op, Value};

impl Graph {
    pub fn encoder(&self) -> Result<Encoder> {
        Recogniser { graph: self, input: None, layer_inputs: None }.encoder()
    }
}

impl Recogniser<'_> {
    fn encoder(mut self) -> Result<Encoder> {
        let (mut value, mut head) = (self.graph.logits(), Vec::new());
        while let Op::Linear { .. } | Op::Activate { .. } = self.graph.op(value) {
            let (projected, function) = self.nonlinearity(value);
            let (x, projection) = self.linear(projected)?;
            head.insert(0, Dense { projection, function });
            value = x;
        }
        let (reduced, reduced_norm) = self.optional_norm(value);
        let (normed, reduction) = self.reduction(reduced)?;
        let (mut stream, norm) = self.optional_norm(normed);
        let mut blocks = Vec::new();
        while let Some((block, before)) = self.encoder_block(stream)? {
            blocks.push(block);
            stream = before;
        }
        blocks.reverse();
        let (mut tables, mut patches) = (Vec::new(), None);
        self.start(stream, &mut tables, &mut patches)?;
        match (reduction, patches) {
            (Reduction::Pool(_), None) => {}
            (Reduction::Merge(merge), Some((patching, _))) if merge.count == patching.merge.pow(2) => {}
            _ => return unrecognised(reduced, "a pooling of tokens, or a merging of squares of patches"),
        }
        let clips = self.graph.nodes().iter().filter_map(|node| match node.op {
            Op::ClippedLinear { weight, clips, .. } => Some((weight, clips)),
            _ => None,
        });
        let (width, clips) = (self.graph.width(stream), clips.collect());
        Ok(Encoder { width, tables, patches, blocks, norm, reduction, reduced_norm, head, clips })
    }

    fn reduction(&self, value: Value) -> Result<(Value, Reduction)> {
        let (scaled, standard) = match *self.graph.op(value) {
            Op::Pool { x, pooling } => return Ok((x, Reduction::Pool(pooling))),
            Op::Standardise { x, mean, gain } => (x, Some([mean, gain])),
            _ => (value, None),
        };
        let (merged, factor) = self.scale(scaled);
        match *self.graph.op(merged) {
            Op::Merge { x, merging, count } => Ok((x, Reduction::Merge(Merge { merging, count, factor, standard }))),
            _ => unrecognised(merged, "a pooling or a merging"),
        }
    }

    /// A linear op, with or without clips.
    fn product(&self, value: Value) -> Result<(Value, Projection)> {
        match *self.graph.op(value) {
            Op::ClippedLinear { x, weight, .. } => Ok((x, Projection { weight, bias: None })),
            _ => self.linear(value),
        }
    }

    /// A product of the current body's input.
    fn input_product(&mut self, value: Value) -> Result<Projection> {
        let (x, projection) = self.product(value)?;
        self.reads(x).map(|()| projection)
    }

    fn optional_norm(&self, value: Value) -> (Value, Option<Norm>) {
        self.any_norm(value).map_or((value, None), |(x, norm)| (x, Some(norm)))
    }

    fn nonlinearity(&self, value: Value) -> (Value, Option<Nonlinearity>) {
        match *self.graph.op(value) {
            Op::Activate { x, function } => (x, Some(function)),
            _ => (value, None),
        }
    }

    fn any_norm(&self, value: Value) -> Result<(Value, Norm)> {
        match (self.graph.op(value), self.row_norm(value)) {
            (&Op::LayerNorm { x, gain, bias, eps }, _) => Ok((x, Norm { gain, bias: Some(bias), eps })),
            (_, (x, Some(RmsNorm { gain, eps }))) => Ok((x, Norm { gain, bias: None, eps })),
            _ => unrecognised(value, "a norm of the residual stream"),
        }
    }

    /// Gathers the terms of the stream's start.
    fn start(&self, value: Value, tables: &mut Vec<Table>, patches: &mut Option<(Patching, Projection)>) -> Result<()> {
        match *self.graph.op(value) {
            Op::Embedding { table } => tables.push(Table { weight: table, key: Key::Token }),
            Op::Lookup { table, key } => tables.push(Table { weight: table, key }),
            Op::Add { a, b } => [a, b].into_iter().try_for_each(|term| self.start(term, tables, patches))?,
            Op::Linear { x, weight, bias } if patches.is_none() => {
                let Op::Patches(patching) = *self.graph.op(x) else { return unrecognised(x, "a picture's patches") };
                *patches = Some((patching, Projection { weight, bias }));
            }
            _ => return unrecognised(value, "a sum of embeddings or a residual sum"),
        }
        Ok(())
    }

    /// The block that ends in `value`, if any does, and the stream before its norm.
    fn encoder_block(&mut self, value: Value) -> Result<Option<(Block, Value)>> {
        let Op::Add { a: kept, b: branch } = *self.graph.op(value) else { return Ok(None) };
        let (branch, branch_norm) = self.optional_norm(branch);
        let Ok((inner, out)) = self.product(branch) else { return Ok(None) };
        let body = self.encoder_body(inner)?;
        let normed = self.input.take().expect("every body has a projection");
        let (stream, norm) = self.any_norm(normed)?;
        if kept != stream && kept != normed {
            return unrecognised(kept, "its block's input, before or after the norm");
        }
        Ok(Some((Block { norm, post_norm: kept == normed, body, out, branch_norm }, stream)))
    }

    fn encoder_body(&mut self, value: Value) -> Result<Body> {
        let ([q, k, v], spec) = match *self.graph.op(value) {
            Op::Activate { x, function } => {
                return Ok(Body::Ffn(Dense { projection: self.input_product(x)?, function: Some(function) }));
            }
            Op::Glu { gate, up, activation } => {
                return Ok(Body::GatedFfn { gate: self.input_product(gate)?, up: self.input_product(up)?, activation });
            }
            Op::BidirectionalAttention { qkv, heads, scale } => (qkv, SampleAttention { heads, scale, causal: false }),
            // A whole sample is at hand, so a decoder's attention needs no cache.
            Op::Attention {
                q,
                append: Some([k, v]),
                spec: AttentionSpec { heads, scale, window: None, sinks: None, .. },
            } => ([q, k, v], SampleAttention { heads, scale, causal: true }),
            _ => return unrecognised(value, "an FFN, or attention with no window, sinks or shared keys"),
        };
        let dim = spec.heads.dim;
        Ok(Body::Attention { spec, qkv: [self.turned(q, dim)?, self.turned(k, dim)?, self.turned(v, dim)?] })
    }

    fn turned(&mut self, value: Value, dim: usize) -> Result<Turned> {
        let (value, axial) = match *self.graph.op(value) {
            Op::AxialRope { x, head_dim, rotary, axes } if head_dim == dim => (x, Some((rotary, axes))),
            _ => (value, None),
        };
        let (value, rotary) = self.rope(value, dim);
        let (value, norm) = self.norm(value, dim);
        Ok(Turned { projection: self.input_product(value)?, norm, rotary, axial })
    }
}
