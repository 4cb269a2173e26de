//! Pictures in prompts: chunks, rewinds and the prefix cache.

use soliton_conformance::PictureKind;
use soliton_graph::Placed;

use crate::*;

on_each_device!(a_picture_has_the_same_bits_in_any_chunks_and_from_the_cache, other_pictures_share_no_page);

fn families() -> [(Shape, PictureKind); 2] {
    [(Shape::hybrid(), PictureKind::Grid), (Shape::combined(), PictureKind::Bidirectional)]
}

/// It lies in the second and third pages.
fn picture(shape: &Shape, kind: PictureKind, seed: u8) -> Placed {
    kind.picture(&shape.model().graph, seed, 100, 60)
}

fn showing(engine: &Engine, picture: &Placed) -> Sequence {
    let mut sequence = engine.sequence();
    sequence.replace_with_pictures(0, &prompt(1, 200), std::slice::from_ref(picture)).unwrap();
    sequence
}

/// The reply, and how many tokens were cached.
fn reply(engine: &Engine, picture: &Placed) -> (Vec<Generated>, usize) {
    let mut generation = showing(engine, picture).into_generation(request(1, 6)).unwrap();
    (generation.by_ref().map(Result::unwrap).collect(), generation.cached_tokens())
}

fn a_picture_has_the_same_bits_in_any_chunks_and_from_the_cache<B: Backend>(backend: fn() -> B) {
    for (shape, kind) in families() {
        let (picture, setup) = (picture(&shape, kind, 1), Setup::new(backend, shape));
        let (expected, _) = reply(&setup.start(Settings { chunk: 400, ..SETTINGS }), &picture);
        let engine = setup.start(Settings { chunk: 64, ..CACHING });
        assert_eq!(reply(&engine, &picture), (expected.clone(), 0));
        assert_eq!(reply(&engine, &picture), (expected, 192));
    }
}

fn other_pictures_share_no_page<B: Backend>(backend: fn() -> B) {
    for (shape, kind) in families() {
        let [first, second] = [1, 2].map(|seed| picture(&shape, kind, seed));
        let setup = Setup::new(backend, shape);
        let (expected, _) = reply(&setup.start(Settings { chunk: 64, ..SETTINGS }), &second);
        let engine = setup.start(CACHING);
        let mut sequence = showing(&engine, &first);
        assert_ne!(generate(&mut sequence, request(1, 6)), expected);
        let (found, cached) = reply(&engine, &second);
        assert!(found == expected && cached <= 64, "{cached} tokens were cached");
        // Nor does a sequence keep its own rows, when only its picture changes.
        sequence.replace_with_pictures(0, &prompt(1, 200), &[second]).unwrap();
        assert_eq!(generate(&mut sequence, request(1, 6)), expected);
    }
}

#[test]
fn a_prompt_that_ends_with_a_picture_is_scored_as_it_generates() {
    for (shape, kind) in families() {
        let picture = picture(&shape, kind, 1);
        let engine = Setup::new(lone_cpu, shape).start(Settings { chunk: 64, ..SETTINGS });
        let mut sequence = showing(&engine, &picture);
        sequence.rewind(160).unwrap();
        let first = generate(&mut sequence, request(1, 1)).remove(0);
        sequence.rewind(160).unwrap();
        let score = sequence.score(&[first.token, TokenId(1)]).unwrap()[0];
        assert!((score - first.logprob).abs() < 1e-4, "{score} against {}", first.logprob);
    }
}

#[test]
fn a_picture_is_never_cut() {
    let shape = Shape::combined();
    let picture = picture(&shape, PictureKind::Bidirectional, 1);
    let setup = Setup::new(lone_cpu, shape);
    let mut sequence = showing(&setup.start(CACHING), &picture);
    assert!(sequence.rewind(101).unwrap_err().to_string().contains("a picture has those from 100 to 160"));
    sequence.rewind(100).unwrap();
    assert!(sequence.pictures().is_empty());
    let refusal = setup.start(SETTINGS).sequence().replace_with_pictures(0, &prompt(1, 200), &[picture]);
    assert!(refusal.unwrap_err().to_string().contains("raise --chunk to 60"));
}
