//! Encoders' files and graphs, against sentence-transformers.

use std::path::Path;

use serde_json::{Value, json};
use soliton_graph::TokenId;
use soliton_graph::encoder::{Sample, encode};
use soliton_models::{EncoderCheckpoint, Framing, Reading, Result};

use crate::support::{Scratch, assert_refused, fixture, ids, items, read_json};

const PLAIN: Reading<'_> = Reading { prompt: "", truncate: None, document_tokens: None, total_tokens: usize::MAX };
const CUTTING: Reading<'_> = Reading { truncate: Some(usize::MAX), ..PLAIN };

fn open(folder: &Path) -> Result<EncoderCheckpoint> {
    assert!(folder.exists());
    EncoderCheckpoint::open(folder, &mut |_| panic!("nothing is downloaded"))
}

fn model(name: &str) -> (EncoderCheckpoint, Value) {
    let folder = fixture("encoders").join(name);
    (open(&folder).unwrap(), read_json(&folder.join("expected.json")))
}

fn texts(list: &Value) -> Vec<&str> {
    items(list).map(|text| text.as_str().unwrap()).collect()
}

fn results(model: &EncoderCheckpoint, samples: &[Sample]) -> Vec<f32> {
    let mut vectors = encode(&model.graph, &*model.weights, samples).unwrap();
    vectors.iter_mut().for_each(|vector| model.task.finish(vector, None));
    vectors.concat()
}

#[track_caller]
fn assert_gives(model: &EncoderCheckpoint, samples: &[Sample], expected: &Value) {
    let rows = items(expected).flat_map(|row| row.as_array().map_or(std::slice::from_ref(row), Vec::as_slice));
    let (got, expected): (_, Vec<_>) = (results(model, samples), rows.map(|it| it.as_f64().unwrap() as f32).collect());
    let is_close = got.len() == expected.len() && got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{}: {got:?} is not {expected:?}", model.name);
}

#[test]
fn embeddings_are_sentence_transformers_with_each_prompt_and_when_cut() {
    for name in ["bert", "xlm-roberta", "qwen3"] {
        let (model, expected) = model(name);
        assert_eq!(model.context(), expected["context"]);
        let [usual, query] = [None, Some("query")].map(|name| Reading { prompt: model.prompt(name).unwrap(), ..PLAIN });
        let samples = model.texts(&texts(&expected["texts"]), usual).unwrap();
        assert!(samples.iter().map(|sample| sample.tokens.clone()).eq(items(&expected["tokens"]).map(ids)), "{name}");
        assert_gives(&model, &samples, &expected["embeddings"]);
        assert_gives(&model, &model.texts(&texts(&expected["texts"]), query).unwrap(), &expected["as_queries"]);

        let long = ["short", expected["long"].as_str().unwrap()];
        let unfit = model.texts(&long, usual).unwrap_err();
        assert!(unfit.is_too_long && unfit.index == Some(1), "{unfit:?}");
        assert!(unfit.problem.starts_with(&format!("has {} tokens", expected["long_tokens"])), "{unfit:?}");
        let cut = model.texts(&long[1..], Reading { prompt: usual.prompt, ..CUTTING }).unwrap();
        assert_gives(&model, &cut, &expected["truncated"]);
    }
}

#[test]
fn scores_are_sentence_transformers_whichever_text_of_a_pair_is_cut() {
    for name in ["bert-reranker", "xlm-roberta-reranker"] {
        let (model, expected) = model(name);
        let samples = model.pairs(expected["query"].as_str().unwrap(), &texts(&expected["texts"]), PLAIN).unwrap();
        assert_gives(&model, &samples, &expected["scores"]);
        let pairs = || items(&expected["long"]).map(texts);
        assert!(pairs().all(|pair| model.pairs(pair[0], &pair[1..], PLAIN).unwrap_err().is_too_long));
        let cut: Vec<_> = pairs().flat_map(|pair| model.pairs(pair[0], &pair[1..], CUTTING).unwrap()).collect();
        assert_gives(&model, &cut, &expected["truncated"]);
    }
}

#[test]
fn only_the_start_of_a_huge_text_is_read() {
    let (model, _) = model("bert");
    let huge = ["the sky ".repeat(1 << 20)];
    assert!(model.texts(&huge, PLAIN).unwrap_err().problem.starts_with("has about 2097154 tokens"));
    assert_eq!(model.texts(&huge, CUTTING), model.texts(&["the sky ".repeat(19)], PLAIN));
    let unfit = model.texts(&[" ".repeat(70_000) + "sky"], CUTTING).unwrap_err();
    assert!(!unfit.is_too_long && unfit.problem.contains("70003 bytes, more than the limit of 65536"), "{unfit:?}");
    let unfit = model.texts(&["the sky"; 3], Reading { total_tokens: 11, ..PLAIN }).unwrap_err();
    assert!(unfit.problem.contains("limit of 11"), "{unfit:?}");
}

