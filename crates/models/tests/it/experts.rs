//! Mixtures of experts, from each kind of file.

use safetensors::Dtype;
use serde_json::json;
use soliton_graph::Recipe;
use tempfile::TempDir;

use crate::checkpoints::assert_computes_as_transformers;
use crate::convert::{assert_not_gguf, convert, copies, model};
use crate::families::edited;
use crate::gguf_file::Gguf;
use crate::support::{Scratch, Tensors, assert_refused, fixture, logits, open};

/// Qwen's are stored one by one, and the others stacked.
const MIXTURES: [&str; 4] = ["qwen3_moe", "qwen3_5_moe", "gemma4-moe", "granitemoe"];
const UNNORMALISED: &str = "qwen3_moe-unnormalised";
const WEIGHTS: &str = "model.safetensors";

#[test]
fn each_computes_as_transformers_from_safetensors_and_from_llama_cpps_file() {
    for name in MIXTURES {
        assert_computes_as_transformers(&model(name), name);
        assert_computes_as_transformers(&Gguf::of(name).open().unwrap(), name);
    }
    assert_computes_as_transformers(&model(UNNORMALISED), UNNORMALISED);
}

#[test]
fn each_computes_as_transformers_after_a_round_trip() {
    for name in MIXTURES {
        for copy in copies(&model(name)).1 {
            assert_computes_as_transformers(&copy, name);
        }
    }
    assert_not_gguf(&Scratch::of(UNNORMALISED), &["norm_topk_prob"]);
}

#[test]
fn a_folder_gets_the_tensors_that_transformers_wrote() {
    let tensors = |scratch: &Scratch, file: &str| {
        let mut found = Tensors::new();
        scratch.edit_tensors(file, |tensors| found = tensors.clone());
        found
    };
    for name in ["gemma4-moe", "granitemoe"] {
        let scratch = Scratch::of(name);
        convert(&model(name), &scratch.path("copy"), None).unwrap();
        assert!(tensors(&scratch, "copy/model.safetensors") == tensors(&scratch, WEIGHTS), "{name}");
    }
}

#[test]
fn a_quantised_file_and_the_folder_made_from_it_compute_what_quantising_at_load_does() {
    for name in ["qwen3_moe", "gemma4-moe", "granitemoe"] {
        let (folder, mut source) = (TempDir::new().unwrap(), model(name));
        let gguf = convert(&source, &folder.path().join("copy.gguf"), Some(Recipe::Q4KM)).unwrap();
        let (stack, _) = gguf.graph.expert_stacks().next().unwrap();
        assert!(gguf.weights.format(gguf.graph.weight(stack)).unwrap().is_quantised());
        let back = convert(&gguf, &folder.path().join("back"), None).unwrap();
        source.quantise(Recipe::Q4KM).unwrap();
        for copy in [gguf, back] {
            assert!(logits(&copy).iter().zip(logits(&source)).all(|(a, b)| (a - b).abs() < 1e-5), "{}", copy.name);
        }
    }
}

#[test]
fn experts_that_lie_end_to_end_stay_mapped() {
    for checkpoint in [model("granitemoe"), Gguf::of("granitemoe").open().unwrap()] {
        let (down, _) = checkpoint.graph.expert_stacks().last().unwrap();
        let [first, second] = [(); 2].map(|()| checkpoint.weights.tensor(checkpoint.graph.weight(down)).unwrap());
        assert_eq!(first.data.as_ptr(), second.data.as_ptr());
    }
}

#[test]
fn a_missing_extra_or_odd_expert_is_named() {
    let name = |expert: usize| format!("model.layers.1.mlp.experts.{expert}.up_proj.weight");
    let with = |edit: &dyn Fn(&mut Tensors)| Scratch::of("qwen3_moe").edit_tensors(WEIGHTS, edit).open();
    for expert in [0, 3, 5] {
        assert_refused(with(&|tensors| drop(tensors.remove(&name(expert)))), &["no tensor", &name(expert)]);
    }
    assert_refused(with(&|tensors| drop(tensors.insert(name(6), tensors[&name(0)].clone()))), &[&name(6), "6 experts"]);
    assert_refused(with(&|tensors| tensors.get_mut(&name(2)).unwrap().0 = Dtype::F16), &[&name(2), "type or shape"]);
    let stack = "model.layers.1.block_sparse_moe.output_linear.weight";
    let without = Scratch::of("granitemoe").edit_tensors(WEIGHTS, |tensors| drop(tensors.remove(stack))).open();
    assert_refused(without, &["no tensor", stack]);
    assert_refused(Gguf::of("qwen3_moe").without("blk.1.ffn_up_exps.weight").open(), &["blk.1.ffn_up_exps.weight"]);
}

