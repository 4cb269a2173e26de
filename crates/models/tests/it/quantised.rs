//! FP8 and NVFP4, whose scales are tensors of their own.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};
use soliton_graph::{Format, Tensor};
use soliton_models::{Checkpoint, Result};
use tempfile::TempDir;

use crate::convert::{convert, copies};
use crate::gguf_file::{Gguf, Stored};
use crate::support::{Scratch, Tensors, assert_refused, fixture, logits, open, read_json};

const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";
const OUT: &str = "model.layers.0.self_attn.o_proj.weight";
const EXPERTS: &str = "model.layers.0.mlp.experts.";

fn scratch() -> Scratch {
    let scratch = Scratch::of("../quantised");
    scratch.remove("expected.json");
    scratch
}

fn edited(edit: impl FnOnce(&mut Tensors)) -> Scratch {
    let scratch = scratch();
    scratch.edit_tensors("model.safetensors", edit);
    scratch
}

fn tensor(model: &Checkpoint, name: &str) -> Result<Tensor> {
    Ok(model.weights.tensor(model.graph.weights().iter().find(|spec| spec.name == name).unwrap())?)
}

fn numbers(model: &Checkpoint, name: &str) -> Vec<f32> {
    let tensor = tensor(model, name).unwrap();
    (0..tensor.rows).flat_map(|row| tensor.decode_row(row)).collect()
}

fn assert_makers_bits(model: &Checkpoint) {
    for (name, expected) in read_json(&fixture("quantised/expected.json")).as_object().unwrap() {
        let bits = numbers(model, name).into_iter().map(|number| u64::from((number + 0.0).to_bits()));
        let digest = bits.fold(0, |digest: u64, bits| digest.wrapping_mul(1_000_003).wrapping_add(bits));
        assert_eq!(digest, expected.as_u64().unwrap(), "{name}");
    }
}

#[test]
fn each_layout_stays_packed_and_decodes_to_its_makers_bits() {
    let model = open(&fixture("quantised")).unwrap();
    assert_makers_bits(&model);
    let formats = model.graph.weights().iter().map(|spec| model.weights.format(spec).unwrap());
    let count = |wanted| formats.clone().filter(|&format| format == wanted).count();
    assert_eq!([Format::Fp8, Format::ScaledNvfp4].map(count), [4, 4]);
}

#[test]
fn other_spellings_of_the_scales_mean_the_same() {
    let scratch = edited(|tensors| {
        let mut reshape = |name: &str, shape: &[usize]| tensors.get_mut(name).unwrap().1 = shape.into();
        reshape(&format!("{QUERY}_scale"), &[2, 1, 2, 1]);
        reshape("model.layers.0.self_attn.k_proj.weight_scale", &[64]);
        reshape("model.layers.0.self_attn.v_proj.weight_scale", &[1]);
        // transformers 5 stacks the experts, and their scales.
        for (part, stack) in [("down_proj.weight", "down_proj"), ("down_proj.weight_scale_inv", "down_proj_scale_inv")]
        {
            let [first, second] = [0, 1].map(|expert| tensors.remove(&format!("{EXPERTS}{expert}.{part}")).unwrap());
            let stacked = (first.0, [&[2], &first.1[..]].concat(), [first.2, second.2].concat());
            tensors.insert(format!("{EXPERTS}{stack}"), stacked);
        }
    });
    assert_makers_bits(&scratch.open().unwrap());
}

#[test]
fn rows_that_are_not_whole_blocks_are_held_as_f32() {
    let scratch = Scratch::of("qwen3_moe");
    scratch.edit_tensors("model.safetensors", |tensors| {
        // 1 and -1.5 in turn.
        tensors.insert(QUERY.into(), (Dtype::F8_E4M3, vec![64, 32], [0x38, 0xbc].repeat(32 * 32)));
        tensors.insert(format!("{QUERY}_scale"), (Dtype::F32, vec![], 0.25f32.to_le_bytes().into()));
    });
    let model = scratch.open().unwrap();
    assert_eq!(tensor(&model, QUERY).unwrap().format, Format::F32);
    assert_eq!(numbers(&model, QUERY), [0.25, -0.375].repeat(32 * 32));
}

