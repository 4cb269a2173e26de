//! Linear steps, with their biases and adapters.

use std::ops::Range;

use soliton_plan::Error;
use soliton_plan::train::{Adapter, Arena, Linear, Part};

use super::product::Product;
use super::{ROW_SPAN, Run, vector};
use crate::memory::Buffer;
use crate::simd::Simd;

/// Rows that take the same weights: all of a batch's, or one expert's.
struct Group {
    expert: usize,
    rows: Range<usize>,
}

impl Group {
    fn all<S: Simd>(run: &Run<'_, S>, linear: &Linear) -> Vec<Self> {
        match linear.choices {
            Some(choices) => run.grouping(choices).groups().map(|(expert, rows)| Self { expert, rows }).collect(),
            None => vec![Self { expert: 0, rows: 0..run.rows() }],
        }
    }

    /// Its share of a weight's rows or columns, of which each expert has `len`.
    fn own(&self, len: usize) -> Range<usize> {
        self.expert * len..(self.expert + 1) * len
    }

    fn of<'a>(&self, buffer: Buffer<'a>) -> Buffer<'a> {
        buffer.rows(self.rows.clone())
    }

    fn share<'a>(&self, out: Buffer<'a>, part: &Part) -> Buffer<'a> {
        self.of(out).columns(part.column..part.column + part.width)
    }

    fn narrow<'a>(&self, low: Option<Buffer<'a>>, adapter: &Adapter) -> Buffer<'a> {
        self.of(low.expect("a step with an adapter has `low`")).columns(adapter.column..adapter.column + adapter.rank)
    }

    /// `sizes` are the widths of the part's input and output.
    fn factors<'a, S: Simd>(&self, run: &Run<'a, S>, arena: Arena, of: &Adapter, sizes: [usize; 2]) -> [Buffer<'a>; 2] {
        let [a, b] = [of.a, of.b].map(|id| run.store.factor(arena, id));
        [a.columns(self.own(sizes[0])), b.rows(self.own(sizes[1]))]
    }
}

pub fn forward<S: Simd>(run: &Run<'_, S>, linear: &Linear) -> Result<(), Error> {
    Group::all(run, linear).iter().try_for_each(|group| forward_group(run, linear, group))
}

pub fn backward<S: Simd>(run: &Run<'_, S>, linear: &Linear) -> Result<(), Error> {
    Group::all(run, linear).iter().try_for_each(|group| backward_group(run, linear, group))
}

fn forward_group<S: Simd>(run: &Run<'_, S>, linear: &Linear, group: &Group) -> Result<(), Error> {
    // SAFETY: the step only reads its input.
    let x = unsafe { group.of(run.value(linear.x)).all() };
    for part in &linear.parts {
        let (out, own) = (group.share(run.value(linear.out), part), group.own(part.width));
        // SAFETY: the step has its output.
        unsafe { run.multiply(Product::new(x, run.store.matrix(part.weight).rows(own.clone()), out).transposed())? };
        if let Some(bias) = part.bias {
            let bias = &run.store.vector(bias)[own];
            run.workers.spans((x.rows, ROW_SPAN), part.width, &|rows, _| {
                // SAFETY: each task has its own rows.
                rows.for_each(|row| vector::add(unsafe { out.row_mut(row) }, bias));
            })?;
        }
        if let Some(adapter) = &part.adapter {
            let low = group.narrow(linear.low.map(|low| run.value(low)), adapter);
            let [a, b] = group.factors(run, Arena::Weights, adapter, [x.width, part.width]);
            // SAFETY: no step writes weights, and this one has `low` and its output.
            unsafe {
                run.multiply(Product::new(x, a.all(), low).transposed())?;
                run.multiply(Product::new(low.all(), b.all(), out).transposed().scaled(adapter.scale).adding(true))?;
            }
        }
    }
    Ok(())
}

fn backward_group<S: Simd>(run: &Run<'_, S>, linear: &Linear, group: &Group) -> Result<(), Error> {
    let (x, dx) = (group.of(run.value(linear.x)), run.wanted(linear.x).map(|dx| group.of(dx)));
    for (index, part) in linear.parts.iter().enumerate() {
        let own = group.own(part.width);
        // SAFETY: the step only reads its output's gradient.
        let dy = unsafe { group.share(run.gradient(linear.out), part).all() };
        if let Some(dx) = dx {
            let weight = run.store.matrix(part.weight).rows(own.clone());
            // SAFETY: the step has its input's gradient.
            unsafe { run.multiply(Product::new(dy, weight, dx).adding(index > 0))? };
        }
        if let Some(gradient) = run.store.gradient(part.weight) {
            // SAFETY: the step only reads its input, and has its parameters' gradients.
            unsafe { run.correlate(dy, x.all(), 1.0, gradient.rows(own.clone()))? };
        }
        if let Some(gradient) = part.bias.and_then(|bias| run.store.gradient(bias)) {
            run.add_rows_to(dy, gradient.columns(own))?;
        }
        if let Some(adapter) = &part.adapter {
            let [low, dlow] =
                [Run::value, Run::gradient].map(|of| group.narrow(linear.low.map(|low| of(run, low)), adapter));
            let [[a, b], [da, db]] = [Arena::Weights, Arena::Gradients]
                .map(|arena| group.factors(run, arena, adapter, [x.width(), part.width]));
            // SAFETY: as above. The gradient of `low` is the step's too, and is read only once it is complete.
            unsafe {
                run.correlate(dy, low.all(), adapter.scale, db)?;
                run.multiply(Product::new(dy, b.all(), dlow).scaled(adapter.scale))?;
                run.correlate(dlow.all(), x.all(), 1.0, da)?;
                dx.map_or(Ok(()), |dx| run.multiply(Product::new(dlow.all(), a.all(), dx).adding(true)))?;
            }
        }
    }
    Ok(())
}
