use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use soliton_graph::{
    Format, Graph, Quantised, RandomWeights, Recipe, Scope, SourceError, Tensor, TensorSource, WeightRole, WeightSpec,
};

fn fixture(name: &str, extension: &str) -> Vec<u8> {
    fs::read(format!("{}/../../tests/fixtures/formats/{name}.{extension}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The two that GGUF lacks are checked where safetensors are read.
fn quantised() -> impl Iterator<Item = Format> {
    Format::ALL
        .into_iter()
        .filter(|format| format.is_quantised() && ![Format::ScaledNvfp4, Format::Fp8].contains(format))
}

fn matrix(rows: usize, columns: usize) -> WeightSpec {
    WeightSpec { name: "matrix".into(), role: WeightRole::Matrix, rows, columns }
}

fn numbers(tensor: &Tensor) -> Vec<f32> {
    (0..tensor.rows).flat_map(|row| tensor.decode_row(row)).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len() as f64;
    values.map(f64::from).sum::<f64>() / count
}

#[test]
fn every_format_decodes_to_the_same_bits_as_the_gguf_package() {
    for format in quantised() {
        let (file, mut values) = (fixture(format.name(), "bin"), vec![0.0; 2048]);
        let (blocks, expected) = file.split_at(format.row_bytes(values.len()));
        format.decode(blocks, &mut values);
        assert!(values.iter().flat_map(|value| value.to_le_bytes()).eq(expected.iter().copied()), "{format:?}");
    }
}

/// The fixtures' random blocks reach only some of a grid.
#[test]
fn every_entry_of_each_grid_has_the_levels_of_the_gguf_package() {
    let expected: HashMap<String, u64> = serde_json::from_slice(&fixture("grids", "json")).unwrap();
    for (format, grid) in quantised().filter_map(|format| Some((format, format.grid()?))) {
        let levels = grid.digits.iter().map(|&digit| grid.levels[usize::from(digit)] as u8);
        let digest = levels.fold(0, |digest: u64, level| digest.wrapping_mul(257).wrapping_add(level.into()));
        assert_eq!(digest, expected[format.name()], "{format:?}");
    }
}

#[test]
fn random_matrices_of_every_format_are_centred_and_keep_their_inputs_variance() {
    for format in Format::ALL {
        for (rows, columns) in [(512, 256), (40, 16384)] {
            let values = numbers(&RandomWeights { seed: 3, format }.tensor(&matrix(rows, columns)).unwrap());
            let scaled = values.iter().map(|value| value * (columns as f32).sqrt());
            let (mean, square) = (mean(scaled.clone()), mean(scaled.map(|value| value * value)));
            assert!(mean.abs() < 0.04 && (0.75..1.3).contains(&square), "{format:?} {columns}: {mean}, {square}");
        }
    }
}

#[test]
fn a_random_matrix_must_be_whole_blocks() {
    let error = RandomWeights { seed: 0, format: Format::Q4K }.tensor(&matrix(2, 96)).unwrap_err();
    assert_eq!(error.0, "matrix is 96 wide, which is not whole q4_k blocks");
}

fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_len()];
    format.decode(bytes, &mut values);
    values
}

fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(values.len())];
    format.encode(values, &mut bytes);
    bytes
}

const FLAT: [Format; 3] = [Format::Q8_0, Format::Q4_0, Format::Q5_0];
const NESTED: [Format; 3] = [Format::Q4K, Format::Q5K, Format::Q6K];

#[test]
fn blocks_of_32_encode_to_the_same_bytes_as_ggml() {
    let weights = decode(Format::F32, &fixture("weights", "f32"));
    for format in FLAT {
        assert!(encode(format, &weights) == fixture(format.name(), "encoded"), "{format:?}");
    }
}

#[test]
fn blocks_of_256_encode_within_a_hundredth_of_ggmls_squared_error() {
    let weights = decode(Format::F32, &fixture("weights", "f32"));
    for format in NESTED {
        let error = |bytes: &[u8]| mean(decode(format, bytes).iter().zip(&weights).map(|(a, b)| (a - b).powi(2)));
        let ratio = error(&encode(format, &weights)) / error(&fixture(format.name(), "encoded"));
        assert!(ratio < 1.01, "{format:?}: {ratio}");
    }
}

#[test]
fn flat_one_sided_tiny_and_huge_blocks_survive_encoding() {
    let shapes: [fn(usize) -> f32; 6] = [
        |_| 1.0,
        |_| -1.0,
        |i| f32::from(i == 77),
        |i| 0.9 + i as f32 / 2560.0,
        |i| -0.9 - i as f32 / 2560.0,
        |i| (i as f32).sin(),
    ];
    for format in FLAT.into_iter().chain(NESTED) {
        for (index, shape) in shapes.into_iter().enumerate() {
            for size in [0.0, 1e-42, 1e-30, 1e-12, 1e-3, 1.0, 65504.0] {
                let values: Vec<f32> = (0..256).map(|i| size * shape(i)).collect();
                let decoded = decode(format, &encode(format, &values));
                let close = decoded.iter().zip(&values).all(|(a, b)| (a - b).abs() <= 0.13 * size + 1e-11);
                assert!(close, "{format:?}, shape {index}, size {size}");
            }
        }
    }
}