#[test]
fn a_folder_holds_them_exactly_and_gguf_keeps_nvfp4_with_its_scales() {
    let source = open(&fixture("quantised")).unwrap();
    let (_folder, [gguf, _, direct]) = copies(&source);
    assert_makers_bits(&direct);
    for spec in source.graph.weights() {
        // Only a divisor changes, into its reciprocal.
        let (format, bound) = match source.weights.format(spec).unwrap() {
            Format::ScaledNvfp4 => (Format::ScaledNvfp4, 3e-7),
            Format::Fp8 => (Format::Bf16, 1.0 / 256.0),
            _ => continue,
        };
        assert_eq!(gguf.weights.format(spec).unwrap(), format);
        let mut pairs = numbers(&gguf, &spec.name).into_iter().zip(numbers(&source, &spec.name));
        assert!(pairs.all(|(copy, original)| (copy - original).abs() <= bound * original.abs()), "{}", spec.name);
    }
}

#[test]
fn gemmas_scales_for_its_experts_share_a_gguf_tensor_with_nvfp4s() {
    let scratch = Scratch::of("gemma4-moe");
    let mut config = read_json(&scratch.path("config.json"));
    let text = if config["text_config"].is_null() { &mut config } else { &mut config["text_config"] };
    text["moe_intermediate_size"] = 64.into();
    config["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
    scratch.write("config.json", config.to_string()).edit_tensors("model.safetensors", |tensors| {
        for (name, (_, shape, data)) in tensors.iter_mut().filter(|(name, _)| name.ends_with("experts.gate_up_proj")) {
            assert_eq!(128 % shape[1], 0, "{name}");
            (*data, shape[1]) = (data.repeat(128 / shape[1]), 128);
        }
        let downs: Vec<_> = tensors.extract_if(.., |name, _| name.ends_with("experts.down_proj")).collect();
        for (name, (_, shape, _)) in downs {
            for expert in 0..shape[0] {
                let name = name.replace("down_proj", &format!("{expert}.down_proj.weight"));
                let (rows, global) = (shape[1], 0.01 * (1 + expert) as f32);
                let codes = (0..rows * 32).map(|index| (index * index / 7 + expert) as u8).collect();
                tensors.insert(format!("{name}_scale"), (Dtype::F8_E4M3, vec![rows, 4], vec![0x40; rows * 4]));
                tensors.insert(format!("{name}_scale_2"), (Dtype::F32, vec![], global.to_le_bytes().into()));
                tensors.insert(name, (Dtype::U8, vec![rows, 32], codes));
            }
        }
    });
    let (source, folder) = (scratch.open().unwrap(), TempDir::new().unwrap());
    let copy = convert(&source, &folder.path().join("copy.gguf"), None).unwrap();
    assert!(logits(&copy).iter().zip(logits(&source)).all(|(copy, original)| (copy - original).abs() < 1e-3));
}

#[test]
fn a_gguf_matrix_is_multiplied_by_its_scale_if_it_has_one() {
    const NAME: &str = "blk.0.attn_output";
    let bytes = fs::read(fixture("formats/nvfp4.bin")).unwrap();
    let (blocks, decoded) = bytes.split_at(Format::Nvfp4.row_bytes(2048));
    let decoded: Vec<_> = decoded.repeat(2).as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    let plain = Gguf::of("llama").edit(&format!("{NAME}.weight"), |out| (out.kind, out.data) = (40, blocks.repeat(2)));
    assert_eq!(numbers(&plain.open().unwrap(), OUT), decoded);

    let with = |mut file: Gguf, scale: f32| {
        for end in ["scale", "input_scale"] {
            let data = scale.to_le_bytes().into();
            file.tensors.push(Stored { name: format!("{NAME}.{end}"), shape: vec![1], kind: 0, data, offset: None });
        }
        file.open()
    };
    let quartered: Vec<_> = decoded.iter().map(|number| number / 4.0).collect();
    assert_eq!(numbers(&with(plain.clone(), 0.25).unwrap(), OUT), quartered);
    assert_refused(tensor(&with(plain, f32::NAN).unwrap(), OUT), &[OUT, "NaN"]);
    assert_refused(with(Gguf::of("llama"), 0.25), &["no place", "attn_output.scale"]);
}

#[test]
fn tensors_that_would_give_wrong_weights_are_refused_by_name() {
    let (scale, global) = (format!("{QUERY}_scale"), format!("{OUT}_scale_2"));
    let float = |value: f32| (Dtype::F32, vec![1], value.to_le_bytes().to_vec());
    let with = |name: &str, tensor| edited(|tensors| drop(tensors.insert(name.into(), tensor)));
    assert_refused(edited(|tensors| drop(tensors.remove(&scale))).open(), &["no tensor", &scale]);
    assert_refused(edited(|tensors| drop(tensors.remove(&global))).open(), &[OUT, "U8"]);
    assert_refused(with(&scale, (Dtype::F32, vec![3, 4], vec![0; 48])).open(), &[&scale, "128 by 128"]);
    assert_refused(with(&scale, (Dtype::U8, vec![2, 2], vec![0; 4])).open(), &[&scale, "U8"]);
    assert_refused(with(&global, (Dtype::F32, vec![256], vec![0; 1024])).open(), &[&global, "[1]"]);
    assert_refused(with(&OUT.replace("weight", "pre_quant_scale"), float(2.0)).open(), &["pre_quant_scale"]);

    let read = |scratch: Scratch, name| tensor(&scratch.open().unwrap(), name);
    let poke = |name: &str, byte| edited(|tensors| tensors.get_mut(name).unwrap().2[300] = byte);
    assert_refused(read(with(&global, float(f32::INFINITY)), OUT), &[&global, "inf"]);
    assert_refused(read(with("lm_head.weight_global_scale", float(0.0)), "lm_head.weight"), &["zero"]);
    assert_refused(read(poke(QUERY, 0xff), QUERY), &[QUERY, "NaN in row 1"]);
    assert_refused(read(poke(&format!("{OUT}_scale"), 0xb8), OUT), &[OUT, "negative", "row 25"]);
}

#[test]
fn a_config_names_the_format_or_is_refused_before_any_weight_is_read() {
    let format = |quantisation: Value| {
        let scratch = scratch();
        scratch.set("config.json", json!({"quantization_config": quantisation}));
        open(&scratch.path("config.json"))
            .map(|bare| [QUERY, "lm_head.weight"].map(|name| tensor(&bare, name).unwrap().format))
    };
    let modelopt = |algorithm| json!({"quant_method": "modelopt", "quant_algo": algorithm});
    let compressed =
        |weights| json!({"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}});
    let floats =
        |bits, strategy, size| json!({"type": "float", "num_bits": bits, "strategy": strategy, "group_size": size});
    let mixed = |other| json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": modelopt("FP8"), "b": modelopt(other)}});
    for (quantisation, expected) in [
        (json!({"quant_method": "fp8"}), Format::Fp8),
        (modelopt("FP8"), Format::Fp8),
        (mixed("NVFP4"), Format::ScaledNvfp4),
        (compressed(floats(8, "channel", None)), Format::Fp8),
        (compressed(floats(4, "tensor_group", Some(16))), Format::ScaledNvfp4),
    ] {
        assert_eq!(format(quantisation).unwrap(), [expected, Format::Bf16]);
    }
    for (quantisation, word) in [
        (json!({"quant_method": "fp8", "weight_block_size": [1, 32]}), "[1,32]"),
        (mixed("NVFP4_AWQ"), "NVFP4_AWQ"),
        (compressed(floats(4, "group", Some(32))), "4 bits"),
        (compressed(json!({"type": "int", "num_bits": 8})), "int"),
        (json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}), "rotation"),
    ] {
        assert_refused(format(quantisation), &["quantization_config", word]);
    }
}
