//! Tokenising files into a spool, on every core.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::{Map, Value};
use soliton_models::{Checkpoint, Placement};

use super::encode::Encoder;
use super::error::{Location, excerpt};
use super::example::Shape;
use super::fields::Findings;
use super::kind::Kind;
use super::notes::{Notes, Sink};
use super::roles::Role;
use super::spool::{self, DIVISIBLE, Description, STARTS_RECORD, STARTS_SAMPLE, SUPERVISED, Writer};
use super::{Error, Objective, Options, Result, delimited, flat, json, parquet, text, xlsx};

/// How many records, and pieces of text, each thread gets at a time.
const RECORDS: usize = 64;
const PIECES: usize = 4;
/// Records wait until they hold this much, so that many large ones take no more memory than one.
const WAITING_BYTES: usize = 1 << 22;

/// Writes the tokens of `files`. `notes` has what was left out in finding them.
pub fn files(
    files: &[(PathBuf, Kind)],
    checkpoint: &Checkpoint,
    options: &Options,
    objective: Objective,
    notes: Notes,
    writer: &mut Writer<'_>,
) -> Result<Description> {
    let continuous = files.iter().all(|(_, kind)| kind.is_continuous());
    let encoder = (!continuous).then(|| Encoder::new(checkpoint, options, objective));
    let mut found = Found { notes, ..Found::default() };
    for (index, (path, kind)) in files.iter().enumerate() {
        let Some(encoder) = encoder.as_ref().filter(|_| !kind.is_continuous()) else {
            if objective != Objective::Sft {
                return Err(Error::file(
                    path,
                    format!("has no records, and {objective} needs them; give another file"),
                ));
            }
            let is_last = index + 1 == files.len();
            document(path, *kind, checkpoint, Document { writer, is_record: !continuous, last: None }, is_last)?;
            continue;
        };
        let mut sink = Records { path, encoder, writer, found: &mut found, waiting: Vec::new(), bytes: 0 };
        let outcome = match *kind {
            Kind::Json => json::records(path, options.schema(), &mut sink),
            Kind::Parquet => parquet::records(path, options, &mut sink),
            Kind::Delimited(separator) => delimited::records(path, separator, options.schema(), &mut sink),
            Kind::Xlsx => xlsx::records(path, options.schema(), options.held_out, &mut sink),
            Kind::Plain | Kind::Tokens(_) => unreachable!("these have no records"),
        };
        // The error is the file's first.
        sink.flush().and(outcome)?;
    }
    found.check_flags(&files[0].0, options)?;
    Ok(Description { objective, ..found.into_notes(files) })
}

#[derive(Default)]
struct Found {
    notes: Notes,
    shapes: BTreeSet<Shape>,
    end_tokens: BTreeSet<u32>,
    /// Those of `--columns` that some record has.
    columns: BTreeSet<usize>,
}

impl Found {
    /// Refuses a flag that had no effect. Held-out data may have other names and shapes.
    fn check_flags(&self, path: &Path, options: &Options) -> Result<()> {
        if options.held_out && !options.is_alone {
            return Ok(());
        }
        let mut columns = options.columns.iter().enumerate().filter(|(_, column)| column.role != Role::Ignore);
        if let Some((_, column)) = columns.find(|(index, _)| !self.columns.contains(index)) {
            let problem =
                format!("no record has the field \"{}\"; mend or remove it in --columns", excerpt(&column.name));
            return Err(Error::file(path, problem));
        }
        let has_chats = self.shapes.iter().any(|shape| !matches!(shape, Shape::Text | Shape::Ids));
        if options.system.is_some() && !has_chats && self.notes.left_out().is_empty() {
            return Err(Error::file(path, "holds no conversations for --system to go in; leave that out"));
        }
        Ok(())
    }

    fn into_notes(self, files: &[(PathBuf, Kind)]) -> Description {
        let kinds = |continuous: bool| {
            let kinds = files.iter().filter(|(_, kind)| kind.is_continuous() == continuous);
            Vec::from_iter(kinds.map(|(_, kind)| kind.name()).collect::<BTreeSet<_>>()).join(" and ")
        };
        let mut format = kinds(false);
        if !self.shapes.is_empty() {
            format += &format!(" with {}", Vec::from_iter(self.shapes.iter().map(|shape| shape.name())).join(" and "));
        }
        format = [format, kinds(true)].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", and ");
        if files.len() > 1 {
            format = format!("{} files of {format}", files.len());
        }
        let (unused, left_out) = (self.notes.unused_fields(), self.notes.left_out());
        Description {
            format,
            end_tokens: self.end_tokens.into_iter().collect(),
            unused,
            left_out,
            ..Description::default()
        }
    }
}

