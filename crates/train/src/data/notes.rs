//! What reading the data left out, gathered so that each thing is said once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use super::error::{Location, excerpt, printable};
use super::fields::Omission;

/// Of names, and of files. A spool's trailer holds them, and has 64 kB.
const MOST: usize = 40;

#[derive(Clone, Default)]
pub struct Notes {
    unused: BTreeSet<String>,
    /// How many records, and where the first is.
    omitted: BTreeMap<Omission, (u64, String)>,
    skipped: Vec<String>,
    more_unused: bool,
    more_skipped: u64,
}

impl Notes {
    pub fn unused(&mut self, name: &str) {
        let name = printable(&excerpt(name));
        if self.unused.len() < MOST {
            self.unused.insert(name);
        } else {
            self.more_unused |= !self.unused.contains(&name);
        }
    }

    pub fn omit(&mut self, omission: Omission, path: &Path, place: &Location) {
        self.omitted.entry(omission).or_insert_with(|| (0, printable(&format!("{} {place}", path.display())))).0 += 1;
    }

    /// A file, or a part of one.
    pub fn skip(&mut self, what: impl Display, why: &str) {
        if self.skipped.len() < MOST {
            let what = what.to_string();
            let start = what.ceil_char_boundary(what.len().saturating_sub(200));
            self.skipped.push(printable(&format!("{} ({why})", &what[start..])));
        } else {
            self.more_skipped += 1;
        }
    }

    pub fn unused_fields(&self) -> Vec<String> {
        self.unused.iter().cloned().chain(self.more_unused.then(|| "and others".into())).collect()
    }

    pub fn left_out(&self) -> Vec<String> {
        let omitted = self.omitted.iter().map(|(omission, (count, first))| {
            let records = if *count == 1 { "1 record".into() } else { format!("{count} records") };
            let what = match omission {
                Omission::NoAnswer => format!("the empty reply or text of {records}"),
                Omission::NoPrompt => format!("{records} with no prompt"),
                Omission::Rejected => format!("{records} marked as not to be learnt"),
                Omission::SameAnswers => format!("{records} whose two answers are the same"),
                Omission::Reasoning => format!("the reasoning of {records}, since thinking is off"),
            };
            format!("{what} (first at {first})")
        });
        let more = (self.more_skipped > 0).then(|| format!("{} more such", self.more_skipped));
        omitted.chain(self.skipped.iter().cloned()).chain(more).collect()
    }
}

/// Where a file's reader puts what it finds.
pub trait Sink {
    fn record(&mut self, place: Location, record: serde_json::Map<String, serde_json::Value>) -> super::Result<()>;
    fn notes(&mut self) -> &mut Notes;
}
