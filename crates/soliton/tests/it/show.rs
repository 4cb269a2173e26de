//! `show`, and `plan` on a model that is not downloaded.

use serde_json::json;

use crate::mock_hub::{ID, Mock};
use crate::*;

fn from_hub(mock: &Mock, suffix: &str, flags: &str) -> Command {
    let mut command = on(format!("{ID}{suffix}"), &format!("{flags} --device cpu"));
    command.env_remove("HF_HUB_OFFLINE").env("HF_HUB_CACHE", &mock.hub.cache).env("HF_ENDPOINT", &mock.hub.endpoint);
    command
}

/// The fixtures' headers are shorter than the first range that is asked for.
fn assert_no_weights_were_fetched(mock: &Mock) {
    let state = mock.state();
    let is_weights = |path: &str| path.ends_with(".gguf") || path.ends_with(".safetensors");
    let reads = Vec::from_iter(state.requests.iter().filter(|it| it.method == "GET" && is_weights(&it.path)));
    assert!(!reads.is_empty() && reads.iter().all(|read| read.end.is_some_and(|end| end <= 1 << 16)), "{reads:?}");
    assert!(!mock.hub.cache.exists());
}

#[test]
fn a_plan_from_headers_is_that_of_the_whole_files() {
    for model in ["qwen2", "qwen3_5_moe", "granitemoe", "gpt_oss", "llama.gguf", "gemma4.gguf"] {
        let is_gguf = model.ends_with(".gguf");
        let mock = Mock::start(if is_gguf { "llama" } else { model });
        let path = if is_gguf { fixture("../gguf").join(model) } else { fixture(model) };
        if is_gguf {
            mock.state().files = [("t-F32.gguf".into(), fs::read(&path).unwrap())].into();
        }
        let (remote, local) = (json(&mut from_hub(&mock, "@main", "plan")), json(&mut on(path, "plan --device cpu")));
        assert_eq!((&remote["memory"], &remote["phases"]), (&local["memory"], &local["phases"]), "{model}");
        assert_no_weights_were_fetched(&mock);
    }
}

#[test]
fn show_lists_each_quantisation_of_a_repository_from_headers() {
    let mock = Mock::start("llama");
    let quantised = fixture("../gguf/llama-q8_0.gguf");
    mock.state().files.insert("t-Q8_0.gguf".into(), fs::read(&quantised).unwrap());
    mock.state().files.insert("t-Q2_K.gguf".into(), b"not a model".into());
    let shown = json(&mut from_hub(&mock, "", "show"));
    assert_no_weights_were_fetched(&mock);
    let config = read_json(&fixture("llama/config.json"));
    assert_eq!((&shown["family"], &shown["vocabulary"]), (&json!("llama"), &config["vocab_size"]));

    let rows = shown["quantisations"].as_array().unwrap();
    let row = |tag: &str, quant: Value| {
        rows.iter().find(|row| row["model"] == format!("{ID}{tag}") && row["quant"] == quant).unwrap()
    };
    assert_eq!(rows.len(), 6);
    for (row, model, flags) in [
        (row("", Value::Null), fixture("llama"), ""),
        (row("", "q4_0".into()), fixture("llama"), "--quant q4_0"),
        (row(":Q8_0", Value::Null), quantised, ""),
    ] {
        let plan = json(&mut on(model, &format!("plan --device cpu {flags}")));
        assert_eq!((&row["weights"], &row["context"]), (&plan["memory"]["weights"], &plan["context"]), "{row}");
    }
    let damaged = row(":Q2_K", Value::Null);
    assert!(damaged["fits"] == false && damaged["reason"].as_str().unwrap().contains("not a GGUF file"), "{damaged}");
    from_hub(&mock, ":Q2_K", "show").assert().code(1);

    mock.state().files.insert("config.json".into(), br#"{"model_type": "other"}"#.into());
    let refusal = from_hub(&mock, "", "plan").assert().code(1).get_output().stderr.clone();
    assert!(String::from_utf8(refusal).unwrap().contains("error: org/tiny/config.json: "));
}

#[test]
fn show_says_what_a_model_is_and_when_it_does_not_fit() {
    let text = stdout(&mut on(fixture("qwen3_moe"), "show --device cpu --context 100"));
    assert!(["qwen3_moe", "experts", "with a context of 100"].iter().all(|words| text.contains(words)), "{text}");

    let folder = copy_of("qwen3");
    let config = folder.path().join("config.json");
    edit_json(&config, "num_attention_heads", 1024);
    edit_json(&config, "num_key_value_heads", 1024);
    let huge = json(&mut on(config, "show --device cpu --context 4000000000"));
    let row = &huge["quantisations"][0];
    assert!(row["fits"] == false && row["reason"].as_str().unwrap().contains("too little memory"), "{row}");
}

#[test]
fn show_knows_an_encoder() {
    let shown = json(&mut on(fixture("../encoders/bert"), "show --device cpu"));
    let config = read_json(&fixture("../encoders/bert/config.json"));
    assert_eq!((&shown["abilities"], &shown["dimensions"]), (&json!(["embedding"]), &config["hidden_size"]));
}
