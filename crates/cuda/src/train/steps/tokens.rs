//! What trained tokens' rows add to a frozen embedding and head.
//!
//! In the head they are a narrow product of their own, whose columns are scattered among the logits.

use soliton_graph::WeightId;
use soliton_plan::train::{Arena, Parameter};
use soliton_plan::{Element, Error};

use super::products::{ADD, Slab, WRITE};
use crate::prefill::gemm::Transposed;
use crate::prefill::kernels::{Extent, Matrix};
use crate::train::kernels::{Kernel, TokenKernels, padded};
use crate::train::parameters::{AddRows, Columns};
use crate::train::run::Run;
use crate::train::sizes;

impl<'a> Run<'a> {
    fn token_kernels(&self) -> &'a TokenKernels {
        self.program.kernels.tokens.as_ref().expect("a plan that trains tokens has their kernels")
    }

    pub fn add_token_rows(&mut self, table: WeightId, residual: Matrix) -> Result<(), Error> {
        let Some(rows) = self.program.plan.token_rows(table) else { return Ok(()) };
        let extent = Extent::of_fours(self.rows, rows.columns);
        let added = self.program.arenas.matrix(Arena::Weights, rows);
        let parameter = AddRows { residual, added, token_rows: self.inputs.token_rows, extent };
        self.launch(&self.token_kernels().add_rows, extent.blocks(), &parameter)
    }

    pub fn add_token_logits(&mut self, head: WeightId, x: Slab, logits: Slab) -> Result<(), Error> {
        let Some(rows) = self.program.plan.token_rows(head) else { return Ok(()) };
        let narrow = self.token_logits(rows, x)?;
        self.move_columns(&self.token_kernels().add_logits, logits, narrow)
    }

    /// As [`Self::add_token_logits`], for one row that is on the host.
    pub fn add_last_token_logits(&mut self, head: WeightId, x: Slab, logits: &mut [f32]) -> Result<(), Error> {
        let plan = &self.program.plan;
        let Some(rows) = plan.token_rows(head) else { return Ok(()) };
        self.token_logits(rows, x)?;
        let added = self.program.work.read::<f32>(sizes::loss_input_bytes(plan, rows.columns), rows.rows)?;
        plan.trained_tokens().iter().zip(added).for_each(|(token, added)| logits[token.index()] += added);
        Ok(())
    }

    /// From the logits' gradient, adds to those of the rows and of `x`.
    pub fn token_logits_back(
        &mut self,
        head: WeightId,
        x: Slab,
        gradient: Slab,
        x_gradient: Slab,
    ) -> Result<(), Error> {
        let Some(rows) = self.program.plan.token_rows(head) else { return Ok(()) };
        let (arenas, narrow) = (&self.program.arenas, self.narrow(rows, x.rows, Element::Bf16));
        self.move_columns(&self.token_kernels().take_logits, gradient, narrow)?;
        self.add_outer(narrow, x, arenas.matrix(Arena::Gradients, rows), 1.0)?;
        self.multiply(Transposed::Weight, narrow, arenas.rounded(rows), x_gradient, ADD)
    }

    fn token_logits(&mut self, rows: &Parameter, x: Slab) -> Result<Slab, Error> {
        let narrow = self.narrow(rows, x.rows, Element::F32);
        self.multiply(Transposed::Neither, x, self.program.arenas.rounded(rows), narrow, WRITE)?;
        Ok(narrow)
    }

    /// Room for a column for each trained token, after what the loss keeps in the work buffer.
    fn narrow(&self, rows: &Parameter, count: usize, element: Element) -> Slab {
        let offset = sizes::loss_input_bytes(&self.program.plan, rows.columns);
        let matrix = Matrix { address: self.program.work.address() + offset as u64, pitch: padded(rows.rows) as u64 };
        Slab { element, ..Slab::new(matrix, count, rows.rows) }
    }

    fn move_columns(&mut self, kernel: &Kernel, logits: Slab, narrow: Slab) -> Result<(), Error> {
        let ((tokens, count), extent) = (self.inputs.trained_tokens, Extent::new(narrow.rows, narrow.width));
        let parameter = Columns { logits: logits.matrix, narrow: narrow.matrix, tokens, count: count as u64, extent };
        self.launch(kernel, extent.blocks(), &parameter)
    }
}