#[test]
fn a_count_that_disagrees_with_the_tensors_is_refused() {
    assert_refused(edited("qwen3_5_moe", json!({"num_experts": 5})).open(), &["experts.5.", "5 experts"]);
    assert_refused(edited("qwen3_5_moe", json!({"num_experts": 7})).open(), &["no tensor", "experts.6."]);
    assert_refused(edited("granitemoe", json!({"num_local_experts": 7})).open(), &["router", "[6, 32]", "[7, 32]"]);
    let file = Gguf::of("granitemoe").set("granitemoe.expert_count", 7);
    assert_refused(file.open(), &["ffn_gate_inp", "[6, 32]", "[7, 32]"]);
}

#[test]
fn sizes_that_cannot_be_routed_are_refused_by_key() {
    for (name, key, value, why) in [
        ("qwen3_moe", "num_experts_per_tok", json!(7), "the number of experts, 6"),
        ("qwen3_moe", "num_experts_per_tok", json!(0), "1 to 16"),
        ("qwen3_moe", "moe_intermediate_size", json!(40), "multiple of 32"),
        ("qwen3_moe", "hidden_size", json!(48), "multiple of 32"),
        ("qwen3_moe", "mlp_only_layers", json!([0]), "every layer"),
        ("qwen3_moe", "decoder_sparse_step", json!(2), "every layer"),
        ("qwen3_5_moe", "num_experts", json!(513), "1 to 512"),
        ("qwen3_5_moe", "norm_topk_prob", json!(false), "renormalises"),
        ("gemma4-moe", "top_k_experts", json!(null), "missing"),
        ("granitemoe", "routed_scaling_factor", json!(2.5), "not supported"),
        ("qwen3_moe", "router_logit_softcapping", json!(2), "not supported"),
        ("qwen3_moe", "scoring_func", json!("sigmoid"), "not supported"),
        ("qwen3_moe", "n_group", json!(2), "not supported"),
        ("qwen3_moe", "n_shared_experts", json!(1), "not supported"),
        ("qwen3_moe", "first_k_dense_replace", json!(1), "not supported"),
        ("qwen3_moe", "use_sliding_window", json!(true), "sliding-window"),
        ("gpt_oss", "experts_per_token", json!(2), "agree"),
    ] {
        assert_refused(edited(name, json!({key: value})).open(), &["config.json", key, why]);
    }
    let harmless =
        json!({"output_router_logits": true, "router_jitter_noise": 0.1, "n_group": 1, "scoring_func": "softmax"});
    edited("qwen3_moe", harmless).open().unwrap();
    let key = "qwen3moe.expert_used_count";
    assert_refused(Gguf::of("qwen3_moe").set(key, 7).open(), &[key, "the number of experts, 6"]);
}

#[test]
fn experts_take_an_adapter_only_if_they_are_named_and_routers_never() {
    let checkpoint = open(&fixture("models/qwen3_5_moe")).unwrap();
    let experts = |name: &str| {
        let names: Vec<_> = name.split_terminator(',').map(String::from).collect();
        let targets = checkpoint.lora_targets(&names)?;
        Ok(checkpoint.graph.expert_stacks().filter(|(weight, _)| targets.contains(weight)).count())
    };
    let names = ["", "all-linear", "all-linear,experts", "gate_up_proj", "down_proj", "1.mlp.experts.up_proj"];
    assert_eq!(names.map(|name| experts(name).unwrap()), [0, 0, 6, 4, 2, 1]);
    assert_refused(experts("gate"), &["\"gate\"", "experts, gate_proj"]);
}

#[test]
fn an_adapter_on_experts_is_only_merged() {
    let adapter = open(&fixture("models/qwen3_moe")).unwrap().read_unmerged(&fixture("adapters/qwen3_moe"));
    assert_refused(adapter.map(drop), &["routed experts", "--adapter DIR"]);
}

#[test]
fn an_adapter_on_experts_from_an_earlier_peft_is_refused() {
    let folder = tempfile::TempDir::new().unwrap();
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
    std::fs::copy(fixture("adapters/qwen3_moe").join(weights), folder.path().join(weights)).unwrap();
    let mut options = crate::support::read_json(&fixture("adapters/qwen3_moe").join(config));
    options["peft_version"] = "0.18.0".into();
    std::fs::write(folder.path().join(config), options.to_string()).unwrap();
    let adapter = open(&fixture("models/qwen3_moe")).unwrap().read_adapter(folder.path());
    assert_refused(adapter, &["before 0.19.1", "merge_and_unload"]);
}
