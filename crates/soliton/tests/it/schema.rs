//! `run --schema`.

use crate::*;

const SCHEMA: &str = r#"{
"type": "object", "properties": {"size": {"enum": ["é", "large"]}, "ok": {"type": "boolean"}}, "required": ["size", "ok"]
}"#;

fn run(schema: impl AsRef<std::ffi::OsStr>, flags: &str) -> Command {
    let mut command = on(fixture("qwen3"), &format!("run Hello --device cpu --temperature 0 {flags}"));
    command.arg("--schema").arg(schema);
    command
}

#[test]
fn a_reply_fits_its_schema_however_that_was_saved() {
    let [chat, raw] = ["", "--raw"].map(|flags| stdout(&mut run(SCHEMA, flags)));
    for text in [&chat, &raw] {
        let reply: Value = serde_json::from_str(text).unwrap();
        assert!((reply["size"] == "é" || reply["size"] == "large") && reply["ok"].is_boolean(), "{reply}");
    }
    let folder = TempDir::new().unwrap();
    let (file, windows) = (folder.path().join("schema.json"), format!("\u{feff}{}", SCHEMA.replace('\n', "\r\n")));
    fs::write(&file, Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let reply = json(&mut run(&file, ""));
    assert_eq!((reply["text"].as_str(), reply["finish_reason"].as_str()), (chat.strip_suffix('\n'), Some("stop")));
}

#[test]
fn a_schema_that_is_not_met_is_a_failure_that_says_why() {
    for (schema, flags, words) in [
        (SCHEMA, "--max-tokens 2", "cut short"),
        ("{", "", "--schema is not valid JSON"),
        ("absent.json", "", "cannot read absent.json"),
        (r#"{"name": "a", "schema": {}}"#, "", "give the schema alone"),
        (r#"{"not": {}}"#, "", "cannot be enforced"),
    ] {
        let message = String::from_utf8(run(schema, flags).assert().code(1).get_output().stderr.clone()).unwrap();
        assert!(message.contains(words), "{message}");
    }
    run(SCHEMA, "--ignore-eos").assert().code(2);
}

#[test]
fn reasoning_is_kept_apart_from_the_answer() {
    let thinking = || {
        let mut command = run(SCHEMA, "--max-tokens 6 --think on");
        command.arg("--chat-template").arg(fixture("../templates/qwen3_5_think.jinja"));
        command
    };
    let reply = json(&mut thinking());
    let reasoning = reply["reasoning"].as_str().unwrap();
    assert!(!reasoning.is_empty() && reply["text"] == "" && reply["finish_reason"] == "length", "{reply}");
    thinking().assert().code(1).stdout("\n");
}
