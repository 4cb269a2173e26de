//! Adapters against PEFT's logits, and the folders that training writes.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;
use soliton_graph::{Format, Recipe, TokenId, WeightRole};
use soliton_models::{Adapter, Checkpoint, Factors, Precision, initial_lora_a};
use tempfile::TempDir;

use crate::support::{Scratch, assert_refused, fixture, items, logits, open, read_json};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What rounding merged matrices to f16 can do to a logit of these sharp models.
const ROUNDING: f32 = 1e-2;
/// An adapter, and the bases that it fits.
const CASES: [(&str, [&str; 2]); 15] = [
    ("llama", ["models/llama", "gguf/llama.gguf"]),
    ("llama-bias", ["models/llama-bias", "gguf/llama-bias.gguf"]),
    ("qwen2", ["models/qwen2", "gguf/qwen2-00001-of-00003.gguf"]),
    ("qwen3", ["models/qwen3", "gguf/qwen3.gguf"]),
    ("qwen3_5-ratio3", ["models/qwen3_5-ratio3", "gguf/qwen35.gguf"]),
    ("granite+head", ["models/granite", "gguf/granite.gguf"]),
    ("llama+head", ["models/llama", "gguf/llama.gguf"]),
    ("llama+table", ["models/llama", "gguf/llama.gguf"]),
    ("llama+tokens", ["models/llama", "gguf/llama.gguf"]),
    ("qwen3+tokens", ["models/qwen3", "gguf/qwen3.gguf"]),
    ("qwen3_moe", ["models/qwen3_moe", "gguf/qwen3_moe.gguf"]),
    ("granitemoe", ["models/granitemoe", "gguf/granitemoe.gguf"]),
    ("gpt_oss-bf16", ["models/gpt_oss-bf16"; 2]),
    ("gemma4-moe", ["models/gemma4-moe", "gguf/gemma4-moe.gguf"]),
    ("granite4", ["models/granite4", "gguf/granite4.gguf"]),
];

fn adapted(base: &str, adapter: &Path) -> Checkpoint {
    let mut checkpoint = open(&fixture(base)).unwrap();
    checkpoint.load_adapter(adapter, None, Precision::Finest).unwrap();
    checkpoint
}

fn distance(a: impl IntoIterator<Item = f32>, b: impl IntoIterator<Item = f32>) -> f32 {
    a.into_iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

/// The fixture has every eighth logit.
fn error_from_peft(checkpoint: &Checkpoint, adapter: &str) -> f32 {
    let wanted = read_json(&fixture(&format!("adapters/{adapter}/logits.json")));
    distance(logits(checkpoint).into_iter().step_by(8), items(&wanted).map(|logit| logit.as_f64().unwrap() as f32))
}

fn files(folder: &Path) -> Vec<Vec<u8>> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn an_adapter_gives_pefts_logits_over_safetensors_and_gguf() {
    for (adapter, bases) in CASES {
        for base in bases {
            let error = error_from_peft(&adapted(base, &fixture(&format!("adapters/{adapter}"))), adapter);
            let without = error_from_peft(&open(&fixture(base)).unwrap(), adapter);
            assert!(error < ROUNDING && without > 0.1, "{base}: {error}, and {without} without the adapter");
        }
    }
}

#[test]
fn exports_hold_the_same_model_in_the_same_bytes_each_time() {
    // Training adapts neither the table nor a tied head.
    for (name, bases) in CASES.into_iter().filter(|(name, _)| !name.ends_with("+head") && !name.ends_with("+table")) {
        for base in bases {
            let outs = [(); 2].map(|()| {
                let (out, mut checkpoint) = (TempDir::new().unwrap(), open(&fixture(base)).unwrap());
                let adapter = checkpoint.read_adapter(&fixture(&format!("adapters/{name}"))).unwrap();
                checkpoint.export_adapter(&adapter, &out.path().join("adapter")).unwrap();
                checkpoint.merge(adapter).unwrap();
                checkpoint.export(&out.path().join("model")).unwrap();
                out
            });
            for folder in ["model", "adapter"] {
                assert!(files(&outs[0].path().join(folder)) == files(&outs[1].path().join(folder)), "{base} {folder}");
            }
            // Whichever base it was written from, the adapter is in transformers' layout.
            let exact = adapted(bases[0], &outs[0].path().join("adapter"));
            assert!(error_from_peft(&exact, name) < ROUNDING, "{base}");
            assert_within_a_step(&open(&outs[0].path().join("model")).unwrap(), &exact);
        }
    }
}

/// Each weight is the exact one, rounded up or down to bf16.
fn assert_within_a_step(rounded: &Checkpoint, exact: &Checkpoint) {
    for spec in exact.graph.weights() {
        let [rounded, exact] = [rounded, exact].map(|checkpoint| values(checkpoint, &spec.name));
        let is_near = |(rounded, exact): (&f32, &f32)| (rounded - exact).abs() <= exact.abs() * 9.0 / 1024.0 + 1e-6;
        assert!(rounded.iter().zip(&exact).all(is_near), "{}", spec.name);
    }
}

fn values(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let spec = checkpoint.graph.weights().iter().find(|spec| spec.name == name).unwrap();
    let tensor = checkpoint.weights.tensor(spec).unwrap();
    (0..spec.rows).flat_map(|row| tensor.decode_row(row)).collect()
}

fn encoded(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(values.len())];
    format.encode(values, &mut bytes);
    bytes
}

