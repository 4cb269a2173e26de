//! The output layer and the cross-entropy, on the rows that have a label.

use std::ops::Range;

use soliton_plan::train::{Loss, Pass};
use soliton_plan::{Element, Error};

use super::products::{Slab, WRITE};
use crate::prefill::kernels::{Extent, Matrix};
use crate::train::kernels::padded;
use crate::train::parameters::{CrossEntropy, Move};
use crate::train::run::Run;

/// The address of entry `index` in a list of words.
fn word(list: u64, index: usize) -> u64 {
    list + (index * size_of::<u32>()) as u64
}

impl Run<'_> {
    /// Leaves each labelled row's loss in the program's `losses`.
    pub fn loss(&mut self, pass: Pass, loss: &Loss) -> Result<(), Error> {
        let (program, width, (_, labelled)) = (self.program, padded(loss.x.value.width), self.inputs.labels);
        let (kernels, most, vocab) = (&program.kernels, program.plan.target.loss_rows, program.plan.graph.vocab());
        let gathered = Matrix { address: program.work.address(), pitch: width as u64 };
        let sums = Matrix { address: gathered.address + (most * width * Element::Bf16.bytes()) as u64, ..gathered };
        for first in (0..labelled).step_by(most) {
            let count = most.min(labelled - first);
            let (rows, extent) = (word(self.inputs.order, first), Extent::new(count, width));
            let (x, logits) = (Slab::new(gathered, count, width), Slab::new(self.buffer(loss.logits), count, vocab));
            let gather = Move { from: self.matrix(loss.x.value), to: gathered, rows, extent };
            self.launch(&kernels.gather, extent.blocks(), &gather)?;
            self.apply(loss.weight, x, logits, WRITE)?;
            self.add_token_logits(loss.weight, x, logits)?;
            self.cross_entropy(pass, logits.matrix, first..first + count)?;
            if pass == Pass::Backward {
                let x_gradient = Slab { matrix: sums, element: Element::F32, ..x };
                self.apply_back(loss.weight, x, logits, Some(x_gradient), false)?;
                self.token_logits_back(loss.weight, x, logits, x_gradient)?;
                let scatter = Move { from: sums, to: self.gradient(loss.x), rows, extent };
                self.launch(&kernels.scatter, extent.blocks(), &scatter)?;
            }
        }
        if pass == Pass::Forward || labelled == self.rows {
            return Ok(());
        }
        let (rows, extent) = (word(self.inputs.order, labelled), Extent::new(self.rows - labelled, width));
        let zeros = Move { from: Matrix::default(), to: self.gradient(loss.x), rows, extent };
        self.launch(&kernels.scatter, extent.blocks(), &zeros)
    }

    /// `logits` are those of this range of the labelled rows. Each run of rows with one weight is a launch.
    fn cross_entropy(&mut self, pass: Pass, mut logits: Matrix, labelled: Range<usize>) -> Result<(), Error> {
        let (program, mut first) = (self.program, labelled.start);
        let runs: Vec<_> = self.inputs.weights[labelled].chunk_by(f32::eq).map(|run| (run[0], run.len())).collect();
        for (weight, count) in runs {
            let cross_entropy = CrossEntropy {
                logits,
                labels: word(self.inputs.labels.0, first),
                losses: word(program.losses.address(), first),
                vocab: program.plan.graph.vocab() as u32,
                learns: (pass == Pass::Backward).into(),
                scale: self.scale * weight,
                cap: program.plan.loss().cap.unwrap_or_default(),
            };
            self.launch(&program.kernels.cross_entropy, count, &cross_entropy)?;
            logits.address += logits.pitch * (count * Element::Bf16.bytes()) as u64;
            first += count;
        }
        Ok(())
    }

    /// The last row's logits. They stay f32, in the room of two rows.
    pub fn last_logits(&mut self, loss: &Loss) -> Result<Vec<f32>, Error> {
        let (mut x, vocab) = (self.matrix(loss.x.value), self.program.plan.graph.vocab());
        x.address += x.pitch * ((self.rows - 1) * Element::Bf16.bytes()) as u64;
        let logits = Slab { element: Element::F32, ..Slab::new(self.buffer(loss.logits), 1, vocab) };
        let x = Slab::new(x, 1, loss.x.value.width);
        self.apply(loss.weight, x, logits, WRITE)?;
        let mut logits = self.program.scratch.read(self.program.plan.buffer(loss.logits).offset, vocab)?;
        self.add_last_token_logits(loss.weight, x, &mut logits)?;
        Ok(logits.into_iter().map(|logit| loss.cap.map_or(logit, |cap| cap * (logit / cap).tanh())).collect())
    }
}
