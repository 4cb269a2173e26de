//! Swapping the weights, and unloading them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};
use soliton_server::Config;
use tempfile::TempDir;

use crate::rig::*;

const WEIGHTS: &str = "/v1/weights";

fn copy(model: &str, folder: PathBuf) -> PathBuf {
    fs::create_dir_all(&folder).unwrap();
    for file in fs::read_dir(fixture("models").join(model)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    folder
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// A folder whose `root` has the served checkpoint as `same`, and one with some signs flipped as `other`.
fn checkpoints(setup: Setup, config: Config) -> (TempDir, Rig) {
    let folder = TempDir::new().unwrap();
    let root = folder.path().canonicalize().unwrap().join("root");
    copy("qwen3", root.join("same"));
    edit(&copy("qwen3", root.join("other")).join("model.safetensors"), |bytes| {
        bytes.iter_mut().rev().step_by(6).take(10_000).for_each(|high| *high ^= 0x80);
    });
    (folder, Rig::new(setup, Config { weights_folder: Some(root), ..config }))
}

fn question(tokens: usize) -> Value {
    hello(tokens, json!({ "prompt": "word ".repeat(40), "logprobs": 0 }))
}

#[test]
fn running_requests_finish_on_the_old_weights_and_later_ones_get_the_new() {
    let (_folder, rig) = checkpoints(PLAIN, config());
    let old = rig.post(COMPLETIONS, &question(1500))["choices"].take();
    let plans = rig.metric("plans_built_total");
    let running = rig.begin(COMPLETIONS, &question(1500));
    eventually(|| rig.metric("generated_tokens_total") > 1500.0);
    rig.post(WEIGHTS, &json!({ "path": "other" }));
    assert_eq!(running.answer().json(200)["choices"], old);

    let new = rig.post(COMPLETIONS, &question(1500));
    assert_ne!(new["choices"], old);
    assert_eq!(new["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    rig.post(WEIGHTS, &json!({ "path": "same" }));
    assert_eq!(rig.post(COMPLETIONS, &question(1500))["choices"], old);
    assert_eq!(rig.metric("plans_built_total"), plans);
}

#[test]
fn every_choice_of_a_request_has_the_same_weights() {
    let (_folder, rig) = checkpoints(Setup { max_batch: 1, ..PLAIN }, config());
    let old = rig.post(COMPLETIONS, &question(300))["choices"][0]["logprobs"].take();
    let mut body = question(300);
    body["n"] = 8.into();
    let running = rig.begin(COMPLETIONS, &body);
    eventually(|| rig.metric("generated_tokens_total") > 300.0);
    rig.post(WEIGHTS, &json!({ "path": "other" }));
    assert!(items(&running.answer().json(200)["choices"]).all(|choice| choice["logprobs"] == old));
    assert_ne!(rig.post(COMPLETIONS, &question(300))["choices"][0]["logprobs"], old);
}

#[test]
fn a_bad_checkpoint_or_one_outside_the_folder_leaves_the_old_one_serving() {
    Rig::plain().begin(WEIGHTS, &json!({ "path": "same" })).answer().refusal(WEIGHTS, 403);
    let (folder, rig) = checkpoints(PLAIN, config());
    let (root, outside) = (folder.path().join("root"), copy("qwen3", folder.path().join("root-2")));
    copy("llama", root.join("llama"));
    edit(&copy("qwen3", root.join("cut")).join("model.safetensors"), |bytes| bytes.truncate(50_000));
    edit(&copy("qwen3", root.join("words")).join("tokenizer.json"), |bytes| {
        let mut tokenizer: Value = serde_json::from_slice(bytes).unwrap();
        (tokenizer["model"]["vocab"]["!"], tokenizer["model"]["vocab"]["\""]) = (1.into(), 0.into());
        *bytes = tokenizer.to_string().into();
    });
    edit(&copy("qwen3", root.join("nan")).join("model.safetensors"), |bytes| {
        let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
        let end = header["model.embed_tokens.weight"]["data_offsets"][1].as_u64().unwrap() as usize;
        bytes[start + end - 2..][..2].fill(0xFF);
    });
    std::os::unix::fs::symlink(&outside, root.join("link")).unwrap();
    let linked = copy("qwen3", root.join("linked")).join("model.safetensors");
    fs::remove_file(&linked).unwrap();
    std::os::unix::fs::symlink(outside.join("model.safetensors"), linked).unwrap();

    let old = rig.post(COMPLETIONS, &question(8))["choices"].take();
    let escapes =
        ["../root-2", outside.to_str().unwrap(), "link", "linked", "org/name"].map(|path| (path, "leads out"));
    let unfit = [
        ("llama", "shape"),
        ("cut", "model.safetensors"),
        ("words", "tokenizer"),
        ("nan", "row 319 of"),
        ("same/config.json", ""),
    ];
    for (path, words) in escapes.into_iter().chain(unfit) {
        let message = rig.begin(WEIGHTS, &json!({ "path": path })).answer().refusal(WEIGHTS, 400);
        assert!(message.contains(words), "{path}: {message}");
        assert_eq!(rig.post(COMPLETIONS, &question(8))["choices"], old);
    }
}

#[test]
fn an_idle_server_unloads_and_only_generating_brings_the_latest_weights_back() {
    let (_folder, rig) = checkpoints(PLAIN, Config { idle_unload: Some(Duration::from_millis(50)), ..config() });
    rig.post(WEIGHTS, &json!({ "path": "other" }));
    let before = rig.post(COMPLETIONS, &question(8))["choices"].take();
    assert_ne!(before, Rig::plain().post(COMPLETIONS, &question(8))["choices"]);
    rig.await_metric("model_loaded", 0);

    let prefilled = rig.metric("prefill_tokens_total");
    rig.post("/v1/messages/count_tokens", &question(1));
    assert_eq!(rig.get("/v1/models/any/name").json(200)["context_length"], PLAIN.context);
    assert_eq!(rig.get("/health").json(200)["loaded"], false);
    assert_eq!(rig.post(COMPLETIONS, &question(8))["choices"], before);
    rig.await_metric("model_loaded", 0);
    assert_eq!(rig.metric("prefill_tokens_total"), prefilled + 200.0);
}

#[test]
fn a_swap_brings_the_end_tokens_that_tuning_added() {
    let (folder, rig) = checkpoints(PLAIN, config());
    fs::write(folder.path().join("root/other/generation_config.json"), r#"{"eos_token_id": [256, 257]}"#).unwrap();
    let reasons = || {
        [json!(null), json!("[a-z]*")].map(|regex| {
            let more = json!({ "ignore_eos": false, "logit_bias": { "256": 100, "257": -100 }, "guided_regex": regex });
            rig.post(CHAT, &hello(3, more))["choices"][0]["finish_reason"].take()
        })
    };
    assert_eq!(reasons(), ["length"; 2]);
    rig.post(WEIGHTS, &json!({ "path": "other" }));
    assert_eq!(reasons(), ["stop"; 2]);
}

#[test]
fn every_reply_names_the_weights_that_gave_it() {
    let (_folder, rig) = checkpoints(Setup { max_batch: 1, ..PLAIN }, config());
    let old = rig.post(COMPLETIONS, &question(8))["choices"].take();
    let hold = rig.engine.hold();
    let queued = [(); 3].map(|()| rig.begin(COMPLETIONS, &question(8)));
    rig.await_metric("sequences_waiting", 3);
    let swap = rig.begin(WEIGHTS, &json!({ "path": "other" }));
    drop(hold);
    swap.answer().json(200);
    for reply in queued.map(|request| request.answer().json(200)) {
        assert!(reply["choices"] == old && reply["system_fingerprint"] == "first", "{reply}");
    }

    assert_eq!(rig.get("/v1/models").json(200)["data"][0]["system_fingerprint"], "other");
    for (path, holder) in [(CHAT, ""), (COMPLETIONS, ""), (RESPONSES, "/response"), (MESSAGES, "/delta")] {
        let body = ask(path, 2, json!({}));
        assert_eq!(rig.post(path, &body)["system_fingerprint"], "other");
        let streamed = joined(&rig.stream(path, &body), &format!("{holder}/system_fingerprint"));
        assert!(streamed.starts_with("other"), "{path}: {streamed}");
    }
}
