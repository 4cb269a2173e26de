//! What a learner must do.

use soliton_graph::TokenId;
use soliton_plan::train::{AdamW, Arena, Batch};

use super::Make;
use super::rig::{Rig, Setup, close, noise, norm};
use crate::{Check, Failure, ensure};

const SCALE: f32 = 0.03;

const ARENAS: [Arena; 4] = [Arena::Weights, Arena::Gradients, Arena::FirstMoments, Arena::SecondMoments];

/// Each setting is large enough to show if it is dropped.
const ADAMW: AdamW =
    AdamW { step: 1, learning_rate: 0.02, betas: (0.8, 0.95), eps: 1e-3, weight_decay: 0.3, gradient_scale: 0.6 };

pub fn gradients(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let compiles = rig.learner.counters().kernel_compiles;
    rig.check_batch(&rig.batch(setup.lengths, 1), SCALE)?;
    let (found, expected) =
        (rig.learner.gradient_norm()?, norm(rig.read(Arena::Gradients)?.into_iter().map(f64::from)));
    ensure!((found - expected).abs() <= 1e-5 * expected, "the gradients' norm is {found}, not {expected}");
    no_compile_since(&rig, compiles)
}

fn no_compile_since(rig: &Rig, compiles: u64) -> Check {
    ensure!(rig.learner.counters().kernel_compiles == compiles, "a kernel was compiled after the start");
    Ok(())
}

fn same_bits(found: &[f32], expected: &[f32], what: &str) -> Check {
    let first = found.iter().zip(expected).position(|(found, expected)| found.to_bits() != expected.to_bits());
    first.map_or(Ok(()), |at| Err(Failure(format!("{what}: element {at} is {:e}, not {:e}", found[at], expected[at]))))
}

/// What a long batch leaves in the scratch must not reach a short one, or a resumed run would differ.
pub fn short_after_long(make: &mut Make<'_>, setup: &Setup) -> Check {
    let (mut fresh, mut used) = (Rig::start(make, setup)?, Rig::start(make, setup)?);
    let short = fresh.batch(&[5, 8], 2);
    fresh.check_batch(&short, SCALE)?;
    used.learner.accumulate(&used.batch(setup.lengths, 1), SCALE)?;
    used.learner.write(Arena::Gradients, 0, &vec![0.0; used.plan.arena_len()])?;
    used.learner.accumulate(&short, SCALE)?;
    same_bits(&used.read(Arena::Gradients)?, &fresh.read(Arena::Gradients)?, "the gradients")
}

/// One sample at a time, which also checks that gradients add up.
pub fn packed_matches_unpacked(make: &mut Make<'_>, setup: &Setup) -> Check {
    let (mut packed, mut unpacked) = (Rig::start(make, setup)?, Rig::start(make, setup)?);
    let (batch, compiles) = (packed.batch(setup.lengths, 1), unpacked.learner.counters().kernel_compiles);
    let mut loss = 0.0;
    for rows in batch.samples() {
        let sample = Batch { labels: batch.labels[rows.clone()].to_vec(), ..Batch::unlabelled(&batch.tokens[rows]) };
        loss += unpacked.learner.accumulate(&sample, SCALE)?;
    }
    no_compile_since(&unpacked, compiles)?;
    unpacked.check_gradients(unpacked.expected(&batch), SCALE)?;
    unpacked.check_loss(loss, packed.learner.accumulate(&batch, SCALE)?)?;
    let expected: Vec<_> = packed.read(Arena::Gradients)?.into_iter().map(f64::from).collect();
    close(&unpacked.read(Arena::Gradients)?, &expected, packed.tolerance() / 2.0)
}

/// Each row's loss, and a gradient in which samples have weights of either sign.
pub fn weighted_samples(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let batch = Batch { weights: vec![1.5, 4.0, -0.5], ..rig.batch(setup.lengths, 1) };
    let (mut losses, mut gradients) = (Vec::new(), vec![0.0; rig.plan.arena_len()]);
    for (rows, &weight) in batch.samples().zip(&batch.weights) {
        let sample = Batch { labels: batch.labels[rows.clone()].to_vec(), ..Batch::unlabelled(&batch.tokens[rows]) };
        for (logits, label) in rig.tape(&sample.tokens).logits().iter().zip(&sample.labels) {
            let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
            losses.extend(label.map(|label| total.ln() - logits[label.index()]));
        }
        rig.check_batch(&sample, SCALE * weight)?;
        gradients.iter_mut().zip(rig.read(Arena::Gradients)?).for_each(|(sum, term)| *sum += f64::from(term));
        rig.learner.write(Arena::Gradients, 0, &vec![0.0; gradients.len()])?;
    }
    close(&rig.learner.row_losses(&batch)?, &losses, rig.tolerance())
        .map_err(|failure| failure.within("the losses"))?;
    let loss = rig.learner.accumulate(&batch, SCALE)?;
    rig.check_loss(loss, losses.iter().sum())?;
    close(&rig.read(Arena::Gradients)?, &gradients, rig.tolerance() / 2.0)
}

pub fn no_labels(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let batch = rig.batch(setup.lengths, 1);
    rig.learner.accumulate(&batch, SCALE)?;
    let before = rig.read(Arena::Gradients)?;
    let loss = rig.learner.accumulate(&Batch::unlabelled(&batch.tokens[..9]), SCALE)?;
    ensure!(loss == 0.0, "the loss of no labels is {loss}");
    ensure!(rig.read(Arena::Gradients)? == before, "a batch with no labels changed the gradients");
    Ok(())
}

