//! No bit depends on how weights are held, or on which kernel multiplies them.

use soliton_conformance::{Block, Edited, Fingerprint, Model, Shape, fingerprint_with};
use soliton_cuda::Options;
use soliton_graph::{Format, Tensor, WeightSpec};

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

fn twelve_bits_everywhere(portable: bool) {
    twelve_bits(portable, Shape { width: 328, inner: 1100, ..in_bf16() }, &[1, 3, 16, 32, 64]);
    twelve_bits(portable, Shape { offloaded: &["k", "up", "head"], ..in_bf16() }, &[1]);
    twelve_bits(portable, Shape { mix: vec![Format::Bf16], ..Shape::hybrid() }, &[1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_of_a_small_model() {
    twelve_bits(false, in_bf16(), &[1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_on_the_native_path() {
    twelve_bits_everywhere(false);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn twelve_bits_change_no_bit_on_the_portable_path() {
    twelve_bits_everywhere(true);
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
