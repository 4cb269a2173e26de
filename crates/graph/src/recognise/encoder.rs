//! From a graph's nodes to its [`Encoder`]. It walks back from the pooled row.

use super::{Recogniser, Result, unrecognised};
use crate::blocks::RmsNorm;
use crate::encoder::{Block, Body, Dense, Encoder, Key, Nonlinearity, Norm, SampleAttention, Table, Turned};
use crate::{AttentionSpec, Graph, Op, Value};

impl Graph {
    pub fn encoder(&self) -> Result<Encoder> {
        Recogniser { graph: self, input: None, layer_inputs: None }.encoder()
    }
}

impl Recogniser<'_> {
    fn encoder(mut self) -> Result<Encoder> {
        let (mut value, mut head) = (self.graph.logits(), Vec::new());
        let (normed, pooling) = loop {
            if let Op::Pool { x, pooling } = *self.graph.op(value) {
                break (x, pooling);
            }
            let (projected, function) = self.nonlinearity(value);
            let (x, projection) = self.linear(projected)?;
            head.insert(0, Dense { projection, function });
            value = x;
        };
        let (mut stream, norm) = self.any_norm(normed)?;
        let mut blocks = Vec::new();
        while let Some((block, before)) = self.encoder_block(stream)? {
            blocks.push(block);
            stream = before;
        }
        blocks.reverse();
        Ok(Encoder { width: self.graph.width(stream), tables: self.tables(stream)?, blocks, norm, pooling, head })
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

    fn tables(&self, value: Value) -> Result<Vec<Table>> {
        match *self.graph.op(value) {
            Op::Embedding { table } => Ok(vec![Table { weight: table, key: Key::Token }]),
            Op::Lookup { table, key } => Ok(vec![Table { weight: table, key }]),
            Op::Add { a, b } => Ok([self.tables(a)?, self.tables(b)?].concat()),
            _ => unrecognised(value, "a sum of embeddings or a residual sum"),
        }
    }

    /// The block that ends in `value`, if any does, and the stream before its norm.
    fn encoder_block(&mut self, value: Value) -> Result<Option<(Block, Value)>> {
        let Op::Add { a: kept, b: branch } = *self.graph.op(value) else { return Ok(None) };
        let Ok((inner, out)) = self.linear(branch) else { return Ok(None) };
        let body = self.encoder_body(inner)?;
        let normed = self.input.take().expect("every body has a projection");
        let (stream, norm) = self.any_norm(normed)?;
        if kept != stream && kept != normed {
            return unrecognised(kept, "its block's input, before or after the norm");
        }
        Ok(Some((Block { norm, post_norm: kept == normed, body, out }, stream)))
    }

    fn encoder_body(&mut self, value: Value) -> Result<Body> {
        let ([q, k, v], spec) = match *self.graph.op(value) {
            Op::Activate { x, function } => {
                return Ok(Body::Ffn(Dense { projection: self.projection(x)?, function: Some(function) }));
            }
            Op::Glu { gate, up, activation } => {
                return Ok(Body::GatedFfn { gate: self.projection(gate)?, up: self.projection(up)?, activation });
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
        let (query, key) = (self.turned(q, spec.heads.dim)?, self.turned(k, spec.heads.dim)?);
        Ok(Body::Attention { spec, query, key, value: self.projection(v)? })
    }

    fn turned(&mut self, value: Value, dim: usize) -> Result<Turned> {
        let (value, rotary) = self.rope(value, dim);
        let (value, norm) = self.norm(value, dim);
        Ok(Turned { projection: self.projection(value)?, norm, rotary })
    }
}