#[test]
fn ids_need_their_special_tokens_unless_the_caller_says_otherwise() {
    let (model, _) = model("bert");
    let read =
        |list: Value, framing, reading| model.ids(&[ids(&list)], framing, reading).map(|it| it[0].tokens.clone());
    let framed = Ok(ids(&json!([2, 5, 6, 3])));
    assert_eq!(read(json!([2, 5, 6, 3]), Framing::Checked, PLAIN), framed);
    assert_eq!(read(json!([5, 6]), Framing::Added, PLAIN), framed);
    assert_eq!(read(json!([2, 5, 6, 7, 3]), Framing::Checked, Reading { truncate: Some(4), ..PLAIN }), framed);
    assert_eq!(read(json!([5]), Framing::Unchecked, PLAIN), Ok(vec![TokenId(5)]));
    for (list, framing, problem) in [
        (json!([5, 6]), Framing::Checked, "start with [2] and end with [3]"),
        (json!([5000]), Framing::Added, "outside the vocabulary"),
        (json!([]), Framing::Unchecked, "no tokens"),
    ] {
        assert!(read(list, framing, PLAIN).unwrap_err().problem.contains(problem), "{problem}");
    }
}

#[test]
fn tensorflows_names_and_lower_casing_by_the_module_change_no_result() {
    let (scratch, (_, expected)) = (Scratch::of_folder("encoders/bert"), model("bert"));
    scratch.edit_tensors("model.safetensors", |tensors| {
        let rename = |name: String| {
            format!("bert.{name}").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        };
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    });
    let ids = || open(&scratch.path("")).unwrap().texts(&["The Sky"], PLAIN).unwrap().remove(0).tokens;
    let lowered = ids();
    scratch.set("tokenizer_config.json", json!({ "do_lower_case": false, "strip_accents": true }));
    assert_ne!(ids(), lowered);
    scratch.set("sentence_bert_config.json", json!({ "do_lower_case": true }));
    let model = open(&scratch.path("")).unwrap();
    assert_gives(&model, &model.texts(&texts(&expected["texts"]), PLAIN).unwrap(), &expected["embeddings"]);
}

#[test]
fn what_would_change_a_result_and_is_not_supported_is_refused_by_name() {
    for (name, file, change, words) in [
        ("bert", "config.json", json!({"position_embedding_type": "alibi"}), "alibi"),
        ("bert", "config.json", json!({"hidden_act": "relu"}), "relu"),
        ("bert", "config.json", json!({"is_decoder": true}), "is_decoder"),
        ("bert", "config.json", json!({"num_attention_heads": 5}), "divisor"),
        ("bert", "config.json", json!({"intermediate_size": 48}), "intermediate.dense.weight"),
        ("bert", "config.json", json!({"model_type": "mpnet"}), "the supported encoders are bert"),
        ("bert", "1_Pooling/config.json", json!({"pooling_mode_cls_token": true}), "cls and mean"),
        ("xlm-roberta", "1_Pooling/config.json", json!({"pooling_mode": "weightedmean"}), "weightedmean"),
        ("xlm-roberta", "2_Dense/config.json", json!({"activation_function": "torch.nn.ReLU"}), "ReLU"),
        ("xlm-roberta", "config_sentence_transformers.json", json!({"default_prompt_name": "other"}), "other"),
        ("xlm-roberta", "sentence_bert_config.json", json!({"modality_config": {"message": {}}}), "chat template"),
        ("xlm-roberta", "sentence_bert_config.json", json!({"processing_kwargs": {"text": {}}}), "processing_kwargs"),
        ("bert", "tokenizer_config.json", json!({"truncation_side": "left"}), "truncation_side"),
        ("qwen3", "config.json", json!({"auto_map": {"AutoModel": "own.Model"}}), "auto_map"),
        ("bert-reranker", "config.json", json!({"id2label": {"0": "no", "1": "yes"}}), "2 labels"),
    ] {
        let scratch = Scratch::of_folder(&format!("encoders/{name}"));
        assert_refused(open(&scratch.set(file, change).path("")).map(drop), &[words]);
    }
    let scratch = Scratch::of_folder("encoders/bert");
    let listed = String::from_utf8(scratch.read("modules.json")).unwrap();
    for (from, to, words) in [("models.Normalize", "models.LSTM", "LSTM"), ("1_Pooling", "../x", "not a folder beside")]
    {
        assert_refused(open(&scratch.write("modules.json", listed.replace(from, to)).path("")).map(drop), &[words]);
    }
    assert_refused(open(&fixture("models/qwen3")).map(drop), &["no pooling"]);
    assert_refused(scratch.open(), &["an encoder", "soliton embed"]);
}

#[test]
fn a_language_model_with_some_other_modules_file_is_no_encoder() {
    let scratch = Scratch::of_folder("models/qwen3");
    for contents in ["[]", "{}"] {
        assert!(!EncoderCheckpoint::is_one(&scratch.write("modules.json", contents).path(""), &mut |_| {}).unwrap());
    }
}

#[cfg(feature = "hub")]
#[test]
fn a_download_brings_an_encoders_modules_even_to_a_cache_that_has_its_weights() {
    use crate::mock_hub::{ID, Mock};

    for (name, module_file) in
        [("xlm-roberta", "2_Dense/model.safetensors"), ("bert", "modules.json"), ("qwen3", "1_Pooling/config.json")]
    {
        let (mock, (local, _)) = (Mock::start("llama"), model(name));
        mock.state().files = crate::support::files_of(&fixture("encoders").join(name));
        let resolve = || mock.hub.resolve(ID, &mut |_| {}).unwrap();
        std::fs::remove_file(resolve().join(module_file)).unwrap();
        assert_eq!(mock.hub.find(ID).unwrap(), None);
        let samples = local.texts(&["the sky"], PLAIN).unwrap();
        assert_eq!(results(&open(&resolve()).unwrap(), &samples), results(&local, &samples));
        mock.state().requests.clear();
        resolve();
        assert!(mock.state().requests.is_empty());
    }
}