/// As a GPU holds them.
fn nearest_bf16(mut values: Vec<f32>) -> Vec<f32> {
    Format::Bf16.decode(&encoded(Format::Bf16, &values), &mut values);
    values
}

#[test]
fn a_head_that_an_adapter_unties_is_written_as_a_matrix_of_its_own() {
    let (out, checkpoint) = (TempDir::new().unwrap(), adapted("models/llama", &fixture("adapters/llama+head")));
    checkpoint.export(&out.path().join("model")).unwrap();
    assert_eq!(read_json(&out.path().join("model/config.json"))["tie_word_embeddings"], false);
    assert!(error_from_peft(&open(&out.path().join("model")).unwrap(), "llama+head") < ROUNDING);
}

#[test]
fn a_small_update_keeps_the_bases_format_and_reaches_a_gpu() {
    const NAME: &str = "model.layers.0.mlp.up_proj.weight";
    // About a tenth of a step of bf16.
    const UPDATE: f32 = 5e-5;
    for (format, dtype) in [(Format::Bf16, Dtype::BF16), (Format::F16, Dtype::F16), (Format::F32, Dtype::F32)] {
        let scratch = Scratch::of("llama");
        let base = nearest_bf16(values(&scratch.open().unwrap(), NAME));
        scratch.edit_tensors("model.safetensors", |all| {
            let tensor = all.get_mut(NAME).unwrap();
            (tensor.0, tensor.2) = (dtype, encoded(format, &base));
        });
        let mut checkpoint = scratch.open().unwrap();
        let weight = checkpoint.lora_targets(&["0.mlp.up_proj".into()]).unwrap()[0];
        let spec = checkpoint.graph.weight(weight).clone();
        let factors = Factors { weight, rank: 1, alpha: 1.0, a: vec![1.0; spec.columns], b: vec![UPDATE; spec.rows] };
        checkpoint.merge(Adapter { factors: vec![factors], ..Adapter::default() }).unwrap();
        assert_eq!(checkpoint.weights.format(&spec).unwrap(), format);
        let moved: f32 = nearest_bf16(values(&checkpoint, NAME)).iter().zip(&base).map(|(now, then)| now - then).sum();
        let kept = moved / (base.len() as f32 * UPDATE);
        assert!((0.85..1.15).contains(&kept), "{format:?}: {kept}");
    }
}