fn llama(layers: usize, width: usize, inner: usize, tied: bool) -> Graph {
    let (mut g, root) = (Graph::new(), Scope::root());
    let mut x = g.embedding(root.get("embedding"), 10, width);
    for layer in (0..layers).map(|layer| root.get(layer)) {
        let [q, k, v] = [("q", width), ("k", 8), ("v", 8)].map(|(name, n)| g.linear(x, layer.get(name), n, false));
        let attended = g.attention(q, k, v, 8);
        let out = g.linear(attended, layer.get("out"), width, false);
        x = g.add(x, out);
        let [gate, up] = ["gate", "up"].map(|name| g.linear(x, layer.get(name), inner, false));
        let inner = g.swiglu(gate, up);
        let down = g.linear(inner, layer.get("down"), width, false);
        x = g.add(x, down);
    }
    let x = g.rms_norm(x, root.get("norm"), 1e-6);
    g.linear(x, root.get(if tied { "embedding" } else { "head" }), 10, false);
    g
}

#[test]
fn recipes_choose_the_formats_that_llama_quantize_chose_for_smollm2() {
    let graph = llama(30, 576, 1536, true);
    let formats = Recipe::Q4KM.formats(&graph);
    let favoured = [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29];
    for layer in 0..30 {
        let [v, down] =
            if favoured.contains(&layer) { [Format::Q8_0, Format::Q6K] } else { [Format::Q5_0, Format::Q4K] };
        let chosen = ["q", "v", "up", "down"].map(|name| formats[&format!("{layer}.{name}.weight")]);
        assert_eq!(chosen, [Format::Q5_0, v, Format::Q5_0, down], "layer {layer}");
    }
    for recipe in [Recipe::Q8_0, Recipe::Q4_0, Recipe::Q4KM] {
        assert_eq!(recipe.formats(&graph)["embedding.weight"], Format::Q8_0);
    }
}

#[test]
fn a_head_gets_more_bits_than_its_embedding_and_an_odd_width_stays_float() {
    let names = ["embedding.weight", "head.weight", "3.v.weight", "3.down.weight"];
    let chosen = |recipe: Recipe, layers| names.map(|name| recipe.formats(&llama(layers, 256, 43, false))[name]);
    assert_eq!(chosen(Recipe::Q8_0, 8), [Format::Q8_0, Format::Q8_0, Format::Q8_0, Format::F16]);
    assert_eq!(chosen(Recipe::Q4_0, 8), [Format::Q4_0, Format::Q6K, Format::Q4_0, Format::F16]);
    assert_eq!(chosen(Recipe::Q4KM, 16), [Format::Q4K, Format::Q6K, Format::Q4K, Format::F16]);
    assert_eq!(Recipe::Q4KM.formats(&llama(80, 256, 256, true))["10.v.weight"], Format::Q5K);
}

struct Fixed(Tensor);

impl TensorSource for Fixed {
    fn format(&self, _: &WeightSpec) -> Result<Format, SourceError> {
        Ok(self.0.format)
    }

    fn tensor(&self, _: &WeightSpec) -> Result<Tensor, SourceError> {
        Ok(self.0.clone())
    }
}

fn quantise(tensor: Tensor, format: Format) -> Result<Tensor, SourceError> {
    let spec = matrix(tensor.rows, tensor.columns);
    Quantised { source: Arc::new(Fixed(tensor)), formats: [(spec.name.clone(), format)].into() }.tensor(&spec)
}

#[test]
fn a_matrix_of_several_slabs_is_quantised_row_for_row() {
    let source = RandomWeights { seed: 1, format: Format::Iq4Nl }.tensor(&matrix(8200, 4096)).unwrap();
    let result = quantise(source.clone(), Format::Q4_0).unwrap();
    for row in [0, 4095, 4096, 8191, 8192, 8199] {
        assert!(result.row(row) == encode(Format::Q4_0, &source.decode_row(row)), "row {row}");
    }
}

#[test]
fn a_matrix_that_has_its_format_already_is_not_copied() {
    let source = RandomWeights { seed: 1, format: Format::Q4K }.tensor(&matrix(2, 256)).unwrap();
    assert_eq!(quantise(source.clone(), Format::Q4K).unwrap().data.as_ptr(), source.data.as_ptr());
}

#[test]
fn a_weight_that_no_block_can_hold_is_refused_with_its_place() {
    for bad in [f32::NAN, f32::NEG_INFINITY, 1e5] {
        let mut values = [0.5; 3 * 64];
        values[2 * 64 + 9] = bad;
        let tensor = Tensor { format: Format::F32, rows: 3, columns: 64, data: encode(Format::F32, &values).into() };
        let error = quantise(tensor, Format::Q8_0).unwrap_err().0;
        assert!(error.starts_with(&format!("matrix has {bad} at row 2, column 9,")), "{error}");
    }
}
