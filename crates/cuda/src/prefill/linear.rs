//! A linear step: its products, and then any adapter's terms, its biases, scale and epilogue.
//! Its launches are sound for the reasons that [`super::steps`] gives.

use soliton_plan::{Element, Epilogue, Error, Linear};

use super::Workspace;
use super::params::{self, Extent, Matrix};
use super::products::Destination;
use super::steps::Pass;

/// Such a step stores its term in the workspace first. cuBLASLt could scale as it adds, but its kernels are free to
/// round that differently, and which one it takes depends on the count of rows.
pub fn adds_scaled_term(linear: &Linear) -> bool {
    matches!(linear.epilogue, Epilogue::Residual { .. }) && linear.scale != 1.0
}

impl Pass<'_> {
    pub fn linear(&self, workspace: &mut Workspace, linear: &Linear, slot: Option<usize>) -> Result<(), Error> {
        let out = self.matrix(linear.out);
        match linear.epilogue {
            Epilogue::Store => {
                self.project(workspace, linear, slot, out, false)?;
                self.rescale(linear.out, linear.scale, None)
            }
            Epilogue::SoftCap(cap) => {
                self.project(workspace, linear, slot, out, false)?;
                self.rescale(linear.out, linear.scale, Some(cap))
            }
            Epilogue::Residual { next: None } if adds_scaled_term(linear) => {
                let term = Matrix { address: workspace.term.address(), ..out };
                self.project(workspace, linear, slot, term, false)?;
                self.add_branch(&params::AddBranch {
                    branch: term,
                    residual: out,
                    runs: 1,
                    run_width: self.width(linear.out) as u32,
                    scale: linear.scale,
                    accumulate: 1,
                    ..Default::default()
                })
            }
            Epilogue::Residual { next: None } => self.project(workspace, linear, slot, out, true),
            Epilogue::Residual { next: Some(_) } | Epilogue::Glu(_) | Epilogue::Gate { .. } => {
                unreachable!("prefill's target has no folds")
            }
        }
    }

    /// Puts the products, the adapters' terms and the biases in `matrix`, which has the shape of the step's own output.
    fn project(
        &self,
        workspace: &mut Workspace,
        linear: &Linear,
        slot: Option<usize>,
        matrix: Matrix,
        accumulates: bool,
    ) -> Result<(), Error> {
        let out = Destination { matrix, element: self.program.plan.buffer(linear.out).element, accumulates };
        self.multiply(workspace, linear, slot, out)?;
        linear.shrunk.map_or(Ok(()), |shrunk| self.expand(shrunk, &linear.parts, out))?;
        let add_bias = match out.element {
            Element::F32 => &self.program.kernels.rows.bias_f32,
            Element::Bf16 => &self.program.kernels.rows.bias_bf16,
        };
        for part in &linear.parts {
            let Some(bias) = part.bias else { continue };
            let bias = params::Bias {
                out: out.at_column(part.column),
                bias: self.weights.address(bias),
                extent: Extent::new(self.rows.len(), part.width),
            };
            // SAFETY: see the module's comment.
            unsafe { add_bias.launch(bias.extent.blocks(), &bias)? };
        }
        Ok(())
    }
}