#[test]
fn an_adapter_is_refused_by_any_base_but_its_own_in_any_format() {
    let (out, mut merged) = (TempDir::new().unwrap(), open(&fixture("models/llama")).unwrap());
    let (adapter, folder) = (merged.read_adapter(&fixture("adapters/llama")).unwrap(), out.path().join("adapter"));
    merged.export_adapter(&adapter, &folder).unwrap();
    for copy in ["models/llama", "gguf/llama.gguf", "gguf/llama-q8_0.gguf"] {
        open(&fixture(copy)).unwrap().read_adapter(&folder).unwrap();
        open(&fixture(copy)).unwrap().read_adapter(&fixture("adapters/llama+head")).unwrap();
    }

    // A sibling's gains give it away even when it is quantised.
    let sibling = Scratch::of("llama");
    sibling.edit_tensors("model.safetensors", |all| {
        let (dtype, _, gains) = all.get_mut("model.layers.0.input_layernorm.weight").unwrap();
        gains[dtype.bitsize() / 8 - 2] ^= 2;
    });
    let mut sibling = sibling.open().unwrap();
    sibling.quantise(Recipe::Q8_0).unwrap();
    merged.merge(adapter).unwrap();
    for other in [&mut merged, &mut sibling] {
        assert_refused(other.read_adapter(&folder), &["was trained on", "models/llama", "remove", "base_sample.json"]);
    }
    fs::remove_file(folder.join("base_sample.json")).unwrap();
    sibling.read_adapter(&folder).unwrap();

    // The head that PEFT saves does too.
    let mut unrelated = open(&fixture("models/llama/config.json")).unwrap();
    assert_refused(unrelated.read_adapter(&fixture("adapters/llama+head")), &["lm_head is not that of"]);
}

#[test]
fn a_saved_heads_row_that_was_given_a_new_start_is_used() {
    let scratch = Scratch::of("llama");
    scratch.copy("adapters/llama+head");
    scratch.edit_tensors(WEIGHTS, |all| {
        all.get_mut("base_model.model.lm_head.base_layer.weight").unwrap().2[4 * 64 * 3..][..4 * 64].fill(0);
    });
    let adapter = scratch.open().unwrap().read_adapter(&scratch.path("")).unwrap();
    let rows: Vec<_> = adapter.token_rows.into_values().flatten().collect();
    assert_eq!(rows, [(TokenId(3), vec![0.0; 64]), (TokenId(3), vec![0.0; 64])]);
}

#[test]
fn an_added_token_is_untrained_if_its_row_is_nearly_anothers_or_zero_in_the_table_or_the_head() {
    let used = [7, 256, 257, 258].map(TokenId).into();
    let untrained = |name: &str, edit: &dyn Fn(&mut [Vec<f32>])| {
        let scratch = Scratch::of("qwen3");
        let mut rows: Vec<_> = values(&scratch.open().unwrap(), name).chunks(32).map(Vec::from).collect();
        edit(&mut rows);
        let tensor = (Dtype::F32, vec![rows.len(), 32], encoded(Format::F32, &rows.concat()));
        scratch.edit_tensors("model.safetensors", |all| _ = all.insert(name.into(), tensor));
        scratch.open().unwrap().untrained_tokens(&used).unwrap()
    };
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        assert_eq!(untrained(name, &|_| {}), []);
        assert_eq!(untrained(name, &|rows| rows[258].fill(1e-30)), [TokenId(258)]);
        let twins = |rows: &mut [Vec<f32>]| rows[257] = rows[7].iter().map(|value| value * 1.02).collect();
        assert_eq!(untrained(name, &twins), [TokenId(257)]);
    }
}

#[test]
fn a_query_and_its_gate_with_factors_of_their_own_become_one_module() {
    let (out, mut checkpoint) = (TempDir::new().unwrap(), open(&fixture("gguf/qwen35.gguf")).unwrap());
    let targets = checkpoint.lora_targets(&["q_proj".into(), "out_proj".into()]).unwrap();
    let factors = targets.into_iter().map(|weight| {
        let spec = checkpoint.graph.weight(weight);
        let b = (0..2 * spec.rows).map(|index| (index as f32).sin()).collect();
        Factors { weight, rank: 2, alpha: 3.0, a: initial_lora_a(1, spec, 2), b }
    });
    let (adapter, folder) = (Adapter { factors: factors.collect(), ..Adapter::default() }, out.path().join("adapter"));
    checkpoint.export_adapter(&adapter, &folder).unwrap();
    let config = read_json(&folder.join(CONFIG));
    assert_eq!(config["target_modules"], json!(["out_proj", "q_proj"]));
    assert_eq!(config["rank_pattern"], json!({"model.layers.3.self_attn.q_proj": 4}));
    checkpoint.merge(adapter).unwrap();
    let mut loaded = open(&fixture("gguf/qwen35.gguf")).unwrap();
    loaded.load_adapter(&folder, None, Precision::Base).unwrap();
    assert_eq!(logits(&loaded), logits(&checkpoint));
}

