//! Checks any [`Trainer`] against the scalar reference for gradients.

mod cases;
mod checks;
mod families;
mod ranks;
mod rig;

use soliton_plan::Error;
use soliton_plan::train::Trainer;

pub use self::ranks::sums_over_ranks;
use crate::Outcome;

/// Makes a device afresh, since starting a plan uses one up.
pub type Make<'a> = dyn FnMut() -> Result<Box<dyn Trainer>, Error> + 'a;

/// The name of every case, in the order that [`run`] takes them.
pub fn names() -> Vec<&'static str> {
    cases::all().into_iter().map(|case| case.name).collect()
}

/// Runs each case whose name `wanted` accepts, as the iterator reaches it.
pub fn run(make: &mut Make<'_>, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Outcome> {
    let cases = cases::all().into_iter().filter(move |case| wanted(case.name));
    cases.map(move |case| Outcome::of(case.name, || (case.check)(make, &case.setup)))
}
