//! Qwen3.5, whose files hold its weights in other forms and orders than its equations take them.

use serde_json::json;
use soliton_graph::{Format, Pairing, Recipe, Recurrence, TokenId, WeightRole};
use soliton_models::Checkpoint;
use tempfile::TempDir;

use crate::checkpoints::assert_computes_as_transformers;
use crate::convert::{assert_not_gguf, convert, copies, model};
use crate::gguf_file::{Gguf, Raw};
use crate::support::{Scratch, assert_refused, fixture, logits, open, read_json};

const RATIOS: [&str; 3] = ["qwen3_5-ratio1", "qwen3_5-ratio2", "qwen3_5-ratio3"];

fn gguf() -> Checkpoint {
    open(&fixture("gguf/qwen35.gguf")).unwrap()
}

fn shape(name: &str) -> Checkpoint {
    open(&fixture(&format!("../../bench/shapes/{name}.json"))).unwrap()
}

/// The root mean square of the difference between the two models' logits.
fn distance(a: &Checkpoint, b: &Checkpoint) -> f32 {
    let (a, b) = (logits(a), logits(b));
    (a.iter().zip(&b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32).sqrt()
}

#[test]
fn every_ratio_of_heads_gives_the_tokens_and_logprobs_of_transformers() {
    for name in RATIOS {
        assert_computes_as_transformers(&model(name), name);
    }
}

#[test]
fn llama_cpps_conversion_gives_the_tokens_and_logprobs_of_transformers() {
    assert_computes_as_transformers(&gguf(), RATIOS[2]);
}

#[test]
fn ollamas_layout_gives_the_tokens_and_logprobs_of_transformers() {
    let file = || Gguf::of("qwen35-ollama");
    assert_computes_as_transformers(&file().open().unwrap(), RATIOS[2]);
    // The list of key heads says which layers are recurrent.
    assert_eq!(file().set("qwen35.full_attention_interval", 2).open().unwrap().graph, gguf().graph);
    let grouped = file().set("qwen35.ssm.v_head_reordered", false).open().unwrap();
    assert_eq!(grouped.graph, model(RATIOS[2]).graph);
    let uneven = file().set("qwen35.attention.head_count_kv", Raw::list(&[0, 4, 0, 2]));
    assert_refused(uneven.open(), &["qwen35.attention.head_count_kv"]);
}

#[test]
fn the_published_configs_give_the_published_shapes() {
    for (name, layers, value_heads, parameters) in [("qwen3.5-0.8b", 24, 16, 752), ("qwen3.5-9b", 32, 32, 8953)] {
        let graph = shape(name).graph;
        let pairing = Pairing::Grouped;
        let recurrence = Recurrence { key_heads: 16, value_heads, key_dim: 128, value_dim: 128, taps: 4, pairing };
        assert_eq!(graph.recurrences(), vec![recurrence; layers / 4 * 3]);
        assert_eq!((graph.kv_layers().len(), graph.rotaries()[0].frequencies.len()), (layers / 4, 32));
        assert_eq!(graph.weights().iter().map(|spec| spec.rows * spec.columns).sum::<usize>() / 1_000_000, parameters);
    }
}

#[test]
fn a_turn_ends_with_im_end_though_no_file_says_so() {
    let scratch = Scratch::of(RATIOS[1]);
    scratch.remove("generation_config.json").set("config.json", json!({"eos_token_id": 258}));
    scratch.set("tokenizer_config.json", json!({"eos_token": "<|endoftext|>"}));
    assert_eq!(scratch.open().unwrap().end_tokens, [257, 258].map(TokenId));
}

#[test]
fn conversions_in_both_directions_give_the_logprobs_of_transformers() {
    for (source, name) in [(model(RATIOS[0]), RATIOS[0]), (model(RATIOS[2]), RATIOS[2]), (gguf(), RATIOS[2])] {
        copies(&source).1.iter().for_each(|copy| assert_computes_as_transformers(copy, name));
    }
    let folder = TempDir::new().unwrap();
    assert_computes_as_transformers(&convert(&model(RATIOS[1]), &folder.path().join("out"), None).unwrap(), RATIOS[1]);
}

#[test]
fn our_gguf_holds_the_matrices_that_llama_cpps_does() {
    let (theirs, (_folder, [ours, ..])) = (gguf(), copies(&model(RATIOS[2])));
    assert_eq!(ours.graph, theirs.graph);
    for spec in ours.graph.weights().iter().filter(|spec| spec.role == WeightRole::Matrix) {
        let [ours, theirs] = [&ours, &theirs].map(|checkpoint| checkpoint.weights.tensor(spec).unwrap().data);
        assert!(ours == theirs, "{}", spec.name);
    }
}

/// A block of 32 columns straddles two of this fixture's value heads.
#[test]
fn quantised_weights_stay_close_at_load_in_gguf_and_back_in_a_folder() {
    let (folder, exact, mut at_load) = (TempDir::new().unwrap(), model(RATIOS[2]), model(RATIOS[2]));
    at_load.quantise(Recipe::Q8_0).unwrap();
    let file = convert(&exact, &folder.path().join("q8.gguf"), Some(Recipe::Q8_0)).unwrap();
    for checkpoint in [&at_load, &file] {
        let mut matrices = checkpoint.graph.weights().iter().filter(|spec| spec.role == WeightRole::Matrix);
        assert!(matrices.all(|spec| checkpoint.weights.tensor(spec).unwrap().format == Format::Q8_0));
        assert!((1e-4..0.1).contains(&distance(checkpoint, &exact)), "{}", distance(checkpoint, &exact));
    }
    assert!(distance(&convert(&file, &folder.path().join("back"), None).unwrap(), &file) < 1e-4);
}

#[test]
fn q4_k_m_favours_the_values_and_the_ffn_of_the_same_layers() {
    let formats = Recipe::Q4KM.formats(&shape("qwen3.5-0.8b").graph);
    let favoured = |ends: &[&str]| -> Vec<usize> {
        let is = |layer, end| formats.get(&format!("model.layers.{layer}.{end}.weight")) == Some(&Format::Q6K);
        (0..24).filter(|&layer| ends.iter().any(|&end| is(layer, end))).collect()
    };
    let layers = [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23];
    assert_eq!(favoured(&["linear_attn.in_proj_qkv", "self_attn.v_proj"]), layers);
    assert_eq!(favoured(&["mlp.down_proj"]), layers);
    assert_eq!(formats.values().filter(|&&format| format == Format::Q6K).count(), 2 * layers.len() + 1);
}

#[test]
fn configs_that_would_give_wrong_tokens_are_refused_by_name() {
    for (changes, words) in [
        (json!({"linear_num_value_heads": 5}), ["text_config.linear_num_value_heads", "2 key heads"]),
        (json!({"linear_conv_kernel_dim": 5}), ["linear_conv_kernel_dim", "1 to 4"]),
        (json!({"linear_conv_kernel_dim": 2}), ["conv1d.weight", "[96, 1, 2]"]),
        (json!({"linear_key_head_dim": 512}), ["linear_key_head_dim", "256"]),
        (json!({"layer_types": ["linear_attention"]}), ["layer_types", "4 layers"]),
        (json!({"layer_types": ["sliding_attention"]}), ["layer_types", "sliding_attention layers"]),
        (json!({"attn_output_gate": false}), ["attn_output_gate", "always has a gate"]),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.1}}), ["partial_rotary_factor", "whole pairs"]),
    ] {
        let scratch = Scratch::of(RATIOS[0]);
        let mut text = read_json(&scratch.path("config.json"))["text_config"].take();
        text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        assert_refused(scratch.set("config.json", json!({"text_config": text})).open(), &words);
    }
    for (key, value) in [
        ("text_config", json!(null)),
        ("quantization_config", json!({"quant_method": "awq"})),
        ("architectures", json!(["Qwen3_5ForSequenceClassification"])),
    ] {
        assert_refused(Scratch::of(RATIOS[0]).set("config.json", json!({key: value})).open(), &[key]);
    }
}