#[test]
fn over_a_quantised_base_adapted_matrices_are_f16_until_they_are_quantised() {
    let mut checkpoint = adapted("gguf/llama-q8_0.gguf", &fixture("adapters/llama"));
    let spec = checkpoint.graph.weight(checkpoint.lora_targets(&[]).unwrap()[0]).clone();
    assert_eq!(checkpoint.weights.format(&spec).unwrap(), Format::F16);
    checkpoint = open(&fixture("gguf/llama-q8_0.gguf")).unwrap();
    checkpoint.load_adapter(&fixture("adapters/llama"), Some(Recipe::Q8_0), Precision::Base).unwrap();
    checkpoint.quantise(Recipe::Q8_0).unwrap();
    assert_eq!(checkpoint.weights.format(&spec).unwrap(), Format::Q8_0);
    let error = error_from_peft(&checkpoint, "llama");
    assert!(error < 0.1 * error_from_peft(&open(&fixture("gguf/llama-q8_0.gguf")).unwrap(), "llama"), "{error}");
}

#[test]
fn a_small_update_survives_quantising_to_the_bases_own_format() {
    let wide = Scratch::of("llama");
    wide.set("config.json", json!({"hidden_size": 256, "intermediate_size": 256}));
    for recipe in [Recipe::Q8_0, Recipe::Q4_0, Recipe::Q4KM] {
        let (mut checkpoint, folder) = (open(&wide.path("config.json")).unwrap(), wide.path(recipe.name()));
        checkpoint.initialise(0).unwrap();
        checkpoint.quantise(recipe).unwrap();
        // With q4_k_m, the first is Q4_K and the second Q6_K.
        let targets = checkpoint.lora_targets(&["1.mlp.up_proj".into(), "1.mlp.down_proj".into()]).unwrap();
        let update = if recipe == Recipe::Q8_0 { 5e-5 } else { 2e-4 };
        let signs: Vec<_> =
            initial_lora_a(0, checkpoint.graph.weight(targets[0]), 1).iter().map(|a| a.signum()).collect();
        let factors = |&weight| Factors { weight, rank: 1, alpha: 1.0, a: signs.clone(), b: vec![update; 256] };
        let adapter = Adapter { factors: targets.iter().map(factors).collect(), ..Adapter::default() };
        checkpoint.export_adapter(&adapter, &folder).unwrap();
        let base = checkpoint.clone();
        checkpoint.load_adapter(&folder, Some(recipe), Precision::Base).unwrap();
        checkpoint.quantise(recipe).unwrap();
        for spec in targets.iter().map(|&weight| base.graph.weight(weight)) {
            let along = |checkpoint: &Checkpoint| {
                let tensor = checkpoint.weights.tensor(spec).unwrap();
                (0..256)
                    .flat_map(|row| tensor.decode_row(row).into_iter().zip(&signs))
                    .map(|(w, sign)| w * sign)
                    .sum::<f32>()
            };
            let kept = (along(&checkpoint) - along(&base)) / (65536.0 * update);
            assert!((0.85..1.15).contains(&kept), "{recipe:?} {}: {kept}", spec.name);
        }
    }
}

