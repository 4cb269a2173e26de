//! The steps of a mixture of experts, but for its products.
//!
//! The host waits for a route, and groups its choices, since each expert's rows are a product of their own. The buffer
//! then holds each choice's place among the copies, with no padding.

use bytemuck::{Pod, Zeroable};
use soliton_plan::train::{self, Choices, Grouping, Operand, Pass, balance_slopes};
use soliton_plan::{BufferId, Error};

use crate::prefill::kernels::{Extent, Matrix, WARPS, parameters};
use crate::train::kernels::blocks::Experts;
use crate::train::run::Run;

parameters! {
    struct Route {
        logits: Matrix, logits_gradient: Matrix, weights: Matrix, slopes: Matrix, partials: Matrix,
        expert_scales: u64, choices: u64, rows: u32, experts: u32, chosen: u32, renormalise: u32,
        scale: f32, loss_scale: f32,
    }
    struct Copies {
        rows: Matrix, copies: Matrix, weights: Matrix, values: Matrix, dots: Matrix, places: u64, extent: Extent,
        chosen: u32, unused: u32,
    }
}

impl<'a> Run<'a> {
    fn expert_kernels(&self) -> &'a Experts {
        self.program.kernels.experts.as_ref().expect("a mixture has its kernels")
    }

    pub fn route(&mut self, pass: Pass, route: &train::Route) -> Result<(), Error> {
        let (kernels, Choices { routing, buffer }) = (self.expert_kernels(), route.choices);
        let partials = route.expert_scales.map(|scales| self.partials(scales, routing.experts)).unwrap_or_default();
        let parameter = Route {
            logits: self.matrix(route.logits.value),
            logits_gradient: self.flowing(pass, route.logits),
            weights: self.flowing(pass, route.weights),
            slopes: route.slopes.map_or_else(Matrix::default, |slopes| self.buffer(slopes)),
            partials,
            expert_scales: route.expert_scales.map_or(0, |scales| self.vector(scales)),
            choices: self.buffer(buffer).address,
            rows: self.rows as u32,
            experts: routing.experts as u32,
            chosen: routing.chosen as u32,
            renormalise: routing.renormalise.into(),
            scale: route.scale,
            loss_scale: self.scale,
        };
        if pass == Pass::Backward {
            self.launch(&kernels.route_back, self.rows.div_ceil(WARPS), &parameter)?;
            return route.expert_scales.map_or(Ok(()), |scales| self.add_partials(scales, partials, self.rows));
        }
        self.launch(&kernels.route, self.rows.div_ceil(WARPS), &parameter)?;
        let (scratch, offset) = (&self.program.scratch, self.program.plan.buffer(buffer).offset);
        let grouping = Grouping::new(routing.experts, scratch.read(offset, self.rows * routing.chosen)?);
        scratch.write(offset, &grouping.places)?;
        self.groupings.insert(buffer, grouping);
        Ok(())
    }

    pub fn balance(&mut self, layers: &[Choices], out: BufferId) -> Result<(), Error> {
        let layers: Vec<_> = layers.iter().map(|choices| &self.groupings[&choices.buffer]).collect();
        let (buffer, mut all) = (self.program.plan.buffer(out), Vec::new());
        for (rows, mut slopes) in balance_slopes(&self.program.plan, self.batch, &layers) {
            slopes.resize(buffer.pitch, 0.0);
            all.extend(slopes.repeat(rows.len()));
        }
        self.program.scratch.write(buffer.offset, &all)
    }

    fn copies(&self, pass: Pass, choices: Choices, rows: Operand, copies: Operand) -> Copies {
        Copies {
            rows: self.flowing(pass, rows),
            copies: self.flowing(pass, copies),
            places: self.buffer(choices.buffer).address,
            extent: Extent::new(self.rows, rows.value.width),
            chosen: choices.routing.chosen as u32,
            ..Copies::zeroed()
        }
    }

    fn spread(&mut self, copies: Copies) -> Result<(), Error> {
        self.launch(&self.expert_kernels().spread, (self.rows * copies.chosen as usize).div_ceil(WARPS), &copies)
    }

    fn collect(&mut self, copies: Copies) -> Result<(), Error> {
        self.launch(&self.expert_kernels().collect, copies.extent.blocks(), &copies)
    }

    pub fn dispatch(&mut self, pass: Pass, choices: Choices, [x, out]: [Operand; 2]) -> Result<(), Error> {
        let copies = self.copies(pass, choices, x, out);
        if pass == Pass::Forward { self.spread(copies) } else { self.collect(copies) }
    }

    pub fn combine(&mut self, pass: Pass, choices: Choices, [x, weights, out]: [Operand; 3]) -> Result<(), Error> {
        let copies = Copies { weights: self.matrix(weights.value), ..self.copies(pass, choices, out, x) };
        if pass == Pass::Forward {
            return self.collect(copies);
        }
        self.spread(Copies { values: self.matrix(x.value), dots: self.gradient(weights), ..copies })
    }
}
