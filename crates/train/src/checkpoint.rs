//! A checkpoint's file: safetensors, with the run's state in its metadata. docs/training.md gives the format, which
//! every later version must read.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use soliton_plan::train::{Arena, Learner, Parameter, Plan};

use crate::error::At;
use crate::settings::Record;
use crate::{Error, Metrics, Result, Rewards, arena};

const FORMAT: &str = "1";
/// What follows the header's length. Then come the checksum's 8 digits, which cover every byte after them.
const OPENING: &str = r#"{"__metadata__":{"crc32":""#;
const CHECKSUM_AT: usize = 8 + OPENING.len();
const CHECKED_FROM: usize = CHECKSUM_AT + 8;
/// The limit that safetensors sets.
const MAX_HEADER: u64 = 100_000_000;
const BUFFER: usize = 1 << 20;

const ARENAS: [(Arena, &str); 3] =
    [(Arena::Weights, "weights"), (Arena::FirstMoments, "first_moments"), (Arena::SecondMoments, "second_moments")];

/// All but the tensors. The schedule and the position in the data are functions of the step and the settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    /// Updates so far.
    pub step: u64,
    /// The last step's, or zero before the first.
    pub loss: f64,
    /// The latest held-out loss, and the lowest.
    pub held_out: Option<Point>,
    pub best: Option<Point>,
    /// The held-out loss before the first step.
    pub initial_eval_loss: Option<f64>,
    /// The latest of each.
    #[serde(flatten)]
    pub rewards: Rewards,
    pub run: Record,
}

impl State {
    pub fn new(run: Record) -> Self {
        Self {
            step: 0,
            loss: 0.0,
            held_out: None,
            best: None,
            initial_eval_loss: None,
            rewards: Rewards::default(),
            run,
        }
    }

    pub fn advance(&mut self, &Metrics { step, loss, eval_loss, initial_eval_loss, rewards, .. }: &Metrics) {
        (self.step, self.loss) = (step, loss);
        self.initial_eval_loss = self.initial_eval_loss.or(initial_eval_loss);
        let Rewards { reward_margin, reward_accuracy, .. } = rewards;
        self.rewards =
            Rewards { reward_margin, reward_accuracy, ..if eval_loss.is_some() { rewards } else { self.rewards } };
        if let Some(loss) = eval_loss {
            self.held_out = Some(Point { step, loss });
            self.best = self.best.filter(|best| best.loss <= loss).or(self.held_out);
        }
    }
}

/// A loss, and its step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub step: u64,
    pub loss: f64,
}

/// A checkpoint whose checksum is right.
pub struct Saved {
    pub state: State,
    path: PathBuf,
    header: Value,
    /// Where the tensors start.
    data: u64,
}

fn tensors(plan: &Plan) -> impl Iterator<Item = (String, Arena, &Parameter)> {
    ARENAS.into_iter().flat_map(move |(arena, prefix)| {
        let named = move |parameter| (format!("{prefix}/{}", arena::name(plan, parameter)), arena, parameter);
        plan.parameters.iter().map(named)
    })
}

