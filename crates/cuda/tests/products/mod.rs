//! No bit depends on how weights are held, or on which kernel multiplies them.

use soliton_conformance::{Block, Edited, Fingerprint, Model, Shape, check_batch, fingerprint_with};
use soliton_cuda::Options;
use soliton_graph::{Format, Tensor, WeightSpec};
use soliton_plan::Backend;

use super::{open, turn};

/// One bf16 in 509 is made tiny. In 12 bits, most blobs then have a near patch and a few far ones.
fn fingerprint(options: Options, model: &Model, prompt: (usize, usize), batches: &[usize]) -> Fingerprint {
    let scattered = Edited(&model.weights, |_: &WeightSpec, tensor: &Tensor, data: &mut [u8]| {
        if tensor.format == Format::Bf16 && tensor.rows > 1 {
            data.iter_mut().skip(1).step_by(2 * 509).for_each(|high| *high &= 0xef);
        }
    });
    fingerprint_with(&mut open(options), model, &scattered, prompt, batches).unwrap()
}

fn in_bf16() -> Shape {
    Shape { mix: vec![Format::Bf16], blocks: [Block::Attention, Block::FeedForward].repeat(2), ..Shape::small() }
}

fn twelve_bits(portable: bool, shape: Shape, batches: &[usize]) {
    let _turn = turn();
    let model = shape.model();
    // On Hopper, a dense chunk of 192 goes to cuBLASLt, and the one after it does not.
    let [whole, packed] = [false, true].map(|packed| {
        let options = Options { portable, twelve_bits: Some(packed), ..Options::default() };
        fingerprint(options, &model, (200, 192), batches)
    });
    assert_eq!(whole, packed, "{shape:?}");
}

/// Depths end in the middle of a unit, and tiles with a lone group.
fn odd() -> Shape {
    Shape { width: 328, inner: 1100, ..in_bf16() }
}

fn twelve_bits_in_other_models(portable: bool) {
    twelve_bits(portable, Shape { offloaded: &["k", "up", "head"], ..in_bf16() }, &[1]);
    twelve_bits(portable, Shape { mix: vec![Format::Bf16], ..Shape::hybrid() }, &[1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_one_row() {
    twelve_bits(false, odd(), &[1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_a_batch_on_the_native_path() {
    twelve_bits(false, odd(), &[3, 16, 32, 64]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_other_models_on_the_native_path() {
    twelve_bits_in_other_models(false);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_a_batch_on_the_portable_path() {
    twelve_bits(true, odd(), &[3, 16, 32, 64]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_other_models_on_the_portable_path() {
    twelve_bits_in_other_models(true);
}

/// A wide model's large batches take more groups at once on Hopper. Few workers leave them tiles of many sizes.
fn wide_tiles(mix: Vec<Format>, twelve_bits: bool) {
    let _turn = turn();
    let blocks = vec![Block::Attention, Block::FeedForward];
    let model =
        Shape { width: 3072, inner: 256, vocab: 120, blocks, mix, ..Shape::small() }.with_heads(8, 2, 32).model();
    let mut cuda = open(Options { workers: Some(7), twelve_bits: Some(twelve_bits), ..Options::default() });
    for rows in [32, 64] {
        assert_eq!(check_batch(&mut cuda, &model, rows), Ok(()));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn wide_tiles_change_no_bit_in_twelve_bits() {
    wide_tiles(vec![Format::Bf16], true);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn wide_tiles_change_no_bit_in_two_formats() {
    wide_tiles(vec![Format::Bf16, Format::Q4K], false);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn wide_tiles_change_no_bit_in_many_formats() {
    wide_tiles(vec![Format::Q4K, Format::Q6K, Format::Iq4Xs, Format::Q8_0], false);
}

/// The FFN is wide enough that each size of chunk takes the tile of that size.
fn tiles(portable: bool) {
    let _turn = turn();
    let options = Options { portable, twelve_bits: Some(true), ..Options::default() };
    let inner = (128 * open(options.clone()).resident_blocks().unwrap()).next_multiple_of(256);
    for mix in [vec![Format::Bf16], vec![Format::Q4K], vec![Format::Q6K, Format::Q8_0, Format::Bf16, Format::Iq2S]] {
        let model = Shape { width: 256, inner, mix, ..in_bf16() }.with_heads(8, 2, 32).model();
        let prints = [32, 64, 128, 256, 300].map(|chunk| fingerprint(options.clone(), &model, (300, chunk), &[]));
        assert!(prints.iter().all(|print| *print == prints[0]), "{prints:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn tiles_change_no_bit_on_the_native_path() {
    tiles(false);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn tiles_change_no_bit_on_the_portable_path() {
    tiles(true);
}

/// The FFN is so wide that 4 rows past a tile get a launch of their own. The first launch's output lies on their input.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_product_in_two_launches_changes_no_bit() {
    let _turn = turn();
    let inner = 512 * open(Options::default()).resident_blocks().unwrap();
    let model = Shape { width: 512, inner, mix: vec![Format::Q4K], ..in_bf16() }.with_heads(8, 2, 32).model();
    let run = |prompt| {
        let mut cuda = open(Options::default());
        (fingerprint_with(&mut cuda, &model, &model.weights, prompt, &[]).unwrap(), cuda.counters().launches)
    };
    let [(whole, cut_launches), (chunked, _), (_, launches)] = [(260, 512), (260, 256), (256, 512)].map(run);
    assert!(cut_launches > launches, "no product was cut");
    assert_eq!(whole, chunked);
}
