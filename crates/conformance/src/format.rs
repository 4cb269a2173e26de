//! One quantised format, closely enough to see one wrong byte in each block.

use soliton_graph::{Tensor, WeightRole, WeightSpec};
use soliton_plan::Backend;

use crate::reference::Reference;
use crate::rig::{Edited, Rig};
use crate::{Check, Distance, accuracy};

/// The rows whose logits are checked: half in prefill, and half in decode.
const ROWS: usize = 16;

/// Checks the whole model, and then its embedding and head alone. The other matrices stay in the graph, so that a GPU
/// compiles nothing more.
pub fn closely<B: Backend>(rig: &mut Rig<B>) -> Check {
    accuracy::context(rig, 11, 11)?;
    rig.distances.finish()?;

    let model = rig.model;
    let weights = Edited(&model.weights, silence_blocks);
    rig.replace_weights(&weights)?;
    let mut references = [Reference::of(rig.numerics(), &model.graph, &weights)?];
    references[0].limit = Distance::HEAD_ALONE;
    let mut sequences = [rig.sequence(0, ROWS)?];
    let head_alone = |failure: crate::Failure| failure.within("the head alone");
    accuracy::prefill(rig, &mut sequences[0], &mut references[0], 2).map_err(head_alone)?;
    (0..ROWS / 2).try_for_each(|_| accuracy::decode(rig, &mut sequences, &mut references, 1)).map_err(head_alone)
}

/// Zeroes the gains in front of the blocks. The last norm's get alternate signs, or a tied head would give the input
/// token a logit so large that it would widen the limits.
fn silence_blocks(spec: &WeightSpec, _: &Tensor, data: &mut [u8]) {
    if spec.name == "norm.weight" {
        data.iter_mut().skip(3).step_by(2 * size_of::<f32>()).for_each(|sign| *sign ^= 0x80);
    } else if spec.role == WeightRole::Gain {
        data.fill(0);
    }
}

#[cfg(test)]
mod tests {
    use soliton_graph::{Evaluator, Format, TokenId};

    use super::*;
    use crate::Shape;

    #[test]
    fn any_one_wrong_byte_in_a_heads_blocks_is_beyond_the_limit() {
        for format in Format::ALL.into_iter().filter(|format| format.is_quantised()) {
            let model = Shape { width: 256, vocab: 131, blocks: vec![], format, ..Shape::small() }.model();
            let right = Evaluator::new(&model.graph, &model.weights).unwrap();
            // The low half of an f32 scale is finer than the bf16 that a GPU rounds it to.
            let has_f32 = [Format::ScaledNvfp4, Format::Fp8].contains(&format);
            let is_fine = |byte: &usize| has_f32 && (3..=4).contains(&(format.block_bytes() - byte));
            for byte in (0..format.block_bytes()).filter(|byte| !is_fine(byte)) {
                let damage = |spec: &WeightSpec, _: &Tensor, data: &mut [u8]| {
                    if spec.name == "head.weight" {
                        data.chunks_mut(format.block_bytes()).for_each(|block| block[byte] ^= 0xFF);
                    }
                };
                let mut wrong = Evaluator::new(&model.graph, &Edited(&model.weights, damage)).unwrap();
                let mut right = right.clone();
                let fails = |token| {
                    let worst = Distance::between(&wrong.step(token), &right.step(token)).worst;
                    worst.is_nan() || worst > Distance::HEAD_ALONE.worst
                };
                assert!((0..ROWS).map(TokenId::from_index).any(fails), "{format:?}, byte {byte}");
            }
        }
    }
}
