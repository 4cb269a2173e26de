//! Prompts with pictures: their rows, their positions, and what those rows see.

use std::slice;
use std::sync::Arc;

use soliton_graph::random::hash;
use soliton_graph::{Graph, Grid, Picture, Pictures, Placed};
use soliton_plan::Backend;

use crate::reference::{Distances, Reference};
use crate::rig::{Rig, Sequence};
use crate::{Check, Failure, accuracy, bits, ensure};

/// How a family treats a picture's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PictureKind {
    Plain,
    Grid,
    Bidirectional,
}

impl PictureKind {
    /// A seeded picture. Its `rows` are a multiple of 5.
    pub fn picture(self, graph: &Graph, seed: u8, start: usize, rows: usize) -> Placed {
        let width = graph.weight(graph.embedding_table()).columns;
        let values = (0..rows * width).map(|at| f32::from(hash(seed.into(), at as u64) as i16) / 32768.0).collect();
        let grid = (self == Self::Grid).then_some(Grid { columns: 5, sections: [2, 1] });
        let bidirectional = self == Self::Bidirectional;
        Placed { start, picture: Arc::new(Picture { key: [seed; 32], values, width, grid, bidirectional }) }
    }
}

const PROMPT: usize = 139;

/// The first picture starts the prompt, the second follows it at once, and the third crosses two pages.
fn sequence<B: Backend>(rig: &mut Rig<B>, kind: PictureKind) -> Result<Sequence, Failure> {
    let places = [(1, 0, 10), (2, 10, 15), (3, 61, 75)];
    let pictures = places.map(|(seed, start, rows)| kind.picture(&rig.model.graph, seed, start, rows)).into();
    Ok(Sequence { pictures, ..rig.sequence(0, PROMPT)? })
}

/// The right logits in prefill, in decode alone and beside plain text, and not those of another kind of picture.
pub fn equations<B: Backend>(rig: &mut Rig<B>, kind: PictureKind) -> Check {
    let mut references = vec![Reference::new(rig)?; 2];
    let mut sequences = vec![sequence(rig, kind)?];
    rig.poison(&sequences[0])?;
    accuracy::prefill(rig, &mut sequences[0], &mut references[0], PROMPT)?;
    accuracy::decode(rig, &mut sequences, &mut references, 2)?;
    sequences.push(rig.prefilled(1, 3)?);
    accuracy::decode(rig, &mut sequences, &mut references, 1)?;

    let logits = rig.logits(0)?;
    let other = if kind == PictureKind::Plain { Vec::new() } else { sequence(rig, PictureKind::Plain)?.pictures };
    let wrong = Sequence { pictures: other, ..sequences[0].clone() };
    let mut distances = Distances::default();
    distances.record(Reference::new(rig)?.at(&wrong, wrong.position - 1), &logits);
    ensure!(distances.finish().is_err(), "it also passes against a reference that ignores what is special to it");
    Ok(())
}

/// Chunks may end wherever the pictures allow.
pub fn chunks<B: Backend>(rig: &mut Rig<B>, kind: PictureKind) -> Check {
    let mut run = |sizes: &[usize]| {
        let mut sequence = sequence(rig, kind)?;
        assert!(!Pictures(&sequence.pictures).forbid_cut(sizes[0]));
        let mut print = bits::prefill(rig, &mut sequence, sizes)?;
        print.record(rig.decode(slice::from_mut(&mut sequence), 1)?.concat(), &rig.logits(0)?).map(|()| print)
    };
    let sizes: &[usize] = if kind == PictureKind::Bidirectional { &[10, 51, 75, 3] } else { &[64] };
    ensure!(run(&[PROMPT])? == run(sizes)?, "chunks of {sizes:?} differ from one");
    Ok(())
}