#[test]
fn what_a_plain_merge_would_get_wrong_is_refused_by_name() {
    let refused = |edit: &dyn Fn(&Scratch), words: &[&str]| {
        let scratch = Scratch::of("llama");
        scratch.copy("adapters/llama");
        edit(&scratch);
        assert_refused(scratch.open().unwrap().read_adapter(&scratch.path("")), words);
    };
    let options = json!({
        "use_dora": true, "modules_to_save": ["lm_head"], "bias": "all", "lora_bias": true, "peft_type": "IA3",
        "fan_in_fan_out": true, "init_lora_weights": "pissa", "trainable_token_indices": ["a"], "task_type": "SEQ_CLS",
        "layer_replication": [[0, 1]], "alora_invocation_tokens": [1], "use_something_new": true, "r": 0,
        "rank_pattern": {"(": 2},
    });
    for (key, value) in options.as_object().unwrap() {
        refused(&|scratch| _ = scratch.set(CONFIG, json!({key: value})), &[&format!("\"{key}\" is")]);
    }
    let query = "model.layers.0.self_attn.q_proj";
    for (name, value, word) in [
        ("model.norm.weight".into(), 0.0, "model.norm.weight"),
        ("lm_head.base_layer.weight".into(), 0.0, "resized"),
        (format!("{query}.lora_magnitude_vector"), 0.0, "lora_magnitude_vector"),
        ("model.layers.9.mlp.up_proj.lora_A.weight".into(), 0.0, "layers.9"),
        (format!("{query}.lora_A.weight"), f32::NAN, "NaN"),
    ] {
        let (name, tensor) =
            (format!("base_model.model.{name}"), (Dtype::F32, vec![2, 64], value.to_le_bytes().repeat(128)));
        refused(
            &|scratch| _ = scratch.edit_tensors(WEIGHTS, |all| _ = all.insert(name.clone(), tensor.clone())),
            &[word],
        );
    }
    refused(&|scratch| _ = scratch.edit_tensors(WEIGHTS, |all| _ = all.pop_first()), &["lacks", "lora_A"]);
    refused(&|scratch| _ = scratch.set(CONFIG, json!({"r": 3})), &["[3, 80]"]);
    refused(&|scratch| _ = scratch.set(CONFIG, json!({"trainable_token_indices": [1]})), &["lacks", "tokens_delta"]);
    refused(&|scratch| _ = scratch.set(CONFIG, json!({"trainable_token_indices": [259]})), &["token 259"]);
    refused(&|scratch| _ = scratch.set(CONFIG, json!({"peft_type": "PREFIX_TUNING"})), &["cannot be merged"]);
    refused(&|scratch| _ = scratch.write(WEIGHTS, &scratch.read(WEIGHTS)[..900]), &["truncated"]);
    refused(&|scratch| _ = scratch.remove(WEIGHTS).write("adapter_model.bin", ""), &["pickle"]);
    refused(&|scratch| _ = scratch.remove(CONFIG), &["give it as MODEL"]);
    assert_refused(open(&fixture("models/qwen2")).unwrap().read_adapter(&fixture("adapters/llama")), &["trained on"]);
}

#[test]
fn targets_are_named_as_in_peft() {
    let checkpoint = open(&fixture("models/qwen3")).unwrap();
    let count = |name: &str| checkpoint.lora_targets(&[name.into()]).map(|weights| weights.len());
    assert_eq!(checkpoint.lora_targets(&[]).unwrap().len(), 14);
    assert_eq!(["all-linear", "v_proj", "1.mlp.up_proj"].map(|name| count(name).unwrap()), [14, 2, 1]);
    for name in ["proj", "lm_head", "embed_tokens"] {
        assert_refused(count(name), &[name, "down_proj, gate_proj"]);
    }
}

#[test]
fn a_model_from_scratch_starts_as_in_transformers_and_exports_with_its_tokenizer() {
    let (out, donor) = (TempDir::new().unwrap(), open(&fixture("models/qwen3")).unwrap());
    let mut checkpoint = open(&fixture("models/qwen3_5-ratio2/config.json")).unwrap();
    checkpoint.adopt_tokenizer(&donor).unwrap();
    checkpoint.initialise(3).unwrap();
    for spec in checkpoint.graph.weights() {
        let tensor = checkpoint.weights.tensor(spec).unwrap();
        let values: Vec<_> = (0..spec.rows).flat_map(|row| tensor.decode_row(row)).collect();
        let rms = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        let sound = match spec.name.rsplit('.').next().unwrap() {
            "A_log" => values.iter().all(|log| (0.01..16.0).contains(&log.exp())),
            "bias" => rms == 0.0,
            last if last == "dt_bias" || spec.role == WeightRole::Gain => values.iter().all(|&value| value == 1.0),
            _ => (rms / 0.02 - 1.0).abs() < 3.0 / (values.len() as f32).sqrt(),
        };
        assert!(sound, "{}: {rms}", spec.name);
    }
    checkpoint.export(&out.path().join("model")).unwrap();
    let copy = open(&out.path().join("model")).unwrap();
    assert_eq!((logits(&copy), &copy.end_tokens), (logits(&checkpoint), &donor.end_tokens));
    assert!(copy.chat_template().is_ok());
    checkpoint.initialise(4).unwrap();
    assert_ne!(logits(&copy), logits(&checkpoint));

    let small = Scratch::of("llama");
    small.set("config.json", json!({"vocab_size": 200}));
    assert_refused(open(&small.path("config.json")).unwrap().adopt_tokenizer(&donor), &["vocab_size", "259"]);
}