pub fn bad_batches_are_refused(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let (good, unknown) = (rig.batch(&[2], 1), TokenId::from_index(rig.plan.graph.vocab()));
    let bad = [
        ("no rows", Batch::default()),
        ("too many rows", rig.batch(&setup.lengths.repeat(2), 1)),
        ("a sample that is too long", rig.batch(&[rig.plan.target.sample_rows + 1], 1)),
        ("an unknown token", Batch::unlabelled(&[unknown])),
        ("more weights than samples", Batch { weights: vec![1.0; 2], ..good.clone() }),
        ("an unknown label", Batch { labels: vec![Some(unknown); 2], ..good.clone() }),
    ];
    for (what, batch) in bad {
        ensure!(rig.learner.accumulate(&batch, SCALE).is_err(), "it learnt from a batch with {what}");
        ensure!(rig.learner.evaluate(&batch).is_err(), "it evaluated a batch with {what}");
    }
    rig.check_batch(&good, SCALE)
}

pub fn evaluate_and_logits(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let (batch, compiles) = (rig.batch(setup.lengths, 1), rig.learner.counters().kernel_compiles);
    let loss = rig.learner.evaluate(&batch)?;
    rig.check_loss(loss, rig.expected(&batch).loss)?;
    for rows in [setup.lengths[0], 1] {
        let (logits, tape) = (rig.learner.logits(&batch.tokens[..rows])?, rig.tape(&batch.tokens[..rows]));
        close(&logits, &tape.logits()[rows - 1], rig.tolerance()).map_err(|failure| failure.within("the logits"))?;
    }
    ensure!(rig.read(Arena::Gradients)?.iter().all(|&value| value == 0.0), "a forward pass changed the gradients");
    no_compile_since(&rig, compiles)
}

/// The losses, norms and arenas after a step, and the gradients of a second.
fn history(make: &mut Make<'_>, setup: &Setup) -> Result<(Vec<f64>, Vec<f32>), Failure> {
    let mut rig = Rig::start(make, setup)?;
    let mut figures = vec![rig.learner.accumulate(&rig.batch(setup.lengths, 1), SCALE)?, rig.learner.gradient_norm()?];
    rig.learner.update(&ADAMW)?;
    figures.push(rig.learner.accumulate(&rig.batch(&setup.lengths[1..], 2), SCALE)?);
    let arenas: Vec<_> = ARENAS.into_iter().map(|arena| rig.read(arena)).collect::<Result<_, _>>()?;
    Ok((figures, arenas.concat()))
}

fn same_history(make: &mut Make<'_>, first: &Setup, second: &Setup) -> Check {
    let (expected, found) = (history(make, first)?, history(make, second)?);
    ensure!(found.0 == expected.0, "the losses and the norm are {:?}, not {:?}", found.0, expected.0);
    same_bits(&found.1, &expected.1, "the arenas")
}

pub fn runs_have_the_same_bits(make: &mut Make<'_>, setup: &Setup) -> Check {
    same_history(make, setup, setup)
}

pub fn recompute_has_the_same_bits(make: &mut Make<'_>, setup: &Setup) -> Check {
    same_history(make, setup, &Setup { recompute: true, ..setup.clone() })
}

/// One number's place in each of [`ARENAS`], after an update.
fn updated([weight, gradient, first, second]: [f64; 4], adamw: &AdamW, decays: bool) -> [f64; 4] {
    let [rate, beta1, beta2, eps, decay, scale] =
        [adamw.learning_rate, adamw.betas.0, adamw.betas.1, adamw.eps, adamw.weight_decay, adamw.gradient_scale]
            .map(f64::from);
    let first = beta1 * first + (1.0 - beta1) * scale * gradient;
    let second = beta2 * second + (1.0 - beta2) * (scale * gradient).powi(2);
    let unbiased = |moment: f64, beta: f64| moment / (1.0 - beta.powf(adamw.step as f64));
    let kept = if decays { weight * (1.0 - rate * decay) } else { weight };
    [kept - rate * unbiased(first, beta1) / (unbiased(second, beta2).sqrt() + eps), 0.0, first, second]
}

/// Updates from given gradients, and then learns with the new weights, which any copy of them must have followed.
pub fn adamw(make: &mut Make<'_>, setup: &Setup) -> Check {
    let mut rig = Rig::start(make, setup)?;
    let (plan, compiles) = (rig.plan.clone(), rig.learner.counters().kernel_compiles);
    for step in 1..=3 {
        for parameter in &plan.parameters {
            let gradient = |index| 0.01 * noise(step + parameter.offset as u64, index);
            let dense: Vec<_> = (0..parameter.rows * parameter.columns).map(gradient).collect();
            rig.learner.write(Arena::Gradients, parameter.offset, &parameter.padded(&dense))?;
        }
        let before: Vec<_> = ARENAS.into_iter().map(|arena| rig.read(arena)).collect::<Result<_, _>>()?;
        let adamw = AdamW { step, ..ADAMW };
        rig.learner.update(&adamw)?;
        for (index, arena) in ARENAS.into_iter().enumerate() {
            rig.each(arena, |parameter, found| {
                let [w, g, m, v] = [0, 1, 2, 3].map(|arena| parameter.dense(&before[arena][parameter.range()]));
                let after = |at: usize| updated([w[at], g[at], m[at], v[at]].map(f64::from), &adamw, parameter.decays);
                close(found, &(0..found.len()).map(|at| after(at)[index]).collect::<Vec<_>>(), 1e-5)
            })?;
        }
    }
    rig.follow()?;
    rig.check_batch(&rig.batch(setup.lengths, 1), SCALE).map_err(|failure| failure.within("after the updates"))?;
    no_compile_since(&rig, compiles)
}