#[test]
fn gguf_files_that_would_give_wrong_tokens_are_refused_by_name() {
    let file = || Gguf::of("qwen35");
    for (key, value) in [
        ("qwen35.ssm.inner_size", Raw::from(97)),
        ("qwen35.ssm.conv_kernel", 9.into()),
        ("qwen35.nextn_predict_layers", 5.into()),
        ("qwen35.attention.recurrent_layers", Raw::list(&[true])),
        ("qwen35.ssm.dt_b_c_rms", true.into()),
    ] {
        assert_refused(file().set(key, value).open(), &[key]);
    }
    assert_refused(file().without("qwen35.ssm.state_size").open(), &["qwen35.ssm.state_size", "missing"]);
    assert_refused(file().copy("blk.0.ssm_a", "blk.5.ssm_a").open(), &["blk.5.ssm_a"]);

    let growing = file().edit("blk.0.ssm_a", |rates| rates.data[..4].copy_from_slice(&1f32.to_le_bytes()));
    let checkpoint = growing.open().unwrap();
    let spec = checkpoint.graph.weights().iter().find(|spec| spec.name.ends_with("A_log")).unwrap();
    assert!(checkpoint.weights.tensor(spec).unwrap_err().0.contains("layers.0.linear_attn.A_log"));
}

#[test]
fn without_a_list_of_recurrent_layers_the_interval_decides() {
    assert_eq!(Gguf::of("qwen35").without("qwen35.attention.recurrent_layers").open().unwrap().graph, gguf().graph);
}

#[test]
fn shapes_that_llama_cpp_lacks_are_not_written_as_gguf() {
    let scratch = Scratch::of(RATIOS[1]);
    assert_not_gguf(&scratch, &["attention_bias"]);
    assert_not_gguf(scratch.set("config.json", json!({"attention_bias": false})), &["linear_value_head_dim"]);
}
