//! What the model thought of each answer before it was tuned. That is measured before the first step, while the learner
//! still has those weights, so no second copy of them is ever held.
//!
//! A run keeps the losses in a file, so that a restart need not measure them again. It is a chain of blocks: a count,
//! that many entries, and a CRC-32 that starts from the run's key. A block is what one call measured, so the same samples
//! share a micro-batch, and get the same bits, wherever the file was cut short.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crc32fast::Hasher;
use serde_json::json;
use soliton_plan::train::{Batch, Learner};
use twox_hash::XxHash3_128;

use crate::data::Objective;
use crate::error::At;
use crate::folder::{DATA, Folder};
use crate::preference::Answers;
use crate::settings::Record;
use crate::step::{held_out_answers, sample_losses};
use crate::{Error, ProcessGroup, Result, Settings, Setup, weights};

const FILE: &str = "reference";
/// A sample's hash, and its loss.
const ENTRY: usize = size_of::<u128>() + size_of::<f32>();
/// Between lines of progress.
const INTERVAL: Duration = Duration::from_secs(5);

/// Samples' summed losses, by their hashes.
#[derive(Default)]
pub struct Reference(HashMap<u128, f32>);

fn hash(sample: &Batch) -> u128 {
    let rows = sample.tokens.iter().zip(&sample.labels);
    let words: Vec<_> = rows.flat_map(|(token, label)| [token.0, label.map_or(u32::MAX, |label| label.0)]).collect();
    XxHash3_128::oneshot(bytemuck::cast_slice(&words))
}

/// All that decides the losses, and which are measured together. A run that is made longer keeps its key.
fn key(record: &Record) -> u32 {
    let settings = Settings { steps: 0, extended_from: Vec::new(), ..record.settings.clone() };
    crc32fast::hash(json!([settings, record.inputs, record.arithmetic()]).to_string().as_bytes())
}

fn block(key: u32, entries: &[u8]) -> Vec<u8> {
    let mut checksum = Hasher::new_with_initial(key);
    checksum.update(entries);
    [&((entries.len() / ENTRY) as u32).to_le_bytes(), entries, &checksum.finalize().to_le_bytes()].concat()
}

struct Cache {
    path: PathBuf,
    file: File,
    key: u32,
}

impl Cache {
    /// Adds the entries of the sound blocks to `entries`, and drops the rest of the file.
    fn open(path: PathBuf, key: u32, entries: &mut Vec<u8>) -> Result<Self> {
        let mut file = File::options().create(true).read(true).append(true).open(&path).writing(&path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).reading(&path)?;
        let mut rest = &bytes[..];
        while let Some((count, body)) = rest.split_first_chunk()
            && let Some(found) = body.get(..u32::from_le_bytes(*count) as usize * ENTRY)
            && let Some(after) = rest.strip_prefix(&block(key, found)[..])
        {
            entries.extend(found);
            rest = after;
        }
        file.set_len((bytes.len() - rest.len()) as u64).writing(&path)?;
        Ok(Self { path, file, key })
    }

    fn append(&mut self, entries: &[u8]) -> Result<()> {
        self.file.write_all(&block(self.key, entries)).writing(&self.path)
    }
}

impl Reference {
    /// For the held-out data and every step, of which `done` are. It may leave the run's first weights in `learner`. Only
    /// rank 0 has a `folder`. `None` if any rank was asked to stop.
    pub fn of_run(
        setup: &Setup,
        group: &ProcessGroup,
        learner: &mut dyn Learner,
        done: u64,
        folder: Option<&Folder>,
        stop_requested: &dyn Fn() -> bool,
    ) -> Result<Option<Self>> {
        let (mut reference, objective, record) = (Self::default(), setup.objective(), &setup.record);
        if objective == Objective::Sft || done == setup.steps() {
            return Ok(Some(reference));
        }
        let mut entries = Vec::new();
        let open = |folder: &Folder| Cache::open(folder.join(DATA).join(FILE), key(record), &mut entries);
        let mut cache = folder.map(open).transpose()?;
        group.pass_bytes(&mut entries);
        reference.add(&entries);
        weights::initialise(setup, learner)?;

        let (seq, mut next_line) = (record.settings.seq, Instant::now());
        let held_out = setup.held_out.iter().flat_map(|feed| held_out_answers(feed, objective, seq));
        let of_step = |step| Ok(Answers::new(&setup.feed.step(step)?, objective, seq));
        // An epoch has all of DPO's samples, but KTO's depend on which records share a step.
        let steps = if objective == Objective::Dpo { setup.steps().min(setup.feed.steps(1.0)) } else { setup.steps() };
        for (step, answers) in held_out.map(|answers| (0, answers)).chain((1..=steps).map(|step| (step, of_step(step))))
        {
            let entries = reference.measure(learner, &answers?, record.shape.micro_rows, group)?;
            if let Some(cache) = cache.as_mut().filter(|_| !entries.is_empty()) {
                setup.model.weights.check_files()?;
                cache.append(&entries)?;
                if Instant::now() >= next_line {
                    tracing::info!("scoring the reference: {}%", 100 * step / steps);
                    next_line = Instant::now() + INTERVAL;
                }
            }
            if group.any(stop_requested()) {
                return Ok(None);
            }
        }
        Ok(Some(reference))
    }

    /// Has `learner` score the samples that are new, and returns their entries.
    pub fn measure(
        &mut self,
        learner: &mut dyn Learner,
        answers: &Answers,
        rows: usize,
        group: &ProcessGroup,
    ) -> Result<Vec<u8>> {
        let mut seen = HashSet::new();
        let hashed = answers.samples.iter().map(|sample| (hash(sample), sample));
        let new = hashed.filter(|(hash, _)| !self.0.contains_key(hash) && seen.insert(*hash));
        let (hashes, samples): (Vec<_>, Vec<_>) = new.map(|(hash, sample)| (hash, sample.clone())).unzip();
        let mut entries = Vec::new();
        for (hash, loss) in hashes.into_iter().zip(sample_losses(learner, &samples, rows, group)?) {
            if !loss.is_finite() {
                return Err(Error::Refused("the reference's loss is not finite; check the model's weights".into()));
            }
            entries.extend(hash.to_le_bytes().into_iter().chain(loss.to_le_bytes()));
        }
        self.add(&entries);
        Ok(entries)
    }

    fn add(&mut self, entries: &[u8]) {
        self.0.extend(entries.as_chunks::<ENTRY>().0.iter().map(|entry| {
            let (hash, loss) = entry.first_chunk().zip(entry.last_chunk()).expect("an entry has both");
            (u128::from_le_bytes(*hash), f32::from_le_bytes(*loss))
        }));
    }

    pub fn loss(&self, sample: &Batch) -> f32 {
        self.0[&hash(sample)]
    }
}