/// Takes a file's records, and encodes them some at a time.
struct Records<'a, 'w> {
    path: &'a Path,
    encoder: &'a Encoder<'a>,
    writer: &'a mut Writer<'w>,
    found: &'a mut Found,
    waiting: Vec<(Location, Map<String, Value>)>,
    bytes: usize,
}

impl Sink for Records<'_, '_> {
    fn record(&mut self, place: Location, record: Map<String, Value>) -> Result<()> {
        self.bytes += record.values().map(size).sum::<usize>();
        self.waiting.push((place, record));
        let is_full = self.bytes >= WAITING_BYTES || self.waiting.len() >= RECORDS * rayon::current_num_threads();
        if is_full { self.flush() } else { Ok(()) }
    }

    fn notes(&mut self) -> &mut Notes {
        &mut self.found.notes
    }
}

impl Records<'_, '_> {
    fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        let encoder = self.encoder;
        let encode = |(place, record)| {
            let mut findings = Findings::default();
            (place, encoder.encode(record, &mut findings), findings)
        };
        for (place, encoded, findings) in self.waiting.par_drain(..).map(encode).collect::<Vec<_>>() {
            let refuse = |problem| Error::at(self.path, &place, problem).calling_for(findings.objective);
            let encoded = encoded.map_err(refuse)?;
            let Found { notes, shapes, end_tokens, columns } = self.found;
            shapes.extend(encoded.shape);
            end_tokens.extend(encoded.end_tokens.iter().map(|token| token.0));
            columns.extend(findings.columns);
            findings.unused.iter().for_each(|name| notes.unused(name));
            findings.omitted.iter().for_each(|&omission| notes.omit(omission, self.path, &place));
            encoded.samples.iter().try_for_each(|words| self.writer.push(words))?;
        }
        Ok(())
    }
}

/// Roughly, in bytes.
fn size(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(fields) => fields.values().map(size).sum(),
            _ => 0,
        }
}

/// Writes a continuous text. Among records, it is one of them.
struct Document<'a, 'w> {
    writer: &'a mut Writer<'w>,
    is_record: bool,
    last: Option<u32>,
}

impl Document<'_, '_> {
    fn push(&mut self, mut words: Vec<u32>) -> Result<()> {
        let Some(&last) = words.last() else { return Ok(()) };
        if self.is_record {
            words.iter_mut().for_each(|word| *word |= SUPERVISED);
            if self.last.is_none() {
                words[0] = words[0] & !SUPERVISED | STARTS_RECORD | STARTS_SAMPLE | DIVISIBLE;
            }
        }
        self.last = Some(last);
        self.writer.push(&words)
    }
}

fn document(path: &Path, kind: Kind, checkpoint: &Checkpoint, mut out: Document<'_, '_>, is_last: bool) -> Result<()> {
    if let Kind::Tokens(width) = kind {
        let content = flat::open(path, width, checkpoint.graph.vocab())?;
        return content.tokens.scan(|_, ids| out.push(ids.into())).map(drop);
    }
    let tokenizer = checkpoint.tokenizer()?;
    let mut flush = |waiting: &mut Vec<(Location, String, Placement)>| {
        let encoded = waiting.par_drain(..).map(|(place, text, placement)| {
            tokenizer.encode(&text, placement).map_err(|error| Error::at(path, &place, error))
        });
        encoded.collect::<Vec<_>>().into_iter().try_for_each(|tokens| out.push(tokens?.iter().map(|id| id.0).collect()))
    };
    let (mut waiting, mut next) = (Vec::new(), Placement::Rendered);
    let outcome = text::pieces(path, &mut |place, text| {
        waiting.push((place, text, std::mem::replace(&mut next, Placement::Continuation)));
        if waiting.len() < PIECES * rayon::current_num_threads() { Ok(()) } else { flush(&mut waiting) }
    });
    flush(&mut waiting).and(outcome)?;
    let is_open = out.last.is_some_and(|last| !checkpoint.end_tokens.contains(&spool::token(last)));
    let end = checkpoint.eos().filter(|_| is_open && (out.is_record || !is_last));
    out.push(end.map(|token| token.0).into_iter().collect())
}
