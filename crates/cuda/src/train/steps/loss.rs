//! The output layer and the cross-entropy, on the rows that have a label.

use soliton_plan::train::{Loss, Pass};
use soliton_plan::{Element, Error};

use super::linear::{Slab, WRITE};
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
        let (program, width, (labels, labelled)) = (self.program, padded(loss.x.value.width), self.inputs.labels);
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
            let cross_entropy = CrossEntropy {
                logits: logits.matrix,
                labels: word(labels, first),
                losses: word(program.losses.address(), first),
                vocab: vocab as u32,
                learns: (pass == Pass::Backward).into(),
                scale: self.scale,
                cap: program.plan.loss().cap.unwrap_or_default(),
            };
            self.launch(&kernels.cross_entropy, count, &cross_entropy)?;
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
