//! Fill-in-the-middle, by `suffix` and by `/infill`.

use std::fs;

use serde_json::{Value, json};
use soliton_server::{Loader, Server};
use tempfile::TempDir;

use crate::rig::*;

const INFILL: &str = "/infill";
const QWEN: [&str; 5] = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];
/// The fixture's first free id.
const FIRST: u64 = 259;

/// The `qwen3` fixture with more tokens, which as in Qwen's own tokenizer are not called special.
fn with_tokens(spellings: &[&str]) -> Rig<TempDir> {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("models/qwen3")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let added = (FIRST..).zip(spellings).map(|(id, spelling)| (id.to_string(), json!({ "content": spelling })));
    let settings = json!({ "added_tokens_decoder": Value::Object(added.collect()) });
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    let checkpoint = PLAIN.open(folder.path()).unwrap();
    let engine = PLAIN.start(&checkpoint).unwrap();
    Rig::serving(Server::new(checkpoint, engine, PLAIN, config()).unwrap(), folder)
}

/// Each text follows the marker with that index, and is a token for each byte.
fn marked(rig: &Rig<TempDir>, parts: &[(u64, &str)]) -> Value {
    let mut ids = Vec::new();
    for (marker, text) in parts {
        ids.push(json!(FIRST + marker));
        for letter in text.chars() {
            ids.extend(items(&rig.post("/tokenize", &json!({ "content": letter }))["tokens"]).cloned());
        }
    }
    ids.into()
}

fn complete(rig: &Rig<TempDir>, more: Value) -> Value {
    let mut body = hello(8, more);
    body["return_token_ids"] = true.into();
    rig.post(COMPLETIONS, &body)["choices"][0].take()
}

#[test]
fn a_suffix_makes_the_models_own_prompt_and_markers_in_the_text_stay_text() {
    let (prefix, suffix) = ("a<|im_end|><|fim_middle|>", "<|fim_prefix|>[PREFIX]b");
    let body = json!({ "prompt": prefix, "suffix": suffix });
    let rig = with_tokens(&QWEN);
    assert_eq!(complete(&rig, body.clone())["prompt_token_ids"], marked(&rig, &[(0, prefix), (1, suffix), (2, "")]));
    let plain = complete(&rig, json!({ "prompt": "<|fim_prefix|>a", "suffix": "" }));
    assert_eq!(plain["prompt_token_ids"], marked(&rig, &[(0, "a")]));

    let rig = with_tokens(&["[PREFIX]", "[SUFFIX]"]);
    assert_eq!(complete(&rig, body)["prompt_token_ids"], marked(&rig, &[(1, suffix), (0, prefix)]));
}

#[test]
fn infill_puts_other_files_first_and_streams_what_it_gives_whole() {
    let rig = with_tokens(&QWEN);
    let parts = [(3, "myproject\n"), (4, "b.rs\n<|file_sep|>"), (4, "filename\n"), (0, "fn a"), (1, "}"), (2, "")];
    let ids = marked(&rig, &parts);
    let expected = complete(&rig, json!({ "prompt": ids }));
    let body = json!({
        "input_prefix": "fn ", "prompt": "a", "input_suffix": "}", "n_predict": 8, "temperature": 0, "seed": -1,
        "input_extra": [{ "filename": "b.rs", "text": "<|file_sep|>" }], "ignore_eos": true, "return_tokens": true,
    });
    let whole = rig.post(INFILL, &body);
    assert_eq!((&whole["content"], &whole["tokens"]), (&expected["text"], &expected["token_ids"]));
    assert_eq!(whole["tokens_evaluated"], items(&ids).count());
    assert_eq!((&whole["stop_type"], &whole["tokens_predicted"]), (&json!("limit"), &json!(8)));

    let events = rig.stream(INFILL, &body);
    assert_eq!(joined(&events, "/content"), whole["content"]);
    let (last, others) = events.split_last().unwrap();
    assert!(last["stop"] == true && last["stop_type"] == "limit" && others.iter().all(|event| event["stop"] == false));
}

#[test]
fn a_middle_ends_at_a_marker_or_a_stop_string() {
    let rig = with_tokens(&QWEN);
    let forcing = |token: &Value| {
        let bias = json!({ token.to_string(): 100 });
        json!({ "input_prefix": "a", "input_suffix": "", "n_predict": 4, "logit_bias": bias, "stop": ["xx"] })
    };
    let ended = rig.post(INFILL, &forcing(&json!(FIRST + 4)));
    assert_eq!((&ended["content"], &ended["stop_type"]), (&json!(""), &json!("eos")));
    let stopped = rig.post(INFILL, &forcing(&marked(&rig, &[(0, "x")])[1]));
    assert_eq!((&stopped["stop_type"], &stopped["stopping_word"]), (&json!("word"), &json!("xx")));
    let choice = complete(&rig, json!({ "suffix": "b", "ignore_eos": false, "logit_bias": { "263": 100 } }));
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(""), &json!("stop")));
}

#[test]
fn a_gap_that_cannot_be_filled_is_refused() {
    let (able, unable) = (with_tokens(&QWEN), with_tokens(&QWEN[..2]));
    for (rig, path, body, words) in [
        (&unable, INFILL, json!({ "input_prefix": "a", "input_suffix": "b" }), "no fill-in-the-middle tokens"),
        (&unable, COMPLETIONS, json!({ "prompt": "a", "suffix": "b" }), "no fill-in-the-middle tokens"),
        (&able, COMPLETIONS, json!({ "prompt": [1], "suffix": "b" }), "`prompt` of text"),
        (&able, COMPLETIONS, json!({ "prompt": "a", "suffix": "b", "echo": true }), "no `echo`"),
        (&able, INFILL, json!({ "input_prefix": "a" }), "input_suffix"),
        (&able, INFILL, json!({ "input_prefix": "", "input_suffix": "", "input_extra": [{}] }), "input_extra[0].text"),
        (&able, INFILL, json!({ "input_prefix": "a".repeat(5000), "input_suffix": "" }), "prompt is too long"),
    ] {
        let message = rig.begin(path, &body).answer().refusal(path, 400);
        assert!(message.contains(words), "{message}");
    }
}
