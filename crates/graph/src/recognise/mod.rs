//! The one recogniser, from a graph's nodes to its [`Decoder`]. It walks back from the logits.

mod encoder;
mod experts;

use crate::blocks::{
    Attention, Block, Body, Decoder, Embedding, GatedDelta, Head, KeyValue, LayerInputs, Mtp, Projection, RmsNorm,
};
use crate::{Activation, Graph, Op, RotaryId, Value};

/// Where a graph departs from what [`Decoder`] can describe.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("node {} is not {expected}", node.0)]
pub struct Unrecognised {
    node: Value,
    expected: &'static str,
}

type Result<T> = std::result::Result<T, Unrecognised>;

fn unrecognised<T>(node: Value, expected: &'static str) -> Result<T> {
    Err(Unrecognised { node, expected })
}

impl Graph {
    pub fn decoder(&self) -> Result<Decoder> {
        Recogniser { graph: self, input: None, layer_inputs: None }.decoder()
    }
}

struct Recogniser<'a> {
    graph: &'a Graph,
    /// What the projections of the current body read.
    input: Option<Value>,
    /// The value that [`Body::LayerInput`] blocks take their columns from.
    layer_inputs: Option<Value>,
}

impl Recogniser<'_> {
    fn decoder(mut self) -> Result<Decoder> {
        let (head, blocks, stream) = self.trunk(self.graph.logits())?;
        let embedding = self.embedding(stream)?;
        let layer_inputs = self.layer_inputs.map(|value| self.layer_inputs(value, stream)).transpose()?;
        let mtp = self.graph.mtp_logits().map(|logits| self.mtp(logits)).transpose()?;
        Ok(Decoder { width: self.graph.width(stream), embedding, layer_inputs, blocks, head, mtp })
    }

    /// The head and the blocks that lead to `logits`, and the start of their stream.
    fn trunk(&mut self, logits: Value) -> Result<(Head, Vec<Block>, Value)> {
        let (head, mut stream) = self.head(logits)?;
        let mut blocks = Vec::new();
        while let Some((block, before)) = self.block(stream)? {
            blocks.push(block);
            stream = before;
        }
        blocks.reverse();
        Ok((head, blocks, stream))
    }

    fn mtp(&mut self, logits: Value) -> Result<Mtp> {
        let (head, blocks, stream) = self.trunk(logits)?;
        let blocks = match blocks[..] {
            [
                first @ Block { body: Body::Attention(Attention { append: Some(_), .. }), .. },
                second @ Block { body: Body::Ffn { .. } | Body::Experts(_), .. },
            ] => [first, second],
            _ => return unrecognised(logits, "the head of one attention layer"),
        };
        let (pair, projection) = self.linear(stream)?;
        let Op::Concat { a, b } = *self.graph.op(pair) else { return unrecognised(pair, "two values side by side") };
        let (embedded, Some(embedding_norm)) = self.row_norm(a) else { return unrecognised(a, "a norm") };
        let (hidden, Some(hidden_norm)) = self.row_norm(b) else { return unrecognised(b, "a norm") };
        if *self.graph.op(hidden) != Op::Hidden {
            return unrecognised(hidden, "the hidden state");
        }
        Ok(Mtp { embedding: self.embedding(embedded)?, embedding_norm, hidden_norm, projection, blocks, head })
    }

    // Each of these four peels an optional op off a value, and returns what was under it.

    fn scale(&self, value: Value) -> (Value, f32) {
        match *self.graph.op(value) {
            Op::Scale { x, factor } => (x, factor),
            _ => (value, 1.0),
        }
    }

    fn norm(&self, value: Value, columns: usize) -> (Value, Option<RmsNorm>) {
        match *self.graph.op(value) {
            Op::RmsNorm { x, gain, eps } if self.graph.weight(gain).columns == columns => {
                (x, Some(RmsNorm { gain, eps }))
            }
            _ => (value, None),
        }
    }

    fn row_norm(&self, value: Value) -> (Value, Option<RmsNorm>) {
        self.norm(value, self.graph.width(value))
    }

    fn rope(&self, value: Value, dim: usize) -> (Value, Option<RotaryId>) {
        match *self.graph.op(value) {
            Op::Rope { x, head_dim, rotary } if head_dim == dim => (x, Some(rotary)),
            _ => (value, None),
        }
    }

    fn linear(&self, value: Value) -> Result<(Value, Projection)> {
        match *self.graph.op(value) {
            Op::Linear { x, weight, bias } => Ok((x, Projection { weight, bias })),
            _ => unrecognised(value, "a linear op"),
        }
    }

    /// A projection of the current body's input.
    fn projection(&mut self, value: Value) -> Result<Projection> {
        let (x, projection) = self.linear(value)?;
        self.reads(x)?;
        Ok(projection)
    }

    fn reads(&mut self, x: Value) -> Result<()> {
        if *self.input.get_or_insert(x) != x {
            return unrecognised(x, "the input that the rest of its block reads");
        }
        Ok(())
    }

    /// Ends the current body, and gives the norm of `stream` that its projections read.
    fn pre_norm(&mut self, stream: Value) -> Result<Option<RmsNorm>> {
        let input = self.input.take().expect("every body has a projection");
        match self.row_norm(input) {
            (read, norm) if read == stream => Ok(norm),
            _ => unrecognised(input, "the residual stream or a norm of it"),
        }
    }

    fn embedding(&self, value: Value) -> Result<Embedding> {
        let (value, scale) = self.scale(value);
        match *self.graph.op(value) {
            Op::Embedding { table } => Ok(Embedding { table, scale }),
            _ => unrecognised(value, "an embedding or a residual sum"),
        }
    }

    /// The head, and the stream that it reads.
    fn head(&self, logits: Value) -> Result<(Head, Value)> {
        let (value, cap) = match *self.graph.op(logits) {
            Op::SoftCap { x, cap } => (x, Some(cap)),
            _ => (logits, None),
        };
        let (value, scale) = self.scale(value);
        let (value, projection) = self.linear(value)?;
        let (stream, Some(norm)) = self.row_norm(value) else { return unrecognised(value, "the head's norm") };
        Ok((Head { norm, projection, scale, cap }, stream))
    }

    /// The block that ends in `value`, if any does, and the stream before it.
    fn block(&mut self, value: Value) -> Result<Option<(Block, Value)>> {
        let (sum, stream_scale) = match *self.graph.op(value) {
            Op::ScaleBy { x, factor } => (x, Some(factor)),
            _ => (value, None),
        };
        let Op::Add { a: stream, b: branch } = *self.graph.op(sum) else { return Ok(None) };
        let (branch, scale) = self.scale(branch);
        let (branch, post_norm) = self.row_norm(branch);
        let (pre_norm, body, out) = if let Op::Combine { .. } | Op::Add { .. } = self.graph.op(branch) {
            let mixture = self.mixture(branch, stream)?;
            (mixture.pre_norm, Body::Experts(mixture.experts), mixture.down)
        } else {
            let (inner, out) = self.linear(branch)?;
            let body = self.body(inner)?;
            (self.pre_norm(stream)?, body, out)
        };
        Ok(Some((Block { pre_norm, body, out, post_norm, scale, stream_scale }, stream)))
    }

    fn body(&mut self, value: Value) -> Result<Body> {
        let Op::Glu { gate, up, activation } = *self.graph.op(value) else { return self.attention(value, None) };
        let gate = self.projection(gate)?;
        match *self.graph.op(up) {
            Op::Linear { .. } => Ok(Body::Ffn { gate, up: self.projection(up)?, activation }),
            Op::Attention { .. } => self.attention(up, Some((gate, activation))),
            Op::RmsNorm { .. } if activation == Activation::Silu => self.delta(up, gate),
            Op::Columns { x, start } if *self.layer_inputs.get_or_insert(x) == x => {
                Ok(Body::LayerInput { gate, activation, column: start })
            }
            _ => unrecognised(up, "a linear op, attention, the delta rule's norm or a per-layer input"),
        }
    }

    fn attention(&mut self, value: Value, gate: Option<(Projection, Activation)>) -> Result<Body> {
        let Op::Attention { q, append, spec } = *self.graph.op(value) else {
            return unrecognised(value, "attention or a gated linear unit");
        };
        let (q, rotary) = self.rope(q, spec.heads.dim);
        let (q, query_norm) = self.norm(q, spec.heads.dim);
        let query = self.projection(q)?;
        let append = append.map(|append| self.key_value(append, spec.heads.dim, rotary)).transpose()?;
        Ok(Body::Attention(Attention { spec, query, query_norm, rotary, append, gate }))
    }

    fn key_value(&mut self, [k, v]: [Value; 2], dim: usize, rotary: Option<RotaryId>) -> Result<KeyValue> {
        let (unrotated, key_rotary) = self.rope(k, dim);
        if key_rotary != rotary {
            return unrecognised(k, "rotated as its query is");
        }
        let (k, key_norm) = self.norm(unrotated, dim);
        let (v, value_norm) = match *self.graph.op(v) {
            Op::GainlessNorm { x, head_dim, eps } if head_dim == dim => (x, Some(eps)),
            _ => (v, None),
        };
        let key = self.projection(k)?;
        let value = (v != k).then(|| self.projection(v)).transpose()?;
        Ok(KeyValue { key, key_norm, value, value_norm })
    }

    fn delta(&mut self, normed: Value, gate: Projection) -> Result<Body> {
        let mixed = self.graph.op(normed).inputs()[0];
        let Op::Delta { qkv, a, b, log_rate, step_bias, recurrence } = *self.graph.op(mixed) else {
            return unrecognised(mixed, "the delta rule");
        };
        let Op::Conv { x, taps, .. } = *self.graph.op(qkv) else { return unrecognised(qkv, "a convolution") };
        let shape = self.graph.recurrences()[recurrence.index()];
        let (_, Some(norm)) = self.norm(normed, shape.value_dim) else {
            return unrecognised(normed, "a norm of each head");
        };
        let (qkv, a, b) = (self.projection(x)?, self.projection(a)?, self.projection(b)?);
        Ok(Body::Delta(GatedDelta { recurrence, shape, qkv, gate, a, b, taps, log_rate, step_bias, norm }))
    }

    /// A scale of the sum is taken into its two terms.
    fn layer_inputs(&self, value: Value, stream: Value) -> Result<LayerInputs> {
        let (sum, scale) = self.scale(value);
        let Op::Add { a, b } = *self.graph.op(sum) else { return unrecognised(sum, "the sum of per-layer inputs") };
        let Op::RmsNorm { x, gain, eps } = *self.graph.op(b) else { return unrecognised(b, "a norm") };
        let (projected, projection_scale) = self.scale(x);
        let (input, projection) = self.linear(projected)?;
        if input != stream {
            return unrecognised(input, "the start of the residual stream");
        }
        let unscaled = self.embedding(a)?;
        let embedding = Embedding { scale: unscaled.scale * scale, ..unscaled };
        Ok(LayerInputs { embedding, projection, projection_scale, norm: RmsNorm { gain, eps }, scale })
    }
}
