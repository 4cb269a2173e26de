//! What every rank but the first does. It never touches the output folder.

use std::sync::mpsc::sync_channel;
use std::thread;

use soliton_models::Checkpoint;
use soliton_plan::train::Trainer;

use super::Order;
use crate::reference::Reference;
use crate::settings::Record;
use crate::setup::Parts;
use crate::step::Scorer;
use crate::{Error, Request, Result, Setup};

/// Takes part in the run that rank 0 leads, until it is dismissed. `stop_requested` says whether a signal has come.
pub fn follow(
    request: &Request,
    model: Checkpoint,
    trainer: Box<dyn Trainer>,
    stop_requested: &dyn Fn() -> bool,
) -> Result<()> {
    let group = &request.group;
    if group.next_order() == Order::End {
        return Ok(());
    }
    // This is a resume of rank 0's run, so other data or flags are refused by name.
    let state = group.pass_state(None, request.memory.gpu)?;
    let stored = Some(&Record { device: trainer.name(), ..state.run });
    let setup = Setup::new(Parts { request, model, trainer: &*trainer, resident: 0, folder: None, stored })?;
    let mut learner = trainer.start(setup.fitted.plan.clone(), &*setup.model.weights)?;
    let Some(reference) = Reference::of_run(&setup, group, &mut *learner, state.step, None, stop_requested)? else {
        // Rank 0 is stopping, and ends the job.
        group.next_order();
        return Ok(());
    };
    setup.model.weights.check_files()?;
    group.pass_arenas(&setup.fitted.plan, &mut *learner)?;

    let (setup, learner, first) = (&setup, &mut *learner, state.step + 1);
    let (settings, scorer) = (&setup.record.settings, Scorer::of_run(setup, group, &reference));
    thread::scope(|scope| {
        let (sender, ready) = sync_channel(1);
        let prepare = move |step| (step, scorer.work(&setup.feed, step));
        scope.spawn(move || (first..=setup.steps()).map(prepare).try_for_each(|work| sender.send(work).ok()));
        loop {
            let outcome = match group.next_order() {
                Order::Step => {
                    let (step, work) = ready.recv().expect("rank 0 orders no step past the last");
                    let norm = scorer.differentiate(learner, &work?, step).map(|(_, norm)| norm);
                    setup.check_frozen_weights(request)?;
                    norm.and_then(|norm| Ok(learner.update(&settings.adamw(step, norm))?))
                }
                Order::HeldOut => {
                    let feed = setup.held_out.as_ref().expect("every rank has the same held-out data");
                    scorer.held_out(learner, feed, first).map(drop)
                }
                Order::Report => {
                    group.any(stop_requested());
                    Ok(())
                }
                Order::Start | Order::End => return Ok(()),
            };
            // Rank 0 has the same numbers, and reports them.
            if !matches!(outcome, Err(Error::NotFinite { .. })) {
                outcome?;
            }
        }
    })
}