fn header(state: &State, plan: &Plan) -> Vec<u8> {
    let mut header = Map::new();
    let metadata = json!({"crc32": "00000000", "soliton_checkpoint": FORMAT, "state": json!(state).to_string()});
    header.insert("__metadata__".into(), metadata);
    let mut offset = 0;
    for (name, _, &Parameter { rows, columns, .. }) in tensors(plan) {
        let end = offset + rows * columns * size_of::<f32>();
        header.insert(name, json!({"dtype": "F32", "shape": [rows, columns], "data_offsets": [offset, end]}));
        offset = end;
    }
    let mut text = Value::Object(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

/// Streams the learner's state to `path`, and fails if any of it is not finite.
pub fn write(path: &Path, state: &State, plan: &Plan, learner: &mut dyn Learner) -> Result<()> {
    let mut file = BufWriter::with_capacity(BUFFER, File::create(path).writing(path)?);
    let (header, mut checksum) = (header(state, plan), Hasher::new());
    checksum.update(&header[CHECKED_FROM..]);
    file.write_all(&header).writing(path)?;
    for (name, arena, parameter) in tensors(plan) {
        for rows in arena::pieces(parameter) {
            let values = arena::read(learner, arena, parameter, rows)?;
            // With no early exit, this is vectorised.
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                return Err(Error::NotFinite { what: name, step: state.step });
            }
            checksum.update(bytemuck::cast_slice(&values));
            file.write_all(bytemuck::cast_slice(&values)).writing(path)?;
        }
    }
    file.seek(SeekFrom::Start(CHECKSUM_AT as u64)).writing(path)?;
    write!(file, "{:08x}", checksum.finalize()).and_then(|()| file.flush()).writing(path)
}

/// Whether the file starts as a checkpoint of any format does.
pub fn is_checkpoint(path: &Path) -> bool {
    let mut start = [0; CHECKSUM_AT];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start[8..] == *OPENING.as_bytes()
}

/// The header and its end, unless the file is damaged.
fn verify(mut file: File) -> io::Result<Option<(Value, u64)>> {
    let (size, mut start) = (file.metadata()?.len(), [0; CHECKED_FROM]);
    if size < CHECKED_FROM as u64 {
        return Ok(None);
    }
    file.read_exact(&mut start)?;
    let length = u64::from_le_bytes(*start.first_chunk().expect("the start has a length"));
    let (mut checksum, mut buffer) = (Hasher::new(), vec![0; BUFFER]);
    while let read @ 1.. = file.read(&mut buffer)? {
        checksum.update(&buffer[..read]);
    }
    if start[8..] != *format!("{OPENING}{:08x}", checksum.finalize()).as_bytes() || length > MAX_HEADER.min(size - 8) {
        return Ok(None);
    }
    buffer.resize(length as usize, 0);
    file.seek(SeekFrom::Start(8))?;
    file.read_exact(&mut buffer)?;
    // The checksum does not cover the length, which is right if the tensors end where the file does.
    let whole = |header: &Value| {
        let ends = header.as_object().into_iter().flatten().filter_map(|(_, entry)| entry["data_offsets"][1].as_u64());
        ends.max().unwrap_or(0) == size - 8 - length
    };
    Ok(serde_json::from_slice(&buffer).ok().filter(whole).map(|header| (header, 8 + length)))
}

impl Saved {
    /// Reads the whole file once. `None` means that it is damaged.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let Some((header, data)) = File::open(path).and_then(verify).reading(path)? else { return Ok(None) };
        let metadata = &header["__metadata__"];
        let state = metadata["state"].as_str().and_then(|state| serde_json::from_str(state).ok());
        match (metadata["soliton_checkpoint"].as_str(), state) {
            (Some(FORMAT), Some(state)) => Ok(Some(Self { state, path: path.into(), header, data })),
            (format, _) => Err(Error::Refused(format!(
                "{}: has format {}, and this Soliton reads format {FORMAT}; upgrade Soliton to resume it",
                path.display(),
                format.unwrap_or("unknown")
            ))),
        }
    }

    pub fn load(&self, plan: &Plan, learner: &mut dyn Learner) -> Result<()> {
        let path = &self.path;
        let mut file = File::open(path).reading(path)?;
        for (name, arena, parameter) in tensors(plan) {
            let (entry, shape) = (&self.header[&name], json!([parameter.rows, parameter.columns]));
            let Some(offset) = entry["data_offsets"][0].as_u64().filter(|_| entry["shape"] == shape) else {
                let path = path.display();
                return Err(Error::Refused(format!("{path}: has no {name} of shape {shape}; give another --out")));
            };
            file.seek(SeekFrom::Start(self.data + offset)).reading(path)?;
            for rows in arena::pieces(parameter) {
                let mut values = vec![0f32; rows.len() * parameter.columns];
                file.read_exact(bytemuck::cast_slice_mut(&mut values)).reading(path)?;
                arena::write(learner, arena, parameter, rows.start, &values)?;
            }
        }
        Ok(())
    }
}
